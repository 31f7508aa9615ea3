"""The middleware that every request passes: the error handler, then the access check."""

from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from agcn_service.http.errors import build_error_response
from agcn_service.http.request_state import get_lifespan_state

_UNMATCHED_ROUTE_NAME = "other"


class ErrorMiddleware:
    """Turns the exception of any request into a problem response, and counts it in `agcn_refused_total`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            response = build_error_response(error)
        else:
            return
        # Outside `except`, so that the traceback does not keep the request body in memory during the send.
        get_lifespan_state(scope)["worker"].metrics.record_error(_find_route_name(scope), response.status_code)
        await response(scope, receive, send)


class AuthMiddleware:
    """Raises `HttpError` before routing if the `AccessPolicy` denies the request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            get_lifespan_state(scope)["access_policy"].check_request(scope["path"], dict(scope["headers"]))
        await self._app(scope, receive, send)


def _find_route_name(scope: Scope) -> str:
    """Match the routes again, since a denied request never reaches the router."""
    matches = (route for route in scope["app"].routes if route.matches(scope)[0] is Match.FULL)
    return next((route.name for route in matches), _UNMATCHED_ROUTE_NAME)
