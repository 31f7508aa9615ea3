"""Timestamps and durations. A timestamp is a count of milliseconds since 1970, in UTC."""

import re
import time
from datetime import UTC, datetime, timedelta

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NO_TIMESTAMP = -(2**54)  # The time of an edge from a log without timestamps: less than every real timestamp.
MAX_TIMESTAMP = 2**54  # Greater than every real timestamp.
_DURATION_UNITS = {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_wall_time() -> int:
    """Return the current wall-clock time as a timestamp."""
    return time.time_ns() // 1_000_000


def format_time(milliseconds: int) -> str:
    """Format a timestamp as ISO 8601 in UTC, such as `2024-01-02T03:04:05.006Z`."""
    return (EPOCH + timedelta(milliseconds=milliseconds)).isoformat(timespec="milliseconds")[:-6] + "Z"


def parse_duration(text: str) -> int:
    """Convert a duration such as `90s`, `1.5h` or `7d` to milliseconds. Raises ValueError unless it is positive."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match or not (milliseconds := round(float(match[1]) * _DURATION_UNITS[match[2]])):
        raise ValueError("must be a positive number with the unit s, m, h, d or w, such as 7d")
    return milliseconds
