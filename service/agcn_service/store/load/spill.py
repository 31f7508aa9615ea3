"""Tables spilled to disk in buckets, so that a load never holds all edges in memory."""

import mmap
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from agcn_core.arrays import Int64Array

BUCKET_COUNT = 256


class _SpilledBatch(NamedTuple):
    schema: pa.Schema
    file_offset: int
    bucket_starts: Int64Array  # The index of each bucket's first row, and then the row count.


class SpillFile:
    """A table in an unnamed temporary file, so that a killed load leaves nothing behind."""

    def __init__(self) -> None:
        self.row_count = 0
        self.bucket_sizes = np.zeros(BUCKET_COUNT)  # The approximate bytes in each bucket.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._batches: list[_SpilledBatch] = []

    def close(self) -> None:
        self._file.close()

    def add(self, keys: np.ndarray, columns: Mapping[str, Any]) -> None:
        """Append rows. A row's bucket is the low byte of its key."""
        if not len(keys):
            return
        buckets = keys.astype(np.uint8)
        batch = pa.record_batch(dict(columns)).take(np.argsort(buckets, kind="stable"))
        counts = np.bincount(buckets, minlength=BUCKET_COUNT)
        self._batches.append(_SpilledBatch(batch.schema, self._file.tell(), np.concatenate([[0], counts.cumsum()])))
        self._file.write(batch.serialize())
        self.row_count += len(keys)
        self.bucket_sizes += counts * (batch.nbytes / len(keys))

    def read(self, buckets: range) -> pa.RecordBatch | None:
        """Return the rows of `buckets`, or None if there are none. Rows with equal keys keep their insertion order."""
        if not self.bucket_sizes[buckets].any():
            return None
        self._file.flush()
        buffer = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return pa.concat_batches(
            pa.ipc.read_record_batch(buffer[offset:], schema)[starts[buckets.start] : starts[buckets.stop]]
            for schema, offset, starts in self._batches
        )


def group_buckets(bucket_sizes: np.ndarray, max_bytes: int) -> list[range]:
    """Split all buckets into ranges of at most `max_bytes`. A larger bucket is a range of its own."""
    ranges = []
    start = 0
    for bucket in range(1, BUCKET_COUNT + 1):
        if bucket == BUCKET_COUNT or bucket_sizes[start : bucket + 1].sum() > max_bytes:
            ranges.append(range(start, bucket))
            start = bucket
    return ranges
