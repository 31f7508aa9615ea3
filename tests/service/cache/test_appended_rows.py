"""Cached records follow events through the change feed, without being read again."""

import asyncio

import numpy as np
import pytest

from agcn_core.graph.encoding import hash_node_ids
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.store.log.entries import Event
from support.store_project import StoreProject, generate_events, get_key, make_click, summarise_node

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(2))
async def test_cache_equals_the_files_after_concurrent_writers_and_reads(any_server, tmp_path, seed):
    events, rng = generate_events(seed, 700), np.random.default_rng(seed)
    project = StoreProject(tmp_path, any_server.url, events[:100])
    expected = project.build_expected_graph(events)
    keys = expected.nodes["key"].copy()
    async with project.load_and_connect() as store, project.connect() as first, project.connect() as second:
        graph_cache = GraphCache(store, store.metadata.graph_schema, 1 << 20)
        await graph_cache.sync()
        await graph_cache.fetch_records(keys)
        for start in range(100, len(events), 20):
            await asyncio.gather(
                first.add_events(events[start : start + 10]),
                second.add_events(events[start + 10 : start + 20]),
                graph_cache.sync(),
                graph_cache.fetch_records(keys[:0], (int(rng.choice(keys)),)),
            )
        await graph_cache.sync()
        assert not len(graph_cache.records.find_missing(hash_node_ids("item", ["7", "a", "b", "ü"])))
        await graph_cache.fetch_records(keys)  # A self-loop makes its user stale.
        for key in keys.tolist():
            assert summarise_node(graph_cache.graph, key) == summarise_node(expected, key)


async def test_event_costs_a_reader_few_bytes_whatever_the_size_of_the_record(server, tmp_path):
    clicks = [make_click(f"u{index}", "popular", index) for index in range(1200)]
    async with StoreProject(tmp_path, server.url, clicks[:1000], cap=1024).load_and_connect() as store:
        graph_cache, keys = GraphCache(store, store.metadata.graph_schema, 1 << 20), get_key("item", "popular")
        await graph_cache.sync()
        await graph_cache.fetch_records(keys)
        sent_bytes = 0
        for start in range(1000, len(clicks), 50):
            await store.add_events(clicks[start : start + 50])
            initial_bytes = server.client.info("stats")["total_net_output_bytes"]
            await graph_cache.sync()
            await graph_cache.fetch_records(keys)
            sent_bytes += server.client.info("stats")["total_net_output_bytes"] - initial_bytes
        assert summarise_node(graph_cache.graph, keys[0])["degree"] == len(clicks)
        assert sent_bytes / 200 < 200


async def test_event_shows_a_deleted_user_again_and_a_feed_entry_without_rows_is_read(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        graph_cache, [key] = GraphCache(store, store.metadata.graph_schema, 1 << 20), get_key("user", "first")
        await store.delete_node("user", "first")
        await graph_cache.sync()
        assert key in graph_cache.hidden_keys
        await store.add_events([Event("click", "first", "a")])
        await graph_cache.sync()
        assert key not in graph_cache.hidden_keys
        await graph_cache.fetch_records(np.array([key]))
        entry = {"after": server.client.hget(store.keys.state, "feed"), "nodes": key.tobytes()}  # As 0.1.0 wrote it.
        server.client.hset(store.keys.state, "feed", server.client.xadd(store.keys.feed, entry))
        await graph_cache.sync()
        assert graph_cache.records.find_missing(np.array([key])).tolist() == [key]
