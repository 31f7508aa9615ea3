"""The impression log's bound in bytes, and its eviction when the store is full."""

import pytest

from agcn.testing.redis_server import run_redis_server
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.store.client.client import build_command
from agcn_service.store.errors import StoreError
from agcn_service.store.log.entries import NodeUpdate
from agcn_service.store.log.streams import PendingEntry
from support.store_project import StoreProject, get_key, make_click

pytestmark = pytest.mark.anyio
MIB = 1 << 20


@pytest.fixture
def server():
    with run_redis_server() as running:
        yield running


def build_entries(count, payload_bytes=5500, owner_count=1):
    owners = hash_node_ids("user", [f"u{index}" for index in range(owner_count)]).tobytes()
    return [PendingEntry(owners, b"", (b"%d " % index).ljust(payload_bytes)) for index in range(count)]


def measure_log_memory(server, store):
    names = server.client.keys(store.keys.build_key("impressions", "*"))
    return sum(server.client.memory_usage(name, samples=0) for name in names)


def get_used_memory(server):
    info = server.client.info("memory")
    return info["used_memory"] - info["mem_not_counted_for_evict"]


@pytest.mark.parametrize(
    ("count", "payload_bytes", "owner_count"), [(1500, 5500, 1), (20_000, 60, 1), (400, 4000, 100), (8, 40_000, 5000)]
)
async def test_append_keeps_the_log_within_the_configured_size(server, tmp_path, count, payload_bytes, owner_count):
    async with StoreProject(tmp_path, server.url, impression_log_mb=2).connect() as store:
        entries = build_entries(count, payload_bytes, owner_count)
        await store.impressions.append_entries(entries)
        assert MIB < measure_log_memory(server, store) <= 2 * MIB
        payloads = [entry.payload async for entry in store.impressions.scan()]
        assert payloads == [entry.payload for entry in entries[-len(payloads) :]]


async def test_append_leaves_half_of_the_free_memory(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        server.client.setrange("other data", 20 * MIB, b"x")
        server.client.config_set("maxmemory", get_used_memory(server) + 12 * MIB)
        await store.impressions.append_entries(build_entries(4000))
        assert MIB < measure_log_memory(server, store) < 6 * MIB


async def test_maintain_trims_after_maxmemory_is_lowered(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        await store.impressions.append_entries(build_entries(3000))
        server.client.config_set("maxmemory", 10 * MIB)
        for _ in range(5):
            await store.maintain()
        assert MIB < measure_log_memory(server, store) < 5 * MIB


@pytest.mark.parametrize("operation", ["event", "batch", "hide", "deletion", "load's write"])
async def test_write_to_a_full_store_evicts_impressions(server, tmp_path, operation):
    async with StoreProject(tmp_path, server.url, [make_click("u", "a")]).load_and_connect() as store:
        await store.impressions.append_entries(build_entries(3000))
        server.client.config_set("maxmemory", get_used_memory(server) - 3 * MIB)
        if operation == "hide":
            await store.update_nodes([NodeUpdate("item", "a", hidden=True)])
            assert await store.read_hidden_keys(get_key("item", "a"))
        elif operation == "deletion":
            await store.delete_node("user", "u")
            assert await store.find_deleted(get_key("user", "u")) == [True]
        elif operation == "load's write":
            await store._logs.write_evicting([build_command("SET", b"record", b"value")])
            assert server.client.get("record") == b"value"
        else:
            events = [make_click(f"u{index}", f"i{index}") for index in range(1 if operation == "event" else 3000)]
            assert (await store.add_events(events)).accepted == len([entry async for entry in store.scan_events()])
        assert 0 < (await store.impressions.read_extent()).length < 3000


async def test_write_is_refused_only_when_no_impression_is_left(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        await store.impressions.append_entries(build_entries(300))
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="is full"):
            await store.add_events([make_click("u", "a")])
        assert (await store.impressions.read_extent()).length == 0


@pytest.mark.parametrize("bound", ["impression_log_mb", "maxmemory"])
async def test_maintain_bounds_a_log_without_a_byte_count(server, tmp_path, bound):
    project = StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store:
        await store.impressions.append_entries(build_entries(3000))
    server.client.hdel(store.keys.build_key("impressions", "counts"), "bytes", "unmeasured")  # As in version 0.1.0.
    if bound == "maxmemory":
        server.client.config_set("maxmemory", 10 * MIB)
    else:
        project.settings["store"]["impression_log_mb"] = 4
    async with project.connect() as store:
        for _ in range(5):
            await store.maintain()
        assert 2 * MIB < measure_log_memory(server, store) <= 4 * MIB
