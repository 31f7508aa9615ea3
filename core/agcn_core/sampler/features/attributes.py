"""Features of attribute values that both samplers compute: tokens, numbers, and shares of a node's newest edges."""

from typing import NamedTuple

from agcn_core.arrays import Float32Array, Int32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import EdgeWindow, get_row_at_rank
from agcn_core.jit.decorators import inline
from agcn_core.sampler.features.layout import MAX_MEAN_ROWS, MAX_SHARE_ROWS, AttributeColumns
from agcn_core.sampler.features.transforms import encode_log_number, log2p
from agcn_core.sampler.vocabulary import KeyIndex, find_position, make_value_key


class AttributeEncoder(NamedTuple):
    columns: AttributeColumns
    token_index: KeyIndex


@inline
def write_edge_tokens(graph: Graph, encoder: AttributeEncoder, row: int, tokens: Int32Array) -> None:
    """Write the tokens of a graph row's attributes to `tokens`."""
    for i in range(len(encoder.columns.edge_tokens)):
        column = encoder.columns.edge_tokens[i]
        tokens[i] = find_position(encoder.token_index, make_value_key(column, graph.values[row, column]))


@inline
def write_node_tokens(graph: Graph, encoder: AttributeEncoder, version: int, tokens: Int32Array) -> None:
    """Write the tokens of a node version's attributes to `tokens`, unless `version` is NOT_FOUND."""
    for i in range(len(encoder.columns.node_tokens) if version != NOT_FOUND else 0):
        column = encoder.columns.node_tokens[i]
        value_key = make_value_key(graph.values.shape[1] + column, graph.version_values[version, column])
        tokens[i] = find_position(encoder.token_index, value_key)


@inline
def add_node_numbers(
    graph: Graph, encoder: AttributeEncoder, version: int, weight: float, features: Float32Array
) -> None:
    """Add `weight` times (present, value) for each numeric attribute of a node version to `features`."""
    for i in range(len(encoder.columns.node_numbers) if version != NOT_FOUND else 0):
        code = graph.version_values[version, encoder.columns.node_numbers[i]]
        features[2 * i] += weight * (code != MISSING_VALUE)
        features[2 * i + 1] += weight * encode_log_number(code)


@inline
def get_newest_value(graph: Graph, window: EdgeWindow, column: int) -> int:
    """Return one attribute of the newest row of `window`, or MISSING_VALUE if there is no row."""
    return int(graph.values[get_row_at_rank(window, 0), column]) if window.size else MISSING_VALUE


@inline
def get_share_denominator(window: EdgeWindow, max_rows: int) -> int:
    """Return the number of rows over which a share of the newest `max_rows` is computed. It is at least 1."""
    return max(min(window.size, max_rows), 1)


@inline
def write_value_shares(match_counts: Int32Array, row_count: int, features: Float32Array) -> None:
    """Write, by attribute, the share of `row_count` rows that match the source's newest edge, and its log."""
    for column in range(len(match_counts)):
        features[2 * column] = match_counts[column] / row_count
        features[2 * column + 1] = log2p(100 * match_counts[column] / row_count)


@inline
def write_context_shares(
    encoder: AttributeEncoder, match_counts: Int32Array, row_count: int, stride: int, features: Float32Array
) -> None:
    """Write the log share of `row_count` rows that match each context attribute, at every `stride` columns."""
    columns = encoder.columns.context
    for i in range(len(columns)):
        features[stride * i] = log2p(100 * match_counts[columns[i]] / row_count)


@inline
def write_number_means(graph: Graph, encoder: AttributeEncoder, window: EdgeWindow, features: Float32Array) -> None:
    """Write the mean of each numeric attribute over the newest MAX_MEAN_ROWS rows that have it."""
    for i in range(len(encoder.columns.edge_numbers)):
        total = 0.0
        present_count = 0
        for rank in range(min(window.size, MAX_MEAN_ROWS)):
            code = graph.values[get_row_at_rank(window, rank), encoder.columns.edge_numbers[i]]
            total += encode_log_number(code)
            present_count += code != MISSING_VALUE
        features[i] = total / max(present_count, 1)


@inline
def add_row_type_shares(graph: Graph, window: EdgeWindow, features: Float32Array) -> None:
    """Add the share of each row type among the newest MAX_SHARE_ROWS rows to `features`."""
    row_count = min(window.size, MAX_SHARE_ROWS)
    for rank in range(row_count):
        features[graph.row_type[get_row_at_rank(window, rank)]] += 1 / row_count


@inline
def write_context(
    encoder: AttributeEncoder, context: Int32Array, stride: int, features: Float32Array, tokens: Int32Array
) -> None:
    """Write each context attribute's token, and its (present, value) at every `stride` columns of `features`."""
    for i in range(len(encoder.columns.context)):
        column = encoder.columns.context[i]
        tokens[i] = find_position(encoder.token_index, make_value_key(column, context[column]))
        features[stride * i] = context[column] != MISSING_VALUE
        for number_column in encoder.columns.edge_numbers:
            if number_column == column:
                features[stride * i + 1] = encode_log_number(context[column])
