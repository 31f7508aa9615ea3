"""Sampling of training batches on a thread pool, ahead of the thread that optimises."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from agcn_core.device.backend import Backend
from agcn_core.graph.adjacency import Graph
from agcn_core.model.directory import ModelMetadata
from agcn_core.sampler.factory import build_sampler
from agcn_core.sampler.history.sampler import HistorySampler, PlannedBlock
from agcn_core.sampler.types import InputBlock
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.scorers.batch_scoring import cache_per_thread, count_cpu_cores
from agcn_export.datasets import Batch
from agcn_export.device_sampler import DeviceSampler, plan_blocks

_THREAD_LIMIT = 4  # Sampling takes about twice as long as optimising, so more threads would only wait.
# It does not depend on the core count, because drawing a batch consumes random numbers even if it is never used.
_PREFETCH_COUNT = 6

SampledBatch = tuple[Batch, list[InputBlock]]


class BatchSampler:
    """Computes the inputs of the network that `metadata` describes. The results do not depend on the thread count.

    With `backend`, the pool only plans a history network's batches, and their inputs are tensors on that device.
    """

    def __init__(self, graph: Graph, metadata: ModelMetadata, vocabulary: Vocabulary, backend: Backend | None) -> None:
        self._graph = graph
        self._get_sampler = cache_per_thread(lambda: build_sampler(metadata.sampler, metadata.network, vocabulary))
        self._device_sampler = backend and DeviceSampler(backend, graph, HistorySampler(metadata.sampler, vocabulary))
        self._pool = ThreadPoolExecutor(min(count_cpu_cores(), _THREAD_LIMIT))

    def close(self) -> None:
        """Cancel the batches that are not started, and wait for the others."""
        self._pool.shutdown(cancel_futures=True)

    def sample_batches(self, batches: Iterator[Batch]) -> Iterator[SampledBatch]:
        """Yield each of `batches` with its inputs, in order."""
        pending: deque[tuple[Batch, Future[list[Any]]]] = deque()
        for batch in batches:
            pending.append((batch, self._pool.submit(self._start_batch, batch)))
            if len(pending) > _PREFETCH_COUNT:
                yield self._finish_batch(*pending.popleft())
        while pending:
            yield self._finish_batch(*pending.popleft())

    def _start_batch(self, batch: Batch) -> list[InputBlock] | list[PlannedBlock]:
        sampler = self._get_sampler()
        if self._device_sampler:
            return plan_blocks(cast(HistorySampler, sampler), self._graph, batch.queries)
        return sampler.build_blocks([sampler.sample(self._graph, batch.queries)])

    def _finish_batch(self, batch: Batch, future: Future[list[Any]]) -> SampledBatch:
        blocks = future.result()
        return batch, list(map(self._device_sampler.run_block, blocks)) if self._device_sampler else blocks
