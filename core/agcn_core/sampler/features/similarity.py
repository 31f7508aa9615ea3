"""The target's similarity to the source's history: by common neighbours, and by the vectors of frequent items."""

import numpy as np

from agcn_core.arrays import Float32Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import EdgeWindow, get_row_at_rank
from agcn_core.jit.decorators import inline
from agcn_core.sampler.features.layout import (
    MAX_SHARE_ROWS,
    POOLING_COUNT,
    SESSION_GAP_MS,
    SIGNAL_COUNT,
    PairFeature,
    Pooling,
    SimilaritySignal,
)
from agcn_core.sampler.features.transforms import log2p
from agcn_core.sampler.source_index import IndexCounter, SourceIndex
from agcn_core.sampler.types import NodePair, SamplerParameters, ScratchBuffers
from agcn_core.sampler.vocabulary import find_position

_COSINE_SMOOTHING = 4  # It is added to both set sizes in the cosine's denominator.


@inline
def _compute_dot_product(left: Float32Array, right: Float32Array) -> float:
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total  # type: ignore[return-value]


@inline
def _add_vector(vector: Float32Array, total: Float32Array) -> None:
    for i in range(len(total)):
        total[i] += vector[i]


@inline
def _compute_profile(graph: Graph, params: SamplerParameters, window: EdgeWindow, profile: Float32Array) -> None:
    """Normalise the sum of a node's item vectors, so that users need no parameters and new users no training."""
    profile[:] = 0
    for rank in range(min(window.size, MAX_SHARE_ROWS)):
        position = find_position(params.item_index, graph.neighbour[get_row_at_rank(window, rank)])
        _add_vector(params.item_vectors[position], profile)
    scale = np.float32(1 / max(np.sqrt(_compute_dot_product(profile, profile)), 1e-6))
    for i in range(len(profile)):
        profile[i] *= scale


@inline
def prepare_source_similarity(
    graph: Graph, params: SamplerParameters, index: SourceIndex, buffers: ScratchBuffers, source: EdgeWindow
) -> None:
    """Compute the history nodes' pooling weights and the source's profile."""
    history_count = index.counters[IndexCounter.history_nodes]
    weights = buffers.pooling_weights
    for history_index in range(history_count):
        newest_time = graph.time[index.history_nodes[0].source_row]
        edge_time = graph.time[index.history_nodes[history_index].source_row]
        weights[Pooling.newest, history_index] = history_index == 0
        weights[Pooling.last_session, history_index] = newest_time - edge_time < SESSION_GAP_MS
        weights[Pooling.by_rank, history_index] = 1 / (history_index + 2)
        weights[Pooling.uniform, history_index] = 1
    for pooling in range(POOLING_COUNT):
        total = 0.0
        for history_index in range(history_count):
            total += weights[pooling, history_index]
        for history_index in range(history_count):
            weights[pooling, history_index] /= total
    if params.item_vectors.shape[1]:
        _compute_profile(graph, params, source, buffers.profiles[0])


@inline
def compute_similarity_features(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    features: Float32Array,
) -> None:
    """Fill the vector and pooled similarity columns, and the cosines of `buffers.history_path_stats`."""
    offsets = params.offsets
    vector_size = params.item_vectors.shape[1]
    source_profile, target_profile = buffers.profiles[0], buffers.profiles[1]
    if vector_size:
        _compute_profile(graph, params, pair.target, target_profile)
        features[offsets.pair + PairFeature.vector_cosine] = _compute_dot_product(source_profile, target_profile)
        for i in range(vector_size):
            features[offsets.vectors + i] = vector_size * source_profile[i] * target_profile[i]
            features[offsets.vectors + vector_size + i] = vector_size**0.5 * source_profile[i]
            features[offsets.vectors + 2 * vector_size + i] = vector_size**0.5 * target_profile[i]
    pooled = features[offsets.pooled_similarity : offsets.pooled_similarity + POOLING_COUNT * SIGNAL_COUNT]
    for history_index in range(index.counters[IndexCounter.history_nodes] if params.limits.has_3_hop_paths else 0):
        stats = buffers.history_path_stats[history_index]
        neighbour_count = index.history_nodes[history_index].neighbour_count
        size_product = (neighbour_count + _COSINE_SMOOTHING) * (pair.target.size + _COSINE_SMOOTHING)
        scale = np.float32(1) / np.sqrt(np.float32(size_product))
        stats.cosine = stats.path_count * scale
        for pooling in range(POOLING_COUNT):
            weight = buffers.pooling_weights[pooling, history_index]
            offset = pooling * SIGNAL_COUNT
            pooled[offset + SimilaritySignal.cosine] += weight * stats.cosine
            pooled[offset + SimilaritySignal.same_session] += weight * scale * stats.same_session
            pooled[offset + SimilaritySignal.followed] += weight * scale * stats.followed
    for column in range(len(pooled)):
        pooled[column] = log2p(1000 * pooled[column])
