"""Reading and parsing request bodies in bounded memory."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel, ValidationError
from starlette.types import Receive

from agcn_core.errors import FieldError
from agcn_service.http.body_shape import BodyShape
from agcn_service.http.errors import RETRY_HEADERS, HttpError
from agcn_service.validation_errors import build_field_error

MAX_BODY_BYTES = 8 << 20
MAX_UNSCANNED_BYTES = 16 << 10  # pydantic rejects any body of this size within a few milliseconds.
MAX_BUFFERED_BYTES = 32 << 20
# Extra capacity that only bodies of up to SMALL_BODY_BYTES may use, so that large uploads cannot block scoring.
RESERVED_BYTES = 8 << 20
SMALL_BODY_BYTES = 512 << 10


class BodyTooLargeError(HttpError):
    def __init__(self) -> None:
        super().__init__(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", field="body")


class BodyBufferFullError(HttpError):
    def __init__(self) -> None:
        super().__init__(503, "Too many large bodies are in progress: send it again.", headers=RETRY_HEADERS)


class BodyParser:
    """One per worker. It counts the body bytes of all requests in progress."""

    def __init__(self, models: Iterable[type[BaseModel]]) -> None:
        self._shapes = {model: BodyShape(model) for model in models}
        self._buffered_bytes = 0

    async def read_body(self, receive: Receive, headers: Mapping[bytes, bytes]) -> bytes:
        """Receive a whole body. The caller passes it to `release_body` once the request has been handled.

        Raises:
            BodyTooLargeError: If the body exceeds `MAX_BODY_BYTES`.
            BodyBufferFullError: If the bodies in progress would exceed `MAX_BUFFERED_BYTES`.
            FieldError: If the connection closes before the body ends.
        """
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        buffer = bytearray()
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise FieldError("body", "is incomplete")
                chunk: bytes = message.get("body", b"")
                is_last = not message.get("more_body")
                size = len(buffer) + len(chunk)
                if size > MAX_BODY_BYTES:
                    raise BodyTooLargeError
                capacity = MAX_BUFFERED_BYTES + (RESERVED_BYTES if size <= SMALL_BODY_BYTES else 0)
                if size > MAX_UNSCANNED_BYTES and self._buffered_bytes + len(chunk) > capacity:
                    raise BodyBufferFullError
                self._buffered_bytes += len(chunk)
                if is_last and not buffer:
                    return chunk
                buffer += chunk
                if is_last:
                    return bytes(buffer)
        except BaseException:
            self._buffered_bytes -= len(buffer)
            buffer.clear()  # The traceback keeps this frame alive.
            raise

    def release_body(self, body: bytes) -> None:
        self._buffered_bytes -= len(body)

    def parse_body(self, model: type[BaseModel], body: bytes) -> BaseModel:
        """Validate `body` against `model`, and raise `FieldError` for its first invalid field."""
        if len(body) > MAX_UNSCANNED_BYTES:
            self._shapes[model].validate(body)
        try:
            return model.model_validate_json(body)
        except ValidationError as error:
            raise build_field_error(error) from None
