"""The stored tombstones, which decide which file rows of a deleted node are dropped."""

import struct
from collections.abc import Iterable, Mapping

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.records import read_record_rows
from agcn_core.graph.tombstones import MAX_CLOCK_SKEW_MS, Tombstone, Tombstones
from agcn_core.timestamps import HOUR, get_wall_time
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.layout import Generation, KeyNames, Override, read_overrides, scan_set

_FUTURE_ROW = struct.Struct("<qq")  # A node key and a time.
_PAGE_SIZE = 1000
_MAX_UTC_OFFSET_MS = 14 * HOUR
_MIN_LEADING_ROWS = 100  # Fewer future-dated rows are taken for typing errors, and not for a clock's offset.


def estimate_clock_lead(times: Int64Array) -> int:
    """Return how far the files' clock is ahead, in whole hours as milliseconds, as when local times are read as UTC.

    Args:
        times: The times of the newest rows of the files.
    """
    leads = times - get_wall_time()
    leads = leads[(leads > 0) & (leads <= _MAX_UTC_OFFSET_MS)]
    return int(-(-leads.max() // HOUR) * HOUR) if len(leads) >= _MIN_LEADING_ROWS else 0


async def prepare_tombstone(
    client: RedisClient, keys: KeyNames, generation: Generation, key: int, record: bytes | None
) -> int:
    """Store the times of a node's future-dated edges, before its deletion is logged.

    Returns:
        The time up to which loads drop all file rows of the node.
    """
    now = get_wall_time()
    times = np.sort(read_record_rows(generation.schema, record)["stamp"] >> 8) if record else np.empty(0, np.int64)
    clock_lead = int(await client.read(build_command("HGET", generation.progress_key, "clock_lead")) or 0)
    cutoff = int(times[times <= now + MAX_CLOCK_SKEW_MS].max(initial=now + clock_lead))
    if len(times) >= generation.metadata.cap:  # The edges that the cap removed are no newer than this one.
        cutoff = max(cutoff, int(times[-generation.metadata.cap]))
    await store_future_rows(client, keys, {(key, time) for time in times[times > cutoff].tolist()})
    return cutoff


async def store_future_rows(client: RedisClient, keys: KeyNames, rows: Iterable[tuple[int, int]]) -> None:
    """Record the node keys and times of rows that are deleted, although they are dated after the deletion."""
    members = [_FUTURE_ROW.pack(*row) for row in rows]
    for start in range(0, len(members), _PAGE_SIZE):
        await client.write(build_command("SADD", keys.future_rows, *members[start : start + _PAGE_SIZE]))


async def read_tombstones(
    client: RedisClient, keys: KeyNames, overrides: Mapping[int, Override] | None = None
) -> Tombstones:
    """Return the tombstones of the store. `overrides` is the result of `read_overrides`, if the caller has it."""
    overrides = await read_overrides(client, keys) if overrides is None else overrides
    tombstones = {
        key: Tombstone(int(fields["deleted_at"]), int(fields["deleted_position"]))
        for key, fields in overrides.items()
        if "deleted_at" in fields
    }
    return Tombstones(tombstones, map(_FUTURE_ROW.unpack, await scan_set(client, keys.future_rows)))
