"""An inverted index of a fixed set of items, from each category, tag and word to the items that have it."""

from collections.abc import Iterator

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array, Int64Array, expand_ranges
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.schema import Schema
from agcn_core.graph.terms import pack_terms
from agcn_core.jit.decorators import kernel
from agcn_core.retrieval.attribute_filter import Check, Mask, check_codes

BLOCK_SIZE = 8192
_BATCH_SIZE = 256
_MAX_POSTINGS = 2048  # Of one term in a search. A more common term says little, and only its first items get it.


class IndexSegment:
    """The rows are the items in their given order. Only one thread may search a segment.

    Attributes:
        is_current: False for an item that a later segment has replaced or removed.
        is_new: Whether an item has no edge, as far as is known.
        impression_counts: For each item, how often this worker has returned it while it was new.
    """

    def __init__(self, schema: Schema, items: ItemAttributes) -> None:
        count = len(items.keys)
        self.keys = items.keys
        self.is_current, self.is_new = np.ones(count, np.bool_), items.degrees == 0
        self.has_new_items = bool(self.is_new.any())
        self.impression_counts = np.zeros(count, np.float32)
        self._key_order = np.argsort(items.keys).astype(np.int32)
        self._sorted_keys = items.keys[self._key_order]
        self._numbers: dict[int, Int32Array] = {}
        terms, counts, postings = [np.empty(0, np.int64)], [np.zeros(1, np.int64)], [np.empty(0, np.int32)]
        for column, attribute in enumerate(schema.node_attributes):
            if attribute.kind == "number":
                self._numbers[column] = items.values[:, column].copy()
                continue
            rows, column_terms = items.list_terms(schema, column)
            # The code above the row, as unsigned: one sort orders both, and takes far less time than an argsort.
            pairs = (column_terms << 32 | rows).view(np.uint64)
            del rows, column_terms
            pairs.sort()
            codes = (pairs >> 32).astype(np.int32)
            starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1])[: len(codes)])
            terms.append(pack_terms(column, codes[starts]))
            counts.append(np.diff(starts, append=len(codes)))
            postings.append(pairs.astype(np.int32))
        self.terms, self._postings = np.concatenate(terms), np.concatenate(postings)
        self._offsets = np.concatenate(counts).cumsum()
        self._norms = np.ones(count, np.float32)
        self._scores, self._matched_rows = np.zeros(count, np.float32), np.empty(count + 1, np.int32)

    def set_term_weights(self, weights: Float32Array) -> None:
        """Compute each item's norm from the weight of each of `terms`."""
        squares, ranges = np.zeros(len(self.keys), np.float32), (self._offsets[:-1], np.diff(self._offsets))
        _add_to_rows(self._postings, *ranges, weights**2, self.is_current, squares, self._matched_rows)
        self._norms = np.sqrt(squares)

    def find_postings(self, terms: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the start and the length of the postings of each of `terms`."""
        starts = self._offsets[self.terms.searchsorted(terms)]
        return starts, self._offsets[self.terms.searchsorted(terms, "right")] - starts

    def find_rows(self, keys: Int64Array) -> tuple[Int64Array, Int32Array]:
        """Return the indices of the `keys` that are current here, and their rows."""
        rows = self._key_order[self._sorted_keys.searchsorted(keys) % len(self.keys)]
        indices = np.flatnonzero((self.keys[rows] == keys) & self.is_current[rows])
        return indices, rows[indices]

    def match_rows(self, checks: list[Check], mask: Mask) -> Mask:
        """Return a copy of `mask` without the items that fail any of `checks`."""
        mask = mask.copy()
        for check in checks:
            if check.column in self._numbers:
                check_codes(self._numbers[check.column], check, mask)
            else:
                passes = np.full(len(mask), check.is_negated)
                starts, counts = self.find_postings(np.unique(pack_terms(check.column, check.codes)))
                passes[self._postings[expand_ranges(starts, counts)]] = not check.is_negated
                mask &= passes
        return mask

    def score_rows(self, terms: Int64Array, weights: Float32Array, mask: Mask) -> tuple[Int32Array, Float32Array]:
        """Return the rows in `mask` that have any of `terms`, and the sum of their positive `weights` over the norm."""
        starts, counts = self.find_postings(terms)
        count = _add_to_rows(
            self._postings, starts, np.minimum(counts, _MAX_POSTINGS), weights, mask, self._scores, self._matched_rows
        )
        rows, scores = self._matched_rows[:count].copy(), np.empty(count, np.float32)
        _take_scores(rows, self._scores, self._norms, scores)
        return rows, scores


def iterate_rows(mask: Mask, first_block: int = 0) -> Iterator[Int64Array]:
    """Yield the rows in `mask` in full batches, from the block `first_block` of BLOCK_SIZE on and then around."""
    starts, parts, count = range(0, len(mask), BLOCK_SIZE), [], 0
    for start in (*starts[first_block:], *starts[:first_block]):
        parts.append(start + mask[start : start + BLOCK_SIZE].nonzero()[0])
        if (count := count + len(parts[-1])) >= _BATCH_SIZE:
            rows, count = np.concatenate(parts), count % _BATCH_SIZE
            yield from rows[: len(rows) - count].reshape(-1, _BATCH_SIZE)
            parts = [rows[len(rows) - count :]]
    if count:
        yield np.concatenate(parts)


@kernel
def _take_scores(rows: Int32Array, totals: Float32Array, norms: Float32Array, scores: Float32Array) -> None:
    """Write the total over the norm of each of `rows` to `scores`, and zero that total."""
    for index, row in enumerate(rows):
        scores[index] = totals[row] / norms[row]
        totals[row] = 0


@kernel
def _add_to_rows(
    postings: Int32Array,
    starts: Int64Array,
    counts: Int64Array,
    weights: Float32Array,
    mask: Mask,
    totals: Float32Array,
    rows: Int32Array,
) -> int:
    """Add each positive weight to the zeroed `totals` of a range of `postings` in `mask`. List and count the rows."""
    row_count = 0
    for index, weight in enumerate(weights):
        for row in postings[starts[index] : starts[index] + counts[index] * (weight > 0)]:
            if mask[row]:
                rows[row_count] = row
                row_count += totals[row] == 0
                totals[row] += weight
    return row_count
