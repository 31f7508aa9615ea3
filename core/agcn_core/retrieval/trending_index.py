"""An inverted index from an item to the trending items that have it as a co-occurrence neighbour.

An item's own neighbours are mostly popular items, whatever the item. The reverse direction corrects for that: the share
of a trending item's co-occurrence weight that falls on a user's history estimates P(history | item), and its trending
count estimates P(item) now. By Bayes' rule, their product ranks the items by P(item | history).
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from agcn_core.arrays import Float32Array, Int64Array
from agcn_core.item_index.serialization import CELL_BYTES, parse_member_cells

MAX_TRENDING_ITEMS = 1024
MAX_INDEXED_NEIGHBOURS = 32  # Per trending item. It bounds the build time if `triangles.neighbours` is large.


class TrendingIndex(NamedTuple):
    """For each of `neighbour_keys`, a list of postings: a trending item, and the weight of its link to that key."""

    trending_keys: Int64Array
    neighbour_keys: Int64Array  # Sorted.
    offsets: Int64Array  # The postings of `neighbour_keys[i]` are `offsets[i]:offsets[i + 1]`.
    posting_items: Int64Array  # Indices into `trending_keys`.
    posting_weights: Float32Array
    coverage: float  # The share of the recent events whose item is one of `trending_keys`.

    @classmethod
    def from_neighbour_cells(cls, keys: Int64Array, counts: Int64Array, neighbour_cells: Sequence[bytes]) -> Self:
        """Build the index. It does not depend on the source, so all requests share it.

        Args:
            keys: The keys of all trending items, highest count first.
            counts: The event count of each of `keys`.
            neighbour_cells: The result of `read_neighbour_cells` for each item to index, which are the first of `keys`.

        Returns:
            The index, which has no postings for an item without neighbours.
        """
        item_count = len(neighbour_cells)
        neighbours, weights = parse_member_cells(b"".join(neighbour_cells))
        items = np.repeat(np.arange(item_count), np.fromiter(map(len, neighbour_cells), np.int64) // CELL_BYTES)
        posting_weights = weights * counts[items] / np.bincount(items, weights)[items]
        order = np.argsort(neighbours)
        neighbours, items, posting_weights = neighbours[order], items[order], posting_weights[order]
        is_first_posting = np.ones(len(neighbours), np.bool_)
        is_first_posting[1:] = neighbours[1:] != neighbours[:-1]
        starts = np.flatnonzero(is_first_posting)
        offsets = np.append(starts, len(neighbours))
        # A neighbour of many trending items says less about a user, like a frequent term in text retrieval.
        posting_weights /= np.repeat(np.sqrt(np.add.reduceat(posting_weights, starts)), np.diff(offsets))
        return cls(
            trending_keys=keys[:item_count].copy(),
            neighbour_keys=neighbours[starts],
            offsets=offsets,
            posting_items=items,
            posting_weights=posting_weights.astype(np.float32),
            coverage=float(counts[:item_count].sum() / max(1, counts.sum())),
        )


EMPTY_TRENDING_INDEX = TrendingIndex.from_neighbour_cells(np.empty(0, np.int64), np.empty(0, np.int64), [])
