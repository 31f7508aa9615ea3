"""The resolution of a log's times, to which a model's current time is aligned."""

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.base import ConfigSection
from agcn_core.timestamps import DAY, HOUR, MINUTE

_MIN_GRID_SHARE = 0.9
_MAX_SAMPLE_SIZE = 1_000_000


class TimeGrid(ConfigSection):
    """The times `offset + n * step`. Training on them sees no edge that is younger than `step`."""

    step: int
    offset: int

    def align_time(self, now: int) -> int:
        """Return the next grid time from `now` on, or half a step after `now` if that is later.

        The half step keeps a live event, which is off the grid, from being much younger than any edge in training.
        """
        remainder = (self.offset - now) % self.step
        return now + max(remainder, self.step // 2) if remainder else now


def detect_time_grid(times: Int64Array) -> TimeGrid | None:
    """Return the coarsest grid of days, hours or minutes that has nearly all of `times`, or None."""
    times = times[:: 1 + len(times) // _MAX_SAMPLE_SIZE]
    for step in (DAY, HOUR, MINUTE):
        offsets, counts = np.unique(times % step, return_counts=True)
        if counts.max() >= _MIN_GRID_SHARE * len(times):
            return TimeGrid(step=step, offset=int(offsets[counts.argmax()]))
    return None
