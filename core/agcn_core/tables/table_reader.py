"""Reading the files of edge and node tables as batches of usable rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config
from agcn_core.config.tables import EdgeTable, FileFormat, NodeTable
from agcn_core.errors import AgcnError
from agcn_core.progress import create_progress_bar
from agcn_core.tables.event_archive import get_archive_directory
from agcn_core.tables.exported_events import (
    EVENT_COLUMN,
    find_exported_types,
    is_export_header,
    parse_event_references,
    read_first_line,
)
from agcn_core.tables.files import EmptyFileError, find_matching_files
from agcn_core.tables.opening import open_source
from agcn_core.tables.row_batches import Field, RowBatch, logger, read_row_batches, report_skipped_rows
from agcn_core.tables.source import TableSource
from agcn_core.timestamps import NO_TIMESTAMP

_UNMATCHED_CAUSE = "fail the where condition"


class TableFields(NamedTuple):
    """The columns of one edge or node file, by role."""

    ids: list[Field]
    time: Field | None
    event_id_or_hidden: Field | None  # An edge's event id, or a node's hidden flag.
    attributes: Mapping[str, Field]
    event_reference: Field | None  # Only in a file with exported events.

    def list_required(self) -> list[Field]:
        """Return the fields in which a usable row has a value."""
        return [*self.ids, *filter(None, [self.time])]

    def list_optional(self) -> list[Field]:
        return [*filter(None, [self.event_id_or_hidden, self.event_reference]), *self.attributes.values()]


class TableRows(NamedTuple):
    """A batch of a table's usable rows."""

    name: str  # The edge or node type.
    row_batch: RowBatch
    fields: TableFields

    def get_times(self) -> Int64Array:
        """Return each row's timestamp, which is NO_TIMESTAMP in a table without a time column."""
        if self.fields.time is None:
            return np.full(len(self.row_batch.row_indices), NO_TIMESTAMP)
        return self.row_batch.get_array(self.fields.time)

    def get_log_positions(self) -> Int64Array | None:
        """Return each row's position in the event log, or None if the file has no EVENT_COLUMN."""
        field = self.fields.event_reference
        return None if field is None else parse_event_references(self.row_batch.get_texts(field).to_arrow())[1]


def group_edge_tables(config: Config) -> list[dict[str, EdgeTable]]:
    """Group the edge types that differ only in which rows they select, so that their files are read once."""
    groups = defaultdict[str, dict[str, EdgeTable]](dict)
    for name, table in sorted(config.edges.items()):
        groups[table.model_dump_json(exclude={"where", "renamed_from"})][name] = table
    return [*groups.values()]


def read_table_rows(
    config: Config, tables: Mapping[str, EdgeTable | NodeTable], until: int | None
) -> Iterator[TableRows]:
    """Read the usable rows of tables that share their files, and log the counts of those that are skipped.

    Args:
        config: The configuration, relative to which the files are found.
        tables: By edge or node type: one table, or a group from `group_edge_tables`.
        until: If given, only rows strictly before this time are read.

    Raises:
        AgcnError: If a file is missing or malformed, or a table has no usable row.
    """
    pattern = next(iter(tables.values())).file
    if pattern is None:
        return
    files = find_matching_files(pattern, config.file.parent)
    files = [file for file in files if not file.is_relative_to(get_archive_directory(config))]
    reader = _TableReader(config, tables, has_several_files=len(files) > 1)
    with create_progress_bar(f"Reading {pattern}") as progress_bar:
        for file in files:
            with suppress(*[EmptyFileError] * (len(files) > 1)):
                for rows in reader.read_file(file, progress_bar.update):
                    if rows.fields.time and until is not None:
                        rows.row_batch.keep_rows(rows.get_times() < until)
                    if len(rows.row_batch.row_indices):
                        yield rows
    reader.report_absent_columns()
    reader.report_skipped_rows()


class _TableReader:
    def __init__(self, config: Config, tables: Mapping[str, EdgeTable | NodeTable], has_several_files: bool) -> None:
        self._config, self._tables, self._has_several_files = config, tables, has_several_files
        self._table = table = next(iter(tables.values()))  # For the settings that all of them have.
        self._id_names = [table.source.column, table.target.column] if isinstance(table, EdgeTable) else [table.column]
        # The empty string stands for the rows that are not exported events.
        self._accepted_types = {
            name: {"", name, *member.renamed_from} if isinstance(member, EdgeTable) else {""}
            for name, member in tables.items()
        }
        # A row that one of these edge types selects is not counted as skipped.
        self._other_conditions = {
            name: other.where or "true"
            for name, other in config.edges.items()
            if isinstance(table, EdgeTable) and table.where and name not in tables and _reads_same_rows(table, other)
        }
        self._usable_counts = Counter[str]()
        self._skipped_counts = {name: Counter[str]() for name in tables}
        self._file_count = 0
        self._absent_columns = defaultdict[str, list[AgcnError]](list)

    def read_file(self, file: Path, report_progress: Callable[[int], object]) -> Iterator[TableRows]:
        table = self._table
        expected_columns = [*self._id_names, *filter(None, [table.time]), *table.attributes]
        has_export_header = is_export_header(read_first_line(file) or b"")
        settings: FileFormat = FileFormat() if has_export_header else table
        expected_columns = [EVENT_COLUMN] if has_export_header else expected_columns
        with open_source(file, expected_columns, settings, has_export_header) as source:
            edge_types = find_exported_types(source, self._config)
            names = [name for name, accepted_types in self._accepted_types.items() if edge_types & accepted_types]
            if not names:
                return
            conditions = [*(self._tables[name].where or "true" for name in names), *self._other_conditions.values()]
            source.is_verbatim = False
            if "" not in edge_types:  # The table's settings describe the user's files, and not an export.
                # Text with another header was saved again by a program, which may have reformatted its values.
                source.is_verbatim = has_export_header or source.separator is None
                source.file_format = FileFormat(decimal="point" if source.is_verbatim else None)
                conditions = ["true"] * len(names)
            fields = self._find_fields(source)
            if reference := fields.event_reference:
                conditions = [f"{reference.column.sql}::VARCHAR <> '' OR ({condition}\n)" for condition in conditions]
            for batch in read_row_batches(source, [*fields.list_required(), *fields.list_optional()], conditions):
                report_progress(batch.input_row_count)
                unmatched_count = int(np.count_nonzero(~np.any(batch.matches, axis=0)))
                for index, name in enumerate(names):
                    self._skipped_counts[name][_UNMATCHED_CAUSE] += unmatched_count
                    yield self._drop_unusable_rows(TableRows(name, batch.select_matches(index), fields))
            self._file_count += 1
            for name, error in source.absent_columns.items():
                self._absent_columns[name].append(error)

    def _drop_unusable_rows(self, rows: TableRows) -> TableRows:
        name, batch, fields = rows
        if fields.event_reference:
            row_types, _ = parse_event_references(batch.get_texts(fields.event_reference).to_arrow())
            batch.keep_rows(np.array(pc.is_in(row_types, pa.array(self._accepted_types[name]))))
        self._skipped_counts[name].update(batch.drop_incomplete_rows(fields.list_required()))
        if isinstance(self._table, NodeTable):
            self._skipped_counts[name]["hold the totals"] += batch.drop_total_row(fields.ids[0])
        self._usable_counts[name] += len(batch.row_indices)
        return rows

    def _find_fields(self, source: TableSource) -> TableFields:
        table = self._table
        # A file with a header that lacks an id or the time is probably not a part of this table.
        source.allows_absent_columns = self._has_several_files and source.has_variable_keys
        ids = [Field(source.get_column(name, expands_lists=True), "id") for name in self._id_names]
        time = Field(source.get_column(table.time), "time") if table.time else None
        if isinstance(table, EdgeTable):
            extra = Field(source.get_column(table.id), "id") if table.id else None
        else:
            extra = Field(source.get_column(table.hidden), "flag") if table.hidden else None
        source.allows_absent_columns = self._has_several_files
        attributes = {
            name: Field(source.get_column(name), attribute_type, table.tag_separator)
            for name, attribute_type in table.attributes.items()
        }
        source.allows_absent_columns = self._has_several_files and source.has_variable_keys
        event_column = source.find_column(EVENT_COLUMN)
        return TableFields(ids, time, extra, attributes, event_column and Field(event_column, "category"))

    def report_absent_columns(self) -> None:
        """Log each column that some files lack, and raise AgcnError for one that all of them lack."""
        for name, errors in self._absent_columns.items():
            if len(errors) == self._file_count:
                raise errors[0]
            message = '%s: %d of %d files have no "%s", so it is missing in their rows.'
            logger.info(message, self._table.file, len(errors), self._file_count, name)

    def report_skipped_rows(self) -> None:
        """Log each table's skipped rows, and raise AgcnError for a table that has no others."""
        first_name, *later_names = sorted([*self._tables, *self._other_conditions])
        for name, skipped_counts in self._skipped_counts.items():
            if self._usable_counts[name] and name != first_name:  # Rows that no edge type selects are reported once.
                del skipped_counts[_UNMATCHED_CAUSE]
            label = f"{self._table.file}{f' ({name})' * bool(later_names)}"
            report_skipped_rows(label, self._usable_counts[name] + skipped_counts.total(), skipped_counts)


def _reads_same_rows(table: EdgeTable, other: EdgeTable) -> bool:
    """Return whether the `where` of `other` has a meaning on the rows of `table`."""
    has_same_lists = (other.source.column, other.target.column) == (table.source.column, table.target.column)
    is_same_file = (other.file, other.sheet, other.columns) == (table.file, table.sheet, table.columns)
    return is_same_file and (has_same_lists or "." not in (other.where or ""))
