"""The values that middleware and endpoints read from a request's ASGI scope."""

from typing import TypedDict

from fastapi import Request
from starlette.types import Scope

from agcn_service.http.auth import AccessPolicy
from agcn_service.http.request_body import BodyParser
from agcn_service.worker import Worker

START_TIME_KEY = "agcn.start_time"


class LifespanState(TypedDict):
    """The objects that all requests of one worker process share."""

    worker: Worker
    access_policy: AccessPolicy
    body_parser: BodyParser


def get_lifespan_state(scope: Scope) -> LifespanState:
    state: LifespanState = scope["state"]
    return state


def get_worker(request: Request) -> Worker:
    return get_lifespan_state(request.scope)["worker"]


def get_start_time(request: Request) -> float:
    """Return the `time.perf_counter()` at which the application received `request`. Its budget counts from then."""
    start_time: float = request.scope[START_TIME_KEY]
    return start_time
