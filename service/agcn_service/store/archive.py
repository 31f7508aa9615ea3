"""Copying the event log to the archive, and removing deleted nodes from it."""

import fcntl
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from anyio.from_thread import BlockingPortal

from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.graph.tombstones import Tombstones
from agcn_core.tables.event_archive import (
    ARCHIVE_SCHEMA,
    encode_texts,
    get_archive_directory,
    list_archive_files,
    open_archive_file,
)
from agcn_core.tables.writer import write_table
from agcn_core.timestamps import MINUTE
from agcn_service.store.log import retention
from agcn_service.store.log.entries import Event, decode_change
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.replay.tombstones import read_tombstones

HOLD_MS = 10 * MINUTE  # It covers a restart of the archiver.
_MAX_BUFFERED_EVENTS = 200_000
_DUE_SHARE = 0.5  # Of the log's limit in age or in entries.


class EventArchiver:
    """Each method raises StoreError if the store fails, and AgcnError if the archive cannot be written."""

    def __init__(self, config: Config, portal: BlockingPortal, logs: StoreLogs) -> None:
        self._config, self._call, self._logs = config, portal.call, logs
        self._directory = get_archive_directory(config)

    def hold_log(self) -> None:
        """Keep the unarchived events in the log for HOLD_MS, even past its limits."""
        self._call(retention.hold_unarchived_events, self._logs, HOLD_MS)

    def is_due(self) -> bool:
        """Return whether the unarchived events have used half of the log."""
        position = self._call(retention.read_archive_position, self._logs)
        _, _, share = self._call(retention.measure_backlog, self._logs, position)
        return share >= _DUE_SHARE

    def archive_new_events(self) -> int:
        """Write the events since the last call by any process, and return their number."""
        event_count, log = 0, self._logs.events
        with self._lock():
            self._call(log.finish_batches)
            position = self._call(retention.read_archive_position, self._logs)
            end_position = self._call(log.read_extent).last
            while position < end_position:
                events, position = self._read_events(position, end_position)
                for edge_name, rows in events.items():
                    write_table(_build_table(rows), self._directory / edge_name / f"{rows[0][0]:016d}.parquet")
                    event_count += len(rows)
                self._call(retention.record_archive, self._logs, position)
        return event_count

    def _read_events(self, after: int, until: int) -> tuple[dict[str, list[tuple[int, Event]]], int]:
        """Return about _MAX_BUFFERED_EVENTS events at most, by edge type, and the log position that they reach."""
        events = defaultdict[str, list[tuple[int, Event]]](list)
        while after < until and sum(map(len, events.values())) < _MAX_BUFFERED_EVENTS:
            entries = self._call(self._logs.events.read_page, after, until)
            after = entries[-1].position if entries else until
            for position, payload in entries:
                if isinstance(event := decode_change(payload), Event):
                    events[event.edge].append((position, event))
        return events, after

    def remove_deleted_nodes(self) -> None:
        """Rewrite the files that have events of deleted nodes."""
        tombstones = self._call(read_tombstones, self._logs.client, self._logs.keys)
        with self._lock():
            for name, edge in self._config.edges.items() if len(tombstones) else ():
                for file in list_archive_files(self._config, name):
                    _remove_deleted_events(file, edge.source.type, edge.target.type, tombstones)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            lock_file = (self._directory / ".lock").open("w")
        except OSError as error:
            raise AgcnError(f"Cannot write {self._directory}: {error.strerror}. Set store.archive.") from None
        with lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            for staging_path in self._directory.glob("*/.*.tmp"):  # From a writer that was killed.
                staging_path.unlink()
            yield


def _build_table(rows: list[tuple[int, Event]]) -> pa.Table:
    values = [(position, row.time, row.source, row.target, row.id, row.attributes) for position, row in rows]
    return pa.table(list(zip(*values, strict=True)), schema=ARCHIVE_SCHEMA)


def _remove_deleted_events(file: Path, source_type: str, target_type: str, tombstones: Tombstones) -> None:
    with open_archive_file(file) as parquet_file:
        table = parquet_file.read(["position", "source", "target"])
        is_deleted = tombstones.find_deleted_events(
            encode_texts(table["source"]).hash_ids(source_type),
            encode_texts(table["target"]).hash_ids(target_type),
            np.array(table["position"]),
        )
        if is_deleted.any():
            write_table(parquet_file.read().filter(~is_deleted), file)
