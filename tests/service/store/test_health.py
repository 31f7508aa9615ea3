"""Durability checks, and the report of a store that refuses writes."""

import asyncio

import pytest

import agcn
from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import END, ServiceProcess, update_config
from agcn_service.store.errors import StoreError, WriteRefusedError
from agcn_service.store.log.entries import NodeUpdate
from support.store_project import StoreProject, get_key, make_click

pytestmark = pytest.mark.anyio

CACHE_EXPIRY_SECONDS = 1.1


async def test_writes_without_aof_or_replica_are_refused_until_config_changes(tmp_path):
    with run_redis_server("--appendonly", "no") as server:
        shop = StoreProject(tmp_path, server.url, [make_click("u", "a")])
        async with shop.load_and_connect() as store:
            for write in (
                store.add_events([make_click("u", "refused")]),
                store.update_nodes([NodeUpdate("item", "a", {"colour": "red"})]),
                store.delete_node("user", "u"),
            ):
                with pytest.raises(WriteRefusedError, match=r"no append-only file and no replica.*durable: false"):
                    await write
            await store.impressions.append([(None, b"impression")])
            server.client.config_set("appendonly", "yes")
            await asyncio.sleep(CACHE_EXPIRY_SECONDS)
            await store.add_events([make_click("u", "b", 1)])
            await shop.assert_graph_equals(store, [make_click("u", "a"), make_click("u", "b", 1)])
            server.client.config_set("appendonly", "no")
            await asyncio.sleep(CACHE_EXPIRY_SECONDS)
            with pytest.raises(WriteRefusedError):
                await store.add_events([make_click("u", "refused")])


@pytest.mark.parametrize("reason", ["durable is false", "INFO is denied"])
async def test_write_without_aof_is_accepted(tmp_path, reason):
    with run_redis_server("--appendonly", "no") as server:
        shop = StoreProject(tmp_path, server.url, durable=reason != "durable is false")
        async with shop.load_and_connect() as store:
            if reason == "INFO is denied":
                server.client.execute_command("ACL", "SETUSER", "default", "-info")
            assert (await store.add_events([make_click("u", "a")])).accepted == 1


async def test_write_with_replica_and_no_aof_is_accepted(tmp_path):
    with (
        run_redis_server("--appendonly", "no", "--repl-diskless-sync-delay", 0) as primary,
        run_redis_server("--replicaof", "127.0.0.1", primary.port),
    ):
        wait_until(lambda: primary.client.info("replication")["connected_slaves"])
        async with StoreProject(tmp_path, primary.url).load_and_connect() as store:
            assert (await store.add_events([make_click("u", "a")])).accepted == 1


async def test_concurrent_durability_checks_share_one_request(tmp_path):
    with run_redis_server() as server:
        async with StoreProject(tmp_path, server.url).load_and_connect() as store:
            server.client.config_resetstat()
            await asyncio.gather(*(store.health.check_durability() for _ in range(50)))
            assert server.client.info("commandstats")["cmdstat_info"]["calls"] == 2  # One for each section.


@pytest.mark.parametrize(
    ("setting", "refusing_value", "normal_value", "expected_cause"),
    [
        ("maxmemory", 1, 0, "is full"),
        ("min-replicas-to-write", 1, 0, "NOREPLICAS"),
        ("appendonly", "no", "yes", "no append-only file"),
    ],
)
async def test_probe_writes_sets_and_clears_failure(tmp_path, setting, refusing_value, normal_value, expected_cause):
    with run_redis_server() as server:
        async with StoreProject(tmp_path, server.url).load_and_connect() as store:
            key_count = server.client.dbsize()
            server.client.config_set(setting, refusing_value)
            with pytest.raises(StoreError):
                await store.health.probe_writes()
            assert expected_cause in store.health.failure
            server.client.config_set(setting, normal_value)
            await store.health.probe_writes()
            assert store.health.failure is None and server.client.dbsize() == key_count


async def test_probe_writes_on_replica_does_not_fail_pending_reads(tmp_path):
    with run_redis_server() as server, run_redis_server("--repl-diskless-sync-delay", 60) as primary:
        async with StoreProject(
            tmp_path, server.url, [make_click("u", "a")], durable=False
        ).load_and_connect() as store:
            server.client.replicaof("127.0.0.1", primary.port)
            blocking_read = b"missing", ("XREAD", "BLOCK", 300, "STREAMS", "missing", "$")
            pending_read = asyncio.create_task(store.client.read(blocking_read))
            with pytest.raises(StoreError, match="READONLY"):
                await store.health.probe_writes()
            assert await pending_read is None
            assert await store.read(get_key("user", "u")) != [None]


def test_idle_service_reports_read_only_store_and_keeps_scoring(shop):
    with run_redis_server() as server:
        agcn.load(config=update_config(shop, store={"url": server.url}))
        with ServiceProcess(shop) as service:

            def get_state():
                gauges = service.get_metric("agcn_store_up"), service.get_metric("agcn_store_writable")
                return service.http.get("/readyz").raise_for_status().json()["store"], *gauges

            wait_until(lambda: get_state() == ("up", 1, 1))
            server.client.config_set("maxmemory", 1)
            wait_until(lambda: get_state() == ("read-only", 0, 0))
            request = {"scenario": "feed", "source": "u7", "candidates": ["i1", "i2"], "at": END}
            wait_until(lambda: service.post("score", **request)["degraded"] is None)
            assert "is full" in service.read_log()
            server.client.config_set("maxmemory", 0)
            wait_until(lambda: get_state() == ("up", 1, 1))
