"""The route class of the API, and the factory of the routers that use it."""

from collections.abc import Callable
from typing import Any, get_type_hints

import orjson
from fastapi import APIRouter, Depends, Request
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from agcn_service.http.errors import PROBLEM_MEDIA_TYPE
from agcn_service.http.request_state import get_lifespan_state

JsonObject = dict[str, Any]

_PROBLEM_RESPONSE = {
    "description": "The cause",
    "content": {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


class JsonRoute(APIRoute):
    """A route that calls an endpoint with the signature `(request, body)` directly.

    FastAPI's own handler would parse the body without `BodyParser`'s limits, and would add a fifth to the latency of a
    scoring request. Here no dependency is solved, and the endpoint's `JsonObject` is serialised without validation:
    `response_model` only describes it in the OpenAPI spec. An endpoint without `body` keeps FastAPI's handler.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.body_model: type[BaseModel] | None = get_type_hints(endpoint).get("body")
        if self.body_model is not None:
            self.app = self._handle_request

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        content = await self._call_endpoint(scope, receive)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    async def _call_endpoint(self, scope: Scope, receive: Receive) -> bytes:
        """Return the serialised response. The request body is freed on return, before a slow client can hold it."""
        assert self.body_model is not None
        body_parser = get_lifespan_state(scope)["body_parser"]
        raw_body = await body_parser.read_body(receive, dict(scope["headers"]))
        try:
            body = body_parser.parse_body(self.body_model, raw_body)
            response = await self.endpoint(request=Request(scope), body=body)
            return orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)
        finally:
            body_parser.release_body(raw_body)


def get_operation_id(route: APIRoute) -> str:
    """A route's `name` is public: it is the OpenAPI operation id, and the `endpoint` label of `agcn_refused_total`."""
    return route.name


def create_api_router() -> APIRouter:
    """Return a router for endpoints that need an API key. Their docstrings are their descriptions in the spec."""
    return APIRouter(
        route_class=JsonRoute,
        # This only declares the scheme for the spec and the docs page. `AuthMiddleware` checks the keys.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses=dict.fromkeys((401, 403, 404, 413, 422, 503), _PROBLEM_RESPONSE),
        generate_unique_id_function=get_operation_id,
    )
