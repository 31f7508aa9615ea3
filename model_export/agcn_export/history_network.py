"""The history network in torch. Q is queries, C targets, H history nodes and D the width of a message.

The attribute names of submodules and buffers are state-dict keys, which checkpoints store.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, silu

from agcn_core.config.model import NetworkSettings
from agcn_core.sampler.history.layout import HistoryFeature, HistoryLayout
from agcn_core.sampler.types import HistoryInputs
from agcn_export.layers import TOKEN_WIDTH, Projection, TokenEmbedding

HEAD_COUNT = 4
_MASKED_LOGIT = -1e4
_NODE_DROPOUT, _SUMMARY_DROPOUT = 0.15, 0.2


class HistoryNetwork(nn.Module):
    """Each history node sends the target a message; attention heads pool them, and an MLP scores the result.

    Attributes:
        dropout_strength: From 0 to 1. It scales the rates at which history nodes and the source's summary are dropped.
    """

    def __init__(self, layout: HistoryLayout, token_count: int, settings: NetworkSettings) -> None:
        super().__init__()
        names = layout.names
        width, hidden, state_width = settings.width, settings.hidden, settings.hidden // 2
        self.dropout_strength = 0.0
        self.has_messages = settings.variant != "no-messages"
        excluded_prefixes = ("same.", "context.") if settings.variant == "no-path-unit" else ()
        path_mask = [not name.startswith(excluded_prefixes) for name in names["path_stats"]]

        def build_projection(input_name: str, output_width: int) -> Projection:
            return Projection(
                [True] * len(names[input_name]), TOKEN_WIDTH * len(names[f"{input_name}_tokens"]), output_width
            )

        self.embedding = TokenEmbedding(token_count)
        self.source = build_projection("source", state_width)
        self.history = build_projection("history", state_width)
        self.target = build_projection("target", hidden)
        self.summary = nn.Linear(3 * state_width, 2 * hidden)
        if self.has_messages:
            self.controls = nn.Linear(state_width, 2 * width + HEAD_COUNT)
            self.paths = Projection(path_mask, 0, width)
            self.first_paths = Projection(path_mask, 0, hidden)
        self.first = nn.Linear(hidden + HEAD_COUNT * width * self.has_messages, hidden)
        self.second = nn.Linear(hidden, hidden // 2)
        self.last = nn.Linear(hidden // 2, 1)

    def calibrate(self, blocks: Sequence[HistoryInputs]) -> None:
        """Set the standardisation of each projection from a sample of inputs, ignoring padding rows."""
        rows: dict[str, list[Tensor]] = {"source": [], "history": [], "target": [], "paths": []}
        for inputs in blocks:
            is_node, is_target = np.asarray(inputs.history.any(-1)), np.asarray(inputs.target.any(-1))
            rows["source"].append(torch.from_numpy(inputs.source))
            rows["history"].append(torch.from_numpy(inputs.history[is_node]))
            rows["target"].append(torch.from_numpy(inputs.target[is_target]))
            rows["paths"].append(torch.from_numpy(inputs.path_stats[is_target[:, :, None] & is_node[:, None]]))
        if self.has_messages:
            rows["first_paths"] = rows["paths"]
        for name, module in self.named_children():
            if isinstance(module, Projection):
                module.calibrate(torch.cat(rows[name]))

    def forward(
        self,
        source: Tensor,
        source_tokens: Tensor,
        history: Tensor,
        history_tokens: Tensor,
        target: Tensor,
        target_tokens: Tensor,
        path_stats: Tensor,
    ) -> Tensor:
        """Return the logits [Q, C]. `agcn_core.sampler.types.HistoryInputs` gives the input shapes.

        A history node whose column `present` is 0 has no effect, whatever its other inputs hold.
        """
        mask = history[:, :, HistoryFeature.present : HistoryFeature.present + 1]
        if self.dropout_strength:
            mask = mask * (torch.rand_like(mask) > self.dropout_strength * _NODE_DROPOUT)
        source_state = self.source(source, self.embedding(source_tokens))
        states = self.history(history, self.embedding(history_tokens)).view(*history.shape[:2], -1)
        states = silu(states + source_state[:, None]) * mask
        mean_state = states.sum(1) / (mask.sum(1) + 1)
        summary = self.summary(torch.cat([silu(source_state), states[:, 0], mean_state], 1))
        if self.dropout_strength:
            summary = dropout(summary, self.dropout_strength * _SUMMARY_DROPOUT)
        target_shift, target_gate = summary[:, None].chunk(2, -1)
        targets = self.target(target, self.embedding(target_tokens)).view(*target.shape[:2], -1) + target_shift
        if self.has_messages:
            targets = targets + self.first_paths(path_stats[:, :, 0]).view(targets.shape) * mask[:, :1]
        targets = silu(targets) * (1 + target_gate)
        if self.has_messages:
            targets = torch.cat([targets, self._pool_messages(states, mask, path_stats)], -1)
        return self.last(silu(self.second(silu(self.first(targets)))))[:, :, 0]  # type: ignore[no-any-return]

    def _pool_messages(self, states: Tensor, mask: Tensor, path_stats: Tensor) -> Tensor:
        """Return the messages to each target, pooled by each head: [Q, C, HEAD_COUNT * D]."""
        width = self.paths.linear.out_features
        shift, gate, logits = self.controls(states).split([width, width, HEAD_COUNT], -1)
        # Half of the heads average the messages. The others sum them, so that evidence accumulates over a long history.
        mean_logits, sum_logits = (logits + _MASKED_LOGIT * (1 - mask)).chunk(2, -1)
        attention = (torch.cat([mean_logits.softmax(1), sum_logits.sigmoid() / 2], -1) * mask).transpose(1, 2)
        edges = self.paths(path_stats).view(*path_stats.shape[:3], width)
        # The interaction unit: the bundle of paths is the edge, and it multiplies the history node's state.
        messages = torch.relu(edges + shift[:, None]) * (1 + gate[:, None])
        return (attention[:, None] @ messages).flatten(2)  # type: ignore[no-any-return]
