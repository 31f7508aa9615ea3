"""Detection of edge rows that repeat an earlier row's event, as overlapping exports do."""

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, is_in_sorted
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.event_identity import NO_ID, hash_endpoints, hash_event_ids


class DuplicateDetector:
    """Detects rows of one edge type with the endpoints and the event id, or log position, of an earlier row.

    The endpoints count, so that the lines of an order are not dropped where `id` names the order's column.
    """

    def __init__(self, edge_type: str) -> None:
        self._edge_type = edge_type
        self._sorted_runs: list[Int64Array] = []  # Each is at least twice as long as the next.

    def find_duplicates(self, batch: EdgeBatch) -> NDArray[np.bool_]:
        """Return whether each row of `batch` repeats a row of this batch or of an earlier one."""
        is_duplicate = np.zeros(len(batch.time), np.bool_)
        identifiers = [] if batch.log_positions is None else [batch.log_positions]
        if batch.event_ids is not None:
            identifiers.append(hash_event_ids(self._edge_type, batch.event_ids.to_pylist()))
        for identifier in identifiers:
            rows = np.flatnonzero(identifier != NO_ID)
            is_duplicate[rows] |= self._insert(
                identifier[rows] ^ hash_endpoints(batch.source[rows], batch.target[rows])
            )
        return is_duplicate

    def _insert(self, hashes: Int64Array) -> NDArray[np.bool_]:
        """Insert `hashes`, and return whether each was present already."""
        run, first_indices = np.unique(hashes, return_index=True)
        is_new = np.ones(len(run), np.bool_)
        for earlier_run in self._sorted_runs:
            is_new &= ~is_in_sorted(run, earlier_run)
        was_present = np.ones(len(hashes), np.bool_)
        was_present[first_indices[is_new]] = False
        run = run[is_new]
        while self._sorted_runs and len(self._sorted_runs[-1]) < 2 * len(run):
            run = np.sort(np.concatenate([self._sorted_runs.pop(), run]))
        if len(run):
            self._sorted_runs.append(run)
        return was_present
