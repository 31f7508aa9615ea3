"""The lifecycle of a generation: one load at a time builds it, activates it, and frees its predecessors."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from agcn_service.store.client.client import Command, build_command, build_script_command
from agcn_service.store.client.connection_pool import format_address
from agcn_service.store.errors import StoreError
from agcn_service.store.log.store_logs import StoreLogs

LEASE_MS = 5000
_SCAN_COUNT = 200  # Keys that one UNLINK frees. It frees strings synchronously.


async def _read_info_values(logs: StoreLogs, section: str, field: str) -> set[str]:
    """Return the distinct values of an INFO field on all primaries."""
    values = set()
    for address in logs.client.list_primaries():
        if not (fields := await logs.client.read_info(address, section)):
            raise StoreError(f"The store at {format_address(address)} rejected INFO {section}, which a load needs.")
        values.add(fields.get(field, ""))
    return values


async def validate_eviction_policy(logs: StoreLogs) -> None:
    """Raise StoreError if a primary's maxmemory-policy can evict keys that have no expiry."""
    for policy in await _read_info_values(logs, "memory", "maxmemory_policy"):
        if policy.startswith("allkeys"):
            raise StoreError(f"The store's maxmemory-policy {policy} could drop parts of the graph. Set noeviction.")


async def read_run_ids(logs: StoreLogs) -> set[str]:
    """Return the primaries' run ids. A restart or a failover changes them, and may lose records without an error."""
    return await _read_info_values(logs, "server", "run_id")


def _build_lease_command(logs: StoreLogs, *arguments: Any) -> Command:
    return build_script_command("lease", [logs.keys.state, logs.keys.generations], *arguments)


@asynccontextmanager
async def create_generation(logs: StoreLogs) -> AsyncIterator[int]:
    """Hold the load lease, and yield the new generation's number. Unused generations are freed on entry and exit."""
    number = await _acquire_lease(logs)
    renewal = asyncio.create_task(_renew_lease(logs, number))
    try:
        await _free_unused_generations(logs, number, include_own=False)
        yield number
    finally:
        with suppress(StoreError):  # The next load frees the remaining keys.
            await _free_unused_generations(logs, number, include_own=True)
        renewal.cancel()
        with suppress(StoreError):
            await logs.client.write(_build_lease_command(logs, "release", number))


async def _acquire_lease(logs: StoreLogs) -> int:
    """Wait for the lease of a killed load to expire. Raises StoreError if it is renewed, since that load is running."""
    first_expiry = None
    while True:
        number, expiry = await logs.client.write(
            _build_lease_command(logs, "acquire", LEASE_MS, logs.settings.partitions)
        )
        if number:
            return int(number)
        first_expiry = first_expiry or expiry
        if expiry != first_expiry:
            raise StoreError("Another load is running on this store. Wait for it to end.")
        await asyncio.sleep(0.1)


async def _renew_lease(logs: StoreLogs, number: int) -> None:
    while True:
        await asyncio.sleep(LEASE_MS / 10_000)
        with suppress(StoreError):
            await logs.client.write(_build_lease_command(logs, "renew", number, LEASE_MS))


async def activate_generation(logs: StoreLogs, number: int, run_ids: set[str]) -> None:
    """Make the generation `number` current, unless the lease was lost or the servers no longer have `run_ids`."""
    if await read_run_ids(logs) != run_ids:
        raise StoreError("A server of the store restarted or was replaced during the load. Run it again.")
    if not await logs.client.write(_build_lease_command(logs, "activate", number)):
        raise StoreError("This load stalled, and another one took over.")


async def _free_unused_generations(logs: StoreLogs, own_number: int, include_own: bool) -> None:
    fields = list(map(int, await logs.client.read(build_command("HGETALL", logs.keys.generations))))
    unused = {
        number: partition_count
        for number, partition_count in zip(fields[::2], fields[1::2], strict=True)
        if number < own_number
    }
    if include_own:  # Even if it is unlisted: a successor may have removed a stalled load that then wrote more.
        unused[own_number] = logs.settings.partitions
    # On the connection for writes, so that a switch that was interrupted comes first.
    current_number = int(await logs.client.write(build_command("HGET", logs.keys.state, "generation")) or 0)
    unused.pop(current_number, None)
    for number, partition_count in unused.items():
        await _free_generation(logs, number, partition_count)


async def _free_generation(logs: StoreLogs, number: int, partition_count: int) -> None:
    client, keys = logs.client, logs.keys
    # Readers and writers check these keys, so they switch generations before any record is missing.
    await _unlink_keys(logs, [keys.build_progress_key(number), *keys.build_partition_prefixes(number, partition_count)])
    for address in client.list_primaries():
        cursor = None
        while cursor != b"0":
            cursor, redis_keys = await client.send_to_server(
                address, "SCAN", cursor or 0, "MATCH", keys.build_generation_prefix(number) + b"*", "COUNT", _SCAN_COUNT
            )
            await _unlink_keys(logs, redis_keys)
    await client.write(build_command("HDEL", keys.generations, number))


async def _unlink_keys(logs: StoreLogs, redis_keys: Iterable[bytes]) -> None:
    keys_by_tag: dict[bytes, list[bytes]] = {}
    for key in redis_keys:
        keys_by_tag.setdefault(key.partition(b"}")[0], []).append(key)
    await logs.client.execute_many([build_command("UNLINK", *group) for group in keys_by_tag.values()], write=True)
