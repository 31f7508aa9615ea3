"""The workers of all replicas, and the last write barrier that each has acknowledged.

A writer creates a barrier after its commit. A worker acknowledges a barrier once it has completed a poll that started
after it read the barrier, so its cache and its hidden set then reflect the write.
"""

import os

from agcn_service.store.client.client import RedisClient, build_command, build_script_command
from agcn_service.store.layout import KeyNames

EXPIRY_TICKS = 5  # A tick is about a second in which the store received a heartbeat from any worker.
_WORKER_PREFIX = b"worker:"


class WorkerRegistry:
    def __init__(self, client: RedisClient, keys: KeyNames) -> None:
        self._client, self._key = client, keys.build_key("events", "workers")
        self._field = _WORKER_PREFIX + os.urandom(8).hex().encode()

    async def create_barrier(self) -> int:
        """Create a barrier that is greater than all earlier ones, and return it."""
        return int(await self._client.write(build_script_command("workers", [self._key], "barrier")))

    async def read_barrier(self) -> int:
        """Return the newest barrier, or 0 if there is none."""
        return int(await self._client.read(build_command("HGET", self._key, "barrier")) or 0)

    async def count_pending_workers(self, barrier: int) -> int:
        """Return how many registered workers have not acknowledged `barrier`."""
        fields = await self._client.read(build_command("HGETALL", self._key))
        pairs = zip(fields[::2], fields[1::2], strict=True)
        return sum(int(value.split()[0]) < barrier for name, value in pairs if name.startswith(_WORKER_PREFIX))

    async def send_heartbeat(self, acknowledged_barrier: int) -> None:
        """Register this worker, or renew its registration."""
        arguments = "heartbeat", self._field, acknowledged_barrier, EXPIRY_TICKS
        await self._client.write(build_script_command("workers", [self._key], *arguments))

    async def deregister_worker(self) -> None:
        """Remove this worker's registration, so that no writer waits for it."""
        await self._client.write(build_command("HDEL", self._key, self._field))
