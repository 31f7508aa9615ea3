"""The catalogues that an engine scores whole, for recommend."""

import asyncio

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.cache.shared_reads import retrieve_exception

MAX_CATALOGUE_SIZE = 250_000


class Catalogues:
    """The keys of all nodes of a type, as of the last load. A catalogue is read, with its records, on first use."""

    def __init__(self, graph_cache: GraphCache) -> None:
        self._graph_cache = graph_cache
        self._pages = ItemIndexCache(graph_cache, max_bytes=0)
        self._generation = graph_cache.generation
        self._tasks: dict[str, asyncio.Task[Int64Array | None]] = {}

    def load_keys(self, node_type: str) -> asyncio.Future[Int64Array | None]:
        """Return a future of the sorted keys, or of None if they are too many, or their records exceed the cache."""
        if self._generation != self._graph_cache.generation:
            self._generation, self._tasks = self._graph_cache.generation, {}
        task = self._tasks.get(node_type)
        if task is None or (task.done() and task.exception()):
            task = self._tasks[node_type] = asyncio.create_task(self._read_catalogue(node_type))
            task.add_done_callback(retrieve_exception)
        return asyncio.shield(task)

    async def _read_catalogue(self, node_type: str) -> Int64Array | None:
        pages: list[Int64Array] = []
        key_count = 0
        async for page in self._pages.iterate_catalogue(node_type):
            pages.append(page)
            key_count += len(page)
            if key_count > MAX_CATALOGUE_SIZE:
                return None
        for page in pages:
            await self._graph_cache.fetch_records(page)
        keys = np.sort(np.concatenate(pages))
        return None if len(self._graph_cache.records.find_missing(keys, stale=False)) else keys
