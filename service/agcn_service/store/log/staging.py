"""Appending a batch that is too large for one script, whole or not at all.

Its chunks are staged under a key of their own, and one small script commits the batch by queueing its id. Any process
can then drain the queue into the log, a chunk at a time. Other appends queue behind it, so the log keeps their order.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import KeyNames
from agcn_service.store.log.scripts import build_log_script

IDLE_TIMEOUT_SECONDS = 30  # After it, a batch that is not queued counts as abandoned.
_MAX_ATTEMPTS = 5


class BatchStaging:
    def __init__(self, client: RedisClient, keys: KeyNames, log_name: str, log_keys: Sequence[bytes]) -> None:
        self._client = client
        self.queue_key = keys.build_key(log_name, "queue")
        self._batches_key = keys.build_key(log_name, "batches")
        self._keys = [*log_keys, self.queue_key, self._batches_key]
        self._batch_prefix = keys.build_key(log_name, "batch", "")

    async def append_batch(self, chunks: Sequence[bytes], owners: bytes) -> tuple[bytes, int]:
        """Return a flag for each entry, b"1" if it was new, and a position that none of the entries is after."""
        batch_id = secrets.token_hex(12).encode()
        try:
            await self._commit_batch(batch_id, chunks, owners)
        except StoreError:
            with suppress(StoreError):  # It has no effect on a batch that was committed.
                await self._run_step(batch_id, "delete")
            raise
        first_id: bytes | None = batch_id
        while True:
            first_id = await self._run_step(first_id or batch_id, "drain")
            # Deleting the batch is a write, so its WAIT also covers the chunks that other processes drained.
            if first_id != batch_id and (result := await self._run_step(batch_id, "delete")):
                flags, last = result
                if flags is None:
                    raise StoreError("The store lost the result of a staged batch. Retry the write.")
                return flags, int(last)

    async def _commit_batch(self, batch_id: bytes, chunks: Sequence[bytes], owners: bytes) -> None:
        """The deletion of one of `owners` discards the staged chunks, which are then staged again."""
        for _ in range(_MAX_ATTEMPTS):
            await self._run_script("stage", batch_id, "owners", owners)
            for index, chunk in enumerate(chunks):
                await self._run_script("stage", batch_id, index, chunk)
            if await self._run_step(batch_id, "commit", len(chunks)):
                return
        raise StoreError(f"A staged batch was discarded {_MAX_ATTEMPTS} times before its commit. Retry the write.")

    async def finish_batches(self) -> None:
        """Drain the batches that are committed now, and delete abandoned ones."""
        queued_ids, batch_ids = await self._client.execute_many(
            [build_command("LRANGE", self.queue_key, 0, -1), build_command("ZRANGE", self._batches_key, 0, -1)]
        )
        for batch_id in queued_ids:
            while await self._run_step(batch_id, "drain") == batch_id:
                pass
        for batch_id in batch_ids:
            await self._run_step(batch_id, "expire", IDLE_TIMEOUT_SECONDS * 1_000_000)

    async def discard_uncommitted(self, owner: bytes) -> None:
        """Delete each uncommitted batch that has an entry of `owner`."""
        for batch_id in await self._client.read(build_command("ZRANGE", self._batches_key, 0, -1)):
            await self._run_step(batch_id, "erase", owner)

    async def _run_step(self, batch_id: bytes, step: str, *arguments: bytes | int) -> Any:
        return await self._run_script("batch", batch_id, step, *arguments)

    async def _run_script(self, name: str, batch_id: bytes, *arguments: bytes | str | int) -> Any:
        keys = [*self._keys, self._batch_prefix + batch_id]
        return await self._client.write(build_log_script(name, keys, batch_id, *arguments))
