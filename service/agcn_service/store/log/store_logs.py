"""The event log and the impression log of one store."""

from collections.abc import Sequence
from functools import partial

from agcn_core.config.root import StoreSettings
from agcn_service.store.client.client import Command, RedisClient
from agcn_service.store.layout import KeyNames
from agcn_service.store.log.impression_log import ImpressionLog
from agcn_service.store.log.streams import LogStream


class StoreLogs:
    """The client, the key names and the two logs, all of which outlive generations."""

    def __init__(self, client: RedisClient, settings: StoreSettings) -> None:
        self.client, self.settings, self.keys = client, settings, KeyNames(settings.prefix)
        self.events = LogStream(client, self.keys, "events", settings)
        self.impressions = ImpressionLog(client, self.keys, settings)

    async def write_evicting(self, commands: Sequence[Command]) -> None:
        """Run idempotent `commands`. If the store is full, drop impressions and run all of them again."""
        await self.impressions.retry_when_full(partial(self.client.execute_many, commands, write=True))
