"""The columns of the subgraph sampler's `pair` input that describe the endpoints' attributes and the history."""

from agcn_core.arrays import Float32Array, Int32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    find_version,
    get_masked_key,
    get_row_at_rank,
    read_edge_window,
)
from agcn_core.jit.decorators import inline
from agcn_core.sampler.features.activity import compute_activity_features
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
from agcn_core.sampler.features.layout import MAX_SHARE_ROWS, PairFeature
from agcn_core.sampler.features.transforms import encode_log_age, is_same_value, log2p
from agcn_core.sampler.features.value_matching import count_matching_rows
from agcn_core.sampler.source_index import IndexCounter, SourceIndex
from agcn_core.sampler.types import NodePair, SamplerParameters, ScratchBuffers

_SOURCE, _TARGET = 0, 1  # The order of the endpoints within a block.
_NEWEST_VALUES, _CONTEXT_VALUES, _MATCH_COUNTS = 0, 1, 2  # The rows of `ScratchBuffers.comparison`.


@inline
def compute_history_features(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    time_context: TimeContext,
    source_key: int,
    source: EdgeWindow,
    features: Float32Array,
) -> None:
    """Compute the newest history node's activity, and the source's preference for new and for popular nodes."""
    history_count = index.counters[IndexCounter.history_nodes] if params.limits.has_3_hop_paths else 0
    for history_index in range(history_count):
        history_node = index.history_nodes[history_index]
        is_masked = history_node.key == get_masked_key(graph, source) and not params.limits.has_format_1_masking
        window = read_edge_window(
            graph, time_context, history_node.key, source_key if is_masked else NULL_KEY, index.missing_keys
        )
        age_at_source_edge = encode_log_age(window.first_time, graph.time[history_node.source_row])
        features[params.offsets.pair + PairFeature.history_age] += age_at_source_edge / history_count
        features[params.offsets.pair + PairFeature.history_degree] += log2p(window.degree) / history_count
        if history_index == 0:
            compute_activity_features(graph, window, time_context.now, features[params.offsets.newest_neighbour :])


@inline
def _compute_endpoint_features(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    window: EdgeWindow,
    endpoint: int,
    features: Float32Array,
) -> None:
    """Compute the means, row type shares and context shares of the newest edges of _SOURCE or _TARGET."""
    attributes, offsets = params.encoder.columns, params.offsets
    write_number_means(
        graph, params.encoder, window, features[offsets.means + endpoint * len(attributes.edge_numbers) :]
    )
    if params.limits.row_type_count > 2:
        add_row_type_shares(
            graph, window, features[offsets.row_type_shares + endpoint * params.limits.row_type_count :]
        )
    if len(attributes.context):
        match_counts, row_count = buffers.comparison[_MATCH_COUNTS], get_share_denominator(window, MAX_SHARE_ROWS)
        count_matching_rows(graph, window, 0, MAX_SHARE_ROWS, buffers.comparison[_CONTEXT_VALUES], match_counts)
        write_context_shares(params.encoder, match_counts, row_count, 4, features[offsets.context + 2 + endpoint :])


@inline
def compute_source_attribute_features(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    time_context: TimeContext,
    source: EdgeWindow,
    context: Int32Array,
) -> None:
    """Fill the attribute columns and tokens that depend only on the source and the context, and the two tiles."""
    attributes, offsets = params.encoder.columns, params.offsets
    features, tokens = buffers.source_features, buffers.source_tokens
    for column in range(len(context)):
        buffers.comparison[_NEWEST_VALUES, column] = get_newest_value(graph, source, column)
        buffers.comparison[_CONTEXT_VALUES, column] = context[column]
    _compute_endpoint_features(graph, params, buffers, source, _SOURCE, features)
    if source.size:
        write_edge_tokens(graph, params.encoder, get_row_at_rank(source, 0), tokens)
    write_context(params.encoder, context, 4, features[offsets.context :], tokens[len(attributes.edge_tokens) :])
    version = find_version(graph, time_context, source.slot)
    write_node_tokens(graph, params.encoder, version, tokens[len(attributes.edge_tokens) + len(attributes.context) :])
    add_node_numbers(graph, params.encoder, version, 1.0, features[offsets.node_numbers :])
    history_count = index.counters[IndexCounter.history_nodes]
    for history_index in range(history_count):
        history_version = find_version(graph, time_context, index.history_nodes[history_index].slot)
        buffers.history_versions[history_index] = history_version
        history_numbers = features[offsets.node_numbers + 4 * len(attributes.node_numbers) :]
        add_node_numbers(graph, params.encoder, history_version, 1 / history_count, history_numbers)


@inline
def compute_target_attribute_features(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    pair: NodePair,
    history_count: int,
    features: Float32Array,
    tokens: Int32Array,
) -> None:
    """Fill the attribute columns and tokens that depend on the target."""
    attributes, offsets = params.encoder.columns, params.offsets
    match_counts, row_count = buffers.comparison[_MATCH_COUNTS], get_share_denominator(pair.target, MAX_SHARE_ROWS)
    count_matching_rows(graph, pair.target, 0, MAX_SHARE_ROWS, buffers.comparison[_NEWEST_VALUES], match_counts)
    write_value_shares(match_counts, row_count, features[offsets.value_shares :])
    _compute_endpoint_features(graph, params, buffers, pair.target, _TARGET, features)
    version = find_version(graph, pair.time_context, pair.target.slot)
    if version == NOT_FOUND:
        return
    write_node_tokens(graph, params.encoder, version, tokens[len(tokens) - len(attributes.node_tokens) :])
    add_node_numbers(
        graph, params.encoder, version, 1.0, features[offsets.node_numbers + 2 * len(attributes.node_numbers) :]
    )
    source_version = find_version(graph, pair.time_context, pair.source.slot)
    for column in range(graph.version_values.shape[1]):
        code = graph.version_values[version, column]
        matches = features[offsets.node_matches + 3 * column :]  # With the source, history node 0, and all of them.
        matches[0] = source_version != NOT_FOUND and is_same_value(graph.version_values[source_version, column], code)
        for history_index in range(history_count):
            other_version = buffers.history_versions[history_index]
            is_match = other_version != NOT_FOUND and is_same_value(graph.version_values[other_version, column], code)
            matches[1] += is_match and history_index == 0
            matches[2] += is_match / history_count
