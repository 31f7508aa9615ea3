"""The data that a model keeps from training: frequent values, item vectors, and the scales of tokens and features."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.schema import Schema
from agcn_core.graph.terms import compute_term_weights, find_latest_versions, pack_terms, read_tokens
from agcn_core.jit.decorators import inline, kernel

UNKNOWN_TOKEN = 0  # The token of a rare or missing value, and the vector row of a rare item. Both embed as zeros.
MIN_EDGE_VALUE_COUNT = 50
MIN_NODE_VALUE_COUNT = 5
MAX_TOKENS_PER_ATTRIBUTE = 256
QUANTILE_COUNT = 33
_MAX_SCANNED_ROWS = 4_000_000
_MAX_CONTENT_KEYS = 100_000


class KeyIndex(NamedTuple):
    """An open-addressing hash table from a key to its 1-based position."""

    keys: Int64Array
    positions: Int32Array


class Vocabulary(NamedTuple):
    values: Int64Array  # Keys from `make_value_key`, by column and then by frequency. The token of values[i] is i + 1.
    items: Int64Array  # Node keys. The vector of items[i] is vectors[i + 1].
    vectors: Float32Array
    content_keys: Int64Array = np.empty(
        0, np.int64
    )  # From `make_value_key`, of a content attribute's index and a token.
    content_weights: Float32Array = np.ones(1, np.float32)  # That of any other token, and then that of each of those.
    feature_quantiles: Float32Array = np.empty((0, QUANTILE_COUNT), np.float32)  # For each candidate feature.

    @classmethod
    def empty(cls) -> "Vocabulary":
        """Return a vocabulary without tokens or item vectors."""
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.zeros((1, 0), np.float32))

    @classmethod
    def load(cls, content: bytes) -> "Vocabulary":
        """Parse the content of a file that `save` wrote.

        Raises:
            ValueError: If an array is pickled, or the shapes are inconsistent.
        """
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls.from_arrays({name: arrays[name] for name in cls._fields if name in arrays})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Vocabulary":
        """Validate and copy a file's arrays, by field name. Kernels do not check bounds, so the shapes must agree.

        Raises:
            ValueError: If the shapes are inconsistent.
        """
        empty = cls.empty()
        copies = {name: np.array(array, getattr(empty, name).dtype, order="C") for name, array in arrays.items()}
        vocabulary = empty._replace(**copies)
        if (
            any(array.ndim != getattr(empty, name).ndim for name, array in copies.items())
            or len(vocabulary.vectors) != len(vocabulary.items) + 1
            or len(vocabulary.content_weights) != len(vocabulary.content_keys) + 1
            or vocabulary.feature_quantiles.shape[1] != QUANTILE_COUNT
        ):
            shapes = ", ".join(f"{name}={array.shape}" for name, array in copies.items())
            raise ValueError(
                f"Invalid vocabulary shapes: {shapes}; "
                f"expected (V,), (N,), (N + 1, D), (T,), (T + 1,) and (F, {QUANTILE_COUNT})."
            )
        return vocabulary

    def save(self, path: Path) -> None:
        """Write the arrays to the .npz file `path`."""
        np.savez(path, **self._asdict())

    def get_token_columns(self) -> Int64Array:
        """Return the attribute columns that have a token. Node attributes are numbered after the edge attributes."""
        return np.unique(self.values >> 32)

    def get_most_frequent_values(self, column_count: int, value_count: int) -> Int32Array:
        """Return codes as [value_count, column_count], most frequent first, and MISSING_VALUE where there is none."""
        codes = np.full((value_count, column_count), MISSING_VALUE, np.int32)
        for column in range(column_count):
            keys = self.values[self.values >> 32 == column][:value_count]
            codes[: len(keys), column] = keys.astype(np.int32)
        return codes


def find_frequent_values(schema: Schema, graph: Graph) -> Int64Array:
    """Find the category values that are frequent enough to learn an embedding for.

    Args:
        schema: The attributes of `graph`.
        graph: The training graph. The rows of a large graph are subsampled.

    Returns:
        The value keys for `Vocabulary.values`.
    """
    stride = len(graph.time) // _MAX_SCANNED_ROWS + 1
    # Each edge has two rows; the even row types count it once.
    edge_values = graph.values[::stride][graph.row_type[::stride] % 2 == 0]
    columns = [*edge_values.T, *graph.version_values.T]
    keys = [np.empty(0, np.int64)]
    for column, attribute in enumerate([*schema.edge_attributes, *schema.node_attributes]):
        if attribute.kind == "category":
            codes, counts = np.unique(columns[column][columns[column] != MISSING_VALUE], return_counts=True)
            min_count = MIN_EDGE_VALUE_COUNT if column < len(schema.edge_attributes) else MIN_NODE_VALUE_COUNT
            frequent = np.argsort(-counts, kind="stable")[:MAX_TOKENS_PER_ATTRIBUTE]
            frequent = frequent[counts[frequent] >= min_count]
            # Below 25% coverage, the attribute holds identifiers (sessions, invoices) that do not recur.
            if counts[frequent].sum() * 4 >= counts.sum():
                keys.append(pack_terms(column, codes[frequent]))
    return np.concatenate(keys)


def fit_content_weights(schema: Schema, graph: Graph) -> tuple[Int64Array, Float32Array]:
    """Return `content_keys` and `content_weights` of a vocabulary, from the latest attributes of the nodes."""
    versions = find_latest_versions(graph, np.flatnonzero(graph.nodes["version_end"] > graph.nodes["version_start"]))
    terms = [
        pack_terms(index, read_tokens(graph, versions, index)[1]) for index in range(len(schema.node_content_columns))
    ]
    keys, counts = np.unique(np.concatenate([np.empty(0, np.int64), *terms]), return_counts=True)
    frequent = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts > 1), _MAX_CONTENT_KEYS)]
    return keys[frequent], compute_term_weights(len(versions) + 1, np.append(1, counts[frequent]))


def fit_feature_quantiles(features: Float32Array) -> Float32Array:
    """Return `feature_quantiles` of a vocabulary. Each column of `features` has a value that is not NaN."""
    quantiles = np.nanquantile(features, np.linspace(0, 1, QUANTILE_COUNT), axis=0, method="nearest")
    return np.ascontiguousarray(quantiles.T, np.float32)


def build_key_index(keys: Int64Array) -> KeyIndex:
    """Build the hash table that maps `keys[i]` to `i + 1`."""
    table_size = 1 << (4 * len(keys) + 1).bit_length()
    key_index = KeyIndex(np.zeros(table_size, np.int64), np.zeros(table_size, np.int32))
    _insert_keys(key_index, keys)
    return key_index


@inline
def _find_slot(key_index: KeyIndex, key: int) -> int:
    mask = len(key_index.keys) - 1
    slot = (key ^ key >> 32) & mask
    while key_index.positions[slot] != UNKNOWN_TOKEN and key_index.keys[slot] != key:
        slot = (slot + 1) & mask
    return slot


@kernel
def _insert_keys(key_index: KeyIndex, keys: Int64Array) -> None:
    for i in range(len(keys)):
        slot = _find_slot(key_index, keys[i])
        key_index.keys[slot] = keys[i]
        key_index.positions[slot] = i + 1


@inline
def find_position(key_index: KeyIndex, key: int) -> int:
    """Return the 1-based position of `key`, or UNKNOWN_TOKEN."""
    return int(key_index.positions[_find_slot(key_index, key)])


@inline
def make_value_key(column: int, code: int) -> int:
    """Pack an attribute column and a 32-bit value code into one key."""
    return int(column << 32 | np.int64(code) & 0xFFFFFFFF)
