"""Compiling a table's `where` setting to SQL. Every CSV column is text, so the types of its columns are inferred."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal

import duckdb

from agcn_core.errors import AgcnError
from agcn_core.tables import parsing
from agcn_core.tables.columns import Column, quote_identifier, truncate_text
from agcn_core.tables.opening import format_duckdb_error
from agcn_core.tables.source import TableSource
from agcn_core.tables.time_columns import build_time_sql

_MAX_CAST_COMBINATIONS = 256
_TOKEN_PATTERN = re.compile(r"""'[^']*'|"((?:[^"]|"")+)"|([^\W\d]\w*(?:\.\w++(?!\s*\())*)""")
_WINDOW = re.compile(r"\)\s*over\b", re.IGNORECASE)
_Usage = Literal["text", "number"] | None  # What a column is compared with, as far as the SQL after its name shows.
_USAGE_PATTERNS: dict[_Usage, re.Pattern[str]] = {
    "text": re.compile(r"\s*(==?|<>|!=|(not\s+)?in\s*\()\s*'", re.IGNORECASE),
    "number": re.compile(r"\s*([<>=!]+|(not\s+)?between|[-+*/%]+)\s*\d", re.IGNORECASE),
}


def build_filter_query(source: TableSource, conditions: Sequence[str], time_column: Column | None) -> str:
    """Return a query for all rows of `source`, in order, with "#row" (from 1) and a flag for each of `conditions`.

    The flags are named "#match0", "#match1" and so on.

    Raises:
        AgcnError: If a condition is not one valid SQL expression over the columns of `source`.
    """
    list_casts = cache(partial(_list_candidate_casts, source, time_column))  # It may scan the table.
    query = 'SELECT *, row_number() OVER () AS "#row" FROM source'
    for index, condition in enumerate(conditions):
        query = _add_match_column(source, query, condition, f'"#match{index}"', list_casts)
    return query + ' ORDER BY "#row"' * any(map(_WINDOW.search, conditions))


def _add_match_column(
    source: TableSource, query: str, condition: str, alias: str, list_casts: Callable[[Column, _Usage], list[str]]
) -> str:
    """Return `query` with the column `alias`, which says whether a row meets `condition`."""
    sql = _TOKEN_PATTERN.sub(_quote_path, condition)
    casts_by_name: dict[str, list[str]] = {}
    for match in _TOKEN_PATTERN.finditer(sql):
        name = (match[1] or match[2] or "").replace('""', '"')
        if name and name.lower() not in casts_by_name and (column := source.find_column(name)):
            usage = next((usage for usage, pattern in _USAGE_PATTERNS.items() if pattern.match(sql, match.end())), None)
            casts_by_name[name.lower()] = list_casts(column, usage)
    names = [*map(quote_identifier, casts_by_name)]
    kept_columns = f"* EXCLUDE ({', '.join(names)})" if names else "*"
    errors = []
    # Use the first combination of casts that type-checks: LIKE needs text, even in a column of digits.
    for combination in itertools.islice(itertools.product(*casts_by_name.values()), _MAX_CAST_COMBINATIONS):
        casts = "".join(f", {cast} AS {name}" for name, cast in zip(names, combination, strict=True))
        result = f"SELECT {kept_columns}, ({sql}\n)::BOOLEAN IS TRUE AS {alias} FROM (SELECT *{casts} FROM ({query}))"
        try:
            duckdb.SQLExpression(sql)  # Rejects anything after the first expression.
            source.connection.sql(result)
        except duckdb.Error as error:
            errors.append(error)
        else:
            return result
    missing = re.search(r'Referenced column "?(.+?)"? (was )?not found', str(errors[0]))
    if missing and missing[1].lower() not in casts_by_name:
        source.get_column(missing[1])  # It raises, unless this file may lack the column.
        return _add_match_column(source, query, condition, alias, list_casts)
    raise AgcnError(f'{source.name}: where "{" ".join(condition.split())}": {format_duckdb_error(errors[0])}')


def _quote_path(match: re.Match[str]) -> str:
    """Quote a token such as `properties.price` as one name. A method call such as `name.lower()` is not one."""
    is_path = match[2] and "." in match[2]
    return quote_identifier(match[2]) if is_path else match[0]


def _list_candidate_casts(source: TableSource, time_column: Column | None, column: Column, usage: _Usage) -> list[str]:
    """Return the SQL expressions that `column` may stand for in the condition, the most likely first."""
    if column == time_column and usage != "number":
        return [_build_timestamp_sql(source, column), column.sql]
    if column.type != "varchar":
        return [column.sql]
    text_sql = parsing.build_text_sql(column) if source.separator else column.sql
    if usage == "text":
        return [text_sql]
    # A double cannot distinguish all ids of 19 digits.
    integer_sql = rf"CASE WHEN regexp_full_match({text_sql}, '-?\d+') THEN TRY_CAST({text_sql} AS HUGEINT) END"
    if not parsing.find_unparsed_value(source, column, integer_sql):
        return [integer_sql, text_sql]
    number_sql = parsing.build_number_sql(source, column)
    if not (invalid_value := parsing.find_unparsed_value(source, column, number_sql)):
        return [f"nullif({number_sql}, 'nan')", text_sql]
    if not parsing.find_unparsed_value(source, column, parsing.build_flag_sql(column)):
        return [parsing.build_flag_sql(column), text_sql]
    if usage == "number":
        raise AgcnError(
            f'{source.name}: where needs a number in {column.name}, which holds "{truncate_text(invalid_value)}".'
        )
    timestamp_sql = _build_timestamp_sql(source, column)
    return [text_sql] if parsing.find_unparsed_value(source, column, timestamp_sql) else [timestamp_sql, text_sql]


def _build_timestamp_sql(source: TableSource, column: Column) -> str:
    return f"epoch_ms({build_time_sql(source, column)})::TIMESTAMPTZ"
