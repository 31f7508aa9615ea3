"""A typed client of the HTTP API."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Required, Self, TypedDict, Unpack
from urllib.parse import quote

import orjson
import urllib3

from agcn_core.errors import AgcnError
from agcn_service.experiments.report import ExperimentReport
from agcn_service.schemas import EventsAnswer, ListAnswer, ModelOverview, NodeDetails, ScoreAnswer

Id = str | int
Time = str | float | datetime


class ScoringOptions(TypedDict, total=False):
    """The optional fields of all three scoring requests. `docs/http-api.md` describes them."""

    user: Id
    recent: Sequence[Id]
    context: Mapping[str, Any]
    at: Time
    budget_ms: float
    bucket: str
    explain: bool
    preview: bool
    version: int


class ScoreOptions(ScoringOptions, total=False):
    features: Mapping[str, Sequence[float | None]]


class ListOptions(ScoringOptions, total=False):
    top_k: int
    exclude: Sequence[Id]
    exclude_seen: bool | Sequence[str]
    filter: Mapping[str, Any]
    diversity: float
    boost: Sequence[Mapping[str, Any]]
    pin: Sequence[Mapping[str, Any]]
    max_per: Mapping[str, int]
    fields: Sequence[str]


class RerankOptions(ListOptions, ScoreOptions, total=False):
    blend: float


class RecommendOptions(ListOptions, total=False):
    explore: float
    cursor: str | None


class Event(TypedDict, total=False):
    edge: Required[str]
    source: Required[Id]
    target: Required[Id]
    time: Time
    attributes: Mapping[str, Any]
    id: Id
    request_id: str


class Node(TypedDict, total=False):
    type: Required[str]
    id: Required[Id]
    attributes: Mapping[str, Any]
    hidden: bool


class ServiceError(AgcnError):
    """A request failed. `status` is None if no response arrived, and `field` names the invalid field, if one is."""

    def __init__(self, message: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


class Client:
    """Calls a running service. It keeps its connections open, and threads may share it.

    Every method raises ServiceError on a failure. A request whose connection fails is sent once more.

    Args:
        url: The service's address.
        api_key: The key to send. The default is the environment variable AGCN_API_KEY.
        timeout: The seconds to wait for a connection, and for a response.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", api_key: str | None = None, timeout: float = 30) -> None:
        self.url = url.rstrip("/")
        api_key = (api_key or os.environ.get("AGCN_API_KEY", "")).strip()
        self._pool = urllib3.PoolManager(
            maxsize=32,
            timeout=timeout,
            retries=urllib3.Retry(1, allowed_methods=None, redirect=False),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections."""
        self._pool.clear()

    def score(
        self, scenario: str, source: Id | None, candidates: Iterable[Id], **options: Unpack[ScoreOptions]
    ) -> ScoreAnswer:
        """Score each of `candidates`, in their order. `source` may be None if there is `recent`."""
        return ScoreAnswer(**self._rank("score", scenario, source, candidates=[*candidates], **options))

    def rerank(
        self, scenario: str, source: Id | None, candidates: Iterable[Id], **options: Unpack[RerankOptions]
    ) -> ListAnswer:
        """Sort `candidates`, the best first."""
        return ListAnswer(**self._rank("rerank", scenario, source, candidates=[*candidates], **options))

    def recommend(self, scenario: str, source: Id | None = None, **options: Unpack[RecommendOptions]) -> ListAnswer:
        """Return the best items of the service's own candidates."""
        return ListAnswer(**self._rank("recommend", scenario, source, **options))

    def send_events(self, events: Iterable[Event]) -> EventsAnswer:
        """Add edges to the graph. An event without an `id` gets a random one, so that a retry counts once."""
        identified = [{**event, "id": uuid.uuid4().hex} if event.get("id") is None else event for event in events]
        return EventsAnswer(**self._request("POST", "events", {"events": identified}))

    def report_impressions(self, request_id: str, items: Iterable[Id]) -> None:
        """Report which items of a response were shown, in order."""
        self._request("POST", "impressions", {"request_id": request_id, "items": [*items]})

    def update_nodes(self, nodes: Iterable[Node]) -> None:
        """Set attributes of nodes, and hide or show them."""
        self._request("POST", "nodes", {"nodes": [*nodes]})

    def get_node(self, node_type: str, node_id: Id) -> NodeDetails:
        """Return a node's attributes, degree and newest edges."""
        return NodeDetails(**self._request("GET", _build_path("nodes", node_type, node_id)))

    def delete_node(self, node_type: str, node_id: Id) -> None:
        """Delete a node and its edges."""
        self._request("DELETE", _build_path("nodes", node_type, node_id))

    def get_experiment_report(self, name: str) -> ExperimentReport:
        """Return an experiment's results so far."""
        return ExperimentReport(**self._request("GET", _build_path("experiments", name)))

    def list_models(self) -> ModelOverview:
        """Return the versions of each scenario's model."""
        return ModelOverview(**self._request("GET", "models"))

    def _rank(self, endpoint: str, scenario: str, source: Id | None, **fields: Any) -> Any:
        source_field = {} if source is None else {"source": source}
        return self._request("POST", endpoint, {"scenario": scenario, **source_field, **fields})

    def _request(self, method: str, path: str, body: object = None) -> Any:
        content = None if body is None else orjson.dumps(body, _convert_value, orjson.OPT_SERIALIZE_NUMPY)
        try:
            response = self._pool.request(method, f"{self.url}/v1/{path}", body=content)
        except urllib3.exceptions.HTTPError as error:
            raise ServiceError(f"There is no response from {self.url}: {getattr(error, 'reason', error)}") from None
        if 200 <= response.status < 300:
            return orjson.loads(response.data or b"null")
        is_problem = response.headers.get("Content-Type", "").startswith("application/problem+json")
        problem = orjson.loads(response.data) if is_problem else {"detail": response.reason}
        raise ServiceError(f"{response.status}: {problem['detail']}", response.status, problem.get("field"))


def _build_path(*parts: Id) -> str:
    """Dots are escaped too, since an id such as `..` would otherwise be a step in the path."""
    return "/".join(quote(str(part), safe="").replace(".", "%2E") for part in parts)


def _convert_value(value: Any) -> Any:
    """Convert what orjson does not know, such as a pandas timestamp or a set."""
    if isinstance(value, datetime):
        return value.isoformat()
    return dict(value) if isinstance(value, Mapping) else [*value]
