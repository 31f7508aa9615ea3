"""The engine's process: its connections, its models, and the loop that feeds the device."""

import asyncio
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from agcn_core.config.root import Config
from agcn_core.device.discovery import create_backend
from agcn_core.errors import AgcnError
from agcn_core.graph.schema import Schema
from agcn_core.scorers.model import ModelScorer
from agcn_core.warmup import warm_up_cache, warm_up_scorer
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.preload import preload_after_resets
from agcn_service.cache.write_barrier import register_worker
from agcn_service.engine.device_models import DeviceModels
from agcn_service.engine.protocol import STATUS_INTERVAL_SECONDS, Channel, Job, MessageKind, ModelKey
from agcn_service.engine.scheduler import Scheduler
from agcn_service.observability.logging import logger
from agcn_service.store.client.client import RedisClient
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.reader.bulk_reader import BulkReader

T = TypeVar("T")

_STALL_SECONDS = 1.0  # While one batch has taken longer, workers are told that no model is ready.
_BATCH_TIMEOUT_SECONDS = 10.0
_LOAD_TIMEOUT_SECONDS = 600.0


class Engine:
    """Scores the jobs of all workers. A failure of the device raises from `run_device`, and ends the process."""

    def __init__(self, config: Config, graph_cache: GraphCache) -> None:
        self._config, self._graph_cache = config, graph_cache
        self._scheduler = Scheduler(graph_cache)
        self._models_by_channel: dict[Channel, set[ModelKey]] = {}
        self._requested_models: set[ModelKey] = set()  # As of the last load, including those that could not be loaded.
        self._device_models: DeviceModels | None = None
        # ONNX Runtime keeps a CUDA graph for the thread that captured it. The event loop runs while this thread waits.
        self._device_thread = ThreadPoolExecutor(1, "agcn-device")
        self._device_start_time: float | None = None

    def create_channel(self) -> Channel:
        """Return the protocol for a worker's connection."""
        return Channel(self._handle_message, lambda channel: self._set_models(channel, None))

    def _handle_message(self, channel: Channel, kind: int, fields: Any) -> None:
        if kind == MessageKind.job:
            self._scheduler.submit_job(channel, Job(*fields))
        else:
            self._set_models(channel, {ModelKey(*key) for key in fields})

    def _set_models(self, channel: Channel, keys: set[ModelKey] | None) -> None:
        if keys is None:
            self._models_by_channel.pop(channel, None)
        else:
            self._models_by_channel[channel] = keys
            self._scheduler.has_jobs.set()

    async def send_statuses(self, on_status: Callable[[], None]) -> None:
        """Tell the workers which models are ready, and call `on_status`, every STATUS_INTERVAL_SECONDS."""
        while True:
            models, start_time = self._scheduler.device_models, self._device_start_time
            is_stalled = start_time is not None and time.perf_counter() - start_time > _STALL_SECONDS
            keys = [] if models is None or is_stalled else list(models.models)
            for channel in self._models_by_channel:
                if channel.is_writable:
                    channel.send_messages(MessageKind.status, keys)
            on_status()
            self._scheduler.has_jobs.set()  # So that an idle device receives the cache's changes.
            await asyncio.sleep(STATUS_INTERVAL_SECONDS)

    async def run_device(self) -> None:
        """Run a batch whenever the device is free and a job is queued, so that an idle engine adds no wait."""
        scheduler = self._scheduler
        last_transfer_time = 0.0
        while True:
            await scheduler.has_jobs.wait()
            await self._update_models()
            start_time, models = time.perf_counter(), self._device_models
            planned = scheduler.plan_next_batch()
            if planned and models:
                jobs, batch = planned
                cold_counts = scheduler.count_cold_nodes(jobs)
                last_transfer_time = time.perf_counter()
                logits = await self._call_device(_BATCH_TIMEOUT_SECONDS, models.run_batch, batch)
                device_seconds = time.perf_counter() - last_transfer_time
                models.models[jobs[0].model].cost.add_measurement(batch.pair_count, device_seconds)
                scheduler.complete_jobs(jobs, logits, cold_counts, (last_transfer_time - start_time, device_seconds))
            elif models and start_time - last_transfer_time > STATUS_INTERVAL_SECONDS:
                last_transfer_time = start_time
                await self._call_device(_BATCH_TIMEOUT_SECONDS, models.apply_changes, models.read_changes())

    async def _update_models(self) -> None:
        """Load all requested models if one is new, or the schema has changed. Until then, the device is untouched.

        Models that no worker uses any more stay until the next load, which their replacements cause.
        """
        keys, records = set[ModelKey]().union(*self._models_by_channel.values()), self._graph_cache.records
        has_mirror = self._device_models is not None and self._device_models.records is records
        if not keys or (has_mirror and keys <= self._requested_models):
            return
        self._scheduler.device_models = None
        self._scheduler.fail_queued_jobs()
        if not has_mirror:
            self._device_models = None  # Frees the device's memory first.
            self._device_models = await self._call_device(
                _LOAD_TIMEOUT_SECONDS, lambda: DeviceModels(create_backend(self._config.engine.backend), records)
            )
        await self._call_device(_LOAD_TIMEOUT_SECONDS, self._load_models, keys)
        self._scheduler.device_models = self._device_models

    async def _call_device(self, timeout_seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        self._device_start_time = time.perf_counter()
        try:
            async with asyncio.timeout(timeout_seconds):
                return await asyncio.get_running_loop().run_in_executor(self._device_thread, function, *arguments)
        finally:
            self._device_start_time = None

    def _load_models(self, keys: set[ModelKey]) -> None:
        """Leave out a model that was replaced or does not fit the store, since its workers are about to reload."""
        assert self._device_models is not None
        schema, scorers = self._device_models.records.schema, {}
        for key in sorted(keys):
            with suppress(AgcnError):
                scorer = ModelScorer(Path(key.directory), self._config, None)
                if scorer.manifest.version == key.version and not scorer.manifest.sampler.graph.describe_difference(
                    schema
                ):
                    warm_up_scorer(scorer, schema)
                    scorers[key] = scorer
        self._requested_models = keys
        self._device_models.load_models(scorers, self._config.engine.half_memory_bytes)
        if scorers:
            names = ", ".join(scorer.name for scorer in scorers.values())
            logger.info("The engine scores %s on the device %s.", names, self._config.engine.backend)


async def run_engine(config: Config, url: str, socket_path: str, on_status: Callable[[], None]) -> None:
    """Serve jobs on `socket_path` until the device fails.

    Args:
        config: The project's configuration.
        url: The store's URL.
        socket_path: The Unix socket to create.
        on_status: Called every STATUS_INTERVAL_SECONDS while the event loop runs.

    Raises:
        StoreError: If the store is unreachable at the start.
    """
    schema = Schema.from_config(config)
    warm_up_cache(schema)
    async with AsyncExitStack() as stack:
        store = await GraphStore.connect(config, url)
        stack.push_async_callback(store.close)
        background_client = await RedisClient.connect(url)
        stack.push_async_callback(background_client.close)
        graph_cache = GraphCache(store, schema, max_bytes=config.engine.half_memory_bytes)
        graph_cache.bulk_reader = BulkReader(store, background_client)
        await stack.enter_async_context(register_worker(graph_cache, background_client))
        graph_cache.was_reset.set()  # The items are preloaded while the models load.
        engine = Engine(config, graph_cache)
        server = await asyncio.get_running_loop().create_unix_server(engine.create_channel, socket_path)
        stack.callback(server.close)
        gc.freeze()  # Otherwise each full collection traverses the libraries' objects.
        coroutines = graph_cache.poll_changes(), engine.send_statuses(on_status), engine.run_device()
        await asyncio.gather(*coroutines, preload_after_resets(graph_cache))
