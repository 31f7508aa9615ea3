"""A table's columns, and the quoting and comparison of names."""

import re
from typing import NamedTuple

LIST_TYPES = ("list", "array")
NESTED_TYPES = (*LIST_TYPES, "struct", "map", "union")
JSON_LIST, JSON_OBJECT = JSON_TYPES = ("JSON list", "JSON object")  # Text, in which every value is of that type.


class Column(NamedTuple):
    name: str
    sql: str  # The quoted SQL name. It is positional, since a header may have blank or repeated names.
    type: str  # DuckDB's type name in lower case, or one of JSON_TYPES.


def quote_literal(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def normalise_name(name: str) -> str:
    """Remove case, spaces and separators from a column name, so that `Customer ID` matches `customer_id`."""
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def truncate_text(text: str) -> str:
    """Shorten `text` to fit in a one-line message."""
    return " ".join(text.split())[:40]


def get_container_type(json_types: set[str]) -> str | None:
    """Return the one of JSON_TYPES that values with these results of `json_type` all have, or None."""
    return {"ARRAY": JSON_LIST, "OBJECT": JSON_OBJECT}.get("".join(json_types - {"NULL"}))
