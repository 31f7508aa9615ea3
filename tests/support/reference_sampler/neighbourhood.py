"""Point-in-time reads of an EdgeLog, and the paths between a pair."""

from collections import defaultdict
from typing import NamedTuple

from agcn_core.timestamps import MAX_TIMESTAMP, NO_TIMESTAMP
from support.random_graphs import encode_attributes, get_node_key


class Row(NamedTuple):
    """An edge from the perspective of one endpoint."""

    neighbour: tuple[str, str]
    time: int
    row_type: str
    values: dict  # Without the missing values.
    rank: int = 0


class Window(NamedTuple):
    rows: list[Row]  # Newest first.
    degree: int
    first_time: int
    nominal_size: int

    def get_newest_rows(self, *excluded_nodes):
        """Map each distinct neighbour, newest first, to its newest row."""
        newest_rows = {}
        for row in self.rows:
            if row.neighbour not in excluded_nodes:
                newest_rows.setdefault(row.neighbour, row)
        return newest_rows


class Path(NamedTuple):
    rows: tuple[Row, ...]
    history_index: int | None = None  # None for length 2.


def get_present_values(attributes, record):
    values = {attribute.name: getattr(record, attribute.name) for attribute in attributes}
    return {name: value for name, value in values.items() if value not in ("", None)}


class GraphSnapshot:
    """The part of `log` that is visible at `cutoff`."""

    def __init__(self, log, cutoff, cap):
        self._log = log
        self._cutoff = MAX_TIMESTAMP if cutoff is None else cutoff
        self._cap = cap
        self._windows = {}
        keyed_rows = defaultdict(list)
        attributes = log.schema.edge_attributes
        for edge in (edge for edge in log.edges if edge.time < self._cutoff):
            codes, values = encode_attributes(attributes, edge).tolist(), get_present_values(attributes, edge)
            for owner, neighbour, direction in ((edge.source, edge.target, ">"), (edge.target, edge.source, "<")):
                sort_key = edge.time, get_node_key(neighbour), edge.edge_type, direction == "<", codes
                keyed_rows[owner].append((sort_key, Row(neighbour, edge.time, edge.edge_type + direction, values)))
        self._rows = {
            owner: [row for _, row in sorted(rows, key=lambda keyed_row: keyed_row[0], reverse=True)]
            for owner, rows in keyed_rows.items()
        }

    def read_window(self, node, masked_node=None):
        if (node, masked_node) not in self._windows:
            all_rows = self._rows.get(node, [])
            capped_rows = all_rows[: self._cap]
            rows = [row for row in capped_rows if (row.neighbour, row.time) != (masked_node, NO_TIMESTAMP)]
            degree = len(all_rows) - (len(capped_rows) - len(rows))
            ranked_rows = [row._replace(rank=rank) for rank, row in enumerate(rows)]
            first_time = min((row.time for row in rows + all_rows[self._cap :]), default=MAX_TIMESTAMP)
            nominal_size = min(degree, self._cap) if rows else 0
            self._windows[node, masked_node] = Window(ranked_rows, degree, first_time, nominal_size)
        return self._windows[node, masked_node]

    def get_node_values(self, node):
        # A version is valid from its timestamp on, so one exactly at the cutoff counts.
        versions = [
            version for version in self._log.node_versions if version.node == node and version.time <= self._cutoff
        ]
        if not versions:
            return {}
        return get_present_values(self._log.schema.node_attributes, max(versions, key=lambda version: version.time))


class Neighbourhood:
    """The neighbours of a pair's endpoints, and the paths between them."""

    def __init__(self, snapshot, spec, source, target):
        self.snapshot, self.spec, self.source, self.target = snapshot, spec, source, target
        self.source_window = snapshot.read_window(source, masked_node=target)
        self.target_window = snapshot.read_window(target, masked_node=source)
        self.source_rows = self.source_window.get_newest_rows(source)
        self.target_rows = self.target_window.get_newest_rows(target)
        # In these schemas, only an edge between users allows a path of length 3 between two nodes of one type.
        self.has_3_hop_paths = spec.task == "u2i" or any(edge.source == edge.target for edge in spec.graph.edges)
        self.history = list(self.source_rows)[: spec.indexed_history] if self.has_3_hop_paths else []
        self.history_rows = [snapshot.read_window(node).get_newest_rows(node, source) for node in self.history]
        self.all_paths = [path for node in self.target_rows for path in self._list_paths_through(node)]
        self.compared_paths = self._limit_3_hop_paths()
        self.selected_paths = self._select_paths()

    def _list_paths_through(self, node):
        """List the paths whose last edge joins `node` to the target."""
        last_row = self.target_rows[node]
        if node in self.source_rows:
            yield Path((self.source_rows[node], last_row))
        for history_index in self.list_adjacent_history(node):
            if self.history[history_index] != self.target:
                first_row = self.source_rows[self.history[history_index]]
                yield Path((first_row, self.history_rows[history_index][node], last_row), history_index)

    def list_adjacent_history(self, node):
        return [history_index for history_index, rows in enumerate(self.history_rows) if node in rows]

    def _limit_3_hop_paths(self):
        """Keep 4 paths of length 3 for each neighbour of the target, and `walks` in total."""
        paths, last_nodes = [], []
        for path in self.all_paths:
            last_node = path.rows[-1].neighbour
            if path.history_index is None:
                paths.append(path)
            elif last_nodes.count(last_node) < 4 and len(last_nodes) < self.spec.settings.walks:
                paths.append(path)
                last_nodes.append(last_node)
        return paths

    def _select_paths(self):
        paths, capacity = self.compared_paths, self.spec.settings.paths
        selected = [path for path in paths if path.history_index is None][: (capacity + 1) // 2]
        for history_index in range(len(self.history)):
            selected += [path for path in paths if path.history_index == history_index][:1]
        return (selected + [path for path in paths if path not in selected])[:capacity]

    def list_timed_paths(self, path_class):
        """List the paths of a class. `via_older` has one for each last node: that with the latest middle edge."""
        if path_class != "via_older":
            return [path for path in self.all_paths if get_path_class(path) == path_class]
        latest_indices = {}
        for node in self.target_rows:
            seconds = {i: self.history_rows[i][node].time // 1000 for i in self.list_adjacent_history(node) if i}
            latest_indices[node] = max(seconds, key=seconds.get, default=-1)
        return [path for path in self.all_paths if path.history_index == latest_indices[path.rows[-1].neighbour]]


def get_path_class(path):
    return {None: "length_2", 0: "via_newest"}.get(path.history_index, "via_older")
