"""The `recent` items of a u2i request, as the newest edges of a visitor or of the source."""

import time

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import AdjacencyRows
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.graph.history import NULL_KEY
from agcn_core.graph.records import pack_empty_records, pack_rows, read_record_rows
from agcn_core.timestamps import MINUTE, NO_TIMESTAMP
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.errors import ScoringUnavailableError
from agcn_service.ranking.context import RequestContext

_RECENT_ITEM_GAP_MS = 5 * MINUTE  # The assumed time between two items, unless the source has a newer edge.


async def attach_recent_items(graph_cache: GraphCache, context: RequestContext) -> None:
    """Make the context's source a local record: that of `request.source`, if there is one, with `request.recent`.

    The caller must release the record.

    Raises:
        StoreError: If the source's record cannot be read.
        ScoringUnavailableError: If the store has another schema.
    """
    request, record = context.request, None
    context.source_alias = hash_node_id("user", request.source) if request.source else NULL_KEY
    if request.source:
        graph_cache.circuit_breaker.raise_if_open()
        start_time = time.perf_counter()
        try:
            [record] = await graph_cache.store.read(np.array([context.source_alias], np.int64))
        finally:
            context.timings.store += time.perf_counter() - start_time
    if context.schema is not graph_cache.records.schema:
        raise ScoringUnavailableError("model")
    context.is_source_known = record is not None
    record = record or pack_empty_records(context.schema, "user", [""])[0]
    context.source_key = graph_cache.add_local_record(record + _pack_recent_rows(context, record))


def _pack_recent_rows(context: RequestContext, record: bytes) -> bytes:
    """Return an edge of the predicted type to each item. With times, all are later than those of `record`."""
    schema, edge_type = context.schema, context.scenario.edge_type or 0
    item_keys = hash_node_ids("item", context.request.recent or ())
    row_count = len(item_keys)
    timestamps: Int64Array = np.full(row_count, NO_TIMESTAMP)
    if schema.edges[edge_type].timed:
        ages = context.graph_time - (read_record_rows(schema, record)["stamp"] >> 8)
        gap = max(1, ages[ages > 0].min(initial=_RECENT_ITEM_GAP_MS * (row_count + 1)) // (row_count + 1))
        timestamps = context.graph_time - gap * np.arange(1, row_count + 1)
    row_types = np.full(row_count, 2 * edge_type, np.uint8)
    attribute_values = np.zeros((row_count, len(schema.edge_attributes)), np.int32)
    # The first column is the rows' owner, which is not packed.
    return pack_rows(schema, AdjacencyRows(item_keys, timestamps, item_keys, row_types, attribute_values)).tobytes()
