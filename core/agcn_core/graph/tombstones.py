"""Deleted nodes, and the file rows and events that their deletion covers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.timestamps import HOUR, get_wall_time

MAX_CLOCK_SKEW_MS = HOUR  # How far the clock that dated an edge may be ahead of ours.


class Tombstone(NamedTuple):
    time: int  # File rows up to this time are deleted.
    log_position: int  # Logged and exported events up to this position are deleted.


class Tombstones:
    """Decides which rows belong to the history that a deletion removed. Later activity starts a new history.

    Attributes:
        future_rows: The node key and time of each row that is deleted although it is dated after the deletion. It grows
            by the rows that `find_deleted_rows` finds dated in the future, since they cannot be later activity.
        dropped_edge_count: The rows that `read_edges` has dropped.
    """

    def __init__(self, tombstones: Mapping[int, Tombstone], future_rows: Iterable[tuple[int, int]] = ()) -> None:
        keys = sorted(tombstones)
        self._keys = np.array(keys, np.int64)
        self._times = np.array([tombstones[key].time for key in keys], np.int64)
        self._log_positions = np.array([tombstones[key].log_position for key in keys], np.int64)
        self.future_rows = set(future_rows)
        self.dropped_edge_count = 0

    def __len__(self) -> int:
        return len(self._keys)

    def find_deleted_rows(self, nodes: Int64Array, times: Int64Array) -> NDArray[np.bool_]:
        """Find the deleted file rows, and add those dated in the future to `future_rows`.

        Args:
            nodes: One node key of each row.
            times: The timestamp of each row.

        Returns:
            A mask that is true for each deleted row.
        """
        rows, tombstones = self._find_tombstones(nodes)
        is_deleted = np.zeros(len(nodes), np.bool_)
        is_deleted[rows] = times[rows] <= self._times[tombstones]
        max_time = get_wall_time() + MAX_CLOCK_SKEW_MS
        for row in rows[~is_deleted[rows]].tolist():
            node_and_time = int(nodes[row]), int(times[row])
            if times[row] > max_time:
                self.future_rows.add(node_and_time)
            is_deleted[row] = node_and_time in self.future_rows
        return is_deleted

    def find_deleted_events(
        self, sources: Int64Array, targets: Int64Array, log_positions: Int64Array
    ) -> NDArray[np.bool_]:
        """Find the events that were logged before the deletion of their source or their target.

        Args:
            sources: The source key of each event.
            targets: The target key of each event.
            log_positions: The position of each event in the event log.

        Returns:
            A mask that is true for each deleted event.
        """
        is_deleted = np.zeros(len(sources), np.bool_)
        for nodes in (sources, targets):
            rows, tombstones = self._find_tombstones(nodes)
            is_deleted[rows] |= log_positions[rows] <= self._log_positions[tombstones]
        return is_deleted

    def find_deleted_edges(
        self, sources: Int64Array, targets: Int64Array, times: Int64Array, log_positions: Int64Array | None
    ) -> NDArray[np.bool_]:
        """Find the deleted rows of an edge file.

        Args:
            sources: The source key of each row.
            targets: The target key of each row.
            times: The timestamp of each row.
            log_positions: The log position of each exported event and 0 for other rows, or None if there are no events.

        Returns:
            A mask that is true for each deleted row.
        """
        if log_positions is None:
            return self.find_deleted_rows(sources, times) | self.find_deleted_rows(targets, times)
        is_deleted = self.find_deleted_events(sources, targets, log_positions)
        is_file_row = log_positions == 0
        is_deleted[is_file_row] = self.find_deleted_edges(
            sources[is_file_row], targets[is_file_row], times[is_file_row], None
        )
        return is_deleted

    def _find_tombstones(self, nodes: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the indices of the deleted nodes in `nodes`, and the index of each one's tombstone."""
        if not len(self._keys):
            return self._keys, self._keys
        indices = np.searchsorted(self._keys, nodes) % len(self._keys)
        rows = np.flatnonzero(self._keys[indices] == nodes)
        return rows, indices[rows]
