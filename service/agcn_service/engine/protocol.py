"""The messages between the workers and an engine, which are MessagePack arrays on a Unix socket.

Times are `time.perf_counter` values. That clock is the same in all processes of a host.
"""

import asyncio
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, cast

import msgpack

from agcn_service.errors import DegradedReason

STATUS_INTERVAL_SECONDS = 0.1


class MessageKind(IntEnum):
    models = 0  # From a worker: the `ModelKey` of each model that it uses, which replace the earlier ones.
    job = 1
    status = 2  # From the engine, every STATUS_INTERVAL_SECONDS: the `ModelKey` of each model that it can score now.
    result = 3
    failure = 4


class ModelKey(NamedTuple):
    directory: str
    version: str


class Job(NamedTuple):
    """One query. The engine reads the source's record from the store, so the job sees the source's latest events."""

    id: int
    model: ModelKey
    deadline: float
    arrays: Sequence[bytes]  # Those of a `Queries`, with the candidate features of the model.
    visitor_record: bytes | None  # The source's record, if the store does not have it.
    best_count: int  # If not 0, the whole catalogue is scored too, and the result has this many of the best keys.


class JobResult(NamedTuple):
    id: int
    values: bytes  # The logit of each target as float32, or the keys that `Job.best_count` asks for.
    cold_target_count: int
    is_cold_source: bool
    is_source_known: bool
    store_seconds: float
    sample_seconds: float  # Of the planning on the host. Sampling on the device is a part of `model_seconds`.
    model_seconds: float


class JobFailure(NamedTuple):
    id: int
    reason: DegradedReason | None  # None if the worker should score the job itself.


class Channel(asyncio.Protocol):
    """One end of a connection. `on_message` takes this object, a kind and the fields."""

    def __init__(
        self, on_message: Callable[["Channel", int, Any], None], on_close: Callable[["Channel"], None]
    ) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._unpacker = msgpack.Unpacker(use_list=False)
        self._packer = msgpack.Packer()
        self._transport: asyncio.Transport | None = None
        self.is_writable = False  # It is connected, and the peer is reading.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(4 << 20)
        self.is_writable = True

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_writable = False
        self._on_close(self)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for kind, fields in self._unpacker:
            self._on_message(self, kind, fields)

    def send_messages(self, kind: MessageKind, *messages: object) -> None:
        """Write messages of one kind together. They are dropped if the connection is closed."""
        if self._transport and not self._transport.is_closing():
            self._transport.write(b"".join([self._packer.pack((kind, message)) for message in messages]))

    def close(self) -> None:
        if self._transport:
            self._transport.abort()
