"""The networks on an enclosing subgraph, in torch: `pooled` and the paper's variants.

B is pairs, N nodes, E edges, P paths and D the width of a node's state.

The attribute names of submodules and buffers are state-dict keys, which checkpoints store.

Every sum over neighbours is a product with a one-hot matrix. Scatter operators would be shorter, but in ONNX Runtime
they are either wrong on several threads or slow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agcn_core.config.model import NetworkSettings, Variant
from agcn_core.sampler.features.layout import FeatureLayout, NodeFeature, PathFeature
from agcn_core.sampler.types import NetworkInputs
from agcn_export.layers import TOKEN_WIDTH, Projection, TokenEmbedding

PATH_WIDTH = 32


class VariantComponents(NamedTuple):
    has_path_unit: bool
    message_type: str | None  # How an edge's attributes enter a message; None for no GCN at all.
    has_extensions: bool  # Activity, the learned path encoder and item vectors, which the paper does not have.


VARIANTS: dict[Variant, VariantComponents] = {
    "pooled": VariantComponents(has_path_unit=True, message_type="interaction", has_extensions=True),
    "published": VariantComponents(has_path_unit=True, message_type="interaction", has_extensions=False),
    "path-only": VariantComponents(has_path_unit=True, message_type=None, has_extensions=False),
    "concat": VariantComponents(has_path_unit=False, message_type="concat", has_extensions=False),
    "seal": VariantComponents(has_path_unit=False, message_type="plain", has_extensions=False),
}


class GcnLayer(nn.Module):
    """V_y' = f(((V_y W_V + sum over x of (E_xy W_E) * (V_x W_V)) / (|N(y)| + 1)) W)"""

    def __init__(self, width: int, message_type: str) -> None:
        super().__init__()
        self.message_type = message_type
        self.joined = nn.Linear(2 * width, width, bias=False) if message_type == "concat" else None
        self.w = nn.Linear(width, width)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor, normaliser: Tensor) -> Tensor:
        """Return the new states [B * R, D] of the first R nodes.

        nodes is V W_V [B, N, D], edges is E W_E [B, 2E, D], senders [B, 2E, N], receivers [B, R, 2E], and normaliser
        is 1 / (|N(y)| + 1) [B, R, 1].
        """
        messages = senders @ nodes
        if self.message_type == "interaction":
            messages = edges * messages
        elif self.joined is not None:
            messages = self.joined(torch.cat([edges, messages], -1))
        own_states = nodes if receivers.shape[1] == nodes.shape[1] else nodes[:, : receivers.shape[1]]
        return torch.relu(self.w(((own_states + receivers @ messages) * normaliser).flatten(0, 1)))


class Gcn(nn.Module):
    def __init__(self, layout: FeatureLayout, settings: NetworkSettings, components: VariantComponents) -> None:
        super().__init__()
        names = layout.names
        width = settings.width
        activity_columns = (NodeFeature.degree.name, NodeFeature.idle.name)
        column_mask = [components.has_extensions or name not in activity_columns for name in names["nodes"]]
        self.first_w_v = Projection(column_mask, TOKEN_WIDTH * len(names["node_tokens"]), width)
        self.w_v = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(settings.layers - 1))
        self.w_e = Projection([True] * len(names["edges"]), TOKEN_WIDTH * len(names["edge_tokens"]), width)
        nn.init.ones_(self.w_e.linear.bias)  # Initially, an edge passes its message through unchanged.
        self.layers = nn.ModuleList(GcnLayer(width, components.message_type or "") for _ in range(settings.layers))

    def forward(
        self, nodes: tuple[Tensor, Tensor], edges: tuple[Tensor, Tensor], senders: Tensor, receivers: Tensor
    ) -> Tensor:
        """Return the final states of the source and the target [B, 2D]. The last layer computes no other node's."""
        node_count = senders.shape[2]
        width = self.w_e.linear.out_features
        states = self.first_w_v(*nodes)
        projected = self.w_e(*edges).view(-1, senders.shape[1] // 2, width)
        directed_edges = torch.cat([projected, projected], 1)
        normaliser = 1 / (receivers.sum(2, keepdim=True) + 1)
        for layer, w_v in zip(self.layers, self.w_v, strict=False):
            states = w_v(layer(states.view(-1, node_count, width), directed_edges, senders, receivers, normaliser))
        states = states.view(-1, node_count, width)
        states = self.layers[-1](states, directed_edges, senders, receivers[:, :2], normaliser[:, :2])
        return states.view(-1, 2 * width)  # type: ignore[no-any-return]


class PathEncoder(nn.Module):
    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.first = Projection([True] * len(layout.names["paths"]), 0, PATH_WIDTH)
        self.second = nn.Linear(PATH_WIDTH, PATH_WIDTH)

    def forward(self, paths: Tensor) -> Tensor:
        """[B, P, columns] -> [B, PATH_WIDTH]: a small MLP on each path, summed over the paths that are present."""
        encoded = torch.relu(self.second(torch.relu(self.first(paths)))).view(-1, paths.shape[1], PATH_WIDTH)
        return (paths[:, None, :, PathFeature.present] @ encoded)[:, 0]


class Network(nn.Module):
    def __init__(self, layout: FeatureLayout, token_count: int, settings: NetworkSettings) -> None:
        super().__init__()
        self.components = components = VARIANTS[settings.variant]
        names = layout.names
        self.embedding = TokenEmbedding(token_count)
        self.gcn = Gcn(layout, settings, components) if components.message_type else None
        self.path_encoder = PathEncoder(layout) if components.has_extensions else None
        path_unit_prefixes = ("path_sums.", "context_paths.") if components.has_path_unit else ()
        column_mask = [components.has_extensions or name.startswith(path_unit_prefixes) for name in names["pair"]]
        extra_width = 2 * settings.width if self.gcn else 0
        if components.has_extensions:
            extra_width += PATH_WIDTH + TOKEN_WIDTH * len(names["pair_tokens"])
        self.first = Projection(column_mask, extra_width, settings.hidden)
        self.second = nn.Linear(settings.hidden, settings.hidden // 2)
        self.last = nn.Linear(settings.hidden // 2, 1)

    def calibrate(self, blocks: Sequence[NetworkInputs]) -> None:
        """Set the standardisation of each projection from a sample of inputs, ignoring padding rows."""
        pair, paths, nodes, edges = (
            torch.cat([torch.from_numpy(getattr(inputs, name)) for inputs in blocks])
            for name in ("pair", "paths", "nodes", "edges")
        )
        self.first.calibrate(pair)
        if self.path_encoder:
            self.path_encoder.first.calibrate(paths[paths.any(-1)])
        if self.gcn:
            self.gcn.first_w_v.calibrate(nodes[nodes.any(-1)])
            self.gcn.w_e.calibrate(edges[edges.any(-1)])

    def forward(
        self,
        pair: Tensor,
        pair_tokens: Tensor,
        paths: Tensor,
        nodes: Tensor,
        node_tokens: Tensor,
        edges: Tensor,
        edge_tokens: Tensor,
        senders: Tensor,
        receivers: Tensor,
    ) -> Tensor:
        """Return the logit of each pair [B]. `agcn_core.sampler.types.NetworkInputs` gives the input shapes."""
        parts = [pair]
        if self.gcn:
            attributes = (nodes, self.embedding(node_tokens)), (edges, self.embedding(edge_tokens))
            parts.append(self.gcn(*attributes, senders, receivers))
        if self.path_encoder:
            parts += [self.path_encoder(paths), self.embedding(pair_tokens)]
        hidden = torch.relu(self.first(*parts))
        hidden = torch.relu(self.second(hidden))
        return self.last(hidden).view(-1)  # type: ignore[no-any-return]
