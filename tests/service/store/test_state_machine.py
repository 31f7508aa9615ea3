"""After any mix of operations, the graph holds each file row and acknowledged event that was not deleted, once."""

import asyncio
import csv
import shutil
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.timestamps import HOUR, MINUTE, get_wall_time
from agcn_service.store.export import export_events
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.load.loader import load_graph
from agcn_service.store.log.entries import Event, NodeUpdate
from support.store_project import START, get_rows, read_into_cache

USERS, ITEMS, SLOT_MS = ["u0", "u1", "u2"], ["i0", "i1"], 10 * MINUTE
users, items = st.sampled_from(USERS), st.sampled_from(ITEMS)
edge_types = st.sampled_from(["click", "click", "like"])


@dataclass
class ModelEdge:
    event: Event
    in_graph: bool  # An event is in it at once, and a file row after the next load.
    in_files: bool
    log_position: int | None = None
    is_deleted: bool = False


class StoreMachine(RuleBasedStateMachine):
    """`click` has times, and `like` has none. Both read `logs/*.csv`, which is where exports go too."""

    def __init__(self, url):
        super().__init__()
        self.url, self.directory, self.runner = url, Path(tempfile.mkdtemp()), asyncio.Runner()
        self.edges, self.hidden, self.deleted_users = [], set(), set()
        self.future_start, self.store = (get_wall_time() + 8 * HOUR) // SLOT_MS * SLOT_MS, None

    @initialize(files_have_ids=st.booleans())
    def create_project(self, files_have_ids):
        endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
        table = endpoints | {
            "file": "logs/*.csv",
            "id": "id" if files_have_ids else None,
            "attributes": {"tag": "category"},
        }
        edges = {"click": table | {"where": "type = 'click'", "time": "at"}, "like": table | {"where": "type = 'like'"}}
        store = {"prefix": f"t{uuid.uuid4().hex[:8]}", "partitions": 2, "log_entries": 2}
        self.config = Config.model_validate({"edges": edges, "store": store}).with_file(self.directory / "agcn.yaml")
        (self.directory / "logs").mkdir()
        (self.directory / "logs/own.csv").write_text("type,user,item,at,id,tag\r\n")
        for edge_type in edges:
            self.append_row(Event(edge_type, "other", "other", START, {"tag": ""}))
        load_graph(self.config, self.url)
        self.store = self.runner.run(GraphStore.connect(self.config, self.url))

    def teardown(self):
        try:
            if self.store:  # An export always makes a load possible, unless trimmed events are in no file.
                for edge_type in self.config.edges:
                    self.export_edge_type(edge_type, "last", only_new=False)
                self.reload_graph()
                self.assert_graph_matches_model()
        finally:
            if self.store:
                self.runner.run(self.store.close())
            self.runner.close()
            shutil.rmtree(self.directory)

    def append_row(self, event):
        with (self.directory / "logs/own.csv").open("a", newline="") as file:
            csv.writer(file).writerow([*event[:4], event.id, event.attributes["tag"]])

    def build_event(self, edge_type, user, item, has_id, start=START // SLOT_MS * SLOT_MS):
        """No other edge is within the matching tolerance, unless a rule makes one."""
        index = len(self.edges)
        tag = str(index) if edge_type == "like" else ""
        time = start + index * SLOT_MS + MINUTE
        return Event(edge_type, user, item, time, {"tag": tag}, f"e{index}" if has_id else None)

    def read_log_positions(self):
        async def scan_positions():
            return [position async for position, _ in self.store.scan_events()]

        return self.runner.run(scan_positions())

    def add_event(self, event, in_files=False):
        assert self.runner.run(self.store.add_events([event])).accepted == 1
        self.edges.append(ModelEdge(event, True, in_files, self.read_log_positions()[-1]))

    @rule(edge_type=edge_types, user=users, item=items, has_id=st.booleans(), copies=st.integers(1, 2))
    def post_event(self, edge_type, user, item, has_id, copies):
        event = self.build_event(edge_type, user, item, has_id)
        for _ in range(1 if has_id else copies):
            self.add_event(event)

    @rule(edge_type=edge_types, user=users, item=items, has_id=st.booleans(), offset_ms=st.integers(-5000, 5000))
    def post_event_and_append_its_row(self, edge_type, user, item, has_id, offset_ms):
        event = self.build_event(edge_type, user, item, has_id)
        # A row that is dated before its user's deletion is deleted, whenever it is written.
        self.add_event(event, in_files=user not in self.deleted_users)
        self.append_row(event._replace(time=event.time + offset_ms))

    @rule(edge_type=edge_types, user=users, item=items, has_id=st.booleans(), is_future=st.booleans())
    def append_file_row(self, edge_type, user, item, has_id, is_future):
        event = self.build_event(edge_type, user, item, has_id, *[self.future_start] * is_future)
        self.append_row(event)
        self.edges.append(ModelEdge(event, False, True, is_deleted=user in self.deleted_users))

    @precondition(lambda self: self.edges)
    @rule()
    def retry_logged_events(self):
        positions = self.read_log_positions()
        events = [edge.event for edge in self.edges if edge.event.id and edge.log_position in positions]
        assert self.runner.run(self.store.add_events(events)).accepted == 0

    @rule(edge_type=edge_types, name=st.sampled_from("ab"), only_new=st.booleans())
    def export_edge_type(self, edge_type, name, only_new):
        positions = self.read_log_positions()
        export_events(self.config, self.url, edge_type, self.directory / f"logs/{edge_type}-{name}.csv", only_new)
        for edge in self.edges:
            edge.in_files |= edge.event.edge == edge_type and edge.log_position in positions

    @rule()
    def trim_logs(self):
        self.runner.run(self.store.maintain())

    @rule(user=users)
    def delete_user(self, user):
        self.runner.run(self.store.delete_node("user", user))
        self.deleted_users.add(user)
        for edge in self.edges:
            edge.is_deleted |= edge.event.source == user

    @rule(item=items, is_hidden=st.booleans())
    def hide_item(self, item, is_hidden):
        self.runner.run(self.store.update_nodes([NodeUpdate("item", item, hidden=is_hidden)]))
        (self.hidden.add if is_hidden else self.hidden.discard)(item)

    @rule()
    def reload_graph(self):
        positions = self.read_log_positions()
        if any(not (edge.is_deleted or edge.in_files or edge.log_position in positions) for edge in self.edges):
            with pytest.raises(AgcnError, match="would lose"):
                load_graph(self.config, self.url)
            return
        load_graph(self.config, self.url)
        for edge in self.edges:
            edge.in_graph = True

    @invariant()
    def assert_graph_matches_model(self):
        self.runner.run(self.store.poll())
        keys = [*hash_node_ids("user", USERS), *hash_node_ids("item", ITEMS)]
        graph = self.runner.run(read_into_cache(self.store, hash_node_ids("user", USERS))).graph
        item_graph = self.runner.run(read_into_cache(self.store, hash_node_ids("item", ITEMS))).graph
        actual = Counter(
            (key, neighbour, row_type // 2, 0 if row_type // 2 else time // SLOT_MS)
            for index, key in enumerate(keys)
            for time, neighbour, row_type, _ in get_rows(graph if index < len(USERS) else item_graph, key)
        )
        expected = Counter()
        for event in [edge.event for edge in self.edges if edge.in_graph and not edge.is_deleted]:
            user, item = hash_node_id("user", event.source), hash_node_id("item", event.target)
            type_and_slot = (1, 0) if event.edge == "like" else (0, event.time // SLOT_MS)
            expected.update([(user, item, *type_and_slot), (item, user, *type_and_slot)])
        assert actual == expected
        hidden_keys = self.runner.run(self.store.read_hidden_keys(hash_node_ids("item", ITEMS)))
        assert hidden_keys == set(hash_node_ids("item", self.hidden))


def test_any_sequence_of_operations_keeps_each_edge_once(server):
    options = settings(max_examples=15, stateful_step_count=30, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: StoreMachine(server.url), settings=options)
