"""A worker's cache of item index entries."""

import itertools
from collections import ChainMap
from collections.abc import AsyncGenerator

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.errors import AgcnError
from agcn_core.item_index.serialization import (
    CATALOGUE_PAGE_SIZE,
    EMPTY_INDEX_ENTRY,
    get_catalogue_page_key,
    read_member_keys,
    validate_index_entry,
)
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.shared_reads import SharedReads, wait_for_results
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import ITEM_INDEX_TABLE

_ENTRY_OVERHEAD_BYTES = 150  # Python's memory for a cached entry, excluding its content.


class ItemIndexCache:
    """Only a load changes an entry, so entries are cached until the next generation or until `max_bytes` is passed."""

    def __init__(self, graph_cache: GraphCache, max_bytes: int) -> None:
        self._graph_cache = graph_cache
        self._max_bytes = max_bytes
        self._entries: dict[int, bytes] = {}
        self._byte_count = 0
        self._generation = graph_cache.generation
        self._shared_reads = SharedReads(self._fill_cache)

    def get_cached_entries(self, keys: Int64Array) -> list[bytes]:
        """Return the entry of each of `keys` without reading from the store, or EMPTY_INDEX_ENTRY for a miss."""
        entries = self._get_valid_entries()
        return [entries.get(key, EMPTY_INDEX_ENTRY) for key in keys.tolist()]

    async def read_entries(self, keys: Int64Array) -> list[bytes]:
        """Return index entries, reading the cache misses from the store.

        Args:
            keys: Item keys or catalogue page keys.

        Returns:
            One entry per key, which is EMPTY_INDEX_ENTRY if the store has none.

        Raises:
            StoreError: If the read fails, the circuit breaker is open or an entry is corrupt.
        """
        cached_entries = self._get_valid_entries()
        requested_keys = keys.tolist()
        if all(key in cached_entries for key in requested_keys):
            return [cached_entries[key] for key in requested_keys]
        self._graph_cache.circuit_breaker.raise_if_open()
        tasks = await self._shared_reads.submit(lambda: {key for key in requested_keys if key not in cached_entries})
        # The tasks' results are used directly, because the cache may have been dropped meanwhile.
        entries = ChainMap(cached_entries, *await wait_for_results(tasks))
        return [entries[key] for key in requested_keys]

    async def iterate_catalogue(self, node_type: str) -> AsyncGenerator[Int64Array, None]:
        """Yield the keys of all nodes of `node_type` as of the last load, a page at a time, most active first."""
        for page_number in itertools.count():
            [page] = await self.read_entries(np.array([get_catalogue_page_key(node_type, page_number)]))
            keys = read_member_keys(page)
            yield keys
            if len(keys) < CATALOGUE_PAGE_SIZE:
                return

    def _get_valid_entries(self) -> dict[int, bytes]:
        """Return the cached entries, after dropping all of them if the generation changed or the cache is full."""
        is_outdated = self._generation != self._graph_cache.generation
        if is_outdated:
            self._shared_reads.stop_sharing(None)
        if is_outdated or self._byte_count > self._max_bytes:
            self._entries = {}
            self._byte_count = 0
            self._generation = self._graph_cache.generation
        return self._entries

    async def _fill_cache(self, keys: list[int]) -> dict[int, bytes]:
        generation = self._graph_cache.generation
        entries = dict(zip(keys, await self._read_from_store(keys), strict=True))
        if generation == self._graph_cache.generation:
            self._get_valid_entries().update(entries)
            self._byte_count += sum(map(len, entries.values())) + _ENTRY_OVERHEAD_BYTES * len(entries)
        return entries

    async def _read_from_store(self, keys: list[int]) -> list[bytes]:
        entries, _ = await self._graph_cache.bulk_reader.read_stored(np.array(keys, np.int64), ITEM_INDEX_TABLE)
        try:
            return [validate_index_entry(entry) for entry in entries]
        except AgcnError as error:
            raise StoreError(str(error)) from None
