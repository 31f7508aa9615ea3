"""The memory of a record cache: slots and rows are allocated in two rings, and reclaimed from the oldest.

A slot's rows are contiguous. Slots and rows are allocated in the same order, so the oldest slot has the oldest rows.
Ring positions count up without bound; a position's index is its remainder.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, expand_ranges
from agcn_core.graph.adjacency import Graph, copy_row, probe_table, remove_from_table
from agcn_core.jit.decorators import inline, kernel

_EVICTION_DIVISOR = 16  # An eviction frees at least this fraction of each ring, so that evictions are rare.
_MAX_MOVED_ROWS = 1 << 20  # In one eviction, which bounds its pause. It is more than one scoring job reads.
_UNCHANGED = np.iinfo(np.int64).max

SLOT_DTYPE = np.dtype(
    [
        ("row_position", np.int64),  # In the ring, of the slot's first row.
        ("row_capacity", np.int64),
        ("read_number", np.int64),  # Orders the reads of the record.
        ("log_position", np.int64),  # The record holds the event log up to this entry.
        ("first_changed_row", np.int64),  # Since the last `take_changes`, or _UNCHANGED.
    ]
)
_STATE_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in ("first_slot", "end_slot", "end_row", "changed_count", "evicted_count", "usage_period")
    ]
)


class RecordRing(NamedTuple):
    state: NDArray[Any]  # One element of _STATE_DTYPE.
    slots: NDArray[Any]
    changed_slots: Int64Array
    evicted_keys: Int64Array


def allocate_ring(graph: Graph) -> RecordRing:
    """Return the ring of an empty `graph`."""
    slots = np.zeros(len(graph.nodes), SLOT_DTYPE)
    slots["first_changed_row"] = _UNCHANGED
    return RecordRing(np.zeros(1, _STATE_DTYPE), slots, np.zeros(len(slots), np.int64), np.zeros(len(slots), np.int64))


def take_changes(graph: Graph, ring: RecordRing) -> tuple[Int64Array, Int64Array]:
    """Return the rows and the slots that were written since the last call."""
    slots = ring.changed_slots[: ring.state["changed_count"][0]].copy()
    starts = ring.slots["first_changed_row"][slots]
    counts = np.maximum(graph.nodes["end"][slots] - starts, 0)
    ring.slots["first_changed_row"][slots] = _UNCHANGED
    ring.state["changed_count"] = 0
    return expand_ranges(starts, counts), slots


@inline
def mark_changed(graph: Graph, ring: RecordRing, slot: int, first_row: int) -> None:
    """Note that the node in `slot` was written from `first_row` on."""
    state, entry = ring.state[0], ring.slots[slot]
    if entry.first_changed_row == _UNCHANGED:
        ring.changed_slots[state.changed_count] = slot
        state.changed_count += 1
    entry.first_changed_row = max(graph.nodes[slot].start, min(entry.first_changed_row, first_row))


@inline
def _find_row_position(graph: Graph, ring: RecordRing, row_count: int) -> int:
    """Return the first position from the ring's end at which `row_count` rows do not wrap around."""
    position: int = ring.state[0].end_row
    remaining_count = len(graph.time) - position % max(len(graph.time), 1)
    return position if row_count <= remaining_count else position + remaining_count


@inline
def _has_capacity(graph: Graph, ring: RecordRing, slot_count: int, row_count: int) -> bool:
    state = ring.state[0]
    if state.first_slot == state.end_slot:
        return True
    row_span = _find_row_position(graph, ring, row_count) + row_count
    row_span -= ring.slots[state.first_slot % len(ring.slots)].row_position
    return bool(state.end_slot - state.first_slot + slot_count <= len(ring.slots) and row_span <= len(graph.time))


@kernel
def allocate_slot(graph: Graph, ring: RecordRing, key: int, row_capacity: int) -> int:
    """Give `key` the next slot, without rows, and return it. The caller has made sure that it fits."""
    state = ring.state[0]
    slot: int = state.end_slot % len(ring.slots)
    entry, node, position = ring.slots[slot], graph.nodes[slot], probe_table(graph, key)
    entry.row_position, entry.row_capacity = _find_row_position(graph, ring, row_capacity), row_capacity
    state.end_slot += 1
    state.end_row = entry.row_position + row_capacity
    node.key = key
    node.start = node.end = entry.row_position % max(len(graph.time), 1)
    graph.table[position] = slot
    if entry.first_changed_row != _UNCHANGED:  # It is a row of the slot's previous node.
        entry.first_changed_row = node.start
    return slot


@kernel
def move_record(graph: Graph, ring: RecordRing, slot: int, row_capacity: int) -> int:
    """Move a record to the next slot, and return that. Its rows may overlap their old place, if they move backwards."""
    old_node, old_entry = graph.nodes[slot], ring.slots[slot]
    old_start, row_count = old_node.start, old_node.end - old_node.start
    new_slot = allocate_slot(graph, ring, old_node.key, row_capacity)
    node, entry = graph.nodes[new_slot], ring.slots[new_slot]
    start = node.start
    for offset in range(row_count):
        copy_row(graph, old_start + offset, start + offset)
    has_version = old_node.version_end > old_node.version_start
    graph.nodes[new_slot] = old_node
    node.start, node.end = start, start + row_count
    node.version_start, node.version_end = new_slot, new_slot + has_version
    graph.version_time[new_slot] = graph.version_time[slot]
    for column in range(graph.version_values.shape[1]):
        graph.version_values[new_slot, column] = graph.version_values[slot, column]
    if has_version and len(graph.version_content):
        content_size = graph.version_content[slot, 1] - graph.version_content[slot, 0]
        for offset in range(content_size):
            graph.tokens[start + offset] = graph.tokens[old_start + offset]
        graph.version_content[new_slot, 0], graph.version_content[new_slot, 1] = start, start + content_size
    entry.read_number, entry.log_position = old_entry.read_number, old_entry.log_position
    mark_changed(graph, ring, new_slot, start)
    return new_slot


@kernel
def reserve_capacity(graph: Graph, ring: RecordRing, slot_count: int, row_count: int) -> None:
    """Make room for slots and rows that fit in empty rings, and add the keys of evicted records to `evicted_keys`.

    A record that was read recently is moved to the end of the rings, and not evicted.
    """
    state, slot_step, row_step = (
        ring.state[0],
        len(ring.slots) // _EVICTION_DIVISOR,
        len(graph.time) // _EVICTION_DIVISOR,
    )
    if not _has_capacity(graph, ring, slot_count, row_count):
        moved_row_count = 0
        while not _has_capacity(graph, ring, slot_count + slot_step, row_count + row_step):
            slot = state.first_slot % len(ring.slots)
            state.first_slot += 1
            node = graph.nodes[slot]
            position = probe_table(graph, node.key)
            if graph.table[position] != slot:
                continue  # The record has moved.
            if node.is_used and moved_row_count < _MAX_MOVED_ROWS:
                node.is_used = False
                moved_row_count += 1 + node.end - node.start
                move_record(graph, ring, slot, ring.slots[slot].row_capacity)
            else:
                remove_from_table(graph, position)
                ring.evicted_keys[state.evicted_count] = node.key
                state.evicted_count += 1
    if state.first_slot == state.end_slot:
        state.end_row += -state.end_row % max(len(graph.time), 1)
    # "Recently" is since the rings last advanced by one step.
    usage_period = state.end_slot // (slot_step + 1) + state.end_row // (row_step + 1)
    if usage_period != state.usage_period:
        state.usage_period = usage_period
        for position in range(state.first_slot, state.end_slot):
            graph.nodes[position % len(ring.slots)].is_used = False
