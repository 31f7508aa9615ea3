"""Confidence intervals from a cluster bootstrap over sources, since the pairs of one source are not independent."""

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.evaluation.results import Estimate

RESAMPLE_COUNT = 1000
MIN_SOURCES = 5
_MAX_BLOCKS = 4096  # More sources than this are grouped into random blocks, which bounds time and memory.

BootstrapSamples = NDArray[np.float64]  # A statistic on the original data, followed by its value on each resample.


class Bootstrap:
    """One set of resamples. All statistics share it, so the difference of two of them is a paired difference."""

    def __init__(self, sources: Int64Array, rng: np.random.Generator) -> None:
        distinct, source_indices = np.unique(sources, return_inverse=True)
        block_count = min(len(distinct), _MAX_BLOCKS)
        self._blocks = rng.permutation(len(distinct))[source_indices] % block_count
        resample_weights = rng.multinomial(block_count, np.full(block_count, 1 / block_count), RESAMPLE_COUNT)
        self._weights = np.vstack([np.ones(block_count), resample_weights])

    def compute_mean(self, rows: Int64Array, values: NDArray[np.float64]) -> BootstrapSamples | None:
        """Return the mean of `values`, which belong to `rows`, or None if those span fewer than MIN_SOURCES sources."""
        block_count = self._weights.shape[1]
        sizes = np.bincount(self._blocks[rows], minlength=block_count)
        sums = np.bincount(self._blocks[rows], weights=values, minlength=block_count)
        if np.count_nonzero(sizes) < MIN_SOURCES:
            return None
        with np.errstate(invalid="ignore"):  # A resample may hold none of the rows.
            means: BootstrapSamples = (self._weights @ sums) / (self._weights @ sizes)
        return means


def compute_estimate(samples: BootstrapSamples) -> Estimate:
    """Return the point estimate and the 95% percentile interval of `samples`."""
    low, high = np.nanquantile(samples[1:], [0.025, 0.975])
    return Estimate(value=samples[0], low=low, high=high)
