"""Inferring from an item file's column whether it is a category, a number, tags or a text."""

from typing import NamedTuple

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_core.config.tables import TAG_SEPARATOR
from agcn_core.graph.content import MAX_CONTENT_LENGTH
from agcn_core.scaffold.column_inference import (
    AGGREGATE_WORDS,
    ColumnDecision,
    ColumnProfile,
    infer_numeric_type,
    profile_column,
    split_words,
)
from agcn_core.tables import parsing
from agcn_core.tables.columns import JSON_LIST, LIST_TYPES, Column, quote_literal
from agcn_core.tables.source import TableSource

_TAG_SEPARATORS = (TAG_SEPARATOR, ";", ",")
_TAG_WORDS = {"tags", "genres", "categories", "labels", "keywords", "properties", "topics"}
_TEXT_WORDS = {"title", "description", "summary", "text", "caption"}
_MIN_SPLIT_SHARE = 0.1  # Of the values, that hold a separator.


class _TextShares(NamedTuple):
    """Shares of the values that are not empty."""

    lists: float
    phrases: float  # Of several words.
    urls: float


def infer_item_attribute_type(source: TableSource, column: Column) -> ColumnDecision:
    """Decide the type of `column`, in a table that has about one row for each item."""
    if column.type in (*LIST_TYPES, JSON_LIST):
        text = f"to_json({column.sql})::VARCHAR" if column.type in LIST_TYPES else column.sql
        if source.fetch_first_row(f"SELECT 1 FROM source WHERE {text} LIKE '[{{%' LIMIT 1"):
            return ColumnDecision(None, f"it holds a list of objects; add a key of theirs as tags: {column.name}.KEY")
        return ColumnDecision("tags", "a list in each row")
    if isinstance(profile := profile_column(source, column), ColumnDecision):
        return profile
    name_words = split_words(column.name)
    if name_words & AGGREGATE_WORDS:
        return ColumnDecision(None, "by its name it sums up all events, so it would leak the future")
    reason = f"{profile.distinct_count:,} values"
    if profile.median is not None:
        if (attribute_type := infer_numeric_type(profile, name_words)) == "number":
            return ColumnDecision(attribute_type, reason)
    elif decision := _infer_content_type(source, column, profile, name_words):
        return decision
    if profile.distinct_count > 0.95 * profile.non_empty_count:
        return ColumnDecision(None, "nearly every item has its own value; add it as a text to get it with `fields`")
    return ColumnDecision("category", reason)


def _infer_content_type(
    source: TableSource, column: Column, profile: ColumnProfile, name_words: set[str]
) -> ColumnDecision | None:
    cells = f"(SELECT {parsing.build_text_sql(column)} AS cell FROM source WHERE cell <> '')"
    shares = _TextShares(
        *source.fetch_first_row(
            f"""SELECT avg((cell LIKE '[%]')::INT), avg((cell LIKE '% %')::INT), avg((cell LIKE 'http%://%')::INT)
            FROM {cells}"""
        )
    )
    if shares.lists > 0.5:
        return ColumnDecision("tags", "a list in each row")
    if profile.max_length > MAX_CONTENT_LENGTH:
        return ColumnDecision(None, f"a value has more than {MAX_CONTENT_LENGTH:,} characters")
    if shares.urls > 0.5:
        return ColumnDecision(None, "it holds URLs; add it as a text to get it with `fields`")
    if not name_words & _TEXT_WORDS:
        # A comma or a semicolon is as likely to be in a name, such as "Paris, France", unless the column's name tells.
        for separator in _TAG_SEPARATORS if name_words & _TAG_WORDS else _TAG_SEPARATORS[:1]:
            (share,) = source.fetch_first_row(
                f"SELECT avg(contains(cell, {quote_literal(separator)})::INT) FROM {cells}"
            )
            if share >= _MIN_SPLIT_SHARE:
                return ColumnDecision("tags", f'split on "{separator}"', tag_separator=separator)
    is_free_text = shares.phrases > 0.5 and profile.distinct_count > 0.5 * profile.non_empty_count
    if name_words & _TEXT_WORDS or is_free_text or profile.max_length > MAX_TEXT_LENGTH:
        return ColumnDecision("text", "its words are matched")
    return None
