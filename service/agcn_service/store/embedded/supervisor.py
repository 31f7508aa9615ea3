"""The process that runs the embedded server for as long as any command holds a shared lock on `users.lock`.

The kernel drops a dead process's locks, so the server also stops after a SIGKILL. This file is run as a script, in the
data directory, with the descriptor of the locked `server.lock`, the socket's directory, which it removes at the end,
and the server's command.
"""

import ctypes
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

SOCKET_NAME = "store.sock"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_MAX_RESTART_DELAY_SECONDS = 5.0
_STOP_TIMEOUT_SECONDS = 10


def ping_server(socket_path: str, timeout_seconds: float) -> str:
    """Return the reply to PING, or an empty string if no server listens. Raise TimeoutError if it does not reply."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_seconds)
            connection.connect(socket_path)
            connection.sendall(b"PING\r\n")
            return connection.recv(1024).decode(errors="replace").strip()
    except (FileNotFoundError, ConnectionError, BlockingIOError):
        return ""


def set_parent_death_signal() -> None:
    """Make the calling process receive SIGTERM when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _supervise_server(server_lock: int, socket_path: str, command: list[str]) -> None:
    # This lock is held until the process ends, so that a new command waits for the old server to be gone.
    users_lock = os.open("users.lock", os.O_RDWR)
    lock_waiter = threading.Thread(target=fcntl.flock, args=(users_lock, fcntl.LOCK_EX), daemon=True)
    lock_waiter.start()
    has_run, restart_delay = False, _POLL_SECONDS
    while lock_waiter.is_alive():
        start_time = time.monotonic()
        with subprocess.Popen(command, pass_fds=[server_lock], preexec_fn=set_parent_death_signal) as server:
            while lock_waiter.is_alive() and server.poll() is None:
                with suppress(TimeoutError):
                    has_run = has_run or ping_server(socket_path, _POLL_SECONDS) == "+PONG"
                lock_waiter.join(_POLL_SECONDS)
            _stop_server(server)
        # A `kill` can precede the first successful ping. SIGTERM makes the server exit with status 0.
        if not has_run and server.returncode not in (0, -signal.SIGTERM, -signal.SIGKILL):
            return  # It cannot start, and the waiting command reports the cause.
        if time.monotonic() - start_time > _MAX_RESTART_DELAY_SECONDS:
            restart_delay = _POLL_SECONDS
        lock_waiter.join(restart_delay)
        restart_delay = min(2 * restart_delay, _MAX_RESTART_DELAY_SECONDS)


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()  # Acknowledged writes are already in the append-only file.


if __name__ == "__main__" and os.fork() == 0:  # The fork lets it outlive the command that started it.
    # Only `users.lock` ends this process. A handler, unlike SIG_IGN, is not inherited by the server.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _supervise_server(int(sys.argv[1]), f"{sys.argv[2]}/{SOCKET_NAME}", sys.argv[3:])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
