"""Sending a load's writes in the background, so that the server runs them while the next ones are packed."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from anyio.from_thread import BlockingPortal

from agcn_service.store.client.client import Command
from agcn_service.store.log.store_logs import StoreLogs

# Each pipeline waits several times for the GIL, but the server may run all of it before it serves another client.
_WRITES_PER_PIPELINE = 3

WriteCommands = Callable[[list[Command]], object]


@contextmanager
def open_bulk_writer(portal: BlockingPortal, logs: StoreLogs) -> Iterator[WriteCommands]:
    """Yield a function that queues a write of idempotent commands. All are complete after a normal exit.

    Raises:
        StoreError: From a later call of that function, or at the exit, if a write fails.
    """
    queued_writes: list[list[Command]] = []
    pipelines: list[Future[None]] = []  # At most one is in flight.

    def send_pipeline() -> None:
        if pipelines:
            pipelines.pop().result()
        commands = [command for write in queued_writes for command in write]
        queued_writes.clear()
        pipelines.append(portal.start_task_soon(logs.write_evicting, commands))

    def queue_write(commands: list[Command]) -> None:
        queued_writes.append(commands)
        if len(queued_writes) == _WRITES_PER_PIPELINE:
            send_pipeline()

    try:
        yield queue_write
        send_pipeline()
        pipelines[0].result()
    finally:
        wait(pipelines)  # A failed load frees its keys next, so no write may follow.
