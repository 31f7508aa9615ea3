"""The endpoints that read the graph."""

from typing import Annotated

from fastapi import Query, Request

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_service.cache.item_triangles import read_item_triangles
from agcn_service.cache.node_details import read_node_details
from agcn_service.http.errors import HttpError
from agcn_service.http.node_path import NODE_PATH, validate_path_encoding
from agcn_service.http.request_state import get_worker
from agcn_service.http.route_class import create_api_router
from agcn_service.schemas import NodeDetails, Triangles
from agcn_service.store.log.entries import validate_node

router = create_api_router()


@router.get("/v1/triangles", name="triangles")
async def get_triangles(
    request: Request, item: Annotated[str, Query(min_length=1, max_length=MAX_TEXT_LENGTH)], order: int | None = None
) -> Triangles:
    """An item's kept triangles of one order, or of all, as of the last load. An unknown item has none."""
    worker = get_worker(request)
    orders = worker.ranker.deployment.config.triangles.orders
    triangles = await read_item_triangles(worker.graph_cache, worker.ranker.item_index_cache, orders, item, order)
    return Triangles(triangles=triangles)


@router.get(NODE_PATH, name="node")
async def get_node(
    request: Request, type: str, id: str, edges: Annotated[int, Query(ge=0, le=1000)] = 20
) -> NodeDetails:
    """A node's attributes, its degree and its newest `edges` edges. An unknown node gets a 404."""
    validate_path_encoding(request)
    ranker = get_worker(request).ranker
    validate_node(ranker.deployment.schema, type, id)
    table = ranker.deployment.config.nodes.get(type)
    node = await read_node_details(
        ranker.graph_cache, ranker.attribute_reader, type, id, table.attributes if table else (), edges
    )
    if node is None:
        raise HttpError(404, f"There is no {type} with this id.", field="id")
    return node
