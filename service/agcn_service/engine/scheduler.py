"""The engine's queue: it reads the records that jobs need, and forms batches while the device is busy."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

import numpy as np

from agcn_core.arrays import NO_KEYS, Float32Array, Int64Array, is_in_sorted
from agcn_core.config.model import TASK_TYPES
from agcn_core.device.executor import TARGET_COUNTS
from agcn_core.graph.adjacency import count_cold_nodes
from agcn_core.sampler.types import Queries
from agcn_service.cache.graph_cache import MAX_FETCH_ROUNDS, GraphCache
from agcn_service.engine.catalogues import Catalogues
from agcn_service.engine.device_models import DeviceModels, PlannedBatch
from agcn_service.engine.jobs import PendingJob, send_replies
from agcn_service.engine.protocol import Channel, Job, JobFailure, JobResult, MessageKind
from agcn_service.errors import DegradedReason
from agcn_service.observability.logging import log_rate_limited
from agcn_service.store.errors import StoreError


class Scheduler:
    """Holds each job until it has exactly one reply.

    Attributes:
        device_models: The models that can be scored, or None while there are none.
        has_jobs: Set while the queue may hold a job.
    """

    def __init__(self, graph_cache: GraphCache) -> None:
        self.device_models: DeviceModels | None = None
        self.has_jobs = asyncio.Event()
        self._graph_cache = graph_cache
        self._catalogues = Catalogues(graph_cache)
        self._arrived: list[PendingJob] = []
        self._queue: deque[PendingJob] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy_until = 0.0  # The estimated end of the batch on the device.

    def submit_job(self, channel: Channel, message: Job) -> None:
        """Accept a job. The jobs that arrive in one iteration of the event loop share the read of their sources."""
        job = PendingJob.from_message(channel, message)
        if not self._is_scorable(job):
            self._fail_jobs([job], None)
            return
        if message.visitor_record is not None:
            job.source_key = self._graph_cache.add_local_record(message.visitor_record)
            job.queries.headers["source"] = job.source_key
        if job.best_count:
            self._start_task([job], self._add_catalogue(job))
            return
        if not self._arrived:
            self._start_task(self._arrived, self._read_arrived_sources())
        self._arrived.append(job)

    def _is_scorable(self, job: PendingJob) -> bool:
        models = self.device_models
        return models is not None and models.records is self._graph_cache.records and job.model in models.models

    def _start_task(self, jobs: list[PendingJob], preparation: Coroutine[Any, Any, bool]) -> None:
        """Queue `jobs` if `preparation` returns True, and fail them otherwise."""

        async def prepare_jobs() -> None:
            start_time = time.perf_counter()
            try:
                is_ready = await preparation
            except StoreError:
                self._fail_jobs(jobs, "store")
                return
            except Exception as error:
                log_rate_limited(logging.ERROR, "The engine cannot read a job's records.", error)
                is_ready = False
            if not is_ready:
                self._fail_jobs(jobs, None)
                return
            seconds = time.perf_counter() - start_time
            for job in jobs:
                job.store_seconds += seconds
            self._queue.extend(jobs)
            self.has_jobs.set()

        task = asyncio.create_task(prepare_jobs())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read_arrived_sources(self) -> bool:
        jobs, self._arrived = self._arrived, []
        await self._graph_cache.fetch_records(NO_KEYS, tuple(job.source_key for job in jobs))
        return True

    async def _fetch_missing(self, keys: Int64Array) -> bool:
        await self._graph_cache.fetch_records(keys)
        return True

    async def _add_catalogue(self, job: PendingJob) -> bool:
        """Add the catalogue to the targets of `job`, if the device can score it after its backlog and in time."""
        if self.device_models is None or not self._is_scorable(job):
            return False
        executor, cost = self.device_models.models[job.model]
        try:
            keys = await asyncio.wait_for(
                self._catalogues.load_keys(TASK_TYPES[executor.sampler.spec.task][1]),
                job.deadline - time.perf_counter(),
            )
        except TimeoutError:
            return False
        await self._graph_cache.fetch_records(NO_KEYS, (job.source_key,))
        if keys is None or not len(keys):
            return False
        queued_pair_count = sum(len(queued.queries.targets) for queued in self._queue)
        if (
            max(self._busy_until, time.perf_counter()) + cost.estimate_seconds(queued_pair_count + len(keys))
            > job.deadline
        ):
            return False
        targets = np.concatenate([keys, job.queries.targets[~is_in_sorted(job.queries.targets, keys)]])
        job.queries.headers["end"] = len(targets)
        feature_count = len(executor.sampler.spec.candidate_features)
        job.queries = job.queries._replace(targets=targets).with_missing_features(feature_count)
        return True

    def plan_next_batch(self) -> tuple[list[PendingJob], PlannedBatch] | None:
        """Take queued jobs for the device, and plan them. Return None once the queue is empty."""
        while self._queue:
            jobs = self._take_jobs()
            if not jobs or self.device_models is None:
                continue
            batch = self.device_models.plan_batch(jobs[0].model, Queries.concatenate([job.queries for job in jobs]))
            if batch is None:
                complete_jobs = [job for job in jobs if not self._start_fetch(self.device_models, job)]
                self._queue.extendleft(reversed(complete_jobs))
                continue
            cost = self.device_models.models[jobs[0].model].cost
            self._busy_until = time.perf_counter() + cost.estimate_seconds(batch.pair_count)
            return jobs, batch
        self.has_jobs.clear()
        return None

    def _take_jobs(self) -> list[PendingJob]:
        """Take the oldest job, and later ones of its model while they fit in a block and all meet their deadlines."""
        first_job = self._queue[0]
        if self.device_models is None or not self._is_scorable(first_job):
            self._fail_jobs([self._queue.popleft()], None)
            return []
        executor, cost = self.device_models.models[first_job.model]
        jobs: list[PendingJob] = []
        other_jobs: list[PendingJob] = []
        now, deadline = time.perf_counter(), float("inf")
        pair_count = group_count = 0
        while self._queue:
            job = self._queue.popleft()
            target_count = len(job.queries.targets)
            if job.model != first_job.model:
                other_jobs.append(job)
            elif now + cost.estimate_seconds(target_count) > job.deadline:
                if now < job.deadline:
                    cost.decay(target_count)
                self._fail_jobs([job], "deadline")
            else:
                pair_count += target_count
                group_count -= -target_count // TARGET_COUNTS[-1]
                deadline = min(deadline, job.deadline)
                is_full = group_count > executor.max_group_count or now + cost.estimate_seconds(pair_count) > deadline
                if jobs and is_full:
                    other_jobs.append(job)
                    break
                jobs.append(job)
        self._queue.extendleft(reversed(other_jobs))
        return jobs

    def _start_fetch(self, device_models: DeviceModels, job: PendingJob) -> bool:
        """If `job` lacks records, fetch them in the background and return True."""
        sampler = device_models.models[job.model].executor.sampler
        sampler.find_groups(self._graph_cache.graph, job.queries)
        missing_keys = sampler.get_missing_keys().copy()
        if not len(missing_keys):
            return False
        job.fetch_count += 1
        if job.fetch_count > MAX_FETCH_ROUNDS:
            log_rate_limited(logging.WARNING, "A job's records do not fit in the engine; raise engine.memory_mb.")
            self._fail_jobs([job], None)
        else:
            self._start_task([job], self._fetch_missing(missing_keys))
        return True

    def count_cold_nodes(self, jobs: Sequence[PendingJob]) -> list[tuple[int, bool, bool]]:
        """Return the fields of each `JobResult` from `cold_target_count` on, while the jobs' records are cached."""
        graph, ids = self._graph_cache.graph, self._graph_cache.records.ids
        return [(*count_cold_nodes(graph, job.queries.targets, job.source_key), job.source_key in ids) for job in jobs]

    def complete_jobs(
        self,
        jobs: Sequence[PendingJob],
        logits: Float32Array,
        cold_counts: Sequence[tuple[int, bool, bool]],
        seconds: tuple[float, float],
    ) -> None:
        """Reply to the jobs of a batch, whose planning and whose run on the device took `seconds`."""
        self._busy_until = 0.0
        replies, start = [], 0
        for job, cold_count in zip(jobs, cold_counts, strict=True):
            self._graph_cache.release_local_record(job.source_key)
            end = start + len(job.queries.targets)
            values = job.encode_values(logits[start:end])
            replies.append((job, JobResult(job.id, values, *cold_count, job.store_seconds, *seconds)))
            start = end
        send_replies(MessageKind.result, replies)

    def _fail_jobs(self, jobs: Sequence[PendingJob], reason: DegradedReason | None) -> None:
        for job in jobs:
            self._graph_cache.release_local_record(job.source_key)
        send_replies(MessageKind.failure, [(job, JobFailure(job.id, reason)) for job in jobs])

    def fail_queued_jobs(self) -> None:
        """Return all queued jobs to their workers."""
        self._fail_jobs(self._queue, None)
        self._queue.clear()
