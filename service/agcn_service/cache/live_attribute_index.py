"""A worker's attribute index, which follows loads and the updates of nodes."""

import asyncio

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import count_content_words, get_row_dtype
from agcn_core.graph.schema import Schema
from agcn_core.retrieval.attribute_index import AttributeIndex
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.shared_reads import retrieve_exception
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import ITEM_TYPE
from agcn_service.store.reader.graph_reader import Changes

REFRESH_INTERVAL_SECONDS = 0.2
_KEYS_PER_READ = 128
_CONFIRMATION_TIMEOUT_SECONDS = 1.0


class LiveAttributeIndex:
    """`index` is empty until the first `refresh`. After a load, the previous one serves until the next is built."""

    def __init__(self, graph_cache: GraphCache) -> None:
        self._graph_cache = graph_cache
        self._index = AttributeIndex(graph_cache.records.schema)
        self._generation: int | None = None
        self._changed_keys: set[int] | None = None  # None if the feed had a gap.
        self._shown_keys: set[int] = set()
        self._lock = asyncio.Lock()
        graph_cache.observers.append(self._note_changes)

    @property
    def index(self) -> AttributeIndex:
        if self._index.schema is not self._graph_cache.records.schema:
            self._index = AttributeIndex(self._graph_cache.records.schema)
        return self._index

    def _note_changes(self, changes: Changes) -> None:
        if changes.keys is None:
            self._changed_keys = None
        elif self._changed_keys is not None:
            self._changed_keys.update(changes.keys.tolist())

    async def sync(self) -> None:
        """Poll the store, and wait briefly until its changes are indexed. Raises StoreError if the poll fails."""
        await self._graph_cache.sync()
        task = asyncio.create_task(self.refresh())
        task.add_done_callback(retrieve_exception)
        await asyncio.wait([task], timeout=_CONFIRMATION_TIMEOUT_SECONDS)

    async def refresh(self) -> None:
        """Index the current generation, and the nodes that changed since the last call.

        Raises:
            StoreError: If a read fails. The next call then reads all changes since the load.
        """
        graph_cache = self._graph_cache
        async with self._lock:
            generation, schema, index = graph_cache.generation, graph_cache.records.schema, self.index
            if ITEM_TYPE not in schema.types or (generation == self._generation and self._changed_keys == set()):
                return
            graph_cache.circuit_breaker.raise_if_open()
            changed_keys, self._changed_keys = self._changed_keys, set()
            try:
                if generation != self._generation:
                    index = await asyncio.to_thread(AttributeIndex, schema, await graph_cache.store.read_item_pages())
                if generation != self._generation or changed_keys is None:
                    changed_keys = set((await graph_cache.store.read_changed_items()).tolist())
                keys = np.fromiter(changed_keys, np.int64)
                items = await self._read_items(schema, keys)
                index.apply_changes(keys, await asyncio.to_thread(index.prepare_changes, keys, items))
            except BaseException:
                self._changed_keys = None
                raise
            self._index, self._generation = index, generation

    async def _read_items(self, schema: Schema, keys: Int64Array) -> ItemAttributes:
        """Read the visible items among `keys`. They bypass the record cache, which a bulk update would flush."""
        parts = [ItemAttributes.from_page(schema, b"")]
        for start in range(0, len(keys), _KEYS_PER_READ):
            chunk = keys[start : start + _KEYS_PER_READ]
            records = [record or b"" for record in (await self._graph_cache.bulk_reader.read_stored(chunk)).values]
            if schema is not self._graph_cache.records.schema:
                raise StoreError("The graph was replaced while its items were indexed.")
            row_count = sum(map(len, records)) // get_row_dtype(schema).itemsize
            cache = RecordCache(
                schema, len(chunk), row_count + sum(count_content_words(schema, record) for record in records)
            )
            cache.put_records(chunk, records)
            slots = find_slots(cache.graph, np.fromiter(cache.ids, np.int64))
            nodes = cache.graph.nodes[slots]
            is_visible_item = (nodes["type"] == schema.types.index(ITEM_TYPE)) & ~nodes["hidden"]
            parts.append(ItemAttributes.from_graph(schema, cache.graph, slots[is_visible_item]))
        return ItemAttributes.concatenate(parts)

    def add_impressions(self, keys: Int64Array) -> None:
        """Count that these new items were returned."""
        self.index.add_impressions(keys)
        self._shown_keys.update(keys.tolist())

    async def flush_impressions(self) -> int:
        """Report the items of `add_impressions` to the store, and return how many were shown for the first time."""
        keys, self._shown_keys = self._shown_keys, set()
        try:
            return await self._graph_cache.store.record_first_impressions([*keys])
        except StoreError:
            self._shown_keys |= keys
            raise
