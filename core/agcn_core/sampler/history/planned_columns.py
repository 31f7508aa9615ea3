"""The input columns that the host computes while it plans: overlaps of content, and the caller's candidate features.

A driver copies them to the end of each row, so a device needs neither tokens nor their weights. An overlap is the
cosine of two sets of tokens that are weighted by their inverse document frequency.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph, locate_tokens
from agcn_core.graph.content import MAX_TOKENS
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.jit.decorators import inline, kernel
from agcn_core.sampler.features.transforms import log2p, signed_log2p
from agcn_core.sampler.history.layout import (
    CONTENT_COLUMNS,
    CONTEXT_CONTENT_COLUMNS,
    FEATURE_COLUMNS,
    LISTED_FEATURE_COLUMNS,
)
from agcn_core.sampler.history.types import SamplePlan
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import (
    QUANTILE_COUNT,
    KeyIndex,
    Vocabulary,
    build_key_index,
    find_position,
    make_value_key,
)

_BUCKET_COUNT = 2048
_POSTING_DTYPE = np.dtype(
    [("token", np.int32), ("history_index", np.int32), ("weight", np.float32), ("next", np.int32)]
)
_CONTENT_WIDTH, _CONTEXT_WIDTH, _FEATURE_WIDTH = map(len, (CONTENT_COLUMNS, CONTEXT_CONTENT_COLUMNS, FEATURE_COLUMNS))

_LISTED_WIDTH = len(LISTED_FEATURE_COLUMNS)


class ColumnEncoder(NamedTuple):
    """A model's scales, and scratch buffers."""

    content_index: KeyIndex
    content_weights: Float32Array
    feature_quantiles: Float32Array
    contexts: Int64Array  # [contexts with tokens, 2]: each one's index in `Queries.context_tokens`, and its column.
    bucket_heads: Int32Array  # A chained hash table of the history's tokens.
    postings: NDArray[Any]


def build_column_encoder(spec: SamplerSpec, vocabulary: Vocabulary, max_history_count: int) -> ColumnEncoder:
    """Return the encoder of one sampler.

    Raises:
        ValueError: If `vocabulary` does not have the quantiles of `spec.candidate_features`.
    """
    schema = spec.graph
    if len(vocabulary.feature_quantiles) != len(spec.candidate_features):
        raise ValueError(f"Expected the quantiles of {len(spec.candidate_features)} candidate features.")
    contexts = [
        pair for pair in enumerate(schema.edge_content_columns) if schema.edge_attributes[pair[1]].name in spec.context
    ]
    return ColumnEncoder(
        content_index=build_key_index(vocabulary.content_keys),
        content_weights=vocabulary.content_weights,
        feature_quantiles=vocabulary.feature_quantiles,
        contexts=np.array(contexts, np.int64).reshape(-1, 2),
        bucket_heads=np.zeros(_BUCKET_COUNT, np.int32),
        postings=np.zeros(max_history_count * MAX_TOKENS * bool(schema.node_content_columns), _POSTING_DTYPE),
    )


@kernel
def fill_planned_columns(
    graph: Graph,
    encoder: ColumnEncoder,
    queries: Queries,
    groups: NDArray[Any],
    plan: SamplePlan,
    pair_indices: Int64Array,
) -> None:
    """Fill the zeroed `plan.target_columns` and `plan.path_columns`, after `fill_plan` with the same arguments."""
    feature_count = len(encoder.feature_quantiles)
    content_count = plan.path_columns.shape[3] - _LISTED_WIDTH * feature_count
    content_width = _CONTENT_WIDTH + _CONTEXT_WIDTH * len(encoder.contexts)
    for group in range(len(groups)):
        source, query_index = plan.sources[group], groups[group].query_index
        history_count = source.history_count
        for content in range(content_count):
            _index_history(graph, encoder, plan.history_nodes[group][:history_count], content)
            for index in range(source.target_count):
                tokens = graph.tokens[locate_tokens(graph, plan.targets[group, index].version, content)]
                columns = plan.target_columns[group, index][content * content_width :]
                overlaps = plan.path_columns[group, index][:history_count]
                norm = _write_overlaps(encoder, tokens, content, overlaps, columns)
                for i in range(len(encoder.contexts) if len(queries.context_tokens) else 0):
                    if queries.context[query_index, encoder.contexts[i, 1]] != MISSING_VALUE:
                        context_tokens = queries.context_tokens[query_index, encoder.contexts[i, 0]]
                        context_columns = columns[_CONTENT_WIDTH + _CONTEXT_WIDTH * i :]
                        _write_context_overlap(encoder, context_tokens, tokens, norm, content, context_columns)
        for i in range(min(queries.features.shape[1], feature_count)):
            quantiles, offset = encoder.feature_quantiles[i], content_count * content_width + _FEATURE_WIDTH * i
            for index in range(source.target_count):
                value = queries.features[pair_indices[group, index], i]
                _write_feature(value, quantiles, plan.target_columns[group, index][offset:])
            for node in range(history_count):
                value = _find_listed_value(queries, query_index, plan.history_nodes[group, node].key, i)
                position = _find_quantile(value, quantiles)
                for index in range(0 if math.isnan(value) else source.target_count):
                    columns = plan.path_columns[group, index, node][content_count + _LISTED_WIDTH * i :]
                    _write_difference(plan.target_columns[group, index][offset:], position, columns)


@inline
def _get_weight(encoder: ColumnEncoder, content: int, token: int) -> float:
    return float(encoder.content_weights[find_position(encoder.content_index, make_value_key(content, token))])


@inline
def _index_history(graph: Graph, encoder: ColumnEncoder, history_nodes: NDArray[Any], content: int) -> None:
    """Insert each history node's tokens, with weights that have the norm 1."""
    encoder.bucket_heads[:] = NOT_FOUND
    count = 0
    for history_index in range(len(history_nodes)):
        start, total = count, 0.0
        for token in graph.tokens[locate_tokens(graph, history_nodes[history_index].version, content)][:MAX_TOKENS]:
            posting, bucket = encoder.postings[count], token & _BUCKET_COUNT - 1
            posting.token, posting.history_index = token, history_index
            posting.weight, posting.next = _get_weight(encoder, content, token), encoder.bucket_heads[bucket]
            encoder.bucket_heads[bucket] = count
            total += posting.weight**2
            count += 1
        for index in range(start, count):
            encoder.postings[index].weight /= math.sqrt(total)


@inline
def _write_overlaps(
    encoder: ColumnEncoder, tokens: Int32Array, content: int, overlaps: Float32Array, columns: Float32Array
) -> float:
    """Write a target's overlap with each history node, and its CONTENT_COLUMNS. Return the norm of its weights."""
    if not len(tokens):
        return 0.0
    total = 0.0
    for token in tokens:
        weight = _get_weight(encoder, content, token)
        total += weight**2
        index = encoder.bucket_heads[token & _BUCKET_COUNT - 1]
        while index != NOT_FOUND:
            posting = encoder.postings[index]
            if posting.token == token:
                overlaps[posting.history_index, content] += weight * posting.weight
            index = posting.next
    norm, rank_weight_total = math.sqrt(total), 0.0
    for history_index in range(len(overlaps)):
        overlaps[history_index, content] /= norm
        columns[2] = max(columns[2], overlaps[history_index, content])
        columns[3] += overlaps[history_index, content] / (1 + history_index)
        rank_weight_total += 1 / (1 + history_index)
    columns[0], columns[1] = log2p(len(tokens)), log2p(norm)
    columns[3] = math.sqrt(columns[3] / max(rank_weight_total, 1.0))
    return norm


@inline
def _write_context_overlap(
    encoder: ColumnEncoder,
    context_tokens: Int32Array,
    tokens: Int32Array,
    norm: float,
    content: int,
    columns: Float32Array,
) -> None:
    """Write CONTEXT_CONTENT_COLUMNS for a target's `tokens`, whose weights have `norm`."""
    total = matched = 0.0
    for context_token in context_tokens:
        if context_token != MISSING_VALUE:
            square = _get_weight(encoder, content, context_token) ** 2
            total += square
            for token in tokens:
                matched += square * (token == context_token)
    if matched:
        columns[0], columns[1] = matched / total, matched / (norm * math.sqrt(total))


@inline
def _find_quantile(value: float, quantiles: Float32Array) -> float:
    """Return an interpolated index into `quantiles`. If some equal `value`, it is the middle one of those."""
    below_count = equal_count = 0
    for quantile in quantiles:
        below_count += quantile < value
        equal_count += quantile == value
    if equal_count or not 0 < below_count < len(quantiles):
        return below_count + (equal_count - 1) / 2
    low, high = np.float64(quantiles[below_count - 1]), np.float64(quantiles[below_count])
    return float(below_count - 1 + (value - low) / (high - low))


@inline
def _write_feature(value: float, quantiles: Float32Array, columns: Float32Array) -> None:
    """Write FEATURE_COLUMNS, unless `value` is missing."""
    if not math.isnan(value):
        columns[0], columns[1] = 1, _find_quantile(value, quantiles) / (QUANTILE_COUNT - 1)
        # Beyond its training range a value would be extrapolated, and one outlier could take the first rank.
        columns[2] = signed_log2p(min(max(value, quantiles[0]), quantiles[QUANTILE_COUNT - 1]))


@inline
def _find_listed_value(queries: Queries, query_index: int, key: int, feature: int) -> float:
    """Return a feature of the node `key` in a query's list, or NaN if it is not listed."""
    start = queries.headers[query_index - 1].listed_end if query_index else 0
    for row in range(start, queries.headers[query_index].listed_end):
        if queries.listed_keys[row] == key:
            return float(queries.listed_features[row, feature])
    return math.nan


@inline
def _write_difference(feature_columns: Float32Array, node_position: float, columns: Float32Array) -> None:
    """Write LISTED_FEATURE_COLUMNS from a target's FEATURE_COLUMNS and the history node's `_find_quantile`."""
    if feature_columns[0]:
        difference = feature_columns[1] * (QUANTILE_COUNT - 1) - node_position
        columns[0], columns[1] = 1 / (1 + abs(difference) / 4), difference / (1 + abs(difference))
