"""Conversion of embedded data that version 0.1.0 wrote with a recent Redis, in encodings that Valkey cannot read."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO, Any, cast

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from agcn_service.store.embedded.supervisor import set_parent_death_signal
from agcn_service.store.errors import StoreError

_CONVERSION_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.05


def convert_data(data_directory: Path, server_lock: IO[str]) -> None:
    """Have the `redis-server` on the PATH rewrite the append-only file as plain commands, which Valkey reads.

    Redis replaces the file atomically, so a failed conversion leaves the data as it was.

    Args:
        data_directory: The embedded store's directory.
        server_lock: The locked `server.lock`. Redis inherits it, so that no other server starts while it runs.
    """
    problem = f"The embedded store in {data_directory} was written by a Redis whose encoding Valkey cannot read"
    remedy = "Put that version of redis-server on the PATH for one command, which converts the data."
    if (program := shutil.which("redis-server")) is None:
        raise StoreError(f"{problem}. {remedy}")
    log_path = data_directory / "server.log"
    with tempfile.TemporaryDirectory(prefix="agcn-", dir="/tmp") as socket_directory, log_path.open("w") as log:
        socket_path = f"{socket_directory}/store.sock"
        options = ["--port", "0", "--unixsocket", socket_path, "--save", "", "--loglevel", "warning"]
        options += ["--appendonly", "yes", "--aof-use-rdb-preamble", "no"]
        with subprocess.Popen(
            [str(Path(program).absolute()), *options],
            cwd=data_directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[server_lock.fileno()],
            umask=0o077,
            preexec_fn=set_parent_death_signal,
        ) as server:
            try:
                converted = _rewrite_aof(server, socket_path)
            finally:
                server.kill()
    if not converted:
        raise StoreError(f"{problem}, and {program} did not convert it (see {log_path}). {remedy}")


def _rewrite_aof(server: subprocess.Popen[bytes], socket_path: str) -> bool:
    """Return whether BGREWRITEAOF succeeded before `server` exited or the timeout passed."""
    deadline, requested = time.monotonic() + _CONVERSION_TIMEOUT_SECONDS, False
    with redis.Redis(
        unix_socket_path=socket_path, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=10
    ) as client:
        while server.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            try:
                if not requested:
                    client.bgrewriteaof()
                    requested = True
                info = cast(dict[str, Any], client.info("persistence"))
            except (redis.ConnectionError, redis.TimeoutError):  # It is starting, or loading the data.
                continue
            except redis.RedisError:
                return False
            if not info["aof_rewrite_in_progress"] and not info["aof_rewrite_scheduled"]:
                return bool(info["aof_last_bgrewrite_status"] == "ok")
    return False
