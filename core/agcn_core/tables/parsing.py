"""Builders of SQL expressions that parse numbers, flags and tags. An unparsable value becomes NULL."""

from collections.abc import Sequence

from agcn_core.errors import AgcnError
from agcn_core.tables.columns import Column, quote_literal
from agcn_core.tables.source import TableSource

INTEGER_TYPES = frozenset(sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint"))
FRACTIONAL_TYPES = frozenset({"float", "double", "decimal"})

MISSING_MARKERS = "('', 'na', 'n/a', '#n/a', '<na>', 'nan', 'nat', 'null', 'none', '\\n', '-')"
_GROUPED_NUMBER_REGEX = (
    r"[+-]?([1-9]\d{{0,2}}([{group} '’\x{{a0}}\x{{202f}}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?"  # noqa: RUF001
)


class AmbiguityError(AgcnError):
    """A column has two valid interpretations, and only a setting can select one."""


def build_text_sql(column: Column) -> str:
    """Return SQL for the value of `column` as trimmed text."""
    return f"trim({column.sql}::VARCHAR)"


def build_has_ids_sql(id_columns: Sequence[Column]) -> str:
    """Return the condition that a row has a value in each of `id_columns`."""
    return " AND ".join(f"{build_text_sql(column)} <> ''" for column in id_columns)


def build_is_missing_sql(column: Column) -> str:
    """Return SQL for whether a time, number or flag is missing. Not for ids and categories, where NA is Namibia."""
    return f"coalesce(lower({build_text_sql(column)}) IN {MISSING_MARKERS}, true)"


def find_unparsed_value(source: TableSource, column: Column, parse_sql: str) -> str | None:
    """Find the first value that an expression cannot parse, ignoring missing values and repeated headers.

    Args:
        source: The table to scan.
        column: The column that `parse_sql` reads.
        parse_sql: An expression that is NULL where parsing fails.

    Returns:
        The value as text, or None if all values parse.
    """
    text_sql = build_text_sql(column)
    is_missing = build_is_missing_sql(column)
    is_unparsed = f"{parse_sql} IS NULL AND NOT {is_missing} AND {text_sql} <> {quote_literal(column.name)}"
    return next(iter(source.fetch_first_row(f"SELECT {text_sql} FROM source WHERE {is_unparsed} LIMIT 1")), None)


def build_flag_sql(column: Column) -> str:
    """Return SQL that parses `column` as a BOOLEAN."""
    normalised = f"regexp_replace(lower({build_text_sql(column)}), '[.,]0+$', '')"
    return (
        f"CASE WHEN {normalised} IN ('1', 'true', 't', 'yes', 'y') THEN true"
        f" WHEN {normalised} IN ('0', 'false', 'f', 'no', 'n') THEN false END"
    )


def build_tags_sql(column: Column) -> str:
    """Return SQL for the text of `column`, in which a list such as ['a', 'b'] becomes a JSON array."""
    text = build_text_sql(column)
    is_other_list = f"{text} LIKE '[%]' AND NOT json_valid({text})"
    return f"coalesce(CASE WHEN {is_other_list} THEN to_json(TRY_CAST({text} AS VARCHAR[]))::VARCHAR END, {text})"


def build_number_sql(source: TableSource, column: Column) -> str:
    """Return SQL that parses `column` of `source` as a DOUBLE.

    Raises:
        AmbiguityError: If the decimal mark is not configured and cannot be detected.
    """
    if column.type != "varchar":
        return f"TRY_CAST({column.sql} AS DOUBLE)"
    cell = f"replace({build_text_sql(column)}, '\u2212', '-')"
    point_sql = _build_decimal_sql(cell, mark=".", group=",")
    comma_sql = _build_decimal_sql(cell, mark=",", group=".")
    mark = source.file_format.decimal or _detect_decimal_mark(source, column, point_sql, comma_sql)
    return comma_sql if mark == "comma" else f"coalesce(TRY_CAST({column.sql} AS DOUBLE), {point_sql})"


def _build_decimal_sql(cell: str, mark: str, group: str) -> str:
    pattern = quote_literal(_GROUPED_NUMBER_REGEX.format(mark=mark, group=group))
    digits = f"replace(regexp_replace({cell}, '[^0-9eE+{mark}-]', '', 'g'), ',', '.')"
    return f"CASE WHEN regexp_full_match({cell}, {pattern}) THEN TRY_CAST({digits} AS DOUBLE) END"


def _detect_decimal_mark(source: TableSource, column: Column, point_sql: str, comma_sql: str) -> str:
    """Return the mark that parses more values. Unless the separator is a comma, 1.234 is as ambiguous as 1,234."""
    mark_regex = "," if source.separator in (",", None) else r",|\b[1-9]\d?\d?\.\d{3}\b"
    if not source.fetch_first_row(f"SELECT 1 FROM source WHERE regexp_matches({column.sql}, '{mark_regex}') LIMIT 1"):
        return "point"
    point_count, comma_count, ambiguous_value = source.fetch_first_row(
        f"""SELECT count({point_sql}), count({comma_sql}),
        min({column.sql}) FILTER ({point_sql} <> {comma_sql} AND regexp_matches({column.sql}, '{mark_regex}'))
        FROM source"""
    )
    if ambiguous_value and point_count == comma_count:
        remedy = source.select_remedy(
            "set decimal to point or comma", "write numbers as 1234.5 and separate cells with commas"
        )
        raise AmbiguityError(
            f'{source.name}: "{ambiguous_value}" in {column.name} may have decimals or thousands; {remedy}.'
        )
    return "comma" if comma_count > point_count else "point"
