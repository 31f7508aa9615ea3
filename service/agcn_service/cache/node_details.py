"""One node as `GET /v1/nodes/{type}/{id}` returns it."""

from collections.abc import Collection

import numpy as np

from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.timestamps import NO_TIMESTAMP, format_time
from agcn_service.cache.attribute_reader import AttributeReader, decode_value
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.schemas import NodeDetails, NodeEdge


async def read_node_details(
    graph_cache: GraphCache,
    attribute_reader: AttributeReader,
    node_type: str,
    node_id: str,
    attribute_names: Collection[str],
    max_edge_count: int,
) -> NodeDetails | None:
    """Read a node's current record.

    Args:
        graph_cache: The cache through which records are read.
        attribute_reader: The source of the texts of the node's attributes.
        node_type: A type of the schema.
        node_id: The node's id.
        attribute_names: The attributes of `node_type`.
        max_edge_count: The number of its newest edges to return.

    Returns:
        The node, or None if it does not exist.

    Raises:
        StoreError: If a read fails or the circuit breaker is open.
    """
    keys = hash_node_ids(node_type, [node_id])
    await graph_cache.ensure_cached(keys, tuple(keys.tolist()))
    schema, graph = graph_cache.records.schema, graph_cache.graph
    if keys[0] not in graph_cache.records.ids:
        return None
    node = graph.nodes[find_slots(graph, keys)[0]].copy()
    rows = np.arange(node["start"], node["end"])[::-1][:max_edge_count]
    neighbours, row_types, times, values = (
        array[rows] for array in (graph.neighbour, graph.row_type, graph.time, graph.values)
    )
    columns = [column for column, attribute in enumerate(schema.node_attributes) if attribute.name in attribute_names]
    [attributes] = await attribute_reader.read_attributes(keys, columns)
    labels = await graph_cache.store.read_labels(
        values[:, [attribute.kind != "number" for attribute in schema.edge_attributes]].ravel().tolist()
    )
    await graph_cache.ensure_cached(np.unique(neighbours))
    edges = [
        NodeEdge(
            edge=schema.edges[row_type // 2].name,
            direction="in" if row_type % 2 else "out",
            type=schema.types[schema.row_types[row_type][1]],
            id=graph_cache.records.ids.get(neighbour),
            time=None if time == NO_TIMESTAMP else format_time(time),
            attributes={
                attribute.name: decode_value(attribute, code, labels.get(code))
                for attribute, code in zip(schema.edge_attributes, codes, strict=True)
                if attribute.name in schema.edges[row_type // 2].attributes
            },
        )
        for neighbour, row_type, time, codes in zip(
            neighbours.tolist(), row_types.tolist(), times.tolist(), values.tolist(), strict=True
        )
    ]
    degree = int(node["end"] - node["start"] + node["dropped"])
    return NodeDetails(
        type=node_type, id=node_id, hidden=bool(node["hidden"]), attributes=attributes, degree=degree, edges=edges
    )
