"""Peak memory measurement. A process's peak never decreases, so each measured job runs in a fresh process."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def get_peak_memory_bytes() -> int:
    """Return this process's peak resident memory so far."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def run_in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)` from a spawned process, in which `get_peak_memory_bytes` covers only that call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()
