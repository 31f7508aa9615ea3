"""Converting log entries to mutations of single keys, which `lua/apply.lua` and `lua/unlink.lua` execute."""

import struct
from collections import Counter
from dataclasses import dataclass

import numpy as np

from agcn_core.graph.adjacency import build_adjacency_rows
from agcn_core.graph.content import pack_tokens
from agcn_core.graph.encoding import encode_attribute
from agcn_core.graph.records import (
    HEADER_WORDS,
    get_header_dtype,
    pack_empty_records,
    pack_rows,
    read_record_rows,
)
from agcn_core.graph.schema import Schema
from agcn_service.store.layout import (
    CHANGED_ITEMS_TABLE,
    HIDDEN_TABLE,
    ITEM_INDEX_TABLE,
    ITEM_TYPE,
    LABELS_TABLE,
    OLDER_ROW_DTYPE,
    OLDER_ROWS_TABLE,
    RECORD_TABLE,
    Generation,
    get_text_table,
    pack_key,
)
from agcn_service.store.log.entries import Deletion, NodeUpdate
from agcn_service.store.log.event_batches import EventBatch, get_attribute_texts
from agcn_service.store.replay.overrides import build_override

APPEND = b"append"
UNLINK = b"unlink"
TOKENS = b"tokens"
_HIDDEN_FLAG_OFFSET = 4 * HEADER_WORDS - 1  # The last byte before a record's attributes.


@dataclass(slots=True)  # Each event creates two, and this is faster to construct than a NamedTuple.
class Mutation:
    """One operation on one Redis key.

    | operation  | first_argument                  | second_argument        |
    |------------|---------------------------------|------------------------|
    | append     | the header, for a new record    | the row                |
    | create     | the header                      |                        |
    | patch      | the byte offset                 | the bytes              |
    | label      | the category code               | the label              |
    | tokens     | the block's offset, and an index| the attribute's tokens |
    | set        |                                 | the text               |
    | add, remove| the packed node key             |                        |
    | delete     |                                 |                        |
    | unlink     | the number of edges to the node | the packed deleted key |
    """

    position: int  # Of the log entry.
    key: int  # A node key. In LABELS_TABLE it is a bucket, and in a table of sets a partition.
    table: bytes
    operation: bytes
    first_argument: bytes | int = b""
    second_argument: bytes | str = b""


def build_edge_mutations(generation: Generation, edges: EventBatch) -> list[Mutation]:
    """Return the mutations that append each edge to both of its endpoints, and store its category labels."""
    schema, columns, events = generation.schema, edges.columns, edges.events
    edge = schema.edges[edges.edge_type]
    positions = columns.position.tolist()
    mutations: list[Mutation] = []
    endpoints = (edge.source, [event.source for event in events]), (edge.target, [event.target for event in events])
    endpoint_rows = build_adjacency_rows(edges.edge_type, columns.source, columns.target, columns.time, edges.values)
    for (node_type, ids), rows in zip(endpoints, endpoint_rows, strict=True):
        packed = pack_rows(schema, rows)
        row_bytes = packed.view(f"V{packed.itemsize}").tolist()
        headers = pack_empty_records(schema, node_type, ids)
        mutations += [
            Mutation(position, key, RECORD_TABLE, APPEND, header, row)
            for position, key, header, row in zip(positions, rows.node.tolist(), headers, row_bytes, strict=True)
        ]
    for column, attribute in enumerate(schema.edge_attributes):
        if attribute.kind != "number" and attribute.name in edge.attributes:
            texts = get_attribute_texts(events, attribute.name)
            codes, first_indices = np.unique(edges.values[:, column], return_index=True)
            for code, index in zip(codes.tolist(), first_indices.tolist(), strict=True):
                mutations += _build_label_mutations(generation, positions[index], code, texts[index])
    return mutations


def _build_label_mutations(generation: Generation, position: int, code: int, text: str) -> list[Mutation]:
    return [Mutation(position, generation.get_label_bucket(code), LABELS_TABLE, b"label", code, text)] if text else []


def build_node_mutations(generation: Generation, position: int, change: NodeUpdate | Deletion) -> list[Mutation]:
    """Return the mutations that update or delete a node's own keys."""
    schema = generation.schema
    key, fields = build_override(position, change)
    mutations: list[Mutation] = []
    if isinstance(change, Deletion):
        tables = (
            RECORD_TABLE,
            OLDER_ROWS_TABLE,
            ITEM_INDEX_TABLE,
            *map(get_text_table, range(len(schema.node_content_columns))),
        )
        mutations += [Mutation(position, key, table, b"delete") for table in tables]
    if "hidden" in fields:
        operation = b"add" if fields["hidden"] else b"remove"
        mutations.append(Mutation(position, generation.get_partition(key), HIDDEN_TABLE, operation, pack_key(key)))
    if change.id is None or change.type not in schema.types:
        return mutations
    [header] = pack_empty_records(schema, change.type, [change.id])
    mutations.append(Mutation(position, key, RECORD_TABLE, b"create", header))
    if change.type == ITEM_TYPE:
        mutations.append(Mutation(position, generation.get_partition(key), CHANGED_ITEMS_TABLE, b"add", pack_key(key)))
    if "hidden" in fields:
        flag = bytes([fields["hidden"]])
        mutations.append(Mutation(position, key, RECORD_TABLE, b"patch", _HIDDEN_FLAG_OFFSET, flag))
    for column, attribute in enumerate(schema.node_attributes):
        if (text := fields.get(f"a:{attribute.name}")) is not None:
            codes = encode_attribute(attribute, [text])
            offset = 4 * (HEADER_WORDS + column)
            mutations.append(Mutation(position, key, RECORD_TABLE, b"patch", offset, codes.tobytes()))
            if attribute.kind == "category":
                mutations += _build_label_mutations(generation, position, int(codes[0]), text)
            elif attribute.kind != "number":
                index = schema.node_content_columns.index(column)
                location = struct.pack("<HH", get_header_dtype(schema).itemsize, index)
                mutations += [
                    Mutation(position, key, RECORD_TABLE, TOKENS, location, pack_tokens(attribute.kind, text)),
                    Mutation(position, key, get_text_table(index), b"set" if text else b"delete", b"", text.encode()),
                ]
    return mutations


def build_unlink_mutations(
    schema: Schema, position: int, key: int, record: bytes | None, older_rows: bytes | None
) -> list[Mutation]:
    """Return the mutations that remove the node `key` from each neighbour in its rows, sorted by neighbour."""
    edge_counts = Counter(np.frombuffer(older_rows or b"", OLDER_ROW_DTYPE)["neighbour"].tolist())
    edge_counts.update(read_record_rows(schema, record)["other"].tolist() if record else [])
    packed_key = pack_key(key)
    return [
        Mutation(position, neighbour, RECORD_TABLE, UNLINK, edge_counts[neighbour], packed_key)
        for neighbour in sorted(edge_counts)
    ]
