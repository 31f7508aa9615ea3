"""The in-memory graph: the only form in which kernels read nodes and edges, from files or from the store."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array, as_writable_array
from agcn_core.config.root import MAX_CAP
from agcn_core.graph.content import MAX_CONTEXT_TOKENS, pack_tokens
from agcn_core.graph.schema import Schema
from agcn_core.jit.decorators import inline, kernel
from agcn_core.jit.intrinsics import to_unsigned
from agcn_core.timestamps import MAX_TIMESTAMP

NOT_FOUND = -1
_REPEAT_BUCKET_COUNT = 2 * MAX_CAP

NODE_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("start", np.int64),  # The node's rows are start:end, oldest first.
        ("end", np.int64),
        ("dropped", np.int64),  # The number of edges older than those rows.
        ("first", np.int64),  # The time of the oldest dropped edge, or MAX_TIMESTAMP.
        ("version_start", np.int32),  # Its attributes over time are version_start:version_end, oldest first.
        ("version_end", np.int32),
        ("type", np.uint8),
        ("hidden", np.bool_),
        ("stale", np.bool_),  # The store has a newer record.
        ("is_used", np.bool_),  # In a cache: a kernel has read the record recently.
    ],
    align=True,
)


class Graph(NamedTuple):
    table: Int32Array  # Open addressing from a key to its slot in `nodes`. Its size is a power of two.
    nodes: NDArray[Any]
    time: Int64Array  # This and the next four have one entry per row: an edge as seen from one endpoint.
    neighbour: Int64Array
    row_type: NDArray[np.uint8]
    values: Int32Array
    repeat_distance: NDArray[np.uint16]  # To the node's next row with the same neighbour; 0 if none is within MAX_CAP.
    version_time: Int64Array
    version_values: Int32Array
    version_content: Int64Array  # [versions, 2]: the range of `tokens` that is the version's content block.
    tokens: Int32Array  # In a cache it is parallel to the rows, and a record's block starts at its first row.
    # For training: rows of a context attribute's value code and its MAX_CONTEXT_TOKENS tokens, sorted by code.
    context_tokens: Int32Array
    is_complete: bool = True  # Whether an absent node does not exist. In a cache, it may need to be fetched.


ROW_ARRAYS = ("time", "neighbour", "row_type", "values", "repeat_distance")


class AdjacencyRows(NamedTuple):
    """Edges as seen from their owners in `node`, in any order."""

    node: Int64Array
    time: Int64Array
    neighbour: Int64Array
    row_type: NDArray[np.uint8]
    values: Int32Array


class NodeVersions(NamedTuple):
    """Rows of a node table, each of which is valid from its `time` onwards."""

    node: Int64Array
    type: NDArray[np.uint8]
    time: Int64Array
    values: Int32Array
    hidden: NDArray[np.bool_]
    texts: NDArray[np.object_]  # The stored text of each of `Schema.node_content_columns`.


def build_adjacency_rows(
    edge_type: int, source: Int64Array, target: Int64Array, time: Int64Array, values: Int32Array
) -> tuple[AdjacencyRows, AdjacencyRows]:
    """Convert edges of one type to the adjacency rows of both endpoints.

    Args:
        edge_type: The index in `Schema.edges`.
        source: The key of each edge's source.
        target: The key of each edge's target.
        time: The timestamp of each edge.
        values: Encoded attributes, with a column for each of `Schema.edge_attributes`.

    Returns:
        The rows that the sources own, and the rows that the targets own.
    """
    row_type = np.full(len(time), 2 * edge_type, np.uint8)
    forward = AdjacencyRows(node=source, time=time, neighbour=target, row_type=row_type, values=values)
    reverse = AdjacencyRows(node=target, time=time, neighbour=source, row_type=row_type + 1, values=values)
    return forward, reverse


def allocate_graph(schema: Schema, node_count: int, row_count: int, version_count: int) -> Graph:
    """Allocate an empty graph of a fixed capacity.

    Args:
        schema: Determines the number of attribute columns.
        node_count: The number of node slots.
        row_count: The number of adjacency rows.
        version_count: The number of node attribute versions.

    Returns:
        A graph with an empty hash table and zeroed arrays.
    """
    return Graph(
        table=np.full(1 << (2 * node_count).bit_length(), NOT_FOUND, np.int32),
        nodes=np.zeros(node_count, NODE_DTYPE),
        time=np.zeros(row_count, np.int64),
        neighbour=np.zeros(row_count, np.int64),
        row_type=np.zeros(row_count, np.uint8),
        values=np.zeros((row_count, len(schema.edge_attributes)), np.int32),
        repeat_distance=np.zeros(row_count, np.uint16),
        version_time=np.zeros(version_count, np.int64),
        version_values=np.zeros((version_count, len(schema.node_attributes)), np.int32),
        version_content=np.zeros((version_count if schema.node_content_columns else 0, 2), np.int64),
        tokens=np.zeros(row_count if schema.node_content_columns else 0, np.int32),
        context_tokens=np.zeros((0, 1 + MAX_CONTEXT_TOKENS), np.int32),
    )


def build_graph(schema: Schema, rows: Sequence[AdjacencyRows], versions: Sequence[NodeVersions] = ()) -> Graph:
    """Build a graph that holds the full history of each node in `rows` and `versions`.

    Args:
        schema: The node types, edge types and attributes.
        rows: Batches of adjacency rows, in any order.
        versions: Batches of node attribute versions, in file order.

    Returns:
        The graph, with slots in ascending key order and each node's rows sorted.
    """
    import pyarrow as pa  # Its hashing is faster than `np.unique`. Importing the store must not load it.

    parts: list[AdjacencyRows | NodeVersions] = [*rows, *versions]
    keys = np.sort(pa.chunked_array([part.node for part in parts], pa.int64()).unique().to_numpy())
    row_count = sum(len(part.node) for part in rows)
    version_count = sum(len(part.node) for part in versions)
    graph = allocate_graph(schema, len(keys), row_count, version_count)
    nodes = graph.nodes
    nodes["key"] = keys
    nodes["first"] = MAX_TIMESTAMP
    _index_nodes(graph)
    degrees = np.zeros(len(keys), np.int64)
    owner_types = np.array([owner_type for owner_type, _ in schema.row_types], np.uint8)
    for part in rows:
        slots = find_slots(graph, part.node)
        degrees += np.bincount(slots, minlength=len(keys))
        nodes["type"][slots] = owner_types[part.row_type]
    nodes["start"] = nodes["end"] = np.cumsum(degrees) - degrees
    for part in rows:
        _scatter_rows(graph, AdjacencyRows._make(as_writable_array(column) for column in part))
    _sort_all_rows(graph, allocate_repeat_table())
    if not versions:
        return graph
    texts = _add_versions(graph, NodeVersions(*map(np.concatenate, zip(*versions, strict=True))))
    return _add_content(schema, graph, texts) if schema.node_content_columns else graph


def _add_content(schema: Schema, graph: Graph, texts: NDArray[np.object_]) -> Graph:
    """Return `graph` with a content block for each version, whose `texts` are given."""
    attribute_types = [schema.node_attributes[column].kind for column in schema.node_content_columns]
    pack = lru_cache(4096)(pack_tokens)
    blocks = [b"".join(map(pack, attribute_types, row)) for row in texts]
    sizes = np.fromiter(map(len, blocks), np.int64) // 4
    graph.version_content[:] = np.column_stack([sizes.cumsum() - sizes, sizes.cumsum()])
    return graph._replace(tokens=np.frombuffer(bytearray().join(blocks), np.int32))


def _add_versions(graph: Graph, versions: NodeVersions) -> NDArray[np.object_]:
    """Fill the versions of `graph`, and return `versions.texts` in their order."""
    slots = find_slots(graph, versions.node)
    order = np.lexsort((versions.time, slots))  # Stable: of two rows for one time, the later in the file wins.
    graph.version_time[:] = versions.time[order]
    graph.version_values[:] = versions.values[order]
    nodes = graph.nodes
    counts = np.bincount(slots, minlength=len(graph.nodes))
    nodes["version_end"] = np.cumsum(counts)
    nodes["version_start"] = nodes["version_end"] - counts
    nodes["type"][slots] = versions.type
    nodes["hidden"][counts > 0] = versions.hidden[order][nodes["version_end"][counts > 0] - 1]
    return versions.texts[order]


@inline
def locate_tokens(graph: Graph, version: int, content_index: int) -> slice:
    """Return the part of `graph.tokens` for a version, or NOT_FOUND, and one of `Schema.node_content_columns`."""
    if version == NOT_FOUND:
        return slice(0, 0)
    start = graph.version_content[version, 0]
    for _ in range(content_index):
        start += 1 + graph.tokens[start]
    return slice(start + 1, start + 1 + graph.tokens[start])


def find_slots(graph: Graph, keys: Int64Array) -> Int64Array:
    """Return the slot in `graph.nodes` of each of `keys`, or NOT_FOUND."""
    slots = np.empty(len(keys), np.int64)
    _find_slots(graph, as_writable_array(keys), slots)
    return slots


@inline
def _get_home_position(graph: Graph, key: int) -> int:
    # The low bits pick the store's partition, so one partition's keys share them.
    return (key >> 20) & (len(graph.table) - 1)


@inline
def probe_table(graph: Graph, key: int) -> int:
    """Return the position in `graph.table` that holds `key`, or the empty position where it would be inserted."""
    position = _get_home_position(graph, key)
    while graph.table[position] != NOT_FOUND and graph.nodes[graph.table[position]].key != key:
        position = (position + 1) & (len(graph.table) - 1)
    return position


@inline
def remove_from_table(graph: Graph, position: int) -> None:
    """Empty a position of `graph.table`, and move back the later keys whose probes pass through it."""
    mask = len(graph.table) - 1
    later_position = (position + 1) & mask
    while graph.table[later_position] != NOT_FOUND:
        home_position = _get_home_position(graph, graph.nodes[graph.table[later_position]].key)
        if (later_position - home_position) & mask >= (later_position - position) & mask:
            graph.table[position] = graph.table[later_position]
            position = later_position
        later_position = (later_position + 1) & mask
    graph.table[position] = NOT_FOUND


@inline
def find_slot(graph: Graph, key: int) -> int:
    """Return the slot of `key` in `graph.nodes`, or NOT_FOUND."""
    return int(graph.table[probe_table(graph, key)])


@kernel
def _find_slots(graph: Graph, keys: Int64Array, slots: Int64Array) -> None:
    for i in range(len(keys)):
        slots[i] = find_slot(graph, keys[i])


@inline
def _is_cold(graph: Graph, key: int) -> bool:
    slot = find_slot(graph, key)
    return bool(slot == NOT_FOUND or graph.nodes[slot].start == graph.nodes[slot].end)


@kernel
def count_cold_nodes(graph: Graph, target_keys: Int64Array, source_key: int) -> tuple[int, bool]:
    """Count the targets that are absent from `graph` or have no edges, and return whether the source is such a node."""
    count = 0
    for key in target_keys:
        count += _is_cold(graph, key)
    return count, _is_cold(graph, source_key)


def find_cold_nodes(graph: Graph, keys: Int64Array) -> NDArray[np.bool_]:
    """Return a mask of the `keys` that `graph` has without any edge."""
    slots = find_slots(graph, keys)
    is_cold: NDArray[np.bool_] = (slots != NOT_FOUND) & (graph.nodes["start"][slots] == graph.nodes["end"][slots])
    return is_cold


@kernel
def _index_nodes(graph: Graph) -> None:
    for slot in range(len(graph.nodes)):
        graph.table[probe_table(graph, graph.nodes[slot].key)] = slot


@kernel
def _scatter_rows(graph: Graph, rows: AdjacencyRows) -> None:
    for i in range(len(rows.node)):
        node = graph.nodes[find_slot(graph, rows.node[i])]
        row = node.end
        graph.time[row] = rows.time[i]
        graph.neighbour[row] = rows.neighbour[i]
        graph.row_type[row] = rows.row_type[i]
        for column in range(rows.values.shape[1]):
            graph.values[row, column] = rows.values[i, column]
        node.end += 1


@kernel
def _sort_all_rows(graph: Graph, repeat_table: Int64Array) -> None:
    for slot in range(len(graph.nodes)):
        sort_rows(graph, graph.nodes[slot].start, graph.nodes[slot].end)
        link_repeats(graph, graph.nodes[slot].start, graph.nodes[slot].end, repeat_table)


def allocate_repeat_table() -> Int64Array:
    """Allocate the scratch buffer of `link_repeats`: the heads of hash chains, then a ring of MAX_CAP links."""
    return np.zeros(_REPEAT_BUCKET_COUNT + MAX_CAP, np.int64)


@inline
def link_repeats(graph: Graph, start: int, end: int, repeat_table: Int64Array) -> None:
    """Fill `graph.repeat_distance` for the sorted rows `start:end` of one node.

    `repeat_table` is never cleared. A link left by another node is harmless: it is followed only to earlier rows of
    this node, after the chain's true rows, and their neighbours are compared.
    """
    for row in range(start, end):
        key = graph.neighbour[to_unsigned(row)]
        bucket = to_unsigned(key >> 20 & _REPEAT_BUCKET_COUNT - 1)
        later_row, earlier_row = row, repeat_table[bucket]
        repeat_table[to_unsigned(_REPEAT_BUCKET_COUNT + (row & MAX_CAP - 1))] = earlier_row
        repeat_table[bucket] = row
        graph.repeat_distance[to_unsigned(row)] = 0
        while max(start, row - MAX_CAP + 1) <= earlier_row < later_row:
            if graph.neighbour[earlier_row] == key:
                graph.repeat_distance[earlier_row] = row - earlier_row
                break
            later_row, earlier_row = earlier_row, repeat_table[_REPEAT_BUCKET_COUNT + (earlier_row & MAX_CAP - 1)]


@inline
def _row_precedes(graph: Graph, a: int, b: int) -> bool:
    """Compare two rows by time, neighbour, row type and values, so that arrival order never breaks a tie."""
    if graph.time[a] != graph.time[b]:
        return bool(graph.time[a] < graph.time[b])
    if graph.neighbour[a] != graph.neighbour[b]:
        return bool(graph.neighbour[a] < graph.neighbour[b])
    if graph.row_type[a] != graph.row_type[b]:
        return bool(graph.row_type[a] < graph.row_type[b])
    for column in range(graph.values.shape[1]):
        if graph.values[a, column] != graph.values[b, column]:
            return bool(graph.values[a, column] < graph.values[b, column])
    return False


@inline
def _swap_rows(graph: Graph, a: int, b: int) -> None:
    graph.time[a], graph.time[b] = graph.time[b], graph.time[a]
    graph.neighbour[a], graph.neighbour[b] = graph.neighbour[b], graph.neighbour[a]
    graph.row_type[a], graph.row_type[b] = graph.row_type[b], graph.row_type[a]
    for column in range(graph.values.shape[1]):
        graph.values[a, column], graph.values[b, column] = graph.values[b, column], graph.values[a, column]


@inline
def copy_row(graph: Graph, row: int, destination_row: int) -> None:
    """Copy a row within `graph`."""
    for column in range(graph.values.shape[1]):
        graph.values[destination_row, column] = graph.values[row, column]
    graph.time[destination_row] = graph.time[row]
    graph.neighbour[destination_row] = graph.neighbour[row]
    graph.row_type[destination_row] = graph.row_type[row]
    graph.repeat_distance[destination_row] = graph.repeat_distance[row]


@inline
def _insert_row(graph: Graph, start: int, row: int, gap: int) -> int:
    """Move `row` back, `gap` rows at a time, until it is in order. Return its new index."""
    while row - gap >= start and _row_precedes(graph, row, row - gap):
        _swap_rows(graph, row, row - gap)
        row -= gap
    return row


@inline
def insert_last_row(graph: Graph, start: int, end: int) -> int:
    """Sort rows `start:end`, of which only the last may be out of order. Return that row's new index."""
    return _insert_row(graph, start, end - 1, 1)


@inline
def sort_rows(graph: Graph, start: int, end: int) -> None:
    """Shell-sort rows `start:end` in place. It allocates nothing, and is fast on nearly sorted rows, the usual case."""
    row = start + 1
    while row < end and not _row_precedes(graph, row, row - 1):
        row += 1
    gap = end - start if row < end else 0
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for row in range(start + gap, end):
            _insert_row(graph, start, row, gap)
