"""Events and file rows as fixed-width fingerprints, and the one-to-one matching between them."""

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.graph.event_identity import NO_ID, hash_endpoints

Fingerprints = NDArray[Any]

_PARTITION_SIZE = 100_000  # Fingerprints that are converted to Python objects at a time.
_MAX_CANDIDATE_ROWS = 256  # Rows within the tolerance that one event is compared with.


class Matches(NamedTuple):
    """Whether each event and each row has a counterpart."""

    events: NDArray[np.bool_]
    rows: NDArray[np.bool_]


def get_fingerprint_dtype(attribute_count: int) -> np.dtype[Any]:
    """`position` is the log position, or 0 for a row that is not an exported event. `id` is a hash, or NO_ID."""
    integers = [(name, "<i8") for name in ("position", "time", "source", "target", "id")]
    return np.dtype([*integers, ("values", "<i4", (attribute_count,))])


def build_fingerprints(values: Int32Array, **columns: Int64Array | None) -> Fingerprints:
    """Return fingerprints with these attribute codes and other fields. A field that is None is 0."""
    fingerprints = np.zeros(len(values), get_fingerprint_dtype(values.shape[1]))
    fingerprints["values"] = values
    for name, column in columns.items():
        if column is not None:
            fingerprints[name] = column
    return fingerprints


def hash_pairs(fingerprints: Fingerprints) -> Int64Array:
    return hash_endpoints(fingerprints["source"], fingerprints["target"])


def match_fingerprints(events: Fingerprints, rows: Fingerprints, tolerance_ms: int) -> Matches:
    """Match the events of one edge type with its file rows: by log position, else by id, else by content.

    A match by content is one to one. It needs the same endpoints, times at most `tolerance_ms` apart, and no id or
    attribute for which the two have different values.
    """
    matches = _allocate_matches(events, rows)
    for field in ("position", "id"):
        matches.events[:] |= (events[field] != NO_ID) & np.isin(events[field], rows[field])
        matches.rows[:] |= (rows[field] != NO_ID) & np.isin(rows[field], events[field])
    event_indices = np.flatnonzero(~matches.events)
    row_indices = np.flatnonzero(~matches.rows & (rows["position"] == 0))
    partition_count = 1 + (len(event_indices) + len(row_indices)) // _PARTITION_SIZE
    event_partitions = hash_pairs(events)[event_indices] % partition_count
    row_partitions = hash_pairs(rows)[row_indices] % partition_count
    for partition in range(partition_count):
        event_subset, row_subset = (
            event_indices[event_partitions == partition],
            row_indices[row_partitions == partition],
        )
        matches.events[event_subset], matches.rows[row_subset] = _match_content(
            events[event_subset], rows[row_subset], tolerance_ms
        )
    return matches


def _match_content(events: Fingerprints, rows: Fingerprints, tolerance_ms: int) -> Matches:
    """Match identical edges first, except for the pairs of nodes where that leaves more events unmatched."""
    event_pairs, row_pairs = hash_pairs(events), hash_pairs(rows)
    matches = _match_in_time_order(events, rows, _hash_content(events), _hash_content(rows), 0)
    unmatched_events, unmatched_rows = ~matches.events, ~matches.rows
    matches.events[unmatched_events], matches.rows[unmatched_rows] = _match_in_time_order(
        events[unmatched_events],
        rows[unmatched_rows],
        event_pairs[unmatched_events],
        row_pairs[unmatched_rows],
        tolerance_ms,
    )
    # With a constant offset between two clocks, an event can be identical to the row of the next event.
    unresolved_pairs = np.intersect1d(event_pairs[~matches.events], row_pairs[~matches.rows])
    event_subset, row_subset = (np.flatnonzero(np.isin(pairs, unresolved_pairs)) for pairs in (event_pairs, row_pairs))
    alternative = _match_in_time_order(
        events[event_subset], rows[row_subset], event_pairs[event_subset], row_pairs[row_subset], tolerance_ms
    )
    event_groups = np.searchsorted(unresolved_pairs, event_pairs[event_subset])
    is_better = np.bincount(event_groups, alternative.events) > np.bincount(event_groups, matches.events[event_subset])
    replaced_events = is_better[event_groups]
    replaced_rows = is_better[np.searchsorted(unresolved_pairs, row_pairs[row_subset])]
    matches.events[event_subset[replaced_events]] = alternative.events[replaced_events]
    matches.rows[row_subset[replaced_rows]] = alternative.rows[replaced_rows]
    return matches


def _hash_content(fingerprints: Fingerprints) -> Int64Array:
    hashes = hash_pairs(fingerprints)
    for column in fingerprints["values"].T:
        hashes = hash_endpoints(hashes, column.astype(np.int64))
    return hashes


class _Entry(NamedTuple):
    key_and_time: tuple[int, int]
    index_in_input: int
    id_and_values: list[int]


def _match_in_time_order(
    events: Fingerprints, rows: Fingerprints, event_keys: Int64Array, row_keys: Int64Array, tolerance_ms: int
) -> Matches:
    """Give each event, oldest first, the oldest free row that has its key, is within the tolerance and agrees."""
    matches = _allocate_matches(events, rows)
    pending, window = deque(_sort_entries(rows, row_keys, event_keys)), deque[_Entry]()
    for event in _sort_entries(events, event_keys, row_keys):
        key, time = event.key_and_time
        while pending and pending[0].key_and_time <= (key, time + tolerance_ms):
            window.append(pending.popleft())
        while window and window[0].key_and_time < (key, time - tolerance_ms):
            window.popleft()
        for offset, row in enumerate(islice(window, _MAX_CANDIDATE_ROWS)):
            if all(a == b or not a or not b for a, b in zip(event.id_and_values, row.id_and_values, strict=True)):
                matches.events[event.index_in_input] = matches.rows[row.index_in_input] = True
                del window[offset]
                break
    return matches


def _sort_entries(fingerprints: Fingerprints, keys: Int64Array, other_keys: Int64Array) -> list[_Entry]:
    """Return the fingerprints whose key is in `other_keys`, sorted by key, time and index."""
    indices = np.flatnonzero(np.isin(keys, other_keys))
    indices = indices[np.lexsort((fingerprints["time"][indices], keys[indices]))]
    selected = fingerprints[indices]
    keys_and_times = zip(keys[indices].tolist(), selected["time"].tolist(), strict=True)
    ids_and_values = np.column_stack([selected["id"], selected["values"]]).tolist()
    return list(map(_Entry, keys_and_times, indices.tolist(), ids_and_values))


def _allocate_matches(events: Fingerprints, rows: Fingerprints) -> Matches:
    return Matches(np.zeros(len(events), np.bool_), np.zeros(len(rows), np.bool_))
