"""Work on another thread: an iterator that runs one step ahead, and a function that needs its own event loop."""

import asyncio
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def iterate_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, none of which is None. Each is produced while the caller processes the previous one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def run_outside_event_loop(function: Callable[[], T]) -> T:
    """Call a function that runs its own event loop: on another thread if this one has a loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function).result()
    return function()
