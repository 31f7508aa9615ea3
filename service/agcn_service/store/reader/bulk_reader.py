"""Reads of many records on a dedicated connection, where a multi-megabyte reply delays no poll and no small read."""

from agcn_core.arrays import Int64Array
from agcn_service.store.client.client import RedisClient
from agcn_service.store.layout import RECORD_TABLE, Generation
from agcn_service.store.reader.graph_reader import GraphReader, StoredValues, fetch_values


class BulkReader:
    """Reads the generation that `reader` last polled, through `client`."""

    def __init__(self, reader: GraphReader, client: RedisClient) -> None:
        self._reader, self._client = reader, client
        self._generation: Generation | None = None

    async def read_stored(self, keys: Int64Array, table: bytes = RECORD_TABLE) -> StoredValues:
        """Do the same as `GraphReader.read_stored`, and delegate to it if the generation is replaced meanwhile."""
        if (metadata := self._reader.metadata) is not None:
            if self._generation is None or self._generation.metadata is not metadata:
                self._generation = Generation(self._reader.keys, metadata)
            values = await fetch_values(self._client, self._generation, keys.tolist(), table)
            if values is not None and self._reader.metadata is metadata:
                return values
        return await self._reader.read_stored(keys, table)
