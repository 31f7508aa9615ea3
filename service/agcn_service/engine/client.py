"""A worker's connections to the engines."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

from agcn_core.errors import AgcnError
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import ModelScorer
from agcn_service.engine.protocol import (
    STATUS_INTERVAL_SECONDS,
    Channel,
    Job,
    JobFailure,
    JobResult,
    MessageKind,
    ModelKey,
)
from agcn_service.errors import ScoringUnavailableError

_STATUS_TIMEOUT_SECONDS = 5 * STATUS_INTERVAL_SECONDS


class EngineUnavailableError(Exception):
    """No engine scores a job, so the worker must."""


class _Connection:
    def __init__(self, socket_path: str) -> None:
        self.socket_path = socket_path
        self.channel: Channel | None = None
        self.replies: dict[int, asyncio.Future[JobResult | JobFailure]] = {}
        self.ready_models: frozenset[tuple[str, str]] = frozenset()
        self.status_time = 0.0

    def is_ready(self, key: ModelKey) -> bool:
        is_responsive = time.perf_counter() - self.status_time < _STATUS_TIMEOUT_SECONDS
        return is_responsive and key in self.ready_models and self.channel is not None and self.channel.is_writable

    def handle_message(self, _channel: Channel, kind: int, fields: Any) -> None:
        if kind == MessageKind.status:
            self.ready_models, self.status_time = frozenset(fields), time.perf_counter()
        elif (future := self.replies.get(fields[0])) and not future.done():
            future.set_result(JobResult(*fields) if kind == MessageKind.result else JobFailure(*fields))

    def handle_close(self, _channel: Channel) -> None:
        self.channel, self.ready_models = None, frozenset()
        self.return_jobs()

    def return_jobs(self) -> None:
        """Make the worker score the jobs that have no reply yet."""
        for job_id, future in self.replies.items():
            if not future.done():
                future.set_result(JobFailure(job_id, None))


class EngineClient:
    """Sends each job to the ready engine with the fewest of this worker's jobs.

    Attributes:
        disconnection_count: The number of times that an engine with a ready model has gone away.
    """

    def __init__(self, socket_paths: Sequence[str] = ()) -> None:
        self.disconnection_count = 0
        self._connections = [_Connection(path) for path in socket_paths]
        self._keys: dict[Scorer, ModelKey] = {}
        self._job_ids = itertools.count()

    def set_scorers(self, scorers: Iterable[Scorer]) -> None:
        """Ask the engines to load the history networks among `scorers`, in place of the earlier ones."""
        self._keys = {
            scorer: ModelKey(str(scorer.directory), scorer.manifest.version)
            for scorer in scorers
            if self._connections and isinstance(scorer, ModelScorer) and scorer.is_history_network
        }
        for connection in self._connections:
            self._send_models(connection)

    def _send_models(self, connection: _Connection) -> None:
        if connection.channel:
            connection.channel.send_messages(MessageKind.models, list(self._keys.values()))

    def is_ready(self, scorer: Scorer) -> bool:
        """Return whether an engine can score with `scorer` now."""
        key = self._keys.get(scorer)
        return key is not None and any(connection.is_ready(key) for connection in self._connections)

    def get_state(self) -> bool | None:
        """Return whether every engine has every model ready, or None if no model needs an engine."""
        if not self._keys:
            return None
        return all(connection.is_ready(key) for connection in self._connections for key in self._keys.values())

    async def wait_until_ready(self, timeout_seconds: float) -> None:
        """Return once `get_state` is not False.

        Raises:
            AgcnError: If that takes longer than `timeout_seconds`.
        """
        deadline = time.perf_counter() + timeout_seconds
        while self.get_state() is False:
            if time.perf_counter() > deadline:
                raise AgcnError(f"The engine was not ready within {timeout_seconds:g} s; its log above has the cause.")
            await asyncio.sleep(STATUS_INTERVAL_SECONDS / 4)

    async def maintain_connections(self) -> None:
        """Connect to each engine, and again after it restarts, until cancelled."""
        try:
            while self._connections:
                for connection in self._connections:
                    if connection.channel is None:
                        await self._connect(connection)
                    elif time.perf_counter() - connection.status_time > _STATUS_TIMEOUT_SECONDS:
                        await asyncio.sleep(STATUS_INTERVAL_SECONDS)  # It may be this worker that was stalled.
                        if time.perf_counter() - connection.status_time > _STATUS_TIMEOUT_SECONDS:
                            connection.return_jobs()
                await asyncio.sleep(STATUS_INTERVAL_SECONDS)
        finally:
            for connection in self._connections:
                if connection.channel:
                    connection.channel.close()

    async def _connect(self, connection: _Connection) -> None:
        def handle_close(channel: Channel) -> None:
            self.disconnection_count += bool(connection.ready_models)
            connection.handle_close(channel)

        channel = Channel(connection.handle_message, handle_close)
        with suppress(OSError):
            await asyncio.get_running_loop().create_unix_connection(lambda: channel, connection.socket_path)
            connection.channel = channel if channel.is_writable else None
            self._send_models(connection)

    async def run_job(
        self, scorer: Scorer, queries: Queries, deadline: float, visitor_record: bytes | None, best_count: int = 0
    ) -> JobResult:
        """Have an engine score one query. `Job` describes the arguments.

        Raises:
            EngineUnavailableError: If no engine is ready, or the engine returned the job or went away.
            ScoringUnavailableError: If the engine's store failed, or the job cannot meet `deadline`.
        """
        key = self._keys.get(scorer)
        connections = [connection for connection in self._connections if key and connection.is_ready(key)]
        connection = min(connections, key=lambda connection: len(connection.replies), default=None)
        if key is None or connection is None or connection.channel is None:
            raise EngineUnavailableError
        job_id = next(self._job_ids)
        future = connection.replies[job_id] = asyncio.get_running_loop().create_future()
        arrays = [array.tobytes() for array in cast(ModelScorer, scorer).adapt_queries(queries)]
        job = Job(job_id, key, deadline, arrays, visitor_record, best_count)
        try:
            connection.channel.send_messages(MessageKind.job, job)
            reply = await future
        finally:
            del connection.replies[job_id]
        if isinstance(reply, JobResult):
            return reply
        raise EngineUnavailableError if reply.reason is None else ScoringUnavailableError(reply.reason)
