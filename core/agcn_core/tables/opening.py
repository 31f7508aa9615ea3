"""Opening a file or a dataframe as a `TableSource`."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.tables.columns import NESTED_TYPES, Column, quote_literal
from agcn_core.tables.files import EmptyFileError, get_file_format, read_partition_values
from agcn_core.tables.source import TableSource
from agcn_core.tables.text_files import attach_delimited, attach_json, quote_path, write_plain_copy
from agcn_core.tables.workbook import write_sheet


@contextmanager
def open_source(
    table: Any, expected_columns: Sequence[str], file_format: FileFormat | None = None, is_verbatim: bool = False
) -> Iterator[TableSource]:
    """Open a table. Read errors inside the `with` block are converted to one-line messages.

    Args:
        table: A `Path`, or a pandas, polars or Arrow table.
        expected_columns: Column names that distinguish the header of a delimited file from title lines.
        file_format: The configured format, or None for a table that has no settings.
        is_verbatim: Whether it is one of our own exports, whose text is exact.

    Raises:
        AgcnError: If the table cannot be read.
    """
    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory(prefix="agcn-") as temp_directory, duckdb.connect(config=settings) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        connection.execute(f"SET temp_directory = {quote_literal(temp_directory)}")
        source = TableSource(table.name if isinstance(table, Path) else "The table", connection, file_format)
        source.is_verbatim = is_verbatim
        try:
            if isinstance(table, Path):
                _attach_file(source, table, Path(temp_directory, "copy"), expected_columns)
            else:
                source.attach_table(convert_to_arrow(table))
            yield source
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
            raise AgcnError(f"{source.name}: {_describe_read_error(source, error)}") from None
        except RuntimeError as error:
            if "interrupted" in str(error):  # How DuckDB reports Ctrl-C.
                raise KeyboardInterrupt from None
            raise


def convert_to_arrow(frame: Any) -> pa.Table:
    """Convert a pandas, polars or Arrow table, or raise AgcnError."""
    try:
        table = pa.table(frame)
    except (TypeError, ValueError, OverflowError) as error:
        cause = format_duckdb_error(error)
        raise AgcnError(f"The table is not a dataframe with one type in each column: {cause}") from None
    # Polars gives categories as a dictionary of string views, which Arrow cannot write to Parquet.
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view():
            dictionary_type = pa.dictionary(field.type.index_type, pa.large_string(), field.type.ordered)
            table = table.set_column(index, field.name, table[index].cast(dictionary_type))
    # The unnamed index of a pandas frame is not one of its columns.
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


def _attach_file(source: TableSource, file: Path, copy: Path, expected_columns: Sequence[str]) -> None:
    settings = source.file_format
    if file.is_file() and not file.stat().st_size:
        raise EmptyFileError(file.name)
    match get_file_format(file, settings.format):
        case "parquet":
            _attach_parquet(source, file)
        case "jsonl":
            write_plain_copy(file, copy, "utf-8", is_verbatim=True)
            attach_json(source, copy)
        case "xlsx":
            write_sheet(file, copy, settings, expected_columns)
            cell_format = {"separator": ",", "quote": '"', "escape": None, "decimal": settings.decimal or "point"}
            source.file_format = settings.model_copy(update=cell_format)
            attach_delimited(source, copy, expected_columns, has_quote=True)
        case _:
            has_quote = write_plain_copy(file, copy, settings.encoding, source.is_verbatim)
            attach_delimited(source, copy, expected_columns, has_quote)
    for name, value in read_partition_values(file).items() if source.has_settings else ():
        if not source.find_column(name):
            sql = source.add_expression("NULL::VARCHAR" if value is None else quote_literal(value))
            source.columns.append(Column(name, sql, "varchar"))


def _attach_parquet(source: TableSource, file: Path) -> None:
    query = f"FROM read_parquet({quote_path(file)}, hive_partitioning = false"
    relation = source.connection.sql(f"{query})")
    # `TableSource` decodes a column of bytes when it is used, which it cannot do for the fields of a struct.
    if any(column_type.id in NESTED_TYPES and "BLOB" in str(column_type) for column_type in relation.types):
        relation = source.connection.sql(f"{query}, binary_as_string = true)")
    source.attach_relation(relation, relation.columns)


def _describe_read_error(source: TableSource, error: Exception) -> str:
    message = str(error)
    if isinstance(error, UnicodeError):
        remedy = source.select_remedy("set encoding, such as cp1252 or utf-16, or save it as UTF-8", "save it as UTF-8")
        return f"this is not {source.file_format.encoding} text; {remedy}."
    if "zlib" in message or "ZSTD" in message or "compressed stream" in message:
        return f"its compressed data is damaged: {get_first_line(error)}"
    if line := re.search(r"CSV Error on Line: (\d+)", message):
        remedy = source.select_remedy(" If it has quotes in its cells, set quote or escape.", "") * bool(
            re.search('Original Line: .*"', message)
        )
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            comparison = "more" if int(counts[2]) > int(counts[1]) else "fewer"
            return f"line {line[1]} has {comparison} than {counts[1]} cells.{remedy}"
        return f"line {line[1]}: {message.split('Possible')[0].strip().splitlines()[-1][:200]}{remedy}"
    return re.sub(r' in file "[^"]*"', "", format_duckdb_error(error))


def format_duckdb_error(error: Exception) -> str:
    """Return the first line of `error`, without DuckDB's prefixes such as "Binder Error: "."""
    return re.sub(r"^([A-Z][\w ]* Error: )+", "", get_first_line(error))[:300]
