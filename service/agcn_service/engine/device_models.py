"""The models on one device, beside the mirror of a record cache that they read."""

import gc
from collections.abc import Mapping
from typing import NamedTuple

from agcn_core.arrays import Float32Array
from agcn_core.cost_model import CostModel
from agcn_core.device.backend import Backend
from agcn_core.device.executor import DeviceExecutor, check_agreement
from agcn_core.device.graph_mirror import GraphChanges, GraphMirror
from agcn_core.graph.record_cache import RecordCache
from agcn_core.sampler.history.sampler import PlannedBlock
from agcn_core.sampler.types import Queries
from agcn_core.scorers.device_scorer import create_executor
from agcn_core.scorers.model import ModelScorer
from agcn_service.engine.protocol import ModelKey


class DeviceModel(NamedTuple):
    executor: DeviceExecutor
    cost: CostModel  # Of a batch.


class PlannedBatch(NamedTuple):
    """All that the device needs for a batch. It does not refer to the cache, which may change meanwhile."""

    changes: GraphChanges
    executor: DeviceExecutor
    blocks: list[PlannedBlock]
    pair_count: int
    cpu_logits: Float32Array | None  # For a model's first batch, which checks the device.


class DeviceModels:
    """`plan_batch` and `read_changes` run in the cache's thread, and all else in one thread that owns the device.

    Each of their results must reach the device, in order, since it holds changes that are reported only once.
    """

    def __init__(self, backend: Backend, records: RecordCache) -> None:
        self.records = records
        self.models: dict[ModelKey, DeviceModel] = {}
        self._backend = backend
        self._mirror = GraphMirror(backend, records.graph)
        self._unchecked_scorers: dict[ModelKey, ModelScorer] = {}

    def load_models(self, scorers: Mapping[ModelKey, ModelScorer], max_bytes: int) -> None:
        """Replace all models with those of `scorers`, which get equal shares of `max_bytes` of device memory."""
        self._backend.synchronize()
        self.models = {}
        gc.collect()  # Frees their memory now. Freeing any during a capture would abort it.
        for key, scorer in scorers.items():
            executor = create_executor(self._backend, self._mirror.graph, scorer, max_bytes // len(scorers))
            self.models[key] = DeviceModel(executor, executor.prepare_all_shapes())
        self._unchecked_scorers = dict(scorers)

    def plan_batch(self, key: ModelKey, queries: Queries) -> PlannedBatch | None:
        """Plan `queries`, or return None if the model's sampler reports missing records."""
        executor = self.models[key].executor
        blocks = executor.plan_blocks(self.records.graph, queries)
        if blocks is None:
            return None
        scorer = self._unchecked_scorers.pop(key, None)
        cpu_logits = scorer.compute_logits([scorer.sample(self.records.graph, queries)]) if scorer else None
        return PlannedBatch(self.read_changes(), executor, blocks, len(queries.targets), cpu_logits)

    def read_changes(self) -> GraphChanges:
        """Copy what was written to the cache since the last call, or since the last planned batch."""
        return self._mirror.read_changes(*self.records.take_changes())

    def apply_changes(self, changes: GraphChanges) -> None:
        """Update the mirror."""
        self._mirror.apply_changes(changes)

    def run_batch(self, batch: PlannedBatch) -> Float32Array:
        """Update the mirror, and return the logits of the batch's pairs. Any exception means that the device failed."""
        self.apply_changes(batch.changes)
        logits = batch.executor.compute_logits(batch.blocks, batch.pair_count)
        if batch.cpu_logits is not None:
            check_agreement(logits, batch.cpu_logits)
        return logits
