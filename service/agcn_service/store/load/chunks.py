"""A load's graph, split into chunks that are packed and written independently, locally or on Spark."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import AdjacencyRows, Graph, NodeVersions, build_graph
from agcn_core.graph.batches import EdgeBatch, NodeBatch
from agcn_core.graph.encoding import encode_attribute
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.records import pack_records
from agcn_core.graph.schema import Schema
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.client.chunking import split_by_cost
from agcn_service.store.client.client import build_command
from agcn_service.store.layout import (
    ITEM_PAGES_TABLE,
    ITEM_TYPE,
    LABELS_TABLE,
    OLDER_ROWS_TABLE,
    RECORD_TABLE,
    Generation,
    Override,
    get_text_table,
    pack_key,
)
from agcn_service.store.load.bulk_writer import WriteCommands
from agcn_service.store.load.spill import SpillFile, group_buckets
from agcn_service.store.replay.compaction import pack_older_rows

CHUNK_BYTES = 64 << 20
_MAX_WRITE_BYTES = 256 << 10  # It bounds the duration of each command.
_KEY_COST_BYTES = 256  # Added for each key, so that a write of many short records takes no longer.
_LABELS_PER_BUCKET = 64
_HIDDEN_COLUMN = -1


class GraphChunk(NamedTuple):
    """All data of a subset of the nodes, and a subset of the labels."""

    rows: pa.RecordBatch | None
    versions: pa.RecordBatch | None
    patches: pa.RecordBatch | None  # Overrides: a node, an attribute's column or _HIDDEN_COLUMN, a code and a text.
    ids: pa.RecordBatch | None
    labels: pa.RecordBatch | None


class GraphChunks:
    """Spills a load's input to disk, and reads it back one chunk at a time."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._spills = [SpillFile() for _ in GraphChunk._fields]
        self._rows, self._versions, self._patches, self._ids, self._labels = self._spills

    def close(self) -> None:
        for spill in self._spills:
            spill.close()

    def add_edges(self, batch: EdgeBatch) -> None:
        for rows, ids in zip(batch.build_rows(), (batch.source_ids, batch.target_ids), strict=True):
            self._rows.add(rows.node, _flatten_columns(rows))
            self._add_ids(rows.node, ids)
        self._add_labels(batch.labels)

    def add_nodes(self, batch: NodeBatch) -> None:
        self._versions.add(batch.versions.node, _flatten_columns(batch.versions))
        self._add_ids(batch.versions.node, batch.ids)
        self._add_labels(batch.labels)

    def add_overrides(self, overrides: Mapping[int, Override]) -> None:
        schema = self._schema
        applicable = {
            key: fields for key, fields in overrides.items() if "id" in fields and fields["type"] in schema.types
        }
        # An empty version before all others ensures that the node exists.
        empty_versions = NodeVersions(
            node=np.array(list(applicable), np.int64),
            type=np.array([schema.types.index(fields["type"]) for fields in applicable.values()], np.uint8),
            time=np.full(len(applicable), NO_TIMESTAMP - 1),
            values=np.zeros((len(applicable), len(schema.node_attributes)), np.int32),
            hidden=np.zeros(len(applicable), np.bool_),
            texts=np.full((len(applicable), len(schema.node_content_columns)), "", np.object_),
        )
        self.add_nodes(
            NodeBatch(empty_versions, pa.array([fields["id"] for fields in applicable.values()], pa.string()), {})
        )
        hidden = {key: fields["hidden"] for key, fields in applicable.items() if "hidden" in fields}
        self._add_patches(hidden, _HIDDEN_COLUMN, np.array(list(hidden.values()), np.int32), [""] * len(hidden))
        for column, attribute in enumerate(schema.node_attributes):
            name = f"a:{attribute.name}"
            texts = {key: fields[name] for key, fields in applicable.items() if name in fields}
            values = encode_attribute(attribute, list(texts.values()))
            self._add_patches(texts, column, values, list(texts.values()))
            if attribute.kind == "category":
                labels = zip(values.tolist(), texts.values(), strict=True)
                self._add_labels({code: text for code, text in labels if text})

    def _add_patches(self, nodes: Iterable[int], column: int, values: np.ndarray, texts: list[str]) -> None:
        keys = np.fromiter(nodes, np.int64)
        columns = {"node": keys, "column": np.full(len(keys), column), "value": values}
        self._patches.add(keys, columns | {"text": pa.array(texts, pa.large_string())})

    def _add_ids(self, nodes: Int64Array, ids: pa.Array) -> None:
        keys, indices = _find_distinct(nodes)
        self._ids.add(keys, {"key": keys, "text": ids.take(indices).cast(pa.large_string())})

    def _add_labels(self, labels: Mapping[int, str]) -> None:
        keys = np.fromiter(labels, np.int64)
        self._labels.add(keys, {"key": keys, "text": pa.array(list(labels.values()), pa.large_string())})

    @property
    def label_bucket_count(self) -> int:
        """A power of two, so that each label bucket lies in one spill bucket. It has capacity for later labels."""
        return max(1024, 1 << (self._labels.row_count // _LABELS_PER_BUCKET).bit_length())

    def list_bucket_ranges(self) -> list[range]:
        """Return the spill buckets of each chunk, for chunks of about CHUNK_BYTES."""
        return group_buckets(np.sum([spill.bucket_sizes for spill in self._spills], axis=0), CHUNK_BYTES)

    def read(self, buckets: range) -> GraphChunk:
        return GraphChunk(*(spill.read(buckets) for spill in self._spills))


def _flatten_columns(table: AdjacencyRows | NodeVersions) -> dict[str, Any]:
    columns = table._asdict()
    values = {f"value{column}": codes for column, codes in enumerate(columns.pop("values").T)}
    if isinstance(table, NodeVersions):
        values |= {
            f"text{index}": pa.array(texts, pa.large_string()) for index, texts in enumerate(columns.pop("texts").T)
        }
    return columns | values


def _restore_arrays(batch: pa.RecordBatch, attribute_count: int, content_count: int | None = None) -> dict[str, Any]:
    columns = {name: batch[name].to_numpy(zero_copy_only=False, writable=True) for name in batch.schema.names}

    def stack_columns(prefix: str, width: int, dtype: type) -> np.ndarray:
        matrix: np.ndarray = np.empty((len(batch), width), dtype)
        for column in range(width):
            matrix[:, column] = columns.pop(f"{prefix}{column}")
        return matrix

    columns["values"] = stack_columns("value", attribute_count, np.int32)
    if content_count is not None:
        columns["texts"] = stack_columns("text", content_count, np.object_)
    return columns


def _find_distinct(keys: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the distinct keys, and the index of each one's first occurrence. Hashing is faster than `np.unique`."""
    codes = pa.array(keys).dictionary_encode().indices.to_numpy()
    indices = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))  # Codes are in order of first use.
    return keys[indices], indices


def _get_distinct_texts(
    batch: pa.RecordBatch | None, get_sort_keys: Callable[[Int64Array], Int64Array]
) -> tuple[Int64Array, pa.Array]:
    """Return the distinct keys of `batch` in the order of `get_sort_keys`, and the text of each."""
    if batch is None:
        return np.empty(0, np.int64), pa.array([], pa.large_string())
    keys, indices = _find_distinct(batch["key"].to_numpy())
    order = get_sort_keys(keys).argsort()
    return keys[order], batch["text"].take(indices[order])


def _read_latest_versions(schema: Schema, versions: pa.RecordBatch, patches: pa.RecordBatch | None) -> NodeVersions:
    """Return each node's latest version with its overrides, in the order of the keys."""
    table = NodeVersions(**_restore_arrays(versions, len(schema.node_attributes), len(schema.node_content_columns)))
    order = np.lexsort((table.time, table.node))
    latest = NodeVersions._make(array[order[np.append(np.diff(table.node[order]) != 0, True)]] for array in table)
    if patches:
        nodes, columns, values, texts = (column.to_numpy(zero_copy_only=False) for column in patches.columns)
        rows, is_hidden_patch = latest.node.searchsorted(nodes), columns == _HIDDEN_COLUMN
        latest.hidden[rows[is_hidden_patch]] = values[is_hidden_patch]
        latest.values[rows[~is_hidden_patch], columns[~is_hidden_patch]] = values[~is_hidden_patch]
        for index, column in enumerate(schema.node_content_columns):
            latest.texts[rows[columns == column], index] = texts[columns == column]
    return latest


def write_chunk(generation: Generation, chunk: GraphChunk, write: WriteCommands) -> int:
    """Pack and write all that the store holds of `chunk`. Idempotent. Returns its node count."""
    schema, cap = generation.schema, generation.metadata.cap
    adjacency = [AdjacencyRows(**_restore_arrays(chunk.rows, len(schema.edge_attributes)))] if chunk.rows else []
    versions = [_read_latest_versions(schema, chunk.versions, chunk.patches)] if chunk.versions else []
    graph = build_graph(schema, adjacency, versions)
    del adjacency
    for latest in versions:
        for index, texts in enumerate(latest.texts.T):
            pairs = ((key, text.encode()) for key, text in zip(latest.node.tolist(), texts, strict=True) if text)
            write_values(generation, pairs, get_text_table(index), write)
    keys, ids = (array.tolist() for array in _get_distinct_texts(chunk.ids, lambda keys: keys))
    write_values(generation, zip(keys, pack_records(schema, graph, ids, cap), strict=True), RECORD_TABLE, write)
    oversized_slots = np.flatnonzero(graph.nodes["end"] - graph.nodes["start"] > cap).tolist()
    older_rows = ((keys[slot], rows) for slot in oversized_slots if (rows := pack_older_rows(schema, graph, slot, cap)))
    write_values(generation, older_rows, OLDER_ROWS_TABLE, write)
    _write_hidden(generation, graph.nodes["key"][graph.nodes["hidden"]].tolist(), write)
    _write_labels(generation, chunk.labels, write)
    if ITEM_TYPE in schema.types:
        _write_item_pages(generation, graph, write)
    return len(keys)


def write_values(
    generation: Generation, values: Iterable[tuple[int, bytes]], table: bytes, write: WriteCommands
) -> None:
    """Write pairs of a node key and a value to `table`, with one MSET for each partition in a batch."""
    for batch in _split_writes(values):
        groups: dict[bytes, list[bytes]] = {}
        for key, value in batch:
            prefix = generation.cursor_keys[generation.get_partition(key)]
            groups.setdefault(prefix, []).extend((prefix + table + pack_key(key), value))
        write([build_command("MSET", *group) for group in groups.values()])


def _split_writes(values: Iterable[tuple[int, bytes]]) -> Iterator[list[tuple[int, bytes]]]:
    return split_by_cost(values, lambda pair: len(pair[1]) + _KEY_COST_BYTES, _MAX_WRITE_BYTES)


def _write_hidden(generation: Generation, keys: list[int], write: WriteCommands) -> None:
    for batch in _split_writes((key, b"") for key in keys):
        if groups := generation.group_by_hidden_set(key for key, _ in batch):
            write([build_command("SADD", name, *members) for name, members in groups.items()])


def _write_item_pages(generation: Generation, graph: Graph, write: WriteCommands) -> None:
    schema, names = generation.schema, generation.build_partition_keys(ITEM_PAGES_TABLE)
    slots = np.flatnonzero((graph.nodes["type"] == schema.types.index(ITEM_TYPE)) & ~graph.nodes["hidden"])
    for key, page in ItemAttributes.from_graph(schema, graph, slots).pack_pages():
        write([build_command("HSET", names[generation.get_partition(key)], pack_key(key), page)])


def _write_labels(generation: Generation, labels: pa.RecordBatch | None, write: WriteCommands) -> None:
    codes, texts = _get_distinct_texts(labels, generation.get_label_bucket)
    buckets = generation.get_label_bucket(codes)
    fields = [b""] * (2 * len(codes))
    fields[::2] = pa.array(codes).cast(pa.string()).cast(pa.binary()).to_pylist()
    fields[1::2] = texts.cast(pa.large_binary()).to_pylist()
    write_numbers = np.cumsum(pc.binary_length(texts).to_numpy() + _KEY_COST_BYTES) // _MAX_WRITE_BYTES
    # A command has the labels of one bucket within one write.
    starts = np.flatnonzero(np.diff(buckets, prepend=-1) | np.diff(write_numbers, prepend=-1))
    names = generation.build_keys(buckets[starts].tolist(), LABELS_TABLE)
    ranges = zip(write_numbers[starts].tolist(), names, pairwise([*starts.tolist(), len(codes)]), strict=True)
    for _, group in groupby(ranges, itemgetter(0)):
        write([build_command("HSET", name, *fields[2 * start : 2 * end]) for _, name, (start, end) in group])
