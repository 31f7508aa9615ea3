"""Type aliases of NumPy arrays, and array operations that several packages use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Int64Array = NDArray[np.int64]
Int32Array = NDArray[np.int32]
Float32Array = NDArray[np.float32]
Scores = NDArray[np.float64]

NO_KEYS = np.empty(0, np.int64)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def as_writable_array(array: Any) -> NDArray[Any]:
    """Return `array` as a C-contiguous, writable array, copying it only if necessary.

    Numba treats a read-only or strided array as a different type, and would compile a kernel again for it.
    """
    writable: NDArray[Any] = np.require(array, requirements=["C", "W"])
    return writable


def clip_to_float32(numbers: NDArray[np.float64]) -> Float32Array:
    """Round `numbers` to float32, whose largest finite value replaces any greater one. NaN stays NaN."""
    return np.minimum(np.maximum(numbers, -_MAX_FLOAT32), _MAX_FLOAT32).astype(np.float32)


def expand_ranges(starts: Int64Array, counts: NDArray[np.signedinteger]) -> Int64Array:
    """Return the concatenated ranges of `counts[i]` integers from `starts[i]`."""
    return np.asarray((starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum()))


def is_in_sorted(values: Int64Array, sorted_values: Int64Array) -> NDArray[np.bool_]:
    """Test membership like `np.isin`, without sorting `sorted_values` again.

    Args:
        values: The values to look up.
        sorted_values: The set to search, in ascending order.

    Returns:
        A mask that is true for each of `values` that occurs in `sorted_values`.
    """
    if not len(sorted_values):
        return np.zeros(len(values), np.bool_)
    return np.asarray(sorted_values[np.searchsorted(sorted_values, values) % len(sorted_values)] == values)
