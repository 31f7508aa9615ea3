"""Records from the store, unpacked into a graph of fixed capacity."""

from collections.abc import Sequence

import numpy as np

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.config.root import MAX_CAP
from agcn_core.graph.adjacency import (
    NODE_DTYPE,
    NOT_FOUND,
    Graph,
    allocate_graph,
    allocate_repeat_table,
    copy_row,
    find_slot,
    find_slots,
    insert_last_row,
    link_repeats,
)
from agcn_core.graph.record_ring import (
    SLOT_DTYPE,
    RecordRing,
    allocate_ring,
    allocate_slot,
    mark_changed,
    move_record,
    reserve_capacity,
    take_changes,
)
from agcn_core.graph.records import (
    APPENDED_ROW_HEADER_WORDS,
    count_content_words,
    count_rows,
    get_max_row_count,
    get_row_dtype,
    read_int64,
    read_record_id,
    unpack_record,
    unpack_row,
)
from agcn_core.graph.schema import Schema
from agcn_core.jit.decorators import inline, kernel

UNKNOWN_LOG_POSITION = -1  # No row can be appended to such a record, since it may hold that row already.
_ID_BYTES = 100  # The memory that Python uses for a typical id.
_INDEX_BYTES = 40  # For each slot: the hash table, the version's time, and the lists of changed and evicted slots.


class RecordCache:
    """A graph that accumulates records. When it is full, it evicts the oldest ones that were not read recently."""

    def __init__(self, schema: Schema, node_count: int, row_count: int) -> None:
        self.schema = schema
        self.graph = allocate_graph(schema, node_count, row_count, node_count)._replace(is_complete=False)
        self.ids: dict[int, str] = {}
        self._ring = allocate_ring(self.graph)
        self._evicted_count = self._ring.state["evicted_count"]
        self._repeat_table = allocate_repeat_table()

    @classmethod
    def from_byte_limit(cls, schema: Schema, max_bytes: int) -> "RecordCache":
        """Create a cache of at most `max_bytes` bytes, of which a quarter is for nodes and the rest for rows."""
        node_bytes = NODE_DTYPE.itemsize + SLOT_DTYPE.itemsize + 4 * len(schema.node_attributes)
        node_bytes += _INDEX_BYTES + _ID_BYTES
        row_bytes = get_row_dtype(schema).itemsize + 3  # Unpacking adds `row_type` and `repeat_distance`.
        if schema.node_content_columns:
            node_bytes, row_bytes = node_bytes + 16, row_bytes + 4
        return cls(schema, node_count=max_bytes // 4 // node_bytes, row_count=max_bytes * 3 // 4 // row_bytes)

    def put_records(
        self,
        keys: Int64Array,
        records: Sequence[bytes | None],
        read_number: int = 0,
        log_positions: Sequence[int] | None = None,
    ) -> None:
        """Insert or replace records, evicting others if the cache is full.

        Args:
            keys: The node key of each record.
            records: Packed records, or None for a node that does not exist.
            read_number: Orders reads. A record never replaces one that was put with a greater value.
            log_positions: For each record, the entry of the event log up to which it holds the events.

        Raises:
            MemoryError: If the records exceed the capacity of an empty cache.
        """
        contents = [record or b"" for record in records]
        words = np.frombuffer(b"".join(contents), np.int32)
        content_sizes = [0] * len(keys)
        if self.schema.node_content_columns:
            content_sizes = [count_content_words(self.schema, record) for record in contents]
        row_count = len(words) // (4 + self.graph.values.shape[1]) + sum(content_sizes)
        if len(keys) > len(self.graph.nodes) or row_count > len(self.graph.time):
            raise MemoryError(
                f"one request's records ({len(keys)} nodes, {row_count} rows) do not fit in the cache; "
                "raise store.cache_mb"
            )
        log_positions = log_positions or [UNKNOWN_LOG_POSITION] * len(keys)
        details = np.array([[*map(len, contents)], log_positions, content_sizes], np.int64)
        _put_records(self.graph, self._ring, self._repeat_table, keys, words, details, read_number)
        self._remove_evicted_ids()
        for key, record in zip(keys.tolist(), contents, strict=True):
            if record:
                self.ids[key] = read_record_id(self.schema, record)
            else:
                self.ids.pop(key, None)

    def append_rows(self, appended_rows: bytes, cap: int) -> None:
        """Add rows to the cached records that lack them. A record that cannot take its row becomes stale.

        Args:
            appended_rows: Results of `pack_appended_row`. They may repeat earlier rows, but must skip no row of a node.
            cap: The store's cap, to which long records are trimmed.
        """
        if appended_rows:
            max_row_count = max(get_max_row_count(cap), cap + 1)
            _append_rows(
                self.graph, self._ring, self._repeat_table, np.frombuffer(appended_rows, np.int32), cap, max_row_count
            )
            self._remove_evicted_ids()

    def _remove_evicted_ids(self) -> None:
        if count := self._evicted_count[0]:
            for key in self._ring.evicted_keys[:count].tolist():
                self.ids.pop(key, None)
            self._evicted_count[0] = 0

    def take_changes(self) -> tuple[Int64Array, Int64Array]:
        """Return the indices of the rows, and of the node versions, that were written since the last call."""
        return take_changes(self.graph, self._ring)

    def find_missing(self, keys: Int64Array, stale: bool = True) -> Int64Array:
        """Find the keys whose records must be fetched.

        Args:
            keys: The node keys to check.
            stale: Whether a stale record counts as missing.

        Returns:
            The missing keys, in their order in `keys`.
        """
        missing = np.empty(len(keys), np.int64)
        return missing[: _find_missing(self.graph, keys, stale, missing)]

    def mark_stale(self, keys: Int64Array | None) -> None:
        """Mark records as stale. They are fetched again when needed, and fallback scorers use them until then.

        Args:
            keys: The node keys to mark, or None for all.
        """
        if keys is None:
            self.graph.nodes["stale"][: self._ring.state["end_slot"][0]] = True
        else:
            slots = find_slots(self.graph, keys)
            self.graph.nodes["stale"][slots[slots != NOT_FOUND]] = True


@kernel
def _find_missing(graph: Graph, keys: Int64Array, stale: bool, missing: Int64Array) -> int:
    count = 0
    for key in keys:
        slot = find_slot(graph, key)
        missing[count] = key
        count += slot == NOT_FOUND or (stale and graph.nodes[slot].stale)
    return count


@kernel
def _put_records(
    graph: Graph,
    ring: RecordRing,
    repeat_table: Int64Array,
    keys: Int64Array,
    words: Int32Array,
    details: Int64Array,
    read_number: int,
) -> None:
    """The rows of `details` are each record's size in bytes, its log position, and the words of its content block."""
    reserve_capacity(graph, ring, len(keys), len(words) // (4 + graph.values.shape[1]) + details[2].sum())
    end = 0
    for i in range(len(keys)):
        record = words[end : end + details[0, i] // 4]
        end += len(record)
        slot, row_count = find_slot(graph, keys[i]), count_rows(graph, record)
        if slot != NOT_FOUND and ring.slots[slot].read_number > read_number:
            continue
        row_capacity = max(row_count, details[2, i])
        if slot == NOT_FOUND or row_capacity > ring.slots[slot].row_capacity:
            slot = allocate_slot(graph, ring, keys[i], row_capacity)
            graph.nodes[slot].is_used = False
        ring.slots[slot].read_number, ring.slots[slot].log_position = read_number, details[1, i]
        start = graph.nodes[slot].start
        unpack_record(graph, slot, record, start, details[2, i])
        link_repeats(graph, start, start + row_count, repeat_table)
        mark_changed(graph, ring, slot, start)


@kernel
def _append_rows(
    graph: Graph, ring: RecordRing, repeat_table: Int64Array, words: Int32Array, cap: int, max_row_count: int
) -> None:
    for offset in range(0, len(words), APPENDED_ROW_HEADER_WORDS + 4 + graph.values.shape[1]):
        key, log_position = read_int64(words, offset), read_int64(words, offset + 2)
        slot = find_slot(graph, key)
        if slot == NOT_FOUND or graph.nodes[slot].stale or log_position <= ring.slots[slot].log_position:
            continue
        node = graph.nodes[slot]
        row_capacity = min((node.end - node.start) * 5 // 4 + 4, max_row_count)
        exists = node.version_end > node.version_start  # Otherwise its id and its type are unknown.
        if not exists or ring.slots[slot].log_position == UNKNOWN_LOG_POSITION or 2 * row_capacity > len(graph.time):
            node.stale = True
            continue
        if node.end - node.start >= row_capacity:
            _trim_record(graph, ring, slot, cap)
        if node.end - node.start == ring.slots[slot].row_capacity:
            reserve_capacity(graph, ring, 1, row_capacity)
            slot = find_slot(graph, key)
            if slot == NOT_FOUND:
                continue
            slot = move_record(graph, ring, slot, row_capacity)
        ring.slots[slot].log_position = log_position
        _append_row(graph, ring, repeat_table, slot, words, offset + APPENDED_ROW_HEADER_WORDS)


@inline
def _trim_record(graph: Graph, ring: RecordRing, slot: int, cap: int) -> None:
    """Keep the newest `cap` rows, as the store does."""
    node = graph.nodes[slot]
    node.first = min(node.first, graph.time[node.start])
    node.dropped += node.end - node.start - cap
    for offset in range(cap):
        copy_row(graph, node.end - cap + offset, node.start + offset)
    node.end = node.start + cap
    mark_changed(graph, ring, slot, node.start)


@inline
def _append_row(
    graph: Graph, ring: RecordRing, repeat_table: Int64Array, slot: int, words: Int32Array, offset: int
) -> None:
    node = graph.nodes[slot]
    row = node.end
    node.end += 1
    unpack_row(graph, words, offset, row)
    if insert_last_row(graph, node.start, node.end) < row:  # A late event changes the distances between repeats.
        link_repeats(graph, node.start, node.end, repeat_table)
        mark_changed(graph, ring, slot, node.start)
        return
    graph.repeat_distance[row] = 0
    mark_changed(graph, ring, slot, row)
    for earlier_row in range(row - 1, max(node.start, row - MAX_CAP + 1) - 1, -1):
        if graph.neighbour[earlier_row] == graph.neighbour[row]:
            graph.repeat_distance[earlier_row] = row - earlier_row
            mark_changed(graph, ring, slot, earlier_row)
            return
