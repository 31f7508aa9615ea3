"""uvicorn's HTTP/1.1 protocol, with the size limits and timeouts that it lacks."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from agcn_service.http.errors import build_problem_response

KEEP_ALIVE_SECONDS = 620  # Above the 600 s of Google's load balancer, so that it closes an idle connection first.
CLIENT_TIMEOUT_SECONDS = 10
CLOSING_TIMEOUT_SECONDS = 2  # Replaces CLIENT_TIMEOUT_SECONDS during shutdown and after a protocol error.
MIN_BODY_BYTES_PER_SECOND = 8 << 10
MAX_HEADER_BYTES = 64 << 10  # The request line, headers, chunk extensions and trailers of one request.
MAX_HEADER_COUNT = 1000
MAX_CHUNK_COUNT = 32_768
_CHUNK_FRAMING_BYTES = 12  # Eight hexadecimal digits and two CRLFs.
_SLICE_BYTES = 8 << 10  # The parser cannot be paused, so limits are checked between slices of this size.


class _PipelineFlowControl(FlowControl):
    """uvicorn resumes reading after each response, which lets its queue of pipelined requests grow without bound."""

    def __init__(self, transport: asyncio.Transport, has_backlog: Callable[[], bool]) -> None:
        super().__init__(transport)
        self._has_backlog = has_backlog

    def resume_reading(self) -> None:
        if self.read_paused and not self._has_backlog():
            super().resume_reading()


class _CoalescingTransport:
    """The transport of one POST request. It sends a 200's headers with its body, which saves a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._headers: bytes | None = None
        self.is_closing, self.close = transport.is_closing, transport.close

    def write(self, content: bytes) -> None:
        if self._headers is None and content.startswith(STATUS_LINE[200]):
            self._headers = content
        elif self._headers:
            self._transport.write(self._headers + content)
            self._headers = b""
        else:
            self._transport.write(content)


class LimitedHttpProtocol(HttpToolsProtocol):
    """Timeouts count the ticks of one timer per connection, so a request sets no timer and reads no clock."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, lambda: bool(self.pipeline or self._unparsed))
        self._unparsed = b""
        self._active_cycle: RequestResponseCycle | None = None
        self._header_bytes = 0
        self._chunk_count = 0
        self._unsent_bytes = 0
        self._write_stall_seconds = 0
        self._read_stall_seconds = 0.0
        self._timeout_seconds = CLIENT_TIMEOUT_SECONDS
        self._is_receiving = True
        self._is_rejected = False
        self._timer = self.loop.call_later(1, self._check_timeouts)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()  # After a reset, uvicorn leaves this timer to hold the connection's memory.
        self._disconnect_requests()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._timeout_seconds = CLOSING_TIMEOUT_SECONDS
        super().shutdown()

    def data_received(self, data: bytes | memoryview) -> None:
        for offset in range(0, len(data), _SLICE_BYTES):
            if self._is_rejected or self.transport.is_closing():
                return
            if self.pipeline:
                self._unparsed += data[offset:]
                self.flow.pause_reading()
                return
            data_slice = data[offset : offset + _SLICE_BYTES]
            self._is_receiving = True  # Empty lines begin no message, but they cancel the keep-alive timer.
            self._header_bytes += len(data_slice)  # `on_body` subtracts the bytes of the body.
            super().data_received(data_slice)
            if not self._is_receiving:
                continue
            if self._header_bytes > MAX_HEADER_BYTES or len(self.headers or ()) > MAX_HEADER_COUNT:
                self._reject_request(
                    431, f"The URL and headers exceed {MAX_HEADER_BYTES >> 10} KiB or {MAX_HEADER_COUNT} fields."
                )
            elif self._chunk_count > MAX_CHUNK_COUNT:
                self._reject_request(413, f"The body has more than {MAX_CHUNK_COUNT} chunks.")

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    def on_chunk_header(self) -> None:
        self._chunk_count += 1
        self._header_bytes -= _CHUNK_FRAMING_BYTES

    def on_body(self, body: bytes) -> None:
        self._header_bytes -= len(body)
        if self._read_stall_seconds:
            self._read_stall_seconds = max(0.0, self._read_stall_seconds - len(body) / MIN_BODY_BYTES_PER_SECOND)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._read_stall_seconds = self._header_bytes = self._chunk_count = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._active_cycle is not None:
            self._active_cycle.body.clear()  # An unread body would stay in memory until the next request.
        super().on_response_complete()
        if self.flow.read_paused and not self.pipeline:
            unparsed, self._unparsed = self._unparsed, b""
            self.flow.resume_reading()
            self.data_received(unparsed)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        if cycle.scope["method"] == "POST":  # Its response always has a body, unlike that of HEAD.
            cycle.transport = cast(asyncio.Transport, _CoalescingTransport(self.transport))
        super()._start_asgi_task(cycle, app)

    def _disconnect_requests(self) -> None:
        """uvicorn notifies only the newest request, which is not the running one if requests are pipelined."""
        self.pipeline.clear()
        self._unparsed = b""
        if self._active_cycle is not None:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()

    def _check_timeouts(self) -> None:
        self._timer = self.loop.call_later(1, self._check_timeouts)
        unsent_bytes = self.transport.get_write_buffer_size()
        self._write_stall_seconds = self._write_stall_seconds + 1 if 0 < unsent_bytes == self._unsent_bytes else 0
        self._unsent_bytes = unsent_bytes
        cycle = self._active_cycle
        is_responding = cycle is not None and not cycle.response_complete
        is_server_busy = self.flow.read_paused or (cycle is not None and is_responding and not cycle.more_body)
        if self._is_rejected or (self._is_receiving and not is_server_busy):
            self._read_stall_seconds += 1
        is_read_timeout = self._read_stall_seconds > self._timeout_seconds
        if self._write_stall_seconds >= self._timeout_seconds or (is_read_timeout and self._is_rejected):
            self.transport.abort()  # `close` would wait for the client to read.
        elif is_read_timeout:
            self._reject_request(408, "The request did not arrive in time.")
        elif not (self._is_receiving or is_responding or self.timeout_keep_alive_task):
            # uvicorn never restarts this timer if the rest of a body arrives after its response.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _reject_request(self, status: int, detail: str) -> None:
        """Send an error response if the client would match it with the current request, and close the connection."""
        if self.transport.is_closing():
            return
        cycle = self._active_cycle
        if cycle is None:
            can_respond = self.scope is not None
        elif cycle.scope is self.scope:
            can_respond = not cycle.response_started
        else:  # The active cycle belongs to an earlier request.
            can_respond = cycle.response_complete
        if can_respond:
            response = build_problem_response(status, detail, headers={"Connection": "close"})
            headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + response.body)
        self._disconnect_requests()
        # Input is discarded until the timeout: closing with unread input resets the connection and loses the response.
        self._is_rejected = True
        self._read_stall_seconds = 0
        self._timeout_seconds = CLOSING_TIMEOUT_SECONDS
        self.flow.resume_reading()
        self.transport.write_eof()
