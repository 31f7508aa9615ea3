"""Attributes of the types `tags` and `text`: their stored text, and their tokens.

Tags are stored as a JSON array. A token is the 32-bit hash of a tag or a word, without letter case. A node's content
block has, for each such attribute, a count and that many tokens. Records store those blocks, so a change to the tokens
is a change of the store's format.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import xxhash

from agcn_core.arrays import Int32Array
from agcn_core.config.base import MAX_TEXT_LENGTH, Scalar
from agcn_core.config.tables import TAG_SEPARATOR, AttributeType
from agcn_core.errors import FieldError
from agcn_core.graph.encoding import encode_attribute, format_category, parse_number
from agcn_core.graph.schema import Attribute, Schema

MAX_CONTENT_LENGTH = 10_000  # In characters.
MAX_TOKENS = 256  # Of one attribute. More tags are refused, and later words of a text are ignored.
MAX_CONTEXT_TOKENS = 16
AttributeValue = Scalar | list[str | int]  # As a request gives it.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character is a word.
# `\w` lacks combining marks, such as the vowel signs of Indic scripts. Those below Thai are listed.
_MARKS = "".join(chr(code) for code in range(0xE00) if unicodedata.category(chr(code)).startswith("M"))
_WORD_PATTERN = re.compile(rf"[{_UNSPACED_SCRIPTS}]|(?:[^\W_{_UNSPACED_SCRIPTS}]|[{_MARKS}])+")


def split_tags(text: str, separator: str) -> list[Any]:
    """Return the elements of a JSON array, or else the parts of `text` between each `separator`."""
    if text.startswith("["):
        with suppress(orjson.JSONDecodeError):  # Such as "[new]|sale".
            return list(orjson.loads(text))
    return text.split(separator)


def format_tags(tags: str | Sequence[Any], separator: str = TAG_SEPARATOR) -> str:
    """Return the stored text of tags, which is empty if there are none.

    Args:
        tags: A list, which may hold lists; a JSON array; or text to split.
        separator: The separator in that text.

    Raises:
        ValueError: If a tag is an object, or there are too many. The message follows the attribute's name.
    """
    elements = split_tags(tags, separator) if isinstance(tags, str) else tags
    values = [value for element in elements for value in (element if isinstance(element, list) else [element])]
    if any(isinstance(value, list | dict) for value in values):
        raise ValueError("must hold tags that are strings or numbers")
    texts = [*filter(None, dict.fromkeys(format_category(value).strip() for value in values))]
    if len(texts) > MAX_TOKENS or sum(map(len, texts)) > MAX_CONTENT_LENGTH:
        raise ValueError(f"must have at most {MAX_TOKENS} tags, with {MAX_CONTENT_LENGTH} characters in all")
    return orjson.dumps(texts).decode() if texts else ""


def format_value(attribute_type: AttributeType, value: AttributeValue, field: str) -> str:
    """Return the stored text of a request's value, of any attribute type. It is empty for None.

    Raises:
        FieldError: For `field`, if `value` does not fit `attribute_type`.
    """
    if attribute_type == "tags":
        try:
            return format_tags(value if isinstance(value, list | str) else [value])
        except ValueError as error:
            raise FieldError(field, str(error)) from None
    if isinstance(value, list):
        raise FieldError(field, f"is a {attribute_type}, and a list needs the type tags")
    if attribute_type == "number" and value is not None and not math.isfinite(value := parse_number(value)):
        raise FieldError(field, "must be a number")
    text = format_category(value)
    if len(text) > (max_length := MAX_CONTENT_LENGTH if attribute_type == "text" else MAX_TEXT_LENGTH):
        raise FieldError(field, f"must have at most {max_length} characters")
    return text


def parse_tags(text: str) -> list[str]:
    """Return the tags in a stored text, which may date from when the attribute had another type."""
    return [*filter(None, (format_category(tag).strip() for tag in split_tags(text, TAG_SEPARATOR)))]


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def hash_tags(tags: Iterable[str]) -> Int32Array:
    """Return the token of each of `tags`. An empty tag has 0, which no other has."""
    return _hash_terms(_fold_case(tag.strip()) for tag in tags)


def _hash_terms(terms: Iterable[str]) -> Int32Array:
    tokens = [(xxhash.xxh32_intdigest(term.encode()) or 1) if term else 0 for term in terms]
    return np.array(tokens, np.uint32).view(np.int32)


def tokenise(attribute_type: AttributeType, text: str) -> Int32Array:
    """Return the first MAX_TOKENS distinct tokens of a stored text."""
    terms = map(_fold_case, parse_tags(text)) if attribute_type == "tags" else _WORD_PATTERN.findall(_fold_case(text))
    return _hash_terms([*dict.fromkeys(terms)][:MAX_TOKENS])


def pack_tokens(attribute_type: AttributeType, text: str) -> bytes:
    """Return one attribute's part of a content block."""
    tokens = tokenise(attribute_type, text)
    return len(tokens).to_bytes(4, "little") + tokens.tobytes()


def encode_context_tokens(attribute_type: AttributeType, texts: Sequence[str]) -> Int32Array:
    """Return the first tokens of each of `texts`, as [texts, MAX_CONTEXT_TOKENS], padded with zeros."""
    rows = np.zeros((len(texts), MAX_CONTEXT_TOKENS), np.int32)
    for row, text in zip(rows, texts, strict=True):
        tokens = tokenise(attribute_type, text)[:MAX_CONTEXT_TOKENS]
        row[: len(tokens)] = tokens
    return rows


def allocate_context_tokens(schema: Schema, row_count: int) -> Int32Array:
    """Return zeros in the shape [row_count, `schema.edge_content_columns`, MAX_CONTEXT_TOKENS]."""
    return np.zeros((row_count, len(schema.edge_content_columns), MAX_CONTEXT_TOKENS), np.int32)


def encode_values(
    attributes: Sequence[Attribute], values_by_name: Mapping[str, AttributeValue], field: str
) -> Int32Array:
    """Encode the attribute values of a request as one row of codes.

    Args:
        attributes: The attribute of each column.
        values_by_name: The provided values. The caller has validated their names.
        field: The path of the values in the request, for error messages.

    Returns:
        A code for each of `attributes`; MISSING_VALUE where no value is provided.

    Raises:
        FieldError: If a value does not fit the type of its attribute.
    """
    codes = np.zeros(len(attributes), np.int32)
    for column, attribute in enumerate(attributes):
        if (value := values_by_name.get(attribute.name)) is not None:
            codes[column] = encode_attribute(
                attribute, [format_value(attribute.kind, value, f"{field}.{attribute.name}")]
            )[0]
    return codes
