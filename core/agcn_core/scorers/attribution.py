"""Each history node's share of a score, measured by scoring again without that node."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.adjacency import NOT_FOUND
from agcn_core.model.onnx_session import OnnxRuntime
from agcn_core.sampler.history.layout import HistoryFeature
from agcn_core.sampler.history.sampler import HistorySample
from agcn_core.sampler.types import HistoryInputs
from agcn_core.scorers.model import convert_logits


class HistoryShares(NamedTuple):
    """One pair's history nodes other than the source, in descending order of their effect on the score."""

    keys: Int64Array
    shares: Scores  # They sum to 1, unless no node raises the score; then all are 0.
    scores_without: Scores


def compute_history_shares(runtime: OnnxRuntime, sample: HistorySample) -> list[HistoryShares]:
    """Run the network once more for each history node.

    A node's effect is the decrease of the logit when it is removed, and its share is its part of all positive effects.

    Args:
        runtime: The history network.
        sample: A complete sample.

    Returns:
        The shares of each pair of `sample`.
    """
    shares_by_pair = {}
    for inputs, pair_indices, history_keys in sample.blocks:
        logits = runtime.compute_logits(inputs)
        logits_without = np.stack(
            [runtime.compute_logits(_remove_history_node(inputs, index)) for index in range(history_keys.shape[1])], -1
        )
        is_neighbour = inputs.history[:, :, HistoryFeature.present] > inputs.history[:, :, HistoryFeature.is_source]
        for group, target in np.argwhere(pair_indices != NOT_FOUND):
            pair_logits = logits_without[group, target, is_neighbour[group]]
            order = np.argsort(pair_logits, kind="stable")
            effects = np.maximum(logits[group, target] - pair_logits[order], 0).astype(np.float64)
            shares_by_pair[int(pair_indices[group, target])] = HistoryShares(
                keys=history_keys[group, is_neighbour[group]][order],
                shares=effects / (effects.sum() or 1),
                scores_without=convert_logits(pair_logits[order]),
            )
    return [shares_by_pair[pair_index] for pair_index in range(sample.pair_count)]


def _remove_history_node(inputs: HistoryInputs, index: int) -> HistoryInputs:
    """Move the older nodes up by one rank, and make the last row padding."""
    indices = np.append(np.delete(np.arange(inputs.history.shape[1]), index), index)
    history = inputs.history.take(indices, 1)
    history[:, :, HistoryFeature.rank] = inputs.history[:, :, HistoryFeature.rank]
    history[:, -1] = 0
    return inputs._replace(
        history=history,
        history_tokens=inputs.history_tokens.take(indices, 1),
        path_stats=inputs.path_stats.take(indices, 2),
    )
