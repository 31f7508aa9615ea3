"""Stage 2, for recommend: retrieve candidates until enough of them pass the filter or the time limit is reached."""

import time
from contextlib import aclosing
from functools import cache
from typing import NamedTuple

import numpy as np

from agcn_core.graph.adjacency import Graph, find_cold_nodes, find_slots
from agcn_core.graph.history import TimeContext
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.retrieval.attribute_filter import Check
from agcn_core.retrieval.attribute_index import ContentQuery, Selection
from agcn_core.retrieval.page_layout import ValueCounter
from agcn_core.retrieval.retriever import Origin, RetrievalSeeds, RetrievedCandidates, Retriever, get_shortlist_size
from agcn_core.timestamps import MAX_TIMESTAMP
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.cache.live_attribute_index import LiveAttributeIndex
from agcn_service.cache.live_cooccurrence import LiveCooccurrence
from agcn_service.errors import ScoringUnavailableError
from agcn_service.ranking.backfill import Backfill
from agcn_service.ranking.candidate_filter import CandidateFilter
from agcn_service.ranking.candidates import MAX_CHUNK_SIZE, CandidateSet
from agcn_service.ranking.context import RequestContext
from agcn_service.ranking.engine_stage import EngineStage
from agcn_service.ranking.rules import ListRules
from agcn_service.ranking.shortlist import ShortlistBuilder

_GENERATION_BUDGET_SHARE = 0.5  # So that a selective filter leaves time to score the candidates that passed it.
_BEST_TARGET_FACTOR = 16  # Of the shortlist's size. The excess replaces the targets that the filter drops.
# As shares of the shortlist's size. Content is added to it, and boosted items replace its end.
_CONTENT_SHARE, _NEW_CONTENT_SHARE, _BOOST_SHARE = 0.25, 0.1, 0.25
_EXPLORE_FACTOR, _MIN_EXPLORE_CANDIDATES = 4, 24  # The new items that are scored: for each place, and at least.
_MAX_CONTENT_SEEDS = 16

_get_retriever = cache(Retriever)


class CandidateSources(NamedTuple):
    """The parts of a worker that propose candidates."""

    graph_cache: GraphCache
    item_index_cache: ItemIndexCache
    backfill: Backfill
    attribute_index: LiveAttributeIndex
    cooccurrence: LiveCooccurrence
    engine: EngineStage


class CandidateGenerator:
    """Generates one request's candidates. If it is cancelled, the fallback keeps the candidates found so far.

    Attributes:
        size: The number of retrieved candidates, to which content and the rules add some.
    """

    def __init__(
        self,
        sources: CandidateSources,
        context: RequestContext,
        candidate_filter: CandidateFilter,
        rules: ListRules,
        top_k: int,
    ) -> None:
        self._sources, self._context, self._filter, self._rules = sources, context, candidate_filter, rules
        self._graph_cache, self._index = sources.graph_cache, sources.attribute_index.index
        self.size = get_shortlist_size(top_k)
        self._top_k = top_k
        self._deadline = context.start_time + _GENERATION_BUDGET_SHARE * (context.deadline - context.start_time)
        self._shortlist = ShortlistBuilder(sources.graph_cache, candidate_filter, self._deadline)

    async def generate_candidates(self) -> CandidateSet:
        """Refresh the sources and the user, retrieve candidates, and backfill the list beyond `top_k`."""
        context, shortlist = self._context, self._shortlist
        start_time = time.perf_counter()
        try:
            keys = (context.source_key, *context.other_source_keys, *self._filter.refresh_keys)
            refresh_keys = tuple(key for key in keys if self._graph_cache.get_local_record(key) is None)
            await self._graph_cache.ensure_cached(np.array(keys, np.int64), refresh_keys)
            seeds, retrieved = await self._retrieve_candidates()
            selection = self._select_items()
            if selection and self._filter.predicate:
                shortlist.set_selection(selection)
            if pins := self._rules.pins:
                await shortlist.add_keys(np.fromiter(pins, np.int64), Origin.pin, len(pins))
            query = await self._add_similar_content(selection, seeds) if selection else ContentQuery()
            retrieved = await self._add_best_of_catalogue(retrieved)
            boosts = [boost for boost in self._rules.boosts if boost.factor > 1] if selection else []
            boosted_count = int(_BOOST_SHARE * self.size) if boosts else 0
            max_size = len(shortlist.entries) + self.size - boosted_count
            is_complete = await shortlist.extend(retrieved, max_size)
            # One more than the page shows whether there is a next page. An indexed filter is cheap to follow further.
            min_size = max_size if shortlist.has_complete_index else len(pins) + self._top_k + 1
            is_complete = is_complete and await self._backfill_shortlist(selection, min_size)
            for boost in boosts:  # Retrieval alone might never reach their items.
                await self._add_selected(selection, boost.predicate.checks, max(1, boosted_count // len(boosts)))
            if self._rules.limits:
                await self._backfill_under_limits(selection)
            if selection and self._rules.explore_count:
                await self._add_new_items(selection, query)
        finally:
            context.timings.store += time.perf_counter() - start_time
        return shortlist.build_candidate_set(is_truncated=not is_complete and len(shortlist.entries) <= self._top_k)

    def get_fallback_candidates(self) -> CandidateSet:
        """Return the candidates found so far, and then, unfiltered, the cached pins and the scenario's reserve."""
        entries, ids = self._shortlist.entries, self._graph_cache.records.ids
        for key in self._rules.pins.keys() & ids.keys():
            entries.setdefault(key, (ids[key], Origin.pin.name))
        for key, entry in self._sources.backfill.get_reserve(self._context.scenario).items():
            entries.setdefault(key, entry)
        return self._shortlist.build_candidate_set(is_truncated=False)

    def _select_items(self) -> Selection | None:
        """Return the indexed items that pass the filter, or None if the targets are not indexed."""
        is_indexed = self._context.scenario.target_type == "item" and self._index.schema is self._context.schema
        return Selection(self._index, self._filter.predicate) if is_indexed else None

    async def _retrieve_candidates(self) -> tuple[list[RetrievalSeeds], RetrievedCandidates]:
        """Return the seeds of each source, and the sources' candidates in turns."""
        context, sources = self._context, self._sources
        scenario, source_keys = context.scenario, [context.source_key, *context.other_source_keys]
        retriever = _get_retriever(context.schema, scenario.settings.task)
        cutoff = MAX_TIMESTAMP if context.request.at is None else context.request.at
        time_context = TimeContext(cutoff, context.graph_time, scenario.spec.cap)
        all_seeds = [retriever.find_seeds(self._get_graph(), time_context, key) for key in source_keys]
        await self._filter.read_history()
        parts = []
        for key, seeds in zip(source_keys, all_seeds, strict=True):
            entries = await sources.item_index_cache.read_entries(seeds.seed_items)
            await self._shortlist.fetch_if_missing(np.append(seeds.intermediate_nodes, key))
            trending = sources.backfill.get_trending(scenario), sources.backfill.get_trending_index(scenario)
            parts.append(
                retriever.rank_candidates(
                    self._get_graph(), time_context, key, seeds, entries, *trending, sources.cooccurrence.neighbours
                )
            )
        if len(parts) == 1:
            return all_seeds, parts[0]
        order = np.argsort(np.concatenate([np.arange(len(part.keys)) for part in parts]), kind="stable")
        return all_seeds, RetrievedCandidates._make(
            np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True)
        )

    async def _add_similar_content(self, selection: Selection, all_seeds: list[RetrievalSeeds]) -> ContentQuery:
        """Add the items, and the new items, whose attributes are most like those of the seeds and like the context."""
        schema, query = self._context.schema, ContentQuery()
        new_count = int(_NEW_CONTENT_SHARE * self.size)
        if any(attribute.kind != "number" for attribute in schema.node_attributes):
            keys = np.concatenate([seeds.seed_items[:_MAX_CONTENT_SEEDS] for seeds in all_seeds])
            weights = np.concatenate([seeds.seed_weights[:_MAX_CONTENT_SEEDS] for seeds in all_seeds])
            await self._shortlist.fetch_if_missing(keys)
            items = ItemAttributes.from_graph(schema, self._get_graph(), find_slots(self._get_graph(), keys))
            query = self._index.build_query(items, weights, self._context.context_tokens)
            count = int(_CONTENT_SHARE * self.size)
            similar_keys, new_keys = selection.find_similar(query, count + self._filter.excluded_count)
            await self._shortlist.add_keys(similar_keys, Origin.content, count)
            await self._shortlist.add_keys(new_keys, Origin.content, new_count)
        if self._filter.predicate:  # More items may pass than are scored, and the new ones would be the last.
            await self._shortlist.add_keys(selection.find_unexplored(query, new_count), Origin.catalogue, new_count)
        return query

    async def _add_best_of_catalogue(self, retrieved: RetrievedCandidates) -> RetrievedCandidates:
        """Put the model's best targets of the whole catalogue first, if an engine can find them in time."""
        best_keys = await self._sources.engine.find_best_targets(
            self._context, retrieved.keys, _BEST_TARGET_FACTOR * self.size, self._deadline
        )
        if not len(best_keys):
            return retrieved
        origin_by_key = dict(zip(retrieved.keys.tolist(), retrieved.origins.tolist(), strict=True))
        origins = np.array([origin_by_key.get(key, Origin.catalogue) for key in best_keys.tolist()], np.int64)
        return RetrievedCandidates(np.append(best_keys, retrieved.keys), np.append(origins, retrieved.origins))

    async def _backfill_shortlist(self, selection: Selection | None, min_size: int) -> bool:
        """Add trending and catalogue candidates up to `min_size`. Return False on a timeout."""
        shortlist = self._shortlist
        if len(shortlist.entries) >= min_size:
            return True
        async with aclosing(self._sources.backfill.iterate_pages(self._context.scenario, selection)) as pages:
            async for page in pages:
                await shortlist.extend(page, min_size)
                if len(shortlist.entries) == min_size:
                    return True
                if shortlist.is_past_deadline():
                    return False
        return True

    async def _add_selected(self, selection: Selection | None, checks: list[Check], count: int) -> None:
        """Add the `count` most active items that pass the filter and `checks`."""
        max_size = len(self._shortlist.entries) + count
        for keys in selection.iterate_keys(checks) if selection and not self._shortlist.is_past_deadline() else ():
            await self._shortlist.add_keys(keys, Origin.catalogue, max_size - len(self._shortlist.entries))
            if len(self._shortlist.entries) == max_size or self._shortlist.is_past_deadline():
                return

    async def _backfill_under_limits(self, selection: Selection | None) -> None:
        """Add items with other values until `max_per` leaves a whole page."""
        limits, value_limits = self._rules.limits, self._rules.create_value_limits()
        counter, allowed_count, counted_size = ValueCounter(value_limits), 0, 0
        while len(keys := self._shortlist.get_keys()[counted_size : counted_size + MAX_CHUNK_SIZE]):
            await self._shortlist.fetch_if_missing(keys)
            graph = self._get_graph()
            for limit, value_limit in zip(limits, value_limits, strict=True):
                value_limit.codes.update(enumerate(limit.read_codes(graph, find_slots(graph, keys)), counted_size))
            for index in range(counted_size, counted_size := counted_size + len(keys)):
                if counter.find_exceeded_rule(index) is None:
                    counter.add(index)
                    if (allowed_count := allowed_count + 1) == self._top_k + len(self._rules.pins):
                        return
            if counted_size == len(self._shortlist.entries) and not self._shortlist.is_past_deadline():
                checks = [
                    limit.build_exclusion(codes) for limit, codes in zip(limits, counter.list_full_codes(), strict=True)
                ]
                await self._add_selected(selection, checks, self._top_k)

    async def _add_new_items(self, selection: Selection, query: ContentQuery) -> None:
        """Add the candidates for `explore`. The index learns here which of its new items have edges by now."""
        rules, shortlist = self._rules, self._shortlist
        count = max(_EXPLORE_FACTOR * rules.explore_count, _MIN_EXPLORE_CANDIDATES)
        while True:
            keys = selection.find_unexplored(query, count + self._filter.excluded_count)
            if (mask := self._filter.compute_exclusion_mask(keys)) is not None:
                keys = keys[mask]
            await shortlist.fetch_if_missing(keys := keys[:count])
            is_new = find_cold_nodes(self._get_graph(), keys)
            self._index.mark_active(keys[~is_new])
            if is_new.all() or shortlist.is_past_deadline():
                break
        keys = keys[is_new]
        rules.explore_only_keys = set(keys.tolist()) - shortlist.entries.keys()
        rules.new_keys = dict(zip(keys.tolist(), self._index.get_impression_counts(keys).tolist(), strict=True))
        await shortlist.add_keys(keys, Origin.new, len(keys))

    def _get_graph(self) -> Graph:
        if self._context.schema is not self._graph_cache.records.schema:
            # The store was loaded with another schema, and the configuration has not been reloaded yet.
            raise ScoringUnavailableError("model")
        return self._graph_cache.graph
