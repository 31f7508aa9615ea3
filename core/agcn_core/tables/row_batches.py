"""Converting a table's rows to validated arrays: ids, times, flags and encoded attribute values."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.background import iterate_ahead
from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_core.config.tables import CONTENT_TYPES, TAG_SEPARATOR
from agcn_core.errors import AgcnError
from agcn_core.graph.content import MAX_CONTENT_LENGTH, format_tags
from agcn_core.graph.encoding import encode_categories, encode_numbers, format_category, hash_node_ids
from agcn_core.graph.schema import Attribute
from agcn_core.tables import parsing
from agcn_core.tables.columns import (
    JSON_LIST,
    JSON_TYPES,
    LIST_TYPES,
    NESTED_TYPES,
    Column,
    quote_literal,
    truncate_text,
)
from agcn_core.tables.csv_escaping import unescape_formulas
from agcn_core.tables.source import ROW_NUMBER, TableSource
from agcn_core.tables.time_columns import build_time_sql, explain_unparsed_time
from agcn_core.tables.where_clause import build_filter_query

BATCH_ROWS = 500_000
FieldType = Literal["id", "category", "number", "tags", "text", "time", "flag"]
Mask = NDArray[np.bool_]
logger = logging.getLogger("agcn")

_READER_BATCH_ROWS = 16_384
# Ids that may have lost digits: more than a float holds, or a spreadsheet's 1.23457E+18.
_ROUNDED_ID_PATTERNS = {"float": r"^-?\d{8,}$", "double": r"^-?\d{16,}$", "varchar": r"^-?\d([.,]\d+)?[eE]\+\d\d$"}
# Ids that may be an export's null marker, or a number with a fraction or with thousands separators.
_SUSPICIOUS_ID_PATTERN = r"^(NULL|null|NaN|nan|None|undefined|\\N|#N/A|\d+\.0|\d{1,3}(\pZ\d{3}|[,.]\d{3}){1,2})$"
# Lists of strings or of numbers, as JSON and pandas write them.
_LIST_PATTERN = r"""^\[\s*(["'].*["']|[\d.]+(, ?[\d.]+)+)\s*\]$"""
_OBJECT_PATTERN = r"""^\[?\s*\{\s*["'].*["']\s*:.*\}\s*\]?$"""
_NESTED_ID_PATTERN = rf"{_LIST_PATTERN}|{_OBJECT_PATTERN}|^\[[\d ]*\]$"  # Also [], [7], and numpy's [7 8].
_WHOLE_NUMBER_PATTERN, _ZERO_FRACTION_PATTERN = r"-?(?:0|[1-9]\d*)", r"(?:\.0+|,00?)$"
# The label of a spreadsheet's last row of sums, and what its other cells may hold.
_TOTAL_PATTERN, _SUM_PATTERN = r"(?i)^(grand )?(totals?|sum)( ?:)?$", r"^[-+\d.,\s]*$"
_LIST_REMEDY = "; declare the attribute as tags"
_EXPECTED_VALUES = {"number": "a number", "flag": "0, 1, true, false, yes or no", "time": "a time"}


class Field(NamedTuple):
    """A column, and the type that it is parsed as."""

    column: Column
    field_type: FieldType
    tag_separator: str = TAG_SEPARATOR


class TextColumn(NamedTuple):
    """A dictionary-encoded column of ids or categories. A missing value is the empty string."""

    distinct: pa.Array
    indices: NDArray[np.int32]  # Each row's index in `distinct`.

    def to_arrow(self) -> pa.Array:
        """Return each row's text."""
        return self.distinct.take(self.indices)

    def hash_ids(self, node_type: str) -> Int64Array:
        """Return each row's node key, for nodes of `node_type`."""
        return hash_node_ids(node_type, self.distinct.to_pylist())[self.indices]


class RowBatch:
    """A batch of rows. Values are validated on access, and only in the rows that have not been dropped."""

    def __init__(self, source: TableSource, fields: Sequence[Field], batch: pa.RecordBatch) -> None:
        self.source = source
        self.input_row_count = batch.num_rows
        self.row_indices: Int64Array = np.arange(batch.num_rows)  # The indices of the remaining rows.
        # For each condition of `read_row_batches`, the rows that meet it.
        self.matches = [_to_mask(batch[name]) for name in batch.schema.names if name.startswith("#match")]
        self._row_numbers = batch["input_row"]
        self._values: dict[Field, pa.Array] = {}
        self._unparsed: dict[Field, pa.Array] = {}  # The text of each value that failed to parse; null elsewhere.
        self._text_columns: dict[Field, TextColumn] = {}
        for index, field in enumerate(fields):
            if field.field_type in _EXPECTED_VALUES:
                self._values[field] = batch[f"value{index}"]
                self._unparsed[field] = batch[f"unparsed{index}"]
            else:
                self._text_columns[field] = _build_text_column(source, field, batch[f"value{index}"])

    def select_matches(self, condition_index: int) -> "RowBatch":
        """Return a batch that shares these values, and has only the rows that meet one condition."""
        selection = copy.copy(self)
        selection.row_indices = np.flatnonzero(self.matches[condition_index])
        return selection

    def keep_rows(self, mask: Mask) -> int:
        """Drop the remaining rows where `mask` is false, and return their number."""
        self.row_indices = self.row_indices[mask]
        return len(mask) - len(self.row_indices)

    def is_present(self, field: Field) -> Mask:
        """Return whether each remaining row has a value in `field`."""
        if field in self._text_columns:
            distinct, indices = self._text_columns[field]
            return _to_mask(pc.not_equal(distinct, ""))[indices[self.row_indices]]
        return _to_mask(self._get_validated_values(field).is_valid())

    def drop_incomplete_rows(self, fields: Sequence[Field]) -> dict[str, int]:
        """Drop repeated headers, and the rows that lack a value in one of `fields`.

        Returns:
            The number of dropped rows for each cause.
        """
        # Concatenated files repeat their header.
        header_matches = []
        for field in fields:
            if field.field_type == "id":
                distinct, indices = self._text_columns[field]
                header_matches.append(_to_mask(pc.equal(distinct, field.column.name))[indices[self.row_indices]])
        skipped_counts = {"repeat the header": self.keep_rows(~np.all(header_matches, axis=0))}
        for field in dict.fromkeys(fields):
            skipped_counts[f"have no {field.column.name}"] = self.keep_rows(self.is_present(field))
        return skipped_counts

    def drop_total_row(self, id_field: Field) -> int:
        """Drop the last row if it is a spreadsheet's sums: "Total" for an id, and no other text. Return 0 or 1."""
        rows = self.row_indices[-1:]
        if not (len(rows) and self.source.separator):
            return 0
        for field, (distinct, indices) in self._text_columns.items():
            if not re.match(_TOTAL_PATTERN if field == id_field else _SUM_PATTERN, distinct[indices[rows[0]]].as_py()):
                return 0
        return self.keep_rows(self.row_indices != rows[0])

    def require_values(self, field: Field) -> None:
        """Raise AgcnError if a remaining row has no value in `field`."""
        self._reject_rows(~self.is_present(field), f"{field.column.name} is empty")

    def get_texts(self, field: Field) -> TextColumn:
        """Return the remaining rows' values of an id, a category, tags or a text. Tags are in their stored form.

        Raises:
            AgcnError: If a value is too long, or an id was saved as a rounded number.
        """
        distinct, indices = self._text_columns[field]
        indices = indices[self.row_indices]
        is_used = np.bincount(indices, minlength=len(distinct)) > 0
        texts = TextColumn(distinct.filter(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[indices])
        if field.field_type == "tags":
            return self._format_tags(field, texts)
        max_length = MAX_CONTENT_LENGTH if field.field_type == "text" else MAX_TEXT_LENGTH
        is_too_long = _to_mask(pc.greater(pc.utf8_length(texts.distinct), max_length))
        self._reject_rows(
            is_too_long[texts.indices], f"{field.column.name} is longer than the limit of {max_length} characters"
        )
        if field.field_type == "id" and not self.source.is_verbatim:
            self._validate_ids(field.column, texts)
        return texts

    def _format_tags(self, field: Field, texts: TextColumn) -> TextColumn:
        formatted = []
        for index, text in enumerate(texts.distinct.to_pylist()):
            try:
                formatted.append(format_tags(text, field.tag_separator))
            except ValueError as error:
                self._reject_rows(texts.indices == index, f"{field.column.name} {error}")
        return TextColumn(pa.array(formatted, pa.string()), texts.indices)

    def _validate_categories(self, column: Column, texts: TextColumn) -> None:
        is_list = _to_mask(pc.match_substring_regex(texts.distinct, _LIST_PATTERN))
        self._reject_rows(is_list[texts.indices], f"{column.name} holds a list{_LIST_REMEDY}")
        joined = texts.distinct.filter(pc.match_substring(texts.distinct, TAG_SEPARATOR))
        parts = pc.split_pattern(joined, TAG_SEPARATOR).flatten()
        # Most values have the separator, or a part of one is also a whole value, as "Drama" is beside "Comedy|Drama".
        has_tags = 2 * len(joined) > len(texts.distinct) or pc.is_in(texts.distinct, parts).true_count > 0
        if has_tags and column not in self.source.warned_columns:
            self.source.warned_columns.add(column)
            logger.warning(
                "%s: each value of %s is one category; to split it, declare it as tags.", self.source.name, column.name
            )

    def _validate_ids(self, column: Column, ids: TextColumn) -> None:
        rounded = pc.match_substring_regex(
            ids.distinct, _ROUNDED_ID_PATTERNS.get(column.type, _ROUNDED_ID_PATTERNS["varchar"])
        )
        self._reject_rows(
            _to_mask(rounded)[ids.indices], f"{column.name} was saved as a rounded number; export ids as text"
        )
        is_nested = _to_mask(pc.match_substring_regex(ids.distinct, _NESTED_ID_PATTERN))
        self._reject_rows(
            is_nested[ids.indices], f"{column.name} holds a list or an object{_format_path_remedy(column)}"
        )
        suspicious = ids.distinct.filter(pc.match_substring_regex(ids.distinct, _SUSPICIOUS_ID_PATTERN))
        if len(suspicious) and column not in self.source.warned_columns:
            self.source.warned_columns.add(column)
            logger.warning(
                '%s: "%s" in %s is taken for an id, as it stands.', self.source.name, suspicious[0], column.name
            )

    def get_array(self, field: Field, missing: float = 0) -> NDArray[Any]:
        """Return the remaining rows' values of a time, number or flag `field`, with `missing` in place of nulls.

        Raises:
            AgcnError: If a value cannot be parsed.
        """
        values = self._get_validated_values(field)
        return np.array(values.fill_null(pa.scalar(missing).cast(values.type)).to_numpy(zero_copy_only=False))

    def encode_attributes(
        self,
        attributes: Sequence[Attribute],
        fields: Mapping[str, Field],
        labels: dict[int, str] | None = None,
        contents: dict[str, TextColumn] | None = None,
    ) -> Int32Array:
        """Encode the attribute values of the remaining rows.

        Args:
            attributes: The attributes, in the order of the result's columns.
            fields: The field of each attribute that the table has. The other columns are left as missing values.
            labels: If given, the text of each code is added to it.
            contents: If given, it receives the tags and texts by attribute name, in place of `labels`.

        Returns:
            The codes, with shape (rows, attributes).
        """
        values = np.zeros((len(self.row_indices), len(attributes)), np.int32)
        for attribute_index, attribute in enumerate(attributes):
            if (field := fields.get(attribute.name)) and attribute.kind == "number":
                values[:, attribute_index] = encode_numbers(self.get_array(field, np.nan))
            elif field:
                distinct, indices = texts = self.get_texts(field)
                if attribute.kind == "category" and not self.source.is_verbatim:
                    self._validate_categories(field.column, texts)
                categories = distinct.to_pylist()
                codes = encode_categories(categories)
                values[:, attribute_index] = codes[indices]
                if contents is not None and attribute.kind in CONTENT_TYPES:
                    contents[attribute.name] = texts
                elif labels is not None:
                    labels.update(
                        (code, category) for code, category in zip(codes.tolist(), categories, strict=True) if category
                    )
        return values

    def _get_validated_values(self, field: Field) -> pa.Array:
        unparsed = self._unparsed[field].take(self.row_indices)
        if unparsed.null_count < len(unparsed):
            cell = truncate_text(unparsed.drop_null()[0].as_py())
            remedy = explain_unparsed_time(self.source, cell) if field.field_type == "time" else ""
            expected = _EXPECTED_VALUES[field.field_type]
            self._reject_rows(
                _to_mask(unparsed.is_valid()), f'"{cell}" in {field.column.name} is not {expected}{remedy}'
            )
        return self._values[field].take(self.row_indices)

    def _reject_rows(self, is_invalid: Mask, cause: str) -> None:
        """Raise AgcnError with `cause` and the number of the first row where `is_invalid` is true, if there is one."""
        if is_invalid.any():
            raise AgcnError(
                f"{self.source.name}, row {self._row_numbers[self.row_indices[is_invalid.argmax()]]}: {cause}."
            )


def read_row_batches(
    source: TableSource, fields: Sequence[Field], conditions: Sequence[str] = (), batch_size: int | None = None
) -> Iterator[RowBatch]:
    """Read a table's rows in order, one batch at a time.

    Args:
        source: The table to read.
        fields: The columns to parse.
        conditions: In SQL, for `RowBatch.matches`.
        batch_size: The minimum number of input rows in every batch but the last. The default is BATCH_ROWS.

    Raises:
        AgcnError: If a condition is invalid, or a column is nested or has an ambiguous format.
    """
    time_column = next((field.column for field in fields if field.field_type == "time"), None)
    value_columns = ", ".join(
        f"{_build_value_sql(source, field)} AS value{index}" for index, field in enumerate(fields)
    )
    unparsed_columns = "".join(
        f", CASE WHEN value{index} IS NULL AND NOT {parsing.build_is_missing_sql(field.column)}"
        f" THEN {field.column.sql}::VARCHAR END AS unparsed{index}"
        for index, field in enumerate(fields)
        if field.field_type in _EXPECTED_VALUES
    )
    filter_query = build_filter_query(source, conditions, time_column)
    input_row = ROW_NUMBER if source.has_expanded_list else '"#row"'
    parsed_query = f"""SELECT COLUMNS('^#(\\d|match|row)'), {input_row} AS input_row, {value_columns}
        FROM ({filter_query})"""
    # DuckDB runs a long IN list or a subquery as a join, after which threads and cached chunks reorder the rows.
    source.connection.execute("SET threads = 1; SET enable_caching_operators = false")
    row_offset = 0
    relation = source.connection.sql(
        f"SELECT input_row, COLUMNS('^(value|#match|#row)'){unparsed_columns} FROM ({parsed_query})"
    )
    with (
        relation.to_arrow_reader(_READER_BATCH_ROWS) as reader,
        closing(iterate_ahead(_rebatch(reader, batch_size or BATCH_ROWS))) as batches,
    ):
        for batch in batches:
            # Scores are matched to rows by index, so a reordering must be detected.
            if not np.array_equal(batch["#row"], row_offset + 1 + np.arange(len(batch))):
                raise AgcnError(f"{source.name} was not read in order; simplify its `where`, if it has one.")
            yield RowBatch(source, fields, batch)
            row_offset += batch.num_rows


def _rebatch(batches: Iterable[pa.RecordBatch], batch_size: int) -> Iterator[pa.RecordBatch]:
    """Concatenate `batches` to at least `batch_size` rows. DuckDB ends a batch wherever a chunk of the file ends."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        pending.append(batch)
        if sum(map(len, pending)) >= batch_size:
            combined = pa.concat_batches(pending)
            pending.clear()
            yield combined
    if sum(map(len, pending)):
        yield pa.concat_batches(pending)


def report_skipped_rows(name: str, row_count: int, skipped_counts: Mapping[str, int]) -> None:
    """Log the number of skipped rows for each cause. Raises AgcnError if all `row_count` rows were skipped."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in skipped_counts.items() if count)
    if sum(skipped_counts.values()) == row_count:
        raise AgcnError(f"{name} has no usable row{causes and ': '}{causes}.")
    if causes:
        logger.warning(
            "%s: skipped %s of %s rows: %s.", name, f"{sum(skipped_counts.values()):,}", f"{row_count:,}", causes
        )


def _build_value_sql(source: TableSource, field: Field) -> str:
    column = field.column
    if field.field_type == "tags" and column.type in LIST_TYPES:
        return f"to_json({column.sql})::VARCHAR"
    if column.type in (*NESTED_TYPES, *JSON_TYPES) and (field.field_type, column.type) != ("tags", JSON_LIST):
        is_list = column.type in (*LIST_TYPES, JSON_LIST)
        remedy = _LIST_REMEDY if is_list and field.field_type in ("category", "text") else _format_path_remedy(column)
        content = "a list" if is_list else "an object"
        raise AgcnError(f"{source.name}: {column.name} holds {content} in each row, where one value is needed{remedy}.")
    match field.field_type:
        case "time":
            return build_time_sql(source, column)
        case "number":
            return f"nullif({parsing.build_number_sql(source, column)}, 'nan')"
        case "flag":
            return parsing.build_flag_sql(column)
        case "tags":
            return parsing.build_tags_sql(column)
        case "id" if source.separator and not source.is_verbatim and _has_only_whole_number_ids(source, column):
            return f"regexp_replace({parsing.build_text_sql(column)}, '{_ZERO_FRACTION_PATTERN}', '')"
    return column.sql if column.type in parsing.INTEGER_TYPES else f"{column.sql}::VARCHAR"


def _format_path_remedy(column: Column) -> str:
    return f"; name a key in it, as {column.name}.KEY, or each element of a list of ids, as {column.name}.*"


def _has_only_whole_number_ids(source: TableSource, column: Column) -> bool:
    """Return whether every id ends in the same fraction of zeros, as when pandas writes 17850 as 17850.0."""
    cell = parsing.build_text_sql(column)
    ids = f"FROM source WHERE NOT {parsing.build_is_missing_sql(column)} AND {cell} <> {quote_literal(column.name)}"
    first_id = "".join(source.fetch_first_row(f"SELECT {cell} {ids} LIMIT 1"))
    if not (fraction := re.search(_ZERO_FRACTION_PATTERN, first_id)):
        return False
    pattern = quote_literal(_WHOLE_NUMBER_PATTERN + re.escape(fraction[0]))
    return not source.fetch_first_row(f"SELECT 1 {ids} AND NOT regexp_full_match({cell}, {pattern}) LIMIT 1")


def _build_text_column(source: TableSource, field: Field, cells: pa.Array) -> TextColumn:
    encoded = cells.dictionary_encode(null_encoding="encode")
    texts = encoded.dictionary.cast(pa.string()).fill_null("")
    if source.separator and source.is_verbatim:
        texts = unescape_formulas(texts)
    elif source.separator:
        texts = pc.utf8_trim(texts, " \xa0")
        if field.field_type != "id":  # Delimited text has no types: pandas writes 4 as 4.0, and true as True.
            texts = pc.replace_substring_regex(texts, f"^({_WHOLE_NUMBER_PATTERN}){_ZERO_FRACTION_PATTERN}", r"\1")
        if field.field_type == "category":
            is_boolean = pc.is_in(texts, pa.array(["True", "TRUE", "False", "FALSE"]))
            texts = pc.if_else(is_boolean, pc.utf8_lower(texts), texts)
        texts = unescape_formulas(texts)
    elif field.column.type in parsing.FRACTIONAL_TYPES:
        texts = pa.array([_format_number_text(text) for text in texts.to_pylist()], pa.string())
    return TextColumn(texts, encoded.indices.to_numpy())


def _format_number_text(text: str) -> str:
    """Format a floating-point or decimal value as an id or a category: 17850.0 is "17850", and NaN is missing."""
    integer_part, _, fraction = text.partition(".")
    if "nan" in text:
        return ""
    # A decimal may have more digits than a float holds.
    return integer_part if "e" not in text and not fraction.strip("0") else format_category(float(text))


def _to_mask(flags: pa.Array) -> Mask:
    return np.asarray(flags.to_numpy(zero_copy_only=False), np.bool_)
