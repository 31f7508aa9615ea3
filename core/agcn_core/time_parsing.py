"""The parser of times, for files, requests and command options."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

from agcn_core.errors import AgcnError
from agcn_core.timestamps import EPOCH, SECOND

DateOrder = Literal["day-first", "month-first"]
MIN_MILLISECOND_TIMESTAMP = 10**11  # As seconds this is the year 5138, and as milliseconds it is 1973.
# The Unix times that are taken for microseconds and for nanoseconds, by their count in a millisecond: 1979 to 2286.
FINE_UNIT_RANGES = {1000: (3 * 10**14, 10**16), 10**6: (3 * 10**17, 10**19)}
_COMPACT_DATE_PATTERN = r"(19|20)\d{6}(\d{6})?"  # 20240102 or 20240102030405.

_MAX_TIMESTAMP = 253_402_300_799_999  # The end of the year 9999.
_MAX_LENGTH = 80
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {spelling: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for spelling in (name, name[:3])}
# Abbreviations that have one meaning. Others, such as BST, CST and IST, stand for several zones.
_ZONE_HOURS = {"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONE_HOURS |= {"JST": 9, "EDT": -4, "EST": -5, "MDT": -6, "PDT": -7, "PST": -8}
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE]\+?\d+)?")
_DATE_AND_TIME = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\ )?
    (?P<first>\d{1,4}|[a-z]{3,9})(?P<separator>[-/.\ ])(?P<second>\d\d?|[a-z]{3,9})[-/.\ ](?P<third>\d{1,4})
    (?:[\ T:](?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<seconds>\d\d?)(?:\.(?P<fraction>\d+))?)?(?:\ ?(?P<half>[ap]m))?)?
    \ ?(?P<zone>[a-z]+(?:/[a-z][a-z_/-]*)?)?\ ?(?:(?P<sign>[+-])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?""",
    re.IGNORECASE | re.VERBOSE,
)


class AmbiguousTimeError(AgcnError):
    """A time has several meanings."""


def parse_time(value: str | float | datetime, date_order: DateOrder | None = None) -> int:
    """Convert a time to a timestamp. Without an offset or a zone, it is UTC.

    Args:
        value: A datetime; a Unix time, whose size gives its unit; or text such as ISO 8601, `2024/03/01 10:00 UTC`,
            `13.01.2024` or `Jan 2, 2024 8:26 AM`.
        date_order: How to read `02/01/2024`. Without it, such a date needs a number above 12.

    Returns:
        Milliseconds since 1970.

    Raises:
        AmbiguousTimeError: If the order of day and month, or the zone's abbreviation, is ambiguous.
        AgcnError: If `value` is in none of these formats, or is out of range.
    """
    if isinstance(value, int | float) and MIN_MILLISECOND_TIMESTAMP <= value <= _MAX_TIMESTAMP:
        return round(value)  # The usual time of an event, which needs no datetime.
    try:
        if isinstance(value, str):
            parsed = _parse_text(value.strip(), date_order)
        else:
            parsed = value if isinstance(value, datetime) else _convert_unix_time(value)
        parsed = parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError, KeyError, OSError):
        raise AgcnError(f'"{str(value)[:40]}" is neither ISO 8601 nor a Unix time, nor another known form') from None
    return (parsed - EPOCH) // timedelta(milliseconds=1)


def _convert_unix_time(number: float) -> datetime:
    for divisor, (low, high) in FINE_UNIT_RANGES.items():
        if low <= number < high:
            return EPOCH + timedelta(milliseconds=number // divisor)
    return EPOCH + timedelta(
        milliseconds=round(number if abs(number) >= MIN_MILLISECOND_TIMESTAMP else number * SECOND)
    )


def _parse_text(text: str, date_order: DateOrder | None) -> datetime:
    if len(text) > _MAX_LENGTH:
        raise ValueError(text)
    if re.fullmatch(_COMPACT_DATE_PATTERN, text):
        return datetime.fromisoformat(f"{text[:8]}T{text[8:] or '00'}")
    if _NUMBER.fullmatch(text):
        return _convert_unix_time(int(text) if text.isdecimal() else float(text))
    if text[4:5] in ("-", "W") or text[8:9] == "T":
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    if not (match := _DATE_AND_TIME.fullmatch(" ".join(text.replace(",", " ").split()))):
        raise ValueError(text)
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "seconds"))
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    microsecond = int((match["fraction"] or "")[:6].ljust(6, "0"))
    return datetime(*_read_date(match, date_order), hour, minute, second, microsecond, tzinfo=_read_zone(match))


def _read_date(match: re.Match[str], date_order: DateOrder | None) -> tuple[int, int, int]:
    """Return the year, the month and the day."""
    first, second, third = match["first"].lower(), match["second"].lower(), match["third"]
    if len(first) == 4 and first.isdecimal():
        return int(first), _MONTHS.get(second) or int(second), int(third)
    if len(third) not in (2, 4):
        raise ValueError(third)
    year = int(third) if len(third) == 4 else 1969 + (int(third) - 69) % 100
    if first in _MONTHS or second in _MONTHS:
        return (year, _MONTHS[first], int(second)) if first in _MONTHS else (year, _MONTHS[second], int(first))
    if len(third) == 2 and match["separator"] == "-":  # 24-01-13 may begin with its year.
        raise ValueError(third)
    numbers = int(first), int(second)
    if date_order is None and max(numbers) <= 12 and numbers[0] != numbers[1]:
        raise AmbiguousTimeError(f'"{match[0]}" may have the day or the month first; write ISO 8601')
    is_day_first = date_order == "day-first" if date_order else numbers[0] > 12
    return (year, numbers[1], numbers[0]) if is_day_first else (year, *numbers)


def _read_zone(match: re.Match[str]) -> tzinfo:
    zone = match["zone"] or "UTC"
    if match["sign"]:
        if _ZONE_HOURS.get(zone.upper()) != 0:
            raise ValueError(zone)
        offset = timedelta(hours=int(match["zone_hours"]), minutes=int(match["zone_minutes"] or 0))
        return timezone(-offset if match["sign"] == "-" else offset)
    if "/" in zone:
        return ZoneInfo(zone)
    if zone.upper() not in _ZONE_HOURS and zone.isupper() and len(zone) <= 5:
        raise AmbiguousTimeError(
            f'the zone "{zone}" is ambiguous; write an offset such as +01:00, or a name such as Europe/London'
        )
    return timezone(timedelta(hours=_ZONE_HOURS[zone.upper()]))
