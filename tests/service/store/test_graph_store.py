import asyncio
import subprocess
import sys

import numpy as np
import pytest
from pydantic import ValidationError

from agcn_core.errors import FieldError
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.encoding import encode_categories, encode_numbers, hash_node_ids
from agcn_core.graph.records import read_record_rows
from agcn_core.timestamps import DAY, NO_TIMESTAMP, get_wall_time
from agcn_service.schemas import EventsRequest
from agcn_service.store.errors import StoreError
from agcn_service.store.log.entries import Event, NodeUpdate
from agcn_service.store.replay.committer import PageCommitter
from support.store_project import (
    CAP,
    START,
    StoreProject,
    generate_events,
    get_key,
    make_click,
    poll_changed_keys,
    read_node_summary,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(3))
async def test_add_events_from_concurrent_writers_matches_a_bulk_load(any_server, tmp_path, seed):
    events, rng = generate_events(seed, 150), np.random.default_rng(seed)
    project = StoreProject(tmp_path, any_server.url, events[: 40 * seed])
    batches = np.array_split(rng.permutation(range(40 * seed, 150)), 24)

    async def send_batches(writer_batches):
        async with project.connect() as writer:
            for batch in writer_batches:
                await writer.add_events([events[index] for index in batch])

    async with project.load_and_connect() as store:
        await asyncio.gather(*(send_batches(batches[writer::3]) for writer in range(3)))
        await project.assert_graph_equals(store, events)
        ingested_recent_edges = [await store.read_recent_edges(edge_type) for edge_type in (0, 1)]
        [record] = await store.read(get_key("item", "a"))
        degree = (await read_node_summary(store, "item", "a"))["degree"]
        assert len(read_record_rows(store.metadata.graph_schema, record)) < 3 * CAP < degree

    bulk_project = StoreProject(tmp_path, any_server.url, events)
    async with bulk_project.load_and_connect() as store:
        await bulk_project.assert_graph_equals(store, events)
        np.testing.assert_array_equal(await store.read_recent_edges(0), ingested_recent_edges[0])
        np.testing.assert_array_equal(np.sort(await store.read_recent_edges(1)), np.sort(ingested_recent_edges[1]))


async def test_add_events_counts_a_repeated_id_once(any_server, tmp_path):
    first, second = make_click("u", "a", id="1"), make_click("u", "b", id="2")
    same_id = Event("trust", "u", "v", id="1")
    project = StoreProject(tmp_path, any_server.url)
    async with project.load_and_connect() as store:
        assert await store.add_events([first, first]) == (1, 1, [True, False])
        assert await store.add_events([second, first, same_id]) == (2, 1, [True, False, True])
        await project.assert_graph_equals(store, [first, second, same_id])


def inject_write_failure(monkeypatch, store, write_number):
    """Make the `write_number`-th pipeline of writes fail after half of its commands."""
    execute_many, writes = store.client.execute_many, []

    async def execute_or_fail(commands, write=False):
        writes.extend([None] * write)
        if write and len(writes) == write_number:
            await execute_many(commands[: len(commands) // 2], write)
            raise StoreError("injected failure")
        return await execute_many(commands, write)

    monkeypatch.setattr(store.client, "execute_many", execute_or_fail)


@pytest.mark.parametrize("step", [2, 3], ids=["while applying", "before the commit"])
@pytest.mark.parametrize("recovery", ["retry", "maintain"])
async def test_interrupted_write_is_applied_once_and_reported(server, tmp_path, monkeypatch, step, recovery):
    events = [make_click(f"u{n}", f"i{n}", id=str(n)) for n in range(20)]
    project = StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store, project.connect() as failing_store:
        inject_write_failure(monkeypatch, failing_store, step)
        with pytest.raises(StoreError, match="injected failure"):
            await failing_store.add_events(events)
        if recovery == "retry":
            assert (await store.add_events(events)).duplicates == 20
        else:
            await store.maintain()
        assert len(await poll_changed_keys(store)) == 40
        await project.assert_graph_equals(store, events)
        assert len((await store.read_recent_edges(0))[0]) == 21


@pytest.mark.parametrize(
    ("invalid_event", "field"),
    [
        (Event("view", "u", "a"), "edge"),
        (Event("click", "u", "a", get_wall_time() + DAY), "time"),
        (Event("click", "u", "a", -(10**30)), "time"),
        (make_click("u", "a", level="high"), "attributes.level"),
        (make_click("u", "a", price="cheap"), "attributes.price"),
        (make_click("u", "a", price=10**400), "attributes.price"),
    ],
)
async def test_add_events_rejects_a_batch_with_one_invalid_event(server, tmp_path, invalid_event, field):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        with pytest.raises(FieldError) as raised:
            await store.add_events([make_click("good", "a"), invalid_event])
        assert raised.value.field == f"events.1.{field}"
        await store.maintain()
        assert await store.read(get_key("user", "good")) == [None]


@pytest.mark.parametrize(
    ("invalid_event", "field"),
    [
        (Event("click", "", "a"), "source"),
        (Event("click", "u", "a" * 1025), "target"),
        (Event("click", "\ud800", "a"), "source"),
        (Event("click", "u", "a", id="x" * 1025), "id"),
        (make_click("u", "a", query="\udfff"), "attributes.query"),
    ],
)
async def test_events_request_rejects_a_batch_with_one_malformed_event(server, tmp_path, invalid_event, field):
    body = {"events": [event._asdict() for event in (make_click("good", "a"), invalid_event)]}
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        with pytest.raises(ValidationError) as raised:
            await store.add_events([Event(**dict(event)) for event in EventsRequest.model_validate(body).events])
        assert [".".join(map(str, error["loc"])) for error in raised.value.errors()] == [f"events.1.{field}"]
        await store.maintain()
        assert await store.read(get_key("user", "good")) == [None]


@pytest.mark.parametrize("node_id", ["", "a" * 1025, "\ud800"], ids=["empty", "too long", "invalid Unicode"])
async def test_delete_node_rejects_a_malformed_id(server, tmp_path, node_id):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        with pytest.raises(FieldError) as raised:
            await store.delete_node("user", node_id)
        assert raised.value.field == "id"


async def test_add_events_defaults_to_wall_time_and_keeps_the_request_id(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        before = get_wall_time()
        await store.add_events([Event("click", "u", "a", request_id="r1"), Event("trust", "u", "v", START)])
        trust, click = (await read_node_summary(store, "user", "u"))["window"]
        assert trust[0] == NO_TIMESTAMP and before <= click[0] <= get_wall_time()
        (position, first), (_, second) = [entry async for entry in store.scan_events()]
        assert (first.request_id, first.time) == ("r1", click[0])
        assert [event async for _, event in store.scan_events(position)] == [second]


async def test_poll_reports_changed_nodes_and_switches(any_server, tmp_path):
    project = StoreProject(tmp_path, any_server.url)
    async with project.connect() as store:
        assert store.metadata is None
        with pytest.raises(StoreError, match="agcn load"):
            await store.read(get_key("user", "u"))
        project.load()
        assert await store.poll() == (True, None, b"")
        assert len(await poll_changed_keys(store)) == 0
        await store.add_events([make_click("u", "a")])
        await store.update_nodes([NodeUpdate("item", "z", hidden=True)])
        assert await poll_changed_keys(store) == {*get_key("user", "u"), *hash_node_ids("item", ["a", "z"])}
        assert len(await poll_changed_keys(store)) == 0


async def test_poll_reports_all_nodes_when_the_feed_has_a_gap(server, tmp_path):
    async with StoreProject(tmp_path, server.url).load_and_connect() as store:
        for item in "ab":
            await store.add_events([make_click("u", item)])
        server.client.xtrim(store.keys.feed, maxlen=1, approximate=False)
        assert await store.poll() == (False, None, b"")
        await store.add_events([make_click("u", "c")])
        assert len(await poll_changed_keys(store)) == 2


async def test_read_labels_covers_files_events_and_updates(any_server, tmp_path):
    async with StoreProject(tmp_path, any_server.url, [make_click("u", "a", query="red")]).load_and_connect() as store:
        await store.add_events([make_click("u", "a", query="blå")])
        await store.update_nodes([NodeUpdate("item", "a", {"colour": 12})])
        texts = ["red", "green", "blå", "12"]
        codes = encode_categories([*texts, "unknown"]).tolist()
        assert await store.read_labels(codes) == dict(zip(codes, texts, strict=False))


async def test_read_recent_edges_keeps_the_newest_after_a_backfill(server, tmp_path):
    newest_events = [make_click(f"u{n}", "a", 100_000 + n) for n in range(RECENT_EVENT_COUNT + 5)]
    async with StoreProject(tmp_path, server.url, newest_events).load_and_connect() as store:
        await store.add_events([make_click(f"u{n}", f"i{n}", n) for n in range(6000)])
        await store.add_events([make_click("u", "b", 200_000)])
        times, targets = await store.read_recent_edges(0)
        assert times.tolist() == [event.time for event in newest_events[6:]] + [START + 200_000_000]
        assert targets[-1] == get_key("item", "b")
        assert server.client.strlen(store._get_generation().recent_keys[0]) < 16 * 1.1 * RECENT_EVENT_COUNT


async def test_update_nodes_merges_and_survives_loads_and_trims(any_server, tmp_path):
    project = StoreProject(tmp_path, any_server.url, [make_click("u", "a")], log_entries=1)
    green, red, seven = *encode_categories(["green", "red"]), encode_numbers(np.array([7.0]))[0]
    async with project.load_and_connect() as store:
        await store.update_nodes([NodeUpdate("item", "a", {"size": 1}, True), NodeUpdate("item", "a", {"size": 7})])
        await store.update_nodes([NodeUpdate("item", "b", {"size": None}, False)])
        await store.update_nodes([NodeUpdate("item", "fresh", {"colour": "red"})])
        with pytest.raises(FieldError, match=r"nodes\.1\.attributes\.weight"):
            await store.update_nodes([NodeUpdate("item", "b", hidden=True), NodeUpdate("item", "a", {"weight": 1})])
        for _ in range(3):
            actual = [await read_node_summary(store, "item", item) for item in ("a", "b", "fresh")]
            assert [node["values"] for node in actual] == [[green, seven], [0, 0], [red, 0]]
            assert [(node["hidden"], node["degree"]) for node in actual] == [(True, 1), (False, 0), (False, 0)]
            project.load()
            await store.maintain()


async def test_delete_user_erases_records_and_logs_across_loads(any_server, tmp_path):
    events = [*generate_events(5, 60), Event("click", "NA", "a", get_wall_time() + 60_000, id="ahead")]
    remaining_events = [event for event in events if "NA" not in (event.source, event.target)]
    project = StoreProject(tmp_path, any_server.url, events[:30])
    [deleted_key] = get_key("user", "NA")
    async with project.load_and_connect() as store:
        await store.add_events(events[30:])
        await store.impressions.append([(deleted_key, b"theirs"), (None, b"anonymous"), (1, b"another's")])
        await store.poll()
        await store.delete_node("user", "NA")
        await store.delete_node("user", "NA")

        assert {deleted_key, *get_key("item", "a")} <= set((await store.poll()).keys)
        assert await store.find_deleted(hash_node_ids("user", ["NA", "7", "never"])) == [True, False, False]
        assert [entry.payload async for entry in store.impressions.scan()] == [b"anonymous", b"another's"]
        assert not [event async for _, event in store.scan_events() if "NA" in (event.source, event.target)]
        expected = project.build_expected_graph(remaining_events)
        for node, record in zip(expected.nodes, await store.read(expected.nodes["key"]), strict=True):
            rows = read_record_rows(store.metadata.graph_schema, record)
            assert deleted_key not in [*rows["other"], *(await store.read_older_rows(node["key"]))[0]]
            assert len(rows) + int.from_bytes(record[:4], "little") == node["end"] - node["start"]

        project.write_edge_files(events)
        assert project.load().deleted == len(events) - len(remaining_events)
        assert await store.read(np.array([deleted_key])) == [None]
        await project.assert_graph_equals(store, remaining_events)

        new_event = Event("click", "NA", "b", get_wall_time() + 120_000)
        await store.add_events([new_event])
        project.load()
        await project.assert_graph_equals(store, [*remaining_events, new_event])


@pytest.mark.parametrize("step", range(2, 9))
@pytest.mark.parametrize("recovery", ["maintain", "load"])
async def test_interrupted_deletion_is_completed(server, tmp_path, monkeypatch, step, recovery):
    kept = [make_click("v", f"i{n}") for n in range(8)]
    project = StoreProject(tmp_path, server.url, kept + [make_click("u", f"i{n}") for n in range(8)])
    async with project.load_and_connect() as store, project.connect() as failing_store:
        await store.add_events([make_click("u", "i0", 5)])
        inject_write_failure(monkeypatch, failing_store, step)
        with pytest.raises(StoreError, match="injected failure"):
            await failing_store.delete_node("user", "u")
        await (store.maintain() if recovery == "maintain" else asyncio.to_thread(project.load))
        await project.assert_graph_equals(store, kept)
        assert await store.find_deleted(get_key("user", "u")) == [True]
        assert [entry async for entry in store.scan_events()] == []


async def test_delete_item_keeps_it_hidden(server, tmp_path):
    project = StoreProject(tmp_path, server.url, [make_click("u", "a")])
    async with project.load_and_connect() as store:
        await store.add_events([make_click("w", "a", 1)])
        await store.delete_node("item", "a")
        await store.add_events([make_click("v", "a", 2)])
        for _ in range(2):
            item = await read_node_summary(store, "item", "a")
            assert (item["hidden"], item["degree"], item["values"]) == (True, 1, [0, 0])
            assert [(await read_node_summary(store, "user", user))["degree"] for user in "uwv"] == [0, 0, 1]
            project.load()


@pytest.mark.parametrize("trigger", ["maintain", "write"])
async def test_partition_that_lost_writes_is_repaired(server, tmp_path, trigger):
    events = generate_events(6, 90)
    project = StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store:
        await store.add_events(events[:30])
        generation = store._get_generation()
        pattern = generation.cursor_keys[generation.get_partition(int(get_key("item", "a")[0]))] + b"*"
        replica = {name: server.client.dump(name) for name in server.client.keys(pattern)}
        await store.add_events(events[30:60])
        await store.poll()
        server.client.delete(*server.client.keys(pattern))
        for name, value in replica.items():
            server.client.restore(name, 0, value)

        await (store.maintain() if trigger == "maintain" else store.add_events(events[60:]))
        assert get_key("item", "a") in (await store.poll()).keys
        await project.assert_graph_equals(store, events[: 60 if trigger == "maintain" else 90])


async def test_access_to_a_lost_partition_raises_store_error(server, tmp_path):
    async with StoreProject(tmp_path, server.url, [make_click("u", "a")], partitions=1).load_and_connect() as store:
        server.client.delete(*server.client.keys(store._get_generation().cursor_keys[0] + b"*"))
        for operation in (store.read(get_key("user", "u")), store.add_events([make_click("u", "b")]), store.maintain()):
            with pytest.raises(StoreError, match="lost a part of the graph"):
                await operation


async def test_maintain_trims_the_logs_and_their_indices(any_server, tmp_path):
    async with StoreProject(tmp_path, any_server.url, log_entries=10).load_and_connect() as store:
        await store.add_events([make_click(f"u{n}", "a", n, id=str(n)) for n in range(1500)])
        await store.impressions.append([(n, b"%d" % n) for n in range(1500)])
        await asyncio.gather(store.maintain(), store.maintain())
        await store.maintain()
        assert [event.id async for _, event in store.scan_events()] == [str(n) for n in range(1490, 1500)]
        assert [int(entry.payload) async for entry in store.impressions.scan()] == list(range(1490, 1500))
        assert await store.redis.zcard(store.keys.build_key("events", "owners")) == 10
        assert await store.redis.scard(store.keys.build_key("events", "marks")) == 10


async def test_maintain_applies_expired_entries_before_trimming_them(server, tmp_path, monkeypatch):
    project = StoreProject(tmp_path, server.url, log_days=1e-9)
    async with project.load_and_connect() as store:
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            inject_write_failure(patch, store, 2)
            await store.add_events([make_click("u", "a")])
        await asyncio.sleep(0.01)
        await store.maintain()
        await store.maintain()
        assert (await store.read_log_status()).entries == 0
        await project.assert_graph_equals(store, [make_click("u", "a")])


async def test_write_during_a_switch_applies_to_the_new_generation(server, tmp_path, monkeypatch):
    project, commit = StoreProject(tmp_path, server.url), PageCommitter.commit_page

    async def commit_after_load(committer, *arguments):
        monkeypatch.undo()
        project.load()
        return await commit(committer, *arguments)

    async with project.load_and_connect() as store:
        monkeypatch.setattr(PageCommitter, "commit_page", commit_after_load)
        await store.add_events([make_click("u", "a")])
        await project.assert_graph_equals(store, [make_click("u", "a")])


def test_importing_graph_store_loads_no_table_library():
    code = "import sys, agcn_service.store.graph_store\n"
    code += "print({'duckdb', 'pyarrow', 'pyspark'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
