"""The impression log, which is bounded in bytes and frees its memory for every other write."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from agcn_core.config.root import StoreSettings
from agcn_service.store.client.client import RedisClient
from agcn_service.store.client.server_info import read_memory
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import KeyNames
from agcn_service.store.log.streams import LogStream, PendingEntry, decode_flags, pack_chunks

T = TypeVar("T")

_MAX_MEMORY_SHARE = 0.9  # The rest of maxmemory is for the server's buffers and for bursts of other writes.
_LIMIT_TTL_SECONDS = 0.25
_TRIM_TIMEOUT_SECONDS = 0.5  # For each phase of `trim`. The next call continues.


class ImpressionLog(LogStream):
    def __init__(self, client: RedisClient, keys: KeyNames, settings: StoreSettings) -> None:
        super().__init__(client, keys, "impressions", settings)
        self._max_bytes = settings.impression_log_mb << 20
        self._byte_limit = 0
        self._limit_expiry = 0.0

    async def append_entries(self, entries: Sequence[PendingEntry]) -> tuple[list[bool], int]:
        """Append chunk by chunk, and trim after each. After a failure, the first chunks may be in the log."""
        flags, last = b"", 0
        for chunk in pack_chunks(entries):
            result = await self._append_chunk(chunk)
            assert result is not None  # This log stages no batches.
            flags += result.flags
            last = result.last
            if time.monotonic() > self._limit_expiry:
                await self._refresh_limit(result.log_bytes)
            # The timeout matters only when far more than this chunk must go, which `trim` continues.
            await self._trim_to_limit(result.log_bytes, time.monotonic() + _TRIM_TIMEOUT_SECONDS)
        return decode_flags(flags), last

    async def trim(self) -> None:
        """Enforce the bounds in bytes, entries and age."""
        deadline = time.monotonic() + _TRIM_TIMEOUT_SECONDS
        has_more, log_bytes = await self._run_accounting_step(measure=True)
        while has_more and log_bytes <= self._max_bytes and time.monotonic() < deadline:
            has_more, log_bytes = await self._run_accounting_step(measure=True)
        await self._refresh_limit(log_bytes)
        deadline = time.monotonic() + _TRIM_TIMEOUT_SECONDS
        await self._trim_to_limit(log_bytes, deadline)
        while time.monotonic() < deadline and (entries := await self.read_expired()):
            await self.drop_until(entries[-1].position)

    async def retry_when_full(self, write: Callable[[], Awaitable[T]]) -> T:
        """Run `write`, and drop impressions and run it again for as long as the store refuses it for memory.

        Args:
            write: It must be safe to repeat after a refusal.

        Raises:
            StoreError: If `write` fails for another cause, or no impression is left on the server that is full.
        """
        step_count, may_retry = 1, True
        while True:
            try:
                return await write()
            except StoreError as error:
                if not is_out_of_memory(error):
                    raise
                # One more attempt follows when nothing was dropped, since another process may have freed the memory.
                dropped = await self._free_memory(step_count)
                if not (dropped or may_retry):
                    raise
                step_count *= 2
                may_retry = dropped

    async def _free_memory(self, step_count: int) -> bool:
        """Run up to `step_count` removal scripts. Returns whether there was anything to remove."""
        self._limit_expiry = 0.0
        if self._client.cluster:
            used_bytes, max_bytes = await read_memory(self._client, self._keys[0])
            if not max_bytes or used_bytes < _MAX_MEMORY_SHARE * max_bytes:
                return False  # Another shard is full.
        for step in range(step_count):
            result = await self._run_removal_step()
            if not result.has_more:
                return bool(step or result.removed_count)
        return True

    async def _refresh_limit(self, log_bytes: int) -> None:
        """The log may take half of the memory that other data leaves. Its feedback hash is smaller than that."""
        used_bytes, max_bytes = await read_memory(self._client, self._keys[0])
        available_bytes = int(_MAX_MEMORY_SHARE * max_bytes) - (used_bytes - log_bytes)
        # A negative limit also removes entries that are not measured yet.
        self._byte_limit = min(self._max_bytes, available_bytes // 2) if max_bytes else self._max_bytes
        self._limit_expiry = time.monotonic() + _LIMIT_TTL_SECONDS

    async def _trim_to_limit(self, log_bytes: int, deadline: float) -> None:
        while log_bytes > self._byte_limit and time.monotonic() < deadline:
            has_more, _, log_bytes = await self._run_removal_step(target_bytes=self._byte_limit)
            if not has_more:
                return
            if log_bytes > self._byte_limit:  # Removing entries that were not measured raises the limit.
                await self._refresh_limit(log_bytes)


def is_out_of_memory(error: StoreError) -> bool:
    return "maxmemory" in str(error)
