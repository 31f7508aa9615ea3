"""The newest edges and event ids of a load's files."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.layout import select_newest_edges


class NewestValues(NamedTuple):
    """The newest RECENT_EVENT_COUNT values of a sequence, with their times."""

    times: Int64Array = np.empty(0, np.int64)
    values: Int64Array = np.empty(0, np.int64)

    def merge(self, times: Int64Array, values: Int64Array) -> "NewestValues":
        times, values = np.concatenate([self.times, times]), np.concatenate([self.values, values])
        if len(times) > RECENT_EVENT_COUNT:
            is_recent = times >= np.partition(times, -RECENT_EVENT_COUNT)[-RECENT_EVENT_COUNT]
            times, values = times[is_recent], values[is_recent]
        order = select_newest_edges(times, values)
        return NewestValues(times[order], values[order])


class RecentEdgeSampler:
    """Keeps the newest edges of one edge type or, if it has no times, an evenly spaced sample."""

    def __init__(self) -> None:
        self._newest = NewestValues()
        self._sample = np.empty(0, np.int64)  # Every `_stride`-th target.
        self._stride = 1
        self._edge_count = 0

    def add(self, times: Int64Array, targets: Int64Array) -> None:
        if times[0] != NO_TIMESTAMP:
            self._newest = self._newest.merge(times, targets)
            return
        self._sample = np.concatenate([self._sample, targets[-self._edge_count % self._stride :: self._stride]])
        self._edge_count += len(targets)
        while len(self._sample) > 2 * RECENT_EVENT_COUNT:
            self._sample = self._sample[::2]
            self._stride *= 2

    def build_rows(self) -> Int64Array:
        """Return the time and the target key of each kept edge, with the shape (N, 2)."""
        if not len(self._sample):
            return np.column_stack(self._newest)
        count = min(len(self._sample), RECENT_EVENT_COUNT)
        targets = self._sample[np.arange(count) * len(self._sample) // count]
        return np.column_stack([np.full(count, NO_TIMESTAMP), targets])
