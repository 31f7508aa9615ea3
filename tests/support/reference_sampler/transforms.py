"""Scalar transforms, comparisons of rows, and naming of columns."""

import math

from agcn_core.timestamps import DAY, NO_TIMESTAMP


def log2p(value):
    """The sampler's approximation of log2(1 + value), extended to negative values by symmetry."""
    mantissa, exponent = math.frexp(1 + abs(value))
    fraction = 2 * mantissa - 1
    return math.copysign(exponent - 1 + fraction + 0.3466 * fraction * (1 - fraction), value)


def encode_log_gap(start_time, end_time):
    return 0 if NO_TIMESTAMP in (start_time, end_time) else log2p((end_time - start_time) / 1000)


def encode_log_age(timestamp, now):
    return encode_log_gap(min(timestamp, now), now)


def compute_mean(values):
    return sum(values) / max(len(values), 1)


def is_match(name, *value_maps):
    """Return whether all of `value_maps` hold one value for the attribute `name`."""
    return all(name in values and values[name] == value_maps[0][name] for values in value_maps)


def is_row_match(name, rows):
    """As `is_match`, but `name` may also be "day"."""
    if name == "day":
        return rows[0].time != NO_TIMESTAMP and len({row.time // DAY for row in rows}) == 1
    return is_match(name, *(row.values for row in rows))


def prefix_blocks(**blocks):
    """Concatenate blocks of columns, and prefix each column's name with its block's name."""
    return {f"{prefix}.{name}": value for prefix, columns in blocks.items() for name, value in columns.items()}
