"""The join of the history nodes' rows with a target's rows, as functions that each handle one row.

A driver zeroes the buckets, and calls `count_row` for each history row, `allocate_buckets` for all buckets,
`insert_row` for each history row, and then `count_path` for each target row and each entry that `is_path` accepts.
Within a phase the order does not matter: the only shared writes are integer additions, so a GPU gives each row a thread
and makes those atomic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from agcn_core.arrays import Int32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import EdgeWindow, get_row_at_rank, is_newest_to_neighbour
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_int64, to_unsigned
from agcn_core.sampler.features.layout import SESSION_GAP_SECONDS
from agcn_core.sampler.features.transforms import (
    UNKNOWN_AGE,
    count_periods,
    get_age_seconds,
    is_same_day,
    is_same_value,
)
from agcn_core.sampler.history.layout import GAP_BOUNDS_SECONDS, GAP_MAGNITUDE_COUNT, RECENT_ROW_COUNT, PathStat
from agcn_core.sampler.history.planning import get_window
from agcn_core.sampler.history.types import HistoryParameters, JoinTable, SourceSide
from agcn_core.sampler.key_filter import FILTER_BITS
from agcn_core.timestamps import DAY

NO_DAY = -(2**31)


class RowFunctions(NamedTuple):
    count_row: Callable[[Graph, SourceSide, JoinTable, int, int], None]
    allocate_buckets: Callable[[JoinTable, int, int, Int32Array], None]
    insert_row: Callable[[Graph, HistoryParameters, SourceSide, JoinTable, int, int], None]
    count_path: Callable[[Graph, HistoryParameters, SourceSide, Any, Any, Int32Array], None]


class Probe(NamedTuple):
    """A target's row, as the last edge of paths. A record with these fields may replace it."""

    key: int  # The middle node.
    row: int
    age: int  # In seconds.
    day: int
    rank: int


def get_max_bound_count(row_count: int) -> int:
    """Return the size of `JoinTable.bucket_bounds` that `select_buckets` needs for up to `row_count` rows."""
    return 2 << row_count.bit_length()


@inline
def select_buckets(table: JoinTable, row_count: int) -> JoinTable:
    """Return the part of `table` that has a power of two of buckets, more than `row_count`."""
    bucket_count = 1
    while bucket_count <= row_count:
        bucket_count *= 2
    return JoinTable(table.bucket_bounds[: 2 * bucket_count], table.entries)


@inline
def _get_gap_magnitude(seconds: int) -> int:
    """Return the number of GAP_BOUNDS_SECONDS that `seconds` exceeds."""
    magnitude = 0
    for i in range(len(GAP_BOUNDS_SECONDS)):
        magnitude += seconds > GAP_BOUNDS_SECONDS[i]
    return magnitude


@inline
def get_bucket_end(table: JoinTable, key: int) -> int:
    """Return the index in `table.bucket_bounds` of the end of the bucket of `key`."""
    return to_unsigned(key >> FILTER_BITS & len(table.bucket_bounds) - 1 | 1)


@inline
def _is_path_edge(graph: Graph, source_key: int, owner_key: int, window: EdgeWindow, row: int) -> bool:
    """Return whether `row` is the newest edge from its owner to a node that can be the middle of a path."""
    key: int = graph.neighbour[to_unsigned(row)]
    return is_newest_to_neighbour(graph, window.end, row) & (key != source_key) & (key != owner_key)


@inline
def read_probe(graph: Graph, source: SourceSide, target: EdgeWindow, rank: int) -> Probe:
    """Read the target's row of `rank`."""
    row = get_row_at_rank(target, rank)
    time = graph.time[to_unsigned(row)]
    return Probe(
        graph.neighbour[to_unsigned(row)], row, get_age_seconds(time, source.now), count_periods(time, DAY), rank
    )


@inline
def find_entries(
    graph: Graph, source: SourceSide, table: JoinTable, target_key: int, target: EdgeWindow, probe: Probe
) -> tuple[int, int]:
    """Return the start and the length of the range of `table.entries` that may form paths with `probe`."""
    bucket_end = get_bucket_end(table, probe.key)
    start = to_int64(table.bucket_bounds[bucket_end - to_unsigned(1)])
    is_last_edge = _is_path_edge(graph, source.key, target_key, target, probe.row)
    return start, (table.bucket_bounds[bucket_end] - start) * is_last_edge


@inline
def find_history_index(source: SourceSide, key: int) -> int:
    """Return the index of the history node that has `key`, or NOT_FOUND."""
    for index in range(len(source.history_nodes)):
        if source.history_nodes[index].key == key:
            return index
    return NOT_FOUND


@inline
def is_path(probe_key: int, entry: Any, target_history_index: int) -> bool:
    """Return whether `entry` has the probe's middle node, and starts at a history node other than the target."""
    return (entry.key == probe_key) & (entry.history_index != target_history_index)  # type: ignore[no-any-return]


def build_row_functions(
    jit: Callable[[Any], Any],
    add: Callable[[Int32Array, int, int], int],
    add_bits: Callable[[Int32Array, int, int], None],
    compare: Callable[[Int32Array, Int32Array], int],
) -> RowFunctions:
    """Compile the row functions for one device, from its compiled primitives.

    Args:
        jit: The device's decorator for functions that kernels call.
        add: `add(array, index, value)` adds to an element, and returns its previous value.
        add_bits: `add_bits(array, start, bits)` adds bit i of `bits` to the element `start + i`.
        compare: `compare(values, other_values)` returns a bit for each index at which two arrays are equal.

    Returns:
        The functions of the four phases.
    """

    def count_row(graph: Graph, source: SourceSide, table: JoinTable, history_index: int, rank: int) -> None:
        history_node = source.history_nodes[to_unsigned(history_index)]
        window = get_window(history_node)
        row = get_row_at_rank(window, rank)
        is_inserted = _is_path_edge(graph, source.key, history_node.key, window, row)
        add(table.bucket_bounds, get_bucket_end(table, graph.neighbour[to_unsigned(row)]), to_int64(is_inserted))

    def allocate_buckets(table: JoinTable, first_bucket: int, end_bucket: int, entry_count: Int32Array) -> None:
        """Turn the counts of a range of buckets into empty ranges of entries, taken from the shared `entry_count`."""
        bounds, total = table.bucket_bounds, 0
        for bucket in range(first_bucket, end_bucket):
            total += bounds[to_unsigned(2 * bucket + 1)]
        start = to_int64(add(entry_count, to_unsigned(0), total))
        for bucket in range(first_bucket, end_bucket):
            size = bounds[to_unsigned(2 * bucket + 1)]
            bounds[to_unsigned(2 * bucket)] = bounds[to_unsigned(2 * bucket + 1)] = start
            start += size

    def insert_row(
        graph: Graph, params: HistoryParameters, source: SourceSide, table: JoinTable, history_index: int, rank: int
    ) -> None:
        history_node = source.history_nodes[to_unsigned(history_index)]
        window = get_window(history_node)
        row = get_row_at_rank(window, rank)
        if _is_path_edge(graph, source.key, history_node.key, window, row):
            key = graph.neighbour[to_unsigned(row)]
            entry = table.entries[to_unsigned(add(table.bucket_bounds, get_bucket_end(table, key), 1))]
            entry.key = key
            reference_row = row if history_node.source_row == NOT_FOUND else history_node.source_row
            time = graph.time[to_unsigned(row)]
            entry.reference_row = reference_row
            values = graph.values[to_unsigned(row)]
            is_missing = compare(values, params.missing_values)
            entry.matches = compare(values, graph.values[to_unsigned(reference_row)]) & ~is_missing
            entry.day = (
                count_periods(time, DAY) if is_same_day(time, graph.time[to_unsigned(reference_row)]) else NO_DAY
            )
            entry.age = get_age_seconds(time, source.now)
            entry.rank = rank
            entry.history_index = history_index

    def count_path(
        graph: Graph, params: HistoryParameters, source: SourceSide, probe: Any, entry: Any, path_counts: Int32Array
    ) -> None:
        offsets, context_columns = params.offsets, params.encoder.columns.context
        counts, values = path_counts[to_unsigned(entry.history_index)], graph.values[to_unsigned(probe.row)]
        gap, is_timed = entry.age - probe.age, to_int64(max(probe.age, entry.age) != UNKNOWN_AGE)
        gap_bin = (gap != 0) * (1 + _get_gap_magnitude(abs(gap)) + (gap < 0) * GAP_MAGNITUDE_COUNT)
        add(counts, to_unsigned(offsets.path_stats_gap + gap_bin), is_timed)
        is_followed = is_timed & (gap > 0) & (gap <= SESSION_GAP_SECONDS)  # A branch here is unpredictable.
        is_recent, is_penultimate_recent = to_int64(probe.rank < RECENT_ROW_COUNT), entry.rank < RECENT_ROW_COUNT
        fixed_bits = (
            1 << PathStat.paths.value
            | is_recent << PathStat.recent_last.value
            | (is_followed & is_recent) << PathStat.followed_recent_last.value
            | (is_followed & is_penultimate_recent) << PathStat.followed_recent_penultimate.value
        )
        add_bits(counts, 0, fixed_bits)
        matches = entry.matches & compare(values, graph.values[to_unsigned(entry.reference_row)])
        add_bits(counts, offsets.path_stats_same, matches | to_int64(entry.day == probe.day) << len(values))
        for i in range(len(context_columns)):
            is_match = to_int64(is_same_value(values[context_columns[i]], source.context[context_columns[i]]))
            add(counts, to_unsigned(offsets.path_stats_context + i), is_match)
        if params.limits.has_several_edge_types:
            add(counts, to_unsigned(offsets.path_stats_last_row_type + graph.row_type[to_unsigned(probe.row)]), 1)

    return RowFunctions(jit(count_row), jit(allocate_buckets), jit(insert_row), jit(count_path))
