"""Store reads that run as tasks, so that concurrent requests share them and no request's deadline cancels them."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_BACKGROUND_READS = 32


class SharedReads(Generic[T]):
    """Runs `read`, which must fill the cache itself, once for each key that is requested while it is in flight."""

    def __init__(self, read: Callable[[list[int]], Coroutine[Any, Any, T]]) -> None:
        self._read = read
        self._tasks: set[asyncio.Task[T]] = set()
        self._task_by_key: dict[int, asyncio.Task[T]] = {}

    async def submit(self, find_missing: Callable[[], Collection[int]]) -> set[asyncio.Task[T]]:
        """Return tasks that together read the keys of `find_missing()`.

        If that takes a new task and MAX_BACKGROUND_READS are running, wait for one and call `find_missing` again.
        """
        while True:
            keys = find_missing()
            new_keys = [key for key in keys if key not in self._task_by_key]
            if not new_keys or len(self._tasks) < MAX_BACKGROUND_READS:
                break
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        if new_keys:
            task = asyncio.create_task(self._run_read(new_keys))
            task.add_done_callback(retrieve_exception)
            self._tasks.add(task)
            self._task_by_key.update(dict.fromkeys(new_keys, task))
        return {self._task_by_key[key] for key in keys}

    def is_reading(self, keys: Iterable[int]) -> bool:
        return not self._task_by_key.keys().isdisjoint(keys)

    def stop_sharing(self, keys: Iterable[int] | None) -> None:
        """Keep later requests for `keys` (None: all keys) from joining the reads that are in flight."""
        if keys is None:
            self._task_by_key.clear()
        elif self._task_by_key:
            for key in keys:
                self._task_by_key.pop(key, None)

    async def _run_read(self, keys: list[int]) -> T:
        task = asyncio.current_task()
        try:
            return await self._read(keys)
        finally:  # Not in a done callback: until that runs, a request could join the finished task.
            self._tasks.discard(task)
            self.stop_sharing([key for key in keys if self._task_by_key.get(key) is task])


def retrieve_exception(task: asyncio.Task[Any]) -> None:
    """A done callback that keeps asyncio from logging the exception of a task whose waiters were all cancelled."""
    if not task.cancelled():
        task.exception()


async def wait_for_results(tasks: Collection[asyncio.Task[T]]) -> list[T]:
    """Return the results of `tasks`, or raise the first exception. Cancelling the caller does not cancel them."""
    return [await asyncio.shield(task) for task in tasks]
