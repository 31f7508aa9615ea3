"""Enumeration of a pair's paths (all of length 2, the newest of length 3), and the features that need single paths."""

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import NULL_KEY, get_row_at_rank, read_edge_window
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import find_lowest_bit, prefetch
from agcn_core.sampler.features.layout import (
    DEGREE_BIN_COUNT,
    GAP_BIN_COUNT,
    PATH_TIMING_FEATURE_COUNT,
    PairFeature,
    PathClass,
    PathTimingFeature,
)
from agcn_core.sampler.features.path_timing import get_path_sums_offset, get_path_timing_offset
from agcn_core.sampler.features.transforms import is_same_day, is_same_value, log2p
from agcn_core.sampler.source_index import SourceIndex
from agcn_core.sampler.types import NodePair, SamplerParameters, ScratchBuffers

MAX_PATHS_PER_HIT = 4  # Of length 3, so that a node adjacent to every history node cannot exhaust `max_3_hop_paths`.


@inline
def enumerate_paths(
    graph: Graph, params: SamplerParameters, index: SourceIndex, buffers: ScratchBuffers, pair: NodePair, hit_count: int
) -> int:
    """Fill `buffers.paths`, ordered by the target's newest edge first, and return the path count."""
    path_count = 0
    remaining_total = params.limits.max_3_hop_paths
    for hit in range(hit_count):
        if remaining_total == 0 and not params.limits.has_2_hop_paths:
            break
        entry = index.entries[index.hits[hit]]
        last_row = get_row_at_rank(pair.target, entry.target_rank)
        prefetch(graph.values, last_row)
        if entry.source_rank != NOT_FOUND:
            path = buffers.paths[path_count]
            path.first_row = get_row_at_rank(pair.source, entry.source_rank)
            path.middle_row = NOT_FOUND
            path.last_row = last_row
            path.history_index = NOT_FOUND
            path.entry_index = index.hits[hit]
            path.first_rank = entry.source_rank
            path.last_rank = entry.target_rank
            path.neighbour_degree = 0
            path_count += 1
        edge_index = entry.first_edge
        remaining_for_hit = min(remaining_total, MAX_PATHS_PER_HIT)
        while edge_index != NOT_FOUND and remaining_for_hit > 0:
            edge = index.history_edges[edge_index]
            if buffers.hit_history_masks[hit] >> edge.history_index & 1:
                history_node = index.history_nodes[edge.history_index]
                path = buffers.paths[path_count]
                path.first_row = history_node.source_row
                path.middle_row = edge.row
                path.last_row = last_row
                path.history_index = edge.history_index
                path.entry_index = index.hits[hit]
                path.first_rank = edge.history_index
                path.last_rank = entry.target_rank
                path.neighbour_degree = history_node.degree
                prefetch(graph.time, edge.row)
                prefetch(graph.values, edge.row)
                path_count += 1
                remaining_for_hit -= 1
                remaining_total -= 1
            edge_index = edge.next_edge
    return path_count


@inline
def count_attribute_matches(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    path_count: int,
    context: Int32Array,
    features: Float32Array,
) -> None:
    """Count, by attribute, the paths with one value on all edges (the path unit), and on their last two edges."""
    attribute_count = graph.values.shape[1]
    for path_index in range(path_count):
        path = buffers.paths[path_index]
        is_3_hop = path.history_index != NOT_FOUND
        first_row, last_row = path.first_row, path.last_row
        penultimate_row = path.middle_row if is_3_hop else path.first_row
        path_class = PathClass.length_2 + is_3_hop + (path.history_index > 0)
        all_matches = features[get_path_sums_offset(params, attribute_count, is_3_hop) + 1 :]
        timing_features = features[get_path_timing_offset(params, attribute_count, path_class) :]
        last_two_matches = timing_features[PATH_TIMING_FEATURE_COUNT + GAP_BIN_COUNT :]
        timing_features[PathTimingFeature.compared_paths] += 1
        _add_value_matches(
            graph.values[first_row],
            graph.values[penultimate_row],
            graph.values[last_row],
            last_two_matches,
            all_matches,
        )
        same_day = is_same_day(graph.time[penultimate_row], graph.time[last_row])
        last_two_matches[attribute_count] += same_day
        all_matches[attribute_count] += same_day & is_same_day(graph.time[first_row], graph.time[last_row])
        for i in range(len(params.encoder.columns.context)):
            column = params.encoder.columns.context[i]
            features[params.offsets.context_paths + i] += is_same_value(graph.values[last_row, column], context[column])


@inline
def _add_value_matches(
    first_values: Int32Array,
    penultimate_values: Int32Array,
    last_values: Int32Array,
    last_two_matches: Float32Array,
    all_matches: Float32Array,
) -> None:
    for column in range(len(last_values)):
        is_match = is_same_value(penultimate_values[column], last_values[column])
        last_two_matches[column] += np.float32(np.int32(is_match))
        all_matches[column] += np.float32(np.int32(is_match & (first_values[column] == last_values[column])))


@inline
def compute_common_neighbour_features(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    pair: NodePair,
    path_count: int,
    missing_keys: Int64Array,
    features: Float32Array,
) -> None:
    """Read the common neighbours' degrees, because a rare neighbour is more informative than a popular one."""
    adamic_adar = resource_allocation = 0.0
    for path_index in range(path_count):
        path = buffers.paths[path_index]
        if path.history_index == NOT_FOUND:
            window = read_edge_window(graph, pair.time_context, graph.neighbour[path.last_row], NULL_KEY, missing_keys)
            path.neighbour_degree = max(2, window.degree)
            log_degree = log2p(path.neighbour_degree - 1)
            degree_bin = min(int(log_degree / np.log2(3)), DEGREE_BIN_COUNT - 1)
            features[params.offsets.common_neighbour_degrees + degree_bin] += 1
            adamic_adar += 1 / log_degree
            resource_allocation += 1 / path.neighbour_degree
    features[params.offsets.pair + PairFeature.adamic_adar] = log2p(10 * adamic_adar)
    features[params.offsets.pair + PairFeature.resource_allocation] = log2p(1000 * resource_allocation)


@inline
def select_paths(buffers: ScratchBuffers, path_count: int) -> int:
    """Fill `buffers.selected_paths`, and return the selected count.

    Paths of length 2 come first, up to half the capacity. One path for each history node follows, newest node first,
    and then the remaining paths.
    """
    capacity = len(buffers.selected_paths)
    selected_count = 0
    history_mask = 0
    for path_index in range(path_count):
        history_index = buffers.paths[path_index].history_index
        if history_index != NOT_FOUND:
            history_mask |= 1 << history_index
        elif selected_count < (capacity + 1) // 2:
            buffers.selected_paths[selected_count] = path_index
            selected_count += 1
    while history_mask and selected_count < capacity:
        history_index = find_lowest_bit(history_mask)
        path_index = 0
        while buffers.paths[path_index].history_index != history_index:
            path_index += 1
        buffers.selected_paths[selected_count] = path_index
        selected_count += 1
        history_mask &= history_mask - 1
    preselected_count = selected_count
    for path_index in range(path_count):
        if selected_count == capacity:
            break
        is_new = True
        for i in range(preselected_count):
            is_new &= buffers.selected_paths[i] != path_index
        buffers.selected_paths[selected_count] = path_index
        selected_count += is_new
    return selected_count
