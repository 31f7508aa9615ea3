"""Reading the most active items into a cold record cache, which costs far less than a miss in each request."""

import asyncio
from contextlib import aclosing, suppress

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph, find_slots
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.store.errors import StoreError

_MAX_CACHE_SHARE = 0.5  # The rest is for the records that requests need.
_TIMEOUT_SECONDS = 2.0
_ROWS_PER_READ = 16_384  # A request may wait for one such read.


def _count_rows(graph: Graph, keys: Int64Array) -> int:
    slots = find_slots(graph, keys)
    nodes = graph.nodes[slots[slots != NOT_FOUND]]
    return int(np.sum(nodes["end"] - nodes["start"]))


async def preload_items(graph_cache: GraphCache) -> None:
    """Cache items in the order of their degree at the last load. A slow or failing store ends this without an error."""
    graph_cache.was_reset.clear()
    graph = graph_cache.graph
    free_slot_count, free_row_count = _MAX_CACHE_SHARE * len(graph.nodes), _MAX_CACHE_SHARE * len(graph.time)
    pages, read_size = ItemIndexCache(graph_cache, max_bytes=0).iterate_catalogue("item"), 4
    with suppress(StoreError, TimeoutError, MemoryError):
        async with asyncio.timeout(_TIMEOUT_SECONDS), aclosing(pages):
            async for page in pages:
                while len(page):
                    if min(free_slot_count, free_row_count) <= 0:
                        return
                    keys, page = page[:read_size], page[read_size:]
                    await graph_cache.fetch_records(keys, is_counted=False)
                    row_count = _count_rows(graph, keys)
                    free_slot_count, free_row_count = free_slot_count - len(keys), free_row_count - row_count
                    read_size = 1 + int(min(_ROWS_PER_READ, free_row_count) * len(keys) / (row_count + 1))


async def preload_after_resets(graph_cache: GraphCache) -> None:
    """Call `preload_items` after each load and each restart of the store, until cancelled."""
    while await graph_cache.was_reset.wait():
        await preload_items(graph_cache)
