"""Atomic writing of a table to a CSV, TSV, Parquet or JSON Lines file."""

import gzip
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agcn_core.errors import AgcnError
from agcn_core.tables.csv_escaping import escape_formulas

_OUTPUT_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
_BATCH_ROWS = 65_536


def get_output_format(file: Path) -> str:
    """Return the suffix that selects the format of `file`. Call it before long work, to fail early.

    Raises:
        AgcnError: If the suffix is not supported.
    """
    name = file.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _OUTPUT_SUFFIXES or name.endswith(".parquet.gz"):
        raise AgcnError(f"{file.name} must end in .parquet, or in .csv, .tsv or .jsonl with or without .gz.")
    return suffix


def write_table(batches: pa.Table | pa.RecordBatchReader, file: Path) -> None:
    """Write a table atomically: after a failure, `file` is unchanged.

    Args:
        batches: The rows to write.
        file: The output path, whose suffix selects the format. Missing directories are created.

    Raises:
        AgcnError: If the suffix is not supported, or the file cannot be written.
    """
    suffix = get_output_format(file)
    target = file.resolve()
    reader = batches.to_reader(_BATCH_ROWS) if isinstance(batches, pa.Table) else batches
    staging_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staging_path.open("xb") as stream:
            if target.exists():
                staging_path.chmod(target.stat().st_mode)
            if file.suffix.lower() == ".gz":
                with gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=stream, mtime=0) as gzip_stream:
                    _write_batches(reader, suffix, gzip_stream)
            else:
                _write_batches(reader, suffix, stream)
            stream.flush()
            os.fsync(stream.fileno())
        staging_path.replace(target)
    except OSError as error:
        raise AgcnError(f"Cannot write {file}: {error.strerror or error}.") from None
    finally:
        if staging_path.exists():
            staging_path.unlink()


def _write_batches(reader: pa.RecordBatchReader, suffix: str, stream: IO[bytes] | gzip.GzipFile) -> None:
    if suffix == ".parquet":
        with pq.ParquetWriter(stream, reader.schema, compression="zstd") as writer:
            for batch in reader:
                writer.write_batch(batch)
    elif suffix in (".csv", ".tsv"):
        stream.writelines(_encode_delimited(reader, "," if suffix == ".csv" else "\t"))
    else:
        for batch in reader:
            rows = pa.table([_format_timestamps(column) for column in batch.columns], batch.schema.names).to_pylist()
            stream.write(b"".join(_encode_json(row) + b"\n" for row in rows))


def _encode_json(value: Any) -> bytes:
    return orjson.dumps(value, default=str)


def _format_timestamps(column: pa.Array) -> pa.Array:
    if not pa.types.is_timestamp(column.type):
        return column
    utc = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    return pc.replace_substring_regex(utc, r"^(.*) (.*)$", r"\1T\2Z")


def _encode_delimited(reader: pa.RecordBatchReader, separator: str) -> Iterator[bytes]:
    # Not Arrow's CSV writer, which quotes either all text or none: a column read from CSV would change.
    yield _encode_lines([pa.array([name]) for name in reader.schema.names], separator)
    for batch in reader:
        yield _encode_lines(batch.columns, separator)


def _encode_lines(columns: list[pa.Array], separator: str) -> bytes:
    lines = pc.binary_join_element_wise(*(_format_cells(column) for column in columns), separator)
    return "".join(f"{line}\n" for line in lines.to_pylist()).encode()


def _format_cells(column: pa.Array) -> pa.Array:
    try:
        texts = _format_timestamps(column).cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Lists, structs and bytes.
        texts = pa.array(
            [None if value is None else _encode_json(value).decode() for value in column.to_pylist()], pa.string()
        )
    texts = escape_formulas(texts.fill_null(""))
    # Every separator is quoted, since a spreadsheet may split on a different one.
    needs_quotes = pc.match_substring_regex(texts, '[",;\t\r\n]')
    return pc.if_else(
        needs_quotes, pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', ""), texts
    )
