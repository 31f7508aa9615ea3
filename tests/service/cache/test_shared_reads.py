"""Shared background reads and polls, on a real Redis behind a bandwidth-limiting proxy."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import ServiceProcess, update_config
from agcn_core.config.loader import load_config
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY
from agcn_service.cache.graph_cache import MAX_FETCH_ROUNDS, MAX_STALENESS_SECONDS, CacheCapacityError, GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.cache.shared_reads import MAX_BACKGROUND_READS
from agcn_service.store.client.client import RedisClient
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.entries import Event, NodeUpdate
from agcn_service.store.reader.bulk_reader import BulkReader
from support.bandwidth_proxy import run_proxy
from support.store_faults import break_feed, evict_all_records

ITEMS = [f"i{number}" for number in range(100)]
ITEM_KEYS = hash_node_ids("item", ITEMS)
USER_COUNT = 500  # Each has an edge to each item, so the items' records total about 1 MB.
MEGABITS_PER_SECOND = 8  # So that reading them takes about 1 s.


@pytest.fixture(scope="module")
def config_path(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("shared-reads")
    rows = [f"u{user},{item},2024-01-01T00:00:00Z\n" for user in range(USER_COUNT) for item in ITEMS]
    (directory / "clicks.csv").write_text("".join(["user,item,time\n", *rows]))
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    edges = {"click": {"file": "clicks.csv", "time": "time", **endpoints}}
    scenarios = {"feed": {"task": "u2i", "model": "popularity", "budget_ms": 100}}
    path = update_config(directory, edges=edges, scenarios=scenarios, store={"url": server.url})
    agcn.load(config=path)
    return path


@pytest.fixture
def proxy_url(server):
    with run_proxy(server.port, MEGABITS_PER_SECOND) as url:
        yield url


@pytest.fixture
def open_cache(config_path, server, proxy_url):
    """Opens a cold GraphCache that polls Redis directly and reads its misses through the proxy."""

    @asynccontextmanager
    async def open_cache():
        store = await GraphStore.connect(load_config(config_path), server.url)
        proxy_client = await RedisClient.connect(proxy_url)
        try:
            graph_cache = GraphCache(store, store.metadata.graph_schema, 64 << 20)
            graph_cache.bulk_reader = BulkReader(store, proxy_client)
            await graph_cache.sync()
            yield graph_cache
        finally:
            await proxy_client.close()
            await store.close()

    return open_cache


def count_mget_calls(server):
    return server.client.info("commandstats").get("cmdstat_mget", {"calls": 0})["calls"]


def count_edges(graph_cache, keys):
    nodes = graph_cache.graph.nodes[find_slots(graph_cache.graph, keys)]
    return int((nodes["end"] - nodes["start"]).sum())


async def start_read(server, read):
    """Return the task of `read` once Redis has executed its MGET, while the reply is still in the proxy."""
    initial_count = count_mget_calls(server)
    task = asyncio.create_task(read)
    await asyncio.to_thread(wait_until, lambda: count_mget_calls(server) > initial_count)
    return task


async def cancel_after_start(read):
    task = asyncio.create_task(read)
    await asyncio.sleep(0)
    assert task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def test_rerank_recovers_when_the_read_outlasts_the_budget(config_path, server, proxy_url, tmp_path):
    (tmp_path / "agcn.yaml").write_text(config_path.read_text())
    update_config(tmp_path, store={"url": proxy_url})
    with ServiceProcess(tmp_path) as service, ThreadPoolExecutor(1) as executor:

        def get_degraded_reason(candidates=ITEMS, **fields):
            return service.post("rerank", scenario="feed", source="u1", candidates=candidates, **fields)["degraded"]

        def invalidate_cache():
            break_feed(server.client)
            time.sleep(MAX_STALENESS_SECONDS)

        invalidate_cache()
        assert get_degraded_reason() is not None
        wait_until(lambda: get_degraded_reason() is None)

        # A request whose candidates are cached does not queue behind the large reply.
        invalidate_cache()
        wait_until(lambda: get_degraded_reason(ITEMS[:1], budget_ms=20_000) is None)
        initial_count = count_mget_calls(server)
        large_request = executor.submit(get_degraded_reason, budget_ms=20_000)
        wait_until(lambda: count_mget_calls(server) >= initial_count + 2 or large_request.done())
        get_degraded_reason(ITEMS[:1], budget_ms=20_000)
        assert not large_request.done()


def test_fetch_shares_one_read_that_survives_cancellation(open_cache, server):
    async def run_test():
        async with open_cache() as graph_cache:
            initial_count = count_mget_calls(server)
            await cancel_after_start(graph_cache.fetch_records(ITEM_KEYS))
            await asyncio.gather(*(graph_cache.fetch_records(ITEM_KEYS[start : start + 5]) for start in range(10)))
            assert not len(graph_cache.records.find_missing(ITEM_KEYS))
            assert count_mget_calls(server) == initial_count + 1

    asyncio.run(run_test())


def test_index_read_shares_one_read_that_survives_cancellation(open_cache, server):
    async def run_test():
        async with open_cache() as graph_cache:
            index_cache = ItemIndexCache(graph_cache, max_bytes=1 << 24)
            expected = [entry or EMPTY_INDEX_ENTRY for entry in await graph_cache.store.read_index_entries(ITEM_KEYS)]
            assert set(expected) != {EMPTY_INDEX_ENTRY}
            initial_count = count_mget_calls(server)
            await cancel_after_start(index_cache.read_entries(ITEM_KEYS))
            reads = [index_cache.read_entries(ITEM_KEYS[:3]) for _ in range(2)]
            assert await asyncio.gather(*reads) == [expected[:3]] * 2
            assert index_cache.get_cached_entries(ITEM_KEYS) == expected
            assert count_mget_calls(server) == initial_count + 1

    asyncio.run(run_test())


@pytest.mark.parametrize("is_source", [True, False])
def test_fetch_sees_an_event_written_during_a_shared_read(open_cache, server, is_source):
    async def run_test():
        async with open_cache() as graph_cache:
            item = f"new-{is_source}"
            keys = hash_node_ids("item", [item, *ITEMS])
            shared_read = await start_read(server, graph_cache.fetch_records(keys))
            await graph_cache.store.add_events([Event("click", "new-user", item)])
            if not is_source:
                await graph_cache.sync()
            await graph_cache.fetch_records(keys[:1], (int(keys[0]),) if is_source else ())
            assert count_edges(graph_cache, keys[:1]) == 1
            await shared_read
            assert count_edges(graph_cache, keys[:1]) == 1

    asyncio.run(run_test())


def test_shared_read_gains_concurrent_events_and_caches_an_updated_node_as_stale(open_cache, server):
    async def run_test():
        async with open_cache() as graph_cache:
            shared_read = await start_read(server, graph_cache.fetch_records(ITEM_KEYS))
            await graph_cache.store.add_events([Event("click", "new-user", ITEMS[7])])
            await graph_cache.store.update_nodes([NodeUpdate("item", ITEMS[8], hidden=False)])
            await graph_cache.sync()
            await shared_read
            await graph_cache.sync()
            assert graph_cache.records.find_missing(ITEM_KEYS).tolist() == [ITEM_KEYS[8]]
            assert count_edges(graph_cache, ITEM_KEYS[7:8]) == USER_COUNT + 1

    asyncio.run(run_test())


def test_fetch_bounds_background_reads_and_starts_none_for_a_source(open_cache, monkeypatch):
    # So that no request starts a poll.
    monkeypatch.setattr("agcn_service.cache.graph_cache.MAX_STALENESS_SECONDS", 600)

    async def run_test():
        async with open_cache() as graph_cache:
            source_read = asyncio.create_task(graph_cache.fetch_records(ITEM_KEYS[:1], (int(ITEM_KEYS[0]),)))
            await asyncio.sleep(0)
            assert asyncio.all_tasks() == {asyncio.current_task(), source_read}
            await source_read
            requests = [
                asyncio.create_task(graph_cache.fetch_records(ITEM_KEYS[index : index + 1])) for index in range(1, 100)
            ]
            await asyncio.sleep(0)
            assert len(asyncio.all_tasks()) == 1 + len(requests) + MAX_BACKGROUND_READS
            await asyncio.gather(*requests)
            assert not len(graph_cache.records.find_missing(ITEM_KEYS))

    asyncio.run(run_test())


@pytest.mark.parametrize("reset_count", [MAX_FETCH_ROUNDS - 1, MAX_FETCH_ROUNDS])
def test_ensure_cached_retries_a_bounded_number_of_cache_resets(open_cache, reset_count):
    async def run_test():
        async with open_cache() as graph_cache:
            fetch = graph_cache.fetch_records
            fetch_count = 0

            async def fetch_and_reset(*arguments):
                nonlocal fetch_count
                await fetch(*arguments)
                fetch_count += 1
                if fetch_count <= reset_count:
                    evict_all_records(graph_cache.records)

            graph_cache.fetch_records = fetch_and_reset
            keys = hash_node_ids("user", ["u1"])
            if reset_count < MAX_FETCH_ROUNDS:
                await graph_cache.ensure_cached(keys)
                assert not len(graph_cache.records.find_missing(keys))
            else:
                with pytest.raises(CacheCapacityError, match="cache_mb"):
                    await graph_cache.ensure_cached(keys)
            assert fetch_count == MAX_FETCH_ROUNDS

    asyncio.run(run_test())


def test_sync_finishes_its_poll_when_the_caller_is_cancelled(open_cache):
    async def run_test():
        async with open_cache() as graph_cache:
            await graph_cache.store.update_nodes([NodeUpdate("item", "withdrawn", hidden=True)])
            await cancel_after_start(graph_cache.sync())
            [key] = hash_node_ids("item", ["withdrawn"])
            await asyncio.to_thread(wait_until, lambda: key in graph_cache.hidden_keys, 10)

    asyncio.run(run_test())
