"""Builds the item index, from which recommendation candidates are retrieved, during a load."""

from collections.abc import Iterator

import numpy as np

from agcn_core.arrays import Int64Array, is_in_sorted
from agcn_core.config.root import Config
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.schema import Schema
from agcn_core.item_index.cooccurrence import find_strongest_neighbours
from agcn_core.item_index.sequences import rank_by_frequency, sort_events
from agcn_core.item_index.serialization import pack_catalogue, pack_items
from agcn_core.item_index.triangles import find_own_triangles
from agcn_core.progress import create_progress_bar
from agcn_core.tables.graph_reader import read_nodes
from agcn_core.timestamps import NO_TIMESTAMP

_NODE_TYPES = ("user", "item")


class ItemIndexBuilder:
    """Accumulates all edge batches, and then produces the index entries. `build_entries` can be called once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._schema = Schema.from_config(config)
        # The endpoints and times of the edges between users and items.
        self._endpoint_keys: dict[str, list[Int64Array]] = {node_type: [] for node_type in _NODE_TYPES}
        self._times: list[Int64Array] = []
        # The users and items of other edge types and of node tables.
        self._other_keys: dict[str, list[Int64Array]] = {node_type: [] for node_type in _NODE_TYPES}
        self._event_count = 0

    def add_batch(self, batch: EdgeBatch) -> None:
        """Add the edges of `batch`."""
        self.add_edges(batch.edge_type, batch.source, batch.target, batch.time)

    def add_edges(self, edge_type: int, source: Int64Array, target: Int64Array, time: Int64Array) -> None:
        """Add edges of one type. Edges without timestamps are ordered as they are added.

        Args:
            edge_type: The index in `Schema.edges`.
            source: The key of each edge's source.
            target: The key of each edge's target.
            time: The timestamp of each edge.
        """
        edge = self._schema.edges[edge_type]
        size = len(time)
        is_user_item_edge = {edge.source, edge.target} == set(_NODE_TYPES)
        for node_type, keys in ((edge.source, source), (edge.target, target)):
            if node_type in _NODE_TYPES:
                (self._endpoint_keys if is_user_item_edge else self._other_keys)[node_type].append(keys)
        if is_user_item_edge:
            self._times.append(time if edge.timed else NO_TIMESTAMP + self._event_count + np.arange(size))
            self._event_count += size

    def build_entries(self) -> Iterator[tuple[int, bytes]]:
        """Consume the added edges and read the node tables to build the index.

        Returns:
            The key and the bytes of each catalogue page, and then of each item's entry.
        """
        for batch in read_nodes(self._config):
            if (node_type := self._schema.types[batch.versions.type[0]]) in _NODE_TYPES:
                self._other_keys[node_type].append(batch.versions.node)
        users, items = (rank_by_frequency(self._endpoint_keys[node_type]) for node_type in _NODE_TYPES)
        for node_type, active_keys in zip(_NODE_TYPES, (users.keys, items.keys), strict=True):
            other_keys = rank_by_frequency(self._other_keys[node_type]).keys
            yield from pack_catalogue(
                node_type, np.concatenate([active_keys, other_keys[~is_in_sorted(other_keys, np.sort(active_keys))]])
            )
        if not self._event_count:
            return
        keys = items.keys
        settings = self._config.triangles
        times = np.concatenate(self._times)
        self._times.clear()
        with create_progress_bar("Finding triangles", len(keys), "items") as progress_bar:
            events = sort_events(users.ranks, items.ranks, times)
            del users, items, times
            adjacency = find_strongest_neighbours(events, len(keys), settings)
            del events
            for key_and_entry in pack_items(keys, adjacency, find_own_triangles(adjacency, settings), settings):
                yield key_and_entry
                progress_bar.update()
