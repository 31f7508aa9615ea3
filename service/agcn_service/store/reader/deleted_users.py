"""The keys of all users who were ever deleted. `lua/merge_overrides.lua` adds each one with the user's tombstone."""

from contextlib import suppress
from itertools import compress

from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import USER_TYPE, KeyNames, pack_key, read_overrides, scan_set

MAX_MEMBERS = 1000  # In one command.
_INDEXED_FIELD = "deleted_users_indexed"


class DeletedUsers:
    def __init__(self, client: RedisClient, keys: KeyNames) -> None:
        self._client, self._keys = client, keys
        self._set_key = keys.deleted_users
        self._backfilled: set[bytes] | None = None

    async def read_members(self, candidate_keys: list[int] | None) -> set[bytes]:
        """Return the packed keys of all deleted users, or of those in `candidate_keys`."""
        if self._backfilled is None:
            self._backfilled = await self._backfill()
        if candidate_keys is None:
            return self._backfilled.union(await scan_set(self._client, self._set_key))
        candidates = [pack_key(key) for key in candidate_keys]
        members = self._backfilled.intersection(candidates)
        for chunk in split_by_count(candidates, MAX_MEMBERS):
            members.update(compress(chunk, await self._client.read(build_command("SMISMEMBER", self._set_key, *chunk))))
        return members

    async def _backfill(self) -> set[bytes]:
        """Add the deletions that version 0.1.0 stored, once for each store. Returns them, in case the write fails."""
        if await self._client.read(build_command("HEXISTS", self._keys.state, _INDEXED_FIELD)):
            return set()
        overrides = await read_overrides(self._client, self._keys)
        users = [
            pack_key(key) for key, fields in overrides.items() if "deleted_at" in fields and fields["type"] == USER_TYPE
        ]
        with suppress(StoreError):  # A store that refuses writes must still serve.
            for chunk in split_by_count(users, MAX_MEMBERS):
                await self._client.write(build_command("SADD", self._set_key, *chunk))
            await self._client.write(build_command("HSET", self._keys.state, _INDEXED_FIELD, 1))
        return set(users)
