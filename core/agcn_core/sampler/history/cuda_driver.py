"""The driver of the row functions on a CUDA device. It needs numba-cuda.

Each phase is one kernel, whose blocks along y are the groups of a plan. No kernel uses shared memory or barriers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from agcn_core.arrays import Int32Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import get_row_at_rank
from agcn_core.jit.intrinsics import to_int64, to_unsigned
from agcn_core.sampler.features.transforms import is_same_value, log2p
from agcn_core.sampler.history.features import (
    COMPARISON_COUNT,
    COMPARISON_ROW_COUNTS,
    complete_path_stats,
    copy_planned_columns,
    count_rows_around,
    get_compared_value,
    write_history_row,
    write_source_row,
    write_target_row,
)
from agcn_core.sampler.history.join import (
    build_row_functions,
    find_entries,
    find_history_index,
    get_max_bound_count,
    is_path,
    read_probe,
    select_buckets,
)
from agcn_core.sampler.history.layout import PathStat
from agcn_core.sampler.history.planning import get_source_side, get_window
from agcn_core.sampler.history.types import JOIN_ENTRY_DTYPE, Allocator, HistoryParameters, JoinTable, SamplePlan
from agcn_core.sampler.types import HistoryInputs

BLOCK_SIZE = 128  # Threads. In the join, a block shares the rows of one node.
_BUCKETS_PER_THREAD = 16

_compile_kernel: Callable[[Callable[..., None]], Any] = cuda.jit
_compile_device_function: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True)


class CudaBuffers(NamedTuple):
    """The scratch buffers of Q groups with C targets and H history nodes. All but `entries` must start as zeros."""

    entries: Any  # [Q, H * cap] of JOIN_ENTRY_DTYPE
    bucket_bounds: Int32Array  # [Q, bounds]
    entry_counts: Int32Array  # [Q, 1]
    path_counts: Int32Array  # [Q, C, H, columns of `path_stats`]
    match_counts: Int32Array  # [Q, 1 + C, COMPARISON_COUNT, attributes]: the source's, and then each target's.


def allocate_cuda_buffers(params: HistoryParameters, inputs: HistoryInputs, allocate: Allocator) -> CudaBuffers:
    """Allocate the scratch buffers with which the kernels of `list_launches` fill `inputs`."""
    group_count, target_count, history_count, _ = inputs.path_stats.shape
    row_count, attribute_count = history_count * params.limits.cap, params.frequent_values.shape[1]
    return CudaBuffers(
        entries=allocate((group_count, row_count), JOIN_ENTRY_DTYPE),
        bucket_bounds=allocate((group_count, get_max_bound_count(row_count)), np.int32),
        entry_counts=allocate((group_count, 1), np.int32),
        path_counts=allocate(inputs.path_stats.shape, np.int32),
        match_counts=allocate((group_count, 1 + target_count, COMPARISON_COUNT, attribute_count), np.int32),
    )


@_compile_device_function
def _add(array: Int32Array, index: int, value: int) -> int:
    """Most additions of the join are of 0, and are skipped. The result is then 0, which no caller uses."""
    return to_int64(cuda.atomic.add(array, to_int64(index), np.int32(value))) if value else 0


@_compile_device_function
def _add_bits(array: Int32Array, start: int, bits: int) -> None:
    while bits:
        _add(array, start, bits & 1)
        start, bits = start + 1, bits >> 1


@_compile_device_function
def _compare(values: Int32Array, other_values: Int32Array) -> int:
    bits = 0
    for index in range(len(values)):
        bits |= to_int64(values[index] == other_values[index]) << index
    return bits


_count_row, _allocate_buckets, _insert_row, _count_path = build_row_functions(
    _compile_device_function, _add, _add_bits, _compare
)


@_compile_device_function
def _get_thread_index() -> int:
    return to_int64(cuda.blockIdx.x) * to_int64(cuda.blockDim.x) + to_int64(cuda.threadIdx.x)


@_compile_device_function
def _get_table(plan: SamplePlan, buffers: CudaBuffers, group: int) -> JoinTable:
    table = JoinTable(buffers.bucket_bounds[group], buffers.entries[group])
    return select_buckets(table, plan.sources[group].history_row_count)


@_compile_kernel
def _count_history_rows(graph: Graph, plan: SamplePlan, buffers: CudaBuffers) -> None:
    group, index = to_int64(cuda.blockIdx.y), to_int64(cuda.blockIdx.x)
    if index < plan.sources[group].history_count:
        source, table = get_source_side(plan, group), _get_table(plan, buffers, group)
        for rank in range(to_int64(cuda.threadIdx.x), source.history_nodes[index].size, to_int64(cuda.blockDim.x)):
            _count_row(graph, source, table, index, rank)


@_compile_kernel
def _allocate_all_buckets(plan: SamplePlan, buffers: CudaBuffers) -> None:
    group, first_bucket = to_int64(cuda.blockIdx.y), _get_thread_index() * _BUCKETS_PER_THREAD
    table = _get_table(plan, buffers, group)
    end_bucket = min(first_bucket + _BUCKETS_PER_THREAD, len(table.bucket_bounds) // 2)
    _allocate_buckets(table, first_bucket, end_bucket, buffers.entry_counts[group])


@_compile_kernel
def _insert_history_rows(graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers) -> None:
    group, index = to_int64(cuda.blockIdx.y), to_int64(cuda.blockIdx.x)
    if index < plan.sources[group].history_count:
        source, table = get_source_side(plan, group), _get_table(plan, buffers, group)
        for rank in range(to_int64(cuda.threadIdx.x), source.history_nodes[index].size, to_int64(cuda.blockDim.x)):
            _insert_row(graph, params, source, table, index, rank)


@_compile_kernel
def _probe_target_rows(graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers) -> None:
    group, index = to_int64(cuda.blockIdx.y), to_int64(cuda.blockIdx.x)
    if index < plan.sources[group].target_count:
        source, table = get_source_side(plan, group), _get_table(plan, buffers, group)
        target, path_counts = plan.targets[group, index], buffers.path_counts[group, index]
        window, history_index = get_window(target), find_history_index(source, target.key)
        for rank in range(to_int64(cuda.threadIdx.x), target.size, to_int64(cuda.blockDim.x)):
            probe = read_probe(graph, source, window, rank)
            start, entry_count = find_entries(graph, source, table, target.key, window, probe)
            for entry_index in range(start, start + entry_count):
                entry = table.entries[to_unsigned(entry_index)]
                if is_path(probe.key, entry, history_index):
                    _count_path(graph, params, source, probe, entry, path_counts)


@_compile_kernel
def _count_matches(graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers) -> None:
    """A thread counts one element of `match_counts`, so that adjacent threads read adjacent attributes."""
    group, attribute_count = to_int64(cuda.blockIdx.y), graph.values.shape[1]
    column, row_index = _get_thread_index() % attribute_count, _get_thread_index() // attribute_count
    comparison, index = row_index % COMPARISON_COUNT, row_index // COMPARISON_COUNT
    if index <= plan.sources[group].target_count:
        source = get_source_side(plan, group)
        window = get_window(plan.targets[group, index - 1]) if index else source.window
        value, match_count = get_compared_value(graph, params, source, comparison, column), 0
        for rank in range(min(window.size, COMPARISON_ROW_COUNTS[comparison])):
            match_count += is_same_value(graph.values[get_row_at_rank(window, rank), column], value)
        buffers.match_counts[group, index, comparison, column] = match_count


@_compile_kernel
def _write_source_side(
    graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers, inputs: HistoryInputs
) -> None:
    group, index = to_int64(cuda.blockIdx.y), _get_thread_index()
    source = get_source_side(plan, group)
    if index < len(source.history_nodes):
        features, tokens = inputs.history[group, index], inputs.history_tokens[group, index]
        write_history_row(graph, params, source, index, features, tokens)
    elif index == len(source.history_nodes) and plan.sources[group].target_count:
        features, tokens = inputs.source[group], inputs.source_tokens[group]
        write_source_row(graph, params, source, buffers.match_counts[group, 0], features, tokens)


@_compile_kernel
def _write_targets(
    graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers, inputs: HistoryInputs
) -> None:
    group, index = to_int64(cuda.blockIdx.y), _get_thread_index()
    if index < plan.sources[group].target_count:
        source, target = get_source_side(plan, group), plan.targets[group, index]
        features, tokens = inputs.target[group, index], inputs.target_tokens[group, index]
        write_target_row(graph, params, source, target, buffers.match_counts[group, 1 + index], features, tokens)
        copy_planned_columns(plan.target_columns[group, index], features)


@_compile_kernel
def _write_path_stats(
    graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers, inputs: HistoryInputs
) -> None:
    group, history_count = to_int64(cuda.blockIdx.y), plan.history_nodes.shape[1]
    index, history_index = _get_thread_index() // history_count, _get_thread_index() % history_count
    if index < plan.sources[group].target_count and history_index < plan.sources[group].history_count:
        history_node, target = plan.history_nodes[group, history_index], plan.targets[group, index]
        counts, stats = buffers.path_counts[group, index, history_index], inputs.path_stats[group, index, history_index]
        for column in range(len(counts)):
            stats[column] = log2p(counts[column])
        row_counts = count_rows_around(graph, get_window(target), history_node.edge_time)
        complete_path_stats(graph, params, history_node, target, to_int64(counts[PathStat.paths]), row_counts, stats)
        copy_planned_columns(plan.path_columns[group, index, history_index], stats)


class KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]


def list_launches(
    graph: Graph, params: HistoryParameters, plan: SamplePlan, buffers: CudaBuffers, inputs: HistoryInputs
) -> list[KernelLaunch]:
    """Return the launches, of BLOCK_SIZE threads to a block, that fill the zeroed `inputs` when they run in order."""
    group_count, target_count, history_count, _ = inputs.path_stats.shape
    all_arguments = graph, params, plan, buffers, inputs
    bucket_thread_count = buffers.bucket_bounds.shape[1] / 2 / _BUCKETS_PER_THREAD
    thread_counts = (
        (_count_history_rows, history_count * BLOCK_SIZE, (graph, plan, buffers)),
        (_allocate_all_buckets, bucket_thread_count, (plan, buffers)),
        (_insert_history_rows, history_count * BLOCK_SIZE, (graph, params, plan, buffers)),
        (_probe_target_rows, target_count * BLOCK_SIZE, (graph, params, plan, buffers)),
        (_count_matches, math.prod(buffers.match_counts.shape[1:]), (graph, params, plan, buffers)),
        (_write_source_side, history_count + 1, all_arguments),
        (_write_targets, target_count, all_arguments),
        (_write_path_stats, target_count * history_count, all_arguments),
    )
    return [
        KernelLaunch(kernel, (math.ceil(thread_count / BLOCK_SIZE), group_count), arguments)
        for kernel, thread_count, arguments in thread_counts
        if thread_count
    ]
