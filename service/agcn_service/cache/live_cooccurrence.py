"""The co-occurrence among the newest events since the load, from the change feed and, after a gap, the event log."""

import asyncio
import time

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.root import TriangleSettings
from agcn_core.graph.records import read_appended_edges
from agcn_core.graph.schema import Schema
from agcn_core.item_index.live_neighbours import NO_LIVE_NEIGHBOURS, LiveNeighbours, find_live_neighbours
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.store.layout import ITEM_TYPE, USER_TYPE
from agcn_service.store.reader.graph_reader import Changes

MAX_EVENTS = 100_000
_MAX_DELAY_SECONDS = 30
_MAX_CPU_SHARE = 0.005  # A count is not repeated sooner than this allows.
_NO_EVENTS = np.empty((0, 4), np.int64)  # The columns are the log position, the user, the item and the time.


class LiveCooccurrence:
    """`neighbours` is the result of the last `refresh`, which only one task may call."""

    def __init__(self, graph_cache: GraphCache) -> None:
        self.neighbours = NO_LIVE_NEIGHBOURS
        self._graph_cache = graph_cache
        self._events = _NO_EVENTS
        self._appended_rows: list[bytes] = []
        self._has_gap = True
        self._next_count_time = 0.0
        graph_cache.observers.append(self._note_changes)

    def _note_changes(self, changes: Changes) -> None:
        if changes.keys is None:
            self._has_gap = True
            self._appended_rows.clear()
        elif changes.appended_rows:
            self._appended_rows.append(changes.appended_rows)

    async def refresh(self, settings: TriangleSettings) -> Int64Array:
        """Count the events again if there are new ones, unless the last count was too recent.

        Returns:
            The keys of the items of the events that were counted.

        Raises:
            StoreError: If the event log is needed and cannot be read.
        """
        if time.monotonic() < self._next_count_time or not (self._has_gap or self._appended_rows):
            return NO_LIVE_NEIGHBOURS.keys
        if self._has_gap:
            await self._read_log()
        rows, self._appended_rows = self._appended_rows, []
        start_time = time.monotonic()
        self.neighbours = await asyncio.to_thread(self._count_events, self._graph_cache.records.schema, rows, settings)
        self._next_count_time = start_time + min((time.monotonic() - start_time) / _MAX_CPU_SHARE, _MAX_DELAY_SECONDS)
        return self.neighbours.keys

    async def _read_log(self) -> None:
        self._graph_cache.circuit_breaker.raise_if_open()
        self._has_gap, schema, parts = False, self._graph_cache.records.schema, [_NO_EVENTS]
        try:
            async for batch in self._graph_cache.store.scan_newest_events(MAX_EVENTS):
                position, times, source, target, _ = batch.columns
                parts.append(
                    _select_events(schema, np.full(len(times), 2 * batch.edge_type), position, source, target, times)
                )
                parts.append(
                    _select_events(
                        schema, np.full(len(times), 2 * batch.edge_type + 1), position, target, source, times
                    )
                )
        except BaseException:
            self._has_gap = True
            raise
        self._events = np.concatenate(parts)

    def _count_events(self, schema: Schema, appended_rows: list[bytes], settings: TriangleSettings) -> LiveNeighbours:
        events = np.concatenate(
            [self._events, _select_events(schema, *read_appended_edges(schema, b"".join(appended_rows)))]
        )
        self._events = events[np.unique(events[:, 0], return_index=True)[1][-MAX_EVENTS:]]  # The feed may repeat a row.
        positions, users, items, times = self._events.T
        if not len(positions):
            return NO_LIVE_NEIGHBOURS
        return find_live_neighbours(users, items, np.where(times == NO_TIMESTAMP, positions, times), settings)


def _select_events(schema: Schema, row_types: Int64Array, *columns: Int64Array) -> Int64Array:
    """Keep the rows from a user to an item. `columns` are the log position, the owner, the neighbour and the time."""
    expected_types = [
        row_type
        for row_type, (owner, neighbour) in enumerate(schema.row_types)
        if (schema.types[owner], schema.types[neighbour]) == (USER_TYPE, ITEM_TYPE)
    ]
    return np.column_stack(columns)[np.isin(row_types, expected_types)]
