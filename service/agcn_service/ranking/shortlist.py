"""The candidates of one recommend request, each of which has passed its filter."""

import time

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.retrieval.attribute_index import Selection
from agcn_core.retrieval.retriever import ORIGIN_NAMES, Origin, RetrievedCandidates
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.ranking.backfill import Shortlist
from agcn_service.ranking.candidate_filter import CandidateFilter
from agcn_service.ranking.candidates import MAX_CHUNK_SIZE, CandidateSet

_MIN_CHUNK_SIZE = 32


class ShortlistBuilder:
    """Adds candidates in order, reading the records that give their ids and attributes.

    Attributes:
        entries: The candidates so far.
        has_complete_index: Whether there is a filter, and all items that pass it are known.
    """

    def __init__(self, graph_cache: GraphCache, candidate_filter: CandidateFilter, deadline: float) -> None:
        self.entries: Shortlist = {}
        self.has_complete_index = False
        self._selection: Selection | None = None
        self._graph_cache, self._filter, self._deadline = graph_cache, candidate_filter, deadline

    def set_selection(self, selection: Selection) -> None:
        """Use the indexed items that pass the filter. If they are few, no record is read for the others."""
        self.has_complete_index = selection.is_complete
        self._selection = selection if selection.is_selective() else None

    def is_past_deadline(self) -> bool:
        return time.perf_counter() > self._deadline

    async def add_keys(self, keys: Int64Array, origin: Origin, max_count: int) -> None:
        """Add up to `max_count` of `keys`, which all have `origin`."""
        await self.extend(RetrievedCandidates(keys, np.full(len(keys), origin)), len(self.entries) + max_count)

    async def extend(self, candidates: RetrievedCandidates, max_size: int) -> bool:
        """Add the `candidates` that pass the filter, in order, up to `max_size`. Return False on a timeout."""
        keys, origins = candidates
        remaining = np.flatnonzero(self._selection.may_pass(keys)) if self._selection else np.arange(len(keys))
        while len(remaining) and (capacity := max_size - len(self.entries)) > 0:
            expects_passes = self.has_complete_index or not self._filter.needs_records
            size = min(2 * capacity + _MIN_CHUNK_SIZE, MAX_CHUNK_SIZE) if expects_passes else MAX_CHUNK_SIZE
            chunk, remaining = remaining[:size], remaining[size:]
            if (mask := self._filter.compute_exclusion_mask(keys[chunk])) is not None:
                chunk = chunk[mask]
            if self.entries:
                chunk = chunk[[key not in self.entries for key in keys[chunk].tolist()]]
            if expects_passes:  # So fetch only as many as fit.
                chunk, remaining = chunk[:capacity], np.concatenate([chunk[capacity:], remaining])
            await self.fetch_if_missing(keys[chunk])
            if self._filter.needs_records:
                chunk = chunk[self._filter.compute_mask(keys[chunk])]
            self._add_entries(keys[chunk], origins[chunk], max_size)
            if len(remaining) and len(self.entries) < max_size and self.is_past_deadline():
                return False
        return True

    def _add_entries(self, keys: Int64Array, origins: Int64Array, max_size: int) -> None:
        ids, entries = self._graph_cache.records.ids, self.entries  # A deleted user has no id.
        for key, origin in zip(keys.tolist(), origins.tolist(), strict=True):
            if key in ids and key not in entries and len(entries) < max_size:
                entries[key] = ids[key], ORIGIN_NAMES[origin]

    async def fetch_if_missing(self, keys: Int64Array) -> None:
        """Make sure that the records of `keys` are cached."""
        if len(self._graph_cache.records.find_missing(keys)):
            await self._graph_cache.ensure_cached(keys)

    def get_keys(self) -> Int64Array:
        return np.fromiter(self.entries, np.int64, len(self.entries))

    def build_candidate_set(self, is_truncated: bool) -> CandidateSet:
        entries = self.entries.values()
        return CandidateSet(
            ids=[node_id for node_id, _ in entries],
            keys=self.get_keys(),
            origins=[origin for _, origin in entries],
            is_truncated=is_truncated,
        )
