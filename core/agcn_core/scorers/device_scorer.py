"""Scoring a complete graph's pairs with a history model on a device, for `agcn score` and `agcn evaluate`."""

import copy
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array, Scores
from agcn_core.device.backend import Backend
from agcn_core.device.discovery import create_backend
from agcn_core.device.executor import DeviceExecutor, check_agreement
from agcn_core.device.graph_mirror import upload_graph
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.types import Queries
from agcn_core.scorers.model import ModelScorer, convert_logits

logger = logging.getLogger("agcn")


def create_executor(backend: Backend, device_graph: Graph, model: ModelScorer, max_bytes: int) -> DeviceExecutor:
    """Put the history network of `model` on a device that has `device_graph`, in `max_bytes` of its memory."""
    sampler = HistorySampler(model.sampler.spec, model.sampler.vocabulary)
    return DeviceExecutor(backend, device_graph, sampler, model.network, model.manifest.network, max_bytes)


class _Sample(NamedTuple):
    graph: Graph  # A complete graph does not change, so all the work can wait for `predict`.
    queries: Queries


class DeviceScorer:
    """Scores one complete graph with `model` on a device. Its first batch is checked against the CPU.

    If the device fails under `device: auto`, the rest is scored on the CPU. Under `device: cuda` that is an AgcnError.
    """

    def __init__(self, model: ModelScorer) -> None:
        self.name = model.name
        self.device: str = model.config.engine.backend
        self._model = model
        self._executor: DeviceExecutor | None = None
        self._has_failed = False

    def sample(self, graph: Graph, queries: Queries) -> _Sample:
        return _Sample(graph, queries)

    def get_missing_keys(self) -> Int64Array:
        return np.empty(0, np.int64)

    def predict(self, samples: Sequence[_Sample]) -> Scores:
        return np.concatenate([self._score_queries(*sample) for sample in samples])

    def _score_queries(self, graph: Graph, queries: Queries) -> Scores:
        if not self._has_failed:
            try:
                return self._score_on_device(graph, queries)
            except Exception as error:  # The errors of CUDA's libraries share no base class.
                if self._model.config.device == "cuda":
                    raise AgcnError(f"device is cuda, but the GPU failed: {get_first_line(error)}") from None
                logger.warning("The GPU failed, so scoring continues on the CPU: %s", get_first_line(error))
                self._has_failed = True
        return self._model.predict([self._model.sample(graph, queries)])

    def _score_on_device(self, graph: Graph, queries: Queries) -> Scores:
        is_first_batch = self._executor is None
        if self._executor is None:
            backend, max_bytes = create_backend(self.device), self._model.config.engine.memory_mb << 20
            self._executor = create_executor(backend, upload_graph(backend, graph), self._model, max_bytes)
        blocks = self._executor.plan_blocks(graph, self._model.adapt_queries(queries))
        assert blocks is not None
        logits = self._executor.compute_logits(blocks, len(queries.targets))
        if is_first_batch:
            check_agreement(logits, self._model.compute_logits([self._model.sample(graph, queries)]))
        return convert_logits(logits)

    def clone(self) -> "DeviceScorer":
        scorer = copy.copy(self)
        scorer._model, scorer._executor = self._model.clone(), None
        return scorer
