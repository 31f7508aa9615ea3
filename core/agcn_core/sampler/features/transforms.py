"""Logarithmic scaling of counts, durations and numbers, and comparisons of values."""

import numpy as np

from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_int64, to_unsigned
from agcn_core.timestamps import DAY, NO_TIMESTAMP, SECOND

UNKNOWN_AGE = 2**30  # The age of an untimed edge. It exceeds every other age.
_TIMESTAMP_BIAS = -(NO_TIMESTAMP // DAY) * DAY  # Makes any timestamp non-negative.


@inline
def log2p(value: float) -> float:
    """Approximate log2(1 + value) within 0.008, from the float's bits. A request makes about 20,000 calls."""
    bits = np.float32(np.float32(value) + np.float32(1)).view(np.int32)
    fraction = np.float32(bits & 0x7FFFFF) * np.float32(2**-23)
    exponent = np.float32((bits >> 23) - 127)
    return exponent + fraction + np.float32(0.3466) * fraction * (np.float32(1) - fraction)  # type: ignore[return-value]


@inline
def signed_log2p(value: float) -> float:
    """Apply `log2p` to the magnitude of `value`, and keep its sign."""
    return log2p(value) if value >= 0 else -log2p(-value)


@inline
def encode_log_gap(start_time: int, end_time: int) -> float:
    """Return the signed logarithm of the seconds from `start_time` to `end_time`, or 0 if either is NO_TIMESTAMP."""
    is_timed = start_time != NO_TIMESTAMP and end_time != NO_TIMESTAMP
    return signed_log2p(np.float32(end_time - start_time) * np.float32(0.001 * is_timed))  # type: ignore[arg-type]


@inline
def encode_log_age(timestamp: int, now: int) -> float:
    """Return the logarithm of the age in seconds, or 0 if `timestamp` is NO_TIMESTAMP or after `now`."""
    return encode_log_gap(min(timestamp, now), now)


@inline
def count_periods(timestamp: int, duration: int) -> int:
    """Return `timestamp // duration` for a constant divisor of DAY. Unsigned division takes fewer instructions."""
    return to_int64(to_unsigned(timestamp + _TIMESTAMP_BIAS) // to_unsigned(duration)) - _TIMESTAMP_BIAS // duration


@inline
def get_age_seconds(timestamp: int, now: int) -> int:
    """Return the age, or UNKNOWN_AGE. It is negative after `now`, which is valid as callers use only differences."""
    if timestamp == NO_TIMESTAMP:
        return UNKNOWN_AGE
    return max(1 - UNKNOWN_AGE, min(count_periods(now, SECOND) - count_periods(timestamp, SECOND), UNKNOWN_AGE - 1))


@inline
def encode_log_number(code: int) -> float:
    """Return the signed logarithm of the float32 whose bits are `code`. MISSING_VALUE gives 0."""
    return signed_log2p(np.int32(code).view(np.float32))  # type: ignore[arg-type]


@inline
def is_same_value(code: int, other_code: int) -> bool:
    """Return whether two value codes are equal and not missing."""
    return (code == other_code) & (code != MISSING_VALUE)


@inline
def is_same_day(timestamp: int, other_timestamp: int) -> bool:
    """Return whether two timestamps are known and fall on one UTC day."""
    return (count_periods(timestamp, DAY) == count_periods(other_timestamp, DAY)) & (timestamp != NO_TIMESTAMP)
