"""Real Redis servers and clusters on loopback, for tests and benchmarks."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from agcn_service.store.embedded.launcher import get_server_path

_SHARD_COUNT = 3
_CLUSTER_OPTIONS = (
    *("--cluster-enabled", "yes"),
    *("--cluster-node-timeout", 1000),
    *("--cluster-replica-validity-factor", 0),
    *("--repl-diskless-sync-delay", 0),
    *("--repl-ping-replica-period", 1),
)


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are free at the time of the call."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition: Callable[[], object], timeout_seconds: float = 30) -> None:
    """Poll `condition` until it returns a true value.

    Args:
        condition: The predicate. A Redis connection error or timeout counts as false.
        timeout_seconds: The maximum time to poll.

    Raises:
        AssertionError: If `condition` is still false after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(redis.ConnectionError, redis.TimeoutError):
            if condition():
                return
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.02)


class RedisServer:
    """A server process, as `run_redis_server` yields it.

    Attributes:
        port: The loopback port on which it listens.
        url: The value for `store.url`.
        client: A redis-py client without retries.
        process: The most recently started process.
    """

    process: subprocess.Popen[bytes]

    def __init__(self, data_directory: str, options: Iterable[object], program: str | Path, port: int) -> None:
        self.port = port
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis("127.0.0.1", port, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=5)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", data_directory, "--save", ""]
        self._command += ["--appendonly", "yes", "--appendfsync", "no"]  # A later option overrides these.
        self._command += map(str, options)

    def start(self) -> None:
        """Start the process and wait for its PING reply. After `kill`, it reuses the port and the data directory."""
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping)

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to exit."""
        self.process.kill()
        self.process.wait()
        self.client.close()

    @contextmanager
    def freeze(self) -> Iterator[None]:
        """Suspend the process with SIGSTOP for the duration of the block. Its connections stay open."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def run_redis_server(
    *options: object, program: str | Path | None = None, port: int | None = None
) -> Iterator[RedisServer]:
    """Run a server with a temporary data directory, and kill it on exit.

    Args:
        *options: Command-line arguments, as in `run_redis_server("--appendonly", "no")`.
        program: The executable. The default is `redis-server` on the `PATH`, else the embedded server's.
        port: The port to listen on. The default is a free one.

    Yields:
        The server, once it accepts commands.
    """
    # The child process of an AOF rewrite can outlive its server, and create a file during the cleanup.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as data_directory:
        program = program or shutil.which("redis-server") or get_server_path()
        server = RedisServer(data_directory, options, program, port or find_free_ports(1)[0])
        try:
            server.start()
            yield server
        finally:
            server.kill()


def _run_cluster_command(server: RedisServer, *arguments: object) -> Any:
    return server.client.execute_command("CLUSTER", *arguments)  # type: ignore[no-untyped-call]


def _get_replication_info(server: RedisServer) -> Any:
    return server.client.info("replication")


def get_node_id(server: RedisServer) -> bytes:
    """Return the id of `server` in its cluster."""
    return bytes(_run_cluster_command(server, "MYID"))


class RedisTestCluster:
    """The servers of a cluster, as `run_redis_cluster` yields them.

    Attributes:
        servers: The initial primaries, followed by their replicas in the same order.
        url: The value for `store.url`, which names the first server.
    """

    def __init__(self, servers: list[RedisServer]) -> None:
        self.servers = servers
        self.url = servers[0].url

    def list_primaries(self) -> list[RedisServer]:
        """Return the running servers that are currently primaries."""
        return [server for server in self._list_running() if _get_replication_info(server)["role"] == "master"]

    def find_key_owner(self, key: bytes) -> RedisServer:
        """Return the primary that serves the slot of `key`."""
        slot = key_slot(key)
        slot_ranges = _run_cluster_command(self._list_running()[0], "SLOTS")
        [port] = [port for first, last, (_, port, *_), *_ in slot_ranges if first <= slot <= last]
        return next(server for server in self.servers if server.port == port)

    def is_healthy(self) -> bool:
        """Return whether every shard has a primary and every running server reports `cluster_state:ok`."""
        states = [_run_cluster_command(server, "INFO") for server in self._list_running()]
        return len(self.list_primaries()) == _SHARD_COUNT and all(b"cluster_state:ok" in state for state in states)

    def _list_running(self) -> list[RedisServer]:
        return [server for server in self.servers if server.process.poll() is None]


def _has_discovered(server: RedisServer, peer: RedisServer) -> bool:
    return get_node_id(peer) in _run_cluster_command(server, "NODES")


def _form_cluster(servers: list[RedisServer], bus_ports: list[int]) -> None:
    primaries, replicas = servers[:_SHARD_COUNT], servers[_SHARD_COUNT:]
    for index, server in enumerate(servers):
        _run_cluster_command(server, "SET-CONFIG-EPOCH", index + 1)
    for index, primary in enumerate(primaries):
        first_slot = index * REDIS_CLUSTER_HASH_SLOTS // _SHARD_COUNT
        last_slot = (index + 1) * REDIS_CLUSTER_HASH_SLOTS // _SHARD_COUNT - 1
        _run_cluster_command(primary, "ADDSLOTSRANGE", first_slot, last_slot)
    for index, server in enumerate(servers):
        for peer, bus_port in zip(servers[:index], bus_ports, strict=False):
            _run_cluster_command(server, "MEET", "127.0.0.1", peer.port, bus_port)
    for primary, replica in zip(primaries, replicas, strict=True):
        wait_until(partial(_has_discovered, replica, primary))
        _run_cluster_command(replica, "REPLICATE", get_node_id(primary))
    wait_until(lambda: all(_get_replication_info(replica).get("master_link_status") == "up" for replica in replicas))
    wait_until(lambda: all(_run_cluster_command(server, "NODES").count(b"slave") == _SHARD_COUNT for server in servers))


@contextmanager
def run_redis_cluster(program: str | Path | None = None) -> Iterator[RedisTestCluster]:
    """Run three primaries with one replica each. A failover takes about two seconds.

    Args:
        program: The executable, as for `run_redis_server`.

    Yields:
        The cluster, once it is healthy and every replica is connected.
    """
    server_count = 2 * _SHARD_COUNT
    ports = find_free_ports(2 * server_count)
    client_ports, bus_ports = ports[:server_count], ports[server_count:]
    with ExitStack() as stack:
        servers = []
        for port, bus_port in zip(client_ports, bus_ports, strict=True):
            options = (*_CLUSTER_OPTIONS, "--cluster-port", bus_port)
            servers.append(stack.enter_context(run_redis_server(*options, program=program, port=port)))
        _form_cluster(servers, bus_ports)
        cluster = RedisTestCluster(servers)
        wait_until(cluster.is_healthy)
        yield cluster
