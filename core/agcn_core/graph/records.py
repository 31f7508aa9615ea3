"""The binary format of a node's record in the store. Everything is little-endian and aligned to 4 bytes.

    header   dropped u32, first i64, length of the content and id u16, type u8, hidden u8, an i32 per node attribute
    content  for each node attribute of the type tags or text, a count u32 and that many tokens i32
    id       UTF-8, padded with zeros
    rows     stamp i64 (the time in milliseconds << 8 | the row type), neighbour i64, an i32 for each edge attribute

Ingestion appends rows, so a record may end in rows that are out of order or exceed the cap. `unpack_record` sorts them.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.graph.adjacency import AdjacencyRows, Graph, sort_rows
from agcn_core.graph.schema import Schema
from agcn_core.jit.decorators import inline
from agcn_core.timestamps import MAX_TIMESTAMP, NO_TIMESTAMP

HEADER_WORDS = 4
APPENDED_ROW_HEADER_WORDS = 4
_APPENDED_ROW_HEADER = struct.Struct("<qq")


def get_header_dtype(schema: Schema) -> np.dtype[Any]:
    """Return the structured dtype of a record's header, which depends on the node attributes of `schema`."""
    fixed_fields = [("dropped", "<u4"), ("first", "<i8"), ("id_length", "<u2"), ("type", "u1"), ("hidden", "u1")]
    return np.dtype([*fixed_fields, ("values", "<i4", (len(schema.node_attributes),))])


def get_row_dtype(schema: Schema) -> np.dtype[Any]:
    """Return the structured dtype of a record's rows, which depends on the edge attributes of `schema`."""
    return np.dtype([("stamp", "<i8"), ("other", "<i8"), ("values", "<i4", (len(schema.edge_attributes),))])


def pack_rows(schema: Schema, rows: AdjacencyRows | Graph) -> NDArray[Any]:
    """Return all the adjacency rows in `rows` as an array of `get_row_dtype(schema)`."""
    packed = np.empty(len(rows.time), get_row_dtype(schema))
    packed["stamp"] = rows.time << 8 | rows.row_type
    packed["other"] = rows.neighbour
    packed["values"] = rows.values
    return packed


def pack_records(schema: Schema, graph: Graph, ids: Sequence[str], cap: int) -> Iterator[bytes]:
    """Serialise the nodes of a graph.

    Args:
        schema: The schema of `graph`.
        graph: The nodes and their sorted rows.
        ids: The id of the node in each slot.
        cap: The maximum number of rows in a record. Older rows are counted as dropped.

    Returns:
        The record of each node in slot order, with its newest rows and its latest attributes.
    """
    nodes = graph.nodes[: len(ids)]
    starts = np.maximum(nodes["start"], nodes["end"] - cap)
    is_truncated = starts > nodes["start"]
    has_attributes = nodes["version_end"] > nodes["version_start"]

    headers = np.zeros(len(ids), get_header_dtype(schema))
    headers["dropped"] = nodes["dropped"] + starts - nodes["start"]
    headers["first"] = nodes["first"]
    headers["first"][is_truncated] = np.minimum(nodes["first"][is_truncated], graph.time[nodes["start"][is_truncated]])
    headers["type"] = nodes["type"]
    headers["hidden"] = nodes["hidden"]
    headers["values"][has_attributes] = graph.version_values[nodes["version_end"][has_attributes] - 1]

    blocks = [_get_empty_block(schema)] * len(ids)
    for slot in np.flatnonzero(has_attributes).tolist() if schema.node_content_columns else ():
        blocks[slot] = graph.tokens[slice(*graph.version_content[nodes["version_end"][slot] - 1])].tobytes()

    rows = pack_rows(schema, graph)
    row_bytes, row_size = rows.view(np.uint8).data, rows.itemsize
    for prefix, start, end in zip(
        _append_ids(headers, blocks, ids), starts.tolist(), nodes["end"].tolist(), strict=True
    ):
        yield prefix + row_bytes[start * row_size : end * row_size]


def pack_empty_records(schema: Schema, node_type: str, ids: Sequence[str]) -> list[bytes]:
    """Serialise visible nodes of one type that have no edges and no attributes."""
    headers = np.zeros(len(ids), get_header_dtype(schema))
    headers["first"], headers["type"] = MAX_TIMESTAMP, schema.types.index(node_type)
    return _append_ids(headers, [_get_empty_block(schema)] * len(ids), ids)


def _get_empty_block(schema: Schema) -> bytes:
    return bytes(4 * len(schema.node_content_columns))


def _append_ids(headers: NDArray[Any], blocks: Sequence[bytes], ids: Sequence[str]) -> list[bytes]:
    """Set the `id_length` of `headers`, and return each one followed by its content block and its padded id."""
    encoded_ids = [block + node_id.encode() for block, node_id in zip(blocks, ids, strict=True)]
    headers["id_length"] = list(map(len, encoded_ids))
    return [
        header + encoded_id + bytes(-len(encoded_id) % 4)
        for header, encoded_id in zip(headers.view(f"V{headers.itemsize}").tolist(), encoded_ids, strict=True)
    ]


def pack_appended_row(key: int, log_position: int, row: bytes) -> bytes:
    """Serialise a row that the log entry at `log_position` appended to the record of `key`, for the change feed."""
    return _APPENDED_ROW_HEADER.pack(key, log_position) + row


def read_appended_keys(schema: Schema, appended_rows: bytes) -> Int64Array:
    """Return the node key of each of the concatenated results of `pack_appended_row`."""
    row_bytes = _APPENDED_ROW_HEADER.size + get_row_dtype(schema).itemsize
    return np.ndarray(len(appended_rows) // row_bytes, np.int64, appended_rows, strides=row_bytes).copy()


def read_appended_edges(schema: Schema, appended_rows: bytes) -> tuple[Int64Array, ...]:
    """Return the row type, log position, node key, neighbour key and time of each result of `pack_appended_row`."""
    rows = np.frombuffer(appended_rows, [("key", "<i8"), ("position", "<i8"), ("row", get_row_dtype(schema))])
    return rows["row"]["stamp"] & 0xFF, rows["position"], rows["key"], rows["row"]["other"], rows["row"]["stamp"] >> 8


def get_max_row_count(cap: int) -> int:
    """Return the number of rows above which a record is trimmed to `cap`."""
    return cap + cap // 4


def count_content_words(schema: Schema, record: bytes) -> int:
    """Return the size of the content block of `record`, in words of 4 bytes. It is 0 for an empty `record`."""
    start = end = HEADER_WORDS + len(schema.node_attributes)
    for _ in schema.node_content_columns if record else ():
        end += 1 + int.from_bytes(record[4 * end : 4 * end + 4], "little")
    return end - start


def get_id_end(schema: Schema, record: bytes) -> int:
    """Return the offset in `record` at which its id ends."""
    return 4 * (HEADER_WORDS + len(schema.node_attributes)) + int.from_bytes(record[12:14], "little")


def read_record_rows(schema: Schema, record: bytes) -> np.ndarray:
    """Return a record's rows as they are stored: unsorted, and possibly more than the cap."""
    return np.frombuffer(record, get_row_dtype(schema), offset=(get_id_end(schema, record) + 3) // 4 * 4)


def read_record_id(schema: Schema, record: bytes) -> str:
    """Return the node id that is stored in `record`."""
    start = 4 * (HEADER_WORDS + len(schema.node_attributes) + count_content_words(schema, record))
    return record[start : get_id_end(schema, record)].decode()


@inline
def read_int64(words: Int32Array, offset: int) -> int:
    """Return the integer in two words."""
    return int(np.int64(words[offset + 1]) << 32 | np.int64(words[offset]) & 0xFFFFFFFF)


@inline
def _get_rows_offset(graph: Graph, words: Int32Array) -> int:
    return int(HEADER_WORDS + graph.version_values.shape[1] + ((words[3] & 0xFFFF) + 3) // 4)


@inline
def count_rows(graph: Graph, words: Int32Array) -> int:
    """Return the number of rows in the record `words`, which is empty for a node that does not exist."""
    return int((len(words) - _get_rows_offset(graph, words)) // (4 + graph.values.shape[1])) if len(words) else 0


@inline
def unpack_row(graph: Graph, words: Int32Array, offset: int, row: int) -> None:
    """Unpack the row at `words[offset]` into `row` of `graph`, except for its `repeat_distance`."""
    stamp = read_int64(words, offset)
    graph.time[row] = stamp >> 8
    graph.row_type[row] = stamp & 0xFF
    graph.neighbour[row] = read_int64(words, offset + 2)
    for column in range(graph.values.shape[1]):
        graph.values[row, column] = words[offset + 4 + column]


@inline
def unpack_record(graph: Graph, slot: int, words: Int32Array, start: int, content_size: int) -> None:
    """Unpack `words` into `slot`, with its rows sorted from row `start`. Empty `words` mean a nonexistent node."""
    node = graph.nodes[slot]
    node.start = start
    node.end = start + count_rows(graph, words)
    node.dropped = 0
    node.first = MAX_TIMESTAMP
    node.hidden = False
    node.stale = False
    node.version_start = node.version_end = slot
    if len(words) == 0:
        return
    node.dropped = np.int64(words[0]) & 0xFFFFFFFF
    node.first = read_int64(words, 1)
    node.type = words[3] >> 16 & 0xFF
    node.hidden = words[3] >> 24 != 0
    node.version_end = slot + 1
    graph.version_time[slot] = NO_TIMESTAMP
    for column in range(graph.version_values.shape[1]):
        graph.version_values[slot, column] = words[HEADER_WORDS + column]
    if content_size:
        graph.version_content[slot, 0], graph.version_content[slot, 1] = start, start + content_size
    for index in range(content_size):
        graph.tokens[start + index] = words[HEADER_WORDS + graph.version_values.shape[1] + index]
    offset = _get_rows_offset(graph, words)
    for row in range(node.start, node.end):
        unpack_row(graph, words, offset, row)
        offset += 4 + graph.values.shape[1]
    sort_rows(graph, node.start, node.end)
