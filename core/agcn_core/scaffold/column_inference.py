"""Inferring from a log column's values and name whether it is a useful attribute, and of which type."""

import re
from typing import NamedTuple

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_core.config.tables import AttributeType
from agcn_core.tables import parsing
from agcn_core.tables.columns import JSON_TYPES, NESTED_TYPES, Column
from agcn_core.tables.source import TableSource
from agcn_core.tables.time_columns import build_time_sql

_CODE_WORDS = {"id", "no", "nr", "code", "key", "zip", "sku", "session", "type", "category"}
_QUANTITY_WORDS = {"quantity", "qty", "units"}
_MEASURE_WORDS = _QUANTITY_WORDS | {
    "price",
    "amount",
    "cost",
    "value",
    "revenue",
    "age",
    "duration",
    "seconds",
    "ms",
    "dwell",
}
AGGREGATE_WORDS = {
    "total",
    "count",
    "sum",
    "avg",
    "average",
    "mean",
    "lifetime",
    "ltv",
    "last",
    "latest",
    "popularity",
}
_OUTCOME_WORDS = {"returned", "refunded", "churn", "churned", "cancelled", "canceled", "converted", "next", "future"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at"}
_MAX_INTEGER_CATEGORIES = 50  # Up to this many distinct integers are treated as codes or ratings.
_MAX_MEAN_LENGTH = 80  # A column with a greater mean length is free text.


class ColumnDecision(NamedTuple):
    attribute_type: AttributeType | None  # None excludes the column.
    reason: str
    cancellation_count: int = 0  # Rows with a negative quantity.
    tag_separator: str | None = None  # For tags that are split from text.
    has_gaps: bool = False  # Some rows have no value, as a view has no quantity.


class ColumnProfile(NamedTuple):
    non_empty_count: int
    distinct_count: int
    mean_length: float
    max_length: int
    has_leading_zero: bool  # Some value has a leading zero, as in 007.
    fractional_count: int
    negative_count: int
    median: float | None  # None unless the values are numbers.
    number_sql: str


class _GroupStats(NamedTuple):
    """Statistics of a column when rows are grouped by user, by item or by both."""

    group_count: int
    mode_row_count: int  # The rows that hold their group's most frequent value.
    row_count: int
    size_correlation: float  # The column's correlation with the group's number of rows.


def profile_column(source: TableSource, column: Column) -> ColumnProfile | ColumnDecision:
    """Measure the values of `column`, or return why they cannot be an attribute."""
    if column.type in (*NESTED_TYPES, *JSON_TYPES):
        return ColumnDecision(None, f"it holds a {column.type} in each row; add a key in it as {column.name}.KEY")
    try:
        number_sql = parsing.build_number_sql(source, column)
        is_numeric = column.type != "boolean" and not parsing.find_unparsed_value(source, column, number_sql)
        is_time = not is_numeric and not parsing.find_unparsed_value(source, column, build_time_sql(source, column))
    except parsing.AmbiguityError as error:
        return ColumnDecision(None, str(error).removeprefix(f"{source.name}: ").rstrip("."))
    number_sql = f"nullif({number_sql}, 'nan')" if is_numeric else "NULL::DOUBLE"
    profile = _compute_profile(source, column, number_sql)
    if profile.distinct_count <= 1:
        return ColumnDecision(None, "it has only one value" if profile.distinct_count else "it is empty")
    if is_time or (split_words(column.name) & _TIME_WORDS and (profile.median or 0) > 1e8):
        reason = "it holds times: the event's own belongs in time, and a later one would leak the future"
        return ColumnDecision(None, reason)
    return profile


def infer_attribute_type(source: TableSource, column: Column, user: Column, item: Column) -> ColumnDecision:
    """Decide whether `column` becomes a category, a number or no attribute, given the id columns `user` and `item`."""
    if isinstance(profile := profile_column(source, column), ColumnDecision):
        return profile
    name_words = split_words(column.name)
    if name_words & _OUTCOME_WORDS:
        return ColumnDecision(None, "by its name it is filled in after the event, so it would leak the future")
    attribute_type = infer_numeric_type(profile, name_words) if profile.median is not None else "category"
    for name, keys in (("user", [user]), ("item", [item]), ("user and item", [user, item])):
        group_stats = _compute_group_stats(source, column, profile.number_sql, keys)
        if reason := _explain_redundancy(name, group_stats, profile, name_words, attribute_type):
            return ColumnDecision(None, reason)
    if reason := _explain_uniqueness(profile, name_words, attribute_type):
        return ColumnDecision(None, reason)
    cancellation_count = profile.negative_count if name_words & _QUANTITY_WORDS else 0
    has_gaps = (
        cancellation_count > 0 and profile.non_empty_count < source.fetch_first_row("SELECT count(*) FROM source")[0]
    )
    return ColumnDecision(attribute_type, f"{profile.distinct_count:,} values", cancellation_count, has_gaps=has_gaps)


def split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def infer_numeric_type(profile: ColumnProfile, name_words: set[str]) -> AttributeType:
    if profile.has_leading_zero or name_words & _CODE_WORDS:
        return "category"
    if profile.fractional_count or profile.negative_count or name_words & _MEASURE_WORDS:
        return "number"
    return "number" if profile.distinct_count > _MAX_INTEGER_CATEGORIES and (profile.median or 0) < 1e5 else "category"


def _explain_redundancy(
    group_name: str, stats: _GroupStats, profile: ColumnProfile, name_words: set[str], attribute_type: AttributeType
) -> str:
    """Return why the column leaks a total or duplicates the id of its group, or "" if it does neither."""
    if stats.group_count >= 0.9 * stats.row_count:  # With one row in a group, every column is constant in it.
        return ""
    is_constant = stats.mode_row_count == stats.row_count
    if is_constant and (name_words & AGGREGATE_WORDS or stats.size_correlation > 0.8):
        return f"it looks like a total for each {group_name} over the whole file, which would leak the future"
    is_nearly_constant = stats.mode_row_count > 0.95 * stats.row_count
    if attribute_type == "category" and is_nearly_constant and profile.distinct_count > 0.8 * stats.group_count:
        return f"it only names the {group_name} again"
    return ""


def _explain_uniqueness(profile: ColumnProfile, name_words: set[str], attribute_type: AttributeType) -> str:
    """Return why the column's values would never match between edges, or "" if they can."""
    if profile.mean_length > _MAX_MEAN_LENGTH or profile.max_length > MAX_TEXT_LENGTH:
        return "it is free text"
    is_measure = profile.fractional_count or name_words & _MEASURE_WORDS
    is_counter = not is_measure and profile.distinct_count == profile.non_empty_count
    if is_counter or (attribute_type == "category" and profile.distinct_count > 0.95 * profile.non_empty_count):
        return "nearly every row has its own value, so none would match another"
    return ""


def _compute_profile(source: TableSource, column: Column, number_sql: str) -> ColumnProfile:
    query = rf"""SELECT count(*), count(DISTINCT cell), avg(length(cell)), max(length(cell)),
        bool_or(regexp_matches(cell, '^0\d')), count_if(n <> floor(n)), count_if(n < 0), median(n)
        FROM (SELECT {parsing.build_text_sql(column)} AS cell, {number_sql} AS n FROM source) WHERE cell <> ''"""
    return ColumnProfile._make([*source.fetch_first_row(query), number_sql])


def _compute_group_stats(source: TableSource, column: Column, number_sql: str, keys: list[Column]) -> _GroupStats:
    not_null_sql = " AND ".join(f"{required_column.sql} IS NOT NULL" for required_column in [column, *keys])
    group_sql = ", ".join(key.sql for key in keys)
    query = f"""SELECT count(*), coalesce(sum(mode_size), 0), coalesce(sum(size), 0),
        coalesce(corr(n, size) FILTER (abs(n) < 1e30), 0)
        FROM (SELECT max(size) AS mode_size, sum(size) AS size, min({number_sql}) AS n
        FROM (SELECT {group_sql}, {column.sql}, count(*) AS size FROM source WHERE {not_null_sql} GROUP BY ALL)
        GROUP BY {group_sql})"""
    return _GroupStats(*source.fetch_first_row(query))
