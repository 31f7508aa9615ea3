"""A worker's view of the store: records that the change feed updates, the clock, and the trending targets."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.clock import GraphClock
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import read_appended_keys
from agcn_core.graph.schema import Schema
from agcn_service.cache.circuit_breaker import CircuitBreaker
from agcn_service.cache.shared_reads import SharedReads, retrieve_exception, wait_for_results
from agcn_service.results import Timings
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.layout import RECORD_TABLE
from agcn_service.store.reader.bulk_reader import BulkReader
from agcn_service.store.reader.graph_reader import NOT_LOADED_MESSAGE, Changes, GraphReader

POLL_INTERVAL_SECONDS = 0.1
MAX_STALENESS_SECONDS = 0.3  # Only a degraded response is served from a view that is older than this.
MAX_FETCH_ROUNDS = 8  # Sampling two hops needs four rounds, and an eviction may add as many.


class CacheCapacityError(StoreError):
    """Records that are needed together were still not all cached after MAX_FETCH_ROUNDS fetches."""


class _Change(NamedTuple):
    last_read_number: int  # The reads up to this one were sent before the change was reported.
    keys: Int64Array | None  # The records that are stale. None stands for all keys.
    appended_rows: bytes


@cache
def intern_schema(schema: Schema) -> Schema:
    """Return one shared object for all equal schemas, so that requests can compare them by identity."""
    return schema


class GraphCache:
    """Caches node records, and polls the store for changes to them.

    Args:
        store: The connection for polls and for `refresh_keys`.
        schema: The initial schema. A poll replaces it with the schema of the store's current generation.
        max_bytes: The size of the record cache.
    """

    def __init__(self, store: GraphStore, schema: Schema, max_bytes: int) -> None:
        self.store = store
        self.bulk_reader: GraphReader | BulkReader = store  # For cache misses. `run_worker` gives it a connection.
        self.circuit_breaker = CircuitBreaker()
        self.records = RecordCache.from_byte_limit(intern_schema(schema), max_bytes)
        self.clock = GraphClock.from_timestamps(NO_KEYS)
        self.generation = 0
        self.hidden_keys: set[int] = set()
        self.hit_count = self.miss_count = 0
        self.was_reset = asyncio.Event()  # Set when a load, or an outage of the store, makes every record stale.
        self.observers: list[Callable[[Changes], None]] = []  # Called for each poll that reports a change.
        self._max_bytes = max_bytes
        self._local_records: dict[int, bytes] = {}
        self._trending: list[tuple[Int64Array, Int64Array]] = []
        self._recent_counts: list[dict[int, int]] = []
        self._read_count = 0
        self._changes: deque[_Change] = deque(maxlen=256)
        self._shared_reads = SharedReads(lambda keys: self._read_records(self.bulk_reader, keys))
        self._last_sync_time = 0.0  # The start of the last successful poll.
        self._poll_task: asyncio.Task[None] | None = None
        self._is_hidden_set_stale = self._is_trending_stale = True

    @property
    def graph(self) -> Graph:
        """The cached records, as the sampler reads them."""
        return self.records.graph

    def get_trending(self, edge_type: int) -> tuple[Int64Array, Int64Array]:
        """Return the target keys of the newest edges of `edge_type` and their edge counts, highest count first."""
        return self._trending[edge_type] if edge_type < len(self._trending) else (NO_KEYS, NO_KEYS)

    def get_recent_counts(self, edge_type: int) -> dict[int, int]:
        """Return the counts of `get_trending` by target key."""
        return self._recent_counts[edge_type] if edge_type < len(self._recent_counts) else {}

    async def fetch_records(
        self,
        keys: Int64Array,
        refresh_keys: tuple[int, ...] = (),
        timings: Timings | None = None,
        is_counted: bool = True,
        find_next_keys: Callable[[Int64Array], Int64Array] | None = None,
    ) -> None:
        """Read the missing or stale records of `keys` once. They may be evicted before this returns.

        Cache misses are read in shared tasks, which fill the cache even if the caller is cancelled.

        Args:
            keys: Node keys to cache.
            refresh_keys: Node keys to read from Redis even if they are cached, in a read that this call sends.
            timings: If provided, the duration of the call is added to `timings.store`.
            is_counted: Whether `keys` are added to `hit_count` and `miss_count`.
            find_next_keys: Called with the misses if their read outlasts that of `refresh_keys`. The records that it
                returns are read meanwhile, which saves the caller a round trip.

        Raises:
            StoreError: If a read fails or the circuit breaker is open.
        """
        start_time = time.perf_counter()
        try:
            self.circuit_breaker.raise_if_open()
            if start_time - self._last_sync_time > MAX_STALENESS_SECONDS:
                await self.sync(MAX_STALENESS_SECONDS)
            miss_count = len(self.records.find_missing(keys))
            if is_counted:
                self.hit_count += len(keys) - miss_count
                self.miss_count += miss_count
            tasks = None
            if miss_count:
                tasks = await self._start_reads(keys, refresh_keys)
            if refresh_keys:
                # After an eviction, an older read of these keys would pass as current.
                if self._shared_reads.is_reading(refresh_keys):
                    self._invalidate_reads(np.array(refresh_keys, np.int64))
                await self._read_records(self.store, list(set(refresh_keys)))
                if tasks and find_next_keys and len(missing_keys := self.records.find_missing(keys)):
                    next_keys = np.setdiff1d(find_next_keys(missing_keys), missing_keys)
                    self.miss_count += len(next_keys) * is_counted
                    tasks |= await self._start_reads(next_keys, refresh_keys)
            if tasks:
                await wait_for_results(tasks)
                # The refreshed records may have been evicted or invalidated during the wait.
                if refresh_keys and len(self.records.find_missing(np.array(refresh_keys, np.int64))):
                    await self._read_records(self.store, list(set(refresh_keys)))
        finally:
            if timings is not None:
                timings.store += time.perf_counter() - start_time

    async def _start_reads(self, keys: Int64Array, skipped_keys: tuple[int, ...]) -> set[asyncio.Task[None]]:
        return await self._shared_reads.submit(
            lambda: set(self.records.find_missing(keys).tolist()).difference(skipped_keys)
        )

    async def ensure_cached(
        self,
        keys: Int64Array,
        refresh_keys: tuple[int, ...] = (),
        *,
        timings: Timings | None = None,
        find_missing: Callable[[], Awaitable[Int64Array]] | None = None,
    ) -> None:
        """Fetch the records of `keys`, retrying after an eviction.

        Args:
            keys: Node keys that must be cached on return.
            refresh_keys: Node keys to read from Redis even if they are cached.
            timings: If provided, the duration of the fetches is added to `timings.store`.
            find_missing: For a sampler, which discovers keys hop by hop. It replaces the check of `keys` after each
                fetch, and returns the keys to fetch next, or none to finish.

        Raises:
            StoreError: If a read fails or the circuit breaker is open.
            CacheCapacityError: If keys are still missing after MAX_FETCH_ROUNDS fetches.
        """
        for _ in range(MAX_FETCH_ROUNDS):
            await self.fetch_records(keys, refresh_keys, timings)
            refresh_keys = ()
            if find_missing is None:
                missing_keys = self.records.find_missing(keys, stale=False)
            else:
                keys = missing_keys = await find_missing()
            if not len(missing_keys):
                return
        raise CacheCapacityError(
            f"One request's records are not all cached after {MAX_FETCH_ROUNDS} fetches; raise store.cache_mb."
        )

    def add_local_record(self, record: bytes) -> int:
        """Cache a record that the store does not have. Until it is released, a fetch restores it after an eviction.

        Args:
            record: A packed record in the schema of `records`.

        Returns:
            The record's key, which is random.
        """
        key = int.from_bytes(os.urandom(8), signed=True)
        self.records.put_records(np.array([key], np.int64), [record])
        self._local_records[key] = record
        return key

    def has_node(self, key: int) -> bool | None:
        """Return whether the store has a record for `key`, or None if the cache does not tell."""
        if key in self.records.ids:
            return True
        return None if len(self.records.find_missing(np.array([key], np.int64))) else False

    def get_local_record(self, key: int) -> bytes | None:
        """Return the record that `add_local_record` gave `key`, or None if it is a key of the store."""
        return self._local_records.get(key)

    def release_local_record(self, key: int) -> None:
        """Stop restoring the local record of `key`, if there is one."""
        self._local_records.pop(key, None)

    async def poll_changes(self) -> None:
        """Poll the store every POLL_INTERVAL_SECONDS until cancelled."""
        try:
            while True:
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
                with suppress(StoreError):
                    await self.sync()
        finally:
            if self._poll_task:
                self._poll_task.cancel()

    async def sync(self, max_age_seconds: float = 0) -> None:
        """Wait for a successful poll. Cancelling the caller does not cancel the poll.

        Args:
            max_age_seconds: How long before this call the poll may have started.

        Raises:
            StoreError: If the poll fails or the store holds no graph.
        """
        min_start_time = time.perf_counter() - max_age_seconds
        while self._last_sync_time < min_start_time:
            if self._poll_task is None or self._poll_task.done():
                self._poll_task = asyncio.create_task(self._probe_store())
                self._poll_task.add_done_callback(retrieve_exception)
            await asyncio.shield(self._poll_task)

    async def refresh_trending(self) -> None:
        """Update the clock and the trending lists, if a poll reported a change since the last call.

        Raises:
            StoreError: If a read fails.
        """
        if self._trending and not self._is_trending_stale:
            return
        self._is_trending_stale = False
        edge_types = range(len(self.records.schema.edges))
        try:
            recent_edges = [await self.store.read_recent_edges(edge_type) for edge_type in edge_types]
        except StoreError:
            self._is_trending_stale = True
            raise
        self._trending = [_count_targets(targets) for _, targets in recent_edges]
        self._recent_counts = [
            dict(zip(keys.tolist(), counts.tolist(), strict=True)) for keys, counts in self._trending
        ]
        self.clock = GraphClock.from_timestamps(np.concatenate([timestamps for timestamps, _ in recent_edges]))

    async def _probe_store(self) -> None:
        """Poll, and report the outcome to the circuit breaker."""
        start_time = time.perf_counter()
        self.circuit_breaker.start_probe()
        try:
            changes = await self._apply_changes()
        except StoreError as error:
            self.circuit_breaker.finish_probe(error)
            raise
        if changes.switched or (changes.keys is None and self.circuit_breaker.failure is not None):
            self.was_reset.set()
        self.circuit_breaker.finish_probe()
        self._last_sync_time = start_time

    async def _apply_changes(self) -> Changes:
        changes = await self.store.poll()
        metadata = self.store.metadata
        if metadata is None:
            raise StoreError(NOT_LOADED_MESSAGE)
        if metadata.generation != self.generation:
            self.generation = metadata.generation
            self._trending, self._recent_counts = [], []
            if (schema := intern_schema(metadata.graph_schema)) is not self.records.schema:
                self.records = RecordCache.from_byte_limit(schema, self._max_bytes)
                self._local_records.clear()  # They and the appended rows were packed for the previous schema.
                self._changes.clear()
        if changes.keys is None or len(changes.keys) or changes.appended_rows:
            self.records.mark_stale(changes.keys)
            self.records.append_rows(changes.appended_rows, metadata.cap)
            self._invalidate_reads(changes.keys, changes.appended_rows)
            self._is_trending_stale = True
            for observer in self.observers:
                observer(changes)
            await self._refresh_hidden_keys(self._add_hidden_endpoints(changes))
        elif self._is_hidden_set_stale:
            await self._refresh_hidden_keys(None)
        if not self._trending:
            await self.refresh_trending()
        return changes

    def _add_hidden_endpoints(self, changes: Changes) -> Int64Array | None:
        """Return the keys that may have been hidden or shown. An event hides no node, but shows a deleted user."""
        if changes.keys is None or not self.hidden_keys:
            return changes.keys
        endpoints = read_appended_keys(self.records.schema, changes.appended_rows)
        return np.union1d(changes.keys, np.fromiter(self.hidden_keys.intersection(endpoints.tolist()), np.int64))

    def _invalidate_reads(self, keys: Int64Array | None, appended_rows: bytes = b"") -> None:
        """Make the reads in flight cache `keys` (None: all keys) as stale, and add `appended_rows` to their records.

        New requests for `keys` do not join those reads.
        """
        self._changes.append(_Change(self._read_count, keys, appended_rows))
        self._shared_reads.stop_sharing(None if keys is None else keys.tolist())

    async def _refresh_hidden_keys(self, changed_keys: Int64Array | None) -> None:
        """Update `hidden_keys` for `changed_keys`, or read the whole set if that is None or the last read failed."""
        was_stale = self._is_hidden_set_stale
        self._is_hidden_set_stale = True  # It stays set if the read fails.
        if changed_keys is None or was_stale:
            self.hidden_keys = await self.store.read_hidden_keys()
        else:
            hidden_keys = await self.store.read_hidden_keys(changed_keys)
            self.hidden_keys.difference_update(changed_keys.tolist())
            self.hidden_keys |= hidden_keys
        self._is_hidden_set_stale = False

    async def _read_records(self, reader: GraphReader | BulkReader, requested_keys: list[int]) -> None:
        self._read_count += 1
        read_number = self._read_count
        record_cache = self.records
        keys = np.array(requested_keys, np.int64)
        try:
            records, log_positions = await reader.read_stored(keys, RECORD_TABLE)
        except StoreError as error:
            self.circuit_breaker.record_failure(error)
            raise
        metadata = self.store.metadata
        if metadata is None or metadata.generation != self.generation or record_cache is not self.records:
            return  # The records may have another schema. The caller finds them missing and fetches them again.
        if self._local_records:
            records = [
                self._local_records.get(key, record) for key, record in zip(requested_keys, records, strict=True)
            ]
        self.records.put_records(keys, records, read_number, log_positions)
        later_changes = list(takewhile(lambda change: change.last_read_number >= read_number, reversed(self._changes)))
        if len(later_changes) == self._changes.maxlen:
            self.records.mark_stale(keys)  # Some of the changes since this read was sent have left the deque.
        for _, changed_keys, appended_rows in reversed(later_changes):
            self.records.mark_stale(keys if changed_keys is None else np.intersect1d(keys, changed_keys))
            self.records.append_rows(appended_rows, metadata.cap)
        if later_changes and None in records:
            # A row cannot create a record, and the requests that share this read may have come after that row.
            absent_keys = keys[[record is None for record in records]]
            rows = b"".join(change.appended_rows for change in later_changes)
            if len(created_keys := np.intersect1d(absent_keys, read_appended_keys(self.records.schema, rows))):
                await self._read_records(reader, created_keys.tolist())


def _count_targets(targets: Int64Array) -> tuple[Int64Array, Int64Array]:
    keys, counts = np.unique(targets, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return keys[order], counts[order]
