"""Setting up a project: its configuration, and its graph in the store."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from agcn.inputs import (
    Table,
    Time,
    parse_until,
)
from agcn_core.config.loader import ConfigSource, parse_file_format, resolve_config
from agcn_core.errors import AgcnError
from agcn_core.scaffold.config_generator import generate_config
from agcn_core.tables.opening import convert_to_arrow
from agcn_core.tables.writer import write_table

if TYPE_CHECKING:
    from agcn_service.store.load.loader import LoadReport

logger = logging.getLogger("agcn")


def init(
    file: Table,
    *,
    user: str,
    item: str,
    time: str | None = None,
    items: Table | None = None,
    event: str | None = None,
    config: str | Path = "agcn.yaml",
    **file_format: Any,
) -> Path:
    """Write an `agcn.yaml` for a log of clicks or sales.

    Args:
        file: The log: a path, a glob or a dataframe. A dataframe is saved beside `config`, as `events.parquet`.
        user: The column of user ids.
        item: The column of item ids.
        time: The column of times, if there is one.
        items: A table of the items' attributes. A dataframe is saved as `items.parquet`.
        event: The column of event types, each of which becomes an edge type. By default it is detected.
        config: The file to write.
        **file_format: Settings of the log, such as `separator`, `columns` or `time_format`.

    Returns:
        `config`, as a path.

    Raises:
        AgcnError: If a file to write exists already, or a table cannot be read or lacks a column.
    """
    for note in write_config(file, user, item, time, items, event, Path(config), file_format):
        logger.info("%s", note)
    return Path(config)


def write_config(
    file: Table,
    user: str,
    item: str,
    time: str | None,
    items: Table,
    event: str | None,
    config: Path,
    file_format: Mapping[str, Any],
) -> list[str]:
    """Do the work of `init`, and return the notes that explain the configuration."""
    if config.exists():
        raise AgcnError(f"{config} exists already; remove it, or name another file with --config.")
    with ExitStack() as cleanup:

        def resolve_table(table: Table, name: str) -> Path:
            if isinstance(table, str | Path):
                return Path(table)
            if (path := config.with_name(name)).exists():
                raise AgcnError(f"{path} exists already, so the dataframe is not saved; remove it, or pass its path.")
            write_table(convert_to_arrow(table), path)
            cleanup.callback(path.unlink)
            return path

        items_file = None if items is None else resolve_table(items, "items.parquet")
        log_file = resolve_table(file, "events.parquet")
        generated = generate_config(
            log_file, user, item, time, config, parse_file_format(file_format), items_file, event
        )
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(generated.text, encoding="utf-8")
        cleanup.pop_all()
    return generated.notes


def load(
    *,
    config: ConfigSource = "agcn.yaml",
    until: Time | None = None,
    engine: Literal["local", "spark"] = "local",
    force: bool = False,
) -> "LoadReport":
    """Build a new generation of the graph in the store, and switch to it.

    Args:
        config: The path of an `agcn.yaml`, or its contents as a dict.
        until: Use only the edges strictly before this time: ISO 8601, a Unix time or a datetime.
        engine: Whether to build the graph in this process or with Spark.
        force: Continue even if received events would be lost.

    Returns:
        The numbers of edges, nodes and replayed events, and the duration.

    Raises:
        AgcnError: If the configuration or a table is invalid, the store is unavailable, or received events would
            be lost and `force` is not set.
    """
    from agcn_core.item_index.builder import ItemIndexBuilder
    from agcn_service.store.embedded.launcher import open_server
    from agcn_service.store.load import loader

    loaded_config = resolve_config(config)
    until_ms = parse_until(loaded_config, until)
    with open_server(loaded_config) as url:
        return loader.load_graph(loaded_config, url, until_ms, engine, ItemIndexBuilder(loaded_config), force)
