"""The fault drill's load generator, whose request rate does not depend on the service's latency."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable
from typing import NamedTuple

from harness import encode_request, parse_content_length

EVENTS_PER_BATCH = 10


class Response(NamedTuple):
    scheduled_time: float
    latency_ms: float  # From `scheduled_time`, so that a late send counts as latency.
    status: int  # 0 if the connection failed.
    is_full: bool  # The model scored the request, and not a fallback.


class OpenLoopClient:
    """Sends each request at its scheduled time, on a new connection if none is idle."""

    def __init__(self, port: int, requests: list[bytes]) -> None:
        self._port = port
        self._requests = itertools.cycle(requests)
        self._idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self.acknowledgement_times: dict[str, float] = {}  # By the user of each batch of `write_events`.
        self.write_error_counts: Counter[int] = Counter()  # By status.

    async def send_request(self, request: bytes, scheduled_time: float) -> Response:
        try:
            if self._idle_connections:
                reader, writer = self._idle_connections.pop()
            else:
                reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(parse_content_length(headers))
        except (OSError, RuntimeError, asyncio.IncompleteReadError):
            return Response(scheduled_time, 1000 * (time.perf_counter() - scheduled_time), status=0, is_full=False)
        self._idle_connections.append((reader, writer))
        latency_ms = 1000 * (time.perf_counter() - scheduled_time)
        return Response(scheduled_time, latency_ms, status=int(headers[9:12]), is_full=b'"degraded":null' in body)

    async def send_during(self, rate: float, operation: Awaitable[object]) -> list[Response]:
        """Send `rate` requests a second until `operation` completes."""
        operation_task = asyncio.ensure_future(operation)
        started = time.perf_counter()
        request_tasks: list[asyncio.Task[Response]] = []
        while not operation_task.done():
            while (scheduled_time := started + len(request_tasks) / rate) <= time.perf_counter():
                request_tasks.append(asyncio.create_task(self.send_request(next(self._requests), scheduled_time)))
            await asyncio.sleep(0.001)
        operation_task.result()
        return await asyncio.gather(*request_tasks)

    async def write_events(self, user_prefix: str) -> None:
        """Send batches of events until cancelled. Each batch has a new user, and is retried until acknowledged."""
        for batch_index in itertools.count():
            user = f"{user_prefix}-{batch_index}"
            events = [
                {"edge": "click", "source": user, "target": f"x{index}", "id": f"{user}-{index}"}
                for index in range(EVENTS_PER_BATCH)
            ]
            request = encode_request("events", {"events": events})
            while (response := await self.send_request(request, time.perf_counter())).status != 200:
                self.write_error_counts[response.status] += 1
                await asyncio.sleep(0.05)
            self.acknowledgement_times[user] = time.perf_counter()
            await asyncio.sleep(0.02)
