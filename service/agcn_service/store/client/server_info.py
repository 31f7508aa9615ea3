"""What INFO reports about the store's servers."""

import re

from agcn_service.store.client.client import RedisClient
from agcn_service.store.errors import StoreError


async def read_memory(client: RedisClient, key: bytes) -> tuple[int, int]:
    """Return the bytes that count towards maxmemory on the shard of `key`, and maxmemory, which is 0 for no limit."""
    fields = dict(re.findall(rb"(\w+):(\d+)\r", await client.read((key, ("INFO", "memory")))))
    used_bytes = int(fields.get(b"used_memory", 0)) - int(fields.get(b"mem_not_counted_for_evict", 0))
    return used_bytes, int(fields.get(b"maxmemory", 0))


async def read_history_ids(client: RedisClient) -> set[tuple[str, str]] | None:
    """Return each primary's run_id and master_replid, or None if one is unknown.

    A restart changes the first and a promotion the second, so equal sets mean that no write was lost in between.
    """
    history_ids = set()
    try:
        for address in client.list_primaries():
            fields = await client.read_info(address, "server", "replication")
            history_ids.add((fields["run_id"], fields["master_replid"]))
    except (StoreError, KeyError):
        return None
    return history_ids
