"""A bounded log in a Redis stream, from which one user's entries can be erased."""

import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from agcn_core.config.root import StoreSettings
from agcn_core.timestamps import DAY
from agcn_service.store.client.chunking import split_by_cost
from agcn_service.store.client.client import RedisClient, build_command, build_script_command
from agcn_service.store.layout import KeyNames, pack_key
from agcn_service.store.log.scripts import build_log_script
from agcn_service.store.log.staging import BatchStaging

LOG_PAGE_SIZE = 1000  # The default number of entries in a page.
MAX_LOG_POSITION = 2**53  # Greater than every position.
_MAX_READ_ENTRIES = 512  # In one command, which also stops at a limit in bytes.
# An entry costs its bytes, twice _WRITE_COST, and _WRITE_COST for each owner.
_WRITE_COST = 256
_MAX_CHUNK_COST = 192 << 10
_MAX_UNSTAGED_COST = 512 << 10  # 500 events with UUIDs take one round trip.
_pack_length = struct.Struct("<I").pack


class LogEntry(NamedTuple):
    position: int  # The server's time in microseconds, raised where needed to be unique. It survives a failover.
    payload: bytes


class PendingEntry(NamedTuple):
    owners: bytes  # The packed keys of the users whose deletion erases the entry.
    dedup_key: bytes  # Unless it is empty, an entry is skipped if the log already has one with this key.
    payload: bytes


class LogExtent(NamedTuple):
    length: int
    appended: int  # The number of entries ever appended, including those that were removed.
    last: int  # The position of the last entry that was appended.
    now: int  # The server's time, as a position.


class AppendResult(NamedTuple):
    flags: bytes  # b"1" for each new entry, and b"0" for each duplicate.
    last: int
    log_bytes: int


class RemovalResult(NamedTuple):
    has_more: int  # 1 if the removal is not finished.
    removed_count: int
    log_bytes: int


def pack_chunks(entries: Sequence[PendingEntry]) -> Iterator[bytes]:
    """Serialize `entries` for `append_chunk` in `lua/log_common.lua`, in chunks that one script may append."""
    for chunk in split_by_cost(entries, _get_append_cost, _MAX_CHUNK_COST):
        yield _pack_chunk(chunk)


def _pack_chunk(entries: Sequence[PendingEntry]) -> bytes:
    return b"".join([_pack_length(len(part)) + part for entry in entries for part in entry])


def _get_append_cost(entry: PendingEntry) -> int:
    return len(entry.payload) + _WRITE_COST * (2 + len(entry.owners) // 8)


def decode_flags(flags: bytes) -> list[bool]:
    return [flag == ord("1") for flag in flags]


class LogStream:
    """One log. Each of its methods raises StoreError if a command fails."""

    def __init__(self, client: RedisClient, keys: KeyNames, name: str, settings: StoreSettings) -> None:
        self._client, self._settings = client, settings
        self._keys = [keys.build_key(name, part) for part in ("log", "counts", "owners", "marks", "index_tasks")]
        self._staging = BatchStaging(client, keys, name, self._keys)

    async def append(self, entries: Sequence[tuple[int | None, bytes]]) -> None:
        """Append entries without deduplication.

        Args:
            entries: For each entry, the node key of the user who owns it or None, and its payload.
        """
        await self.append_entries(
            [PendingEntry(b"" if user is None else pack_key(user), b"", data) for user, data in entries]
        )

    async def append_entries(self, entries: Sequence[PendingEntry]) -> tuple[list[bool], int]:
        """Append `entries` atomically, skipping those whose `dedup_key` is in the log.

        Returns:
            Whether each entry was new, and an upper bound on their positions.
        """
        is_small = sum(map(_get_append_cost, entries)) <= _MAX_UNSTAGED_COST
        if is_small and (result := await self._append_chunk(_pack_chunk(entries))):
            return decode_flags(result.flags), result.last
        chunks = list(pack_chunks(entries)) or [b""]
        owners = b"".join(entry.owners for entry in entries)
        flags, last = await self._staging.append_batch(chunks, owners)
        return decode_flags(flags), last

    async def _append_chunk(self, chunk: bytes) -> AppendResult | None:
        """Returns None, without appending, while a committed batch is waiting to be drained."""
        reply = await self._client.write(build_log_script("append", [*self._keys, self._staging.queue_key], chunk))
        if reply is None:
            return None
        flags, last, log_bytes, has_index_tasks = reply
        while has_index_tasks:
            has_index_tasks, _ = await self._run_accounting_step(measure=False)
        return AppendResult(flags, last, log_bytes)

    async def _run_accounting_step(self, measure: bool) -> tuple[int, int]:
        """Run one step of `lua/account.lua`, without a WAIT. Returns 1 if more are needed, and the log's bytes."""
        has_more, log_bytes = await self._client.read(build_log_script("account", self._keys, int(measure)))
        return has_more, log_bytes

    async def _run_removal_step(
        self, owner: bytes = b"", until: int = MAX_LOG_POSITION, target_bytes: int = -1
    ) -> RemovalResult:
        """Run one step of `lua/remove.lua`. Only an erasure waits for replicas, so trims go on without them."""
        send = self._client.write if owner else self._client.read
        return RemovalResult(*await send(build_log_script("remove", self._keys, owner, until, target_bytes)))

    async def finish_batches(self) -> None:
        """Append the rest of each batch whose writer stopped after its commit, and delete abandoned staging."""
        await self._staging.finish_batches()

    async def read_page(self, after: int, until: int = MAX_LOG_POSITION, count: int = LOG_PAGE_SIZE) -> list[LogEntry]:
        """Read the first `count` entries with `after < position <= until`.

        Returns:
            The entries, in order. Fewer than `count` means that the range has no more.
        """
        entries: list[LogEntry] = []
        has_more = True
        while has_more and after < until and len(entries) < count:
            max_entries = min(count - len(entries), _MAX_READ_ENTRIES)
            has_more, *fields = await self._client.read(
                build_log_script("read_page", self._keys[:1], after + 1, until, max_entries)
            )
            entries += map(LogEntry, map(int, fields[::2]), fields[1::2])
            after = entries[-1].position if entries else until
        return entries

    async def scan(self, after: int = 0, until: int = MAX_LOG_POSITION) -> AsyncIterator[LogEntry]:
        """Yield all entries with `after < position <= until`, in order."""
        while entries := await self.read_page(after, until):
            for entry in entries:
                yield entry
            after = entries[-1].position

    async def read_extent(self) -> LogExtent:
        """Read the log's counters and the server's time."""
        return LogExtent(*map(int, await self._client.read(build_script_command("read_extent", self._keys[:2]))))

    async def read_backlog(self, after: int) -> tuple[float, int]:
        """Measure the entries after the position `after`.

        Returns:
            The age in seconds of the oldest of them, and their number.
        """
        entries = await self._client.read(build_command("XRANGE", self._keys[0], after + 1, "+", "COUNT", 1))
        extent = await self.read_extent()
        if not entries:
            return 0.0, 0
        [(entry_id, fields)] = entries
        position = int(entry_id.removesuffix(b"-0"))
        sequence_number = int(fields[-1])  # The field "n", which is the last one that `append_chunk` writes.
        return max(0, extent.now - position) / 1e6, min(extent.length, extent.appended - sequence_number + 1)

    async def erase_user(self, user: int, until: int = MAX_LOG_POSITION) -> None:
        """Remove the entries that a user owns, and discard the uncommitted batches that have one.

        Args:
            user: The user's node key.
            until: The last position to remove.
        """
        await self._staging.discard_uncommitted(pack_key(user))
        while (await self._run_removal_step(pack_key(user), until)).has_more:
            pass

    async def read_expired(self, until: int = MAX_LOG_POSITION) -> list[LogEntry]:
        """Read a page of the oldest entries, up to `until`, that exceed `log_entries` or `log_days`."""
        extent = await self.read_extent()
        excess = extent.length - self._settings.log_entries
        if excess > 0:
            entries = await self.read_page(0, until, min(excess, LOG_PAGE_SIZE))
            # If another worker trimmed in between, these are no longer the excess.
            new_extent = await self.read_extent()
            return entries if new_extent.appended - new_extent.length == extent.appended - extent.length else []
        return await self.read_page(0, min(until, extent.now - int(self._settings.log_days * DAY * 1000)))

    async def drop_until(self, until: int) -> None:
        """Remove all entries up to and including the position `until`."""
        while (await self._run_removal_step(until=until)).has_more:
            pass
