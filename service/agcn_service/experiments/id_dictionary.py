"""The texts of the shown ids that the impression log and the feedback hold as keys.

Each text is stored once, so deleting a user removes one field and leaves the responses that listed them intact. The
node type of a reported id is unknown until its response is joined, so every id has the key that a user would have.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from agcn_core.graph.encoding import hash_node_id
from agcn_service.experiments.commands import MAX_BATCH_COUNT, build_script, split_batches
from agcn_service.experiments.deleted_users import find_deleted_users, find_existing_nodes
from agcn_service.experiments.impressions import hash_ids
from agcn_service.experiments.limits import get_state_key, read_byte_limits
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import build_command
from agcn_service.store.layout import pack_key
from agcn_service.store.log.store_logs import StoreLogs

_ID_OVERHEAD_BYTES = 192  # A hash field and a sorted set member, without the text.


class IdDictionary:
    def __init__(self, logs: StoreLogs) -> None:
        self._logs = logs
        self._client = logs.client
        self._ids_key = logs.keys.build_key("results", "ids")
        self._script_keys = [self._ids_key, logs.keys.build_key("results", "id_times"), get_state_key(logs)]

    async def store_ids(self, ids: Iterable[str]) -> None:
        """Add or renew `ids`, except those of deleted users, and evict the oldest ids past the byte limit."""
        distinct_ids = list(dict.fromkeys(ids))
        if not distinct_ids:
            return
        texts = dict(zip(hash_ids(distinct_ids), distinct_ids, strict=True))
        max_bytes = (await read_byte_limits(self._logs)).ids
        deleted_keys = await self._find_deleted_keys(texts)
        pairs = ((pack_key(key), text.encode()) for key, text in texts.items() if key not in deleted_keys)
        for batch in split_batches(pairs, lambda pair: len(pair[1])):
            if await self._run_script("store_ids", *(part for pair in batch for part in pair)) > max_bytes:
                await self.expire_ids(min_position=0, max_bytes=max_bytes)
        # A deletion that committed after the first lookup may have removed its id before the write above.
        await self._remove_keys(await self._find_deleted_keys(texts))

    async def read_ids(self, keys: Iterable[int]) -> dict[int, str]:
        """Return the text of each of `keys` that the dictionary holds."""
        batches = list(split_by_count(list(set(keys)), MAX_BATCH_COUNT))
        replies = await self._client.execute_many(
            [build_command("HMGET", self._ids_key, *map(pack_key, batch)) for batch in batches]
        )
        pairs = (pair for batch, texts in zip(batches, replies, strict=True) for pair in zip(batch, texts, strict=True))
        return {key: text.decode() for key, text in pairs if text is not None}

    async def remove_users(self, user_keys: Sequence[int]) -> None:
        await self._remove_keys(await self._exclude_items(await self.read_ids(user_keys)))

    async def expire_ids(self, min_position: int, max_bytes: int, max_batches: int = 500) -> None:
        """Remove the ids last stored before `min_position`, and the oldest ids past `max_bytes`."""
        for _ in range(max_batches):
            removed_count = await self._run_script("remove_ids", "oldest", min_position, max_bytes, MAX_BATCH_COUNT)
            if removed_count < MAX_BATCH_COUNT:
                break

    async def _find_deleted_keys(self, texts: dict[int, str]) -> set[int]:
        users = await find_deleted_users(self._logs, texts)
        return await self._exclude_items({key: texts[key] for key, user in users.items() if not user.recreated})

    async def _exclude_items(self, texts: dict[int, str]) -> set[int]:
        """Return the keys of `texts`, except where an item in the graph has the same id and needs the text."""
        keys_by_item = {hash_node_id("item", text): key for key, text in texts.items()}
        existing_items = await find_existing_nodes(self._logs, list(keys_by_item))
        return {key for item, key in keys_by_item.items() if item not in existing_items}

    async def _remove_keys(self, keys: Iterable[int]) -> None:
        for batch in split_by_count(list(keys), MAX_BATCH_COUNT):
            await self._run_script("remove_ids", "keys", *map(pack_key, batch))

    async def _run_script(self, name: str, *arguments: Any) -> int:
        return int(await self._client.write(build_script(name, self._script_keys, _ID_OVERHEAD_BYTES, *arguments)))
