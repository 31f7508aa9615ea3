"""Reads of the current generation, and of the feed of changed records."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.graph.record_cache import UNKNOWN_LOG_POSITION
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.client.server_info import read_history_ids
from agcn_service.store.errors import SlotMigrationError, StoreError
from agcn_service.store.layout import (
    CHANGED_ITEMS_TABLE,
    HIDDEN_TABLE,
    ITEM_INDEX_TABLE,
    ITEM_PAGES_TABLE,
    LABELS_TABLE,
    OLDER_ROW_DTYPE,
    OLDER_ROWS_TABLE,
    RECENT_ROW_DTYPE,
    RECORD_TABLE,
    Generation,
    GenerationMetadata,
    KeyNames,
    pack_key,
    read_current_generation,
    scan_set,
    select_newest_edges,
)
from agcn_service.store.reader.deleted_users import MAX_MEMBERS, DeletedUsers

NOT_LOADED_MESSAGE = "The store holds no graph. Run: agcn load"
_REPLACED_MESSAGE = "The graph was replaced during this read."
_MAX_READ_BYTES = 4 << 20  # In one round trip, if every record has its maximum size.
_MAX_READ_KEYS = 1000
_MAX_FEED_ENTRIES = 64  # In one command. Each has at most 32 KiB.
_MAX_LABELS = 256  # In one pipeline. Each has at most 4 KiB.


class Changes(NamedTuple):
    switched: bool  # Whether `GraphReader.metadata` was replaced.
    keys: Int64Array | None  # The nodes whose records must be read again, or None where any may have changed.
    appended_rows: bytes = b""  # For `RecordCache.append_rows`.


class StoredValues(NamedTuple):
    values: list[bytes | None]
    log_positions: list[int]  # For each value, its partition's cursor at the time of the read, if that is known.


async def fetch_values(
    client: RedisClient, generation: Generation, keys: list[int], table: bytes
) -> StoredValues | None:
    """Return the values of `keys` in `table`, or None if the generation is being freed.

    Each MGET also reads the cursors of its keys' partitions, which are deleted before any value.
    """
    if len(keys) == 1:
        return await _fetch_chunk(client, generation, keys, table)
    values, log_positions = stored = StoredValues([], [])
    for chunk in split_by_count(keys, max(1, min(_MAX_READ_KEYS, _MAX_READ_BYTES // generation.max_row_bytes))):
        if (stored_chunk := await _fetch_chunk(client, generation, chunk, table)) is None:
            return None
        values += stored_chunk.values
        log_positions += stored_chunk.log_positions
    return stored


async def _fetch_chunk(
    client: RedisClient, generation: Generation, keys: Sequence[int], table: bytes
) -> StoredValues | None:
    names = generation.build_keys(keys, table)
    prefix_end = -8 - len(table)  # Before the table and the packed key is the key of the partition's cursor.
    cursor_names = [name[:prefix_end] for name in names]
    if client.cluster is None:
        groups = [[*set(cursor_names), *names]]
        replies = [await client.read(build_command("MGET", *groups[0]))]
    else:
        names_by_cursor = {cursor_name: [cursor_name] for cursor_name in cursor_names}
        for cursor_name, name in zip(cursor_names, names, strict=True):
            names_by_cursor[cursor_name].append(name)
        groups = list(names_by_cursor.values())
        try:
            replies = await client.execute_many([build_command("MGET", *group) for group in groups])
        except SlotMigrationError:
            values = await client.execute_many([build_command("GET", name) for name in names])
            cursors = await client.execute_many([build_command("GET", name) for name in names_by_cursor])
            return None if None in cursors else StoredValues(values, [UNKNOWN_LOG_POSITION] * len(names))
    value_by_name = dict(zip(chain(*groups), chain(*replies), strict=True))
    cursors = [value_by_name[name] for name in cursor_names]
    return None if None in cursors else StoredValues([value_by_name[name] for name in names], [*map(int, cursors)])


class GraphReader:
    """Reads the current generation. A read raises StoreError if it fails, or if the store holds no graph."""

    def __init__(self, client: RedisClient, keys: KeyNames) -> None:
        self.client, self.keys = client, keys
        # Only `poll` changes it. Records that are read always match its schema.
        self.metadata: GenerationMetadata | None = None
        self._generation: Generation | None = None
        self._polled_generation: bytes | None = None
        self._last_feed_id: bytes | None = None  # The last entry of the feed that was reported.
        self._history_ids: set[tuple[str, str]] | None = None
        self._poll_failed = False
        self._deleted_users = DeletedUsers(client, keys)

    async def poll(self) -> Changes:
        """Switch to the current generation, and read the feed of changed records.

        Returns:
            The changes since the last call that succeeded.

        Raises:
            StoreError: If the read fails.
        """
        try:
            number, latest_id = await self.client.read(build_command("HMGET", self.keys.state, "generation", "feed"))
            if self._poll_failed or number != self._polled_generation:
                await self._check_history()
            if number != self._polled_generation:
                await self._load_generation()
                self._polled_generation = number
                self._last_feed_id = latest_id
                return Changes(switched=True, keys=None)
            return Changes(False, NO_KEYS) if latest_id == self._last_feed_id else await self._read_feed(latest_id)
        except StoreError:
            self._poll_failed = True
            raise

    async def _check_history(self) -> None:
        """Report every record as changed if a server restarted or was replaced, since it may have lost writes."""
        history_ids = await read_history_ids(self.client)
        if history_ids is None or history_ids != self._history_ids:
            self._last_feed_id = None
        self._history_ids = history_ids
        self._poll_failed = False

    async def _load_generation(self) -> None:
        self._generation = await read_current_generation(self.client, self.keys)
        self.metadata = self._generation.metadata if self._generation else None

    async def _read_feed(self, latest_id: bytes) -> Changes:
        last_id = self._last_feed_id
        feed: list[dict[bytes, bytes]] = []
        while last_id and last_id != latest_id:
            entries = await self.client.read(
                build_command("XRANGE", self.keys.feed, b"(" + last_id, latest_id, "COUNT", _MAX_FEED_ENTRIES)
            )
            page = [dict(zip(fields[::2], fields[1::2], strict=True)) for _, fields in entries]
            # Each entry has the id of its predecessor, which reveals a trimmed or lost entry.
            last_id = entries[-1][0] if page and page[0][b"after"] == last_id else None
            feed += page
        self._last_feed_id = latest_id
        if not last_id:
            return Changes(switched=False, keys=None)
        keys = np.unique(np.frombuffer(b"".join(entry[b"nodes"] for entry in feed), np.int64))
        return Changes(False, keys, b"".join(entry.get(b"rows", b"") for entry in feed))  # 0.1.0 stored no rows.

    def _get_generation(self) -> Generation:
        if self._generation is None:
            raise StoreError(NOT_LOADED_MESSAGE)
        return self._generation

    async def _switch_generation(self, old_generation: Generation) -> Generation:
        """Replace a freed generation without waiting for `poll`. Raises StoreError if the schema has changed."""
        new_generation = await read_current_generation(self.client, self.keys)
        if new_generation is None:
            raise StoreError(NOT_LOADED_MESSAGE)
        if new_generation.number == old_generation.number:
            raise StoreError("The store has lost a part of the graph. Run: agcn load")
        if new_generation.schema != old_generation.schema:
            raise StoreError(_REPLACED_MESSAGE)
        if self._generation is old_generation:
            self._generation = new_generation
        return self._get_generation()

    async def read(self, keys: Int64Array, table: bytes = RECORD_TABLE) -> list[bytes | None]:
        """Read the values of the node keys `keys` in `table`.

        Returns:
            Each node's value, or None if it has none.

        Raises:
            StoreError: If the read fails, or a generation with another schema has replaced the polled one.
        """
        return (await self.read_stored(keys, table)).values

    async def read_stored(self, keys: Int64Array, table: bytes = RECORD_TABLE) -> StoredValues:
        """Do the same as `read`, with the log positions. Those of a new generation are unknown until it is polled."""
        generation = initial_generation = self._get_generation()
        while True:
            stored = await fetch_values(self.client, generation, keys.tolist(), table)
            if generation is self._generation and stored is not None:
                if generation.metadata is self.metadata:
                    return stored
                return stored._replace(log_positions=[UNKNOWN_LOG_POSITION] * len(keys))
            generation = (
                await self._switch_generation(generation) if generation is self._generation else self._get_generation()
            )
            if generation.schema != initial_generation.schema:
                raise StoreError(_REPLACED_MESSAGE)

    async def read_index_entries(self, keys: Int64Array) -> list[bytes | None]:
        """Return the entry that the load's `IndexBuilder` stored for each node key, or None."""
        return await self.read(keys, ITEM_INDEX_TABLE)

    async def read_older_rows(self, user: int) -> tuple[Int64Array, NDArray[np.uint8]]:
        """Read the rows that the cap removed from a user's record.

        Call it after reading the record. A concurrent trim can then duplicate a row, but never omit one.

        Args:
            user: The user's node key.

        Returns:
            The neighbours' keys and the row types.
        """
        [content] = await self.read(np.array([user], np.int64), OLDER_ROWS_TABLE)
        rows = np.frombuffer(content or b"", OLDER_ROW_DTYPE)
        return rows["neighbour"].copy(), rows["row_type"].copy()

    async def read_recent_edges(self, edge_type: int) -> tuple[Int64Array, Int64Array]:
        """Read the newest edges of the edge type with the index `edge_type`.

        Returns:
            Their times and their target keys, oldest first.
        """
        generation = self._get_generation()
        while (content := await self.client.read(build_command("GET", generation.recent_keys[edge_type]))) is None:
            generation = await self._switch_generation(generation)
        rows = np.frombuffer(content, RECENT_ROW_DTYPE)
        order = select_newest_edges(rows["time"], rows["target"])
        return rows["time"][order], rows["target"][order]

    async def read_hidden_keys(self, candidate_keys: Int64Array | None = None) -> set[int]:
        """Read the nodes that no list may contain. Fallbacks need them, because they read no records.

        Args:
            candidate_keys: The node keys to check, or None for all nodes.

        Returns:
            The keys of the hidden nodes, and of the deleted users who have no new record.
        """
        generation = self._get_generation()
        packed_keys: list[bytes] = []
        keys = None if candidate_keys is None else candidate_keys.tolist()
        if keys is None:
            for name in generation.build_partition_keys(HIDDEN_TABLE):
                packed_keys += await scan_set(self.client, name)
        for chunk in split_by_count(keys or [], MAX_MEMBERS):
            groups = generation.group_by_hidden_set(chunk)
            replies = await self.client.execute_many(
                [build_command("SMISMEMBER", name, *members) for name, members in groups.items()]
            )
            packed_keys += compress(chain(*groups.values()), chain(*replies))
        if users := list(await self._deleted_users.read_members(keys)):
            records = await self.read(np.frombuffer(b"".join(users), np.int64))
            packed_keys += [user for user, record in zip(users, records, strict=True) if record is None]
        # Cursors are deleted first when a generation is freed, so if this one exists, the sets were complete.
        if await self.client.read(build_command("GET", generation.cursor_keys[0])) is None:
            await self._switch_generation(generation)
            return await self.read_hidden_keys(candidate_keys)
        return set(np.frombuffer(b"".join(packed_keys), np.int64).tolist())

    async def read_item_pages(self) -> list[bytes]:
        """Read the load's pages of `ItemAttributes`. They are incomplete if a load replaces the graph meanwhile."""
        pages = []
        for name in self._get_generation().build_partition_keys(ITEM_PAGES_TABLE):
            for field in await self.client.read(build_command("HKEYS", name)):
                pages.append(await self.client.read(build_command("HGET", name, field)) or b"")
        return pages

    async def read_changed_items(self) -> Int64Array:
        """Read the keys of the items that were created, updated or deleted since the load. A key may repeat."""
        names = self._get_generation().build_partition_keys(CHANGED_ITEMS_TABLE)
        return np.frombuffer(b"".join([key for name in names for key in await scan_set(self.client, name)]), np.int64)

    async def read_labels(self, codes: Int64Array | list[int]) -> dict[int, str]:
        """Return the label of each category code in `codes`, omitting unknown codes."""
        generation = self._get_generation()
        unique_codes = list({int(code) for code in codes})
        names = generation.build_keys(map(generation.get_label_bucket, unique_codes), LABELS_TABLE)
        commands = [build_command("HGET", name, code) for name, code in zip(names, unique_codes, strict=True)]
        texts = [
            text for chunk in split_by_count(commands, _MAX_LABELS) for text in await self.client.execute_many(chunk)
        ]
        return {code: text.decode() for code, text in zip(unique_codes, texts, strict=True) if text is not None}

    async def find_deleted(self, keys: Int64Array) -> list[bool]:
        """Return whether each node was deleted and has no new record. A deleted item keeps a hidden record."""
        records = await self.read(keys)
        absent = [key for key, record in zip(keys.tolist(), records, strict=True) if record is None]
        deleted_users = await self._deleted_users.read_members(absent)
        return [pack_key(key) in deleted_users for key in keys.tolist()]
