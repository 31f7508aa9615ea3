"""The co-occurrence graph: two events of a user that fit in one window add 1 to the weight between their items.

The events of a basket have no order, so a weight is the mean over all their orders. One item's weights are summed at a
time and pruned at once, so the whole graph is never in memory.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.config.root import TriangleSettings
from agcn_core.item_index.ragged_array import (
    NEIGHBOUR_DTYPE,
    RaggedArray,
    build_ragged_array,
    get_row_slice,
    insert_top_k,
)
from agcn_core.jit.decorators import inline, kernel

# In a larger basket, an item shares its weight among this many items on each side, which keeps the work linear.
MAX_BASKET_DISTANCE = 128


class _WeightAccumulator(NamedTuple):
    weights: NDArray[np.float64]  # For each item.
    touched: Int32Array  # The items whose weight is not 0.


def find_strongest_neighbours(events: NDArray[Any], item_count: int, settings: TriangleSettings) -> RaggedArray:
    """Return each item's highest-weighted co-occurrence neighbours, in descending order of weight."""
    ends = np.bincount(events["item"], minlength=item_count).cumsum()
    occurrences = RaggedArray(np.append(0, ends), np.empty(len(events), np.int32))
    _index_occurrences(events, ends, occurrences.rows)
    accumulator = _WeightAccumulator(np.zeros(item_count), np.zeros(item_count, np.int32))

    def fill_chunk(first_item: int, rows: NDArray[Any], counts: Int64Array) -> None:
        _select_neighbours(
            events, occurrences, settings.window, settings.min_weight, accumulator, first_item, rows, counts
        )

    return build_ragged_array(item_count, settings.neighbours, NEIGHBOUR_DTYPE, fill_chunk)


@kernel
def _index_occurrences(events: NDArray[Any], ends: Int64Array, event_indices: Int32Array) -> None:
    for event_index in range(len(events)):
        ends[events[event_index].item] -= 1
        event_indices[ends[events[event_index].item]] = event_index


@kernel
def _select_neighbours(
    events: NDArray[Any],
    occurrences: RaggedArray,
    window: int,
    min_weight: float,
    accumulator: _WeightAccumulator,
    first_item: int,
    rows: NDArray[Any],
    counts: Int64Array,
) -> None:
    for row in range(len(rows)):
        item = first_item + row
        touched_count = 0
        for event_index in occurrences.rows[get_row_slice(occurrences, item)]:
            touched_count = _accumulate_event(events, event_index, window, accumulator, touched_count)
        for other in accumulator.touched[:touched_count]:
            weight = np.float32(accumulator.weights[other])
            accumulator.weights[other] = 0
            if other != item and weight >= np.float32(min_weight):
                counts[row] = insert_top_k(rows[row], counts[row], other, weight)


@inline
def _accumulate_event(
    events: NDArray[Any], event_index: int, window: int, accumulator: _WeightAccumulator, touched_count: int
) -> int:
    """Add the weights that one event contributes, a basket at a time, and return the new `touched_count`."""
    event = events[event_index]
    offset = max(0, event.start - window + 1)
    while offset < min(len(events), event.end + window - 1):
        other = events[offset]
        offset = other.end
        pair_count = _count_pairs_in_window(event, other, window) if other.user == event.user else 0
        if pair_count == 0:
            continue
        share = pair_count / _count_pairs_in_window(event, other, MAX_BASKET_DISTANCE + 1)
        start = max(other.start, event_index - MAX_BASKET_DISTANCE)
        end = min(other.end, event_index + MAX_BASKET_DISTANCE + 1)
        for other_index in range(start, end):
            item = events[other_index].item
            if accumulator.weights[item] == 0:
                accumulator.touched[touched_count] = item
                touched_count += 1
            accumulator.weights[item] += share
    return touched_count


@inline
def _count_pairs_in_window(event: Any, other: Any, window: int) -> int:
    """Count the pairs of positions, one in the basket of each event, that fit in one window."""
    size, other_size = np.int64(event.end - event.start), np.int64(other.end - other.start)
    if event.start == other.start:
        return _sum_up_to(size - 1) - _sum_up_to(size - window)
    remaining = window - 1 - max(other.start - event.end, event.start - other.end)
    return (
        _sum_up_to(remaining)
        - _sum_up_to(remaining - size)
        - _sum_up_to(remaining - other_size)
        + _sum_up_to(remaining - size - other_size)
    )


@inline
def _sum_up_to(last: Any) -> int:
    return int(last * (last + 1) // 2) if last > 0 else 0
