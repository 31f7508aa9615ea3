"""Validated request bodies as the store's events and node updates."""

from collections.abc import Iterable, Mapping, Sequence

from agcn_core.config.root import Config
from agcn_core.config.tables import TAG_SEPARATOR, TableSettings
from agcn_core.graph.content import AttributeValue, split_tags
from agcn_service.schemas import EventBody, NodeBody
from agcn_service.store.log.entries import Event, NodeUpdate


def convert_events(config: Config, bodies: Sequence[EventBody]) -> list[Event]:
    """Return the event of each of `bodies`."""
    _split_tags(config.edges, ((body.edge, body.attributes) for body in bodies))
    return [
        Event(body.edge, body.source, body.target, body.time, body.attributes, body.id, body.request_id)
        for body in bodies
    ]


def convert_updates(config: Config, bodies: Sequence[NodeBody]) -> list[NodeUpdate]:
    """Return the node update of each of `bodies`."""
    _split_tags(config.nodes, ((body.type, body.attributes) for body in bodies))
    return [NodeUpdate(body.type, body.id, body.attributes, body.hidden) for body in bodies]


def _split_tags(tables: Mapping[str, TableSettings], entries: Iterable[tuple[str, dict[str, AttributeValue]]]) -> None:
    """Split strings of tags in place, in the entries of those tables whose `tag_separator` is not the store's."""
    tables = {name: table for name, table in tables.items() if table.tag_separator != TAG_SEPARATOR}
    for table_name, values in entries if tables else ():
        for name, value in values.items() if (table := tables.get(table_name)) else ():
            if table and isinstance(value, str) and table.attributes.get(name) == "tags":
                values[name] = split_tags(value, table.tag_separator)
