"""A small project in files and in a store, and assertions on the stored graph."""

import csv
import uuid
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np

from agcn_core.config.root import Config
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import read_appended_keys
from agcn_core.tables.graph_reader import read_graph
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.load.loader import load_graph
from agcn_service.store.log.entries import Event

START = 1_700_000_000_000
CAP = 4


def make_click(user, item, second=0, query=None, id=None, **attributes):
    return Event("click", user, item, START + 1000 * second, {"query": query, **attributes}, id)


# In every project's files, because a file without rows is rejected.
INITIAL_EVENTS = [make_click("first", "first", -100), Event("trust", "first", "second")]


def generate_events(seed, count, ids=True):
    """Return random events over few nodes and times, so that times tie and most nodes exceed the cap."""
    rng, events = np.random.default_rng(seed), []
    users, items = ["007", "7", "NA", "{x}", "a/b;c", "🙂"], ["7", "a", "b", "ü", "9223372036854775807"]
    for index in range(count):
        user, event_id = str(rng.choice(users)), f"{seed}-{index}" if ids else None
        if rng.random() < 0.2:
            events.append(Event("trust", user, str(rng.choice(users)), None, {"level": f"{seed}-{index}"}))
        else:
            query, price = [None, "red", "blue"][rng.integers(3)], [None, 0, 2.5][rng.integers(3)]
            events.append(make_click(user, str(rng.choice(items)), int(rng.integers(8)), query, event_id, price=price))
    return events


def get_key(node_type, node_id):
    return hash_node_ids(node_type, [node_id])


class StoreProject:
    """Timed clicks, untimed trust between users, and a table of items."""

    def __init__(self, directory, url, events=(), ids=True, **store):
        self.directory, self.url = directory, url
        edge = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "to"}}
        clicks = {"time": "at", "id": "id" if ids else None, "attributes": {"query": "category", "price": "number"}}
        trust = {"target": {"type": "user", "column": "to"}, "attributes": {"level": "category"}}
        items = {"column": "item", "hidden": "gone", "attributes": {"colour": "category", "size": "number"}}
        self.settings = {
            "edges": {"click": edge | clicks | {"file": "click.csv"}, "trust": edge | trust | {"file": "trust.csv"}},
            "nodes": {"item": items | {"file": "items.csv"}},
            "store": {"prefix": f"t{uuid.uuid4().hex[:8]}", "cap": CAP, "partitions": 3} | store,
        }
        (directory / "items.csv").write_text("item,colour,size,gone\na,green,3,false\nb,,1,true\nnew,pink,,false\n")
        self.write_edge_files(events)

    @property
    def config(self):
        return Config.model_validate(self.settings).with_file(self.directory / "agcn.yaml")

    def write_edge_files(self, events, directory=None):
        for edge in ("click", "trust"):
            with ((directory or self.directory) / f"{edge}.csv").open("w", newline="", encoding="utf-8") as file:
                rows = csv.DictWriter(file, ["user", "to", "at", "id", "query", "price", "level"])
                rows.writeheader()
                rows.writerows(
                    {"user": event.source, "to": event.target, "at": event.time, "id": event.id, **event.attributes}
                    for event in [*INITIAL_EVENTS, *events]
                    if event.edge == edge
                )

    def load(self, **options):
        return load_graph(self.config, self.url, **options)

    @asynccontextmanager
    async def connect(self):
        store = await GraphStore.connect(self.config, self.url)
        try:
            await store.poll()
            yield store
        finally:
            await store.close()

    @asynccontextmanager
    async def load_and_connect(self):
        self.load()
        async with self.connect() as store:
            yield store

    def build_expected_graph(self, events):
        """Return the graph of `events` with full histories, read directly from files."""
        directory = self.directory / "expected"
        directory.mkdir(exist_ok=True)
        self.write_edge_files(events, directory)
        (directory / "items.csv").write_bytes((self.directory / "items.csv").read_bytes())
        return read_graph(self.config.with_file(directory / "agcn.yaml"))

    async def assert_graph_equals(self, store, events):
        """Compare each node's window, degree, first time and attributes, and each user's full history."""
        await store.poll()
        cap = store.metadata.cap
        expected = self.build_expected_graph(events)
        cache = await read_into_cache(store, expected.nodes["key"].copy())
        for node in expected.nodes["key"].tolist():
            assert summarise_node(cache.graph, node, cap) == summarise_node(expected, node, cap)
        for user in {event.source for event in events}:
            [node] = get_key("user", user)
            older = zip(*(column.tolist() for column in await store.read_older_rows(node)), strict=True)
            full_history = Counter(older) + Counter(row[1:3] for row in get_rows(cache.graph, node))
            assert full_history == Counter(row[1:3] for row in get_rows(expected, node))


async def read_into_cache(store, keys):
    cache = RecordCache(store.metadata.graph_schema, len(keys), 100_000)
    cache.put_records(keys, await store.read(keys))
    return cache


def get_node(graph, node):
    return graph.nodes[find_slots(graph, np.array([node]))[0]]


def get_rows(graph, node):
    """Return the time, neighbour, row type and attribute codes of each row of `node`."""
    row_range = slice(*get_node(graph, node)[["start", "end"]].tolist())
    columns = graph.time, graph.neighbour, graph.row_type, graph.values
    return list(zip(*(column[row_range].tolist() for column in columns), strict=True))


def summarise_node(graph, node, cap=CAP):
    header, rows = get_node(graph, node), get_rows(graph, node)
    has_version = header["version_end"] > header["version_start"]
    values = graph.version_values[header["version_end"] - 1] if has_version else np.zeros(graph.version_values.shape[1])
    return {
        "window": rows[-cap:],
        "degree": len(rows) + int(header["dropped"]),
        "first": min([int(header["first"]), *(row[0] for row in rows)]),
        "type": int(header["type"]),
        "hidden": bool(header["hidden"]),
        "values": values.tolist(),
    }


async def read_node_summary(store, node_type, node_id):
    keys = get_key(node_type, node_id)
    return summarise_node((await read_into_cache(store, keys)).graph, keys[0], store.metadata.cap)


async def poll_changed_keys(store):
    """Poll, and return the keys of the records that are stale or have appended rows."""
    changes = await store.poll()
    return {*changes.keys.tolist(), *read_appended_keys(store.metadata.graph_schema, changes.appended_rows).tolist()}
