"""Sending mutations to a generation's partitions, in scripts and pipelines of bounded cost."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from agcn_core.graph.records import get_header_dtype, get_row_dtype
from agcn_service.store.client.client import Command, RedisClient, build_script_command
from agcn_service.store.layout import OLDER_ROWS_TABLE, RECORD_TABLE, Generation, pack_key
from agcn_service.store.replay.mutations import TOKENS, UNLINK, Mutation

# A mutation costs 1, and 1 more for each 512 bytes of its arguments. It takes 4 arguments of a command.
_MAX_SCRIPT_COST = 200
_MAX_PIPELINE_COST = 700  # The server may run a whole pipeline before it serves another client.
_SCRIPT_OVERHEAD = 10
_REWRITE_COST = 8  # Replacing tokens copies the whole record.
_MAX_NEIGHBOURS = 200  # In one unlink script, which also stops at a limit in bytes.


class PartitionResult(NamedTuple):
    cursor: int | None  # None if the partition was freed or lost.
    oversized_nodes: list[int]  # Their records are due for a trim.


class PartitionWriter:
    def __init__(self, client: RedisClient, generation: Generation) -> None:
        self._client, self._generation = client, generation
        self._row_bytes = get_row_dtype(generation.schema).itemsize
        self._max_row_bytes = generation.max_row_bytes

    async def apply_prefixes(
        self, mutations: Mapping[int, Sequence[Mutation]], cursors: Mapping[int, int]
    ) -> dict[int, PartitionResult]:
        """Apply the first mutations of some partitions. The caller continues from the cursors that are returned.

        Args:
            mutations: Each partition's mutations, not empty and in log order. Those of an unlinking come alone.
            cursors: The cursor that each partition must have for its mutations to apply.
        """
        prefixes: dict[int, Sequence[Mutation]] = {}
        total_cost = 0
        for partition, group in mutations.items():
            if group[0].operation == UNLINK:
                return {partition: PartitionResult(await self._unlink(partition, cursors[partition], group), [])}
            prefix, cost = _take_prefix(group)
            total_cost += cost + _SCRIPT_OVERHEAD
            if prefixes and total_cost > _MAX_PIPELINE_COST:
                break
            prefixes[partition] = prefix
        scripts = [
            self._build_script(partition, cursors[partition], prefix[-1].position, prefix)
            for partition, prefix in prefixes.items()
        ]
        replies = await self._client.execute_many(scripts, write=True)
        return {
            partition: PartitionResult(
                None if cursor is None else int(cursor),
                # Lua indices start at 1, and KEYS[1] is the cursor.
                [prefix[index - 2].key for indices in oversized_indices for index in indices],
            )
            for (partition, prefix), (cursor, *oversized_indices) in zip(prefixes.items(), replies, strict=True)
        }

    async def advance_cursor(self, partition: int, expected_cursor: int, cursor: int) -> None:
        """Move the cursor of `partition` from `expected_cursor` to `cursor`, without mutations."""
        await self._client.write(self._build_script(partition, expected_cursor, cursor, []))

    def _build_script(
        self, partition: int, expected_cursor: int, cursor: int, mutations: Sequence[Mutation]
    ) -> Command:
        cursor_key = self._generation.cursor_keys[partition]
        keys = [cursor_key + mutation.table + pack_key(mutation.key) for mutation in mutations]
        arguments = [
            argument
            for mutation in mutations
            for argument in (mutation.operation, mutation.first_argument, mutation.second_argument)
        ]
        return build_script_command(
            "apply", [cursor_key, *keys], expected_cursor, cursor, self._max_row_bytes, *arguments
        )

    async def _unlink(self, partition: int, expected_cursor: int, mutations: Sequence[Mutation]) -> int | None:
        """Apply one log entry's mutations, which are sorted by neighbour, from the partition's checkpoint on."""
        cursor_key = self._generation.cursor_keys[partition]
        checkpoint_key = cursor_key + b"u"
        deleted_key = mutations[0].second_argument
        last_neighbour = mutations[-1].key
        header_bytes = get_header_dtype(self._generation.schema).itemsize
        constants = mutations[0].position, deleted_key, header_bytes, self._row_bytes, last_neighbour
        checkpoint = b""
        while True:
            start = bisect_right(mutations, int(checkpoint), key=attrgetter("key")) if checkpoint else 0
            chunk = mutations[start : start + _MAX_NEIGHBOURS]
            keys = [
                cursor_key + table + pack_key(mutation.key)
                for mutation in chunk
                for table in (RECORD_TABLE, OLDER_ROWS_TABLE)
            ]
            neighbours = [part for mutation in chunk for part in (mutation.key, mutation.first_argument)]
            cursor, checkpoint = await self._client.write(
                build_script_command(
                    "unlink", [cursor_key, checkpoint_key, *keys], expected_cursor, checkpoint, *constants, *neighbours
                )
            )
            if cursor is None or int(cursor) != expected_cursor:
                return None if cursor is None else int(cursor)


def _take_prefix(mutations: Sequence[Mutation]) -> tuple[Sequence[Mutation], int]:
    """Return the mutations of as many whole log entries as one script may apply, and their cost."""
    cost, previous_position = 0, None
    for index, mutation in enumerate(mutations):
        if cost >= _MAX_SCRIPT_COST and mutation.position != previous_position:
            return mutations[:index], cost
        first, second = mutation.first_argument, mutation.second_argument
        size = len(second) + len(first) if isinstance(first, bytes) else 4 * len(second)  # A label is text.
        cost += 1 + size // 512 + _REWRITE_COST * (mutation.operation == TOKENS)
        previous_position = mutation.position
    return mutations, cost
