"""The archive of events: each counts once, whatever the files and the log hold."""

import asyncio
from contextlib import contextmanager

import numpy as np
import pyarrow.dataset as ds
import pytest

import agcn
from agcn.testing.service_process import END, update_config
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import encode_categories, hash_node_id
from agcn_core.tables.graph_reader import read_edges, read_graph
from agcn_core.timestamps import HOUR, SECOND
from agcn_service.store.archive import EventArchiver
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.export import export_events
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.entries import Event, NodeUpdate
from agcn_service.store.node_changes import read_node_changes


class Project:
    def __init__(self, directory, url):
        self.directory, self.url = directory, url
        self.write_rows([])
        (directory / "items.csv").write_text("item,colour,title\nold,red,a lamp\n")
        endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
        click = {"file": "**/clicks*", **endpoints, "time": "at", "attributes": {"query": "category"}}
        items = {"file": "items.csv", "column": "item", "attributes": {"colour": "category", "title": "text"}}
        self.update(edges={"click": click}, nodes={"item": items}, store={"url": url, "log_entries": 5})
        self.load()

    def update(self, **sections):
        self.config = load_config(update_config(self.directory, **sections))

    def write_rows(self, rows):
        lines = ["user,item,at,query", f"first,old,{END - HOUR},q", *(",".join(map(str, row)) for row in rows)]
        (self.directory / "clicks.csv").write_text("\n".join(lines))

    def load(self):
        report = agcn.load(config=self.config)
        return report.edges + report.replayed

    def call_store(self, method, *arguments):
        async def call():
            store = await GraphStore.connect(self.config, self.url)
            try:
                return await getattr(store, method)(*arguments)
            finally:
                await store.close()

        return asyncio.run(call())

    def send_clicks(self, count, user="ann"):
        events = [Event("click", user, f"i{n}", END + n * HOUR, {"query": f"q{n}"}) for n in range(count)]
        self.call_store("add_events", events)

    @contextmanager
    def open_archiver(self):
        with connect_blocking(self.url, self.config.store) as (portal, logs):
            yield EventArchiver(self.config, portal, logs)

    def archive(self):
        with self.open_archiver() as archiver:
            return archiver.archive_new_events()

    def trim_log(self):
        self.call_store("maintain")
        return self.call_store("read_log_status").entries


@pytest.fixture
def project(tmp_path, redis_server):
    return Project(tmp_path, redis_server.url)


def test_held_log_keeps_events_until_they_are_archived(project):
    with project.open_archiver() as archiver:
        archiver.hold_log()
        assert not archiver.is_due()
        project.send_clicks(20)
        assert project.trim_log() == 20 and archiver.is_due()
        assert (archiver.archive_new_events(), archiver.archive_new_events()) == (20, 0)
    assert project.trim_log() == 5 and project.call_store("read_log_status").unexported_entries == 0
    assert project.load() == project.load() == 21
    *_, batch = read_edges(project.config, labels=True)
    assert (batch.target_ids[19].as_py(), batch.time[19], batch.labels[batch.values[19, 0]]) == (
        "i19",
        END + 19 * HOUR,
        "q19",
    )
    assert sum(len(batch.time) for batch in read_edges(project.config, END + 3 * HOUR)) == 4


def test_archived_event_that_the_files_also_hold_counts_once(project):
    project.send_clicks(20)
    project.archive()
    project.trim_log()
    project.write_rows([("ann", f"i{n}", END + n * HOUR + 2 * SECOND, f"q{n}") for n in range(0, 20, 2)])
    assert project.load() == 21
    project.write_rows([("ann", "i0", END, "another query"), ("ann", "i1", END + 2 * HOUR, "q1")])
    assert project.load() == 23


def test_interrupted_run_and_exports_double_nothing(project, redis_server):
    project.send_clicks(3)
    project.archive()
    [file] = (project.directory / "event-archive/click").iterdir()
    file.rename(file.with_name(f"{int(file.stem) - 1:016d}.parquet"))
    redis_server.client.hdel("agcn:{events}:state", "archived")
    project.send_clicks(2, "bob")
    assert project.archive() == 5
    export_events(project.config, project.url, "click", project.directory / "clicks-export.csv")
    assert project.load() == 6


def test_archive_outlives_changes_to_the_configuration(project):
    project.send_clicks(8)
    project.archive()
    project.trim_log()
    view = project.config.edges["click"].model_dump(include={"source", "target", "time"})
    project.update(edges={"click": None, "view": view | {"renamed_from": ["click"], "attributes": {"n": "number"}}})
    assert project.load() == 8


def test_deleted_user_leaves_the_archive(project):
    for user in ("ann", "bob"):
        project.send_clicks(2, user)
    project.archive()
    project.call_store("delete_node", "user", "ann")
    assert project.load() == 3
    with project.open_archiver() as archiver:
        archiver.remove_deleted_nodes()
    assert ds.dataset(project.directory / "event-archive").to_table()["source"].to_pylist() == ["bob", "bob"]


def test_damaged_or_unwritable_archive_is_named(project):
    project.send_clicks(2)
    project.archive()
    next((project.directory / "event-archive/click").iterdir()).write_text("damaged")
    with pytest.raises(AgcnError, match=r"archived events in .*\.parquet cannot be read"):
        project.load()
    project.update(store={"archive": "items.csv/archive"})
    with pytest.raises(AgcnError, match=r"Set store\.archive"):
        project.archive()


def test_training_graph_has_the_node_updates(project):
    updates = [NodeUpdate("item", "old", {"title": "two more words"}), NodeUpdate("item", "new", {"colour": "blue"})]
    project.call_store("update_nodes", updates)
    graph = read_graph(project.config, None, *read_node_changes(project.config))
    keys = np.array([hash_node_id("item", name) for name in ("old", "new")])
    values = graph.version_values[graph.nodes["version_start"][find_slots(graph, keys)]]
    assert values.ravel().tolist() == encode_categories(["red", "two more words", "blue", ""]).tolist()
