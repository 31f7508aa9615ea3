"""The mapping of exceptions to `application/problem+json` responses."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

import orjson
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from agcn_core.errors import FieldError
from agcn_service.observability.logging import log_rate_limited
from agcn_service.store.errors import StoreError
from agcn_service.validation_errors import format_field_path

PROBLEM_MEDIA_TYPE = "application/problem+json"
RETRY_HEADERS = {"Retry-After": "1"}


class HttpError(Exception):
    """An error that carries its own response. `field` is the path of the request field that caused it."""

    def __init__(
        self, status: int, detail: str, *, field: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.field = field
        self.headers = headers


def build_error_response(error: Exception) -> Response:
    """Return the problem response for `error`. An unexpected exception is logged, and its text is not sent."""
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        # The location starts with the parameter's source, such as `query`.
        error = FieldError(format_field_path(first_error["loc"][1:]), first_error["msg"])
    match error:
        case HttpError():
            return build_problem_response(error.status, error.detail, field=error.field, headers=error.headers)
        case HTTPException():  # The router's 404 and 405.
            return build_problem_response(error.status_code, error.detail, headers=error.headers)
        case FieldError():
            return build_problem_response(422, str(error), field=error.field)
        case StoreError():
            return build_problem_response(503, str(error), headers=RETRY_HEADERS)
        case _:
            log_rate_limited(logging.ERROR, "A request failed.", error)
            return build_problem_response(500, "The service failed; its log has the cause.")


def build_problem_response(
    status: int, detail: str, *, field: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    problem = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, "field": field}
    return Response(orjson.dumps(problem), status_code=status, headers=headers, media_type=PROBLEM_MEDIA_TYPE)
