"""The input rows of the learned path encoder."""

from agcn_core.arrays import Float32Array, Int32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import count_bits
from agcn_core.sampler.features.layout import PATH_FEATURE_COUNT, PathFeature
from agcn_core.sampler.features.transforms import (
    encode_log_age,
    encode_log_gap,
    encode_log_number,
    is_same_day,
    is_same_value,
    log2p,
)
from agcn_core.sampler.source_index import SourceIndex
from agcn_core.sampler.types import SamplerParameters, ScratchBuffers


@inline
def compute_path_features(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    selected_count: int,
    now: int,
    context: Int32Array,
    path_inputs: Float32Array,
) -> None:
    """Fill one row of `path_inputs` for each selected path."""
    match_width = graph.values.shape[1] + 1  # One column for each attribute, and one for the day.
    for i in range(selected_count):
        path = buffers.paths[buffers.selected_paths[i]]
        features = path_inputs[i]
        penultimate_row = path.first_row if path.history_index == NOT_FOUND else path.middle_row
        features[PathFeature.present] = 1
        features[PathFeature.first_age] = encode_log_age(graph.time[path.first_row], now)
        features[PathFeature.last_age] = encode_log_age(graph.time[path.last_row], now)
        features[PathFeature.last_gap] = encode_log_gap(graph.time[penultimate_row], graph.time[path.last_row])
        features[PathFeature.absolute_last_gap] = abs(features[PathFeature.last_gap])
        features[PathFeature.first_rank] = log2p(path.first_rank)
        features[PathFeature.last_rank] = log2p(path.last_rank)
        features[PathFeature.neighbour_degree] = log2p(path.neighbour_degree)
        _compare_rows(graph, penultimate_row, path.last_row, features[PATH_FEATURE_COUNT + match_width :])
        offset = PATH_FEATURE_COUNT + 2 * match_width
        offset = _compute_edge_features(graph, params, path.first_row, context, features, offset)
        _compute_edge_features(graph, params, path.last_row, context, features, offset)
        if path.history_index != NOT_FOUND:
            stats = buffers.history_path_stats[path.history_index]
            features[PathFeature.length_3] = 1
            features[PathFeature.first_gap] = encode_log_gap(graph.time[path.first_row], graph.time[path.middle_row])
            features[PathFeature.overlap] = log2p(count_bits(index.entries[path.entry_index].history_mask))
            features[PathFeature.history_path_count] = log2p(stats.path_count)
            features[PathFeature.history_cosine] = log2p(100 * stats.cosine)
            features[PathFeature.history_same_session] = log2p(stats.same_session)
            features[PathFeature.history_followed] = log2p(stats.followed)
            _compare_rows(graph, path.first_row, path.middle_row, features[PATH_FEATURE_COUNT:])


@inline
def _compare_rows(graph: Graph, row: int, other_row: int, matches: Float32Array) -> None:
    attribute_count = graph.values.shape[1]
    for column in range(attribute_count):
        matches[column] = is_same_value(graph.values[row, column], graph.values[other_row, column])
    matches[attribute_count] = is_same_day(graph.time[row], graph.time[other_row])


@inline
def _compute_edge_features(
    graph: Graph, params: SamplerParameters, row: int, context: Int32Array, features: Float32Array, offset: int
) -> int:
    """Write a row's context matches, numbers and row type from `features[offset]` on. Return the next offset."""
    for column in params.encoder.columns.context:
        features[offset] = is_same_value(graph.values[row, column], context[column])
        offset += 1
    for column in params.encoder.columns.edge_numbers:
        features[offset] = encode_log_number(graph.values[row, column])
        offset += 1
    if params.limits.row_type_count > 2:
        features[offset + graph.row_type[row]] = 1
        offset += params.limits.row_type_count
    return offset
