"""An item's stored triangles, with the ids of their corners."""

from agcn_core.errors import FieldError
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.item_index.serialization import read_member_keys, read_triangles
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.schemas import Triangle


async def read_item_triangles(
    graph_cache: GraphCache, item_index_cache: ItemIndexCache, order_count: int, item_id: str, order: int | None
) -> list[Triangle]:
    """Read the triangles that the last load stored for an item.

    Args:
        graph_cache: The source of the corners' ids and of the hidden set.
        item_index_cache: The source of the item's index entry.
        order_count: The value of `triangles.orders`.
        item_id: The item. An unknown item has no triangles.
        order: The only order to return, or None for all orders.

    Returns:
        The triangles that have no hidden or deleted corner.

    Raises:
        FieldError: If `order` is not in the range 0 to `order_count` - 1.
        StoreError: If a read fails or the circuit breaker is open.
    """
    if order is not None and not 0 <= order < order_count:
        raise FieldError("order", f"must be from 0 to {order_count - 1}, since triangles.orders is {order_count}")
    item_keys = hash_node_ids("item", [item_id])
    # This also detects a new generation, which invalidates the index entries.
    await graph_cache.fetch_records(item_keys)
    [index_entry] = await item_index_cache.read_entries(item_keys)
    await graph_cache.ensure_cached(read_member_keys(index_entry))
    ids, hidden_keys = graph_cache.records.ids, graph_cache.hidden_keys
    return [
        Triangle(
            items=[ids[key] for key in triangle.corners], order=triangle.order, score=float(f"{triangle.score:.6g}")
        )
        for triangle in read_triangles(index_entry)
        if order in (None, triangle.order) and all(key in ids and key not in hidden_keys for key in triangle.corners)
    ]
