"""An index of the source's side of every path, built once for all targets of a query.

- A history node is one of the source's newest distinct neighbours. History index 0 is the newest.
- An entry is a neighbour of the source or of a history node.
- A history edge is the newest edge from a history node to an entry.
- A hit is an entry that is also a neighbour of the current target.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    allocate_missing_keys,
    get_row_at_rank,
    list_missing_keys,
    read_edge_window,
)
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import prefetch, to_int64, to_unsigned
from agcn_core.sampler.features.transforms import UNKNOWN_AGE, get_age_seconds
from agcn_core.sampler.key_filter import FILTER_BITS, add_key, allocate_key_filter, prefilter_rows

_PREFETCH_DISTANCE = 8  # The number of rows between the prefetch of a hash table slot and its use.

ENTRY_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("history_mask", np.int64),  # One bit for each history node with an edge to the entry.
        ("first_edge", np.int32),  # The head of its linked list of history edges, newest history node first.
        ("target_serial", np.int32),  # The serial number of the last target with an edge to it.
        ("newest_age", np.int32),  # In seconds, of its edge from history node 0.
        ("older_age", np.int32),  # In seconds, of its latest edge from any other history node.
        ("source_rank", np.int16),  # The recency rank of the source's newest edge to it, or NOT_FOUND.
        ("target_rank", np.int16),  # The recency rank of that target's newest edge to it.
        ("newest_rank", np.int16),  # The recency ranks of the two history edges, each in its history node's window.
        ("older_rank", np.int16),
        ("older_history_index", np.int16),  # The history node of `older_age`, or 0 if there is none.
    ],
    align=True,
)
HISTORY_EDGE_DTYPE = np.dtype(
    [("row", np.int64), ("next_edge", np.int32), ("history_index", np.int16), ("rank", np.int16)], align=True
)
HISTORY_NODE_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("entry_index", np.int64),
        ("source_row", np.int64),  # The source's newest edge to the node.
        ("source_rank", np.int64),
        ("slot", np.int64),  # This field and those below describe the node's record, if that is read.
        ("degree", np.int64),
        ("neighbour_count", np.int64),  # Distinct neighbours, without the source and the node itself.
        ("last_time", np.int64),
    ],
    align=True,
)


class IndexCounter(IntEnum):
    """The elements of `SourceIndex.counters`, which holds the index's mutable scalars."""

    entries = 0
    history_edges = 1
    history_nodes = 2
    table_mask = 3
    target_serial = 4


class SourceIndex(NamedTuple):
    counters: Int64Array
    key_filter: Int64Array  # A bitmap of the entries' keys, which rejects most other keys without a table probe.
    table: Int32Array  # Open addressing from a key to its index in `entries`.
    entries: NDArray[Any]
    history_edges: NDArray[Any]
    history_nodes: NDArray[Any]
    hits: Int32Array  # Indices into `entries`, ordered by the target's newest edge first.
    missing_keys: Int64Array  # A count followed by the keys, as `read_edge_window` writes them.

    def get_missing_keys(self) -> Int64Array:
        """Return a view of the keys whose records were absent or stale. The next kernel call overwrites it."""
        return list_missing_keys(self.missing_keys)


def allocate_source_index(max_history_nodes: int, cap: int) -> SourceIndex:
    """Allocate an empty index for a source and `max_history_nodes` history nodes, each with up to `cap` rows."""
    max_entries = (max_history_nodes + 1) * cap
    return SourceIndex(
        counters=np.zeros(len(IndexCounter), np.int64),
        key_filter=allocate_key_filter(),
        table=np.zeros(1 << (2 * max_entries).bit_length(), np.int32),
        entries=np.zeros(max_entries, ENTRY_DTYPE),
        history_edges=np.zeros(max_entries, HISTORY_EDGE_DTYPE),
        history_nodes=np.zeros(max_history_nodes, HISTORY_NODE_DTYPE),
        hits=np.zeros(cap + 1, np.int32),
        missing_keys=allocate_missing_keys(),
    )


@inline
def _probe_table(index: SourceIndex, table_mask: int, key: int) -> tuple[int, int]:
    """Return the slot that holds `key` or would hold it, and the key's entry index or NOT_FOUND."""
    slot = key >> FILTER_BITS & table_mask
    entry_index = to_int64(index.table[to_unsigned(slot)])
    while entry_index != NOT_FOUND and index.entries[to_unsigned(entry_index)].key != key:
        slot = (slot + 1) & table_mask
        entry_index = to_int64(index.table[to_unsigned(slot)])
    return slot, entry_index


@inline
def find_entry(index: SourceIndex, key: int) -> int:
    """Return the entry index of `key`, or NOT_FOUND."""
    return _probe_table(index, index.counters[IndexCounter.table_mask], key)[1]


@inline
def insert_node(index: SourceIndex, key: int) -> int:
    """Return the entry index of `key`, after adding an entry if it has none."""
    slot, entry_index = _probe_table(index, index.counters[IndexCounter.table_mask], key)
    if entry_index == NOT_FOUND:
        entry_index = index.counters[IndexCounter.entries]
        index.table[to_unsigned(slot)] = entry_index
        entry = index.entries[to_unsigned(entry_index)]
        entry.key = key
        entry.history_mask = 0
        entry.first_edge = NOT_FOUND
        entry.source_rank = NOT_FOUND
        entry.target_serial = NOT_FOUND
        entry.older_age = UNKNOWN_AGE
        entry.older_history_index = 0
        index.counters[IndexCounter.entries] = entry_index + 1
        add_key(index.key_filter, key)
    return entry_index


@inline
def reset_index(index: SourceIndex, max_entries: int) -> None:
    """Empty the index, and size its hash table for up to `max_entries` insertions."""
    table_size = 2
    while table_size < 2 * max_entries and table_size < len(index.table):
        table_size *= 2
    index.counters[:] = 0
    index.counters[IndexCounter.table_mask] = table_size - 1
    index.table[:table_size] = NOT_FOUND
    index.key_filter[:] = 0


@inline
def index_source(
    graph: Graph, time_context: TimeContext, index: SourceIndex, source_key: int, source: EdgeWindow, read_history: bool
) -> None:
    """Rebuild `index` from the source's neighbours and, if `read_history`, from the history nodes' neighbours."""
    reset_index(index, source.size + read_history * min(source.size, len(index.history_nodes)) * time_context.cap)
    for rank in range(source.size):
        row = get_row_at_rank(source, rank)
        if graph.neighbour[row] == source_key:
            continue
        entry_index = insert_node(index, graph.neighbour[row])
        if index.entries[entry_index].source_rank == NOT_FOUND:
            index.entries[entry_index].source_rank = rank
            if index.counters[IndexCounter.history_nodes] < len(index.history_nodes):
                history_node = index.history_nodes[index.counters[IndexCounter.history_nodes]]
                history_node.key = graph.neighbour[row]
                history_node.entry_index = entry_index
                history_node.source_row = row
                history_node.source_rank = rank
                history_node.slot = NOT_FOUND
                history_node.degree = 0
                history_node.neighbour_count = 0
                index.counters[IndexCounter.history_nodes] += 1
    if read_history:
        # History edges are prepended to an entry's list, so the newest history node is indexed last.
        for history_index in range(index.counters[IndexCounter.history_nodes] - 1, -1, -1):
            _index_history_node(graph, time_context, index, history_index, source_key)


@inline
def _index_history_node(
    graph: Graph, time_context: TimeContext, index: SourceIndex, history_index: int, source_key: int
) -> None:
    history_node = index.history_nodes[history_index]
    window = read_edge_window(graph, time_context, history_node.key, NULL_KEY, index.missing_keys)
    edge_count = initial_edge_count = index.counters[IndexCounter.history_edges]
    for row in range(window.end - 1, window.start - 1, -1):
        key = graph.neighbour[to_unsigned(row)]
        upcoming_key = graph.neighbour[to_unsigned(max(row - _PREFETCH_DISTANCE, window.start))]
        prefetch(index.table, upcoming_key >> FILTER_BITS & index.counters[IndexCounter.table_mask])
        if key == source_key or key == history_node.key:
            continue
        entry = index.entries[to_unsigned(insert_node(index, key))]
        if not entry.history_mask >> history_index & 1:
            edge = index.history_edges[to_unsigned(edge_count)]
            edge.row = row
            edge.next_edge = entry.first_edge
            edge.history_index = history_index
            edge.rank = window.end - 1 - row
            entry.first_edge = edge_count
            entry.history_mask |= 1 << history_index
            edge_count += 1
            age = get_age_seconds(graph.time[to_unsigned(row)], time_context.now)
            if history_index == 0:
                entry.newest_age = age
                entry.newest_rank = edge.rank
            elif age <= entry.older_age:
                entry.older_age = age
                entry.older_rank = edge.rank
                entry.older_history_index = history_index
    index.counters[IndexCounter.history_edges] = edge_count
    history_node.slot = window.slot
    history_node.degree = window.degree
    history_node.neighbour_count = edge_count - initial_edge_count
    history_node.last_time = graph.time[window.end - 1] if window.size else time_context.now


@inline
def intersect_neighbours(graph: Graph, index: SourceIndex, target_key: int, target: EdgeWindow) -> int:
    """Fill `index.hits` with the distinct entries that are neighbours of the target, and return their count."""
    index.counters[IndexCounter.target_serial] += 1
    target_serial = index.counters[IndexCounter.target_serial]
    passed_count = prefilter_rows(graph, index.key_filter, target, index.hits)
    table_mask = index.counters[IndexCounter.table_mask]
    hit_count = 0
    for i in range(passed_count):  # Entry indices overwrite the ranks in place.
        rank = to_int64(index.hits[to_unsigned(i)])
        row = get_row_at_rank(target, rank)
        neighbour_key = graph.neighbour[to_unsigned(row)]
        prefetch(graph.time, row)
        entry_index = _probe_table(index, table_mask, neighbour_key)[1]
        if entry_index != NOT_FOUND and neighbour_key != target_key:
            entry = index.entries[to_unsigned(entry_index)]
            is_new_hit = entry.target_serial != target_serial
            entry.target_rank = rank if is_new_hit else to_int64(entry.target_rank)
            entry.target_serial = target_serial
            index.hits[to_unsigned(hit_count)] = entry_index
            hit_count += is_new_hit
    return hit_count


@inline
def get_history_mask_without(index: SourceIndex, key: int) -> int:
    """Return the bit mask of all history nodes except `key`, so that no path visits the target twice."""
    for history_index in range(index.counters[IndexCounter.history_nodes]):
        if index.history_nodes[history_index].key == key:
            return ~(1 << history_index)
    return -1
