"""Encoding of ids and attribute values as fixed-width integers."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array, clip_to_float32
from agcn_core.config.base import Scalar
from agcn_core.graph.schema import Attribute

MISSING_VALUE = 0  # The code of an absent attribute value. It matches nothing.


def hash_node_ids(node_type: str, ids: Iterable[str]) -> Int64Array:
    """Hash node ids to 64-bit keys.

    Args:
        node_type: Seeds the hash, so that a user and an item may share an id.
        ids: The ids to hash.

    Returns:
        The key of each id.
    """
    digest = xxhash.xxh3_64_intdigest
    seed = digest(node_type.encode())
    return np.array([digest(text.encode(), seed) for text in ids], np.uint64).view(np.int64)


def hash_node_id(node_type: str, node_id: str) -> int:
    """Return the 64-bit key of one node, as `hash_node_ids` does."""
    seed = xxhash.xxh3_64_intdigest(node_type.encode())
    return int.from_bytes(xxhash.xxh3_64_digest(node_id.encode(), seed), signed=True)


def encode_categories(texts: Iterable[str]) -> Int32Array:
    """Return a 32-bit hash code for each of `texts`, or MISSING_VALUE for an empty string."""
    codes = [(xxhash.xxh32_intdigest(text.encode()) or 1) if text else MISSING_VALUE for text in texts]
    return np.array(codes, np.uint32).view(np.int32)


def encode_numbers(numbers: NDArray[np.float64]) -> Int32Array:
    """Return the float32 bits of each number, or MISSING_VALUE for NaN. Zero becomes -0.0, whose bits are not 0."""
    rounded = clip_to_float32(numbers)
    rounded[rounded == 0] = -0.0
    return np.where(np.isnan(rounded), np.int32(MISSING_VALUE), rounded.view(np.int32))


def decode_number(code: int) -> float:
    """Return the number that `code` encodes, with no more digits than a float32 holds."""
    return float(str(np.int32(code).view(np.float32))) + 0.0  # Zero is stored as -0.0.


def format_category(value: Scalar) -> str:
    """Format a JSON value as it would appear in a file, such as `true` for True and `7` for 7.0."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def parse_number(value: Scalar) -> float:
    """Return `value` as a float, or NaN, which means a missing value, if it is not a number."""
    try:
        return math.nan if value is None else float(value)
    except (ValueError, OverflowError):
        return math.nan


def encode_attribute(attribute: Attribute, texts: Sequence[str]) -> Int32Array:
    """Return the stored code of each of `texts`, which is a hash unless `attribute` is a number."""
    if attribute.kind != "number":
        return encode_categories(texts)
    return encode_numbers(np.array([parse_number(text) for text in texts], np.float64))
