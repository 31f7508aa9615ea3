"""One serving process: the assembly of its components, and its periodic tasks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from agcn_core.config.loader import load_config
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.warmup import compile_kernels
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.live_attribute_index import REFRESH_INTERVAL_SECONDS
from agcn_service.cache.preload import preload_after_resets, preload_items
from agcn_service.cache.write_barrier import register_worker
from agcn_service.deployment import Deployment, FileVersions, UntrainedScorer, list_watched_files, stat_files
from agcn_service.drift_monitor import DriftMonitor
from agcn_service.experiments.recorder import Recorder
from agcn_service.experiments.reporter import PUBLISH_INTERVAL_SECONDS, Reporter
from agcn_service.observability import families
from agcn_service.observability.logging import log_rate_limited, logger
from agcn_service.observability.metrics import Metrics
from agcn_service.ranking.ranker import Ranker
from agcn_service.results import RankingResult
from agcn_service.store.client.client import RedisClient
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.retention import LogStatus
from agcn_service.store.reader.bulk_reader import BulkReader
from agcn_service.store.reader.graph_reader import NOT_LOADED_MESSAGE
from agcn_service.store.stream_status import read_stream_status

MAINTENANCE_INTERVAL_SECONDS = 1.0
FLUSH_INTERVAL_SECONDS = 0.2
RELOAD_INTERVAL_SECONDS = 0.5
ENGINE_TIMEOUT_SECONDS = 180.0

request_logger = logging.getLogger("agcn.requests")


class Worker:
    """The components that serve requests in one process. `run_worker` creates it and runs its periodic tasks."""

    def __init__(
        self, deployment: Deployment, store: GraphStore, metrics: Metrics, engine_sockets: Sequence[str]
    ) -> None:
        self.store = store
        self.metrics = metrics
        self.ranker = _build_ranker(
            deployment, store, lambda result: self.record_result(result, shadow=True), engine_sockets
        )
        self.graph_cache = self.ranker.graph_cache
        self.recorder = Recorder(store, metrics)
        self.reporter = Reporter(store, metrics, self.recorder)
        self.drift_monitor = DriftMonitor(self.graph_cache, metrics)
        self._watched_files = list_watched_files(deployment.config)
        self._last_reload_inputs: tuple[FileVersions, int] | None = None  # The file versions and the generation.
        self._has_reload_failed = False
        self._active_models: list[tuple[str, str, str]] = []
        self._activate_deployment(deployment)

    def record_result(self, result: RankingResult, shadow: bool = False) -> None:
        """Add a result to the metrics, the impression log and the request log.

        Args:
            result: The result of a score, rerank or recommend request.
            shadow: Whether it comes from a shadow bucket, and so was not returned to a caller.
        """
        self.metrics.record_result(result, shadow)
        self.recorder.record(result, shadow)
        self.drift_monitor.record(result, shadow)
        if result.new_keys is not None and len(result.new_keys):
            self.ranker.attribute_index.add_impressions(result.new_keys)
        if result.degraded:
            message = f"Served a fallback: degraded={result.degraded}."
            log_rate_limited(logging.WARNING, message, request_id=result.request_id, scenario=result.scenario)
        if request_logger.isEnabledFor(logging.INFO):
            fields = {
                "request_id": result.request_id,
                "scenario": result.scenario,
                "model": result.model,
                "degraded": result.degraded,
                "bucket": result.assignment.bucket,
                "ms": round(1000 * result.timings.total, 3),
            }
            request_logger.info(result.endpoint, extra={"fields": fields})

    def _activate_deployment(self, deployment: Deployment) -> None:
        self.ranker.set_deployment(deployment)
        self._active_models = deployment.list_active_models(self.ranker.engine.get_device)
        self._session_models = deployment.list_active_models()
        self.recorder.configure(deployment.config)
        self.reporter.configure(deployment.config)
        item_scenarios = [name for name, scenario in deployment.scenarios.items() if scenario.target_type == "item"]
        self.drift_monitor.configure(deployment.list_scorers(), item_scenarios)
        self.metrics.set_active_models(self._active_models)

    async def reload_deployment(self) -> None:
        """Load the configuration and models if they changed. After a failure, retry only on the next change."""
        previous = self.ranker.deployment
        reload_inputs = (stat_files(self._watched_files), self.graph_cache.generation)
        if reload_inputs == self._last_reload_inputs:
            return
        self._last_reload_inputs = reload_inputs
        try:
            config = await asyncio.to_thread(load_config, previous.config.file)
            self._watched_files = list_watched_files(config)
            deployment = await asyncio.to_thread(Deployment, config, previous)
            deployment.validate_store_schema(self.store.metadata)
        except Exception as error:  # No file content may stop the previous deployment from serving.
            logger.error("The reload failed, and the previous models remain active: %s", get_first_line(error))
            self.metrics.record_reload(False)
            self._has_reload_failed = True
            return
        if deployment.config != previous.config or deployment.scorers != previous.scorers or self._has_reload_failed:
            if deployment.config.store != previous.config.store:
                logger.warning("Changes under `store` take effect at the next start.")
            if config.engine != previous.config.engine or previous.config.device == "cpu" != config.device:
                logger.warning(
                    "The engine starts with the service, so `engine` and `device` apply to it at the next start."
                )
            self._activate_deployment(deployment)
            self._has_reload_failed = False
            self.metrics.record_reload(True)
            summary = ", ".join(f"{scenario} on {model}" for scenario, model, _ in self._active_models)
            logger.info("Reloaded: %s", summary)

    async def update_metrics(self) -> None:
        """Publish the cache counters, the active models and the buffered observations."""
        self.metrics.record_cache_reads(self.graph_cache.hit_count, self.graph_cache.miss_count)
        self.graph_cache.hit_count = self.graph_cache.miss_count = 0
        engine, deployment = self.ranker.engine, self.ranker.deployment
        session_models = deployment.list_active_models()  # Between reloads, only a GPU failure changes them.
        failure_count = engine.client.disconnection_count + (session_models != self._session_models)
        self.metrics.record_engine_state(engine.client.get_state(), engine.job_count, failure_count)
        engine.client.disconnection_count = engine.job_count = 0
        self._session_models = session_models
        if (active_models := deployment.list_active_models(engine.get_device)) != self._active_models:
            self._active_models = active_models
            self.metrics.set_active_models(active_models)
        self.metrics.flush()

    async def report_new_items(self) -> None:
        """Publish the number of new items, and of those that had their first impression."""
        attribute_index = self.ranker.attribute_index
        self.metrics.replace_series(families.NEW_ITEMS, {(): attribute_index.index.count_new_items()})
        self.graph_cache.circuit_breaker.raise_if_open()
        self.metrics.increment(families.FIRST_IMPRESSIONS, await attribute_index.flush_impressions())

    async def report_drift(self) -> None:
        """Publish the catalogue's coverage, and the distances from the training data."""
        await self.drift_monitor.publish_coverage(self.ranker.attribute_index.index)
        await self.drift_monitor.publish_distances()

    async def report_streams(self) -> None:
        """Publish what the consumers of the configured streams have reported."""
        self.metrics.set_stream_statuses(
            {
                name: await read_stream_status(self.store.client, self.store.keys, name)
                for name in self.ranker.deployment.config.streams
            }
        )

    async def maintain_store(self) -> None:
        """Refresh the trending lists and the fallback reserves, and run the store's maintenance."""
        log_status = None
        try:
            self.graph_cache.circuit_breaker.raise_if_open()
            await self.graph_cache.refresh_trending()
            await self.ranker.backfill.refresh_reserves(self.ranker.deployment)
            await self.store.maintain()
            log_status = await self.store.read_log_status()
        finally:
            self._report_store_state(log_status)

    async def probe_store(self) -> None:
        """Detect a store that refuses writes. It is a separate task, since maintenance then fails or blocks."""
        try:
            self.graph_cache.circuit_breaker.raise_if_open()
            await self.store.health.probe_writes()
        finally:
            self._report_store_state(None)

    def _report_store_state(self, log_status: LogStatus | None) -> None:
        is_reachable = self.graph_cache.circuit_breaker.failure is None
        is_writable = self.store.health.failure is None
        self.metrics.set_store_state(is_reachable, log_status, is_writable)


def _build_ranker(
    deployment: Deployment,
    store: GraphStore,
    on_shadow_result: Callable[[RankingResult], None],
    engine_sockets: Sequence[str],
) -> Ranker:
    graph_cache = GraphCache(store, deployment.schema, max_bytes=deployment.config.store.cache_mb << 20)
    return Ranker(deployment, graph_cache, on_shadow_result, engine_sockets)


@asynccontextmanager
async def open_deployment(config: Config, url: str) -> AsyncIterator[tuple[Deployment, GraphStore]]:
    """Load and warm up the scorers, and connect to the store.

    Args:
        config: The project's configuration.
        url: The store's URL.

    Yields:
        The deployment and the store, which is closed on exit.

    Raises:
        AgcnError: If a model is invalid, or the store is unreachable, holds no graph or does not match `config`.
    """
    deployment = Deployment(config)
    compile_kernels(includes_subgraph_sampler=False)
    store = await GraphStore.connect(config, url)
    try:
        if store.metadata is None:
            raise AgcnError(NOT_LOADED_MESSAGE)
        deployment.validate_store_schema(store.metadata)
        yield deployment, store
    finally:
        await store.close()


async def validate_startup(config: Config, url: str) -> None:
    """Check that a worker can start.

    Args:
        config: The project's configuration.
        url: The store's URL.

    Raises:
        AgcnError: As `open_deployment` does.
    """
    async with open_deployment(config, url):
        pass


@asynccontextmanager
async def open_ranker(config: Config, url: str, engine_sockets: Sequence[str] = ()) -> AsyncIterator[Ranker]:
    """Open a ranker for a job. It has no periodic tasks, and records no results.

    Args:
        config: The project's configuration.
        url: The store's URL.
        engine_sockets: From `run_engines`.

    Yields:
        A warm ranker whose cache has polled the store once, and whose engines are ready.

    Raises:
        AgcnError: As `open_deployment` does, or if an engine is not ready within ENGINE_TIMEOUT_SECONDS.
    """
    async with open_deployment(config, url) as (deployment, store):
        ranker = _build_ranker(deployment, store, lambda _: None, engine_sockets)
        connection_task = asyncio.create_task(ranker.engine.client.maintain_connections())
        try:
            await ranker.graph_cache.sync()
            await ranker.attribute_index.refresh()
            await ranker.refresh_cooccurrence()
            await ranker.engine.client.wait_until_ready(ENGINE_TIMEOUT_SECONDS)
            yield ranker
        finally:
            await ranker.close()
            await _cancel_tasks([connection_task])


@asynccontextmanager
async def run_worker(config: Config, url: str, engine_sockets: Sequence[str] = ()) -> AsyncIterator[Worker]:
    """Start a worker and its periodic tasks, and stop them on exit.

    Args:
        config: The project's configuration.
        url: The store's URL.
        engine_sockets: From `run_engines`. Until an engine is ready, the worker scores on the CPU.

    Yields:
        A warm worker, which is registered for write barriers.

    Raises:
        AgcnError: As `open_deployment` does.
    """
    async with AsyncExitStack() as stack:
        deployment, store = await stack.enter_async_context(open_deployment(config, url))
        background_client = await RedisClient.connect(url)  # For cache misses and heartbeats.
        stack.push_async_callback(background_client.close)
        metrics = Metrics()
        stack.callback(metrics.close)
        worker = Worker(deployment, store, metrics, engine_sockets)
        worker.graph_cache.bulk_reader = BulkReader(store, background_client)
        await worker.graph_cache.sync()
        await preload_items(worker.graph_cache)
        await worker.ranker.attribute_index.refresh()
        await worker.ranker.backfill.refresh_reserves(deployment)
        try:
            await worker.probe_store()
        except StoreError as error:
            logger.warning("The store refuses writes: %s", error)
        stack.push_async_callback(worker.recorder.flush)
        stack.push_async_callback(worker.ranker.close)
        stack.push_async_callback(_cancel_tasks, _start_periodic_tasks(worker))
        await stack.enter_async_context(
            register_worker(worker.graph_cache, background_client, worker.ranker.attribute_index.sync)
        )
        _log_active_models(deployment)
        logger.info("Worker ready.")
        yield worker


def _start_periodic_tasks(worker: Worker) -> list[asyncio.Task[None]]:
    coroutines = (
        worker.graph_cache.poll_changes(),
        preload_after_resets(worker.graph_cache),
        worker.ranker.engine.client.maintain_connections(),
        _run_periodically(worker.maintain_store, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.ranker.attribute_index.refresh, REFRESH_INTERVAL_SECONDS),
        _run_periodically(worker.ranker.refresh_cooccurrence, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.report_new_items, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.report_drift, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.report_streams, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.probe_store, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.update_metrics, MAINTENANCE_INTERVAL_SECONDS),
        _run_periodically(worker.recorder.flush, FLUSH_INTERVAL_SECONDS),
        _run_periodically(worker.reporter.publish_gauges, PUBLISH_INTERVAL_SECONDS),
        _run_periodically(worker.reload_deployment, RELOAD_INTERVAL_SECONDS),
    )
    return [asyncio.create_task(coroutine) for coroutine in coroutines]


async def _run_periodically(callback: Callable[[], Awaitable[None]], interval_seconds: float) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        try:
            await callback()
        except StoreError as error:
            log_rate_limited(logging.WARNING, "The store failed.", cause=str(error))
        except Exception as error:
            log_rate_limited(logging.ERROR, "A periodic task failed.", error)


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _log_active_models(deployment: Deployment) -> None:
    for scenario, model, device in deployment.list_active_models():
        if model == UntrainedScorer.name:
            logger.warning("%s has no live model; serving a fallback until `agcn train` makes one.", scenario)
        else:
            logger.info("%s is scored by %s, on the device %s.", scenario, model, device)
