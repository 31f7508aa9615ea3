import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from agcn.testing.redis_server import RedisTestCluster, run_redis_server
from agcn_core.errors import AgcnError
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.schema import Schema
from agcn_core.tables.graph_reader import read_edges
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.errors import StoreError
from agcn_service.store.export import export_events
from agcn_service.store.layout import ITEM_PAGES_TABLE
from agcn_service.store.load import chunks, generations, loader
from agcn_service.store.load.recent_edges import RecentEdgeSampler
from agcn_service.store.log.entries import Event
from support.store_project import START, StoreProject, generate_events, get_key, make_click, read_node_summary

pytestmark = pytest.mark.anyio


class MidLoadHook:
    """An IndexBuilder that calls `action` during a load, after the records are written and before the switch."""

    def __init__(self, action):
        self.action = action

    def add_batch(self, batch):
        pass

    def build_entries(self):
        self.action()
        return iter(())


def list_generations(server, project):
    primaries = server.list_primaries() if isinstance(server, RedisTestCluster) else [server]
    names = [name for primary in primaries for name in primary.client.keys(f"{project.config.store.prefix}:[0-9a-f]*")]
    return {int(name.split(b":")[1], 16) for name in names}


async def test_load_in_many_chunks_builds_the_same_graph(server, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2000)
    events = generate_events(1, 200) + [make_click(f"u{n}", f"i{n % 50}", n) for n in range(300)]
    project = StoreProject(tmp_path, server.url, events)
    async with project.load_and_connect() as store:
        await project.assert_graph_equals(store, events)
        assert (store.metadata.edges, store.metadata.nodes) == (502, len(project.build_expected_graph(events).nodes))


async def test_load_switches_frees_the_old_graph_and_leaves_other_keys(any_server, tmp_path):
    project = StoreProject(tmp_path, any_server.url, [make_click("u", "a")])
    async with project.load_and_connect() as store:
        unrelated_key = f"{project.config.store.prefix}x:{store.metadata.generation:x}:other"
        await store.redis.set(unrelated_key, 1)
        project.write_edge_files([make_click("u", "a"), make_click("u", "b", 1)])
        project.load()
        assert (await read_node_summary(store, "user", "u"))["degree"] == 2  # Before any poll.
        assert (await store.poll()).switched
        assert list_generations(any_server, project) == {store.metadata.generation}
        assert await store.redis.get(unrelated_key) == b"1"


async def test_load_matches_events_by_id(any_server, tmp_path):
    events = generate_events(2, 80)
    project = StoreProject(tmp_path, any_server.url, events[:10])
    async with project.load_and_connect() as store:
        await store.add_events(events[10:60])
        project.write_edge_files(events[:30] + events[50:])
        report = project.load()
        assert (report.replayed, report.held) == (20, 30)
        await store.add_events([event for event in events[60:] if event.id])  # They reached the files first.
        await project.assert_graph_equals(store, events)


async def test_load_without_ids_replays_what_the_files_lack(server, tmp_path):
    events = [make_click("u", f"i{n}", n) for n in range(10)]
    project = StoreProject(tmp_path, server.url, ids=False)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        project.write_edge_files(events[:6])
        assert project.load().replayed == 4
        await store.add_events([late := make_click("u", "late", 2)])
        await project.assert_graph_equals(store, [*events, late])


async def test_load_applies_until_to_the_files_and_not_the_log(server, tmp_path):
    events = [make_click("u", f"i{n}", n, id=str(n)) for n in range(10)]
    project = StoreProject(tmp_path, server.url, events)
    project.load(until=START + 3000)
    async with project.connect() as store:
        await store.add_events(events[5:7])
        project.load(until=START + 3000)
        await project.assert_graph_equals(store, events[:3] + events[5:7])


async def test_load_during_ingestion_keeps_each_event_once(any_server, tmp_path):
    events = generate_events(3, 5000)
    project, sent_count = StoreProject(tmp_path, any_server.url, events[:20]), 20
    async with project.load_and_connect() as store:
        loads = asyncio.get_running_loop().run_in_executor(None, lambda: [project.load() for _ in range(3)])
        while not loads.done():
            sent_count += (await store.add_events(events[sent_count : sent_count + 3])).accepted
            assert await store.read(get_key("user", "first")) != [None]
        await loads
        assert sent_count > 20
        await project.assert_graph_equals(store, events[:sent_count])


async def test_user_deleted_during_a_load_stays_deleted(server, tmp_path):
    project = StoreProject(tmp_path, server.url, [make_click("u", "a"), make_click("v", "a")])
    async with project.load_and_connect() as store:
        loop = asyncio.get_running_loop()
        deletion_hook = MidLoadHook(
            lambda: asyncio.run_coroutine_threadsafe(store.delete_node("user", "u"), loop).result()
        )
        await asyncio.to_thread(project.load, index_builder=deletion_hook)
        await project.assert_graph_equals(store, [make_click("v", "a")])
        assert await store.read(get_key("user", "u")) == [None]


async def test_load_replays_the_log_under_a_changed_schema(server, tmp_path):
    events = generate_events(4, 40)
    project = StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        project.settings["edges"]["click"]["attributes"] = {"price": "category"}
        project.settings["store"] |= {"cap": 7, "partitions": 5}
        project.load()
        with pytest.raises(StoreError, match="replaced"):
            await store.read(get_key("user", "7"))
        await project.assert_graph_equals(store, events)


@pytest.mark.parametrize("variant", ["with ids", "without ids", "without times"])
@pytest.mark.parametrize("remedy", ["files", "force"])
async def test_load_refuses_to_lose_trimmed_events(server, tmp_path, variant, remedy):
    events = [make_click("u", f"i{n}", n, id=str(n)) for n in range(6)]
    if variant == "without times":
        events = [Event("trust", "u", f"v{n}") for n in range(6)]
    project = StoreProject(tmp_path, server.url, ids=variant == "with ids", log_entries=2)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        await store.maintain()
        project.write_edge_files(events[:3])
        with pytest.raises(AgcnError, match=f'would lose "{events[0].edge}" events'):
            project.load()
        await project.assert_graph_equals(store, events)
        if remedy == "files":
            project.write_edge_files(events[:4])
        else:
            project.load(force=True)
            del events[3]
        project.load()
        await project.assert_graph_equals(store, events)


async def test_failed_load_changes_nothing(server, tmp_path):
    project = StoreProject(tmp_path, server.url, [make_click("u", "a")])
    async with project.load_and_connect() as store:
        project.write_edge_files([make_click("u", "b")])
        with pytest.raises(ZeroDivisionError):
            project.load(index_builder=MidLoadHook(lambda: 1 / 0))
        del project.settings["edges"]["trust"]
        with pytest.raises(AgcnError, match="no edges"):
            project.load(until=0)
        assert not (await store.poll()).switched
        assert list_generations(server, project) == {store.metadata.generation}


def run_load(project, preamble, options, **environment):
    project.config.file.write_text(yaml.safe_dump(project.settings))
    code = f"""{preamble}
from pathlib import Path
from agcn_core.config.loader import load_config
from agcn_service.store.load.loader import load_graph
load_graph(load_config(Path("agcn.yaml")), "{project.url}", {options})"""
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=project.directory, env=os.environ | environment, capture_output=True, text=True)


async def test_killed_load_changes_nothing_and_the_next_cleans_up(server, tmp_path):
    project = StoreProject(tmp_path, server.url, [make_click("u", "a")])
    preamble = "import os; from agcn_service.store.load import generations as g; g.LEASE_MS = 500\n"
    preamble += "g.activate_generation = lambda *_: os.kill(os.getpid(), 9)"
    async with project.load_and_connect() as store:
        assert run_load(project, preamble, "").returncode == -9
        assert len(list_generations(server, project)) == 2
        assert not (await store.poll()).switched
        project.load()
        assert (await store.poll()).switched
        assert list_generations(server, project) == {store.metadata.generation}


def test_concurrent_load_is_rejected(server, tmp_path):
    project = StoreProject(tmp_path, server.url)

    def run_second_load():
        with pytest.raises(StoreError, match="Another load is running"):
            project.load()

    assert project.load(index_builder=MidLoadHook(run_second_load)).edges == 2


async def test_stalled_load_does_not_replace_its_successor(server, tmp_path, monkeypatch):
    monkeypatch.setattr(generations, "LEASE_MS", 200)
    monkeypatch.setattr(generations, "_renew_lease", lambda *_: asyncio.sleep(0))
    project = StoreProject(tmp_path, server.url, [make_click("u", "a")])

    def run_second_load():
        project.write_edge_files([make_click("u", "b")])
        project.load()

    with pytest.raises(StoreError, match="another"):
        project.load(index_builder=MidLoadHook(run_second_load))
    async with project.connect() as store:
        await project.assert_graph_equals(store, [make_click("u", "b")])
        assert list_generations(server, project) == {store.metadata.generation}


def test_load_does_not_switch_after_a_restart_of_the_server(tmp_path, monkeypatch):
    with run_redis_server() as own_server:
        write_summaries = loader._GenerationBuilder._write_summaries

        def restart_and_write(*arguments):  # At this point no write is in flight, so none fails.
            own_server.client.save()
            own_server.kill()
            own_server.start()
            write_summaries(*arguments)

        monkeypatch.setattr(loader._GenerationBuilder, "_write_summaries", restart_and_write)
        with pytest.raises(StoreError, match="restarted"):
            StoreProject(tmp_path, own_server.url).load()


def test_load_rejects_an_allkeys_eviction_policy(tmp_path):
    with run_redis_server("--maxmemory-policy", "allkeys-lru") as own_server:
        with pytest.raises(StoreError, match="allkeys-lru"):
            StoreProject(tmp_path, own_server.url).load()
        assert own_server.client.dbsize() == 0


def test_load_fails_when_the_server_rejects_info(tmp_path):
    with run_redis_server() as own_server:
        own_server.client.execute_command("ACL", "SETUSER", "default", "-info")
        with pytest.raises(StoreError, match="rejected INFO memory"):
            StoreProject(tmp_path, own_server.url).load()


async def test_full_store_refuses_writes_and_keeps_the_graph(tmp_path):
    with run_redis_server() as own_server:
        project = StoreProject(tmp_path, own_server.url, [make_click("u", "a")], log_entries=1)
        async with project.load_and_connect() as store:
            await store.add_events([make_click("u", "a", 1, id="1"), make_click("u", "a", 2, id="2")])
            project.write_edge_files([make_click(f"u{n}", f"i{n}") for n in range(20_000)])
            own_server.client.config_set("maxmemory", own_server.client.info("memory")["used_memory"] + 1_000_000)
            with pytest.raises(StoreError, match="is full"):
                project.load()
            assert list_generations(own_server, project) == {store.metadata.generation}
            own_server.client.config_set("maxmemory", 1)
            with pytest.raises(StoreError, match="is full"):
                await store.add_events([make_click("u", "b")])
            assert export_events(project.config, project.url, "click", tmp_path / "saved.csv") == 2
            await store.maintain()
            assert (await store.read_log_status()).entries == 1
            assert (await read_node_summary(store, "user", "u"))["degree"] == 3


async def test_load_stores_index_entries_without_deleted_nodes(any_server, tmp_path):
    class BuyerIndexBuilder:
        def __init__(self):
            self.buyers = {}

        def add_batch(self, batch):
            for item, user in zip(batch.target.tolist(), batch.source_ids.to_pylist(), strict=True):
                self.buyers[item] = self.buyers.get(item, b"") + user.encode()

        def build_entries(self):
            return iter(self.buyers.items())

    project = StoreProject(tmp_path, any_server.url, [make_click("u", "a"), make_click("v", "a"), make_click("w", "b")])
    async with project.load_and_connect() as store:
        await store.delete_node("user", "v")
        project.load(index_builder=BuyerIndexBuilder())
        assert await store.read_index_entries(hash_node_ids("item", ["a", "z", "b"])) == [b"u", None, b"w"]


def test_recent_edge_sampler_spaces_untimed_edges_evenly():
    sampler = RecentEdgeSampler()
    for targets in np.array_split(np.arange(170_000), 23):
        sampler.add(np.full(len(targets), NO_TIMESTAMP), targets)
    counts = np.bincount(sampler.build_rows()[:, 1] // 17_000)
    assert counts.sum() == RECENT_EVENT_COUNT and np.ptp(counts) <= 2


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl.gz"])
@pytest.mark.parametrize("edge", ["click", "trust"])
async def test_export_reads_back_as_the_same_edges_without_deleted_nodes(server, tmp_path, name, edge):
    events = [*generate_events(7, 60), make_click("=1+1", "-x", 3, 'a "b",\nc', price=1e-7)]
    kept = [event for event in events if event.edge == edge and not {"NA", "b"} & {event.source, event.target}]
    project = StoreProject(tmp_path, server.url)

    def read_rows_and_ids():
        batches = [batch for batch in read_edges(project.config) if batch.edge_type == (edge == "trust")]
        columns = [np.column_stack([batch.source, batch.target, batch.time, batch.values]) for batch in batches]
        return np.concatenate(columns).tolist(), [event_id for batch in batches for event_id in (batch.event_ids or [])]

    async with project.load_and_connect() as store:
        await store.add_events(events)
        await store.delete_node("user", "NA")
        await store.delete_node("item", "b")
    assert export_events(project.config, project.url, edge, tmp_path / name) == len(kept)
    project.write_edge_files(kept)
    rows, ids = read_rows_and_ids()
    project.settings["edges"][edge]["file"] = name
    assert read_rows_and_ids() == (rows[1:], ids[1:])


async def test_read_log_status_counts_events_that_no_file_holds(server, tmp_path):
    events = [make_click("u", "a", n, id=str(n)) for n in range(8)]
    project = StoreProject(tmp_path, server.url, log_entries=10)
    async with project.load_and_connect() as store:
        assert await store.read_log_status() == (0, 0, 0, 0, START - 100_000)
        await store.add_events(events[:5])
        status = await store.read_log_status()
        assert (status.unexported_entries, status.unexported_share, status.newest_time) == (5, 0.5, START + 4000)
        export_events(project.config, project.url, "click", tmp_path / "first.csv")
        assert (await store.read_log_status()).unexported_share == 0
        await store.add_events(events[5:])
        assert (await store.read_log_status()).unexported_entries == 3
        project.write_edge_files(events[:7])
        project.load()
        assert (await store.read_log_status()).unexported_entries == 1
        assert export_events(project.config, project.url, "click", tmp_path / "second.csv", only_new=True) == 3


@pytest.mark.skipif(not shutil.which("java"), reason="Java is not on the PATH")
async def test_spark_executors_write_the_records_of_the_local_engine(server, tmp_path):
    installation, home = Path(pytest.importorskip("pyspark").__file__).parent, tmp_path / "spark"
    home.mkdir()  # Spark's workers write into its home.
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(installation / part)
    events = generate_events(8, 200) + [make_click(f"u{n}", f"i{n % 50}", n, f"q{n}") for n in range(100)]
    project = StoreProject(tmp_path, server.url, events)

    def read_contents():
        start = f"{project.config.store.prefix}:{max(list_generations(server, project)):x}:".encode()
        names = server.client.keys(start + b"{[0-9]*")
        read = {b"string": server.client.get, b"hash": server.client.hgetall, b"set": server.client.smembers}
        contents = {name.removeprefix(start): read[server.client.type(name)](name) for name in names}
        # The pages of item attributes are split where the chunks are.
        page_tables = [contents.pop(name) for name in [*contents] if name[3:4] == ITEM_PAGES_TABLE and len(name) == 12]
        schema = Schema.from_config(project.config)
        pages = [ItemAttributes.from_page(schema, page) for table in page_tables for page in table.values()]
        items = ItemAttributes.concatenate(pages)
        return contents, sorted(zip(items.keys.tolist(), items.degrees.tolist(), items.values.tolist(), strict=True))

    project.load()
    local, before = read_contents(), list_generations(server, project)
    # Packing a chunk in the driver would fail.
    preamble = "from agcn_service.store.load import chunks; chunks.CHUNK_BYTES = 15_000; chunks.pack_records = None"
    arguments = "--master local-cluster[2,1,512] --conf spark.executor.memory=512m --conf spark.ui.enabled=false"
    environment = {"PYSPARK_SUBMIT_ARGS": f"{arguments} pyspark-shell", "SPARK_LOCAL_IP": "127.0.0.1"}
    process = run_load(project, preamble, "engine='spark'", **environment, SPARK_HOME=str(home))
    assert process.returncode == 0, process.stderr
    assert list_generations(server, project) != before and read_contents() == local


def test_load_on_a_full_disk_raises_agcn_error(server, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(loader.GraphChunks, "add_edges", raise_disk_full)
    with pytest.raises(AgcnError, match=r"No space left on device.*TMPDIR"):
        StoreProject(tmp_path, server.url).load()
