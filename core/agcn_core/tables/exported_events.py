"""The column by which an edge file is recognised as an export of the event log."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.tables.columns import truncate_text
from agcn_core.tables.files import get_file_format, open_bytes
from agcn_core.tables.source import TableSource

EVENT_COLUMN = "agcn_event"  # Holds "EDGE_TYPE:LOG_POSITION". It is text, so that no spreadsheet rounds it.
_EVENT_PATTERN = r"^([^:]+):\d{1,18}$"
_MAX_HEADER_BYTES = 1 << 16


def format_event_reference(edge_type: str, log_position: int) -> str | None:
    """Return the value of EVENT_COLUMN, or None for a row that has no `log_position`."""
    return f"{edge_type}:{log_position}" if log_position else None


def read_first_line(file: Path) -> bytes | None:
    """Return the first line of a text file, with its line ending.

    Returns:
        Empty bytes only if `file` is empty. None if it is not text or cannot be read.
    """
    if get_file_format(file, "csv") in ("parquet", "xlsx"):
        return None
    try:
        with open_bytes(file) as stream:
            line, line_end, _ = stream.read(_MAX_HEADER_BYTES).partition(b"\n")
    except OSError:
        return None  # `open_source` reports the cause.
    return bytes(line + line_end)


def is_export_header(line: bytes) -> bool:
    """Return whether `line` is a CSV or TSV header as an export writes it, with EVENT_COLUMN last."""
    return line.rstrip(b"\r\n").endswith((f",{EVENT_COLUMN}".encode(), f"\t{EVENT_COLUMN}".encode()))


def find_exported_types(source: TableSource, config: Config) -> set[str]:
    """Find the edge types of the exported events in a table.

    Args:
        source: The table to scan.
        config: The configuration, whose edge types and their former names are accepted.

    Returns:
        The edge types. The empty string stands for all rows that are not exported events.

    Raises:
        AgcnError: If a value of EVENT_COLUMN is malformed, or names a type that is not in `config`.
    """
    column = source.find_column(EVENT_COLUMN)
    if column is None:
        return {""}
    value = f"trim(coalesce({column.sql}::VARCHAR, ''))"
    query = f"SELECT regexp_extract({value}, '{_EVENT_PATTERN}', 1), max({value}) FROM source GROUP BY 1"
    example_by_type = dict(source.connection.sql(query).fetchall())
    if malformed_value := example_by_type.get(""):
        raise AgcnError(
            f"{source.name}: {EVENT_COLUMN} must be empty or EDGE_TYPE:LOG_POSITION, and one value is "
            f'"{truncate_text(malformed_value)}".'
        )
    edge_types = set(example_by_type)
    for edge_type in sorted(edge_types - {"", *config.edges, *config.get_renames()}):
        raise AgcnError(
            f'{source.name} holds exported events of the edge type "{truncate_text(edge_type)}", '
            "which is not configured. If it was renamed, add it to renamed_from of its new name; "
            "otherwise move the file."
        )
    return edge_types


def parse_event_references(references: pa.Array) -> tuple[pa.Array, Int64Array]:
    """Return the edge type and the log position of each value of EVENT_COLUMN: "" and 0 for an empty one."""
    references = pc.utf8_trim_whitespace(references)
    edge_types = pc.replace_substring_regex(references, ":.*", "")
    positions = pc.replace_substring_regex(references, r"^[^:]*:?", "0")
    return edge_types, np.array(positions.cast(pa.int64()))
