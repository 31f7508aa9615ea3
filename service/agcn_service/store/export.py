"""The logged events of one edge type as an edge file."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from agcn_core.config.root import Config
from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import parse_number
from agcn_core.graph.fingerprints import Fingerprints, get_fingerprint_dtype, match_fingerprints
from agcn_core.graph.schema import Schema
from agcn_core.graph.tombstones import Tombstones
from agcn_core.progress import create_progress_bar
from agcn_core.tables.exported_events import EVENT_COLUMN, find_exported_types, format_event_reference, read_first_line
from agcn_core.tables.files import matches_pattern
from agcn_core.tables.opening import open_source
from agcn_core.tables.table_reader import TableRows, read_table_rows
from agcn_core.tables.writer import get_output_format, write_table
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import read_current_generation
from agcn_service.store.log.entries import Event, decode_change
from agcn_service.store.log.event_batches import EventBatch, get_attribute_texts, group_events_by_type
from agcn_service.store.log.retention import read_export_position, record_export
from agcn_service.store.reader.graph_reader import NOT_LOADED_MESSAGE
from agcn_service.store.replay.replayer import LogReplayer
from agcn_service.store.replay.tombstones import read_tombstones

_BATCH_SIZE = 50_000
# Texts that the reader of a user's delimited file would change or refuse.
_NORMALISED_TEXT = re.compile(r"^[ \xa0{\[]|[ \xa0]\Z|\r|\n |\d[.,]0+\Z|\d[eE]\+\d\d\Z|^(True|TRUE|False|FALSE)\Z")


def export_events(config: Config, url: str, edge: str, file: Path, only_new: bool = False) -> int:
    """Write logged events to `file`. If loads read that file, the rows that it holds already are kept.

    Args:
        config: The configuration, which names the columns.
        url: The store's URL.
        edge: The edge type to export.
        file: The output file.
        only_new: Whether to write only the events since the last export, and not all that the log holds.

    Returns:
        The number of rows in the file.

    Raises:
        AgcnError: If `edge` is unknown, the store is empty, or loads read `file` and it is not an export of `edge`.
    """
    if edge not in config.edges:
        raise AgcnError(f'Unknown edge type "{edge}"; expected one of: {", ".join(sorted(config.edges))}.')
    get_output_format(file)
    exporter = _Exporter(config, edge, file)
    with (
        connect_blocking(url, config.store) as (portal, logs),
        create_progress_bar("Exporting", unit="events") as progress_bar,
    ):
        if (generation := portal.call(read_current_generation, logs.client, logs.keys)) is None:
            raise StoreError(NOT_LOADED_MESSAGE)
        # Every acknowledged event is before the cursor, and every deletion before it is among the overrides.
        until = portal.call(LogReplayer(logs, generation).read_progress).cursor
        tombstones = portal.call(read_tombstones, logs.client, logs.keys)

        def read_log(after: int) -> Iterator[EventBatch]:
            while entries := portal.call(logs.events.read_page, after, until):
                after = entries[-1].position
                changes = [(position, decode_change(payload)) for position, payload in entries]
                for edges in group_events_by_type(exporter.schema, changes, config.get_renames()):
                    if edges.edge_type == exporter.schema.get_edge_type_index(edge):
                        yield _drop_deleted(edges, tombstones)
                progress_bar.update(len(entries))

        names = edge, *config.edges[edge].renamed_from
        start = max(portal.call(read_export_position, logs, name) for name in names) if only_new else 0
        exporter.mark_if_needed(read_log(start))
        row_count = exporter.write(read_log(start), tombstones)
        portal.call(record_export, logs, edge, until)
    return row_count


class _Exporter:
    def __init__(self, config: Config, edge: str, file: Path) -> None:
        self.schema = Schema.from_config(config)
        self._config, self._edge, self._file = config, edge, file
        self._table = config.edges[edge]
        self._is_input = any(
            table.file and matches_pattern(file, table.file, config.file.parent) for table in config.edges.values()
        )
        # Other exports have only the configured columns, so that they can be appended to the user's files.
        self._has_event_column = self._is_input or self._table.where is not None
        self._arrow_schema = self._build_record_batch([], []).schema
        self._row_count = 0

    def mark_if_needed(self, logged: Iterator[EventBatch]) -> None:
        """Add EVENT_COLUMN if delimited text would otherwise be read back with another id or value."""
        if self._has_event_column or get_output_format(self._file) not in (".csv", ".tsv"):
            return
        events = (event for edges in logged for event in edges.events)
        names = [name for name, attribute_type in self._table.attributes.items() if attribute_type != "number"]
        texts = (text for row in events for text in (row.source, row.target, row.id, *map(row.attributes.get, names)))
        if any(isinstance(text, str) and _NORMALISED_TEXT.search(text) for text in texts):
            self._has_event_column = True
            self._arrow_schema = self._build_record_batch([], []).schema

    def write(self, logged: Iterator[EventBatch], tombstones: Tombstones) -> int:
        """Write the file, and return its number of rows."""
        has_earlier_rows = self._is_input and self._file.exists() and self._check_earlier_export()
        edges = self._append_earlier_rows(logged, tombstones) if has_earlier_rows else logged
        write_table(
            pa.RecordBatchReader.from_batches(self._arrow_schema, self._build_record_batches(edges)), self._file
        )
        return self._row_count

    def _check_earlier_export(self) -> bool:
        """Return whether the output file has rows. Raises AgcnError if rewriting it would lose any of its content."""
        if read_first_line(self._file) == b"":
            return False
        with open_source(self._file, self._arrow_schema.names) as source:
            edge_types = find_exported_types(source, self._config)
            has_own_columns = {column.name for column in source.columns} | {EVENT_COLUMN} == {*self._arrow_schema.names}
            if not has_own_columns or edge_types - {"", self._edge, *self._table.renamed_from}:
                raise AgcnError(
                    f'Loads read {self._file}, and it is not an export of "{self._edge}" with the configured columns. '
                    "Export to a new file."
                )
            return bool(source.fetch_first_row("SELECT 1 FROM source LIMIT 1"))

    def _append_earlier_rows(self, logged: Iterator[EventBatch], tombstones: Tombstones) -> Iterator[EventBatch]:
        """Yield `logged`, and then the output file's other rows, which may be the only copy of trimmed events."""
        parts: list[Fingerprints] = [np.empty(0, get_fingerprint_dtype(len(self.schema.edge_attributes)))]
        for edges in logged:
            parts.append(edges.build_fingerprints())
            yield edges
        unmatched = np.concatenate(parts)
        settings = {**dict(FileFormat(decimal="point")), "file": str(self._file.absolute()), "where": None}
        for rows in read_table_rows(self._config, {self._edge: self._table.model_copy(update=settings)}, None):
            for edges in group_events_by_type(self.schema, self._parse_events(rows)):
                kept = _drop_deleted(edges, tombstones)
                matches = match_fingerprints(unmatched, kept.build_fingerprints(), 0)
                unmatched = unmatched[~matches.events]
                yield kept.select(~matches.rows)

    def _parse_events(self, rows: TableRows) -> list[tuple[int, Event]]:
        _, row_batch, fields = rows
        row_count = len(row_batch.row_indices)
        positions = rows.get_log_positions()
        sources, targets = (row_batch.get_texts(field).to_arrow().to_pylist() for field in fields.ids)
        ids = (
            row_batch.get_texts(fields.event_id_or_hidden).to_arrow().to_pylist()
            if fields.event_id_or_hidden
            else [None] * row_count
        )
        columns = {
            name: row_batch.get_array(field, np.nan).tolist()
            if field.field_type == "number"
            else row_batch.get_texts(field).to_arrow().tolist()
            for name, field in fields.attributes.items()
        }
        events = []
        for index, time in enumerate(rows.get_times().tolist()):
            attributes = {name: column[index] for name, column in columns.items()}
            event = Event(self._edge, sources[index], targets[index], time, attributes, ids[index] or None)
            events.append((0 if positions is None else int(positions[index]), event))
        return events

    def _build_record_batches(self, pages: Iterator[EventBatch]) -> Iterator[pa.RecordBatch]:
        events, positions = list[Event](), list[int]()
        for edges in pages:
            events += edges.events
            positions += edges.columns.position.tolist()
            self._row_count += len(edges.events)
            if len(events) >= _BATCH_SIZE:
                yield self._build_record_batch(events, positions)
                events, positions = [], []
        yield self._build_record_batch(events, positions)

    def _build_record_batch(self, events: list[Event], positions: list[int]) -> pa.RecordBatch:
        table = self._table
        columns = {
            table.source.column: pa.array([event.source for event in events], pa.string()),
            table.target.column: pa.array([event.target for event in events], pa.string()),
        }
        if table.time:
            columns[table.time] = pa.array([event.time for event in events], pa.timestamp("ms", "UTC"))
        if table.id:
            columns[table.id] = pa.array([event.id for event in events], pa.string())
        for name, attribute_type in table.attributes.items():
            texts = get_attribute_texts(events, name)
            if attribute_type == "number":
                columns.setdefault(
                    name, pa.array([parse_number(text) for text in texts], pa.float64(), from_pandas=True)
                )
            else:
                columns.setdefault(name, pa.array([text or None for text in texts], pa.string()))
        if self._has_event_column:
            references = [format_event_reference(self._edge, position) for position in positions]
            columns[EVENT_COLUMN] = pa.array(references, pa.string())
        return pa.record_batch(columns)


def _drop_deleted(edges: EventBatch, tombstones: Tombstones) -> EventBatch:
    columns = edges.columns
    return edges.select(~tombstones.find_deleted_edges(columns.source, columns.target, columns.time, columns.position))
