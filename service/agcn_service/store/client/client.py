"""Sending commands to one server or to the shards of a cluster. redis-py tracks the cluster's topology."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any, Self

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import RedisClusterException, RedisError

from agcn_service.store.client.connection import MultiplexedConnection, pack_command
from agcn_service.store.client.connection_pool import (
    SENTINEL_MESSAGE,
    Address,
    ConnectionPool,
    format_address,
    validate_server,
)
from agcn_service.store.errors import SlotMigrationError, StoreError

Command = tuple[bytes, tuple[Any, ...]]  # A key that selects the shard, and the arguments.

_TOPOLOGY_REFRESH_INTERVAL_SECONDS = 0.2
_MIGRATION_TIMEOUT_SECONDS = 10
_MIGRATION_RETRY_SECONDS = 0.05
_MAX_REDIRECTS = 3  # Without a delay.


def build_command(name: str, key: bytes, *arguments: Any) -> Command:
    """Return the Redis command `name`, whose first argument is `key`."""
    return key, (name, key, *arguments)


def build_script_command(name: str, keys: Sequence[bytes], *arguments: Any) -> Command:
    """Return the command that runs `store/lua/{name}.lua` with `keys` as KEYS and `arguments` as ARGV."""
    # EVAL rather than EVALSHA: the scripts are short, and a new primary does not have them cached.
    return keys[0], ("EVAL", _read_script(name), len(keys), *keys, *arguments)


@cache
def _read_script(name: str) -> bytes:
    return files("agcn_service.store").joinpath("lua", f"{name}.lua").read_bytes()


class RedisClient:
    """Sends each command at most once, unless a cluster rejected it unexecuted. Every failure is a StoreError.

    Attributes:
        redis: redis-py's client for the same URL. Call it inside `translate_errors`.
        cluster: The same object if the store is a cluster, else None.
    """

    def __init__(self, url: str, replicas: int, timeout: float) -> None:
        if "sentinel" in url.partition(":")[0].lower():
            raise StoreError(SENTINEL_MESSAGE)
        self._url, self._replica_count = url, replicas
        self._options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._options |= {"retry": Retry(NoBackoff(), 0), "protocol": 2}
        try:
            standalone = Redis.from_url(url, **self._options)
            settings: Any = standalone.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            # The cause could quote a part of the password.
            raise StoreError("store.url is not a valid redis://, rediss:// or unix:// URL.") from None
        self.redis: Redis | RedisCluster = standalone
        self.cluster: RedisCluster | None = None
        self._password: str | None = settings.password
        self._url_address: Address = getattr(settings, "path", None) or (settings.host, settings.port)
        self._pool = ConnectionPool(settings, self._handle_error)
        self._refresh_task: asyncio.Task[None] | None = None

    @classmethod
    async def connect(cls, url: str, replicas: int = 0, timeout: float = 2) -> Self:
        """Connect to a store.

        Args:
            url: The URL of one server, or of any node of a cluster.
            replicas: The number of replicas that must acknowledge each write.
            timeout: The seconds without a reply after which pending commands fail.

        Raises:
            StoreError: If `url` is invalid, or the server is unreachable or unsupported.
        """
        client = cls(url, replicas, timeout)
        try:
            await client._handshake()
        except BaseException:
            await client.close()
            raise
        return client

    async def _handshake(self) -> None:
        if validate_server(await self.send_to_server(self._url_address, "HELLO", 2)) == b"cluster":
            with self.translate_errors():
                # A refresh of the topology then asks the URL's address first, and next the nodes that it last saw.
                self.cluster = RedisCluster.from_url(self._url, dynamic_startup_nodes=False, **self._options)
                self.redis = self.cluster
                await self.cluster.initialize()

    async def close(self) -> None:
        """Close all connections. Pending commands fail."""
        await self._pool.close()
        if self._refresh_task:
            self._refresh_task.cancel()
            await asyncio.gather(self._refresh_task, return_exceptions=True)
        with suppress(StoreError), self.translate_errors():
            await self.redis.aclose()
        await asyncio.sleep(0)  # Transports release their sockets in the loop's next iteration.

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise the exceptions of `self.redis` as StoreError."""
        try:
            yield
        except (RedisError, RedisClusterException, OSError) as error:
            raise self._handle_error(self._url_address, error) from None

    def list_primaries(self) -> list[Address]:
        """Return the address of each shard's primary."""
        if self.cluster is None:
            return [self._url_address]
        return [(node.host, int(node.port)) for node in self.cluster.get_primaries()]

    async def send_to_server(self, address: Address, *arguments: Any) -> Any:
        """Send the command `arguments` to the server at `address`, and return its reply."""
        connection = await self._pool.acquire(address, is_for_writes=True)
        [reply] = await connection.send([pack_command(arguments)])
        if isinstance(reply, Exception):
            raise self._handle_error(address, reply)
        return reply

    async def read_info(self, address: Address, *sections: str) -> dict[str, str]:
        """Return the fields of the INFO `sections` of the server at `address`. A rejected section has none."""
        connection, fields = await self._pool.acquire(address, is_for_writes=False), dict[str, str]()
        for reply in await connection.send([pack_command(("INFO", name)) for name in sections]):
            if isinstance(reply, StoreError):
                raise self._handle_error(address, reply)
            if isinstance(reply, bytes):
                fields.update(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())
        return fields

    def select_shard_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        """Return one of `keys` for each shard that owns any of them."""
        return list({self._find_shard(key): key for key in keys}.values())

    async def read(self, command: Command) -> Any:
        """Return the reply to `command`, without waiting for replicas."""
        connection = None if self.cluster else self._pool.find_open(self._url_address, False)
        if connection is None:
            return (await self._execute([command], write=False, await_migration=True))[0]
        [reply] = await connection.send([pack_command(command[1])])
        if isinstance(reply, Exception):
            raise self._handle_error(self._url_address, reply)
        return reply

    async def write(self, command: Command) -> Any:
        """Return the reply to `command`, once the configured number of replicas have acknowledged it."""
        return (await self.execute_many([command], write=True))[0]

    async def execute_many(self, commands: Sequence[Command], write: bool = False) -> list[Any]:
        """Pipeline commands to all their shards in parallel.

        Args:
            commands: The commands. Those for one shard run in order.
            write: Whether to wait for replicas, and for the end of any slot migration that splits a command's keys.

        Returns:
            The reply to each command.

        Raises:
            SlotMigrationError: If a migration splits the keys of a read, so that the caller can read single keys.
            StoreError: If any command fails, or too few replicas acknowledge a write.
        """
        return await self._execute(commands, write, await_migration=write)

    async def _execute(self, commands: Sequence[Command], write: bool, await_migration: bool) -> list[Any]:
        indices_by_shard: dict[Address, list[int]] = {}
        for index, (key, _) in enumerate(commands):
            indices_by_shard.setdefault(self._find_shard(key), []).append(index)
        packed = [pack_command(arguments) for _, arguments in commands]
        connections = [await self._pool.acquire(address, write) for address in indices_by_shard]
        futures = [
            self._send(connection, [packed[index] for index in indices], write)
            for connection, indices in zip(connections, indices_by_shard.values(), strict=True)
        ]
        timeout = max(_MIGRATION_TIMEOUT_SECONDS, self._options["socket_timeout"]) if await_migration else 0
        deadline = time.monotonic() + timeout
        replies: list[Any] = [None] * len(commands)
        for (address, indices), future in zip(indices_by_shard.items(), futures, strict=True):
            shard_replies = await future
            for index, reply in zip(indices, shard_replies, strict=False):
                if isinstance(reply, Exception):
                    replies[index] = await self._follow_redirects(address, reply, commands[index], write, deadline)
                else:
                    replies[index] = reply
            self._check_replicas(address, shard_replies[len(indices) :])
        return replies

    def _send(self, connection: MultiplexedConnection, packed: list[bytes], write: bool) -> asyncio.Future[list[Any]]:
        if write and self._replica_count:
            return connection.send_replicated(packed, self._replica_count)
        return connection.send(packed)

    def _find_shard(self, key: bytes) -> Address:
        if self.cluster is None:
            return self._url_address
        try:
            node = self.cluster.nodes_manager.get_node_from_slot(key_slot(key))
        except (RedisError, RedisClusterException) as error:
            raise self._handle_error(self._url_address, error) from None
        return node.host, int(node.port)

    def _check_replicas(self, address: Address, wait_replies: list[Any]) -> None:
        for count in wait_replies:
            if isinstance(count, Exception):
                raise self._handle_error(address, count)
            if count < self._replica_count:
                raise StoreError(
                    f"Only {count} of {self._replica_count} replicas of {format_address(address)} confirmed a write."
                )

    async def _follow_redirects(
        self, address: Address, reply: Any, command: Command, write: bool, deadline: float
    ) -> Any:
        """Resend `command` after MOVED, ASK or TRYAGAIN, which a server replies only instead of executing it.

        A migrating slot rejects a command with several keys unless all of them exist on one node. So a command that
        creates a key can succeed only after the migration, and is retried until `deadline`.
        """
        key, arguments = command
        redirect_count = 0
        while True:
            error = self._handle_error(address, reply)
            code, _, details = str(reply).partition(" ")
            if not self.cluster or code not in ("MOVED", "ASK", "TRYAGAIN"):
                raise error
            if code != "TRYAGAIN" and redirect_count < _MAX_REDIRECTS:
                host, _, port = details.split()[1].rpartition(":")
                address = host or address[0], int(port)
                redirect_count += 1
            elif time.monotonic() < deadline:
                await asyncio.sleep(_MIGRATION_RETRY_SECONDS)
                address = self._find_shard(key)
                redirect_count = 0
            else:
                raise error
            prefix = [pack_command(("ASKING",))] if code == "ASK" and redirect_count else []
            replies = await self._send(
                await self._pool.acquire(address, write), [*prefix, pack_command(arguments)], write
            )
            reply, *wait_replies = replies[len(prefix) :]
            if not isinstance(reply, Exception):
                self._check_replicas(address, wait_replies)
                return reply

    def _handle_error(self, address: Address, error: Exception) -> StoreError:
        """React to a failure of the server at `address`, and return the exception to raise."""
        # A replica may have taken over, or a slot may have moved.
        if self.cluster and (self._refresh_task is None or self._refresh_task.done()):
            self._refresh_task = asyncio.create_task(_refresh_topology(self.cluster))
        text, server = " ".join(str(error).split()), f"The store at {format_address(address)}"
        if isinstance(error, StoreError):
            return StoreError(text)
        if text.startswith("READONLY"):  # After a failover the same host name resolves to another server.
            self._pool.retire_connections(address)
        if text.startswith("TRYAGAIN"):
            return SlotMigrationError(f"{server} is moving these keys to another shard; try again.")
        if "'maxmemory'" in text:
            return StoreError(f"{server} is full. Raise its maxmemory: a load needs memory for two graphs.")
        if text.startswith(("NOAUTH", "WRONGPASS")):
            return StoreError(f"{server} needs another user name or password than store.url gives.")
        if self._password:
            text = text.replace(self._password, "***")
        return StoreError(f"{server} failed: {text[:300]}")


async def _refresh_topology(cluster: RedisCluster) -> None:
    with suppress(RedisError, RedisClusterException, OSError):
        await cluster.nodes_manager.initialize()
    await asyncio.sleep(_TOPOLOGY_REFRESH_INTERVAL_SECONDS)
