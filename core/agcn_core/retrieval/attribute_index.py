"""An index of all visible items by their attributes, for selective filters, retrieval by content, and new items.

It only proposes candidates. Each is checked against its record, so an outdated index never returns a wrong item.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import NO_KEYS, Float32Array, Int32Array, Int64Array
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.schema import Schema
from agcn_core.graph.terms import compute_term_weights, pack_terms
from agcn_core.retrieval.attribute_filter import AttributePredicate, Check, Mask
from agcn_core.retrieval.index_segment import BLOCK_SIZE, IndexSegment, iterate_rows

_MAX_QUERY_TERMS = 96
_MIN_SEGMENT_SIZE, _MERGE_FACTOR = 1024, 8  # A segment of changes absorbs a newer one unless it is that much larger.
_HALF_PRIORITY_IMPRESSIONS = 10  # A new item that was shown this often without an event has half its priority.
_UNMATCHED_SIMILARITY = 0.01  # Lets a new item that matches no one be shown too.
_NO_WEIGHTS = np.empty(0, np.float32)


class ContentQuery(NamedTuple):
    terms: Int64Array = NO_KEYS
    weights: Float32Array = _NO_WEIGHTS


class _Changes(NamedTuple):
    segment: IndexSegment
    items: ItemAttributes  # Kept for the next merge.


def _weigh_terms(segments: Sequence[IndexSegment], terms: Int64Array) -> Float32Array:
    """Return inverse document frequencies. That of a missing value is 0."""
    frequencies = np.zeros(len(terms), np.int64)
    for segment in segments:
        frequencies += segment.find_postings(terms)[1]
    weights = compute_term_weights(sum(len(segment.keys) for segment in segments), np.maximum(frequencies, 1))
    weights[terms.astype(np.int32) == MISSING_VALUE] = 0
    return weights


def discount_impressions(scores: np.ndarray, impression_counts: Float32Array) -> np.ndarray:
    """Lower new items' scores by the impressions that brought no event, so that others get their turn."""
    discounted: np.ndarray = scores / (1 + impression_counts / _HALF_PRIORITY_IMPRESSIONS)
    return discounted


class AttributeIndex:
    """The items of a load, most active first, and the changes since then, newest first.

    Args:
        schema: The node attributes.
        pages: The load's results of `ItemAttributes.pack_pages`. A graph that version 0.1.0 loaded has none.

    Attributes:
        is_complete: Whether it has the load's items.
    """

    def __init__(self, schema: Schema, pages: Sequence[bytes] = ()) -> None:
        self.schema, self.is_complete = schema, bool(pages)
        items = ItemAttributes.concatenate([ItemAttributes.from_page(schema, page) for page in pages or [b""]])
        order = np.lexsort((items.keys, -items.degrees))
        # Apart from the active items, new ones are reached by a search that reads only the start of each posting list.
        parts = np.split(order, [np.count_nonzero(items.degrees)])
        self._loaded = [IndexSegment(schema, items.take_rows(rows)) for rows in parts if len(rows)]
        for segment in self._loaded:
            segment.set_term_weights(_weigh_terms(self._loaded, segment.terms))
        self._changes: list[_Changes] = []
        self.segments = self._loaded

    def prepare_changes(self, changed_keys: Int64Array, items: ItemAttributes) -> list[_Changes]:
        """Index changed items without modifying the index, so that it can run in another thread.

        Args:
            changed_keys: The nodes that changed.
            items: Those of them that are visible items.

        Returns:
            The argument of `apply_changes`, which must be called before this method is called again.
        """
        changes, impression_counts = self._changes.copy(), self.get_impression_counts(items.keys)
        while changes and len(changes[0].items.keys) <= max(_MIN_SEGMENT_SIZE, _MERGE_FACTOR * len(items.keys)):
            segment, older_items = changes.pop(0)
            rows = np.flatnonzero(segment.is_current & ~np.isin(segment.keys, changed_keys))
            older_items = older_items._replace(degrees=(~segment.is_new).astype(np.int32))
            items = ItemAttributes.concatenate([items, older_items.take_rows(rows)])
            impression_counts = np.append(impression_counts, segment.impression_counts[rows])
        if len(items.keys):
            changes.insert(0, _Changes(segment := IndexSegment(self.schema, items), items))
            segment.impression_counts = impression_counts
            segment.set_term_weights(_weigh_terms([*self._loaded, *(part.segment for part in changes)], segment.terms))
        return changes

    def apply_changes(self, changed_keys: Int64Array, changes: list[_Changes]) -> None:
        """Replace the items of `changed_keys` with the result of `prepare_changes`."""
        for segment in self.segments:
            segment.is_current[segment.find_rows(changed_keys)[1]] = False
        self._changes = changes
        self.segments = [*self._loaded[:1], *(part.segment for part in changes), *self._loaded[1:]]

    def get_impression_counts(self, keys: Int64Array) -> Float32Array:
        """Return how often each of `keys` was passed to `add_impressions`."""
        counts = np.zeros(len(keys), np.float32)
        for segment in self.segments:
            indices, rows = segment.find_rows(keys)
            counts[indices] = segment.impression_counts[rows]
        return counts

    def add_impressions(self, keys: Int64Array) -> None:
        """Count an impression of each of the distinct `keys`."""
        for segment in self.segments:
            segment.impression_counts[segment.find_rows(keys)[1]] += 1

    def mark_active(self, keys: Int64Array) -> None:
        """Note that these items have edges, and so are no longer new."""
        for segment in self.segments:
            if segment.has_new_items:
                segment.is_new[segment.find_rows(keys)[1]] = False

    def count_items(self) -> int:
        """Return the number of visible items."""
        return sum(int(np.count_nonzero(segment.is_current)) for segment in self.segments)

    def select_indexed(self, keys: Int64Array) -> set[int]:
        """Return those of `keys` that are items of the index."""
        return {key for part in self.segments for key in part.keys[part.find_rows(keys)[1]].tolist()}

    def count_new_items(self) -> int:
        """Return the number of visible items that are not known to have an edge."""
        return sum(int(np.count_nonzero(part.is_new & part.is_current)) for part in self.segments if part.has_new_items)

    def build_query(
        self, seeds: ItemAttributes, seed_weights: Float32Array, context_tokens: Int32Array
    ) -> ContentQuery:
        """Sum the weighted TF-IDF vectors of `seeds`. The context's tokens weigh as much as all seeds together."""
        context_tokens = context_tokens[context_tokens != 0]
        parts = [
            seeds.list_terms(self.schema, column)
            for column, attribute in enumerate(self.schema.node_attributes)
            if attribute.kind != "number"
        ]
        for column in self.schema.node_content_columns if len(context_tokens) else ():
            parts.append((np.full(len(context_tokens), len(seed_weights)), pack_terms(column, context_tokens)))
        if not parts:
            return ContentQuery()
        rows, terms = map(np.concatenate, zip(*parts, strict=True))
        terms, term_indices = np.unique(terms, return_inverse=True)
        term_weights = _weigh_terms(self.segments, terms)
        weights = term_weights[term_indices]
        shares = np.append(seed_weights / seed_weights.sum(), 1)
        norms = np.sqrt(np.bincount(rows, weights**2, len(shares))) + 1e-9
        query = (term_weights * np.bincount(term_indices, weights * (shares / norms)[rows], len(terms))).astype(
            np.float32
        )
        strongest = np.argsort(-query, kind="stable")[: min(_MAX_QUERY_TERMS, np.count_nonzero(query))]
        return ContentQuery(terms[strongest], query[strongest])


class Selection:
    """The items of `index` that pass `predicate`, or all of them without one."""

    def __init__(self, index: AttributeIndex, predicate: AttributePredicate | None) -> None:
        self.is_complete = index.is_complete
        self._masks = [
            (part, part.match_rows(predicate.checks, part.is_current) if predicate else part.is_current)
            for part in index.segments
        ]

    def is_selective(self) -> bool:
        """Return whether less than half of the items pass."""
        return 2 * sum(int(np.count_nonzero(mask)) for _, mask in self._masks) < sum(
            len(mask) for _, mask in self._masks
        )

    def may_pass(self, keys: Int64Array) -> Mask:
        """Return a mask that is false for those of `keys` that the index has, and that do not pass."""
        mask = np.ones(len(keys), np.bool_)
        for segment, passes in self._masks:
            indices, rows = segment.find_rows(keys)
            mask[indices] = passes[rows]
        return mask

    def iterate_keys(self, checks: list[Check] | None = None) -> Iterator[Int64Array]:
        """Yield the keys that also pass `checks`, in batches: the load's active items, changed ones, and the rest."""
        for segment, mask in self._masks:
            for rows in iterate_rows(segment.match_rows(checks, mask) if checks else mask):
                yield segment.keys[rows]

    def find_similar(self, query: ContentQuery, count: int) -> tuple[Int64Array, Int64Array]:
        """Return the `count` items that are most similar to `query`, and the `count` most similar new ones."""
        matches, new_matches = [], []
        for segment, mask in self._masks if len(query.terms) else ():
            rows, scores = segment.score_rows(*query, mask)
            matches.append(_select_best(segment, rows, scores, count))
            if segment.has_new_items:
                is_new = segment.is_new.take(rows)
                new_matches.append(
                    matches[-1] if is_new.all() else _select_best(segment, rows[is_new], scores[is_new], count)
                )
        return _merge_best(matches, count), _merge_best(new_matches, count)

    def find_unexplored(self, query: ContentQuery, count: int) -> Int64Array:
        """Return `count` new items, by their similarity to `query` discounted by impressions; ties newest first."""
        matches = []
        for segment, mask in self._masks:
            if segment.has_new_items:
                mask = mask & segment.is_new
                rows, scores = segment.score_rows(*query, mask)
                mask[rows] = False
                other_rows = _take_rows(mask, count)
                rows, scores = np.append(rows, other_rows), np.append(scores, np.zeros(len(other_rows), np.float32))
                scores = discount_impressions(scores + _UNMATCHED_SIMILARITY, segment.impression_counts[rows])
                matches.append(_select_best(segment, rows, scores, count))
        return _merge_best(matches, count)


def _take_rows(mask: Mask, min_count: int) -> Int64Array:
    """Return the rows in `mask` of as many batches as hold `min_count`, from a random block on."""
    rows = NO_KEYS
    for block_rows in iterate_rows(mask, random.randrange(1 + len(mask) // BLOCK_SIZE)):
        if len(rows := np.append(rows, block_rows)) >= min_count:
            break
    return rows


def _select_best(
    segment: IndexSegment, rows: np.ndarray, scores: np.ndarray, count: int
) -> tuple[Int64Array, np.ndarray]:
    """Return the keys and scores of the `count` best rows. Of equal ones, the earlier row wins."""
    if len(rows) > count:
        best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        rows, scores = rows[best], scores[best]
    order = np.lexsort((rows, -scores))[:count]
    return segment.keys[rows[order]], scores[order]


def _merge_best(matches: list[tuple[Int64Array, np.ndarray]], count: int) -> Int64Array:
    if not matches:
        return NO_KEYS
    keys, scores = map(np.concatenate, zip(*matches, strict=True))
    best_keys: Int64Array = keys[np.argsort(-scores, kind="stable")[:count]]
    return best_keys
