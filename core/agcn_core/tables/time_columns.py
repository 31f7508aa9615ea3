"""SQL that parses a column of times. `parse_time` reads every spelling, and plain SQL the two usual ones, for speed."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, cast, get_args

import pyarrow as pa

from agcn_core.errors import AgcnError
from agcn_core.tables.columns import Column, quote_literal
from agcn_core.tables.parsing import AmbiguityError, build_text_sql
from agcn_core.tables.source import TableSource
from agcn_core.time_parsing import (
    FINE_UNIT_RANGES,
    MIN_MILLISECOND_TIMESTAMP,
    AmbiguousTimeError,
    DateOrder,
    parse_time,
)

# The years 1 and 9999.
_MIN_TIME_MS = -62135596800000
_MAX_TIME_MS = 253402300799999
_SQL_BY_TIME_UNIT = {
    "seconds": "TRY_CAST(TRY_CAST({} AS DOUBLE) * 1000 AS BIGINT)",
    "milliseconds": "TRY_CAST({} AS BIGINT)",
    "microseconds": "TRY_CAST({} AS BIGINT) // 1000",
    "nanoseconds": "TRY_CAST({} AS BIGINT) // 1000000",
    # Days since 30 December 1899, which are exact to the second at best.
    "spreadsheet": "TRY_CAST(round((TRY_CAST(replace({}, ',', '.') AS DOUBLE) - 25569) * 86400) * 1000 AS BIGINT)",
}
_ISO_PATTERN = r"\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?(Z| UTC)?)?"
_LOCAL_DATE_PATTERN = r"^(\d\d?)[/.-](\d\d?)[/.-]\d+"
# Numbers below the first are counters or mistakes. They are a log's own scale if it also has some below the second.
_MIN_PLAUSIBLE_SECONDS, _MIN_USUAL_SECONDS = 10**8, 3 * 10**8
_SECONDS_REMEDY = " or, if the whole column counts Unix seconds, set time_format to seconds"


class _TimeProfile(NamedTuple):
    value_count: int  # Of those that have a digit.
    number_count: int
    spreadsheet_day_count: int
    small_count: int
    unusual_count: int  # Including the small ones.
    max_first: int | None  # Of the dates that begin with a day and a month, in either order.
    max_second: int | None
    ambiguous_date: str | None


def build_time_sql(source: TableSource, column: Column) -> str:
    """Return SQL that parses `column` of `source` as Unix milliseconds. An unparsable value becomes NULL.

    Raises:
        AmbiguityError: If `time_format` is not set, and the date order or the unit cannot be detected.
        AgcnError: If `time_format` is invalid.
    """
    pattern, cell = source.file_format.time_format, build_text_sql(column)
    if column.type == "date" or column.type.startswith("timestamp"):
        value = _build_epoch_ms_sql(column.sql)
    elif pattern in _SQL_BY_TIME_UNIT:
        value = _SQL_BY_TIME_UNIT[pattern].format(cell)
    elif pattern and pattern not in get_args(DateOrder):
        if "%" not in pattern:
            choices = ", ".join([*get_args(DateOrder), *_SQL_BY_TIME_UNIT])
            raise AgcnError(f"{source.name}: time_format must be {choices} or a pattern such as '%d/%m/%Y %H:%M'.")
        if "%Z" in pattern:  # DuckDB would give an abbreviation such as BST one of its several meanings.
            cell = rf"CASE WHEN NOT regexp_matches(replace({cell}, 'GMT', ''), '\b[A-Z]{{2,3}}T\b') THEN {cell} END"
        timestamp = f"try_strptime({cell}, {quote_literal(pattern)})"
        value = _build_epoch_ms_sql(_build_guarded_sql(timestamp, "year(x) >= 1000"))  # %Y accepts any short number.
    else:
        value = _build_detected_time_sql(source, column, cast(DateOrder | None, pattern))
    return _build_guarded_sql(value, f"x BETWEEN {_MIN_TIME_MS} AND {_MAX_TIME_MS}")


def explain_unparsed_time(source: TableSource, text: str) -> str:
    """Return the end of the message for a value `text` that `build_time_sql` did not parse."""
    try:
        parse_time(text, "day-first")
    except AmbiguousTimeError as error:
        return f": {error}"
    except AgcnError:
        pass
    else:
        if re.fullmatch(r"-?\d{1,9}(\.\d*)?", text) and not source.file_format.time_format:
            return " like the others; correct it" + source.select_remedy(_SECONDS_REMEDY, "")
    return source.select_remedy("; set time_format", "; write ISO 8601")


def _build_guarded_sql(value: str, condition: str) -> str:
    """Return SQL for `value` if it meets `condition` on `x`, and NULL otherwise. CASE would compute it twice."""
    return f"list_filter([{value}], lambda x: {condition})[1]"


def _build_epoch_ms_sql(timestamp: str) -> str:
    # Truncate, as `parse_time` does: epoch_ms alone rounds.
    return f"epoch_ms(date_trunc('millisecond', ({timestamp})::TIMESTAMP))"


def _build_detected_time_sql(source: TableSource, column: Column, date_order: DateOrder | None) -> str:
    cell = build_text_sql(column)
    number = f"TRY_CAST({column.sql} AS DOUBLE)" if column.type != "boolean" else "NULL::DOUBLE"
    # Numbers such as 20240102 are dates, which `parse_time` reads.
    number = f"CASE WHEN NOT ({number} BETWEEN 19e6 AND 21e6 OR {number} BETWEEN 19e12 AND 21e12) THEN {number} END"
    profile = _profile_times(source, column, number)
    if 0 < profile.spreadsheet_day_count == profile.value_count:
        remedy = source.select_remedy("set time_format to spreadsheet or seconds", "write ISO 8601")
        raise AmbiguityError(f"{source.name}: {column.name} may count a spreadsheet's days or Unix seconds; {remedy}.")
    date_order = date_order or _detect_date_order(source, column, profile)
    branches = []
    if 2 * profile.number_count < profile.value_count:  # Most values are dates.
        branches.append(f"WHEN abs({number}) < {_MIN_USUAL_SECONDS} THEN NULL")
    elif profile.unusual_count == profile.small_count < profile.value_count:
        branches.append(f"WHEN abs({number}) < {_MIN_PLAUSIBLE_SECONDS} THEN NULL")
    for divisor, (low, high) in FINE_UNIT_RANGES.items():
        branches.append(
            f"WHEN {number} >= {low} AND {number} < {high} THEN TRY_CAST({column.sql} AS UBIGINT) // {divisor}"
        )
    scaled = f"{number} * if(abs({number}) >= {MIN_MILLISECOND_TIMESTAMP}, 1, 1000)"
    branches.append(f"WHEN {number} IS NOT NULL THEN TRY_CAST({scaled} AS BIGINT)")
    branches.append(
        f"WHEN regexp_full_match({cell}, '{_ISO_PATTERN}') THEN {_build_epoch_ms_sql(f'TRY_CAST({cell} AS TIMESTAMP)')}"
    )
    source.register_function("parse_times", _parse_times, ["VARCHAR", "VARCHAR"], "BIGINT")
    return f"CASE {' '.join(branches)} WHEN {cell} <> '' THEN parse_times({cell}, '{date_order or ''}') END::BIGINT"


def _profile_times(source: TableSource, column: Column, number_sql: str) -> _TimeProfile:
    cell = build_text_sql(column)
    date = f"regexp_extract({cell}, '{_LOCAL_DATE_PATTERN}')" if column.type == "varchar" else "''"
    first, second = (f"TRY_CAST(regexp_extract(date, '{_LOCAL_DATE_PATTERN}', {group}) AS INT)" for group in (1, 2))
    return _TimeProfile._make(
        source.fetch_first_row(
            f"""SELECT coalesce(sum(total), 0), coalesce(sum(numbers), 0), coalesce(sum(days), 0),
            coalesce(sum(small), 0), coalesce(sum(unusual), 0),
            max({first}), max({second}), min(date) FILTER ({first} <> {second})
            FROM (SELECT date, count(*) AS total, count(n) AS numbers, count_if(n BETWEEN 30000 AND 60000) AS days,
            count_if(abs(n) < {_MIN_PLAUSIBLE_SECONDS}) AS small, count_if(abs(n) < {_MIN_USUAL_SECONDS}) AS unusual
            FROM (SELECT {date} AS date, {number_sql} AS n FROM source
            WHERE regexp_matches({cell}, '[0-9]') AND {cell} <> {quote_literal(column.name)}) GROUP BY date)"""
        )
    )


def _detect_date_order(source: TableSource, column: Column, profile: _TimeProfile) -> DateOrder | None:
    """Detect the order from any number above 12, or return None if no date has the day or the month first."""
    if profile.max_first is None or profile.max_second is None:
        return None
    if profile.ambiguous_date and (profile.max_first > 12) == (profile.max_second > 12):
        remedy = source.select_remedy(
            "set time_format to day-first or month-first", "write ISO 8601, such as 2024-12-31"
        )
        raise AmbiguityError(
            f'{source.name}: "{profile.ambiguous_date}" in {column.name} may have the day or the month first; {remedy}.'
        )
    return "month-first" if profile.max_second > 12 else "day-first"


@lru_cache(1 << 16)
def _parse_or_none(text: str, date_order: Any) -> int | None:
    with suppress(AgcnError):
        return parse_time(text, date_order or None)
    return None


def _parse_times(texts: pa.ChunkedArray, date_orders: pa.ChunkedArray) -> pa.Array:
    date_order = date_orders[0].as_py()
    return pa.array([_parse_or_none(text or "", date_order) for text in texts.to_pylist()], pa.int64())
