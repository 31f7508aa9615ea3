"""The endpoints that write to the store: events, impressions, node updates and deletions."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request

from agcn_service.cache.write_barrier import wait_for_workers
from agcn_service.http.errors import RETRY_HEADERS, HttpError
from agcn_service.http.node_path import NODE_PATH, validate_path_encoding
from agcn_service.http.request_state import get_worker
from agcn_service.http.route_class import JsonObject, create_api_router
from agcn_service.ingestion import convert_events, convert_updates
from agcn_service.schemas import Accepted, EventsAnswer, EventsRequest, ImpressionsRequest, NodesRequest
from agcn_service.store.errors import StoreError, WriteRefusedError
from agcn_service.store.log.entries import validate_attribute_names
from agcn_service.worker import Worker

router = create_api_router()


@router.post("/v1/events", name="events", response_model=EventsAnswer)
async def add_events(request: Request, body: EventsRequest) -> JsonObject:
    """Add edges to the graph. A batch with one bad event is refused whole."""
    worker = get_worker(request)
    with _guard_write(worker):
        result = await worker.store.add_events(convert_events(worker.ranker.deployment.config, body.events))
    worker.metrics.record_events(result.accepted, result.duplicates)
    return {"accepted": result.accepted, "duplicates": result.duplicates}


@router.post("/v1/impressions", name="impressions", response_model=Accepted)
async def record_impressions(request: Request, body: ImpressionsRequest) -> JsonObject:
    """Report what was really shown of an answer, in order."""
    worker = get_worker(request)
    with _guard_write(worker):
        await worker.recorder.record_shown_items(body.request_id, body.items)
    return {"accepted": len(body.items)}


@router.post("/v1/nodes", name="nodes", response_model=Accepted)
async def update_nodes(request: Request, body: NodesRequest) -> JsonObject:
    """Merge attributes into nodes, and hide or show them. It answers once every worker knows."""
    worker = get_worker(request)
    updates = convert_updates(worker.ranker.deployment.config, body.nodes)
    validate_attribute_names(worker.ranker.deployment.config, updates)
    with _guard_write(worker):
        await worker.store.update_nodes(updates)
        await wait_for_workers(worker.store)
    return {"accepted": len(body.nodes)}


@router.delete(NODE_PATH, name="delete_node", status_code=204)
async def delete_node(request: Request, type: str, id: str) -> None:
    """Remove a node and its edges, and a user's logged events and impressions. A load does not bring them back."""
    validate_path_encoding(request)
    worker = get_worker(request)
    with _guard_write(worker):
        await worker.store.delete_node(type, id)
        await wait_for_workers(worker.store)
        if type == "user":
            await worker.recorder.erase_user(id)


@contextmanager
def _guard_write(worker: Worker) -> Iterator[None]:
    """Fail fast while the store is down, and tell the client if the outcome of the enclosed write is unknown.

    Raises:
        StoreError: If nothing was written: the circuit breaker is open, or the error is a `WriteRefusedError`.
        HttpError: 503 if any other store error interrupted the write.
    """
    worker.graph_cache.circuit_breaker.raise_if_open()
    try:
        yield
    except WriteRefusedError:
        raise
    except StoreError as error:
        detail = f"{error} A write may or may not have been kept: send it again."
        raise HttpError(503, detail, headers=RETRY_HEADERS) from error
