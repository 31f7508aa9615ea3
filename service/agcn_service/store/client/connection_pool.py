"""The open connections to each server. redis-py parses the URL."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

from agcn_service.store.client.connection import MultiplexedConnection, pack_command
from agcn_service.store.errors import StoreError

Address = tuple[str, int] | str  # A host and a port, or the path of a Unix socket.

SENTINEL_MESSAGE = (
    "store.url names Redis Sentinel, which is not supported. "
    "Use an address that always leads to the primary, or a Redis Cluster."
)


class _PoolKey(NamedTuple):
    address: Address
    is_for_writes: bool  # Writes have their own connection, because WAIT blocks it.


def format_address(address: Address) -> str:
    """Return "HOST:PORT", or the path of a Unix socket."""
    return address if isinstance(address, str) else f"{address[0]}:{address[1]}"


def validate_server(hello_reply: list[Any]) -> bytes:
    """Return the server's mode, such as b"cluster".

    Raises:
        StoreError: If `hello_reply` is from a Sentinel, or from a Redis older than version 7.
    """
    fields: dict[bytes, bytes] = dict(zip(hello_reply[::2], hello_reply[1::2], strict=True))
    if fields[b"mode"] == b"sentinel":
        raise StoreError(SENTINEL_MESSAGE)
    if int(fields[b"version"].split(b".")[0]) < 7:
        raise StoreError(f"The store runs version {fields[b'version'].decode()}; it needs Redis 7 or Valkey.")
    return fields[b"mode"]


class ConnectionPool:
    """One connection for reads and one for writes to each server. A lost connection is reopened on its next use."""

    def __init__(self, settings: Any, handle_error: Callable[[Address, Exception], StoreError]) -> None:
        """Create an empty pool.

        Args:
            settings: An unconnected redis-py connection, which holds the URL's credentials, timeouts and TLS context.
            handle_error: Called with each failure to connect. It returns the exception to raise.
        """
        self._settings, self._handle_error = settings, handle_error
        self._connections: dict[_PoolKey, MultiplexedConnection] = {}
        self._replaced_connections: WeakSet[MultiplexedConnection] = WeakSet()  # They may have pending commands.
        self._open_tasks: dict[_PoolKey, asyncio.Task[MultiplexedConnection | StoreError]] = {}

    def find_open(self, address: Address, is_for_writes: bool) -> MultiplexedConnection | None:
        """Return the connection to `address` if it is open, without waiting."""
        connection = self._connections.get(_PoolKey(address, is_for_writes))
        return connection if connection and connection.is_open else None

    async def acquire(self, address: Address, is_for_writes: bool) -> MultiplexedConnection:
        """Return the connection to `address`. Concurrent callers share one attempt to open it.

        Raises:
            StoreError: If the server cannot be reached, or refuses the login.
        """
        if connection := self.find_open(address, is_for_writes):
            return connection
        key = _PoolKey(address, is_for_writes)
        if key not in self._open_tasks or self._open_tasks[key].done():
            self._open_tasks[key] = asyncio.create_task(self._open_connection(key))
        result = await asyncio.shield(self._open_tasks[key])
        if isinstance(result, StoreError):
            raise StoreError(str(result))
        return result

    def retire_connections(self, address: Address) -> None:
        """Replace the connections to `address`, and let their pending commands finish."""
        for key, connection in self._connections.items():
            if key.address == address:
                connection.close_when_idle()

    async def close(self) -> None:
        for task in self._open_tasks.values():
            task.cancel()
        await asyncio.gather(*self._open_tasks.values(), return_exceptions=True)
        for connection in (*self._connections.values(), *self._replaced_connections):
            connection.close()

    async def _open_connection(self, key: _PoolKey) -> MultiplexedConnection | StoreError:
        """Return the error in place of raising it, since every caller may have been cancelled."""
        loop, settings, address = asyncio.get_running_loop(), self._settings, key.address
        connection = MultiplexedConnection(format_address(address), settings.socket_timeout)
        try:
            async with asyncio.timeout(settings.socket_connect_timeout):
                if isinstance(address, str):
                    await loop.create_unix_connection(lambda: connection, address)
                else:
                    tls_context = settings.ssl_context.get() if hasattr(settings, "ssl_context") else None
                    await loop.create_connection(lambda: connection, *address, ssl=tls_context)
        except OSError as error:
            message = f"The store at {connection.name} cannot be reached: {str(error) or 'timed out'}"
            return self._handle_error(address, StoreError(message))
        if (previous := self._connections.get(key)) is not None:
            self._replaced_connections.add(previous)
        self._connections[key] = connection  # Commands that other tasks send from now on queue behind the login.
        try:
            await self._log_in(connection, address)
        except StoreError as error:
            connection.close()
            return error
        return connection

    async def _log_in(self, connection: MultiplexedConnection, address: Address) -> None:
        settings, commands = self._settings, list[tuple[Any, ...]]()
        if settings.username or settings.password:
            commands.append(("AUTH", settings.username or "default", settings.password or ""))
        if settings.db:  # HELLO identifies a Sentinel, which would only report SELECT as an unknown command.
            commands += ("HELLO", 2), ("SELECT", settings.db)
        for reply in await connection.send(list(map(pack_command, commands))) if commands else []:
            if isinstance(reply, Exception):
                raise self._handle_error(address, reply)
            if isinstance(reply, list):
                validate_server(reply)
