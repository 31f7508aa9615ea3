"""One connection that many callers share, with replies matched to them in order.

redis-py drops a connection whose caller is cancelled, so every missed deadline would reconnect. Here the reply
to a cancelled command is read and discarded. docs/architecture.md has the cost of shielding redis-py's calls instead.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import hiredis

from agcn_service.store.errors import StoreError

_TIMEOUT_CHECK_SECONDS = 0.25
_REPLICATION_TIMEOUT_SECONDS = 1.0
_MIN_WAIT_MS = 50  # WAIT with a timeout of 0 would block forever.

pack_command: Callable[[Any], bytes] = hiredis.pack_command


class MultiplexedConnection(asyncio.Protocol):
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.is_open = False
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._parser = hiredis.Reader()
        self._pending: deque[tuple[asyncio.Future[list[Any]], int]] = deque()
        self._replies: list[Any] = []
        self._seconds_without_reply = 0.0
        self._last_wait: asyncio.Future[list[Any]] | None = None

    def send(self, commands: list[bytes]) -> asyncio.Future[list[Any]]:
        """Send packed `commands`, and return a future of their replies. A failure is an exception among them."""
        future = self._loop.create_future()
        self._pending.append((future, len(commands)))
        if not self._transport.is_closing():
            self._transport.write(b"".join(commands))
        else:
            self.close()
        return future

    def send_replicated(self, commands: list[bytes], replica_count: int) -> asyncio.Future[list[Any]]:
        """Send `commands`, and wait up to a second for `replica_count` replicas to acknowledge them.

        WAIT blocks its connection and covers every earlier write on it. So at most one is in flight and concurrent
        callers share it, which keeps the order of writes and keeps their timeouts from adding up.

        Returns:
            A reply for each command, then WAIT's: the number of replicas that acknowledged, or an exception.
        """
        return self._loop.create_task(self._wait_for_replicas(self.send(commands), self._last_wait, replica_count))

    async def _wait_for_replicas(
        self, replies: asyncio.Future[list[Any]], earlier_wait: asyncio.Future[list[Any]] | None, replica_count: int
    ) -> list[Any]:
        deadline = self._loop.time() + _REPLICATION_TIMEOUT_SECONDS
        if earlier_wait is not None:
            # It precedes the commands, so it does not cover them. Its duration counts only if it fails.
            [acknowledged] = await asyncio.shield(earlier_wait)
            if not isinstance(acknowledged, Exception) and acknowledged >= replica_count:
                deadline = self._loop.time() + _REPLICATION_TIMEOUT_SECONDS
        while True:
            if self._last_wait is None or self._last_wait.done():
                timeout_ms = max(_MIN_WAIT_MS, math.ceil(1000 * (deadline - self._loop.time())))
                self._last_wait = self.send([pack_command(("WAIT", replica_count, timeout_ms))])
            [acknowledged] = await asyncio.shield(self._last_wait)
            if isinstance(acknowledged, Exception) or acknowledged >= replica_count or self._loop.time() >= deadline:
                return [*await replies, acknowledged]

    def close_when_idle(self) -> None:
        """Mark the connection as not open, and close it once the pending commands have their replies."""
        self.is_open = False

    def close(self, cause: str = "closed the connection") -> None:
        self.is_open = False
        self._timer.cancel()
        self._transport.abort()
        while self._pending:
            future, count = self._pending.popleft()
            if not future.done():
                future.set_result([StoreError(f"The store at {self.name} {cause}.")] * count)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_open = True
        self._timer = self._loop.call_later(_TIMEOUT_CHECK_SECONDS, self._check_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._seconds_without_reply = 0.0
        self._parser.feed(data)
        try:
            while self._pending and (reply := self._parser.gets()) is not False:
                self._replies.append(reply)
                if len(self._replies) == self._pending[0][1]:
                    future, _ = self._pending.popleft()
                    if not future.done():
                        future.set_result(self._replies)
                    self._replies = []
        except hiredis.ProtocolError:
            self.close("does not speak the Redis protocol")

    def _check_timeout(self) -> None:
        # Ticks are counted, not timed: a pause of this process must not count as the server's timeout.
        self._seconds_without_reply = self._seconds_without_reply + _TIMEOUT_CHECK_SECONDS if self._pending else 0.0
        self._timer = self._loop.call_later(_TIMEOUT_CHECK_SECONDS, self._check_timeout)
        if self._seconds_without_reply > self._timeout:
            self.close(f"did not respond within {self._timeout:g} s")
        elif not self.is_open and not self._pending:
            self.close()
