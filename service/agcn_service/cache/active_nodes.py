"""Ids of recently active nodes, as example sources for `/v1/scenarios` and as input for `agcn bench`."""

import numpy as np

from agcn_core.graph.adjacency import NOT_FOUND, find_slots
from agcn_service.cache.graph_cache import GraphCache


async def find_active_ids(graph_cache: GraphCache, node_type: str, max_count: int) -> list[str]:
    """Find active nodes through the first edge type that has an endpoint of `node_type`.

    Args:
        graph_cache: A synchronised cache.
        node_type: The type of the nodes to find.
        max_count: The maximum number of ids.

    Returns:
        The ids of that edge type's trending targets or, if `node_type` is only its source type, of the source of each
        one's newest edge. Hidden and deleted nodes are omitted.

    Raises:
        StoreError: If a read fails or the circuit breaker is open.
    """
    for edge_type, edge in enumerate(graph_cache.records.schema.edges):
        if node_type not in (edge.source, edge.target):
            continue
        trending_keys, _ = graph_cache.get_trending(edge_type)
        keys = trending_keys[:max_count].copy()
        await graph_cache.fetch_records(keys)
        if edge.target != node_type:
            graph = graph_cache.graph
            slots = find_slots(graph, keys)
            nodes = graph.nodes[slots[slots != NOT_FOUND]]
            newest_rows = nodes["end"][nodes["end"] > nodes["start"]] - 1
            incoming_rows = newest_rows[graph.row_type[newest_rows] == 2 * edge_type + 1]
            keys = np.unique(graph.neighbour[incoming_rows])
            await graph_cache.fetch_records(keys)
        ids = graph_cache.records.ids
        return [ids[key] for key in keys.tolist() if key in ids and key not in graph_cache.hidden_keys]
    return []
