"""A worker's queue of scoring jobs: it merges queued jobs into batches, and sheds requests that would time out."""

import asyncio
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from agcn_core.arrays import NO_KEYS, Int64Array, Scores
from agcn_core.cost_model import CostModel
from agcn_core.graph.schema import Schema
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.errors import ScoringUnavailableError
from agcn_service.ranking.candidates import MAX_CHUNK_SIZE
from agcn_service.results import Timings

MAX_IN_FLIGHT = 1024
_MAX_BATCH_ROWS = {"cpu": 512, "cuda": 2048}
# Of a request's remaining budget. Parsing requests and writing responses, shed ones too, needs the same CPU.
_MAX_BACKLOG_SHARE = 0.3


@dataclass(slots=True)
class ScoringJob:
    """One chunk of a request. Each run sets one of `scores`, `missing_keys` and `error`."""

    scorer: Scorer
    schema: Schema
    queries: Queries
    deadline: float
    timings: Timings
    is_first_chunk: bool
    completion: asyncio.Future[None] | None = None
    sample: Any = None
    sample_seconds: float = 0.0
    scores: Scores | None = None
    missing_keys: Int64Array | None = None
    error: Exception | None = None


class Batcher:
    def __init__(self, graph_cache: GraphCache) -> None:
        self._graph_cache = graph_cache
        self._queue: deque[ScoringJob] = deque()
        self._drain_task: asyncio.Task[None] | None = None
        self._gpu_executor = ThreadPoolExecutor(1, "agcn-gpu")
        self.in_flight = 0  # The number of admitted requests.
        self.backlog_seconds = 0.0
        self.costs = defaultdict[str, CostModel](lambda: CostModel(1e-4, 5e-6))  # By scorer name.

    def close(self) -> None:
        self._gpu_executor.shutdown()

    def admit_request(self, scorer: Scorer, candidate_count: int, remaining_seconds: float) -> float:
        """Add a request to the backlog, and return its estimated cost in seconds for `release_request`.

        Raises:
            ScoringUnavailableError: If the backlog is too long for `remaining_seconds`, or at MAX_IN_FLIGHT.
        """
        is_backlogged = self.backlog_seconds > _MAX_BACKLOG_SHARE * remaining_seconds
        if self.in_flight and (is_backlogged or self.in_flight >= MAX_IN_FLIGHT):
            raise ScoringUnavailableError("overload")
        estimated_seconds = self.costs[scorer.name].estimate_seconds(min(candidate_count, MAX_CHUNK_SIZE))
        self.in_flight += 1
        self.backlog_seconds += estimated_seconds
        return estimated_seconds

    def release_request(self, estimated_seconds: float) -> None:
        self.in_flight -= 1
        self.backlog_seconds -= estimated_seconds

    async def run_job(self, job: ScoringJob) -> Int64Array:
        """Sample and score `job`. A request's first chunk skips the queue if the worker is otherwise idle.

        Returns:
            The keys to fetch before running `job` again. If there are none, `job.scores` is set.
        """
        if job.is_first_chunk and self.in_flight <= 1 and job.scorer.device == "cpu":
            if self._sample_job(job):
                self._predict_batch([job])
        else:
            job.completion = asyncio.get_running_loop().create_future()
            self._queue.append(job)
            if self._drain_task is None or self._drain_task.done():
                self._drain_task = asyncio.create_task(self._drain_queue())
            await job.completion
        if job.error:
            raise job.error
        return NO_KEYS if job.missing_keys is None else job.missing_keys

    async def _drain_queue(self) -> None:
        gpu_task: asyncio.Task[None] | None = None
        while self._queue or gpu_task:
            batch = self._sample_next_batch()
            if gpu_task:  # It ran while this batch was sampled.
                await gpu_task
                gpu_task = None
            if batch and batch[0].scorer.device != "cpu":
                gpu_task = asyncio.create_task(self._predict_batch_on_gpu(batch))
            elif batch:
                self._predict_batch(batch)
                _complete_jobs(batch)
            await asyncio.sleep(0)  # Lets new requests record their start time, and expired ones take their fallback.

    def _sample_next_batch(self) -> list[ScoringJob]:
        """Sample the jobs at the head of the queue that share a scorer, as long as the batch meets every deadline."""
        batch: list[ScoringJob] = []
        row_count = 0
        deadline = float("inf")
        while self._queue:
            job = self._queue[0]
            row_count += len(job.queries.targets)
            deadline = min(deadline, job.deadline)
            if batch and (
                job.scorer is not batch[0].scorer
                or row_count > _MAX_BATCH_ROWS[job.scorer.device]
                or time.perf_counter() + self.costs[job.scorer.name].estimate_seconds(row_count) > deadline
            ):
                break
            self._queue.popleft()
            is_awaited = job.completion is not None and not job.completion.done()
            if not (is_awaited and self._sample_job(job)):
                _complete_jobs([job])
                break
            batch.append(job)
        return batch

    def _sample_job(self, job: ScoringJob) -> bool:
        """Sample `job`, and return whether its sample is ready for prediction."""
        start_time = time.perf_counter()
        row_count = len(job.queries.targets)
        try:
            cost = self.costs[job.scorer.name]
            if start_time + cost.estimate_seconds(row_count) > job.deadline:
                cost.decay(row_count)
                raise ScoringUnavailableError("deadline")
            if job.schema is not self._graph_cache.records.schema:
                # The store was loaded with another schema, and the configuration has not been reloaded yet.
                raise ScoringUnavailableError("model")
            job.sample = job.scorer.sample(self._graph_cache.graph, job.queries)
            missing_keys = job.scorer.get_missing_keys()
            job.missing_keys = missing_keys.copy() if len(missing_keys) else None
        except Exception as error:
            job.error = error
        job.sample_seconds = time.perf_counter() - start_time
        job.timings.sample += job.sample_seconds
        return job.error is None and job.missing_keys is None

    async def _predict_batch_on_gpu(self, batch: list[ScoringJob]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._gpu_executor, self._predict_batch, batch)
        _complete_jobs(batch)

    def _predict_batch(self, batch: list[ScoringJob]) -> None:
        start_time = time.perf_counter()
        scorer = batch[0].scorer
        try:
            scores = scorer.predict([job.sample for job in batch])
        except Exception as error:
            for job in batch:
                job.error = error
            return
        predict_seconds = time.perf_counter() - start_time
        offset = 0
        for job in batch:
            row_count = len(job.queries.targets)
            job.scores = scores[offset : offset + row_count]
            offset += row_count
            job.timings.model += predict_seconds
            seconds = job.sample_seconds + predict_seconds * row_count / len(scores)
            self.costs[scorer.name].add_measurement(row_count, seconds)


def _complete_jobs(jobs: list[ScoringJob]) -> None:
    for job in jobs:
        if job.completion and not job.completion.done():
            job.completion.set_result(None)
