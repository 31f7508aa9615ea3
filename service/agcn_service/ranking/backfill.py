"""Candidate data that does not depend on the source: the backfill, the fallback's reserve and the trending index."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.item_index.serialization import (
    read_neighbour_cells,
)
from agcn_core.retrieval.attribute_index import Selection
from agcn_core.retrieval.retriever import ORIGIN_NAMES, Origin, RetrievedCandidates
from agcn_core.retrieval.trending_index import (
    EMPTY_TRENDING_INDEX,
    MAX_INDEXED_NEIGHBOURS,
    MAX_TRENDING_ITEMS,
    TrendingIndex,
)
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.deployment import Deployment, ResolvedScenario
from agcn_service.store.errors import StoreError

_RESERVE_SIZE = 256
_ENTRIES_PER_READ = 128  # Requests run between two reads, so that validating the entries does not stall them.


# The id and the origin of each candidate by node key, in descending order of retrieval rank. A request creates a tuple
# for each candidate, and a NamedTuple takes five times as long.
Shortlist = dict[int, tuple[str, str]]


class _TrendingSnapshot(NamedTuple):
    """A `TrendingIndex` and its inputs, which the next build reuses."""

    generation: int
    trending_keys: Int64Array
    neighbour_cells: dict[int, bytes]  # By item key.
    trending_index: TrendingIndex


class Backfill:
    """A worker's trending and catalogue candidates."""

    def __init__(self, graph_cache: GraphCache, item_index_cache: ItemIndexCache) -> None:
        self._graph_cache = graph_cache
        self._item_index_cache = item_index_cache
        self._reserves: dict[tuple[int | None, str], Shortlist] = {}  # By edge type and target type.
        self._trending_snapshots: dict[int | None, _TrendingSnapshot] = {}  # By edge type.

    def get_trending(self, scenario: ResolvedScenario) -> tuple[Int64Array, Int64Array]:
        """Return the keys and counts of the scenario's trending targets."""
        return (NO_KEYS, NO_KEYS) if scenario.edge_type is None else self._graph_cache.get_trending(scenario.edge_type)

    def get_trending_index(self, scenario: ResolvedScenario) -> TrendingIndex:
        """Return a u2i scenario's index as of the last `refresh_trending_indexes`, or else an empty one."""
        snapshot = self._trending_snapshots.get(scenario.edge_type)
        return snapshot.trending_index if snapshot and scenario.settings.task == "u2i" else EMPTY_TRENDING_INDEX

    def get_reserve(self, scenario: ResolvedScenario) -> Shortlist:
        """Return the scenario's candidates as of the last `refresh_reserves`."""
        return self._reserves.get((scenario.edge_type, scenario.target_type), {})

    async def iterate_pages(
        self, scenario: ResolvedScenario, selection: Selection | None = None
    ) -> AsyncGenerator[RetrievedCandidates, None]:
        """Yield every possible target: the trending ones, then `selection` or the catalogue, most active first."""
        keys, _ = self.get_trending(scenario)
        yield RetrievedCandidates(keys, np.full(len(keys), Origin.trending))
        if selection:
            for keys in selection.iterate_keys():
                yield RetrievedCandidates(keys, np.full(len(keys), Origin.catalogue))
            if selection.is_complete:
                return
        async with aclosing(self._item_index_cache.iterate_catalogue(scenario.target_type)) as pages:
            async for keys in pages:
                yield RetrievedCandidates(keys, np.full(len(keys), Origin.catalogue))

    async def refresh_reserves(self, deployment: Deployment) -> None:
        """Keep the ids of the top candidates in memory, since they cannot be read once the store is down.

        It also refreshes the trending indexes. If a read fails, the previous reserves and indexes remain.

        Args:
            deployment: The scenarios that need a reserve.
        """
        scenarios = {(scenario.edge_type, scenario.target_type): scenario for scenario in deployment.scenarios.values()}
        with suppress(StoreError, MemoryError):
            for reserve_key, scenario in scenarios.items():
                self._reserves[reserve_key] = await self._build_reserve(scenario)
            await self.refresh_trending_indexes(deployment)

    async def refresh_trending_indexes(self, deployment: Deployment) -> None:
        """Rebuild the index of each trending list that changed, so that no request reads the trending items' entries.

        Args:
            deployment: Its u2i scenarios need an index.

        Raises:
            StoreError: If a read fails, the circuit breaker is open or an entry is corrupt.
        """
        scenarios = {
            scenario.edge_type: scenario
            for scenario in deployment.scenarios.values()
            if scenario.settings.task == "u2i"
        }
        self._trending_snapshots = {
            edge_type: await self._build_trending_snapshot(scenario) for edge_type, scenario in scenarios.items()
        }

    async def _build_trending_snapshot(self, scenario: ResolvedScenario) -> _TrendingSnapshot:
        generation = self._graph_cache.generation
        keys, counts = self.get_trending(scenario)
        neighbour_cells: dict[int, bytes] = {}
        previous = self._trending_snapshots.get(scenario.edge_type)
        if previous and previous.generation == generation:  # Only a load changes an entry.
            if previous.trending_keys is keys:  # `GraphCache.refresh_trending` replaces the array on any change.
                return previous
            neighbour_cells.update(previous.neighbour_cells)
        indexed_keys = keys[:MAX_TRENDING_ITEMS].tolist()
        missing_keys = [key for key in indexed_keys if key not in neighbour_cells]
        for offset in range(0, len(missing_keys), _ENTRIES_PER_READ):
            requested_keys = missing_keys[offset : offset + _ENTRIES_PER_READ]
            entries = await self._item_index_cache.read_entries(np.array(requested_keys, np.int64))
            for key, entry in zip(requested_keys, entries, strict=True):
                neighbour_cells[key] = read_neighbour_cells(entry, MAX_INDEXED_NEIGHBOURS)
        neighbour_cells = {key: neighbour_cells[key] for key in indexed_keys}
        trending_index = TrendingIndex.from_neighbour_cells(keys, counts, list(neighbour_cells.values()))
        return _TrendingSnapshot(generation, keys, neighbour_cells, trending_index)

    async def _build_reserve(self, scenario: ResolvedScenario) -> Shortlist:
        graph_cache = self._graph_cache
        origins: dict[int, int] = {}
        async for page in self.iterate_pages(scenario):
            for key, origin in zip(page.keys[: 2 * _RESERVE_SIZE].tolist(), page.origins.tolist(), strict=False):
                if key not in graph_cache.hidden_keys and len(origins) < _RESERVE_SIZE:
                    origins.setdefault(key, origin)
            if len(origins) == _RESERVE_SIZE:
                break
        # Item ids are reused, since a popular item's record is large and always stale. Users are read again, since
        # only a read reveals their deletion.
        ids: dict[int, str] = {}
        if scenario.target_type == "item":
            ids = {key: item_id for key, (item_id, _) in self.get_reserve(scenario).items()}
        if unresolved_keys := [key for key in origins if key not in ids]:
            await graph_cache.ensure_cached(np.array(unresolved_keys, np.int64))
            cached_ids = graph_cache.records.ids
            ids |= {key: cached_ids[key] for key in unresolved_keys if key in cached_ids}
        return {key: (ids[key], ORIGIN_NAMES[origin]) for key, origin in origins.items() if key in ids}
