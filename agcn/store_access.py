"""Opening a project's store for the commands that use it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import agcn
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.config.root import Config
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.graph_store import GraphStore


@contextmanager
def open_loaded_store(source: ConfigSource) -> Iterator[tuple[Config, str]]:
    """Open a project's store, and load the graph first if the store is embedded and empty.

    Args:
        source: The configuration, or its file.

    Yields:
        The configuration and the store's URL.

    Raises:
        AgcnError: If the configuration is invalid, or the embedded store cannot be started or loaded.
    """
    config = resolve_config(source)
    with open_server(config) as url:
        if config.store.url is None and asyncio.run(_is_store_empty(config, url)):
            logging.getLogger("agcn").info("The embedded store is empty, so the graph is loaded first.")
            agcn.load(config=config)
        yield config, url


async def _is_store_empty(config: Config, url: str) -> bool:
    store = await GraphStore.connect(config, url)
    await store.close()
    return store.metadata is None
