"""Generating a first `agcn.yaml` for a log, with the reason for each setting."""

import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.base import MAX_ATTRIBUTES
from agcn_core.config.tables import TAG_SEPARATOR, FileFormat
from agcn_core.errors import AgcnError
from agcn_core.scaffold.column_inference import ColumnDecision, infer_attribute_type
from agcn_core.scaffold.edge_section import build_edge_tables, build_quantity_condition, build_targets
from agcn_core.scaffold.event_types import (
    EventType,
    build_event_types,
    count_event_values,
    find_event_column,
)
from agcn_core.scaffold.item_columns import infer_item_attribute_type
from agcn_core.scaffold.yaml_text import ConfigFragment, format_yaml
from agcn_core.tables.columns import Column, normalise_name
from agcn_core.tables.files import EmptyFileError, find_matching_files
from agcn_core.tables.opening import open_source
from agcn_core.tables.parsing import AmbiguityError, build_has_ids_sql
from agcn_core.tables.row_batches import Field, read_row_batches
from agcn_core.tables.source import TableSource

SAMPLE_ROWS = 1_000_000
_MAX_INSPECTED_FILES = 100
_MIN_REPEAT_SHARE = 0.1  # From this share of repeated (user, item) pairs, exclude_seen is false.
_EDGE_ATTRIBUTES_COMMENT = "A category is matched between edges, such as the same basket. A number has a size."
_ITEM_ATTRIBUTES_COMMENT = "The model reads them all. Filters and rules use categories, numbers and tags."

_TEMPLATE = """\
# Paths are relative to this file. Next: agcn train feed, and then agcn serve.
edges:
{edges}
{nodes}
scenarios:
  feed:  # Items for a user.
    task: u2i
    model: models/feed
{feed_target}    exclude_seen: {exclude_seen}  # {repeats}
    # context: []  # Attributes that are known when a request is made, such as the query.
  similar:  # Items for an item.
    task: i2i
    model: models/similar
{similar_target}    exclude_seen: {exclude_seen}
"""


class GeneratedConfig(NamedTuple):
    text: str  # The contents of agcn.yaml.
    notes: list[str]  # Lines to print for the user.


def generate_config(
    file: Path,
    user: str,
    item: str,
    time: str | None,
    config_file: Path,
    file_format: FileFormat | None = None,
    items_file: Path | None = None,
    event: str | None = None,
) -> GeneratedConfig:
    """Generate a configuration from a sample of a log. No file is written.

    Args:
        file: The log. Of several files, the first that has the ids is inspected, and others only for event types.
        user: The name of the user id column.
        item: The name of the item id column.
        time: The name of the time column, if there is one.
        config_file: The configuration's path, to which `file` is made relative.
        file_format: Settings for a file that cannot be read without them.
        items_file: A table of the items' attributes. Its id column is named `item`, or "id", or is the first.
        event: The name of the column of event types. By default it is detected.

    Returns:
        The YAML text, and notes that explain it.

    Raises:
        AgcnError: If the file cannot be read, a column is missing or named twice, or no row has both ids.
    """
    file_format = file_format or FileFormat()
    expected_columns = [user, item, *filter(None, [time])]
    files = find_matching_files(file)
    with ExitStack() as stack:
        source, id_columns = _open_first_file(stack, files, expected_columns, file_format)
        time_column = source.get_column(time) if time else None
        if id_columns[0] == id_columns[1] or time_column in id_columns:
            raise AgcnError("The user, the item and the time must be different columns.")
        lines = [
            _format_file_setting(file, config_file),
            *(f"{key}: {format_yaml(value)}" for key, value in file_format.model_dump(exclude_defaults=True).items()),
            f"source: {{type: user, column: {format_yaml(id_columns[0].name)}}}",
            f"target: {{type: item, column: {format_yaml(id_columns[1].name)}}}",
        ]
        time_lines, time_notes = _build_time_setting(source, id_columns, time_column)
        # Of nested values, those beside the item, such as its price, are the likely attributes.
        source.columns += [source.get_column(path) for path in source.list_sibling_paths(id_columns[1])]
        event_column = source.get_column(event) if event else None
        notes, repeat_share = _summarise_rows(source, id_columns)
        source.filter_rows(build_has_ids_sql(id_columns))
        event_column = event_column or find_event_column(source, id_columns)
        event_types = _read_event_types(files, expected_columns, file_format, event_column) if event_column else []
        decisions = _decide_columns(
            source,
            [*id_columns, time_column, event_column],
            lambda column: infer_attribute_type(source, column, *id_columns),
        )
        node_lines, node_notes = (
            _build_item_table(items_file, config_file, source, id_columns[1]) if items_file else ([], [])
        )
    exclude_seen = str(repeat_share < _MIN_REPEAT_SHARE).lower()
    repeat_summary = f"{repeat_share:.0%} of the rows repeat a user and an item"
    condition, where_notes = build_quantity_condition(decisions)
    settings = [*lines, *time_lines, *_format_attributes(decisions, _EDGE_ATTRIBUTES_COMMENT)]
    edge_lines, event_notes = build_edge_tables(settings, condition, event_column, event_types)
    feed_target, similar_target = build_targets(event_types)
    notes += [
        *event_notes,
        *where_notes,
        *_describe_decisions("Attributes", decisions),
        *node_notes,
        f"{repeat_summary}, so exclude_seen is {exclude_seen}.",
        *time_notes,
    ]
    text = _TEMPLATE.format(
        edges="\n".join(edge_lines),
        feed_target=feed_target,
        similar_target=similar_target,
        nodes="".join(f"{line}\n" for line in node_lines),
        exclude_seen=exclude_seen,
        repeats=f"{repeat_summary}.",
    )
    return GeneratedConfig(text, notes)


def _open_first_file(
    stack: ExitStack, files: list[Path], expected_columns: list[str], file_format: FileFormat
) -> tuple[TableSource, list[Column]]:
    """Open, on `stack`, the first of `files` that has rows and the two id columns that begin `expected_columns`."""
    errors = []
    for file in files[:_MAX_INSPECTED_FILES]:
        try:
            with ExitStack() as file_stack:
                source = file_stack.enter_context(open_source(file, expected_columns, file_format))
                id_columns = [source.get_column(name, expands_lists=True) for name in expected_columns[:2]]
                if len(files) == 1 or source.fetch_first_row(f"FROM source WHERE {id_columns[1].sql} NOT NULL LIMIT 1"):
                    stack.push(file_stack.pop_all())
                    return source, id_columns
                raise EmptyFileError(file.name)
        except AgcnError as error:
            errors.append(error)
    raise min(errors, key=lambda error: isinstance(error, EmptyFileError))


def _read_event_types(
    files: list[Path], expected_columns: list[str], file_format: FileFormat, column: Column
) -> list[EventType]:
    """Count the values of `column` in files from all parts of the log, which may be partitioned by them."""
    counts = Counter[str]()
    for file in files[:: math.ceil(len(files) / _MAX_INSPECTED_FILES)]:
        with suppress(EmptyFileError), open_source(file, expected_columns, file_format) as source:
            source.allows_absent_columns = True
            id_columns = [source.get_column(name, expands_lists=True) for name in expected_columns[:2]]
            counts += count_event_values(source, source.get_column(column.name), id_columns)
    return build_event_types(column.name, counts)


def _format_file_setting(file: Path, config_file: Path) -> str:
    return f"file: {format_yaml(os.path.relpath(file.expanduser(), config_file.parent.resolve()))}"


def _describe_decisions(title: str, decisions: list[tuple[str, ColumnDecision]]) -> list[str]:
    included = ", ".join(
        f"{format_yaml(name)} ({decision.attribute_type})" for name, decision in decisions if decision.attribute_type
    )
    exclusions = (_format_exclusion(name, decision) for name, decision in decisions if not decision.attribute_type)
    return [f"{title}: {included or 'none'}.", *exclusions]


def _read_item_keys(source: TableSource, column: Column) -> Int64Array:
    """Return the distinct keys in the materialised rows of `source`."""
    field = Field(column, "id")
    batch = next(read_row_batches(source, [field], batch_size=SAMPLE_ROWS), None)
    if batch is None:
        return np.empty(0, np.int64)
    batch.drop_incomplete_rows([field])
    return np.unique(batch.get_texts(field).hash_ids("item"))


def _build_item_table(file: Path, config_file: Path, log: TableSource, log_column: Column) -> ConfigFragment:
    """Return the `nodes` section for the items of `log`, whose ids are in `log_column`."""
    logged_keys = _read_item_keys(log, log_column)
    with open_source(find_matching_files(file)[0], [log_column.name.rpartition(".")[2]], FileFormat()) as source:
        source.materialise(SAMPLE_ROWS)
        names = log_column.name, log_column.name.rpartition(".")[2], "id"
        id_column = next(filter(None, map(source.find_column, names)), source.columns[0])
        known_count = np.isin(logged_keys, _read_item_keys(source, id_column)).sum()
        if not known_count:
            raise AgcnError(
                f"{source.name} has none of the log's items in {id_column.name}; name its id column {log_column.name}."
            )
        source.connection.execute("RESET threads")
        decisions = _decide_columns(source, [id_column], lambda column: infer_item_attribute_type(source, column))
    separator = next((decision.tag_separator for _, decision in decisions if decision.tag_separator), TAG_SEPARATOR)
    clash = ColumnDecision(None, "its tags have another separator than the table's")
    decisions = [
        (name, decision if decision.tag_separator in (None, separator) else clash) for name, decision in decisions
    ]
    lines = [
        _format_file_setting(file, config_file),
        f"column: {format_yaml(id_column.name)}",
        *[f"tag_separator: {format_yaml(separator)}"] * (separator != TAG_SEPARATOR),
        *_format_attributes(decisions, _ITEM_ATTRIBUTES_COMMENT),
    ]
    coverage = f"{source.name} has {known_count:,} of the log's {len(logged_keys):,} items."
    return ConfigFragment(
        ["", "nodes:", "  item:", *(f"    {line}" for line in lines)],
        [coverage, *_describe_decisions("Item attributes", decisions)],
    )


def _build_time_setting(source: TableSource, id_columns: list[Column], column: Column | None) -> ConfigFragment:
    """Return the `time` setting, after checking that the whole column parses."""
    if column is None:
        return ConfigFragment([], ["Without --time, the model learns nothing of what is recent or trending."])
    line = f"time: {format_yaml(column.name)}"
    fields = [*(Field(id_column, "id") for id_column in id_columns), Field(column, "time")]
    try:
        for batch in read_row_batches(source, fields):
            batch.drop_incomplete_rows(fields)
    except AmbiguityError as error:
        return ConfigFragment([line, f"# time_format:  # Needed. {error}"], [f"Edit the file first. {error}"])
    return ConfigFragment([line], [])


def _summarise_rows(source: TableSource, id_columns: list[Column]) -> tuple[list[str], float]:
    """Return notes on the first SAMPLE_ROWS rows, and the share of them that repeat a (user, item) pair."""
    row_count = len(source.materialise(SAMPLE_ROWS))
    fields = [Field(id_column, "id") for id_column in id_columns]
    skipped_counts = Counter[str]()
    pair_hashes = np.empty(0, np.int64)
    for batch in read_row_batches(source, fields, batch_size=SAMPLE_ROWS):
        skipped_counts.update(batch.drop_incomplete_rows(fields))
        pair_hashes = batch.get_texts(fields[0]).hash_ids("user") ^ batch.get_texts(fields[1]).hash_ids("item")
    if not len(pair_hashes):
        raise AgcnError(f"{source.name} has no row with both {id_columns[0].name} and {id_columns[1].name}.")
    source.connection.execute("RESET threads")
    (duplicate_count,) = source.fetch_first_row(f"SELECT {row_count} - count(*) FROM (SELECT DISTINCT * FROM source)")
    notes = [f"Read {'the first ' * (row_count == SAMPLE_ROWS)}{row_count:,} rows of {source.name}."]
    for cause, count in skipped_counts.items():
        if count:
            notes.append(f"{count:,} rows ({count / row_count:.0%}) {cause}, and are skipped.")
    if duplicate_count:
        notes.append(f"{duplicate_count:,} rows are copies of another row. Each counts as an event.")
    return notes, 1 - len(np.unique(pair_hashes)) / len(pair_hashes)


def _decide_columns(
    source: TableSource, skipped_columns: list[Column | None], infer_type: Callable[[Column], ColumnDecision]
) -> list[tuple[str, ColumnDecision]]:
    name_counts = Counter(normalise_name(column.name) for column in source.columns)
    decisions: list[tuple[str, ColumnDecision]] = []
    for column in source.columns:
        if any(skipped and skipped.name == column.name for skipped in skipped_columns):
            continue
        if not column.name or name_counts[normalise_name(column.name)] > 1:
            decision = ColumnDecision(None, "it has no name of its own")
        elif sum(decision.attribute_type is not None for _, decision in decisions) == MAX_ATTRIBUTES:
            decision = ColumnDecision(None, f"{MAX_ATTRIBUTES} attributes are the limit")
        else:
            decision = infer_type(column)
        decisions.append((column.name, decision))
    return decisions


def _format_attributes(decisions: list[tuple[str, ColumnDecision]], comment: str) -> list[str]:
    included = [
        f"  {format_yaml(name)}: {decision.attribute_type}  # {decision.reason}"
        for name, decision in decisions
        if decision.attribute_type
    ]
    return [
        f"attributes:  # {comment}",
        *included,
        *(f"  # {_format_exclusion(name, decision)}" for name, decision in decisions if not decision.attribute_type),
    ]


def _format_exclusion(name: str, decision: ColumnDecision) -> str:
    return " ".join(f"Left out {format_yaml(name)}: {decision.reason}.".split())
