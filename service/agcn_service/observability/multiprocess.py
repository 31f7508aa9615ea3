"""What prometheus-client's multiprocess mode lacks, for a service with several workers.

The library writes each process's values to files in PROMETHEUS_MULTIPROC_DIR, and merges them. Two things are added:

- Detecting a dead worker. The library expects the supervisor to call `mark_process_dead`, and uvicorn has no hook for
  that, so each worker holds a lock on a file.
- Recovering from a cleaner of temporary files. The library keeps writing to a removed file, and has no public call
  that reopens it, so `reset_value_class` replaces its table of open files.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client import Metric, values
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def share_metrics_across_workers(worker_count: int) -> Iterator[None]:
    """Make the workers that start inside this context report their combined metrics.

    Args:
        worker_count: The number of worker processes. A single worker keeps its metrics in memory.
    """
    with ExitStack() as stack:
        # An inherited directory can hold the files of other programs, or of an earlier run.
        if (inherited_directory := os.environ.pop(DIRECTORY_VARIABLE, None)) is not None:
            stack.callback(os.environ.update, {DIRECTORY_VARIABLE: inherited_directory})
        if worker_count > 1:
            os.environ[DIRECTORY_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory(prefix="agcn-metrics-"))
            stack.callback(os.environ.pop, DIRECTORY_VARIABLE)
        yield


def reset_value_class() -> Any:
    """Repeat the choice of storage that the library makes on import, and return the new value class.

    Series that are created afterwards follow the current DIRECTORY_VARIABLE, and open their files again.
    """
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
    return values.ValueClass


class WorkerFiles:
    """One worker's files in the shared directory. It is not thread-safe, except for `merge_all_workers`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pid = os.getpid()
        self._value_paths: set[Path] = set()
        self._lock_file = ExitStack()
        self._open_files = ExitStack()
        # A dead worker may have had the same process id.
        mark_process_dead(self._pid, str(directory))  # type: ignore[no-untyped-call]
        self._acquire_lock()
        self._open_files.callback(reset_value_class().close_all_files)

    def track_value_file(self, prefix: str) -> None:
        """Note that the library is about to write to this worker's file `prefix`, such as "gauge_livemax"."""
        path = self._directory / f"{prefix}_{self._pid}.db"
        if path not in self._value_paths:
            self._ensure_directory()
            self._value_paths.add(path)

    def restore_lock_file(self) -> None:
        if not _get_lock_path(self._directory, self._pid).exists():
            self._acquire_lock()

    def has_all_value_files(self) -> bool:
        return all(path.exists() for path in self._value_paths)

    @contextmanager
    def reopen_value_files(self) -> Iterator[None]:
        """Series that are created inside this context use new files. If it succeeds, all older series are invalid."""
        self._ensure_directory()
        value_class = reset_value_class()
        try:
            yield
            self._open_files.close()
        finally:
            self._open_files.callback(value_class.close_all_files)

    def merge_all_workers(self) -> list[Metric]:
        """Return the metrics of all workers, without the gauges of dead workers."""
        paths = [
            path
            for path in sorted(self._directory.glob("*.db"))
            if not path.name.startswith("gauge_live") or _is_writer_running(path)
        ]
        return list(MultiProcessCollector.merge(paths))  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._lock_file.close()
        self._open_files.close()
        values.ValueClass = values.MutexValue  # The directory is about to be removed.

    def _acquire_lock(self) -> None:
        """The kernel releases the lock when this worker dies, which tells the others to omit its gauges."""
        self._ensure_directory()
        self._lock_file.close()
        file = self._lock_file.enter_context(_get_lock_path(self._directory, self._pid).open("wb"))
        fcntl.flock(file, fcntl.LOCK_EX)

    def _ensure_directory(self) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._directory.lstat().st_uid != os.geteuid():
            raise PermissionError(f"Another user owns the metrics directory {self._directory}.")


def _get_lock_path(directory: Path, pid: int | str) -> Path:
    return directory / f"{pid}.lock"


def _is_writer_running(value_path: Path) -> bool:
    pid = value_path.stem.rpartition("_")[2]
    with suppress(FileNotFoundError), _get_lock_path(value_path.parent, pid).open() as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
