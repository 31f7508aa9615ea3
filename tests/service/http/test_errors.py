"""The error handler: what it counts, and what a 503 says about the outcome of a write."""

import json
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_service.http.app import create_app
from agcn_service.http.auth import AccessPolicy
from agcn_service.http.request_body import BodyParser
from agcn_service.http.request_state import LifespanState
from agcn_service.store.errors import StoreError, WriteRefusedError

UNKNOWN_OUTCOME = "A write may or may not have been kept"
EVENT = {"edge": "click", "source": "u1", "target": "i1"}
NODE = {"type": "item", "id": "i1"}
# Each case has a method, a path, a body and the name of the route.
WRITES = [
    ("POST", "/v1/events", {"events": [EVENT]}, "events"),
    ("POST", "/v1/impressions", {"request_id": "r1", "items": []}, "impressions"),
    ("POST", "/v1/nodes", {"nodes": [NODE]}, "nodes"),
    ("DELETE", "/v1/nodes/item/i1", None, "delete_node"),
]
READS = [
    ("POST", "/v1/recommend", {"scenario": "feed", "source": "u1"}, "recommend"),
    ("GET", "/v1/triangles?item=i1", None, "triangles"),
]


@asynccontextmanager
async def open_client(worker):
    """Yield a client of the real application, with the mock `worker` instead of a lifespan."""
    app = create_app(Mock(), "unused")
    state = LifespanState(worker=worker, access_policy=AccessPolicy({}), body_parser=BodyParser([]))

    async def call_app(scope, receive, send):
        await app(scope | {"state": state}, receive, send)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(call_app), base_url="http://localhost") as client:
        yield client


@pytest.fixture
def store_call():
    """The mock behind every operation that reaches the store. A test sets its `side_effect`."""
    return AsyncMock()


@pytest.fixture
def worker(store_call, monkeypatch):
    worker = Mock()
    worker.ranker.deployment.config.edges = worker.ranker.deployment.config.nodes = {}
    worker.store.add_events = worker.store.update_nodes = worker.store.delete_node = store_call
    worker.recorder.record_shown_items = worker.ranker.recommend = store_call
    monkeypatch.setattr("agcn_service.http.routes.graph.read_item_triangles", store_call)
    monkeypatch.setattr("agcn_service.http.routes.ingestion.validate_attribute_names", Mock())
    return worker


async def request_error_detail(worker, case, expected_status):
    """Send the request of `case`, check that its error is counted once under its route, and return the `detail`."""
    method, path, body, route_name = case
    async with open_client(worker) as client:
        response = await client.request(method, path, json=body)
    assert (response.status_code, response.headers["content-type"]) == (expected_status, "application/problem+json")
    assert response.headers.get("Retry-After") == ("1" if expected_status == 503 else None)
    worker.metrics.record_error.assert_called_once_with(route_name, expected_status)
    return response.json()["detail"]


@pytest.mark.anyio
@pytest.mark.parametrize("case", WRITES)
async def test_interrupted_write_reports_unknown_outcome(worker, store_call, case):
    store_call.side_effect = StoreError("Timeout.")
    assert await request_error_detail(worker, case, 503) == f"Timeout. {UNKNOWN_OUTCOME}: send it again."


@pytest.mark.anyio
@pytest.mark.parametrize("case", WRITES)
async def test_refused_write_reports_only_the_cause(worker, store_call, case):
    store_call.side_effect = WriteRefusedError("Not durable.")
    assert await request_error_detail(worker, case, 503) == "Not durable."


@pytest.mark.anyio
@pytest.mark.parametrize("case", WRITES)
async def test_write_with_open_circuit_breaker_reports_only_the_cause(worker, store_call, case):
    worker.graph_cache.circuit_breaker.raise_if_open.side_effect = StoreError("Down.")
    assert await request_error_detail(worker, case, 503) == "Down."
    store_call.assert_not_called()


@pytest.mark.anyio
@pytest.mark.parametrize("case", READS)
async def test_failed_read_reports_only_the_cause(worker, store_call, case):
    store_call.side_effect = StoreError("Timeout.")
    assert await request_error_detail(worker, case, 503) == "Timeout."


@pytest.mark.anyio
@pytest.mark.parametrize("case", READS + WRITES)
async def test_unexpected_exception_returns_500_without_its_text(worker, store_call, case):
    store_call.side_effect = RuntimeError("internal detail")
    assert "internal detail" not in await request_error_detail(worker, case, 500)


@pytest.mark.parametrize(
    ("method", "path", "endpoint", "status"),
    [
        ("POST", "/v1/rerank", "rerank", 422),
        ("GET", "/v1/triangles", "triangles", 422),
        ("GET", "/v1/experiments/path-segment", "experiment", 404),
        ("DELETE", "/v1/nodes/path-segment/i1", "delete_node", 422),
        ("GET", "/v1/path-segment", "other", 404),
        ("GET", "/v1/score", "other", 405),
    ],
)
def test_error_response_is_counted_under_route_name(service, method, path, endpoint, status):
    initial_count = service.get_metric("agcn_refused_total", endpoint=endpoint, status=str(status))
    assert service.http.request(method, path).status_code == status
    assert service.get_metric("agcn_refused_total", endpoint=endpoint, status=str(status)) == initial_count + 1
    assert "path-segment" not in service.http.get("/metrics").text


@pytest.mark.parametrize("invalid_value", ["x" * (MAX_TEXT_LENGTH + 1), "\ud800"], ids=["too-long", "surrogate"])
@pytest.mark.parametrize(
    ("endpoint", "entry", "field"),
    [
        *(("events", EVENT, field) for field in ("source", "target", "id", "request_id", "attributes.query")),
        *(("nodes", NODE, field) for field in ("id", "attributes.category")),
    ],
)
def test_write_with_invalid_string_returns_422(service, endpoint, entry, field, invalid_value):
    name, _, attribute = field.partition(".")
    entry = entry | {name: {attribute: invalid_value} if attribute else invalid_value}
    response = service.http.post(f"/v1/{endpoint}", content=json.dumps({endpoint: [entry]}))
    # A lone surrogate is invalid JSON, so its error has no field path.
    expected_field = f"{endpoint}.0.{field}" if invalid_value.isascii() else "body"
    assert (response.status_code, response.json()["field"]) == (422, expected_field)


@pytest.mark.parametrize(
    ("endpoint", "entry", "field"), [("events", EVENT, "source"), ("events", EVENT, "target"), ("nodes", NODE, "id")]
)
def test_write_with_empty_id_returns_422(service, endpoint, entry, field):
    response = service.http.post(f"/v1/{endpoint}", json={endpoint: [entry | {field: ""}]})
    assert (response.status_code, response.json()["field"]) == (422, f"{endpoint}.0.{field}")
