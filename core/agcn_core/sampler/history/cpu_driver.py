"""The driver of the row functions on a CPU core.

Most rows lead to no path. The targets' rows therefore pass through a Bloom filter of the history's neighbours first,
and the history, unless it is very short, through one of the targets'. Neither changes a count.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.config.model import MAX_HISTORY
from agcn_core.config.root import MAX_CAP
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import EdgeWindow, get_row_at_rank
from agcn_core.jit.decorators import inline, kernel
from agcn_core.jit.intrinsics import prefetch, to_int64, to_unsigned
from agcn_core.jit.vectors import LANE_COUNT, find_equal_elements, increment_elements, write_sequence
from agcn_core.sampler.features.transforms import log2p
from agcn_core.sampler.features.value_matching import count_matching_rows
from agcn_core.sampler.history.features import (
    COMPARISON_COUNT,
    COMPARISON_ROW_COUNTS,
    CONTEXT_COMPARISON,
    complete_path_stats,
    copy_planned_columns,
    count_rows_around,
    get_compared_value,
    write_history_row,
    write_source_row,
    write_target_row,
)
from agcn_core.sampler.history.join import (
    Probe,
    build_row_functions,
    find_entries,
    find_history_index,
    get_bucket_end,
    get_max_bound_count,
    is_path,
    read_probe,
    select_buckets,
)
from agcn_core.sampler.history.layout import PathStat
from agcn_core.sampler.history.planning import get_source_side, get_window
from agcn_core.sampler.history.types import JOIN_ENTRY_DTYPE, HistoryParameters, JoinTable, SamplePlan, SourceSide
from agcn_core.sampler.key_filter import add_key, allocate_key_filter, prefilter_rows
from agcn_core.sampler.types import HistoryInputs

_INSERTION_COST = 40  # Of a history row, as a multiple of the cost of adding a target's row to the filter.
_PROBE_DTYPE = np.dtype([(name, np.int64) for name in Probe._fields], align=True)
# A candidate path is the index of a probe above the index of an entry, which has this many bits. 32 bits hold both.
_ENTRY_BITS = ((MAX_HISTORY + 1) * MAX_CAP).bit_length()
_MAX_LISTED_PATHS = 2048


class CpuBuffers(NamedTuple):
    join_table: JoinTable
    entry_count: Int32Array
    target_filter: Int64Array  # A key filter of all targets' neighbours.
    history_filter: Int64Array  # A key filter of the neighbours in `join_table`.
    history_ranks: Int32Array  # [history nodes, cap + 1]: the rows that pass `target_filter`.
    history_rank_counts: Int64Array
    target_ranks: Int32Array  # [2, cap + 1]: the rows that pass `history_filter`, of an even and of an odd target.
    probes: NDArray[Any]  # Of _PROBE_DTYPE, for one target.
    paths: NDArray[np.uint32]  # Candidate paths.
    path_counts: Int32Array  # [history nodes, columns of `path_stats`], for one target, and a row of padding.
    compared_values: Int32Array  # In the shape of `match_counts`.
    match_counts: Int32Array


def allocate_cpu_buffers(params: HistoryParameters, path_stat_count: int) -> CpuBuffers:
    """Allocate the scratch buffers of `run_plan`, for `path_stats` with `path_stat_count` columns."""
    history_count, cap = params.limits.max_history_count, params.limits.cap
    row_count, attribute_count = history_count * cap, params.frequent_values.shape[1]
    return CpuBuffers(
        join_table=JoinTable(np.zeros(get_max_bound_count(row_count), np.int32), np.zeros(row_count, JOIN_ENTRY_DTYPE)),
        entry_count=np.zeros(1, np.int32),
        target_filter=allocate_key_filter(),
        history_filter=allocate_key_filter(),
        history_ranks=np.zeros((history_count, cap + 1), np.int32),
        history_rank_counts=np.zeros(history_count, np.int64),
        target_ranks=np.zeros((2, cap + 1), np.int32),
        probes=np.zeros(cap, _PROBE_DTYPE),
        paths=np.zeros(_MAX_LISTED_PATHS + row_count + LANE_COUNT, np.uint32),
        path_counts=np.zeros((history_count + 1, path_stat_count), np.int32),
        compared_values=np.zeros((COMPARISON_COUNT, attribute_count), np.int32),
        match_counts=np.zeros((COMPARISON_COUNT, attribute_count), np.int32),
    )


@inline
def _add(array: Int32Array, index: int, value: int) -> int:
    previous = to_int64(array[index])
    array[index] = previous + value
    return previous


_count_row, _allocate_buckets, _insert_row, _count_path = build_row_functions(
    inline, _add, increment_elements, find_equal_elements
)


@kernel
def run_plan(
    graph: Graph, params: HistoryParameters, buffers: CpuBuffers, plan: SamplePlan, inputs: HistoryInputs
) -> None:
    """Fill the zeroed `inputs`, whose leading axes are those of `plan`."""
    for group in range(len(plan.sources)):
        targets = plan.targets[group][: plan.sources[group].target_count]
        if not len(targets):
            continue
        source = get_source_side(plan, group)
        for comparison in range(COMPARISON_COUNT):
            for column in range(len(source.context)):
                buffers.compared_values[comparison, column] = get_compared_value(
                    graph, params, source, comparison, column
                )
        _count_matches(graph, params, buffers, source.window)
        write_source_row(graph, params, source, buffers.match_counts, inputs.source[group], inputs.source_tokens[group])
        for index in range(len(source.history_nodes)):
            write_history_row(
                graph, params, source, index, inputs.history[group, index], inputs.history_tokens[group, index]
            )
        _fill_target_filter(graph, buffers, targets, plan.sources[group].history_row_count)
        table = _build_join_table(graph, params, source, buffers)
        next_rank_count = _prefetch_rows(graph, buffers, table, get_window(targets[0]), buffers.target_ranks[0])
        for index in range(len(targets)):
            target, ranks = targets[index], buffers.target_ranks[index % 2][:next_rank_count]
            if index + 1 < len(targets):  # Its rows arrive from memory while this target is processed.
                next_window, next_ranks = get_window(targets[index + 1]), buffers.target_ranks[(index + 1) % 2]
                next_rank_count = _prefetch_rows(graph, buffers, table, next_window, next_ranks)
            _count_matches(graph, params, buffers, get_window(target))
            features, tokens = inputs.target[group, index], inputs.target_tokens[group, index]
            write_target_row(graph, params, source, target, buffers.match_counts, features, tokens)
            _count_paths(graph, params, source, table, buffers, target, ranks)
            _write_path_stats(graph, params, source, target, buffers.path_counts, inputs.path_stats[group, index])
            copy_planned_columns(plan.target_columns[group, index], features)
            for node in range(len(source.history_nodes) if plan.path_columns.shape[3] else 0):
                copy_planned_columns(plan.path_columns[group, index, node], inputs.path_stats[group, index, node])


@inline
def _count_matches(graph: Graph, params: HistoryParameters, buffers: CpuBuffers, window: EdgeWindow) -> None:
    """Fill the rows of `buffers.match_counts` that the model reads."""
    columns, match_counts = params.encoder.columns, buffers.match_counts
    for comparison in range(COMPARISON_COUNT):
        read_columns = columns.context if comparison == CONTEXT_COMPARISON else columns.edge_tokens
        if comparison >= CONTEXT_COMPARISON and not len(read_columns):
            continue
        # The comparisons with the source's newest edge are nested, so each continues the previous one.
        is_nested = 0 < comparison < CONTEXT_COMPARISON
        first_rank = COMPARISON_ROW_COUNTS[comparison - 1] if is_nested else 0
        values, counts = buffers.compared_values[comparison], match_counts[comparison]
        count_matching_rows(graph, window, first_rank, COMPARISON_ROW_COUNTS[comparison], values, counts)
        for column in range(len(counts) if is_nested else 0):
            counts[column] += match_counts[comparison - 1, column]


@inline
def _fill_target_filter(graph: Graph, buffers: CpuBuffers, targets: NDArray[Any], history_row_count: int) -> None:
    """Add the targets' neighbours to the filter, or let it pass every key if that costs less."""
    target_row_count = 0
    for target in targets:
        target_row_count += target.size
    if target_row_count > _INSERTION_COST * history_row_count:
        buffers.target_filter[:] = -1
        return
    buffers.target_filter[:] = 0
    for target in targets:
        for row in range(target.start, target.end):
            add_key(buffers.target_filter, graph.neighbour[to_unsigned(row)])


@inline
def _build_join_table(graph: Graph, params: HistoryParameters, source: SourceSide, buffers: CpuBuffers) -> JoinTable:
    """Index the history rows that pass `buffers.target_filter`, and fill `buffers.history_filter`."""
    row_count = 0
    for history_index in range(len(source.history_nodes)):
        window = get_window(source.history_nodes[history_index])
        passed_count = prefilter_rows(graph, buffers.target_filter, window, buffers.history_ranks[history_index])
        buffers.history_rank_counts[history_index] = passed_count
        row_count += passed_count
    table = select_buckets(buffers.join_table, row_count // 2)  # A smaller table stays in the CPU cache.
    table.bucket_bounds[:] = 0
    buffers.history_filter[:] = 0
    for history_index in range(len(source.history_nodes)):
        window = get_window(source.history_nodes[history_index])
        for rank in buffers.history_ranks[history_index][: buffers.history_rank_counts[history_index]]:
            _count_row(graph, source, table, history_index, to_int64(rank))
            row = get_row_at_rank(window, to_int64(rank))
            add_key(buffers.history_filter, graph.neighbour[to_unsigned(row)])
            prefetch(graph.time, row)
            prefetch(graph.values, row)
    buffers.entry_count[0] = 0
    _allocate_buckets(table, 0, len(table.bucket_bounds) // 2, buffers.entry_count)
    for history_index in range(len(source.history_nodes)):
        for rank in buffers.history_ranks[history_index][: buffers.history_rank_counts[history_index]]:
            _insert_row(graph, params, source, table, history_index, to_int64(rank))
    return table


@inline
def _prefetch_rows(graph: Graph, buffers: CpuBuffers, table: JoinTable, target: EdgeWindow, ranks: Int32Array) -> int:
    """Write the ranks of the rows that pass `buffers.history_filter`, prefetch those, and return their count."""
    rank_count = prefilter_rows(graph, buffers.history_filter, target, ranks)
    for rank in ranks[:rank_count]:
        row = get_row_at_rank(target, to_int64(rank))
        prefetch(graph.time, row)
        prefetch(table.bucket_bounds, to_int64(get_bucket_end(table, graph.neighbour[to_unsigned(row)])))
        prefetch(graph.repeat_distance, row)
    return rank_count


@inline
def _count_paths(
    graph: Graph,
    params: HistoryParameters,
    source: SourceSide,
    table: JoinTable,
    buffers: CpuBuffers,
    target: Any,
    ranks: Int32Array,
) -> None:
    """Add the paths through the target's rows of `ranks` to `buffers.path_counts`.

    A loop over a bucket for each row would mispredict most of its branches. So one pass lists the candidate paths,
    one filters them, and one counts them, each without a branch that depends on the data.
    """
    key, window, probes, paths = target.key, get_window(target), buffers.probes, buffers.paths
    history_index, probe_count = find_history_index(source, key), 0
    while probe_count < len(ranks):
        candidate_count = path_count = 0
        while probe_count < len(ranks) and candidate_count < _MAX_LISTED_PATHS:
            probe = read_probe(graph, source, window, to_int64(ranks[to_unsigned(probe_count)]))
            record = probes[to_unsigned(probe_count)]
            record.key, record.row, record.age, record.day, record.rank = probe
            start, entry_count = find_entries(graph, source, table, key, window, probe)
            prefetch(table.entries, start)
            prefetch(graph.values, probe.row)
            prefetch(graph.values, probe.row + 1)  # A row may span two cache lines.
            write_sequence(paths, candidate_count, probe_count << _ENTRY_BITS | start, entry_count)
            candidate_count += entry_count
            probe_count += 1
        for index in range(candidate_count):
            path = paths[to_unsigned(path_count)] = paths[to_unsigned(index)]
            probe_index, entry_index = _split_path(path)
            path_count += is_path(probes[probe_index].key, table.entries[entry_index], history_index)
        for index in range(path_count):
            probe_index, entry_index = _split_path(paths[to_unsigned(index)])
            _count_path(graph, params, source, probes[probe_index], table.entries[entry_index], buffers.path_counts)


@inline
def _split_path(path: int) -> tuple[int, int]:
    return to_unsigned(path >> _ENTRY_BITS), to_unsigned(path & (1 << _ENTRY_BITS) - 1)


@inline
def _write_path_stats(
    graph: Graph,
    params: HistoryParameters,
    source: SourceSide,
    target: Any,
    path_counts: Int32Array,
    path_stats: Float32Array,
) -> None:
    """Fill one target's rows of `path_stats` from the join's `path_counts`, and reset those to zero."""
    # Rows are contiguous, so the index deliberately runs past row 0 into the following rows.
    flat_counts, flat_stats = path_counts[0], path_stats[0]
    element_count = len(source.history_nodes) * len(flat_counts)
    for i in range(element_count):
        flat_stats[to_unsigned(i)] = log2p(flat_counts[to_unsigned(i)])
    row_counts = 0, 0
    for index in range(len(source.history_nodes)):
        history_node = source.history_nodes[index]
        if index == 0 or history_node.edge_time != source.history_nodes[index - 1].edge_time:
            row_counts = count_rows_around(graph, get_window(target), history_node.edge_time)
        path_count = to_int64(path_counts[index, PathStat.paths])
        complete_path_stats(graph, params, history_node, target, path_count, row_counts, path_stats[index])
    for i in range(element_count):
        flat_counts[to_unsigned(i)] = 0
