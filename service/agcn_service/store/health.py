"""Whether the store accepts writes, and keeps them across a restart."""

import asyncio
import time

from agcn_core.config.root import StoreSettings
from agcn_service.store.client.client import RedisClient, build_script_command
from agcn_service.store.client.connection_pool import format_address
from agcn_service.store.client.locks import FailFastLock
from agcn_service.store.errors import StoreError, WriteRefusedError
from agcn_service.store.layout import KeyNames

_DURABILITY_TTL_SECONDS = 1.0
_PROBE_TAG_COUNT = 256  # One hash tag in each range of 64 slots, so that every shard of a cluster has some.


class WriteHealth:
    def __init__(self, client: RedisClient, keys: KeyNames, settings: StoreSettings) -> None:
        self._client, self._settings = client, settings
        self.failure: str | None = None  # Why the last `probe_writes` failed.
        # No generation has the number 0, so these keys are unused.
        prefixes = keys.build_partition_prefixes(0, _PROBE_TAG_COUNT if client.cluster else 1)
        self._probe_keys = [*(prefix + b"probe" for prefix in prefixes), keys.build_key("events", "probe")]
        self._refresh_lock = FailFastLock()
        self._durability_failure: str | None = None
        self._durability_expiry = 0.0

    async def check_durability(self, refresh: bool = False) -> None:
        """Check that writes survive a restart of the server, unless `store.durable` is false.

        Args:
            refresh: Read INFO even if the cached result is less than a second old.

        Raises:
            WriteRefusedError: If a primary shows neither an append-only file nor a replica.
            StoreError: If a primary is unreachable.
        """
        if not self._settings.durable:
            return
        if refresh:
            await self._refresh_durability()
        elif time.monotonic() >= self._durability_expiry:
            async with self._refresh_lock:
                if time.monotonic() >= self._durability_expiry:
                    await self._refresh_durability()
        if self._durability_failure is not None:
            raise WriteRefusedError(self._durability_failure)

    async def _refresh_durability(self) -> None:
        addresses = self._client.list_primaries()
        infos = await asyncio.gather(
            *(self._client.read_info(address, "persistence", "replication") for address in addresses)
        )
        if any(info.get("loading") == "1" for info in infos):  # `aof_enabled` is 0 while the file is being read.
            raise StoreError("The store is loading its data after a restart.")
        self._durability_expiry = time.monotonic() + _DURABILITY_TTL_SECONDS
        self._durability_failure = None
        for address, info in zip(addresses, infos, strict=True):
            if (info.get("role"), info.get("aof_enabled"), info.get("connected_slaves")) == ("master", "0", "0"):
                self._durability_failure = (
                    f"The store at {format_address(address)} has no append-only file and no replica, so a restart "
                    "would lose this write. Set `appendonly yes` on the server, add a replica, or accept the loss "
                    "with `store.durable: false`."
                )

    async def probe_writes(self) -> None:
        """Try a write on every shard, and set `failure` to the cause if one fails, else to None."""
        try:
            await self.check_durability(refresh=True)
            probes = [build_script_command("probe", [key]) for key in self._client.select_shard_keys(self._probe_keys)]
            await self._client.execute_many(probes, write=True)
        except StoreError as error:
            self.failure = str(error)
            raise
        self.failure = None
