"""Confirmation that every worker has applied a change to nodes: the writer's side and the worker's side."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from agcn_service.cache.graph_cache import MAX_STALENESS_SECONDS, POLL_INTERVAL_SECONDS, GraphCache
from agcn_service.store.client.client import RedisClient
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.worker_registry import EXPIRY_TICKS, WorkerRegistry

HEARTBEAT_INTERVAL_SECONDS = 1.0
CONFIRMATION_TIMEOUT_SECONDS = 2 * EXPIRY_TICKS  # Long enough for a dead worker's registration to expire.


async def wait_for_workers(store: GraphStore) -> None:
    """Return once every registered worker has applied the writes that were committed before this call.

    Args:
        store: The store that the writes were committed to.

    Raises:
        StoreError: If the store fails, or a worker has not confirmed within CONFIRMATION_TIMEOUT_SECONDS.
    """
    registry = WorkerRegistry(store.client, store.keys)
    deadline = time.monotonic() + CONFIRMATION_TIMEOUT_SECONDS
    barrier = await registry.create_barrier()
    await asyncio.sleep(MAX_STALENESS_SECONDS)  # The staleness bound of unregistered readers, such as batch commands.
    while pending_count := await registry.count_pending_workers(barrier):
        if time.monotonic() > deadline:
            raise StoreError(f"{pending_count} workers did not confirm the write in {CONFIRMATION_TIMEOUT_SECONDS} s.")
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


@asynccontextmanager
async def register_worker(
    graph_cache: GraphCache, client: RedisClient, sync: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[None]:
    """Make writers wait for `graph_cache` while the context is open.

    Args:
        graph_cache: The cache that must apply each write before the worker confirms it.
        client: The connection for heartbeats. It must not wait for replicas, since a shard may have none.
        sync: Applies the writes, in place of `graph_cache.sync`.

    Raises:
        StoreError: If the poll that follows the registration fails.
    """
    registry = WorkerRegistry(client, graph_cache.store.keys)
    with suppress(StoreError):  # A store that refuses writes still serves scoring, and the task retries.
        await registry.send_heartbeat(0)
    await graph_cache.sync()  # Applies the writes that were confirmed before the registration.
    task = asyncio.create_task(_acknowledge_barriers(graph_cache, registry, sync or graph_cache.sync))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        with suppress(StoreError):
            await registry.deregister_worker()


async def _acknowledge_barriers(
    graph_cache: GraphCache, registry: WorkerRegistry, sync: Callable[[], Awaitable[None]]
) -> None:
    # Barriers are read on the polling connection, where no bulk read delays them.
    barrier_reader = WorkerRegistry(graph_cache.store.client, graph_cache.store.keys)
    applied_barrier = 0
    next_heartbeat_time = 0.0
    while True:
        with suppress(StoreError):
            if (barrier := await barrier_reader.read_barrier()) != applied_barrier:
                await sync()
                applied_barrier = barrier
                next_heartbeat_time = 0.0
        # A worker whose polls fail stays registered, since its fallbacks use an outdated hidden set.
        if time.monotonic() >= next_heartbeat_time:
            with suppress(StoreError):
                await registry.send_heartbeat(applied_barrier)
                next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
