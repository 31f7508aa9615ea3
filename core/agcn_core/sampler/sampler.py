"""The subgraph sampler, which turns queries and records into the inputs of `pooled` and of the paper's variants."""

from collections.abc import Sequence

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    convert_to_format_1,
    has_untimed_edge,
    read_edge_window,
)
from agcn_core.jit.decorators import inline, kernel
from agcn_core.sampler.features.activity import (
    compute_activity_features,
    compute_relative_time_features,
    compute_repeat_features,
    count_edges_to,
)
from agcn_core.sampler.features.attributes import AttributeEncoder
from agcn_core.sampler.features.endpoints import (
    compute_history_features,
    compute_source_attribute_features,
    compute_target_attribute_features,
)
from agcn_core.sampler.features.layout import POOLING_COUNT, FeatureLayout, PathClass
from agcn_core.sampler.features.path_inputs import compute_path_features
from agcn_core.sampler.features.path_timing import TimingField, compute_path_count_features
from agcn_core.sampler.features.similarity import compute_similarity_features, prepare_source_similarity
from agcn_core.sampler.features.transforms import log2p
from agcn_core.sampler.path_selection import (
    compute_common_neighbour_features,
    count_attribute_matches,
    enumerate_paths,
    select_paths,
)
from agcn_core.sampler.source_index import (
    IndexCounter,
    SourceIndex,
    allocate_source_index,
    index_source,
    intersect_neighbours,
)
from agcn_core.sampler.spec import SamplerSpec, build_sampler_limits
from agcn_core.sampler.subgraph import extract_enclosing_subgraph
from agcn_core.sampler.types import (
    ENUMERATED_PATH_DTYPE,
    HISTORY_PATH_STATS_DTYPE,
    SUBGRAPH_NODE_DTYPE,
    InputBlock,
    NetworkInputs,
    NodePair,
    Queries,
    SamplerLimits,
    SamplerParameters,
    ScratchBuffers,
    concatenate_inputs,
)
from agcn_core.sampler.vocabulary import Vocabulary, build_key_index


def _get_subgraph_capacity(limits: SamplerLimits) -> tuple[int, int]:
    """Return the maximum numbers of nodes and of edges in a pair's subgraph."""
    node_count = 2 + 2 * sum(limits.fanout**hop for hop in range(1, limits.hops + 1))
    if limits.hops > 1:
        return node_count, 3 * node_count
    if limits.has_3_hop_paths:
        return node_count, 2 * node_count - 3
    return node_count, 2 * limits.fanout + 1


class Sampler:
    """Computes the network's inputs for pairs. It is not thread-safe, because it owns its scratch buffers.

    Args:
        spec: The schema, the task and the sampler's settings.
        vocabulary: The model's tokens and item vectors.
    """

    def __init__(self, spec: SamplerSpec, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.layout = FeatureLayout(spec.graph, spec.context, vocabulary)
        self.params = SamplerParameters(
            limits=build_sampler_limits(spec),
            offsets=self.layout.offsets,
            encoder=AttributeEncoder(self.layout.attributes, build_key_index(vocabulary.values)),
            neighbour_types=np.array([neighbour for _, neighbour in spec.graph.row_types], np.int64),
            item_index=build_key_index(vocabulary.items),
            item_vectors=vocabulary.vectors,
        )
        self._node_count, self._edge_count = _get_subgraph_capacity(self.params.limits)
        self._widths = {input_name: len(names) for input_name, names in self.layout.names.items()}
        self._index = allocate_source_index(spec.indexed_history, spec.cap)
        self.buffers = self._allocate_buffers()

    def _allocate_buffers(self) -> ScratchBuffers:
        settings, cap = self.spec.settings, self.spec.cap
        return ScratchBuffers(
            source_features=np.zeros(self._widths["pair"], np.float32),
            source_tokens=np.zeros(self._widths["pair_tokens"], np.int32),
            pooling_weights=np.zeros((POOLING_COUNT, self.spec.indexed_history), np.float32),
            history_versions=np.zeros(self.spec.indexed_history, np.int64),
            profiles=np.zeros((2, self.vocabulary.vectors.shape[1]), np.float32),
            comparison=np.zeros((3, len(self.spec.graph.edge_attributes)), np.int32),
            history_path_stats=np.zeros(self.spec.indexed_history, HISTORY_PATH_STATS_DTYPE),
            hit_history_masks=np.zeros(cap, np.int64),
            path_timings=np.zeros((len(PathClass), len(TimingField), cap + 1), np.int32),
            paths=np.zeros(cap + settings.walks, ENUMERATED_PATH_DTYPE),
            selected_paths=np.zeros(settings.paths, np.int64),
            subgraph_nodes=np.zeros(self._node_count, SUBGRAPH_NODE_DTYPE),
            adjacency=np.zeros((self._node_count, self._node_count), np.bool_),
        )

    def allocate_inputs(self, pair_count: int) -> NetworkInputs:
        """Return zero-filled inputs for `pair_count` pairs."""
        widths, node_count, edge_count = self._widths, self._node_count, self._edge_count
        return NetworkInputs(
            pair=np.zeros((pair_count, widths["pair"]), np.float32),
            pair_tokens=np.zeros((pair_count, widths["pair_tokens"]), np.int32),
            paths=np.zeros((pair_count, self.spec.settings.paths, widths["paths"]), np.float32),
            nodes=np.zeros((pair_count, node_count, widths["nodes"]), np.float32),
            node_tokens=np.zeros((pair_count, node_count, widths["node_tokens"]), np.int32),
            edges=np.zeros((pair_count, edge_count, widths["edges"]), np.float32),
            edge_tokens=np.zeros((pair_count, edge_count, widths["edge_tokens"]), np.int32),
            senders=np.zeros((pair_count, 2 * edge_count, node_count), np.float32),
            receivers=np.zeros((pair_count, node_count, 2 * edge_count), np.float32),
        )

    def sample(self, graph: Graph, queries: Queries) -> NetworkInputs:
        """Compute the network's inputs.

        Args:
            graph: A complete graph, or a cache of records.
            queries: The pairs, grouped by source.

        Returns:
            One row for each of `queries.targets`. The rows are incomplete unless `get_missing_keys` is empty.
        """
        inputs = self.allocate_inputs(len(queries.targets))
        _sample_queries(graph, self.params, self._index, self.buffers, queries, inputs)
        return inputs

    @staticmethod
    def build_blocks(samples: Sequence[NetworkInputs]) -> list[InputBlock]:
        """Concatenate results of `sample` into one block."""
        inputs = concatenate_inputs(samples)
        return [InputBlock(inputs, np.arange(len(inputs.pair)))]

    def get_missing_keys(self) -> Int64Array:
        """Return the keys of the records that were absent or stale in the last call of `sample`."""
        return self._index.get_missing_keys()


@kernel
def _sample_queries(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    queries: Queries,
    inputs: NetworkInputs,
) -> None:
    index.missing_keys[0] = 0
    for query_index in range(len(queries.headers)):
        header = queries.headers[query_index]
        context = queries.context[query_index]
        time_context = TimeContext(header.cutoff, header.now, params.limits.cap)
        default_source = _read_endpoint(
            graph, params, time_context, header.source, header.source_ignores, index.missing_keys
        )
        source = default_source
        masked_key = header.source if header.targets_ignore == NULL_KEY else header.targets_ignore
        is_prepared = False
        # The second pass takes each target with an untimed edge to the source, and re-indexes the source without it.
        for mask_target_edge in (False, True):
            for pair_index in range(queries.headers[query_index - 1].end if query_index else 0, header.end):
                target_key = queries.targets[pair_index]
                if has_untimed_edge(graph, default_source, target_key, header.source_ignores) != mask_target_edge:
                    continue
                if mask_target_edge:
                    source = _read_endpoint(graph, params, time_context, header.source, target_key, index.missing_keys)
                if mask_target_edge or not is_prepared:
                    _prepare_source(graph, params, index, buffers, time_context, header.source, source, context)
                    is_prepared = True
                    if index.missing_keys[0] and not mask_target_edge:
                        return  # The source index is incomplete, so the caller fetches the records and retries.
                target = _read_endpoint(graph, params, time_context, target_key, masked_key, index.missing_keys)
                pair = NodePair(time_context, header.source, target_key, source, target)
                _sample_pair(graph, params, index, buffers, pair, context, inputs, pair_index)


@inline
def _read_endpoint(
    graph: Graph,
    params: SamplerParameters,
    time_context: TimeContext,
    key: int,
    masked_key: int,
    missing_keys: Int64Array,
) -> EdgeWindow:
    window = read_edge_window(graph, time_context, key, masked_key, missing_keys)
    return convert_to_format_1(window) if params.limits.has_format_1_masking else window


@inline
def _count_repeats(
    graph: Graph, params: SamplerParameters, index: SourceIndex, pair: NodePair, features: Float32Array
) -> None:
    source, offsets = pair.source, params.offsets
    if params.limits.has_format_1_masking and source.masked_count and count_edges_to(graph, source, pair.target_key):
        source = read_edge_window(graph, pair.time_context, pair.source_key, NULL_KEY, index.missing_keys)
    block, row_type_counts = features[offsets.pair :], features[offsets.repeat_row_types :]
    now = pair.time_context.now
    features[offsets.path_sums] = compute_repeat_features(graph, source, pair.target_key, now, block, row_type_counts)


@inline
def _prepare_source(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    time_context: TimeContext,
    source_key: int,
    source: EdgeWindow,
    context: Int32Array,
) -> None:
    """Index the source, and compute the features that do not depend on the target."""
    buffers.source_features[:] = 0
    buffers.source_tokens[:] = 0
    index_source(graph, time_context, index, source_key, source, params.limits.has_3_hop_paths)
    compute_activity_features(graph, source, time_context.now, buffers.source_features[params.offsets.source :])
    compute_history_features(graph, params, index, time_context, source_key, source, buffers.source_features)
    compute_source_attribute_features(graph, params, index, buffers, time_context, source, context)
    prepare_source_similarity(graph, params, index, buffers, source)


@inline
def _sample_pair(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    context: Int32Array,
    inputs: NetworkInputs,
    pair_index: int,
) -> None:
    features, tokens = inputs.pair[pair_index], inputs.pair_tokens[pair_index]
    now = pair.time_context.now
    for column in range(len(features)):
        features[column] = buffers.source_features[column]
    for column in range(len(tokens)):
        tokens[column] = buffers.source_tokens[column]
    hit_count = intersect_neighbours(graph, index, pair.target_key, pair.target)
    compute_path_count_features(graph, params, index, buffers, pair, hit_count, features)
    path_count = enumerate_paths(graph, params, index, buffers, pair, hit_count)
    _count_repeats(graph, params, index, pair, features)
    compute_activity_features(graph, pair.target, now, features[params.offsets.target :])
    compute_relative_time_features(graph, pair.source, pair.target, features[params.offsets.pair :])
    history_count = index.counters[IndexCounter.history_nodes]
    compute_target_attribute_features(graph, params, buffers, pair, history_count, features, tokens)
    compute_similarity_features(graph, params, index, buffers, pair, features)
    # This runs late so that the prefetches of `enumerate_paths` have completed.
    count_attribute_matches(graph, params, buffers, path_count, context, features)
    if params.limits.reads_common_neighbours:
        compute_common_neighbour_features(graph, params, buffers, pair, path_count, index.missing_keys, features)
    for column in range(params.offsets.source):  # The blocks before `source` hold raw counts.
        features[column] = log2p(features[column])
    selected_count = select_paths(buffers, path_count)
    compute_path_features(graph, params, index, buffers, selected_count, now, context, inputs.paths[pair_index])
    extract_enclosing_subgraph(graph, params, index, buffers, pair, selected_count, inputs, pair_index)
