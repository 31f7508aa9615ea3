"""The archive of received events: Parquet files by edge type, which count as further files of that type."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agcn_core.config.root import Config
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.encoding import encode_attribute
from agcn_core.graph.fingerprints import Fingerprints, get_fingerprint_dtype, match_fingerprints
from agcn_core.graph.schema import Schema
from agcn_core.tables.row_batches import TextColumn
from agcn_core.timestamps import MAX_TIMESTAMP, NO_TIMESTAMP, SECOND

# The columns are stored. They do not depend on the configuration, so that a change to it keeps the archive readable.
ARCHIVE_SCHEMA = pa.schema(
    {
        "position": pa.int64(),  # In the event log.
        "time": pa.timestamp("ms", "UTC"),
        "source": pa.string(),
        "target": pa.string(),
        "id": pa.string(),
        "attributes": pa.map_(pa.string(), pa.string()),
    }
)


def get_archive_directory(config: Config) -> Path:
    return config.resolve_path(config.store.archive)


def list_archive_files(config: Config, edge_name: str) -> list[Path]:
    """Return the files of an edge type and of its earlier names. Each is named after its first log position."""
    names = edge_name, *config.edges[edge_name].renamed_from
    files = (file for name in names for file in (get_archive_directory(config) / name).glob("[0-9]*.parquet"))
    return sorted(files, key=lambda file: file.name)


@contextmanager
def open_archive_file(file: Path) -> Iterator[pq.ParquetFile]:
    """Open `file`. Read errors inside the `with` block become an AgcnError."""
    try:
        with pq.ParquetFile(file) as parquet_file:
            yield parquet_file
    except (pa.ArrowException, OSError) as error:
        raise AgcnError(f"The archived events in {file} cannot be read: {get_first_line(error)}") from None


def encode_texts(texts: pa.ChunkedArray) -> TextColumn:
    """Dictionary-encode a column of the archive."""
    encoded = texts.fill_null("").combine_chunks().dictionary_encode()
    return TextColumn(encoded.dictionary, encoded.indices.to_numpy())


class ArchiveReader:
    """Reads the archived events of one edge type, except those that the user's own files also hold."""

    def __init__(self, config: Config, edge_name: str) -> None:
        self._schema, self._name, self._table = Schema.from_config(config), edge_name, config.edges[edge_name]
        self._tolerance_ms = round(config.store.match_tolerance_seconds * SECOND)
        self.files = list_archive_files(config, edge_name)
        self._min_time = min(map(self._read_min_time, self.files), default=MAX_TIMESTAMP) - self._tolerance_ms
        self._file_rows: list[Fingerprints] = [np.empty(0, get_fingerprint_dtype(len(self._schema.edge_attributes)))]

    def _read_min_time(self, file: Path) -> int:
        if not self._table.time:
            return NO_TIMESTAMP
        with open_archive_file(file) as parquet_file:
            return int(parquet_file.read(["time"])["time"].cast(pa.int64()).to_numpy().min(initial=MAX_TIMESTAMP))

    def add_file_rows(self, batch: EdgeBatch) -> None:
        """Take note of rows from the user's files. Call it for all of them before `read_batches`."""
        if batch.time.max(initial=NO_TIMESTAMP) >= self._min_time:
            self._file_rows.append(batch.build_fingerprints(self._name)[batch.time >= self._min_time])

    def read_batches(self, labels: bool) -> Iterator[EdgeBatch]:
        """Yield a batch for each file, which may be empty. `labels` is as for `read_edges`."""
        rows, self._file_rows = np.concatenate(self._file_rows), []
        is_unmatched = np.ones(len(rows), np.bool_)
        last_position_by_directory: dict[Path, int] = {}
        for file in self.files:
            with open_archive_file(file) as parquet_file:
                table = parquet_file.read()
            # An interrupted run of the archiver leaves files that the next one overlaps.
            table = table.filter(pc.field("position") > last_position_by_directory.get(file.parent, 0))
            if not len(table):
                continue
            last_position_by_directory[file.parent] = table["position"][-1].as_py()
            batch = self._convert_table(table, labels)
            min_time, max_time = batch.time.min() - self._tolerance_ms, batch.time.max() + self._tolerance_ms
            candidates = np.flatnonzero(is_unmatched & (rows["time"] >= min_time) & (rows["time"] <= max_time))
            if len(candidates):
                matches = match_fingerprints(batch.build_fingerprints(self._name), rows[candidates], self._tolerance_ms)
                is_unmatched[candidates[matches.rows]] = False
                batch = batch.drop_rows(matches.events)
            yield batch

    def _convert_table(self, table: pa.Table, labels: bool) -> EdgeBatch:
        source, target = encode_texts(table["source"]), encode_texts(table["target"])
        values = np.zeros((len(table), len(self._schema.edge_attributes)), np.int32)
        texts_by_code: dict[int, str] = {}
        for column, attribute in enumerate(self._schema.edge_attributes):
            if attribute.name in self._table.attributes:
                distinct, indices = encode_texts(pc.map_lookup(table["attributes"], attribute.name, "first"))
                texts = distinct.to_pylist()
                codes = encode_attribute(attribute, texts)
                values[:, column] = codes[indices]
                if labels and attribute.kind != "number":
                    texts_by_code |= {code: text for code, text in zip(codes.tolist(), texts, strict=True) if text}
        return EdgeBatch(
            edge_type=self._schema.get_edge_type_index(self._name),
            source=source.hash_ids(self._table.source.type),
            target=target.hash_ids(self._table.target.type),
            time=np.array(table["time"].cast(pa.int64())) if self._table.time else np.full(len(table), NO_TIMESTAMP),
            values=values,
            source_ids=source.to_arrow(),
            target_ids=target.to_arrow(),
            event_ids=table["id"].fill_null("").combine_chunks() if self._table.id else None,
            labels=texts_by_code,
            log_positions=np.array(table["position"]),
        )
