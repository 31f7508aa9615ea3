"""The rows of the history network's inputs, for any device. Each function fills one row, which is zero on entry.

A driver supplies `match_counts` [COMPARISON_COUNT, attributes]: for each comparison, how many of a node's newest
COMPARISON_ROW_COUNTS rows hold the value of `get_compared_value`. A missing value matches nothing.
"""

import math
from typing import Any

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import EdgeWindow, count_rows_since, get_row_at_rank
from agcn_core.jit.decorators import inline
from agcn_core.sampler.features.activity import (
    compute_activity_features,
    compute_relative_time_features,
    compute_repeat_features,
    count_edges_to,
)
from agcn_core.sampler.features.attributes import (
    add_node_numbers,
    add_row_type_shares,
    get_newest_value,
    get_share_denominator,
    write_context,
    write_context_shares,
    write_edge_tokens,
    write_node_tokens,
    write_number_means,
    write_value_shares,
)
from agcn_core.sampler.features.layout import MAX_SHARE_ROWS, SESSION_GAP_MS
from agcn_core.sampler.features.transforms import (
    encode_log_age,
    encode_log_gap,
    encode_log_number,
    is_same_value,
    log2p,
)
from agcn_core.sampler.history.layout import (
    FREQUENT_VALUE_COUNT,
    RECENT_ROW_COUNT,
    SHARE_ROW_COUNTS,
    HistoryFeature,
    PathStat,
)
from agcn_core.sampler.history.planning import get_window
from agcn_core.sampler.history.types import HistoryParameters, SourceSide

# The comparisons are with the source's newest edge, then with the context, and then with the frequent values.
COMPARISON_ROW_COUNTS = (*SHARE_ROW_COUNTS, MAX_SHARE_ROWS, *[RECENT_ROW_COUNT] * FREQUENT_VALUE_COUNT)
COMPARISON_COUNT = len(COMPARISON_ROW_COUNTS)
CONTEXT_COMPARISON = len(SHARE_ROW_COUNTS)


@inline
def get_compared_value(
    graph: Graph, params: HistoryParameters, source: SourceSide, comparison: int, column: int
) -> int:
    """Return the value of one attribute with which a comparison matches a node's rows."""
    if comparison < CONTEXT_COMPARISON:
        return get_newest_value(graph, source.window, column)
    if comparison == CONTEXT_COMPARISON:
        return int(source.context[column])
    return int(params.frequent_values[comparison - CONTEXT_COMPARISON - 1, column])


@inline
def _write_endpoint_blocks(
    graph: Graph,
    params: HistoryParameters,
    window: EdgeWindow,
    version: int,
    match_counts: Int32Array,
    features: Float32Array,
) -> None:
    """Fill the blocks that `source` and `target` have in common, the first of which starts at `features[0]`."""
    offsets, encoder = params.offsets, params.encoder
    start = offsets.source_context_shares  # The blocks have the same relative offsets in both inputs.
    row_count = get_share_denominator(window, MAX_SHARE_ROWS)
    write_context_shares(encoder, match_counts[CONTEXT_COMPARISON], row_count, 1, features)
    write_number_means(graph, encoder, window, features[offsets.source_means - start :])
    if params.limits.has_several_edge_types:
        add_row_type_shares(graph, window, features[offsets.source_row_type_shares - start :])
    add_node_numbers(graph, encoder, version, 1.0, features[offsets.source_node_numbers - start :])


@inline
def write_source_row(
    graph: Graph,
    params: HistoryParameters,
    source: SourceSide,
    match_counts: Int32Array,
    features: Float32Array,
    tokens: Int32Array,
) -> None:
    """Fill a row of `source` and of `source_tokens`. Of `match_counts`, only CONTEXT_COMPARISON is read."""
    offsets, encoder, window = params.offsets, params.encoder, source.window
    compute_activity_features(graph, window, source.now, features[offsets.source_activity :])
    write_context(encoder, source.context, 2, features[offsets.source_context :], tokens)
    endpoint_blocks = features[offsets.source_context_shares :]
    _write_endpoint_blocks(graph, params, window, source.version, match_counts, endpoint_blocks)
    write_node_tokens(graph, encoder, source.version, tokens[len(encoder.columns.context) :])


@inline
def write_history_row(
    graph: Graph,
    params: HistoryParameters,
    source: SourceSide,
    history_index: int,
    features: Float32Array,
    tokens: Int32Array,
) -> None:
    """Fill a row of `history` and of `history_tokens`. For the source itself, the edge is its newest one."""
    offsets, encoder, now = params.offsets, params.encoder, source.now
    history_node = source.history_nodes[history_index]
    window = get_window(history_node)
    features[HistoryFeature.present] = 1
    features[HistoryFeature.is_source] = history_node.source_row == NOT_FOUND
    features[HistoryFeature.rank] = log2p(history_index)
    compute_activity_features(graph, window, now, features[offsets.history_activity :])
    add_node_numbers(graph, encoder, history_node.version, 1.0, features[offsets.history_node_numbers :])
    write_node_tokens(graph, encoder, history_node.version, tokens[len(encoder.columns.edge_tokens) :])
    if source.window.size == 0:
        return
    row, newest_row = get_row_at_rank(source.window, history_node.source_rank), get_row_at_rank(source.window, 0)
    step_count = 0
    for later_row in range(max(row, source.window.masked_end - 1), newest_row):
        step_count += graph.time[later_row] != graph.time[later_row + 1]
    features[HistoryFeature.edge_age] = encode_log_age(graph.time[row], now)
    features[HistoryFeature.gap_to_newest] = encode_log_gap(graph.time[row], graph.time[newest_row])
    features[HistoryFeature.is_in_newest_step] = graph.time[row] == graph.time[newest_row]
    features[HistoryFeature.steps_to_newest] = log2p(step_count)
    features[HistoryFeature.repeats] = log2p(count_edges_to(graph, source.window, history_node.key))
    features[HistoryFeature.node_age_at_edge] = encode_log_age(window.first_time, graph.time[row])
    values = graph.values[row]
    for column in range(len(values)):
        features[offsets.history_same_as_newest + column] = is_same_value(
            values[column], graph.values[newest_row, column]
        )
    for i in range(len(encoder.columns.context)):
        column = encoder.columns.context[i]
        features[offsets.history_same_as_context + i] = is_same_value(values[column], source.context[column])
    for i in range(len(encoder.columns.edge_numbers)):
        features[offsets.history_edge_numbers + i] = encode_log_number(values[encoder.columns.edge_numbers[i]])
    if params.limits.has_several_edge_types:
        features[offsets.history_row_type + graph.row_type[row]] = 1
    write_edge_tokens(graph, encoder, row, tokens)


@inline
def write_target_row(
    graph: Graph,
    params: HistoryParameters,
    source: SourceSide,
    target: Any,
    match_counts: Int32Array,
    features: Float32Array,
    tokens: Int32Array,
) -> None:
    """Fill a row of `target` and of `target_tokens`."""
    offsets, encoder, window = params.offsets, params.encoder, get_window(target)
    compute_activity_features(graph, window, source.now, features[offsets.target_activity :])
    pair_block, repeats = features[offsets.target_pair :], features[offsets.target_repeats : offsets.target_shares]
    compute_relative_time_features(graph, source.window, window, pair_block)
    if compute_repeat_features(graph, source.window, target.key, source.now, pair_block, repeats):
        for row_type in range(len(repeats)):
            repeats[row_type] = log2p(repeats[row_type])
    for comparison in range(CONTEXT_COMPARISON):
        row_count = get_share_denominator(window, COMPARISON_ROW_COUNTS[comparison])
        offset = offsets.target_shares + 2 * comparison * graph.values.shape[1]
        write_value_shares(match_counts[comparison], row_count, features[offset:])
    offset, row_count = offsets.target_frequent_value_shares, get_share_denominator(window, RECENT_ROW_COUNT)
    for comparison in range(CONTEXT_COMPARISON + 1, COMPARISON_COUNT):
        for column in encoder.columns.edge_tokens:
            features[offset] = match_counts[comparison, column] / row_count
            offset += 1
    endpoint_blocks = features[offsets.target_context_shares :]
    _write_endpoint_blocks(graph, params, window, target.version, match_counts, endpoint_blocks)
    write_node_tokens(graph, encoder, target.version, tokens)
    _write_node_matches(graph, source.version, target.version, features[offsets.target_same_as_source :])


@inline
def copy_planned_columns(columns: Float32Array, features: Float32Array) -> None:
    """Copy a row of `SamplePlan.target_columns` or `SamplePlan.path_columns` to the end of `features`."""
    for column in range(len(columns)):
        features[len(features) - len(columns) + column] = columns[column]


@inline
def _write_node_matches(graph: Graph, version: int, other_version: int, features: Float32Array) -> None:
    for column in range(graph.version_values.shape[1] if min(version, other_version) != NOT_FOUND else 0):
        features[column] = is_same_value(
            graph.version_values[version, column], graph.version_values[other_version, column]
        )


@inline
def count_rows_around(graph: Graph, window: EdgeWindow, edge_time: int) -> tuple[int, int]:
    """Count the rows of `window` after `edge_time`, and those in the session up to it."""
    later_count = count_rows_since(graph, window, edge_time + 1)
    return later_count, count_rows_since(graph, window, edge_time - SESSION_GAP_MS) - later_count


@inline
def complete_path_stats(
    graph: Graph,
    params: HistoryParameters,
    history_node: Any,
    target: Any,
    path_count: int,
    row_counts: tuple[int, int],
    stats: Float32Array,
) -> None:
    """Fill the columns of a row of `path_stats` that the join does not count.

    The driver has set the row to `log2p` of the join's counts. `row_counts` is the target's `count_rows_around`.
    """
    offsets, node_numbers = params.offsets, params.encoder.columns.node_numbers
    size_product = np.float32(max(history_node.size * target.size, 1))
    stats[PathStat.cosine] = math.sqrt(np.float32(16 * path_count) / math.sqrt(size_product))
    stats[PathStat.is_target] = history_node.key == target.key
    stats[PathStat.target_edges_since_edge] = log2p(row_counts[0])
    stats[PathStat.target_edges_in_session_before_edge] = log2p(row_counts[1])
    if target.size and history_node.size:
        stats[PathStat.target_began_after_edge] = target.first_time > history_node.edge_time
        stats[PathStat.age_difference] = abs(encode_log_gap(history_node.first_time, target.first_time))
    if min(history_node.version, target.version) == NOT_FOUND or not graph.version_values.shape[1]:
        return
    _write_node_matches(graph, history_node.version, target.version, stats[offsets.path_stats_same_node_value :])
    for i in range(len(node_numbers)):
        code = graph.version_values[target.version, node_numbers[i]]
        other_code = graph.version_values[history_node.version, node_numbers[i]]
        if code != MISSING_VALUE and other_code != MISSING_VALUE:
            stats[offsets.path_stats_node_distance + i] = abs(encode_log_number(code) - encode_log_number(other_code))
