"""Committing a page of the log: moving the generation's cursor, and publishing its changes to the feed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import orjson

from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.records import pack_appended_row
from agcn_service.store.client.chunking import split_by_cost, split_by_count
from agcn_service.store.client.client import build_script_command
from agcn_service.store.errors import LostWritesError, StaleGenerationError
from agcn_service.store.layout import RECENT_ROW_DTYPE, RECORD_TABLE, Generation, GenerationProgress
from agcn_service.store.log.event_batches import EventBatch
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.streams import MAX_LOG_POSITION
from agcn_service.store.replay.mutations import APPEND, Mutation

_MAX_FEED_BYTES = 32 << 10  # Of the node keys, or of the appended rows, in one entry of the feed.
_MAX_COMMIT_PARTITIONS = 512
_MAX_RECENT_BYTES = RECENT_EVENT_COUNT * RECENT_ROW_DTYPE.itemsize * 3 // 2
_PUBLISH_ONLY = -1  # No cursor has this value, so a script that expects it only publishes.


class _FeedEntry(NamedTuple):
    nodes: bytes = b""  # The packed keys of the records that readers must read again.
    rows: bytes = b""  # Results of `pack_appended_row`, in log order.


_EMPTY_ENTRY = _FeedEntry()


class _CommitReply(NamedTuple):
    current_generation: bytes | None
    cursor: bytes | None
    recent_sizes: list[int] | None = None  # In bytes, for each batch of edges. None if the cursor did not match.


class PageCommitter:
    """Runs `lua/commit.lua` for one generation, which must be the current one unless `is_loading`."""

    def __init__(self, logs: StoreLogs, generation: Generation, is_loading: bool) -> None:
        self._logs, self._generation, self._is_loading = logs, generation, is_loading

    def check_generation(self, current_generation: bytes | None, has_progress: bool) -> None:
        """Raise StaleGenerationError if the generation was freed, lost or replaced."""
        is_current = int(current_generation or 0) == self._generation.number
        if not has_progress or not (is_current or self._is_loading):
            raise StaleGenerationError

    async def commit_page(
        self, cursor: int, last_position: int, mutations: Sequence[Mutation], edges: list[EventBatch]
    ) -> list[int]:
        """Move the generation's cursor from `cursor` to `last_position`, once the partitions have `mutations`.

        Returns:
            The edge types whose recent edges are due for a trim.
        """
        *earlier_entries, entry = _build_feed_entries(mutations)
        await self._publish_entries(earlier_entries)
        get_partition = self._generation.get_partition
        partition_cursors = {get_partition(mutation.key): mutation.position for mutation in mutations}
        maxima = {GenerationProgress.PARTITION_FIELD % index: value for index, value in partition_cursors.items()}
        cursor = await self._record_excess_partitions(maxima, cursor, last_position)
        if cursor >= last_position:
            await self._publish_entries([entry])
            return []
        while True:
            edges = _get_edges_after(edges, cursor)
            reply = await self._run_script(cursor, last_position, entry=entry, maxima=maxima, edges=edges)
            self.check_generation(reply.current_generation, has_progress=reply.cursor is not None)
            if reply.recent_sizes is not None:
                sizes = zip(edges, reply.recent_sizes, strict=True)
                return [batch.edge_type for batch, size in sizes if size > _MAX_RECENT_BYTES]
            actual_cursor = int(reply.cursor or 0)
            if actual_cursor >= last_position:
                return []
            if actual_cursor < cursor:
                raise LostWritesError
            cursor = actual_cursor  # Another writer has committed a part of the page.
            entry = _EMPTY_ENTRY  # The script has published it.

    async def _record_excess_partitions(self, maxima: dict[bytes, int], cursor: int, last_position: int) -> int:
        """Store and remove partition cursors from `maxima` until one script can take the rest.

        They may be recorded ahead of the generation's cursor, because the partitions already have their mutations.

        Returns:
            The generation's cursor, which another writer may have moved.
        """
        while len(maxima) > _MAX_COMMIT_PARTITIONS and cursor < last_position:
            chunk = dict(maxima.popitem() for _ in range(_MAX_COMMIT_PARTITIONS))
            reply = await self._run_script(cursor, cursor, maxima=chunk)
            if reply.cursor is None:
                raise StaleGenerationError
            if int(reply.cursor) < cursor:
                raise LostWritesError
            if int(reply.cursor) > cursor:  # Another writer has committed, and the script recorded nothing.
                maxima |= chunk
                cursor = int(reply.cursor)
        return cursor

    async def publish_nodes(self, mutations: Sequence[Mutation]) -> None:
        """Tell readers to read the records that `mutations` changed again, without moving the cursor."""
        await self._publish_entries(
            _split_nodes({mutation.key for mutation in mutations if mutation.table == RECORD_TABLE})
        )

    async def _publish_entries(self, entries: Sequence[_FeedEntry]) -> None:
        for entry in entries:
            await self._run_script(_PUBLISH_ONLY, _PUBLISH_ONLY, entry=entry)

    async def _run_script(
        self,
        expected_cursor: int,
        new_cursor: int,
        *,
        entry: _FeedEntry = _EMPTY_ENTRY,
        maxima: Mapping[bytes, int] = {},
        edges: Sequence[EventBatch] = (),
    ) -> _CommitReply:
        """`maxima` are the progress fields to raise, in addition to those that describe `edges`."""
        generation, keys = self._generation, self._logs.keys
        maxima = dict(maxima)
        first_positions = {}
        for batch in edges:
            first_positions[GenerationProgress.FIRST_EVENT_FIELD % batch.edge_type] = batch.columns.position[0]
            maxima[GenerationProgress.LAST_EVENT_FIELD % batch.edge_type] = batch.columns.position[-1]
            newest_time = maxima.get(GenerationProgress.NEWEST_TIME_FIELD, -MAX_LOG_POSITION)
            maxima[GenerationProgress.NEWEST_TIME_FIELD] = max(newest_time, batch.columns.time.max())
        recent_keys = [generation.recent_keys[batch.edge_type] for batch in edges]
        recent_rows = [np.column_stack([batch.columns.time, batch.columns.target]).tobytes() for batch in edges]
        command = build_script_command(
            "commit",
            [keys.state, keys.feed, generation.progress_key, *recent_keys],
            generation.number,
            expected_cursor,
            new_cursor,
            *entry,
            _encode_fields(maxima),
            _encode_fields(first_positions),
            *recent_rows,
        )
        return _CommitReply(*await self._logs.client.write(command))


def _split_nodes(keys: set[int]) -> list[_FeedEntry]:
    chunks = split_by_count(list(keys), _MAX_FEED_BYTES // 8)
    return [_FeedEntry(nodes=np.array(chunk, np.int64).tobytes()) for chunk in chunks]


def _build_feed_entries(mutations: Sequence[Mutation]) -> list[_FeedEntry]:
    """Return at least one entry. A reader that applies the entries in order misses no row of any node."""
    rows: dict[tuple[int, int], bytes] = {}
    changed_keys = set[int]()
    for mutation in mutations:
        if mutation.table != RECORD_TABLE:
            continue
        identity = mutation.key, mutation.position
        # Readers identify a row by its node and its log position, which the two rows of a self-loop share.
        if mutation.operation == APPEND and identity not in rows:
            rows[identity] = pack_appended_row(*identity, cast(bytes, mutation.second_argument))
        else:
            changed_keys.add(mutation.key)
    chunks = split_by_cost(rows.values(), len, _MAX_FEED_BYTES)
    return _split_nodes(changed_keys) + [_FeedEntry(rows=b"".join(chunk)) for chunk in chunks] or [_EMPTY_ENTRY]


def _encode_fields(fields: Mapping[bytes, int]) -> bytes:
    return orjson.dumps({name.decode(): str(value) for name, value in fields.items()})


def _get_edges_after(edges: list[EventBatch], position: int) -> list[EventBatch]:
    return [
        batch if batch.columns.position[0] > position else batch.select(batch.columns.position > position)
        for batch in edges
        if batch.columns.position[-1] > position
    ]
