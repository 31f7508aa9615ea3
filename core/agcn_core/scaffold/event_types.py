"""Finding a log's column of event types, such as click, cart and buy, and naming and weighing its values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agcn_core.scaffold.column_inference import split_words
from agcn_core.tables import parsing
from agcn_core.tables.columns import JSON_TYPES, NESTED_TYPES, Column, normalise_name, quote_literal
from agcn_core.tables.source import TableSource

MAX_EVENT_TYPES = 16
_MAX_DISTINCT_VALUES = 200
_COLUMN_NAME = re.compile(r"(event|action|behaviou?r|interaction)(type|name)?|seaction")
# By the start of a word, in order of precedence: the weight of such events in `edge_weights`, or 0 to leave them out.
_WEIGHTS = (
    (0, ("remov", "refund", "return", "cancel", "impression", "dislike", "delet", "promotion")),
    (3, ("begin", "start", "checkout")),
    (10, ("buy", "bought", "purchas", "order", "transaction", "sale", "paid")),
    (3, ("cart", "basket", "add", "wish", "fav", "like", "collect")),
    (0, ("list",)),
    (1, ("click", "view", "select", "pv", "detail", "play", "read", "watch", "visit", "pageview")),
)


class EventType(NamedTuple):
    name: str  # Of the edge type.
    value: str
    row_count: int
    weight: int | None  # None if its name does not say.


def get_weight(value: str) -> int | None:
    """Return the weight that the words of an event type suggest, or None."""
    words = split_words(value)
    return next((weight for weight, stems in _WEIGHTS if any(word.startswith(stems) for word in words)), None)


def count_event_values(source: TableSource, column: Column, id_columns: Sequence[Column]) -> Counter[str]:
    """Count the most frequent values of `column`, in the rows that have both ids."""
    cell = parsing.build_text_sql(column) if source.separator else f"{column.sql}::VARCHAR"
    has_ids = parsing.build_has_ids_sql(id_columns)
    is_not_header = f"{cell} <> {quote_literal(column.name)} OR NOT {source.separator is not None}"
    query = f"""SELECT {cell}, count(*) FROM source WHERE {cell} <> '' AND ({is_not_header}) AND {has_ids}
        GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_MAX_DISTINCT_VALUES + 1}"""
    return Counter(dict(source.connection.sql(query).fetchall()))


def find_event_column(source: TableSource, id_columns: Sequence[Column]) -> Column | None:
    """Return the column whose values, or else whose name, says that it holds event types."""
    best_column, best_score = None, 0.0
    for column in source.columns:
        if column in id_columns or column.type in (*NESTED_TYPES, *JSON_TYPES):
            continue
        is_named = bool(_COLUMN_NAME.fullmatch(normalise_name(column.name)))
        if is_named or column.type in ("varchar", "enum"):
            counts = count_event_values(source, column, id_columns)
            known = [value for value in counts if get_weight(value) is not None]
            known_share = sum(counts[value] for value in known) / (counts.total() or 1)
            # An order's status, such as paid or refunded, has only one positive weight.
            has_several_weights = len({*map(get_weight, known)} - {0}) > 1
            score = is_named + known_share * ((known_share > 0.8 and has_several_weights) or is_named)
            if 0 < len(counts) <= _MAX_DISTINCT_VALUES and score > best_score:
                best_column, best_score = column, score
    return best_column


def build_event_types(column_name: str, counts: Mapping[str, int]) -> list[EventType]:
    """Return up to MAX_EVENT_TYPES types, the most frequent first. Rare ones with a weight are kept before others."""
    ranked = sorted(counts, key=lambda value: (not get_weight(value), -counts[value], value))[:MAX_EVENT_TYPES]
    event_types: dict[str, EventType] = {}
    for value in sorted(ranked, key=lambda value: -counts[value]):
        text = value if re.search(r"[^\W\d_]", value) else f"{column_name} {value}"
        name = re.sub(r"\W+", "_", text.lower()).strip("_")[:56] or "event"
        name = f"{name}_{len(event_types) + 1}" if name in event_types or name == "null" else name
        event_types[name] = EventType(name, value, counts[value], get_weight(value))
    return [*event_types.values()]
