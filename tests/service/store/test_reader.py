"""Deleted users in `GraphReader.read_hidden_keys`, and `GraphReader.poll` after a failure."""

import pytest

from agcn.testing.redis_server import run_redis_server
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.store.errors import StoreError
from agcn_service.store.log.entries import Event, NodeUpdate
from support.store_project import StoreProject, get_key, make_click, poll_changed_keys

pytestmark = pytest.mark.anyio
USERS = hash_node_ids("user", ["u", "v", "w", "never"])


async def assert_hidden_users(store, user_ids):
    expected = set(hash_node_ids("user", user_ids).tolist())
    assert await store.read_hidden_keys() == expected | set(get_key("item", "b").tolist())
    assert await store.read_hidden_keys(USERS) == expected


async def test_read_hidden_keys_includes_deleted_users_until_their_new_history(server, tmp_path):
    project = StoreProject(tmp_path, server.url, [Event("trust", "u", "v"), make_click("w", "a")])
    async with project.load_and_connect() as store:
        for user_id in "uvw":
            await store.delete_node("user", user_id)
        await assert_hidden_users(store, ["u", "v", "w"])
        project.load()
        await assert_hidden_users(store, ["u", "v", "w"])
        await store.add_events([Event("trust", "other", "u")])
        await store.update_nodes([NodeUpdate("user", "v")])
        await assert_hidden_users(store, ["w"])
        project.load()
        await assert_hidden_users(store, ["w"])


@pytest.mark.parametrize("is_full", [False, True])
async def test_read_hidden_keys_includes_deletions_of_version_0_1_0_after_one_scan(tmp_path, is_full):
    with run_redis_server() as server:
        project = StoreProject(tmp_path, server.url, [make_click("u", "a")])
        async with project.load_and_connect() as store:
            await store.delete_node("user", "u")
        server.client.delete(store.keys.deleted_users)
        server.client.config_set("maxmemory", int(is_full))
        server.client.config_resetstat()
        for _ in range(2):
            async with project.connect() as store:
                await assert_hidden_users(store, ["u"])
        assert server.client.info("commandstats")["cmdstat_hscan"]["calls"] == 1 + is_full


async def test_poll_after_a_freeze_reports_only_changed_nodes(server, tmp_path):
    async with StoreProject(tmp_path, server.url + "?socket_timeout=0.5").load_and_connect() as store:
        for index in range(70):  # More than one page of the feed.
            await store.add_events([make_click("u", f"i{index}")])
        with server.freeze(), pytest.raises(StoreError):
            await store.poll()
        assert await poll_changed_keys(store) == {
            *get_key("user", "u"),
            *hash_node_ids("item", [f"i{n}" for n in range(70)]),
        }


async def test_poll_after_a_restart_reports_all_nodes(tmp_path):
    with run_redis_server() as server:
        async with StoreProject(tmp_path, server.url).load_and_connect() as store:
            server.kill()
            with pytest.raises(StoreError):
                await store.poll()
            server.start()
            assert await store.poll() == (False, None, b"")
            assert len(await poll_changed_keys(store)) == 0
