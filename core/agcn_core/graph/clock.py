"""The current time of a graph, from which the ages of edges are measured."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.timestamps import HOUR, NO_TIMESTAMP, SECOND, get_wall_time

RECENT_EVENT_COUNT = 10_000  # The newest events of an edge type, which determine trending and the current time.
_SAMPLE_SIZE = 1024  # The number of newest timestamps from which a clock is estimated.


class GraphClock(NamedTuple):
    """Wall time while events keep arriving. On an idle graph, the time of its last event, ignoring outliers."""

    idle_after: int  # The wall time after which the graph counts as idle.
    last_event_time: int

    @classmethod
    def from_timestamps(cls, times: Int64Array) -> "GraphClock":
        """Estimate a clock from event times.

        Args:
            times: Timestamps in any order. NO_TIMESTAMP entries are ignored.

        Returns:
            The clock. Without any timestamps, it always reports wall time.
        """
        times = times[times != NO_TIMESTAMP]
        if not len(times):
            return cls(-NO_TIMESTAMP, 0)
        newest = np.sort(np.partition(times, max(0, len(times) - _SAMPLE_SIZE))[-_SAMPLE_SIZE:])
        # The median and the spread below it ignore a few fresh events on an old graph.
        median = int(newest[(len(newest) - 1) // 2])
        idle_after = median + max(HOUR, 10 * (median - int(newest[len(newest) // 8])))
        return cls(idle_after, int(newest[newest <= idle_after][-1]))

    def get_current_time(self) -> int:
        """Return the wall time, or one second after `last_event_time` if the graph is idle."""
        wall_time = get_wall_time()
        return wall_time if wall_time <= self.idle_after else self.last_event_time + SECOND
