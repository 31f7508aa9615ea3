"""The `edges` section of a generated `agcn.yaml`, and what its scenarios predict."""

from functools import cache

import duckdb

from agcn_core.scaffold.column_inference import ColumnDecision
from agcn_core.scaffold.event_types import (
    MAX_EVENT_TYPES,
    EventType,
)
from agcn_core.scaffold.yaml_text import ConfigFragment, format_yaml
from agcn_core.tables.columns import Column, quote_identifier, quote_literal


def _format_sql_name(name: str) -> str:
    return name if name.isidentifier() and name.lower() not in _list_keywords() else quote_identifier(name)


@cache
def _list_keywords() -> set[str]:
    with duckdb.connect() as connection:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        return {name for (name,) in connection.sql(query).fetchall()}


def build_edge_tables(
    settings: list[str], condition: str | None, event_column: Column | None, event_types: list[EventType]
) -> ConfigFragment:
    """Return one edge type, or one for each of `event_types`. The later ones inherit the first one's `settings`."""
    if not (event_column and event_types):
        table = [f"where: {format_yaml(condition)}", *settings] if condition else settings
        lines = ["  click:  # The name of this edge type in /v1/events.", *(f"    {line}" for line in table)]
        return ConfigFragment(lines, [])
    lines = []
    for index, event_type in enumerate(event_types):
        where = f"{_format_sql_name(event_column.name)} = {quote_literal(event_type.value)}"
        lines.append(f"  {format_yaml(event_type.name)}:" + ("" if index else " &log  # Its name in /v1/events."))
        table = [f"where: {format_yaml(' AND '.join(filter(None, [where, condition])))}"]
        lines += [f"    {line}" for line in (["<<: *log", *table] if index else [*table, *settings])]
    listed = ", ".join(f"{event_type.name} ({event_type.row_count:,})" for event_type in event_types)
    note = f"{format_yaml(event_column.name)} holds event types, so each is an edge type: {listed}."
    if len(event_types) == MAX_EVENT_TYPES:
        note += f" Any beyond these {MAX_EVENT_TYPES} are left out."
    return ConfigFragment(lines, [note])


def build_targets(event_types: list[EventType]) -> tuple[str, str]:
    """Return the lines that tell the two scenarios which of several edge types to predict."""
    if len(event_types) < 2:
        return "", ""
    weighted = [event_type for event_type in event_types if event_type.weight]
    edge = f"    edge: {format_yaml((weighted or event_types)[0].name)}  # The edge type to predict.\n"
    if len(weighted) < 2:
        return edge, edge
    weights = ", ".join(f"{format_yaml(event_type.name)}: {event_type.weight}" for event_type in weighted)
    return f"    edge_weights: {{{weights}}}  # What the model optimises. They are guessed from the names.\n", edge


def build_quantity_condition(decisions: list[tuple[str, ColumnDecision]]) -> tuple[str | None, list[str]]:
    """Return a condition that drops cancellations, if a quantity column has negative values, and a note on it."""
    for name, decision in decisions:
        if decision.cancellation_count:
            condition = (
                f"coalesce({_format_sql_name(name)}, 1) > 0" if decision.has_gaps else f"{_format_sql_name(name)} > 0"
            )
            rows = f"{decision.cancellation_count:,} rows"
            reason = f"{rows} have a negative {format_yaml(name)}, as returns and cancellations do"
            return condition, [f'{reason}. The condition "{condition}" in where drops them; delete it to keep them.']
    return None, []
