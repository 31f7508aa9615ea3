"""The throughput of sampling and scoring by batch size, on cached records, for `agcn bench`."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agcn_core.config.root import Config
from agcn_core.device.discovery import create_backend
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import ModelScorer
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.engine.device_models import DeviceModels
from agcn_service.engine.protocol import ModelKey

BATCH_SIZES = (1, 8, 64)  # In queries.


def _build_batch_runner(config: Config, graph_cache: GraphCache, scorer: Scorer) -> Callable[[Queries], Any]:
    """Return what a worker runs for a batch or, with `device: cuda`, what an engine runs for a history network."""
    if config.device != "cuda" or not (isinstance(scorer, ModelScorer) and scorer.is_history_network):
        return lambda queries: scorer.predict([scorer.sample(graph_cache.graph, queries)])
    key = ModelKey(str(scorer.directory), scorer.manifest.version)
    models = DeviceModels(create_backend(config.engine.backend), graph_cache.records)
    models.load_models({key: scorer}, config.engine.half_memory_bytes)

    def run_batch(queries: Queries) -> Any:
        batch = models.plan_batch(key, queries)
        assert batch is not None
        return models.run_batch(batch)

    return run_batch


async def measure_throughputs(
    config: Config, graph_cache: GraphCache, scorer: Scorer, queries: Sequence[Queries]
) -> list[float]:
    """Time batches of `queries`, once their records are cached and on the device.

    Args:
        config: Its `device` is "cpu" or "cuda".
        graph_cache: A cache whose changes have never been taken.
        scorer: The scorer to time.
        queries: Single queries. They are repeated if there are fewer than a batch needs.

    Returns:
        The median pairs a second for each of BATCH_SIZES.

    Raises:
        StoreError: If a read fails, or a batch's records do not fit in the cache.
    """
    run_batch = _build_batch_runner(config, graph_cache, scorer)
    throughputs = []
    for batch_size in BATCH_SIZES:
        rates = []
        for start in range(0, len(queries), batch_size):
            parts = [queries[index % len(queries)] for index in range(start, start + batch_size)]
            await _cache_records(graph_cache, scorer, Queries.concatenate(parts))
            run_batch(parts[0])  # It also transfers the new records.
            start_time = time.perf_counter()
            run_batch(batch := Queries.concatenate(parts))
            rates.append(len(batch.targets) / (time.perf_counter() - start_time))
        throughputs.append(float(np.median(rates)))
    return throughputs


async def _cache_records(graph_cache: GraphCache, scorer: Scorer, queries: Queries) -> None:
    async def find_missing() -> Any:
        scorer.sample(graph_cache.graph, queries)
        return scorer.get_missing_keys().copy()

    await graph_cache.ensure_cached(queries.targets[:0], find_missing=find_missing)
