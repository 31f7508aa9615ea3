"""The store's deletions and node updates, for commands that otherwise read only files."""

from typing import NamedTuple

from agcn_core.config.root import Config
from agcn_core.graph.node_updates import NodeUpdates, UpdatedNode
from agcn_core.graph.tombstones import Tombstones
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.layout import read_overrides
from agcn_service.store.replay.tombstones import read_tombstones


class NodeChanges(NamedTuple):
    tombstones: Tombstones | None = None
    updates: NodeUpdates | None = None


def read_node_changes(config: Config) -> NodeChanges:
    """Return the changes in the configuration's store, which are None if it has no store yet.

    Raises:
        StoreError: If there is a store and it cannot be read.
    """
    if config.store.url is None and not config.resolve_path(".agcn/appendonlydir").exists():
        return NodeChanges()
    with open_server(config) as url, connect_blocking(url, config.store) as (portal, logs):
        overrides = portal.call(read_overrides, logs.client, logs.keys)
        tombstones = portal.call(read_tombstones, logs.client, logs.keys, overrides)
    updates = {
        key: UpdatedNode(fields["type"], texts)
        for key, fields in overrides.items()
        if (texts := {name.removeprefix("a:"): text for name, text in fields.items() if name.startswith("a:")})
    }
    return NodeChanges(tombstones, updates)
