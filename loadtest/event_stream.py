"""A steady stream of clicks on the items that reranks have as candidates, from another process."""

import itertools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from harness import TrafficSampler, time_requests

EVENTS_PER_SECOND = 1000
BATCH_SIZE = 50


class EventStream:
    """A context manager that sends events to `port` inside each `run`."""

    def __init__(self, port: int, traffic: TrafficSampler) -> None:
        context = multiprocessing.get_context("spawn")
        self._is_running, self._is_ready, self._count = context.Event(), context.Event(), context.Value("q")
        self._seconds = 0.0
        arguments = port, traffic.recent_ids, traffic.newest_time, self._is_running, self._is_ready, self._count
        self._process = context.Process(target=_send_events, args=arguments, daemon=True)

    def __enter__(self) -> Self:
        self._process.start()
        self._is_ready.wait(60)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()

    @contextmanager
    def run(self) -> Iterator[None]:
        started = time.perf_counter()
        self._is_running.set()
        yield
        self._is_running.clear()
        self._seconds += time.perf_counter() - started
        if not self._process.is_alive():
            raise RuntimeError("The process that sends events has failed.")

    def get_count(self) -> int:
        return self._count.value

    def get_rate(self) -> float:
        """Return the events a second that were acknowledged, over all runs."""
        return self._count.value / self._seconds


def _send_events(port, recent_ids, newest_time, is_running, is_ready, count) -> None:
    rng, numbers = np.random.default_rng(0), itertools.count()
    is_ready.set()
    while is_running.wait():
        send_time = time.perf_counter()
        while is_running.is_set():
            users, items = (rng.choice(recent_ids[node_type], BATCH_SIZE).tolist() for node_type in "ui")
            events = [
                {
                    "edge": "click",
                    "source": user,
                    "target": item,
                    "id": f"stream-{number}",
                    "time": newest_time + number,
                    "attributes": {"session_id": user, "click_os": "2"},
                }
                for user, item, number in zip(users, items, numbers, strict=False)
            ]
            time_requests(port, "events", [{"events": events}])
            count.value += BATCH_SIZE
            send_time += BATCH_SIZE / EVENTS_PER_SECOND
            time.sleep(max(0, send_time - time.perf_counter()))
