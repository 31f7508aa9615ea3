"""Applying the event log to a generation exactly once, however many processes do so concurrently.

Each partition has a cursor, the position of the last entry that changed it, and accepts mutations only from a writer
that expects that cursor. The generation's own cursor moves when every partition has its mutations. So any writer can
finish an interrupted write, and the same code applies new writes, repairs a partition and fills a new generation.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from agcn_service.store.client.client import build_command
from agcn_service.store.errors import LostWritesError, StaleGenerationError, StoreError
from agcn_service.store.layout import OLDER_ROWS_TABLE, Generation, GenerationProgress, pack_key
from agcn_service.store.log.entries import Change, Deletion, NodeUpdate, Unlinking, decode_change
from agcn_service.store.log.event_batches import EventBatch, group_events_by_type
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.streams import MAX_LOG_POSITION
from agcn_service.store.replay.committer import PageCommitter
from agcn_service.store.replay.compaction import trim_recent_edges, trim_records
from agcn_service.store.replay.mutations import (
    Mutation,
    build_edge_mutations,
    build_node_mutations,
    build_unlink_mutations,
)
from agcn_service.store.replay.overrides import merge_overrides
from agcn_service.store.replay.partition_writer import PartitionWriter

_get_position = attrgetter("position")


class ReplayFilter(Protocol):
    """Excludes the changes that a load already has from its files and from the overrides."""

    def is_needed(self, position: int, change: Change) -> bool: ...

    def select_missing(self, edges: EventBatch) -> EventBatch: ...


class _Page(NamedTuple):
    last_position: int
    node_changes: Sequence[tuple[int, Change]]
    edges: list[EventBatch]
    mutations: list[Mutation]  # In log order.


class LogReplayer:
    """Applies the event log to one generation.

    Its methods raise StoreError if a command fails, and StaleGenerationError if the generation is freed or lost.

    Args:
        logs: The store's logs.
        generation: The generation to update.
        replay_filter: Provided by a load that fills a new generation. Without it, a generation that is no longer the
            current one also raises StaleGenerationError.
    """

    def __init__(self, logs: StoreLogs, generation: Generation, replay_filter: ReplayFilter | None = None) -> None:
        self.generation = generation
        self._logs = logs
        self._client = logs.client
        self._filter = replay_filter
        self._writer = PartitionWriter(logs.client, generation)
        self._committer = PageCommitter(logs, generation, is_loading=replay_filter is not None)

    async def read_progress(self) -> GenerationProgress:
        """Read how far the log has been applied to the generation."""
        fields, current_generation = await self._client.execute_many(
            [
                build_command("HGETALL", self.generation.progress_key),
                build_command("HGET", self._logs.keys.state, "generation"),
            ]
        )
        self._committer.check_generation(current_generation, has_progress=bool(fields))
        return GenerationProgress(fields)

    async def catch_up(self, until: int) -> None:
        """Apply the log at least up to the position `until`."""
        while (progress := await self.read_progress()).cursor < until:
            page = await self._read_page(progress.cursor, MAX_LOG_POSITION)
            if page is None:
                return
            write_page = partial(self._write_page, page, progress)
            oversized_nodes, oversized_edge_types = await self._logs.impressions.retry_when_full(write_page)
            with suppress(StoreError):  # The write has succeeded, and the next one will request the trim again.
                if oversized_nodes:
                    await trim_records(self._client, self.generation, oversized_nodes)
                for edge_type in oversized_edge_types:
                    await trim_recent_edges(self._client, self.generation, edge_type)
            if page.last_position >= until:
                return

    async def _write_page(self, page: _Page, progress: GenerationProgress) -> tuple[list[int], list[int]]:
        """Idempotent. Returns the nodes and the edge types that are due for a trim."""
        oversized_nodes = await self._apply_mutations(page.mutations, progress)
        await self._store_node_changes(page.node_changes)
        edge_types = await self._committer.commit_page(progress.cursor, page.last_position, page.mutations, page.edges)
        return oversized_nodes, edge_types

    async def _read_page(self, after: int, until: int) -> _Page | None:
        entries = await self._logs.events.read_page(after, until)
        if not entries:
            return None
        last_position = entries[-1].position
        changes = [(position, decode_change(payload)) for position, payload in entries]
        if self._filter:
            changes = [(position, change) for position, change in changes if self._filter.is_needed(position, change)]
        # An unlinking reads a record, with all earlier entries applied and no later one, so it is a page of its own.
        for index, (position, change) in enumerate(changes):
            if isinstance(change, Unlinking):
                if index == 0:
                    return await self._read_unlink_page(position, change.key)
                changes = changes[:index]
                last_position, _ = changes[-1]
                break
        generation = self.generation
        node_changes = [(position, change) for position, change in changes if isinstance(change, NodeUpdate | Deletion)]
        edges = []
        mutations = []
        for batch in group_events_by_type(generation.schema, changes, generation.metadata.renames):
            if (missing := await self._select_missing(batch)).events:
                edges.append(missing)
                mutations += build_edge_mutations(generation, missing)
        for position, change in node_changes:
            mutations += build_node_mutations(generation, position, change)
        return _Page(last_position, node_changes, edges, sorted(mutations, key=_get_position))

    async def _read_unlink_page(self, position: int, key: int) -> _Page:
        redis_keys = *self.generation.build_keys([key]), *self.generation.build_keys([key], OLDER_ROWS_TABLE)
        record, older_rows = await self._client.read(build_command("MGET", *redis_keys))
        mutations = build_unlink_mutations(self.generation.schema, position, key, record, older_rows)
        return _Page(position, node_changes=[], edges=[], mutations=mutations)

    async def _select_missing(self, edges: EventBatch) -> EventBatch:
        """Return the events that the generation does not have from its files."""
        if self._filter:
            return self._filter.select_missing(edges)
        if self.generation.schema.edges[edges.edge_type].name not in self.generation.metadata.identified:
            return edges
        packed_ids = map(pack_key, edges.columns.id.tolist())
        is_in_files = await self._client.read(build_command("SMISMEMBER", self.generation.file_ids_key, *packed_ids))
        return edges.select(np.equal(is_in_files, 0))

    def _group_by_partition(self, mutations: Sequence[Mutation]) -> dict[int, list[Mutation]]:
        groups: dict[int, list[Mutation]] = {}
        for mutation in mutations:
            groups.setdefault(self.generation.get_partition(mutation.key), []).append(mutation)
        return groups

    async def _apply_mutations(self, mutations: Sequence[Mutation], progress: GenerationProgress) -> list[int]:
        """Returns the nodes whose records are due for a trim."""
        groups = self._group_by_partition(mutations)
        cursors = {partition: progress.get_partition_cursor(partition) for partition in groups}
        pending = {
            partition: remaining
            for partition, group in groups.items()
            if (remaining := _get_mutations_after(group, cursors[partition]))
        }
        oversized_nodes: set[int] = set()
        while pending:
            for partition, result in (await self._writer.apply_prefixes(pending, cursors)).items():
                if result.cursor is None:
                    raise StaleGenerationError
                if result.cursor < cursors[partition]:
                    if cursors[partition] > progress.get_partition_cursor(partition):
                        raise LostWritesError
                    await self._repair_partition(partition)
                cursors[partition] = result.cursor
                oversized_nodes.update(result.oversized_nodes)
                pending[partition] = _get_mutations_after(pending[partition], result.cursor)
                if not pending[partition]:
                    del pending[partition]
        return list(oversized_nodes)

    async def _store_node_changes(self, changes: Sequence[tuple[int, Change]]) -> None:
        await merge_overrides(self._client, self._logs.keys, changes)
        for position, change in changes:
            if isinstance(change, Deletion) and change.id is None:
                await self._logs.events.erase_user(change.key, position)
                await self._logs.impressions.erase_user(change.key, position)

    async def check_partitions(self, sample_size: int = 64) -> None:
        """Check `sample_size` random partitions, and repair those that have lost writes, as after a failover."""
        progress = await self.read_progress()
        cursor_keys = self.generation.cursor_keys
        sample = np.random.default_rng().permutation(len(cursor_keys))[:sample_size].tolist()
        cursors = await self._client.execute_many([build_command("GET", cursor_keys[index]) for index in sample])
        for partition, cursor in zip(sample, cursors, strict=True):
            if cursor is None or int(cursor) < progress.get_partition_cursor(partition):
                await self._logs.impressions.retry_when_full(partial(self._repair_partition, partition))

    async def _repair_partition(self, partition: int) -> None:
        """Apply the mutations that `partition` has lost."""
        progress = await self.read_progress()
        committed_cursor = progress.get_partition_cursor(partition)
        while True:
            reply = await self._client.read(build_command("GET", self.generation.cursor_keys[partition]))
            if reply is None:
                raise StaleGenerationError
            if (cursor := int(reply)) >= committed_cursor:
                return
            if self._filter:
                raise StaleGenerationError
            # Up to the floor, the load's files decided what was applied.
            page = await self._read_page(max(cursor, progress.floor), committed_cursor)
            mutations = self._group_by_partition(page.mutations).get(partition, []) if page else []
            if mutations:
                await self._writer.apply_prefixes({partition: mutations}, {partition: cursor})
                await self._committer.publish_nodes(mutations)
            else:
                await self._writer.advance_cursor(partition, cursor, page.last_position if page else committed_cursor)


def _get_mutations_after(mutations: list[Mutation], position: int) -> list[Mutation]:
    return mutations[bisect_right(mutations, position, key=_get_position) :]
