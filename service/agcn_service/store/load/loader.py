"""Building a new generation from the files and the event log, while the current one keeps serving."""

import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, takewhile
from typing import Literal, NamedTuple, Protocol

import pyarrow as pa
from anyio.from_thread import BlockingPortal

from agcn_core.background import iterate_ahead
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError, require_extra
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.schema import Schema
from agcn_core.progress import create_progress_bar
from agcn_core.tables.graph_reader import read_edges, read_nodes
from agcn_core.timestamps import NO_TIMESTAMP, format_time
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.client.client import Command, build_command
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import (
    ITEM_INDEX_TABLE,
    STORE_FORMAT,
    Generation,
    GenerationMetadata,
    pack_key,
    read_current_generation,
    read_overrides,
)
from agcn_service.store.load import generations
from agcn_service.store.load.bulk_writer import open_bulk_writer
from agcn_service.store.load.chunks import GraphChunks, write_chunk, write_values
from agcn_service.store.load.deduplication import EventDeduplicator
from agcn_service.store.load.recent_edges import RecentEdgeSampler
from agcn_service.store.load.spark import write_with_spark
from agcn_service.store.log.entries import Event, decode_change
from agcn_service.store.log.event_batches import EventBatch, group_events_by_type
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.trimmed_events import TrimmedEvents
from agcn_service.store.replay.replayer import LogReplayer
from agcn_service.store.replay.tombstones import estimate_clock_lead, read_tombstones, store_future_rows

Engine = Literal["local", "spark"]
_MAX_CATCH_UP_ROUNDS = 20
_IDS_PER_COMMAND = 2000


class IndexBuilder(Protocol):
    """Computes an entry for each node key from the loaded edges. `GraphReader.read_index_entries` reads them."""

    def add_batch(self, batch: EdgeBatch) -> None: ...

    def build_entries(self) -> Iterator[tuple[int, bytes]]: ...


class LoadReport(NamedTuple):
    edges: int  # From the files.
    nodes: int
    replayed: int  # Logged events that were added.
    held: int  # Logged events that were left out, since the files hold them or a node of theirs was deleted.
    deleted: int  # Edges of the files that were left out, since a node of theirs was deleted.
    seconds: float


def load_graph(
    config: Config,
    url: str,
    until: int | None = None,
    engine: Engine = "local",
    index_builder: IndexBuilder | None = None,
    force: bool = False,
) -> LoadReport:
    """Build a new generation from the files and the event log, and make it the current one.

    Args:
        config: The configuration, which names the files.
        url: The store's URL.
        until: Load only file rows before this time, in milliseconds. It does not limit the log.
        engine: Where chunks are packed and written.
        index_builder: The builder of the item index, if one is needed.
        force: Accept the loss of acknowledged events, and files without edges.

    Returns:
        The counts and the duration of the load.

    Raises:
        AgcnError: If the files are invalid, the disk is full, or the load needs `force`.
        StoreError: If the store fails, or another load is running.
    """
    if engine == "spark":
        require_extra("spark", "pyspark")
    started = time.monotonic()
    with connect_blocking(url, config.store) as (portal, logs):
        portal.call(generations.validate_eviction_policy, logs)
        with portal.wrap_async_context_manager(generations.create_generation(logs)) as number:
            try:
                with closing(_GenerationBuilder(portal, logs, config, force)) as builder:
                    builder.read_files(until, index_builder)
                    builder.match_events()
                    generation = builder.write_graph(number, url if engine == "spark" else None, index_builder)
                    builder.activate_generation(generation)
            except OSError as error:
                temp_directory = tempfile.gettempdir()
                message = f"The load failed: {error}. It spills the edges to {temp_directory}, which TMPDIR selects."
                raise AgcnError(message) from None
    return LoadReport(
        edges=generation.metadata.edges,
        nodes=generation.metadata.nodes,
        replayed=builder.deduplicator.replayed_count,
        held=builder.deduplicator.skipped_count,
        deleted=builder.tombstones.dropped_edge_count,
        seconds=time.monotonic() - started,
    )


class _GenerationBuilder:
    def __init__(self, portal: BlockingPortal, logs: StoreLogs, config: Config, force: bool) -> None:
        self._portal, self._call = portal, portal.call
        self._logs, self._config, self._force = logs, config, force
        self._schema = Schema.from_config(config)
        self._run_ids = self._call(generations.read_run_ids, logs)
        self._current_generation = self._call(read_current_generation, logs.client, logs.keys)
        # The cursor is read first, so the overrides hold at least the changes up to it.
        cursor = self._read_current_progress("cursor")
        self._overrides = self._call(read_overrides, logs.client, logs.keys)
        self.tombstones = self._call(read_tombstones, logs.client, logs.keys, self._overrides)
        self.deduplicator = EventDeduplicator(config, self.tombstones, cursor)
        self._trimmed_events = TrimmedEvents(logs)
        self._chunks = GraphChunks(self._schema)
        self._recent_edge_samplers = [RecentEdgeSampler() for _ in self._schema.edges]
        self._edge_count = 0
        self._matched_until = 0
        # Up to this log position, the events of edge types that the current graph lacks were dropped with --force.
        self._previous_floor = self._read_current_progress("floor")

    def _read_current_progress(self, field: str) -> int:
        """Return a field of the current generation's progress hash, or 0 if there is none."""
        if self._current_generation is None:
            return 0
        command = build_command("HGET", self._current_generation.progress_key, field)
        return int(self._call(self._logs.client.read, command) or 0)

    def close(self) -> None:
        self._chunks.close()
        self.deduplicator.close()

    def _write(self, commands: list[Command]) -> None:
        self._call(self._logs.write_evicting, commands)

    def _read_last_position(self) -> int:
        return self._call(self._logs.events.read_extent).last

    def _read_events(self, after: int, until: int) -> Iterator[list[tuple[int, Event]]]:
        """Read the logged events between two log positions, a page at a time."""
        while entries := self._call(self._logs.events.read_page, after, until):
            after = entries[-1].position
            changes = ((position, decode_change(payload)) for position, payload in entries)
            yield [(position, change) for position, change in changes if isinstance(change, Event)]

    def read_files(self, until: int | None, index_builder: IndexBuilder | None) -> None:
        stored_future_rows = set(self.tombstones.future_rows)
        for batch in iterate_ahead(read_edges(self._config, until, labels=True, tombstones=self.tombstones)):
            self._edge_count += len(batch.time)
            self.deduplicator.add_rows(batch)
            self._chunks.add_edges(batch)
            self._recent_edge_samplers[batch.edge_type].add(batch.time, batch.target)
            if index_builder:
                index_builder.add_batch(batch)
        for nodes in read_nodes(self._config, until, labels=True, tombstones=self.tombstones):
            self._chunks.add_nodes(nodes)
        self._chunks.add_overrides(self._overrides)
        new_future_rows = self.tombstones.future_rows - stored_future_rows
        self._call(store_future_rows, self._logs.client, self._logs.keys, new_future_rows)
        has_rows = self._edge_count or self.tombstones.dropped_edge_count
        store_has_edges = self._current_generation and self._current_generation.metadata.edges
        if store_has_edges and not (has_rows or self._force):
            raise AgcnError("The files hold no edges. To replace the stored graph anyway, use --force.")

    def match_events(self) -> None:
        """Find the events that the files hold, and refuse a load that would lose others."""
        self._call(self._logs.events.finish_batches)
        self._matched_until = self._read_last_position()
        pages = (self._drop_abandoned(page) for page in self._read_events(0, self._matched_until))
        losses = self.deduplicator.match_events(pages, lambda: self._call(self._trimmed_events.read))
        self._reject_unconfigured(losses.unconfigured)
        for name, positions in losses.trimmed.items():
            if not self._force:
                first, last = (format_time(int(position) // 1000) for position in positions[[0, -1]])
                raise AgcnError(
                    f'This load would lose "{name}" events that have left the log and are not in the files: '
                    f"{len(positions):,}, received from {first} to {last}. Add them to the files, or use --force."
                )

    def _drop_abandoned(self, page: list[tuple[int, Event]]) -> list[tuple[int, Event]]:
        """Drop the events of unconfigured edge types that an earlier load has left out already."""
        serving_types = set[str]()
        if current := self._current_generation:
            serving_types = {*current.metadata.renames, *(edge.name for edge in current.schema.edges)}
        return [
            (position, event)
            for position, event in page
            if position > self._previous_floor
            or event.edge in serving_types
            or self.deduplicator.is_configured(event.edge)
        ]

    def _reject_unconfigured(self, event_counts: Counter[str]) -> None:
        for name, count in sorted(event_counts.items()):
            if not self._force:
                raise AgcnError(
                    f'This load would lose events of the edge type "{name}", which is not configured: {count:,}. If it '
                    f"was renamed, add `renamed_from: [{name}]` under its new name. To drop them, use --force."
                )

    def write_graph(self, number: int, spark_url: str | None, index_builder: IndexBuilder | None) -> Generation:
        keys, settings = self._logs.keys, self._logs.settings
        metadata = GenerationMetadata(
            generation=number,
            graph_schema=self._schema,
            cap=settings.cap,
            partitions=settings.partitions,
            edges=self._edge_count,
            label_buckets=self._chunks.label_bucket_count,
            identified=tuple(sorted(self.deduplicator.identified_types)),
            renames=self._config.get_renames(),
        )
        generation = Generation(keys, metadata)
        self._write([build_command("SET", cursor, 0) for cursor in generation.cursor_keys])
        # The index's kernels release the GIL, so they run beside the packing of the records.
        is_cancelled = threading.Event()
        with ThreadPoolExecutor(1) as executor:
            records = executor.submit(self._write_records, generation, spark_url, is_cancelled)
            try:
                if index_builder:
                    self._write_index(generation, index_builder, records)
                node_count = records.result()
            finally:
                is_cancelled.set()
        generation = Generation(keys, metadata.model_copy(update={"nodes": node_count}))
        self._write_summaries(generation)
        return generation

    def _write_records(self, generation: Generation, spark_url: str | None, is_cancelled: threading.Event) -> int:
        """Write the chunks until `is_cancelled` is set, and return the number of their nodes."""
        bucket_ranges = self._chunks.list_bucket_ranges()
        if spark_url:
            settings = self._logs.settings
            node_counts = write_with_spark(spark_url, settings, generation.metadata, self._chunks, bucket_ranges)
        else:
            node_counts = (self._write_chunk(generation, buckets) for buckets in bucket_ranges)
        node_count = 0
        with create_progress_bar("Writing the graph", len(bucket_ranges), "chunks") as progress_bar:
            for count in takewhile(lambda _: not is_cancelled.is_set(), node_counts):
                node_count += count
                progress_bar.update()
        return node_count

    def _write_chunk(self, generation: Generation, buckets: range) -> int:
        with open_bulk_writer(self._portal, self._logs) as write:
            return write_chunk(generation, self._chunks.read(buckets), write)

    def _write_index(self, generation: Generation, index_builder: IndexBuilder, records: Future[int]) -> None:
        def write(commands: list[Command]) -> None:
            if records.done():
                records.result()  # Raises at once if the records have failed.
            queue_write(commands)

        self._index_logged_events(index_builder)
        entries = ((int(key), entry) for key, entry in index_builder.build_entries())
        with open_bulk_writer(self._portal, self._logs) as queue_write:
            write_values(generation, entries, ITEM_INDEX_TABLE, write)

    def _index_logged_events(self, index_builder: IndexBuilder) -> None:
        """Pass `index_builder` the logged events that the files lack, which the replay will add to the graph."""
        for page in self._read_events(0, self._read_last_position()):
            for edges in group_events_by_type(self._schema, page, self._config.get_renames()):
                if (missing := edges.select(self.deduplicator.find_missing(edges))).events:
                    index_builder.add_batch(_convert_to_edge_batch(missing))

    def _write_summaries(self, generation: Generation) -> None:
        newest_time = NO_TIMESTAMP
        clock_lead = 0
        for recent_key, sampler, ids in zip(
            generation.recent_keys, self._recent_edge_samplers, self.deduplicator.newest_ids, strict=True
        ):
            rows = sampler.build_rows()
            times = rows[:, 0]
            newest_time = int(times.max(initial=newest_time))
            clock_lead = max(clock_lead, estimate_clock_lead(times))
            self._write([build_command("SET", recent_key, rows.tobytes())])
            # An event may reach the files first, and the service only after this load.
            for start in range(0, len(ids.values), _IDS_PER_COMMAND):
                members = map(pack_key, ids.values[start : start + _IDS_PER_COMMAND].tolist())
                self._write([build_command("SADD", generation.file_ids_key, *members)])
        fields = {
            "format": STORE_FORMAT,
            "meta": generation.metadata.model_dump_json(),
            "cursor": 0,
            "newest": newest_time,
            "clock_lead": clock_lead,
        }
        self._write([build_command("HSET", generation.progress_key, *chain(*fields.items()))])

    def activate_generation(self, generation: Generation) -> None:
        logs = self._logs
        replayer = LogReplayer(logs, generation, self.deduplicator)
        with create_progress_bar("Replaying the event log", unit="rounds") as progress_bar:
            for _ in range(_MAX_CATCH_UP_ROUNDS):
                last_position = self._read_last_position()
                self._call(replayer.catch_up, last_position)
                progress_bar.update()
                if last_position == self._read_last_position():
                    break
        self._call(replayer.check_partitions, len(generation.cursor_keys))
        floor = self._call(replayer.read_progress).cursor
        late_types = (event.edge for page in self._read_events(self._matched_until, floor) for _, event in page)
        self._reject_unconfigured(Counter(name for name in late_types if not self.deduplicator.is_configured(name)))
        self._write([build_command("HSET", generation.progress_key, "floor", floor)])
        self._call(generations.activate_generation, logs, generation.number, self._run_ids)
        with suppress(StoreError):  # The load has succeeded. The service applies the rest of the log too.
            self._call(LogReplayer(logs, generation).catch_up, self._read_last_position())
            self._call(self._trimmed_events.replace, self.deduplicator.confirmed_blocks)


def _convert_to_edge_batch(edges: EventBatch) -> EdgeBatch:
    return EdgeBatch(
        edge_type=edges.edge_type,
        source=edges.columns.source,
        target=edges.columns.target,
        time=edges.columns.time,
        values=edges.values,
        source_ids=pa.array([event.source for event in edges.events]),
        target_ids=pa.array([event.target for event in edges.events]),
        event_ids=None,
        labels={},
    )
