"""The service's interface to the store: reads, writes and periodic maintenance."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np
from redis.asyncio import Redis, RedisCluster

from agcn_core.config.root import Config, StoreSettings
from agcn_core.graph.encoding import hash_node_id
from agcn_core.timestamps import DAY, get_wall_time
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.client.locks import FailFastLock
from agcn_service.store.errors import StaleGenerationError
from agcn_service.store.health import WriteHealth
from agcn_service.store.layout import USER_TYPE, pack_key
from agcn_service.store.log import retention
from agcn_service.store.log.entries import (
    Deletion,
    Event,
    NodeUpdate,
    Unlinking,
    build_event_entries,
    build_update_entries,
    decode_change,
    encode_change,
    validate_node,
)
from agcn_service.store.log.event_batches import EventBatch, group_events_by_type
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.streams import MAX_LOG_POSITION, PendingEntry
from agcn_service.store.reader.graph_reader import GraphReader
from agcn_service.store.replay.replayer import LogReplayer
from agcn_service.store.replay.tombstones import prepare_tombstone

T = TypeVar("T")
_MAX_SHOWN_ITEMS = 400  # In one command.


class IngestResult(NamedTuple):
    accepted: int
    duplicates: int
    is_new: list[bool]  # For each event, whether this call logged it.


class GraphStore(GraphReader):
    """Reads and writes the current generation.

    A write returns once every reader can see it. Any call may be cancelled; `maintain` applies what was logged.
    """

    def __init__(self, client: RedisClient, settings: StoreSettings) -> None:
        self._logs = StoreLogs(client, settings)
        super().__init__(client, self._logs.keys)
        self.impressions = self._logs.impressions
        self.health = WriteHealth(client, self.keys, settings)
        self._replay_lock = FailFastLock()  # Its holder also applies the entries of the waiting tasks.

    @classmethod
    async def connect(cls, config: Config, url: str) -> Self:
        """Connect to the store and read its current generation, if it has one.

        Args:
            config: The configuration, whose `store` section applies.
            url: The store's URL.

        Raises:
            StoreError: If the store is unreachable, unsupported or in another format.
        """
        store = cls(await RedisClient.connect(url, config.store.replicas), config.store)
        try:
            await store._load_generation()
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        await self.client.close()

    @property
    def redis(self) -> Redis | RedisCluster:
        """The redis-py client. Name keys with `keys.build_key`, and call it inside `client.translate_errors()`."""
        return self.client.redis

    async def add_events(self, events: Sequence[Event]) -> IngestResult:
        """Log a batch of events atomically, and apply it to the graph.

        Args:
            events: Events that satisfy the limits of `schemas.EventsRequest`, which are not checked again.

        Returns:
            Which events were new, and which had the id of a logged event.

        Raises:
            FieldError: If an event does not match the graph schema, or its time is out of range. Nothing is logged.
            StoreError: If the write fails.
        """
        return await self.add_event_entries(build_event_entries(self._get_generation().schema, events))

    async def add_event_entries(self, entries: Sequence[PendingEntry]) -> IngestResult:
        """Log and apply the result of `build_event_entries`, as `add_events` does."""
        is_new = await self._write(entries)
        return IngestResult(sum(is_new), len(is_new) - sum(is_new), is_new)

    async def update_nodes(self, updates: Sequence[NodeUpdate]) -> None:
        """Log a batch of node updates atomically, and apply it to the graph.

        Args:
            updates: Updates that satisfy the limits of `schemas.NodesRequest`, which are not checked again.

        Raises:
            FieldError: If an update does not match the graph schema. Nothing is logged.
            StoreError: If the write fails.
        """
        await self._write(build_update_entries(self._get_generation().schema, updates))

    async def delete_node(self, node_type: str, node_id: str) -> None:
        """Delete a node and its edges, and a user's log entries. A tombstone keeps loads from restoring them.

        Raises:
            FieldError: If `node_type` is unknown, or `node_id` is not a valid id.
            StoreError: If the write fails.
        """
        schema = self._get_generation().schema
        validate_node(schema, node_type, node_id)
        key = hash_node_id(node_type, node_id)
        await self.health.check_durability()
        [record] = await self.read(np.array([key], np.int64))
        cutoff_time = await self.impressions.retry_when_full(
            partial(prepare_tombstone, self.client, self.keys, self._get_generation(), key, record)
        )
        changes = Unlinking(key), Deletion(key, node_type, None if node_type == USER_TYPE else node_id, cutoff_time)
        await self._write([PendingEntry(b"", b"", encode_change(change)) for change in changes])

    async def _write(self, entries: Sequence[PendingEntry]) -> list[bool]:
        if not entries:
            return []
        await self.health.check_durability()
        is_new, last_position = await self.impressions.retry_when_full(
            partial(self._logs.events.append_entries, entries)
        )
        await self._catch_up(last_position)
        return is_new

    async def _catch_up(self, until: int) -> None:
        async with self._replay_lock:
            await self._run_on_current_generation(lambda replayer: replayer.catch_up(until))

    async def _run_on_current_generation(self, operation: Callable[[LogReplayer], Awaitable[T]]) -> T:
        generation = self._get_generation()
        while True:
            try:
                return await operation(LogReplayer(self._logs, generation))
            except StaleGenerationError:
                generation = await self._switch_generation(generation)

    async def scan_events(self, after: int = 0, until: int = MAX_LOG_POSITION) -> AsyncIterator[tuple[int, Event]]:
        """Read the logged events with `after < position <= until`.

        Yields:
            Each log position and its event, which has a time and has its attributes as strings.
        """
        async for position, payload in self._logs.events.scan(after, until):
            if isinstance(event := decode_change(payload), Event):
                yield position, event

    async def scan_newest_events(self, max_count: int) -> AsyncIterator[EventBatch]:
        """Read the events since the load or, of more than `max_count` log entries, those of a recent period."""
        generation, log = self._get_generation(), self._logs.events
        after, extent = (
            (await self._run_on_current_generation(LogReplayer.read_progress)).floor,
            await log.read_extent(),
        )
        while after < extent.last and (await log.read_backlog(after))[1] > max_count:
            after += 1 + (extent.last - after) // 4
        while entries := await log.read_page(after, extent.last):
            after = entries[-1].position
            changes = [(position, decode_change(payload)) for position, payload in entries]
            for batch in group_events_by_type(generation.schema, changes, generation.metadata.renames):
                yield batch

    async def record_first_impressions(self, keys: Sequence[int]) -> int:
        """Note that new items were shown, and return how many of them no worker had shown within `log_days`."""
        now, count = get_wall_time(), 0
        min_time = now - int(self._logs.settings.log_days * DAY)
        for chunk in split_by_count(keys, _MAX_SHOWN_ITEMS):
            # An item that is still shown gets a new time, so it does not count again.
            members = (part for key in chunk for part in (now, pack_key(key)))
            _, added_count = await self.client.execute_many(
                [
                    build_command("ZREMRANGEBYSCORE", self.keys.shown_items, "-inf", min_time),
                    build_command("ZADD", self.keys.shown_items, *members),
                ]
            )
            count += added_count
        return count

    async def maintain(self) -> None:
        """Trim the logs, finish interrupted writes and repair partitions. Call it about once a second.

        Raises:
            StoreError: If a read or a write fails.
        """
        if self._generation is None:
            return
        # The trim comes first: on a full store no other write can succeed.
        progress = await self._run_on_current_generation(LogReplayer.read_progress)
        await self.impressions.trim()
        await retention.trim_events(self._logs, self._get_generation(), progress.cursor)
        await self._logs.events.finish_batches()
        await self._catch_up((await self._logs.events.read_extent()).last)
        await self._run_on_current_generation(LogReplayer.check_partitions)

    async def read_log_status(self) -> retention.LogStatus:
        """Read the event log's length and its backlog of unexported events.

        Raises:
            StoreError: If the read fails, or the store holds no graph.
        """
        progress = await self._run_on_current_generation(LogReplayer.read_progress)
        return await retention.build_log_status(self._logs, self._get_generation().schema, progress)
