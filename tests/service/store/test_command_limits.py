"""The size of each command, and the operations that are split over several commands because of it."""

import asyncio
import socket
from contextlib import suppress

import pytest

from agcn.testing.redis_server import run_redis_server
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.store.client.connection import MultiplexedConnection
from agcn_service.store.errors import StoreError
from agcn_service.store.log import staging
from agcn_service.store.log.entries import Event, NodeUpdate
from agcn_service.store.log.streams import PendingEntry
from support.store_project import StoreProject, get_key, make_click, read_node_summary
from support.store_workload import create_workload_project, run_store_operations

pytestmark = pytest.mark.anyio


def count_bytes(reply):
    return sum(map(count_bytes, reply)) if isinstance(reply, list) else len(reply) if isinstance(reply, bytes) else 0


async def test_maximum_workload_stays_within_command_limits(tmp_path, monkeypatch):
    send, maxima = MultiplexedConnection.send, {}

    def record_maximum(name, value, packed):
        maxima[name] = max(maxima.get(name, (0, b"")), (value, packed[:200]))

    def send_and_record(connection, commands):
        for packed in commands:
            record_maximum("arguments", int(packed[1 : packed.index(b"\r")]), packed)
        record_maximum("request bytes", sum(map(len, commands)), commands[0])
        future = send(connection, commands)
        future.add_done_callback(
            lambda done: done.cancelled() or record_maximum("reply bytes", count_bytes(done.result()), commands[0])
        )
        return future

    monkeypatch.setattr(MultiplexedConnection, "send", send_and_record)
    with run_redis_server() as own_server:
        project = create_workload_project(tmp_path, own_server.url, neighbour_count=5000)
        async with project.load_and_connect() as store:
            async for _ in run_store_operations(project, store):
                pass
    assert maxima["arguments"][0] <= 3999, maxima["arguments"]
    assert maxima["request bytes"][0] <= 1 << 20, maxima["request bytes"]
    assert maxima["reply bytes"][0] <= 4 << 20, maxima["reply bytes"]


async def test_impression_with_10000_owners_is_indexed_and_erased_in_small_commands(server, tmp_path):
    owners = hash_node_ids("user", [f"u{index}" for index in range(10_000)])
    async with StoreProject(tmp_path, server.url).connect() as store:
        index_key = store.keys.build_key("impressions", "owners")
        with socket.create_connection(("127.0.0.1", server.port)) as monitor, monitor.makefile("rb") as lines:
            monitor.sendall(b"MONITOR\r\n")
            assert lines.readline() == b"+OK\r\n"
            await store.impressions.append_entries(
                [PendingEntry(owners.tobytes(), b"", b"list"), PendingEntry(b"", b"", b"other")]
            )
            assert server.client.zcard(index_key) == 10_000
            await store.impressions.erase_user(int(owners[-1]))
            server.client.echo("end")
            script_sizes = []  # The arguments of all commands that one script issued.
            while b'"ECHO"' not in (line := lines.readline()):
                if b" lua] " in line:
                    script_sizes[-1] += line.count(b'" "') + 1
                else:
                    script_sizes.append(0)
        assert 1000 < max(script_sizes) <= 3999
        assert [entry.payload for entry in await store.impressions.read_page(0)] == [b"other"]
        assert server.client.zcard(index_key) == 0


async def test_page_of_large_entries_returns_the_requested_count(server, tmp_path):
    payloads = [bytes([index]) * 100_000 for index in range(12)]
    async with StoreProject(tmp_path, server.url).connect() as store:
        await store.impressions.append([(None, payload) for payload in payloads])
        assert [entry.payload for entry in await store.impressions.read_page(0, count=10)] == payloads[:10]
        assert [entry.payload for entry in await store.impressions.read_page(0)] == payloads


def build_batch(count=1500):
    """Return a batch that needs several chunks."""
    return [make_click(f"user-{index % 50}", f"i{index}", index, id=str(index)) for index in range(count)]


def interrupt_writes(monkeypatch, store, is_match, count=1, action=None):
    """Await `action` before the `count`th write that matches. Without an action, fail it and all later writes."""
    write, match_count = store.client.write, 0

    async def interrupted_write(command):
        nonlocal match_count
        matches = is_match(command[1])
        match_count += matches
        if action is None and match_count >= count:
            raise StoreError("interrupted")
        if matches and match_count == count:
            await action()
        return await write(command)

    monkeypatch.setattr(store.client, "write", interrupted_write)


def has_step(step):
    return lambda arguments: step in arguments


def list_staging_keys(server, store):
    patterns = store.keys.build_key("events", "batch*"), store.keys.build_key("events", "queue")
    return [key for pattern in patterns for key in server.client.keys(pattern)]


def find_keys_containing(server, store, text):
    def read_value(name):
        # The dump of a stream also holds the bytes of deleted entries, until their block is freed.
        is_stream = server.client.type(name) == b"stream"
        return repr(server.client.xrange(name)).encode() if is_stream else server.client.dump(name)

    server.client.config_set("rdbcompression", "no")
    return [name for name in server.client.keys(f"{store.keys.prefix}:*") if text in name + read_value(name)]


async def test_concurrent_large_batches_report_each_id_as_new_once(server, tmp_path):
    events, project = build_batch(), StoreProject(tmp_path, server.url)
    batches = [[*events, events[0]], events[::-1], events[700:710]]
    async with project.load_and_connect() as store, project.connect() as second, project.connect() as third:
        results = await asyncio.gather(*map(lambda s, batch: s.add_events(batch), (store, second, third), batches))
        pairs = [
            pair
            for batch, added in zip(batches, results, strict=True)
            for pair in zip(batch, added.is_new, strict=True)
        ]
        assert sorted(event.id for event, is_new in pairs if is_new) == sorted(event.id for event in events)
        assert not results[0].is_new[-1]
        await project.assert_graph_equals(store, events)
        assert list_staging_keys(server, store) == []


async def test_batch_interrupted_before_commit_is_not_logged_and_expires(server, tmp_path, monkeypatch):
    project = StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store, project.connect() as writer:
        interrupt_writes(monkeypatch, writer, has_step("commit"))
        with pytest.raises(StoreError, match="interrupted"):
            await writer.add_events(build_batch())
        await store.maintain()
        assert list_staging_keys(server, store)
        monkeypatch.setattr(staging, "IDLE_TIMEOUT_SECONDS", 0)
        await store.maintain()
        assert list_staging_keys(server, store) == []
        assert [entry async for entry in store.scan_events()] == []


@pytest.mark.parametrize("recovery", ["maintain", "write"])
async def test_batch_interrupted_after_commit_is_logged_whole_and_in_order(server, tmp_path, monkeypatch, recovery):
    events, project = build_batch(), StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store, project.connect() as writer:
        interrupt_writes(monkeypatch, writer, has_step("drain"), count=2)
        with pytest.raises(StoreError, match="interrupted"):
            await writer.add_events(events)
        assert 0 < len([entry async for entry in store.scan_events()]) < len(events)
        await asyncio.to_thread(project.load)
        if recovery == "write":
            events.append(make_click("late", "a", id="late"))
            assert (await store.add_events(events[-2:])).is_new == [False, True]
        else:
            await store.maintain()
        assert [event.id async for _, event in store.scan_events()] == [event.id for event in events]
        await project.assert_graph_equals(store, events)


@pytest.mark.parametrize("step", ["commit", "drain"])
async def test_deletion_removes_the_user_id_from_every_key(server, tmp_path, monkeypatch, step):
    project = StoreProject(tmp_path, server.url, [make_click("user-49", "a")])
    async with project.load_and_connect() as store, project.connect() as writer:
        await store.add_events([Event("trust", "v", "user-49"), make_click("user-49", "b")])
        await store.update_nodes([NodeUpdate("user", "user-49", hidden=True)])
        interrupt_writes(monkeypatch, writer, has_step(step))
        with pytest.raises(StoreError, match="interrupted"):
            await writer.add_events(build_batch())
        assert any(b":batch:" in name for name in find_keys_containing(server, store, b"user-49"))
        await store.delete_node("user", "user-49")
        await store.maintain()
        assert find_keys_containing(server, store, b"user-49") == []


async def test_batch_discarded_by_a_deletion_is_staged_again(server, tmp_path, monkeypatch):
    events, project = build_batch(), StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store, project.connect() as writer:
        interrupt_writes(monkeypatch, writer, has_step("commit"), action=lambda: store.delete_node("user", "user-7"))
        assert (await writer.add_events(events)).accepted == len(events)
        await project.assert_graph_equals(store, events)


@pytest.mark.parametrize("concurrent", [False, True])
async def test_interrupted_unlinking_updates_each_neighbour_once(server, tmp_path, monkeypatch, concurrent):
    # The user's edge is past the cap in each item's record, so a repeated mutation would lower the degree again.
    items = [f"i{index}" for index in range(450)]
    kept = [make_click(f"v{index}", item, 1 + index) for item in items for index in range(6)]
    project = StoreProject(tmp_path, server.url, [*kept, *(make_click("u", item) for item in items)], partitions=1)
    async with project.load_and_connect() as store, project.connect() as writer:
        checkpoint_key = store._get_generation().cursor_keys[0] + b"u"
        interrupt_writes(monkeypatch, writer, has_step(checkpoint_key), 2, store.maintain if concurrent else None)
        with suppress(StoreError):
            await writer.delete_node("user", "u")
        assert server.client.exists(checkpoint_key) == (not concurrent)
        await store.maintain()
        assert {(await read_node_summary(store, "item", item))["degree"] for item in items} == {6}
        assert await store.read(get_key("user", "u")) == [None]
        assert not server.client.exists(checkpoint_key)


async def test_concurrent_writes_to_many_partitions_apply_once(server, tmp_path):
    events = [make_click(f"u{index}", f"i{index}", index) for index in range(900)]
    project = StoreProject(tmp_path, server.url, partitions=2048)
    async with project.load_and_connect() as store, project.connect() as second:
        await asyncio.gather(store.add_events(events[:450]), second.add_events(events[450:]))
        await project.assert_graph_equals(store, events)
        assert len((await store.read_recent_edges(0))[0]) == len(events) + 1
