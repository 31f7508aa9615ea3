"""The records that a worker reads into a cold cache."""

import asyncio

import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import update_config
from agcn_core.config.loader import load_config
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.preload import preload_items
from agcn_service.store.graph_store import GraphStore
from agcn_service.worker import run_worker

pytestmark = pytest.mark.anyio
ITEM_KEYS = hash_node_ids("item", [f"i{number}" for number in range(600)])  # By descending degree.


@pytest.fixture(scope="module")
def config(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("preload")
    rows = [f"u{user},i{item}\n" for item in range(600) for user in range(100 - item // 10)]
    (directory / "clicks.csv").write_text("".join(["user,item\n", *rows]))
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    edges, scenarios = {"click": {"file": "clicks.csv", **endpoints}}, {"feed": {"task": "u2i", "model": "popularity"}}
    path = update_config(directory, edges=edges, scenarios=scenarios, store={"url": server.url})
    agcn.load(config=path)
    return load_config(path)


async def test_worker_starts_with_all_items_of_a_small_catalogue(config, server):
    async with run_worker(config, server.url) as worker:
        assert not len(worker.graph_cache.records.find_missing(ITEM_KEYS))
        assert worker.graph_cache.miss_count == 0


@pytest.mark.parametrize("cause", ["load", "restart"])
async def test_worker_reads_the_items_again_without_requests(config, server, cause):
    async with run_worker(config, server.url) as worker:
        graph_cache = worker.graph_cache
        graph_cache.records.mark_stale(None)  # So that only a new read satisfies the condition below.
        if cause == "load":
            await asyncio.to_thread(agcn.load, config=config.file)
        else:
            server.kill()
            await asyncio.to_thread(wait_until, lambda: graph_cache.circuit_breaker.failure)
            await asyncio.to_thread(server.start)
        await asyncio.to_thread(wait_until, lambda: not len(graph_cache.records.find_missing(ITEM_KEYS)))


async def test_preload_fills_half_of_a_small_cache_with_the_most_active_items(config, server):
    store = await GraphStore.connect(config, server.url)
    graph_cache = GraphCache(store, store.metadata.graph_schema, 1 << 20)
    await graph_cache.sync()
    await preload_items(graph_cache)
    await store.close()
    assert not len(graph_cache.records.find_missing(ITEM_KEYS[:230]))
    assert len(graph_cache.records.find_missing(ITEM_KEYS[300:])) == 300
