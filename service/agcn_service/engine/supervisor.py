"""Starting one engine for each GPU, and restarting one that exits or hangs."""

import os
import pickle
import selectors
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agcn_core.config.root import Config
from agcn_core.device.discovery import count_devices
from agcn_service.observability.logging import logger

_HEARTBEAT_TIMEOUT_SECONDS = 30.0
_START_TIMEOUT_SECONDS = 300.0  # Until the first heartbeat, which follows the compilation of the cache's kernels.
_STOP_TIMEOUT_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.1
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60.0


@contextmanager
def run_engines(config: Config, url: str) -> Iterator[list[str]]:
    """Run the engines that `device` calls for while the context is open. It does not wait until they are ready.

    Args:
        config: The project's configuration.
        url: The store's URL.

    Yields:
        The path of each engine's socket, which only this user can open. There is none if no GPU is used.

    Raises:
        AgcnError: If `device` is "cuda" and no GPU is usable.
    """
    device_count = count_devices(config)
    if not device_count:
        yield []
        return
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    device_ids = visible_devices.split(",") if visible_devices else [str(index) for index in range(device_count)]
    is_stopping = threading.Event()
    with tempfile.TemporaryDirectory(prefix="agcn-engine-") as directory:
        paths = [str(Path(directory, str(index))) for index in range(device_count)]
        threads = [
            threading.Thread(target=_supervise_engine, args=((config, url, path), device_id, is_stopping), daemon=True)
            for path, device_id in zip(paths, device_ids, strict=False)
        ]
        for thread in threads:
            thread.start()
        try:
            yield paths
        finally:
            is_stopping.set()
            for thread in threads:
                thread.join()


def _supervise_engine(arguments: tuple[Config, str, str], device_id: str, is_stopping: threading.Event) -> None:
    backoff_seconds = _MIN_BACKOFF_SECONDS
    while True:
        start_time = time.monotonic()
        Path(arguments[-1]).parent.mkdir(0o700, exist_ok=True)  # A cleaner of temporary files may have removed it.
        # In its own session, a Ctrl-C does not reach it, so it still serves while the workers drain.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "agcn_service.engine"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": device_id},
            start_new_session=True,
        ) as process:
            _run_process(process, pickle.dumps(arguments), is_stopping)
        if is_stopping.is_set():
            return
        if time.monotonic() - start_time > 2 * _MAX_BACKOFF_SECONDS:
            backoff_seconds = _MIN_BACKOFF_SECONDS
        logger.warning("The engine ended with status %d, and restarts in %g s.", process.returncode, backoff_seconds)
        if is_stopping.wait(backoff_seconds):
            return
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)


def _run_process(process: subprocess.Popen[bytes], arguments: bytes, is_stopping: threading.Event) -> None:
    """Return once `process` has exited, after ending it if its heartbeats stop or `is_stopping` is set."""
    assert process.stdin is not None and process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write(arguments)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not is_stopping.is_set() and time.monotonic() < deadline:
            if selector.select(_POLL_INTERVAL_SECONDS):
                if not process.stdout.read(4096):
                    break
                deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_SECONDS)
    process.kill()
