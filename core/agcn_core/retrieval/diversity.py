"""Diversified ordering of a scored list: greedy inference in a determinantal point process.

An item's interests are its triangles of orders 0 and 1. Two items are similar to the extent that those triangles share
corners. Each rank goes to the item with the greatest (1 - diversity) * log(score) + diversity * log(novelty), where
novelty is the component of its interests that the higher-ranked items do not span.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Float32Array, Int64Array, Scores
from agcn_core.item_index.serialization import IndexCells, locate_entry
from agcn_core.jit.decorators import inline, kernel

DIVERSITY_POOL_SIZE = 512  # The number of top-scoring candidates that take part.
MAX_DIVERSIFIED_RANKS = 100  # The number of ranks that are diversified. The rest of a list is ordered by score.
_INTEREST_ORDERS = 2
_INTEREST_DIMENSION = 256  # Corners are hashed, with a sign, into a vector of this size.
_MIN_NOVELTY = 0.01  # The component of an item that no other spans, so that identical items still have an order.


class _SelectionState(NamedTuple):
    interests: Float32Array  # [_INTEREST_DIMENSION, items]; a column has norm sqrt(1 - _MIN_NOVELTY), or is 0.
    factors: Float32Array  # [ranks, items]: the rows of the Cholesky factor.
    novelty: Float32Array  # 0 for an item that is already selected.


def diversify(scores: Scores, index_entries: Sequence[bytes], diversity: float, top_k: int | None) -> Int64Array:
    """Order a scored list by relevance and novelty.

    Args:
        scores: The score of each item, in descending order.
        index_entries: The index entries of the first DIVERSITY_POOL_SIZE items.
        diversity: The weight of novelty, from 0 to 1.
        top_k: The maximum length of the result, or None for all items.

    Returns:
        Indices into `scores`, in the diversified order.
    """
    size = len(index_entries)
    selected = np.zeros(min(top_k or MAX_DIVERSIFIED_RANKS, MAX_DIVERSIFIED_RANKS, size), np.int64)
    if size:
        # Built-in scorers return zeros. The floor ranks them low, but lets novelty still promote them.
        relevance = (1 - diversity) * np.log(np.fmax(scores[:size], max(1e-300, 1e-6 * scores[0])))
        state = _SelectionState(
            interests=np.zeros((_INTEREST_DIMENSION, size), np.float32),
            factors=np.zeros((len(selected), size), np.float32),
            novelty=np.ones(size, np.float32),
        )
        _select_items(IndexCells.from_entries(index_entries), state, relevance, diversity, selected)
    if len(selected) == top_k:
        return selected
    return np.concatenate([selected, np.delete(np.arange(len(scores)), selected)])[:top_k]


@kernel
def _select_items(
    cells: IndexCells, state: _SelectionState, relevance: Scores, diversity: float, selected: Int64Array
) -> None:
    _hash_interests(cells, state.interests)
    _normalise_columns(state.interests, state.factors[0])
    for rank in range(len(selected)):
        best_gain = -np.inf
        for item in range(len(relevance)):
            if relevance[item] <= best_gain:
                break  # Novelty can only lower the gain, and relevance is descending.
            gain = relevance[item] + diversity * np.log(state.novelty[item])
            if gain > best_gain:
                selected[rank] = item
                best_gain = gain
        _update_cholesky(state, rank, selected[rank])


@inline
def _hash_interests(cells: IndexCells, interests: Float32Array) -> None:
    offset = 0
    for item in range(interests.shape[1]):
        members, triangles = locate_entry(cells, offset)
        for triangle in cells.triangles[triangles]:
            if triangle.order < _INTEREST_ORDERS:
                for corner in (triangle.a, triangle.b, triangle.c):
                    key = cells.members[members.start + corner].key
                    interests[key & (_INTEREST_DIMENSION - 1), item] += triangle.score if key < 0 else -triangle.score
        offset = triangles.stop


@inline
def _normalise_columns(interests: Float32Array, scales: Float32Array) -> None:
    for row in range(_INTEREST_DIMENSION):
        for item in range(len(scales)):
            scales[item] += interests[row, item] * interests[row, item]
    for item in range(len(scales)):
        scales[item] = np.sqrt((1 - _MIN_NOVELTY) / scales[item]) if scales[item] > 0 else 0
    for row in range(_INTEREST_DIMENSION):
        for item in range(len(scales)):
            interests[row, item] *= scales[item]
    scales[:] = 0


@inline
def _update_cholesky(state: _SelectionState, rank: int, selected_item: int) -> None:
    """Add a row to the Cholesky factor, and subtract the component along `selected_item` from each novelty."""
    factor, novelty = state.factors[rank], state.novelty
    for row in range(_INTEREST_DIMENSION):
        _add_scaled(factor, state.interests[row], state.interests[row, selected_item])
    for earlier_rank in range(rank):
        _add_scaled(factor, state.factors[earlier_rank], -state.factors[earlier_rank, selected_item])
    scale = 1 / np.sqrt(novelty[selected_item])
    novelty[selected_item] = 0
    for item in range(len(factor)):
        factor[item] *= scale
        if novelty[item] > 0:
            novelty[item] = max(novelty[item] - factor[item] * factor[item], _MIN_NOVELTY)


@inline
def _add_scaled(total: Float32Array, row: Float32Array, scale: float) -> None:
    if scale != 0:
        for item in range(len(total)):
            total[item] += scale * row[item]
