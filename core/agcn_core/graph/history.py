"""Point-in-time reads of a node: its newest `cap` rows strictly before a cutoff."""

from typing import NamedTuple, cast

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph, find_slot
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_int64, to_unsigned
from agcn_core.timestamps import MAX_TIMESTAMP, NO_TIMESTAMP

# A key that no node has. numba would type a plain 0 as a literal, and compile each callee a second time.
NULL_KEY = cast(int, np.int64(0))
_MAX_MISSING_KEYS = 8192


class TimeContext(NamedTuple):
    """The part of the graph that one query may read."""

    cutoff: int  # Only edges strictly before this timestamp are visible.
    now: int  # The timestamp from which ages are measured.
    cap: int  # The maximum number of visible rows of a node.


class EdgeWindow(NamedTuple):
    """The visible rows of a node: `start:end`, oldest first, without one contiguous run of masked rows."""

    slot: int
    start: int
    end: int
    masked_end: int  # The `masked_count` rows before this row are masked.
    masked_count: int
    size: int  # The number of visible rows.
    degree: int  # `size` plus the older rows beyond the cap.
    first_time: int  # The timestamp of the node's oldest edge, or MAX_TIMESTAMP.
    nominal_size: int  # `size`, had older rows replaced the masked ones. Unlike `size`, it cannot reveal a mask.


def allocate_missing_keys() -> Int64Array:
    """Return an empty `missing_keys` buffer for `read_edge_window`."""
    return np.zeros(_MAX_MISSING_KEYS, np.int64)


def list_missing_keys(missing_keys: Int64Array) -> Int64Array:
    """Return a view of the keys in a `missing_keys` buffer."""
    return missing_keys[1 : missing_keys[0] + 1]


@inline
def get_row_at_rank(window: EdgeWindow, rank: int) -> int:
    """Return the graph row at a recency rank in `window`. Rank 0 is the newest row."""
    row = window.end - 1 - rank
    return row - window.masked_count if row < window.masked_end else row


@inline
def is_newest_to_neighbour(graph: Graph, window_end: int, row: int) -> bool:
    """Return whether no row of the node between `row` and `window_end` has the same neighbour."""
    distance = to_int64(graph.repeat_distance[to_unsigned(row)])
    return (distance == 0) | (row + distance >= window_end)


@inline
def find_lower_bound(values: Int64Array, start: int, end: int, min_value: int) -> int:
    """Return the first index in the sorted `values[start:end]` whose value is at least `min_value`, or `end`."""
    count = end - start
    while count > 1:  # A binary search that compiles without branches.
        half = count >> 1
        start += half * (values[to_unsigned(start + half - 1)] < min_value)
        count -= half
    return start + 1 if count == 1 and values[start] < min_value else start


@inline
def count_rows_since(graph: Graph, window: EdgeWindow, timestamp: int) -> int:
    """Count the timed rows of `window` at or after `timestamp`."""
    timestamp = max(timestamp, NO_TIMESTAMP + 1)
    if window.start == window.end or graph.time[to_unsigned(window.start)] >= timestamp:  # Usual for a busy node.
        return window.end - window.start
    return window.end - find_lower_bound(graph.time, window.start, window.end, timestamp)


@inline
def _find_untimed_rows(graph: Graph, start: int, end: int, neighbour_key: int) -> tuple[int, int]:
    """Return the range of untimed rows to `neighbour_key`. It is contiguous: they sort first, and by neighbour."""
    if neighbour_key == NULL_KEY or start == end or graph.time[start] != NO_TIMESTAMP:
        return start, start
    end = find_lower_bound(graph.time, start, end, NO_TIMESTAMP + 1)
    run_start = run_end = find_lower_bound(graph.neighbour, start, end, neighbour_key)
    while run_end < end and graph.neighbour[run_end] == neighbour_key:
        run_end += 1
    return run_start, run_end


@inline
def has_untimed_edge(graph: Graph, window: EdgeWindow, neighbour_key: int, masked_key: int) -> bool:
    """Return whether `window`, which was read with `masked_key`, has a visible untimed edge to `neighbour_key`."""
    run_start, run_end = _find_untimed_rows(graph, window.start, window.end, neighbour_key)
    return run_end > run_start and neighbour_key != masked_key


@inline
def read_edge_window(
    graph: Graph, time_context: TimeContext, key: int, masked_key: int, missing_keys: Int64Array
) -> EdgeWindow:
    """Return the visible rows of a node.

    Kernels read records only through this function, so the service learns what to fetch from the kernels themselves.

    Args:
        graph: A complete graph, or a cache of records.
        time_context: The cutoff and the cap.
        key: The node to read. An unknown node has an empty window.
        masked_key: Untimed edges to this node are masked, because they may be the label. NULL_KEY masks none.
        missing_keys: A count, followed by that many keys. `key` is appended, while there is capacity, if `graph`
            is a cache in which the record is absent or stale.
    """
    slot = find_slot(graph, key)
    if (
        not graph.is_complete
        and (slot == NOT_FOUND or graph.nodes[slot].stale)
        and missing_keys[0] + 1 < len(missing_keys)
    ):
        missing_keys[0] += 1
        missing_keys[missing_keys[0]] = key
    if slot == NOT_FOUND:
        return EdgeWindow(slot, 0, 0, 0, 0, 0, 0, MAX_TIMESTAMP, 0)
    node = graph.nodes[slot]
    if not graph.is_complete:
        node.is_used = True
    cutoff = time_context.cutoff
    end = node.end if cutoff == MAX_TIMESTAMP else find_lower_bound(graph.time, node.start, node.end, cutoff)
    start = max(node.start, end - time_context.cap)
    masked_start, masked_end = _find_untimed_rows(graph, start, end, masked_key)
    masked_count = masked_end - masked_start
    degree = node.dropped + end - node.start - masked_count
    first_row = masked_end if masked_start == node.start else node.start
    first_time = min(node.first, graph.time[first_row]) if first_row < end else node.first
    size = end - start - masked_count
    nominal_size = min(degree, end - start) if size else 0
    return EdgeWindow(slot, start, end, masked_end, masked_count, size, degree, first_time, nominal_size)


@inline
def get_masked_key(graph: Graph, window: EdgeWindow) -> int:
    """Return the neighbour of the masked rows of `window`, or NULL_KEY if there are none."""
    return graph.neighbour[window.masked_end - 1] if window.masked_count else NULL_KEY


@inline
def convert_to_format_1(window: EdgeWindow) -> EdgeWindow:
    """Return `window` as models of format 1 were trained on it: its age and its size still reveal masked rows."""
    first_time = NO_TIMESTAMP if window.masked_count and window.size else window.first_time
    slot, start, end, masked_end, masked_count, size, degree = window[:7]
    return EdgeWindow(slot, start, end, masked_end, masked_count, size, degree, first_time, size)


@inline
def find_version(graph: Graph, time_context: TimeContext, slot: int) -> int:
    """Return the row of `graph.version_values` that is valid at the cutoff for the node in `slot`, or NOT_FOUND."""
    if slot == NOT_FOUND:
        return NOT_FOUND
    node = graph.nodes[slot]
    # A version is valid from its timestamp on, so one exactly at the cutoff counts.
    version = find_lower_bound(
        graph.version_time, to_int64(node.version_start), to_int64(node.version_end), time_context.cutoff + 1
    )
    return version - 1 if version > node.version_start else NOT_FOUND
