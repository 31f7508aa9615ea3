"""The HTTP application: its routes, its middleware and its lifespan."""

import gc
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from agcn_core.config.root import Config
from agcn_service.http import api_reference, console
from agcn_service.http.auth import AccessPolicy
from agcn_service.http.middleware import AuthMiddleware, ErrorMiddleware
from agcn_service.http.request_body import BodyParser
from agcn_service.http.request_state import START_TIME_KEY, LifespanState
from agcn_service.http.route_class import JsonRoute
from agcn_service.http.routes import experiments, graph, ingestion, ranking, status
from agcn_service.schemas import Problem
from agcn_service.worker import run_worker

# Routes are matched in order, so those with the lowest latency come first.
_ROUTERS = (
    ranking.router,
    ingestion.router,
    graph.router,
    experiments.router,
    status.router,
    status.probe_router,
    console.router,
    api_reference.router,
)
_GC_THRESHOLD = 10_000  # Net allocations. With the default of 700, each batch of events causes several collections.
_ROUTES = [route for router in _ROUTERS for route in router.routes]


class _Application(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[START_TIME_KEY] = time.perf_counter()
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Replace FastAPI's default error middleware, so that every exception reaches `ErrorMiddleware`."""
        return ErrorMiddleware(AuthMiddleware(AsyncExitStackMiddleware(self.router)))

    def openapi(self) -> dict[str, Any]:
        """Add the `Problem` schema, since FastAPI lists only the models of `application/json` responses."""
        spec = super().openapi()
        spec["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        return spec


def create_app(config: Config, store_url: str, engine_sockets: Sequence[str] = ()) -> ASGIApp:
    """Build the application of one worker process. It connects to `store_url` when its lifespan starts."""
    body_parser = BodyParser(route.body_model for route in _ROUTES if isinstance(route, JsonRoute) and route.body_model)

    @asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[LifespanState]:
        async with run_worker(config, store_url, engine_sockets) as worker:
            gc.collect()
            gc.freeze()  # Otherwise each full collection traverses the libraries' objects, for tens of milliseconds.
            gc.set_threshold(_GC_THRESHOLD)
            yield LifespanState(worker=worker, access_policy=AccessPolicy(), body_parser=body_parser)

    app = _Application(
        title="agcn-serve",
        version=version("agcn-serve"),
        lifespan=run_lifespan,
        docs_url=None,
        redoc_url=None,
        # Otherwise FastAPI looks up three OpenTelemetry providers for each request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    # `include_router` would nest the routers behind the docs routes, and would rebuild each route's stock handler.
    app.router.routes[:0] = _ROUTES
    return app
