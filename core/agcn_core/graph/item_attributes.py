"""The attributes of many items as columns: what a load stores for the workers' attribute index."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int32Array, Int64Array, expand_ranges
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.schema import Schema
from agcn_core.graph.terms import find_latest_versions, pack_terms, read_tokens, read_values

_PAGE_WORDS = 1 << 16


class ItemAttributes(NamedTuple):
    """A page is the item count, and then these arrays in order. All are little-endian."""

    keys: Int64Array
    degrees: Int32Array
    values: Int32Array  # [items, node attributes]
    token_counts: Int32Array  # [items, `Schema.node_content_columns`]
    tokens: Int32Array  # In the order of `token_counts`.

    @classmethod
    def from_graph(cls, schema: Schema, graph: Graph, slots: Int64Array) -> "ItemAttributes":
        """Copy the latest attributes of the nodes in `slots`."""
        nodes, versions = graph.nodes[slots], find_latest_versions(graph, slots)
        degrees = np.minimum(nodes["end"] - nodes["start"] + nodes["dropped"], 2**31 - 1).astype(np.int32)
        contents = [read_tokens(graph, versions, index) for index in range(len(schema.node_content_columns))]
        counts = np.zeros((len(slots), len(contents)), np.int32)
        for index, (rows, _) in enumerate(contents):
            counts[:, index] = np.bincount(rows, minlength=len(slots))
        tokens, starts = np.empty(counts.sum(), np.int32), _get_starts(counts)
        for index, (_, content_tokens) in enumerate(contents):
            tokens[expand_ranges(starts[:, index], counts[:, index])] = content_tokens
        return cls(nodes["key"].copy(), degrees, read_values(graph, versions), counts, tokens)

    @classmethod
    def from_page(cls, schema: Schema, page: bytes) -> "ItemAttributes":
        """Parse a result of `pack_pages`. Empty bytes have no items."""
        count, widths = (
            int.from_bytes(page[:8], "little"),
            (len(schema.node_attributes), len(schema.node_content_columns)),
        )
        bounds = count * np.cumsum([2, 1, *widths])
        keys, degrees, values, token_counts, tokens = np.split(np.frombuffer(page[8:], np.int32), bounds)
        return cls(
            keys.view(np.int64),
            degrees,
            values.reshape(count, widths[0]),
            token_counts.reshape(count, widths[1]),
            tokens,
        )

    @classmethod
    def concatenate(cls, parts: Sequence["ItemAttributes"]) -> "ItemAttributes":
        """Join one or more parts."""
        return cls._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))

    def take_rows(self, rows: Int64Array) -> "ItemAttributes":
        """Return the items at the indices in `rows`."""
        sizes = self.token_counts.sum(axis=1)
        tokens = self.tokens[expand_ranges((sizes.cumsum() - sizes)[rows], sizes[rows])]
        return ItemAttributes(self.keys[rows], self.degrees[rows], self.values[rows], self.token_counts[rows], tokens)

    def pack_pages(self) -> Iterator[tuple[int, bytes]]:
        """Yield pages of about 256 KiB, each with the key of its first item."""
        token_bounds = np.append(0, self.token_counts.sum(axis=1).cumsum())
        row_words = 3 + self.values.shape[1] + self.token_counts.shape[1]
        page_numbers = (token_bounds[:-1] + row_words * np.arange(len(self.keys))) // _PAGE_WORDS
        for start, end in pairwise([*np.flatnonzero(np.diff(page_numbers, prepend=-1)).tolist(), len(self.keys)]):
            arrays = [*(array[start:end] for array in self[:-1]), self.tokens[token_bounds[start] : token_bounds[end]]]
            yield (
                int(self.keys[start]),
                (end - start).to_bytes(8, "little") + b"".join(array.tobytes() for array in arrays),
            )

    def list_terms(self, schema: Schema, column: int) -> tuple[Int64Array, Int64Array]:
        """Return the item indices and the terms of one attribute that is not a number. No value is a term too."""
        if column not in schema.node_content_columns:
            return np.arange(len(self.keys)), pack_terms(column, self.values[:, column].copy())
        index = schema.node_content_columns.index(column)
        counts = self.token_counts[:, index]
        tokens = self.tokens[expand_ranges(_get_starts(self.token_counts)[:, index], counts)]
        empty_rows = np.flatnonzero(counts == 0)
        rows = np.append(np.arange(len(counts)).repeat(counts), empty_rows)
        return rows, pack_terms(column, np.append(tokens, np.zeros(len(empty_rows), np.int32)))


def _get_starts(counts: Int32Array) -> Int64Array:
    return np.asarray(counts.cumsum().reshape(counts.shape) - counts)
