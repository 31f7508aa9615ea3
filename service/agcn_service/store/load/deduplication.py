"""Deciding which events a load's files hold, so that each event counts exactly once."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, is_in_sorted
from agcn_core.config.root import Config
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.event_identity import NO_ID
from agcn_core.graph.fingerprints import (
    Fingerprints,
    get_fingerprint_dtype,
    hash_pairs,
    match_fingerprints,
)
from agcn_core.graph.schema import Schema
from agcn_core.graph.tombstones import Tombstones
from agcn_core.timestamps import SECOND
from agcn_service.store.load.recent_edges import NewestValues
from agcn_service.store.log.entries import Change, Event, Unlinking
from agcn_service.store.log.event_batches import EventBatch, group_events_by_type
from agcn_service.store.log.trimmed_events import TrimmedBlock, list_attributes


class Losses(NamedTuple):
    """The acknowledged events that a load would drop."""

    trimmed: dict[str, Int64Array]  # By edge type: the positions of events in neither the log nor the files.
    unconfigured: Counter[str]  # By edge type that the configuration lacks: the number of its events.


class EventDeduplicator:
    """Takes the files' rows, then matches the events with them, and then filters the replay of the log.

    Attributes:
        identified_types: The edge types whose files have event ids.
        newest_ids: For each edge type, the hashes of its files' newest event ids.
        confirmed_blocks: The newest trimmed events that the files hold.
        replayed_count: The logged events that the replay has added.
        skipped_count: The logged events that the replay has left out.
    """

    def __init__(self, config: Config, tombstones: Tombstones, overrides_position: int) -> None:
        """`overrides_position` is the log position up to which the overrides hold every change of a node."""
        self._schema = Schema.from_config(config)
        self._renames = config.get_renames()
        self._tolerance_ms = round(config.store.match_tolerance_seconds * SECOND)
        self._tombstones, self._overrides_position = tombstones, overrides_position
        self._dtype = get_fingerprint_dtype(len(self._schema.edge_attributes))
        self._row_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._row_batches: list[tuple[int, int, int]] = []  # The edge type, offset and size of each batch in the file.
        self._matched_positions = [np.empty(0, np.int64) for _ in self._schema.edges]
        self.identified_types: set[str] = set()
        self.newest_ids = [NewestValues() for _ in self._schema.edges]
        self.confirmed_blocks: list[TrimmedBlock] = []
        self.replayed_count = self.skipped_count = 0

    def close(self) -> None:
        self._row_file.close()

    def add_rows(self, batch: EdgeBatch) -> None:
        name = self._schema.edges[batch.edge_type].name
        rows = batch.build_fingerprints(name)
        if batch.event_ids is not None:
            self.identified_types.add(name)
            identified = rows[rows["id"] != NO_ID]
            newest_ids = self.newest_ids[batch.edge_type]
            self.newest_ids[batch.edge_type] = newest_ids.merge(identified["time"], identified["id"])
        self._row_batches.append((batch.edge_type, self._row_file.tell(), rows.nbytes))
        self._row_file.write(rows.tobytes())

    def match_events(
        self, pages: Iterable[list[tuple[int, Event]]], read_trimmed: Callable[[], list[TrimmedBlock]]
    ) -> Losses:
        """Match the logged and the trimmed events with the rows. Call it once, after the last `add_rows`.

        Args:
            pages: The logged events, with their log positions.
            read_trimmed: Reads the trimmed events. It is called after the last page, so that an event that is
                trimmed in between appears twice, and is never missed.
        """
        losses = Losses(trimmed={}, unconfigured=Counter())
        names = [edge.name for edge in self._schema.edges]
        logged: list[list[Fingerprints]] = [[] for _ in names]
        for page in pages:
            losses.unconfigured.update(event.edge for _, event in page if not self.is_configured(event.edge))
            for edges in group_events_by_type(self._schema, page, self._renames):
                logged[edges.edge_type].append(edges.build_fingerprints())
        blocks = []
        for block in read_trimmed():
            if converted := block.convert(self._schema, self._renames):
                blocks.append(converted)
            elif not block.is_confirmed:
                losses.unconfigured[block.edge_type] += len(np.unique(block.fingerprints["position"]))
        for edge_type, name in enumerate(names):
            type_blocks = [block for block in blocks if block.edge_type == name]
            lost_positions = self._match_edge_type(edge_type, logged[edge_type], type_blocks)
            if len(lost_positions):
                losses.trimmed[name] = lost_positions
        return losses

    def is_configured(self, edge_type: str) -> bool:
        return edge_type in self._renames or any(edge.name == edge_type for edge in self._schema.edges)

    def _match_edge_type(self, edge_type: int, logged: list[Fingerprints], blocks: list[TrimmedBlock]) -> Int64Array:
        """Return the log positions of the trimmed events that the files must hold, and do not."""
        events = self._concatenate([*logged, *(block.fingerprints for block in blocks)])
        events = events[np.unique(events["position"], return_index=True)[1]]
        events = events[~self._tombstones.find_deleted_events(events["source"], events["target"], events["position"])]
        if not len(events):
            return np.empty(0, np.int64)
        rows = self._concatenate(self._read_candidate_rows(edge_type, events))
        is_matched = match_fingerprints(events, rows, self._tolerance_ms).events
        self._matched_positions[edge_type] = events["position"][is_matched]
        trimmed = self._concatenate(block.fingerprints for block in blocks)
        self._keep_newest_confirmed(edge_type, events[is_matched & np.isin(events["position"], trimmed["position"])])
        unconfirmed = self._concatenate(block.fingerprints for block in blocks if not block.is_confirmed)
        return np.intersect1d(events["position"][~is_matched], unconfirmed["position"])

    def _read_candidate_rows(self, edge_type: int, events: Fingerprints) -> Iterator[Fingerprints]:
        """Read the rows that have the endpoints or the id of an event, so that the files need not fit in memory."""
        pairs, ids = np.unique(hash_pairs(events)), np.setdiff1d(events["id"], [NO_ID])
        min_time, max_time = events["time"].min() - self._tolerance_ms, events["time"].max() + self._tolerance_ms
        for batch_edge_type, offset, size in self._row_batches:
            if batch_edge_type == edge_type:
                self._row_file.seek(offset)
                rows = np.frombuffer(self._row_file.read(size), self._dtype)
                is_candidate = (min_time <= rows["time"]) & (rows["time"] <= max_time)
                is_candidate[is_candidate] = is_in_sorted(hash_pairs(rows[is_candidate]), pairs)
                yield rows[is_candidate | is_in_sorted(rows["id"], ids)]

    def _keep_newest_confirmed(self, edge_type: int, events: Fingerprints) -> None:
        """Only events near the start of the log can be mistaken for events that are still in it."""
        if len(events):
            window_microseconds = 2 * 1000 * self._tolerance_ms
            start = np.searchsorted(events["position"], events["position"][-1] - window_microseconds)
            newest = events[min(int(start), max(0, len(events) - RECENT_EVENT_COUNT)) :]
            name = self._schema.edges[edge_type].name
            self.confirmed_blocks.append(TrimmedBlock(name, list_attributes(self._schema), True, newest))

    def _concatenate(self, parts: Iterable[Fingerprints]) -> Fingerprints:
        return np.concatenate([np.empty(0, self._dtype), *parts])

    def find_missing(self, edges: EventBatch) -> NDArray[np.bool_]:
        """Return whether each event would be lost unless it is replayed."""
        columns = edges.columns
        is_in_files = is_in_sorted(columns.position, self._matched_positions[edges.edge_type])
        # Events that were logged after `match_events` can only be matched by id.
        is_in_files |= np.isin(columns.id, self.newest_ids[edges.edge_type].values)
        return ~(is_in_files | self._tombstones.find_deleted_events(columns.source, columns.target, columns.position))

    def is_needed(self, position: int, change: Change) -> bool:
        """Return whether the replay must apply `change`: an event, or a node change that the overrides lack."""
        # An unlinking goes with its deletion, which has the next position.
        return isinstance(change, Event) or position + isinstance(change, Unlinking) > self._overrides_position

    def select_missing(self, edges: EventBatch) -> EventBatch:
        """Return the events that the replay must apply, and update `replayed_count` and `skipped_count`."""
        missing = edges.select(self.find_missing(edges))
        self.replayed_count += len(missing.events)
        self.skipped_count += len(edges.events) - len(missing.events)
        return missing
