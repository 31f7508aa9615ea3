"""The request path: context, candidate generation, candidate filter, scoring, ordering and explanation."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np

from agcn_core.graph.adjacency import find_cold_nodes
from agcn_service.cache.attribute_reader import AttributeReader
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.cache.live_attribute_index import LiveAttributeIndex
from agcn_service.cache.live_cooccurrence import LiveCooccurrence
from agcn_service.deployment import Deployment
from agcn_service.engine.client import EngineClient, EngineUnavailableError
from agcn_service.errors import ScoringUnavailableError
from agcn_service.ranking.backfill import Backfill
from agcn_service.ranking.candidate_filter import CandidateFilter
from agcn_service.ranking.candidate_generation import CandidateGenerator, CandidateSources
from agcn_service.ranking.candidates import (
    NO_CANDIDATES,
    CandidateChunk,
    CandidateSet,
    ScoredCandidates,
    merge_chunks,
    merge_scores,
)
from agcn_service.ranking.context import RequestContext, build_context, encode_features
from agcn_service.ranking.cursor import decode_cursor, encode_cursor
from agcn_service.ranking.engine_stage import EngineStage
from agcn_service.ranking.ordering import order_candidates
from agcn_service.ranking.recent_items import attach_recent_items
from agcn_service.ranking.result_builder import add_details, build_result, resolve_fields
from agcn_service.ranking.rules import ListRules
from agcn_service.ranking.scoring import ScoringStage
from agcn_service.results import Endpoint, RankingResult, Timings
from agcn_service.schemas import RecommendRequest, RerankRequest, ScoreRequest, ScoringRequest

_MAX_SHADOW_TASKS = 8  # A shadow request is skipped at this many shadow tasks, or above this many requests in flight.


class Ranker:
    """Runs requests through the stages of the request path. `rank` is the whole path.

    Args:
        deployment: The configuration and scorers, until `set_deployment` replaces them.
        graph_cache: The cache through which all records are read.
        on_shadow_result: Called with the result of each shadow request.
        engine_sockets: From `run_engines`. The owner must run `engine.client.maintain_connections`.
    """

    def __init__(
        self,
        deployment: Deployment,
        graph_cache: GraphCache,
        on_shadow_result: Callable[[RankingResult], None],
        engine_sockets: Sequence[str] = (),
    ) -> None:
        self.graph_cache = graph_cache
        self.item_index_cache = ItemIndexCache(graph_cache, max_bytes=(deployment.config.store.cache_mb << 20) // 4)
        self.backfill = Backfill(graph_cache, self.item_index_cache)
        self.scoring = ScoringStage(graph_cache)
        self._on_shadow_result = on_shadow_result
        self._shadow_tasks: set[asyncio.Task[None]] = set()
        self.engine = EngineStage(EngineClient(engine_sockets), graph_cache, self.scoring.batcher)
        self.attribute_index, self.cooccurrence = LiveAttributeIndex(graph_cache), LiveCooccurrence(graph_cache)
        self.attribute_reader = AttributeReader(graph_cache)
        self._candidate_sources = CandidateSources(
            graph_cache, self.item_index_cache, self.backfill, self.attribute_index, self.cooccurrence, self.engine
        )
        self.set_deployment(deployment)

    def set_deployment(self, deployment: Deployment) -> None:
        """Serve later requests with `deployment`, and discard the measured costs of scoring."""
        self.deployment = deployment
        self.scoring.batcher.costs.clear()
        self.engine.configure(deployment)

    async def refresh_cooccurrence(self) -> None:
        """Count the newest events' co-occurrence. Their items are no longer new. Raises StoreError."""
        keys = await self.cooccurrence.refresh(self.deployment.config.triangles)
        self.attribute_index.index.mark_active(keys)

    async def close(self) -> None:
        """Wait for the shadow requests in flight, and stop the GPU thread."""
        await asyncio.gather(*self._shadow_tasks, return_exceptions=True)
        self.scoring.batcher.close()

    async def score(self, request: ScoreRequest, started: float) -> RankingResult:
        """Score each candidate.

        Args:
            request: The validated request body.
            started: The `time.perf_counter` value at which the request's budget starts.

        Returns:
            The scores, in the order of `request.candidates`.

        Raises:
            FieldError: If a field of `request` does not match the configuration.
        """
        context = self._build_context("score", request, started)
        candidates = CandidateSet.from_ids(context.scenario.target_type, request.candidates)
        context.set_features(candidates.keys, encode_features(context.scenario, request))
        return await self.rank(context, candidates)

    async def rerank(self, request: RerankRequest, started: float) -> RankingResult:
        """Filter and sort the request's candidates.

        Args:
            request: The validated request body.
            started: The `time.perf_counter` value at which the request's budget starts.

        Returns:
            Up to `request.top_k` distinct candidates, best first.

        Raises:
            FieldError: If a field of `request` does not match the configuration.
        """
        context = self._build_context("rerank", request, started)
        rules, features = ListRules(self.graph_cache, context, request), encode_features(context.scenario, request)
        ids = list(dict.fromkeys(request.candidates))
        indices = np.arange(len(ids))
        if len(ids) < len(request.candidates):  # The first occurrence of an id counts.
            indices = np.sort(np.unique(np.array(request.candidates, np.object_), return_index=True)[1])
        rules.input_ranks = indices + 1 if rules.blend else None
        candidates = CandidateSet.from_ids(context.scenario.target_type, ids)
        context.set_features(candidates.keys, None if features is None else features[indices])
        return await self.rank(context, candidates, CandidateFilter(self.graph_cache, context, request), rules)

    async def recommend(self, request: RecommendRequest, started: float) -> RankingResult:
        """Generate candidates for the request's source or visitor, and sort them.

        Args:
            request: The validated request body.
            started: The `time.perf_counter` value at which the request's budget starts.

        Returns:
            Up to `request.top_k` candidates with their origins, best first.

        Raises:
            FieldError: If a field of `request` does not match the configuration.
        """
        context = self._build_context("recommend", request, started)
        shown_keys = decode_cursor(request)
        candidate_filter = CandidateFilter(self.graph_cache, context, request, shown_keys)
        rules = ListRules(self.graph_cache, context, request, len(shown_keys))
        generator = CandidateGenerator(self._candidate_sources, context, candidate_filter, rules, request.top_k)
        result = await self.rank(context, NO_CANDIDATES, candidate_filter, rules, generator)
        result.new_keys = result.keys[find_cold_nodes(self.graph_cache.graph, result.keys)]
        if result.candidate_count > len(result.ids) or result.degraded:  # A fallback may lack the remaining items.
            result.next_cursor = encode_cursor(request, np.append(shown_keys, result.keys))
        return result

    async def rank(
        self,
        context: RequestContext,
        candidates: CandidateSet,
        candidate_filter: CandidateFilter | None = None,
        rules: ListRules | None = None,
        generator: CandidateGenerator | None = None,
    ) -> RankingResult:
        """Run the stages that follow the context, in order.

        Args:
            context: The request's scenario, bucket and deadline.
            candidates: The caller's candidates, for score and rerank.
            candidate_filter: The filter, for rerank and recommend.
            rules: The rules, for those too.
            generator: The source of the candidates, for recommend. It applies the filter as it generates them.

        Returns:
            The result. If the model gave no scores in time, they come from a fallback and `degraded` is set.
        """
        columns = resolve_fields(context)
        candidate_count = generator.size if generator else len(candidates.keys)
        uses_engine = self.engine.is_preferred(context, candidate_count)
        try:
            try:
                pair_count = 0 if uses_engine else candidate_count * (1 + len(context.other_source_keys))
                async with self.scoring.enforce_deadline(context, pair_count):
                    if context.request.recent is not None and context.scenario.settings.task == "u2i":
                        await attach_recent_items(self.graph_cache, context)
                    if generator:
                        candidates = await generator.generate_candidates()
                    score = partial(
                        self._score_candidates, context, candidates, None if generator else candidate_filter, rules
                    )
                    try:
                        scored = await score(uses_engine)
                    except EngineUnavailableError:
                        scored = await score(False)
            except ScoringUnavailableError as error:
                candidates = generator.get_fallback_candidates() if generator else candidates
                chunk = candidates.to_chunk()
                if candidate_filter:
                    chunk = candidate_filter.filter_from_cache(chunk)
                if rules:
                    rules.read_records(chunk)
                scored = self.scoring.score_with_fallback(context, chunk, error.reason)
            ordered = await order_candidates(self.item_index_cache, context, rules, candidates.keys, scored)
            result = build_result(self.graph_cache, context, candidates, ordered, len(scored.scores))
            if not context.is_shadow:
                await add_details(self.graph_cache, self.attribute_reader, context, result, ordered, columns)
                self._start_shadow_requests(context, candidates, scored, result)
            return result
        finally:
            self.graph_cache.release_local_record(context.source_key)

    def _build_context(self, endpoint: Endpoint, request: ScoringRequest, started: float) -> RequestContext:
        return build_context(self.deployment, endpoint, request, self.graph_cache.clock.get_current_time(), started)

    async def _score_candidates(
        self,
        context: RequestContext,
        candidates: CandidateSet,
        candidate_filter: CandidateFilter | None,
        rules: ListRules | None,
        uses_engine: bool,
    ) -> ScoredCandidates:
        chunks, scored_chunks = [], []
        rules = rules if rules and rules.needs_records else None
        filter_reads_records = candidate_filter is not None and candidate_filter.needs_records
        needs_records = filter_reads_records or rules is not None
        # By chunk, so that a list that exceeds the cache still has each of its records read only once.
        for chunk in candidates.split_into_chunks():
            await self._fetch_records(
                context, chunk, candidate_filter, needs_records, not (uses_engine or context.is_passthrough)
            )
            chunks.append(await candidate_filter.filter_chunk(chunk) if candidate_filter else chunk)
            if rules:
                if not filter_reads_records and len(self.graph_cache.records.find_missing(chunk.keys, stale=False)):
                    await self.graph_cache.ensure_cached(chunk.keys, timings=context.timings)
                rules.read_records(chunks[-1])
            if not uses_engine:
                scored_chunks.append(await _score_sources(self.scoring.score_with_model, context, chunks[-1]))
        if uses_engine:
            scored_chunks.append(await _score_sources(self.engine.score_candidates, context, merge_chunks(chunks)))
        return merge_scores(scored_chunks, candidates.is_truncated)

    async def _fetch_records(
        self,
        context: RequestContext,
        chunk: CandidateChunk,
        candidate_filter: CandidateFilter | None,
        list_needs_records: bool,
        scorer_needs_records: bool,
    ) -> None:
        """Fetch what the filter, the rules and the scorer need for `chunk` together, in one round trip.

        The first chunk also reads the records of the source and the user from Redis, even if they are cached, so that
        a request sees its source's latest events. A recommend request and its shadows do not: the generator has read
        them. A record with `recent` items exists only in the cache.
        """
        refresh_keys: tuple[int, ...] = ()
        if chunk.offset == 0 and context.endpoint != "recommend":
            if scorer_needs_records and self.graph_cache.get_local_record(context.source_key) is None:
                refresh_keys += (context.source_key, *context.other_source_keys)
            if candidate_filter:
                refresh_keys += candidate_filter.refresh_keys
        if scorer_needs_records or list_needs_records:
            find_history = partial(self.scoring.find_missing_history, context) if scorer_needs_records else None
            await self.graph_cache.fetch_records(chunk.keys, refresh_keys, context.timings, True, find_history)
        elif refresh_keys or not context.is_passthrough:  # Even without keys, it brings the hidden set up to date.
            await self.graph_cache.fetch_records(chunk.keys[:0], refresh_keys, context.timings)

    def _start_shadow_requests(
        self, context: RequestContext, candidates: CandidateSet, scored: ScoredCandidates, result: RankingResult
    ) -> None:
        """Start a task for each sampled shadow bucket, which scores the candidates that passed the filter."""
        if result.degraded or context.request.preview or not result.ids:
            return
        if result.scenario not in self.deployment.scenarios:
            return
        for assignment in self.deployment.router.sample_shadows(result.scenario):
            if len(self._shadow_tasks) >= _MAX_SHADOW_TASKS or self.scoring.batcher.in_flight > _MAX_SHADOW_TASKS:
                continue
            features = None if context.features is None else context.features[scored.indices]
            shadow_context = dataclasses.replace(
                context, assignment=assignment, timings=Timings(), is_shadow=True, features=features
            )
            shadow_candidates = candidates.select_indices(scored.indices)
            task = asyncio.create_task(self._run_shadow_request(shadow_context, shadow_candidates, result.request_id))
            self._shadow_tasks.add(task)
            task.add_done_callback(self._shadow_tasks.discard)

    async def _run_shadow_request(self, context: RequestContext, candidates: CandidateSet, request_id: str) -> None:
        context.start_time = time.perf_counter()
        context.deadline = context.start_time + context.assignment.budget_ms / 1000
        result = await self.rank(context, candidates)
        result.request_id = request_id
        self._on_shadow_result(result)


async def _score_sources(
    score: Callable[[RequestContext, CandidateChunk], Awaitable[ScoredCandidates]],
    context: RequestContext,
    chunk: CandidateChunk,
) -> ScoredCandidates:
    """Return the mean of the scores of `chunk` for each of the request's sources."""
    scored = await score(context, chunk)
    if not context.other_source_keys:
        return scored
    others = [await score(dataclasses.replace(context, source_key=key), chunk) for key in context.other_source_keys]
    return scored._replace(scores=np.mean([part.scores for part in (scored, *others)], axis=0))
