"""Reading the tables that are passed to a command: pairs to train on or to score, and sources to recommend for."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from agcn_core.arrays import Float32Array, Int32Array, Int64Array, clip_to_float32
from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import PAIR_COLUMNS, Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.graph.batches import Pairs
from agcn_core.graph.content import allocate_context_tokens, encode_context_tokens
from agcn_core.graph.schema import Schema
from agcn_core.tables.csv_escaping import unescape_formulas
from agcn_core.tables.exported_events import read_first_line
from agcn_core.tables.files import find_matching_files
from agcn_core.tables.opening import open_source
from agcn_core.tables.row_batches import (
    Field,
    FieldType,
    RowBatch,
    TextColumn,
    logger,
    read_row_batches,
    report_skipped_rows,
)

_SOURCES_BATCH_SIZE = 10_000
_OPTIONAL_COLUMNS: tuple[tuple[str, FieldType], ...] = (("at", "time"), ("label", "flag"), ("case", "id"))


class PairsTable(NamedTuple):
    """Parsed pairs, and the input table that they came from."""

    pairs: Pairs
    table: pa.Table
    row_indices: Int64Array  # The row of `table` that each pair came from.

    def append_scores(self, scores: ArrayLike) -> pa.Table:
        """Return the input table with the added column `score`.

        An existing `score` column is renamed to `previous_score`.

        Args:
            scores: One score for each pair. Skipped rows get null.
        """
        pair_indices = np.full(self.table.num_rows, -1)
        pair_indices[self.row_indices] = np.arange(len(self.row_indices))
        names = self.table.column_names
        unused_name = "previous_score"
        while unused_name in names:
            unused_name = f"previous_{unused_name}"
        table = self.table.rename_columns([unused_name if name.lower() == "score" else name for name in names])
        score_column = pa.array(np.asarray(scores)).take(pa.array(pair_indices, mask=pair_indices < 0))
        return table.append_column("score", score_column)


@contextmanager
def open_pairs(config: Config, scenario: Scenario, table: Any, baseline: str | None = None) -> Iterator[PairsTable]:
    """Read a table of pairs.

    Args:
        config: The configuration, which defines the edge attributes.
        scenario: Determines the node types, and the columns of the context and of the candidate features.
        table: A path, or a pandas, polars or Arrow table.
        baseline: The name of a column with the user's own scores.

    Raises:
        AgcnError: If a column is missing, a value is invalid, or no row is usable.
    """
    schema = Schema.from_config(config)
    table = _resolve_input(table)
    first_line = read_first_line(table) if isinstance(table, Path) and table.is_file() else None
    is_export = (first_line or b"").replace(b"\t", b",").startswith(",".join(PAIR_COLUMNS).encode())
    is_export &= not (first_line or b"").endswith(b"\r\n")  # A spreadsheet has saved it again.
    with open_source(table, ["source", "target"], is_verbatim=is_export) as source:
        fields = {name: Field(source.get_column(name), "id") for name in ("source", "target")}
        for name, field_type in _OPTIONAL_COLUMNS:
            if column := source.find_column(name):
                fields[name] = Field(column, field_type)
        if baseline:
            fields["baseline"] = Field(source.get_column(baseline), "number")
        separators = {name: edge.tag_separator for edge in config.edges.values() for name in edge.attributes}
        feature_fields = {
            name: Field(column, "number")
            for name in scenario.candidate_features
            if (column := source.find_column(name))
        }
        context_fields = {
            attribute.name: Field(column, attribute.kind, separators[attribute.name])
            for attribute in schema.edge_attributes
            if attribute.name in scenario.context and (column := source.find_column(attribute.name))
        }
        input_table = source.materialise()
        if not len(input_table):
            raise AgcnError(f"{source.name} has no rows.")
        all_fields = [*fields.values(), *context_fields.values(), *feature_fields.values()]
        (batch,) = read_row_batches(source, all_fields, batch_size=len(input_table))
        skipped_counts = batch.drop_incomplete_rows([fields["source"], fields["target"]])
        report_skipped_rows(source.name, batch.input_row_count, skipped_counts)
        contents: dict[str, TextColumn] = {}
        context = batch.encode_attributes(schema.edge_attributes, context_fields, contents=contents)
        pairs = _build_pairs(batch, fields, TASK_TYPES[scenario.task], context)._replace(
            context_tokens=_encode_context_tokens(schema, contents, len(context)),
            features=_encode_features(batch, sorted(scenario.candidate_features), feature_fields),
        )
    if source.separator:
        input_table = pa.table([unescape_formulas(column) for column in input_table.columns], input_table.column_names)
    yield PairsTable(pairs, input_table, batch.row_indices)


def _build_pairs(batch: RowBatch, fields: dict[str, Field], node_types: tuple[str, str], context: Int32Array) -> Pairs:
    # An entirely empty column counts as absent. A partly empty one is an error: those rows would change meaning.
    provided = {name: field for name, field in fields.items() if name == "baseline" or batch.is_present(field).any()}
    for field in provided.values():
        batch.require_values(field)
    arrays = {name: batch.get_array(provided[name]) for name in ("at", "label", "baseline") if name in provided}
    return Pairs(
        source=batch.get_texts(provided["source"]).hash_ids(node_types[0]),
        target=batch.get_texts(provided["target"]).hash_ids(node_types[1]),
        at=arrays.get("at"),
        context=context,
        label=arrays.get("label"),
        case=_encode_cases(batch, provided["case"]) if "case" in provided else None,
        baseline=arrays.get("baseline"),
    )


def _encode_context_tokens(schema: Schema, contents: dict[str, TextColumn], row_count: int) -> Int32Array | None:
    if not contents:
        return None
    tokens = allocate_context_tokens(schema, row_count)
    for index, column in enumerate(schema.edge_content_columns):
        attribute = schema.edge_attributes[column]
        if texts := contents.get(attribute.name):
            tokens[:, index] = encode_context_tokens(attribute.kind, texts.distinct.to_pylist())[texts.indices]
    return tokens


def _encode_features(batch: RowBatch, names: list[str], fields: dict[str, Field]) -> Float32Array | None:
    if not names:
        return None
    numbers = np.full((len(batch.row_indices), len(names)), np.nan)
    for column, name in enumerate(names):
        if name in fields:
            numbers[:, column] = batch.get_array(fields[name], np.nan)
    return clip_to_float32(numbers)


def _encode_cases(batch: RowBatch, field: Field) -> Int64Array:
    return np.array(batch.get_texts(field).to_arrow().dictionary_encode().indices, np.int64)


def read_sources(table: Any) -> Iterator[list[str]]:
    """Read source ids in file order, one batch at a time.

    Args:
        table: A path or a dataframe, with a column `source` or with only one column.

    Raises:
        AgcnError: If there is no such column, or no row is usable.
    """
    skipped_counts = Counter[str]()
    row_count = 0
    with open_source(_resolve_input(table), ["source"]) as source:
        first_column = source.columns[0]
        # A first line of digits is an id, and treating it as a header would lose it.
        use_first_column = len(source.columns) == 1 and not first_column.name.isdigit()
        field = Field(first_column if use_first_column else source.get_column("source"), "id")
        if source.separator and not source.find_column("source"):
            logger.warning('%s: took the first line, "%s", for the header.', source.name, first_column.name)
        for batch in read_row_batches(source, [field], batch_size=_SOURCES_BATCH_SIZE):
            row_count += batch.input_row_count
            skipped_counts.update(batch.drop_incomplete_rows([field]))
            if len(batch.row_indices):
                yield batch.get_texts(field).to_arrow().to_pylist()
    report_skipped_rows(source.name, row_count, skipped_counts)


def _resolve_input(table: Any) -> Any:
    """Resolve a path or a glob to its only file. A dataframe is returned unchanged."""
    if not isinstance(table, str | Path):
        return table
    first_file, *other_files = find_matching_files(table)
    if other_files:
        raise AgcnError(f"{table} matches {1 + len(other_files)} files; pass one file at a time.")
    return first_file
