"""Synchronous access to the store, for CLI commands."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyio.from_thread import BlockingPortal, start_blocking_portal

from agcn_core.config.root import StoreSettings
from agcn_service.store.client.client import RedisClient
from agcn_service.store.log.store_logs import StoreLogs

_TIMEOUT_SECONDS = 30


@contextmanager
def connect_blocking(url: str, settings: StoreSettings) -> Iterator[tuple[BlockingPortal, StoreLogs]]:
    """Connect to the store on an event loop in its own thread, which keeps running while the caller computes.

    Args:
        url: The store's URL.
        settings: The `store` section of the configuration.

    Yields:
        The portal that runs coroutines on that loop, and the store's logs.

    Raises:
        StoreError: If the store is unreachable or unsupported.
    """
    # uvloop sends a large write without holding the GIL.
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        client = portal.call(RedisClient.connect, url, settings.replicas, _TIMEOUT_SECONDS)
        try:
            yield portal, StoreLogs(client, settings)
        finally:
            portal.call(client.close)
