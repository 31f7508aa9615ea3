"""Looking up users in the store's tombstones."""

from collections.abc import Iterable
from typing import NamedTuple

import orjson

from agcn_service.experiments.commands import MAX_BATCH_COUNT
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import build_command
from agcn_service.store.layout import pack_key, read_current_generation
from agcn_service.store.log.store_logs import StoreLogs

# A request that was in flight at a deletion, or its shadow, can be recorded this long after it.
DELETION_WINDOW_MICROSECONDS = 10_000_000


class DeletedUser(NamedTuple):
    position: int  # Of the deletion in the event log.
    recreated: bool  # A later event or update has given the user a new record.

    def covers_position(self, position: int) -> bool:
        """Whether the deletion applies to a response at `position`, a time in microseconds."""
        return not self.recreated or position < self.position + DELETION_WINDOW_MICROSECONDS


async def find_deleted_users(logs: StoreLogs, user_keys: Iterable[int]) -> dict[int, DeletedUser]:
    """Return the deletions of those of `user_keys` that have a tombstone."""
    batches = list(split_by_count(list(set(user_keys)), MAX_BATCH_COUNT))
    replies = await logs.client.execute_many(
        [build_command("HMGET", logs.keys.overrides, *map(pack_key, batch)) for batch in batches]
    )
    positions = {}
    for batch, overrides in zip(batches, replies, strict=True):
        for key, override in zip(batch, overrides, strict=True):
            if override and (position := orjson.loads(override).get("deleted_position")):
                positions[key] = int(position)
    recreated = await find_existing_nodes(logs, list(positions))
    return {key: DeletedUser(position, key in recreated) for key, position in positions.items()}


async def find_existing_nodes(logs: StoreLogs, keys: list[int]) -> set[int]:
    """Return those of `keys` that have a record in the current generation."""
    if not keys or (generation := await read_current_generation(logs.client, logs.keys)) is None:
        return set()
    replies = await logs.client.execute_many([build_command("EXISTS", name) for name in generation.build_keys(keys)])
    return {key for key, exists in zip(keys, replies, strict=True) if exists}
