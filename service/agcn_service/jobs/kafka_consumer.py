"""`agcn events consume`: events from a Kafka topic. Offsets are committed only after the store has the events."""

import asyncio
import gc
import logging
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import orjson
import uvloop
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from pydantic import ValidationError

from agcn_core.config.root import Config
from agcn_core.errors import AgcnError, FieldError
from agcn_core.timestamps import format_time, get_wall_time
from agcn_service.ingestion import convert_events
from agcn_service.schemas import MAX_EVENTS, EventBody, EventsRequest
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.entries import build_event_entries
from agcn_service.store.log.streams import PendingEntry
from agcn_service.store.reader.graph_reader import NOT_LOADED_MESSAGE
from agcn_service.store.stream_status import report_stream_status
from agcn_service.validation_errors import build_field_error

T = TypeVar("T")
_MAX_BATCH_RECORDS = 500
_MAX_PENDING_BATCHES = 10  # This process prepares one batch while the store works on another.
# Parsing is paced, so that it fills the long waits of the other batches for the store, and does not delay short ones.
_RECORDS_PER_TURN, _TURN_INTERVAL_SECONDS = 25, 0.001
_MAX_WAIT_SECONDS = 0.05  # For a batch to fill, and so the delay of an event on a quiet topic.
_RETRY_INTERVAL_SECONDS = 1
_GC_THRESHOLD = 50_000  # Net allocations. With the default of 700, each batch causes many collections.

logger = logging.getLogger("agcn")


def consume_stream(config: Config, url: str, name: str) -> None:
    """Consume the stream `name` into the store at `url`, until interrupted. A failed write is retried without limit.

    Raises:
        AgcnError: If the stream is unknown, Kafka refuses its settings or fails fatally, the file of rejected records
            cannot be written, or the store is unusable at the start.
    """
    if name not in config.streams:
        raise AgcnError(f'There is no stream "{name}"; there is {", ".join(sorted(config.streams)) or "none"}.')
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        store = runner.run(GraphStore.connect(config, url))
        stack.callback(lambda: runner.run(store.close()))
        if store.metadata is None:
            raise AgcnError(NOT_LOADED_MESSAGE)
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        try:
            consumer = _StreamConsumer(config, name, store)
            stack.callback(consumer.close)
            logger.info("Consuming the topic %s.", config.streams[name].topic)
            with suppress(asyncio.CancelledError):
                runner.run(consumer.run())
        except KafkaException as error:
            raise AgcnError(f"streams.{name}: {error.args[0].str()}") from None


def parse_record(message: Message) -> list[EventBody]:
    """Return the events of a record, which is a body of `/v1/events` or one event of it. Raises FieldError."""
    try:
        body = orjson.loads(message.value() or b"")
        request = EventsRequest.model_validate(
            body if isinstance(body, dict) and "events" in body else {"events": [body]}
        )
    except orjson.JSONDecodeError as error:
        raise FieldError("body", f"is not JSON: {error}") from None
    except ValidationError as error:
        raise build_field_error(error) from None
    record_time = message.timestamp()[1]
    for index, event in enumerate(request.events):
        fields = vars(event)  # Assignment through pydantic takes as long as the validation.
        if event.id is None:
            fields["id"] = f"{message.topic()}:{message.partition()}:{message.offset()}:{index}"
        if event.time is None and record_time > 0:  # So that a backlog keeps its times.
            fields["time"] = min(record_time, get_wall_time())
    return request.events


class _StreamConsumer:
    def __init__(self, config: Config, name: str, store: GraphStore) -> None:
        self._config, self._name, self._store = config, name, store
        assert store.metadata is not None
        self._schema = store.metadata.graph_schema
        self._topic = config.streams[name].topic
        self._rejected_file = config.resolve_path(config.streams[name].rejected or f"rejected/{name}.jsonl")
        _append_durably(self._rejected_file, b"")
        self._counts = Counter[str]()
        self._statistics: str | None = None  # librdkafka's latest, until they are reported.
        self._consumer = Consumer(
            {
                "group.id": f"{config.store.prefix}-{name}",
                "auto.offset.reset": "earliest",
                **config.streams[name].kafka,
                "enable.auto.commit": False,
                "statistics.interval.ms": 1000,
                "stats_cb": lambda text: setattr(self, "_statistics", text),
                "error_cb": _handle_error,
                "on_commit": _log_commit_error,
                "logger": logger,
            }
        )
        self._consumer.subscribe([self._topic])

    def close(self) -> None:
        self._consumer.close()

    async def run(self) -> None:
        pending = deque[tuple[asyncio.Task[None], list[Message]]]()
        task = asyncio.current_task()
        assert task is not None
        # An exception from a signal handler would be lost if it were raised inside a callback of the event loop.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            while True:
                if messages := self._read_messages(0 if pending else _MAX_WAIT_SECONDS):
                    pending.append((asyncio.create_task(self._store_messages(messages)), messages))
                if len(pending) >= (_MAX_PENDING_BATCHES if messages else 1):
                    write, stored_messages = pending.popleft()
                    await write
                    self._commit_offsets(stored_messages)
                if self._statistics:
                    await self._report_status(orjson.loads(self._statistics))
                    self._statistics = None
                await asyncio.sleep(0)  # Starts the new task, and lets Ctrl-C cancel this one on a quiet topic.
        finally:
            for write, _ in pending:
                write.cancel()

    def _read_messages(self, timeout_seconds: float) -> list[Message]:
        messages = []
        for message in self._consumer.consume(_MAX_BATCH_RECORDS, timeout_seconds):
            if error := message.error():
                _handle_error(error)
            else:
                messages.append(message)
        return messages

    def _commit_offsets(self, messages: Sequence[Message]) -> None:
        offsets = {message.partition() or 0: (message.offset() or 0) + 1 for message in messages}
        partitions = [TopicPartition(self._topic, partition, offset) for partition, offset in offsets.items()]
        self._consumer.commit(offsets=partitions, asynchronous=True)

    async def _store_messages(self, messages: Sequence[Message]) -> None:
        entries: list[PendingEntry] = []
        rejections: list[tuple[Message, FieldError]] = []
        for part in split_by_count(messages, _RECORDS_PER_TURN):
            try:
                entries += self._build_entries(part)
            except FieldError:
                await self._retry_on_store_error(self._follow_load)
                for message in part:
                    try:
                        entries += self._build_entries([message])
                    except FieldError as error:
                        rejections.append((message, error))
            await asyncio.sleep(_TURN_INTERVAL_SECONDS)
        for batch in split_by_count(entries, MAX_EVENTS):
            result = await self._retry_on_store_error(partial(self._store.add_event_entries, batch))
            self._counts.update(accepted=result.accepted, duplicate=result.duplicates)
        if rejections:
            _append_durably(self._rejected_file, b"".join(_encode_rejection(*rejection) for rejection in rejections))
            self._counts["rejected"] += len(rejections)
            logger.warning("Set %d records aside in %s: %s", len(rejections), self._rejected_file, rejections[0][1])

    def _build_entries(self, messages: Sequence[Message]) -> list[PendingEntry]:
        events = [event for message in messages for event in parse_record(message)]
        return build_event_entries(self._schema, convert_events(self._config, events))

    async def _follow_load(self) -> None:
        """Use the schema of the latest load, which may have added edge types or attributes."""
        await self._store.poll()
        if self._store.metadata is None:
            raise StoreError(NOT_LOADED_MESSAGE)
        self._schema = self._store.metadata.graph_schema

    async def _retry_on_store_error(self, operation: Callable[[], Coroutine[Any, Any, T]]) -> T:
        while True:
            try:
                return await operation()
            except StoreError as error:
                logger.warning("The store failed, and the batch is tried again: %s", error)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
            with suppress(StoreError):
                await self._follow_load()

    async def _report_status(self, statistics: dict[str, Any]) -> None:
        partitions = statistics["topics"].get(self._topic, {}).get("partitions", {}).values()
        lags = {
            # `ls_offset` ends the records that can be read, which those of an open transaction cannot.
            entry["partition"]: max(0, entry["ls_offset"] - max(entry["committed_offset"], entry["lo_offset"], 0))
            for entry in partitions
            if entry["desired"] and entry["ls_offset"] >= 0
        }
        is_connected = lags and any(broker["state"] == "UP" for broker in statistics["brokers"].values())
        with suppress(StoreError):
            await report_stream_status(
                self._store.client, self._store.keys, self._name, self._counts, lags if is_connected else None
            )
            self._counts.clear()


def _handle_error(error: KafkaError) -> None:
    """librdkafka recovers by itself from any error that is not fatal."""
    if error.fatal():
        raise KafkaException(error)
    logger.warning("Kafka: %s", error.str())


def _log_commit_error(error: KafkaError | None, _partitions: list[TopicPartition]) -> None:
    if error:
        logger.warning("Offsets were not committed, so their records may come again and count once: %s", error.str())


def _encode_rejection(message: Message, error: FieldError) -> bytes:
    fields = {
        "time": format_time(get_wall_time()),
        "topic": message.topic(),
        "partition": message.partition(),
        "offset": message.offset(),
        "error": str(error),
        "value": (message.value() or b"").decode(errors="backslashreplace"),
    }
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def _append_durably(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise AgcnError(f"Cannot write {file}: {error.strerror}. Set the stream's `rejected`.") from None
