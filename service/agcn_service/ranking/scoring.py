"""Stage 4: score candidates with the model within the deadline, or else with the best available fallback."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.graph.adjacency import count_cold_nodes
from agcn_core.scorers.passthrough import PassthroughScorer, build_rank_scores
from agcn_service.cache.graph_cache import CacheCapacityError, GraphCache
from agcn_service.errors import DegradedReason, ScoringUnavailableError
from agcn_service.observability.logging import log_rate_limited
from agcn_service.ranking.batcher import Batcher, ScoringJob
from agcn_service.ranking.candidates import MAX_CHUNK_SIZE, CandidateChunk, ScoredCandidates
from agcn_service.ranking.context import RequestContext
from agcn_service.store.errors import StoreError

# A timeout has the reason "store" if reads took more than both of these. A shorter read is not a slow one.
_SLOW_STORE_SECONDS = 0.005
_SLOW_STORE_BUDGET_SHARE = 0.8


class ScoringStage:
    def __init__(self, graph_cache: GraphCache) -> None:
        self._graph_cache = graph_cache
        self.batcher = Batcher(graph_cache)

    @asynccontextmanager
    async def enforce_deadline(self, context: RequestContext, candidate_count: int) -> AsyncIterator[None]:
        """Admit a request, and cancel the enclosed block at `context.deadline`.

        Raises:
            ScoringUnavailableError: If the request is shed, or the block times out or raises any exception.
        """
        scorer = context.assignment.scorer
        timeout = context.deadline - time.perf_counter()
        reserved_seconds = self.batcher.admit_request(scorer, candidate_count, timeout)
        try:
            async with asyncio.timeout(timeout):
                yield
        except ScoringUnavailableError:
            raise
        except TimeoutError:
            is_store_slow = context.timings.store > max(_SLOW_STORE_SECONDS, _SLOW_STORE_BUDGET_SHARE * timeout)
            is_store_down = self._graph_cache.circuit_breaker.failure is not None
            raise ScoringUnavailableError("store" if is_store_slow or is_store_down else "deadline") from None
        except StoreError as error:
            if isinstance(error, CacheCapacityError):
                log_rate_limited(logging.WARNING, str(error))
            raise ScoringUnavailableError("store") from None
        except Exception as error:
            log_rate_limited(logging.ERROR, f"Scorer {scorer.name} failed; serving fallback scores.", error)
            raise ScoringUnavailableError("model") from None
        finally:
            self.batcher.release_request(reserved_seconds)

    async def score_with_model(self, context: RequestContext, chunk: CandidateChunk) -> ScoredCandidates:
        """Sample and score `chunk`, fetching any records that the sampler misses. Call it in `enforce_deadline`."""
        scorer = context.assignment.scorer
        if context.is_passthrough or not len(chunk.keys):
            scores = build_rank_scores(chunk.offset + MAX_CHUNK_SIZE)[chunk.indices]
            return ScoredCandidates(chunk.indices, scores, scorer.name)
        job = ScoringJob(
            scorer=scorer,
            schema=context.schema,
            queries=context.build_queries(chunk.keys, chunk.indices),
            deadline=context.deadline,
            timings=context.timings,
            is_first_chunk=chunk.offset == 0,
        )
        missing_keys = await self.batcher.run_job(job)
        if len(missing_keys):
            await self._fetch_and_rerun(job, missing_keys)
        assert job.scores is not None
        cold_count, is_cold_source = count_cold_nodes(self._graph_cache.graph, chunk.keys, context.source_key)
        return ScoredCandidates(chunk.indices, job.scores, scorer.name, None, cold_count, is_cold_source)

    def find_missing_history(self, context: RequestContext, missing_targets: Int64Array) -> Int64Array:
        """Return the uncached records that the scorer reads around the source, whose own record is cached."""
        scorer = context.assignment.scorer
        if context.schema is not self._graph_cache.records.schema:
            return NO_KEYS
        scorer.sample(self._graph_cache.graph, context.build_queries(missing_targets[:1]))
        return scorer.get_missing_keys()

    async def _fetch_and_rerun(self, job: ScoringJob, missing_keys: Int64Array) -> None:
        try:
            await self._graph_cache.ensure_cached(
                missing_keys, timings=job.timings, find_missing=lambda: self.batcher.run_job(job)
            )
        except CacheCapacityError as error:  # The model's sample does not fit, so the degraded reason is "model".
            raise MemoryError(str(error)) from None

    def score_with_fallback(
        self, context: RequestContext, chunk: CandidateChunk, reason: DegradedReason
    ) -> ScoredCandidates:
        """Score by popularity from cached records, else by the cached trending counts, else by the caller's order."""
        graph_cache, scenario = self._graph_cache, context.scenario
        # A control bucket must keep the caller's order, or an outage would change what it measures.
        if not context.is_passthrough and context.schema is graph_cache.records.schema:
            if not len(graph_cache.records.find_missing(chunk.keys, stale=False)):
                sample = scenario.fallback.sample(graph_cache.graph, context.build_queries(chunk.keys))
                scores = scenario.fallback.predict([sample])
                return ScoredCandidates(chunk.indices, scores, scenario.fallback.name, reason)
            counts = {} if scenario.edge_type is None else graph_cache.get_recent_counts(scenario.edge_type)
            scores = np.array([counts.get(key, 0) for key in chunk.keys.tolist()], np.float64)
            if scores.any():
                return ScoredCandidates(chunk.indices, scores, "trending", reason)
        return ScoredCandidates(chunk.indices, build_rank_scores(len(chunk.keys)), PassthroughScorer.name, reason)
