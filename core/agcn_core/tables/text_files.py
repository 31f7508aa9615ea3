"""Delimited text and JSON as relations. DuckDB reads a decoded copy, so a file is decompressed and checked once."""

import codecs
import csv
import glob
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb

from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError
from agcn_core.tables.columns import get_container_type, normalise_name, quote_literal
from agcn_core.tables.files import EmptyFileError, open_bytes
from agcn_core.tables.nested_paths import build_pointer_sql
from agcn_core.tables.source import TableSource

HEADER_SEARCH_LINES = 100
_CHUNK_CHARACTERS = 1 << 20
_BLANK_LINE = re.compile(r"(?:\A|(?<=\n))[ \xa0]+(?=\n|\Z)")


class _Header(NamedTuple):
    separator: str
    skipped_rows: int  # The number of rows before the first data row.
    column_names: list[str]


def quote_path(file: Path) -> str:
    """Return the SQL for a path that DuckDB must not take for a glob."""
    return quote_literal(glob.escape(str(file.absolute())))


def write_plain_copy(file: Path, copy: Path, encoding: str, is_verbatim: bool) -> bool:
    """Write `file` as UTF-8 and, unless `is_verbatim`, without CRLF and lines of spaces.

    Returns:
        Whether it has a double quote.

    Raises:
        EmptyFileError: If it has only white space.
    """
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    has_content = has_quote = False
    with (
        io.TextIOWrapper(open_bytes(file), encoding, newline="") as stream,
        copy.open("w", encoding="utf-8", newline="") as output,
    ):
        while chunk := stream.read(_CHUNK_CHARACTERS) + stream.readline():
            has_content, has_quote = has_content or not chunk.isspace(), has_quote or '"' in chunk
            chunk = chunk if is_verbatim else chunk.replace("\r\n", "\n")
            may_have_blank_line = not is_verbatim and (chunk[0] == " " or "\n " in chunk or "\n\xa0" in chunk)
            output.write(_BLANK_LINE.sub("", chunk) if may_have_blank_line else chunk)
    if not has_content:
        raise EmptyFileError(file.name)
    return has_quote


def attach_json(source: TableSource, file: Path) -> None:
    """Attach a file of JSON objects, with a column for each key that any of them has."""
    # DuckDB's own detection would turn an id that looks like a date or a UUID into one, and reformat it.
    shapes = source.connection.sql(
        f"""SELECT json_keys(json), json_type(json, '$.*') FROM read_json_objects({quote_path(file)})
        GROUP BY ALL ORDER BY count(*) DESC, 1, 2"""
    ).fetchall()
    json_types = defaultdict[str, set[str]](set)
    for keys, types in shapes:
        for key, json_type in zip(keys or (), types or (), strict=False):
            json_types[key].add(json_type)
    if not json_types:
        raise AgcnError(f"{source.name} must hold one JSON object on each line.")
    query = _build_json_query(file, {key: _choose_type(types) for key, types in json_types.items()})
    source.attach_relation(source.connection.sql(query), [*json_types])
    source.columns = [
        column._replace(type=get_container_type(json_types[column.name]) or column.type) for column in source.columns
    ]
    source.has_variable_keys = True


def _build_json_query(file: Path, type_by_key: Mapping[str, str]) -> str:
    arguments = f"{quote_path(file)}, format = 'auto', hive_partitioning = false"
    # `read_json` is faster, but its column names are case-insensitive and cannot be empty.
    if len({key.lower() for key in type_by_key if key}) == len(type_by_key):
        columns = ", ".join(f"{quote_literal(key)}: '{sql_type}'" for key, sql_type in type_by_key.items())
        return f"FROM read_json({arguments}, columns = {{{columns}}})"
    values = ", ".join(
        f"json_extract_string(json, {build_pointer_sql(key)})::{sql_type} AS c{index}"
        for index, (key, sql_type) in enumerate(type_by_key.items())
    )
    return f"SELECT {values} FROM read_json_objects({arguments})"


def _choose_type(json_types: set[str]) -> str:
    json_types = json_types - {"NULL"}
    if json_types == {"BIGINT", "UBIGINT"}:
        return "HUGEINT"
    if json_types in ({"BOOLEAN"}, {"BIGINT"}, {"UBIGINT"}):
        return json_types.pop()
    return "DOUBLE" if "DOUBLE" in json_types and json_types <= {"DOUBLE", "BIGINT", "UBIGINT"} else "VARCHAR"


def attach_delimited(source: TableSource, file: Path, expected_columns: Sequence[str], has_quote: bool) -> None:
    """Attach the result of `write_plain_copy`, from below the row that has the most of `expected_columns`."""
    # Not DuckDB's sniffer: it may classify rows as a title or as comments, and drop them silently.
    file_format = source.file_format
    quote = "" if file_format.quote == "none" else file_format.quote or '"'
    escape = "" if file_format.escape == "none" else file_format.escape or quote
    with file.open(encoding="utf-8") as stream:
        header = _detect_header([*itertools.islice(stream, HEADER_SEARCH_LINES)], expected_columns, file_format, quote)
    source.separator, names = header.separator, header.column_names
    if not any(names):
        raise EmptyFileError(source.name)
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(names)))

    def read_rows(quote: str, escape: str) -> duckdb.DuckDBPyRelation:
        return source.connection.sql(
            f"""FROM read_csv({quote_path(file)}, auto_detect = false, columns = {{{columns}}}, header = false,
            skip = {header.skipped_rows}, delim = {quote_literal(header.separator)}, quote = {quote_literal(quote)},
            escape = {quote_literal(escape)}, hive_partitioning = false, buffer_size = 8388608)"""
        )

    relation = read_rows(quote, escape)
    if has_quote and len(names) > 1 and not (file_format.quote or file_format.escape or source.is_verbatim):
        # If each line is a whole row, a quote that seems to join lines is a part of its cell, as in `monitor 27"`.
        line_count = _count_rows(lines := read_rows("", ""))
        if line_count is not None and line_count != _count_rows(relation):
            relation = lines.project(
                """CASE WHEN regexp_full_match(COLUMNS(*), '"([^"]|"")*"')
                THEN nullif(replace(COLUMNS(*)[2:-2], '""', '"'), '') ELSE COLUMNS(*) END"""
            )
    source.attach_relation(relation, names)


def _count_rows(relation: duckdb.DuckDBPyRelation) -> int | None:
    """Return None if a row is malformed."""
    with suppress(duckdb.InvalidInputException):
        return int(relation.count("*").fetchall()[0][0])
    return None


def count_expected_names(names: Sequence[str], expected_columns: Sequence[str]) -> int:
    """Return how many of `expected_columns` are among `names`, or are a path into one of them."""
    actual = set(map(normalise_name, names))
    return sum(
        not actual.isdisjoint(itertools.accumulate(normalise_name(name).split("."), "{}.{}".format))
        for name in expected_columns
    )


def _detect_header(lines: list[str], expected_columns: Sequence[str], file_format: FileFormat, quote: str) -> _Header:
    """Select the first row that has the most of `expected_columns`, preferring the widest if none has all.

    Without a header, the separator is one that gives a cell for each of `file_format.columns`.
    """
    best_header, best_score = _Header(",", 0, [""]), (0, False, 0)
    for separator in (
        [file_format.separator] if file_format.separator else "\t" if file_format.format == "tsv" else ",\t;|"
    ):
        # The csv module accepts only a one-character separator, and that of MovieLens has two.
        split_lines = [line.replace(separator, "\x1f") for line in lines]
        for row_number, row in enumerate(_split_rows(split_lines, quote), 1):
            names = [cell.replace("\x1f", separator).strip() for cell in row]
            match_count = count_expected_names(names, expected_columns)
            if match_count == len(expected_columns):
                return _Header(separator, row_number, list(file_format.columns or names))
            fits_columns = bool(file_format.columns) and len(names) == len(file_format.columns)
            if (score := (match_count, fits_columns, sum(map(bool, names)))) > best_score:
                best_header, best_score = _Header(separator, row_number, names), score
    return _Header(best_header.separator, 0, list(file_format.columns)) if file_format.columns else best_header


def _split_rows(lines: list[str], quote: str) -> Iterator[list[str]]:
    """Yield rows up to the first that has a cell above the csv module's limit, which no header has."""
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter="\x1f", quotechar=quote or None, skipinitialspace=True)
