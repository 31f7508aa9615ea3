"""Packing and writing a load's chunks on Spark executors, which need this package but no shared files."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from agcn_core.config.root import StoreSettings
from agcn_core.errors import AgcnError
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.layout import Generation, GenerationMetadata
from agcn_service.store.load.bulk_writer import open_bulk_writer
from agcn_service.store.load.chunks import GraphChunk, GraphChunks, write_chunk

_MAX_CONCURRENT_JOBS = 16  # The driver holds the chunk of each in memory.


def write_with_spark(
    url: str, settings: StoreSettings, metadata: GenerationMetadata, chunks: GraphChunks, bucket_ranges: list[range]
) -> Iterator[int]:
    """Write a chunk for each bucket range, and yield its node count. Spark's own configuration selects the master."""
    from py4j.protocol import Py4JError  # type: ignore[import-untyped]
    from pyspark.errors import PySparkException

    read_lock = threading.Lock()

    def run_job(buckets: range) -> int:
        # A broadcast, because the size of a task's data is limited.
        with read_lock:
            broadcast = context.broadcast(chunks.read(buckets))
        try:
            task = context.parallelize([0], 1).map(lambda _: _run_task(url, settings, metadata, broadcast.value))
            [result] = task.collect()
        finally:
            broadcast.destroy()
        if isinstance(result, str):
            raise AgcnError(f"A Spark task failed: {result}")
        return int(result)

    try:
        with _open_spark_context() as context, ThreadPoolExecutor(_MAX_CONCURRENT_JOBS) as executor:
            yield from executor.map(run_job, bucket_ranges)
    except (Py4JError, PySparkException) as error:
        raise AgcnError(f"Spark failed: {_extract_cause(error)}") from None


@contextmanager
def _open_spark_context() -> Iterator[Any]:
    """Yield the caller's active SparkContext, or a temporary one."""
    from pyspark import SparkContext

    if SparkContext._active_spark_context is not None:
        yield SparkContext.getOrCreate()
        return
    with SparkContext(appName="agcn load") as context:
        if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            context.pythonExec = sys.executable  # The python3 on the PATH may not have this package.
        yield context


def _run_task(url: str, settings: StoreSettings, metadata: GenerationMetadata, chunk: GraphChunk) -> int | str:
    """Write `chunk` on an executor. Returns its node count, or an error message."""
    try:
        with connect_blocking(url, settings) as (portal, logs), open_bulk_writer(portal, logs) as write:
            return write_chunk(Generation(logs.keys, metadata), chunk, write)
    except AgcnError as error:
        return str(error)


def _extract_cause(error: Any) -> str:
    """Return the last line of `error` that is not part of a stack trace."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    return next((line for line in reversed(lines) if "Error" in line or "Exception" in line), lines[0])[:300]
