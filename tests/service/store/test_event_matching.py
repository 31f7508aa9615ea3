"""Which received events a load replays, finds in its files, or refuses to lose."""

import json
from unittest.mock import MagicMock

import networkx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agcn
from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import count_cold_nodes
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.event_identity import hash_event_ids
from agcn_core.graph.fingerprints import build_fingerprints, match_fingerprints
from agcn_core.tables.duplicates import DuplicateDetector
from agcn_core.tables.graph_reader import read_edges
from agcn_core.timestamps import DAY, HOUR, MINUTE, get_wall_time
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.export import export_events
from agcn_service.store.log.entries import Event
from support.store_project import START, StoreProject, get_key, make_click

pytestmark = pytest.mark.anyio


def build_clicks(count, user="u", has_ids=False):
    return [
        make_click(f"{user}{n % 7}", f"i{n}", 1000 * n, id=f"{user}-{n}" if has_ids else None) for n in range(count)
    ]


def create_project_with_glob(directory, url, **options):
    project = StoreProject(directory, url, **options)
    project.settings["edges"]["click"]["file"] = "click*"
    return project


@pytest.mark.parametrize("lead_ms", [0, 8 * HOUR, 180 * 365 * DAY])
async def test_load_replays_events_older_than_the_newest_row(server, tmp_path, lead_ms):
    newest, events = Event("click", "v", "a", get_wall_time() + lead_ms), build_clicks(50)
    project = StoreProject(tmp_path, server.url, [newest], ids=False)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        assert project.load().replayed == 50
        await project.assert_graph_equals(store, [newest, *events])


@pytest.mark.parametrize("offset_seconds", [-60, -10, 3, 10, 60])
@pytest.mark.parametrize("files_have_ids", [False, True])
async def test_load_matches_shifted_copies_one_to_one(server, tmp_path, offset_seconds, files_have_ids):
    seconds = [0, 10, 20, 20, 55, 110, 165]
    rows = [make_click("u", "a", second + offset_seconds, "red", id=f"row{n}") for n, second in enumerate(seconds)]
    project = StoreProject(tmp_path, server.url, ids=files_have_ids)
    async with project.load_and_connect() as store:
        await store.add_events([make_click("u", "a", second) for second in seconds])
        project.write_edge_files(rows)
        assert project.load().replayed == 0
        await project.assert_graph_equals(store, rows)
        await store.add_events([make_click("u", "a", 21)])
        assert project.load().replayed == 1


@pytest.mark.parametrize(
    "event",
    [
        make_click("u", "a", 61, "red"),
        make_click("u", "b", 0, "red"),
        make_click("u", "a", 0, "blue"),
        make_click("u", "a", id="other"),
    ],
    ids=["time", "target", "attribute", "id"],
)
async def test_load_replays_an_event_that_differs_from_the_row(server, tmp_path, event):
    row = make_click("u", "a", 0, "red", id="row")
    project = StoreProject(tmp_path, server.url, [row])
    async with project.load_and_connect() as store:
        await store.add_events([event])
        assert project.load().replayed == 1
        await project.assert_graph_equals(store, [row, event])


edge_lists = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), max_size=12)


@given(edge_lists, edge_lists, st.integers(0, 4))
def test_match_fingerprints_finds_a_maximum_matching(events, rows, tolerance):
    def convert_to_fingerprints(edges):
        sources, times = np.array(edges, np.int64).reshape(-1, 2).T
        return build_fingerprints(np.zeros((len(edges), 0), np.int32), source=sources, time=times)

    graph = networkx.Graph(
        (("event", i), ("row", j))
        for i, event in enumerate(events)
        for j, row in enumerate(rows)
        if event[0] == row[0] and abs(event[1] - row[1]) <= tolerance
    )
    matches = match_fingerprints(convert_to_fingerprints(events), convert_to_fingerprints(rows), tolerance)
    assert matches.events.sum() == matches.rows.sum() == len(networkx.max_weight_matching(graph))


@pytest.mark.parametrize("has_ids", [False, True])
async def test_load_refuses_to_lose_any_trimmed_event(server, tmp_path, has_ids):
    events = build_clicks(600, has_ids=has_ids)
    project = StoreProject(tmp_path, server.url, ids=has_ids, log_entries=2)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        await store.maintain()
        await store.delete_node("user", events[597].source)  # The owner of the newest trimmed event.
        kept = [event for event in events if event.source != events[597].source]
        project.write_edge_files(kept[:100] + kept[103:])
        with pytest.raises(AgcnError, match=r'would lose "click" events .*: 3, received from'):
            project.load()
        project.write_edge_files(kept)
        project.load()
        await project.assert_graph_equals(store, kept)
        project.write_edge_files(kept[300:])  # The files' window moves on, past events that a load has found in them.
        project.load()


async def test_load_does_not_match_an_event_with_a_trimmed_events_row(server, tmp_path):
    first, filler, second = make_click("u", "a", 0), make_click("v", "b", 0), make_click("u", "a", 5)
    project = StoreProject(tmp_path, server.url, [first, filler], ids=False, log_entries=1)
    async with project.load_and_connect() as store:
        await store.add_events([first, filler])
        await store.maintain()
        project.load()
        await store.add_events([second])
        project.load()
        await project.assert_graph_equals(store, [first, filler, second])


async def test_load_checks_the_trimmed_event_that_version_0_1_0_noted(server, tmp_path):
    event, project = make_click("u", "a", 5, id="e"), StoreProject(tmp_path, server.url)
    async with project.load_and_connect() as store:
        hashes = np.concatenate([get_key("user", "u"), get_key("item", "a"), hash_event_ids("click", ["e"])]).tolist()
        server.client.hset(store.keys.trimmed, "click", json.dumps([event.time, 10**15, event.time, *hashes, 0]))
        with pytest.raises(AgcnError, match="would lose"):
            project.load()
        project.write_edge_files([event])
        project.load()
        assert not server.client.exists(store.keys.trimmed)


@pytest.mark.parametrize("remedy", ["renamed_from", "force"])
async def test_load_refuses_to_drop_a_renamed_edge_type(server, tmp_path, remedy):
    events, project = build_clicks(5, has_ids=True), StoreProject(tmp_path, server.url, log_entries=3)
    async with project.load_and_connect() as store:
        await store.add_events(events)
        await store.maintain()
        project.write_edge_files(events[:2])
        edges = project.settings["edges"]
        edges["click2"] = edges.pop("click")
        with pytest.raises(AgcnError, match=r'"click", which is not configured: 5\..*renamed_from: \[click\]'):
            project.load()
        if remedy == "force":
            project.load(force=True)
        else:
            edges["click2"]["renamed_from"] = ["click"]
        assert project.load().replayed == (0 if remedy == "force" else 3)
        await project.assert_graph_equals(store, events[:2] if remedy == "force" else events)


def test_renamed_from_cannot_name_a_configured_edge_type(tmp_path):
    settings = StoreProject(tmp_path, None).settings
    settings["edges"]["click"]["renamed_from"] = ["trust"]
    with pytest.raises(AgcnError, match='renamed_from: "trust" belongs to another edge type'):
        parse_config(settings, tmp_path / "agcn.yaml")


def test_overlapping_files_give_one_edge_for_each_id(server, tmp_path):
    events, project = build_clicks(24, has_ids=True), create_project_with_glob(tmp_path, server.url)
    project.write_edge_files(events[:16])
    (tmp_path / "click.csv").rename(tmp_path / "click-1.csv")
    other_line_of_order = events[0]._replace(target="another")
    project.write_edge_files([*events[10:], events[-1], other_line_of_order])
    assert project.load().edges == 24 + 1 + 3  # And the project's initial rows, which have no ids.


@given(st.lists(st.lists(st.integers(0, 40), min_size=1), max_size=8))
def test_duplicate_detector_agrees_with_a_set(batches):
    detector, seen = DuplicateDetector("click"), set()
    for positions in batches:
        ones = np.ones(len(positions), np.int64)
        batch = EdgeBatch(0, ones, ones, ones, None, None, None, None, {}, np.array(positions))
        expected = [position in seen - {0} or bool(seen.add(position)) for position in positions]
        assert detector.find_duplicates(batch).tolist() == expected


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet", "jsonl"])
async def test_export_beside_the_files_loads_as_its_own_edge_type(server, tmp_path, suffix):
    (tmp_path / "logs").mkdir()
    rows = ["user;item;day;event;price", "u;a;13/01/2024;click;1,5", "v;b;14/01/2024;buy;2"]
    (tmp_path / "logs/own.csv").write_text("\n".join(rows), "utf-16")
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    file_format = {"separator": ";", "encoding": "utf-16", "decimal": "comma", "time_format": "%d/%m/%Y"}
    table = endpoints | file_format | {"file": "logs/*", "time": "day"}
    project = StoreProject(tmp_path, server.url)
    del project.settings["nodes"]
    project.settings["edges"] = {
        "click": table | {"where": "event = 'click'", "attributes": {"price": "number"}},
        "buy": table | {"where": "event = 'buy'"},
    }
    users = [" u ", "1.0", "1.5E+18", "=1+1"]
    async with project.load_and_connect() as store:
        await store.add_events([Event("click", user, "a", START, {"price": 1.234}) for user in users])
        for name in ("first", "second"):
            assert export_events(project.config, project.url, "click", tmp_path / f"logs/{name}.{suffix}") == 4
        assert export_events(project.config, project.url, "buy", tmp_path / f"logs/empty.{suffix}") == 0
    report = project.load()
    assert (report.edges, report.replayed) == (6, 0)
    buys, *clicks = read_edges(project.config)
    assert len(buys.time) == 1 and [user for batch in clicks for user in batch.source_ids.to_pylist()] == [*users, "u"]
    assert clicks[0].values.view(np.float32).ravel() == pytest.approx([1.234] * 4) and {*clicks[0].time} == {START}


@pytest.mark.parametrize("name", ["click-received.csv", "click-received.parquet"])
@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize("is_format_1", [False, True])
async def test_export_over_an_input_file_keeps_its_trimmed_events(server, tmp_path, name, only_new, is_format_1):
    events = [make_click(f"u{n % 3}", f"i{n}", n, "red", price=n / 3) for n in range(30)]
    project = create_project_with_glob(tmp_path, server.url, ids=False, log_entries=5)
    async with project.load_and_connect() as store:
        await store.add_events(events[:20])
        first_file = tmp_path / (f"elsewhere-{name}" if is_format_1 else name)  # That has no `agcn_event` column.
        export_events(project.config, project.url, "click", first_file)
        first_file.rename(tmp_path / name)
        await store.maintain()
        project.load()
        await store.add_events(events[20:])
        await store.delete_node("user", "u0")
        assert export_events(project.config, project.url, "click", tmp_path / name, only_new) == 20
        project.load()
        await project.assert_graph_equals(store, [event for event in events if event.source != "u0"])


@pytest.mark.parametrize("pattern", ["logs/click.csv", "logs/*.csv", "logs"])
def test_export_refuses_to_overwrite_the_users_input_file(server, tmp_path, pattern):
    project = StoreProject(tmp_path, server.url)
    project.load()
    (tmp_path / "logs").mkdir()
    file = (tmp_path / "click.csv").rename(tmp_path / "logs/click.csv")
    project.settings["edges"]["click"]["file"] = pattern
    content = file.read_bytes()
    with pytest.raises(AgcnError, match="not an export"):
        export_events(project.config, project.url, "click", file)
    assert file.read_bytes() == content


def test_load_refuses_exported_events_of_an_unknown_edge_type(server, tmp_path):
    project = create_project_with_glob(tmp_path, server.url)
    (tmp_path / "click-old.csv").write_text(f"user,to,at,id,query,price,agcn_event\nu,a,{START},,,,view:17\n")
    with pytest.raises(AgcnError, match=r'click-old\.csv holds exported events of the edge type "view"'):
        project.load()
    project.settings["edges"]["click"]["renamed_from"] = ["view"]
    assert project.load().edges == 3


def read_export_rows(directory, text):
    project = create_project_with_glob(directory, "redis://127.0.0.1:1")
    (directory / "click.csv").unlink()
    (directory / "click-export.csv").write_bytes(text.encode())
    batch = next(batch for batch in read_edges(project.config) if batch.log_positions is not None)
    return batch.source_ids.to_pylist(), batch.values.tolist(), batch.log_positions.tolist()


EXPORT_TEXT = f"user,to,at,id,query,price,agcn_event\nu,a,{START},,,1.5,click:17\n"


@pytest.mark.parametrize(
    "text",
    [
        EXPORT_TEXT.replace(",", ";").replace(".", ","),
        EXPORT_TEXT.replace(",", " , "),
        EXPORT_TEXT.replace("\n", "\r\n"),
    ],
    ids=["decimal comma", "spaces", "CRLF"],
)
def test_export_that_was_saved_again_reads_the_same(tmp_path, text):
    assert read_export_rows(tmp_path, text) == read_export_rows(tmp_path, EXPORT_TEXT)


def test_malformed_event_reference_is_named(tmp_path):
    with pytest.raises(AgcnError, match='EDGE_TYPE:LOG_POSITION, and one value is "click-17"'):
        read_export_rows(tmp_path, EXPORT_TEXT.replace(":", "-"))


@pytest.mark.parametrize("lead_ms", [30 * MINUTE, 8 * HOUR, 180 * 365 * DAY])
@pytest.mark.parametrize("row_count", [1, 9], ids=["one row", "more than the cap"])
async def test_deleted_user_with_future_rows_stays_deleted(server, tmp_path, monkeypatch, lead_ms, row_count):
    rows = [Event("click", "u", "a", get_wall_time() + lead_ms + n) for n in range(row_count)]
    project = StoreProject(tmp_path, server.url, rows)
    async with project.load_and_connect() as store:
        await store.delete_node("user", "u")
        monkeypatch.setattr("agcn_core.graph.tombstones.get_wall_time", lambda: get_wall_time() + 2 * lead_ms)
        assert project.load().deleted == row_count
        assert await store.read(get_key("user", "u")) == [None]


async def test_deletion_covers_future_rows_that_were_not_loaded_but_not_a_new_history(server, tmp_path, monkeypatch):
    project, future = StoreProject(tmp_path, server.url), Event("click", "u", "a", get_wall_time() + 8 * HOUR)
    async with project.load_and_connect() as store:
        await store.delete_node("user", "u")
        later = Event("click", "u", "b", get_wall_time() + 1)
        project.write_edge_files([future, later])
        for elapsed_ms in (0, DAY):
            monkeypatch.setattr("agcn_core.graph.tombstones.get_wall_time", lambda ms=elapsed_ms: get_wall_time() + ms)
            project.load()
            await project.assert_graph_equals(store, [later])


async def test_deletion_allows_for_files_in_local_time(server, tmp_path, monkeypatch):
    rows = [Event("click", "v", "a", get_wall_time() + 8 * HOUR - n * MINUTE) for n in range(1, 200)]
    project = StoreProject(tmp_path, server.url, rows)
    async with project.load_and_connect() as store:
        project.write_edge_files([*rows, Event("click", "u", "a", get_wall_time() + 8 * HOUR)])
        await store.delete_node("user", "u")
        monkeypatch.setattr("agcn_core.graph.tombstones.get_wall_time", lambda: get_wall_time() + DAY)
        assert project.load().deleted == 1


@pytest.mark.parametrize("store_type", ["embedded", "external"])
async def test_train_leaves_out_deleted_users(server, tmp_path, monkeypatch, store_type):
    project = StoreProject(tmp_path, None, [make_click("u", "a"), make_click("v", "a"), make_click("v", "b")])
    training_inputs = []
    project.settings["scenarios"] = {"feed": {"task": "u2i", "model": "feed"}}
    if store_type == "external":
        project.settings["store"]["url"] = server.url

    def record_inputs(_config, _scenario, graph, pairs, *_options):
        training_inputs.append((graph, pairs))
        return MagicMock()

    monkeypatch.setattr("agcn.api.training.train_version", record_inputs)
    with open_server(project.config) as project.url:
        async with project.load_and_connect() as store:
            await store.delete_node("user", "u")
    (tmp_path / "pairs.csv").write_text(f"source,target,label,at\nu,a,1,{START}\nv,a,1,{START}\nv,b,0,{START}\n")
    for ignore_deletions in (False, True):
        agcn.train("feed", config=project.config, pairs=tmp_path / "pairs.csv", ignore_deletions=ignore_deletions)
    summaries = [
        (count_cold_nodes(graph, get_key("user", "u"), 0)[0], len(pairs.source)) for graph, pairs in training_inputs
    ]
    assert summaries == [(1, 2), (0, 3)]


def test_train_fails_when_the_store_cannot_be_read(tmp_path):
    project = StoreProject(tmp_path, None)
    project.settings["scenarios"] = {"feed": {"task": "u2i", "model": "feed"}}
    project.settings["store"]["url"] = f"unix://{tmp_path}/absent.sock"
    with pytest.raises(AgcnError, match=r"cannot be reached.*--ignore-deletions"):
        agcn.train("feed", config=project.config)
