"""The part of the scoring stage that uses an engine, and the choice between the engine and this worker's CPU."""

import asyncio
import time
from collections import defaultdict

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.cost_model import CostModel
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import convert_logits
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.deployment import Deployment
from agcn_service.engine.client import EngineClient, EngineUnavailableError
from agcn_service.engine.protocol import JobResult
from agcn_service.errors import ScoringUnavailableError
from agcn_service.ranking.batcher import Batcher
from agcn_service.ranking.candidates import CandidateChunk, ScoredCandidates
from agcn_service.ranking.context import RequestContext

# Each request that prefers the CPU lowers the engine's estimate by a tenth of this, so that it is measured again.
_UNUSED_DECAY_SHARE = 0.01


class EngineStage:
    """Scores through `client`.

    Attributes:
        job_count: The number of lists that an engine scored, since the owner last reset it.
    """

    def __init__(self, client: EngineClient, graph_cache: GraphCache, batcher: Batcher) -> None:
        self.client = client
        self.job_count = 0
        self._graph_cache, self._batcher = graph_cache, batcher
        # By scorer name: the round trip without reads from the store. It starts low, so that it is measured.
        self._costs = defaultdict[str, CostModel](lambda: CostModel(3e-4, 1e-6))

    def configure(self, deployment: Deployment) -> None:
        """Ask the engines for the models of `deployment`, and discard the measured costs."""
        self._config = deployment.config
        self._costs.clear()
        scorers = [scorer for scorer, _ in deployment.scorers.values() if deployment.config.device != "cpu"]
        self.client.set_scorers(scorers)

    def get_device(self, scorer: Scorer) -> str:
        """Return the device on which `scorer` can run now."""
        return self._config.engine.backend if self.client.is_ready(scorer) else scorer.device

    def is_preferred(self, context: RequestContext, candidate_count: int) -> bool:
        """Return whether an engine is ready and, unless `device` is "cuda", is expected to be faster than the CPU."""
        scorer = context.assignment.scorer
        if not self.client.is_ready(scorer):
            return False
        if self._config.device == "cuda":
            return True
        cost = self._costs[scorer.name]
        cpu_seconds = self._batcher.backlog_seconds + self._batcher.costs[scorer.name].estimate_seconds(candidate_count)
        if cost.estimate_seconds(candidate_count) <= cpu_seconds:
            return True
        cost.decay(candidate_count, _UNUSED_DECAY_SHARE)
        return False

    async def score_candidates(self, context: RequestContext, chunk: CandidateChunk) -> ScoredCandidates:
        """Score `chunk`, whatever its size. Call it in `enforce_deadline`.

        Raises:
            EngineUnavailableError: If the worker must score `chunk` itself.
            ScoringUnavailableError: If the engine's store failed, or the deadline cannot be met.
        """
        name = context.assignment.scorer.name
        if not len(chunk.keys):
            return ScoredCandidates(chunk.indices, np.empty(0), name)
        start_time, store_seconds = time.perf_counter(), 0.0
        try:
            result = await self._run_job(context, context.build_queries(chunk.keys, chunk.indices), context.deadline)
            store_seconds = result.store_seconds
        finally:  # A timeout is a measurement too.
            self._costs[name].add_measurement(len(chunk.keys), time.perf_counter() - start_time - store_seconds)
        self.job_count += 1
        if context.is_source_known is None:
            context.is_source_known = result.is_source_known
        context.timings.store += result.store_seconds
        context.timings.sample += result.sample_seconds
        context.timings.model += result.model_seconds
        scores = convert_logits(np.frombuffer(result.values, np.float32))
        return ScoredCandidates(chunk.indices, scores, name, None, result.cold_target_count, result.is_cold_source)

    async def find_best_targets(
        self, context: RequestContext, keys: Int64Array, best_count: int, deadline: float
    ) -> Int64Array:
        """Return the best of the catalogue and `keys`, best first, or none unless an engine does so by `deadline`."""
        if not self.client.is_ready(context.assignment.scorer):
            return NO_KEYS
        try:
            async with asyncio.timeout(deadline - time.perf_counter()):
                result = await self._run_job(context, context.build_queries(keys), deadline, best_count)
        except (EngineUnavailableError, ScoringUnavailableError, TimeoutError):
            return NO_KEYS
        return np.frombuffer(result.values, np.int64)

    async def _run_job(
        self, context: RequestContext, queries: Queries, deadline: float, best_count: int = 0
    ) -> JobResult:
        visitor_record = self._graph_cache.get_local_record(context.source_key)
        return await self.client.run_job(context.assignment.scorer, queries, deadline, visitor_record, best_count)
