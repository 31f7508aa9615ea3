"""The event log's entries and their validation. Values are stored as strings, so that any schema can be applied.

The request models in `agcn_service.schemas` check lengths and encodings. This module checks what depends on the graph
schema or the clock.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import orjson

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_core.config.root import Config
from agcn_core.config.tables import AttributeType
from agcn_core.errors import FieldError
from agcn_core.graph.content import AttributeValue, format_value
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.graph.schema import Attribute, Schema
from agcn_core.timestamps import HOUR, format_time, get_wall_time
from agcn_service.store.layout import USER_TYPE, pack_key
from agcn_service.store.log.streams import PendingEntry

_MAX_CLOCK_LEAD_MS = HOUR  # How far a caller's clock may be ahead.
_MIN_TIME_MS = -62_135_596_800_000  # The start of year 1.


class Event(NamedTuple):
    edge: str
    source: str
    target: str
    time: int | None = None
    attributes: Mapping[str, AttributeValue] = {}
    id: str | None = None
    request_id: str | None = None


class NodeUpdate(NamedTuple):
    """A partial update of a node. Omitted attributes keep their values, and None clears an attribute."""

    type: str
    id: str
    attributes: Mapping[str, AttributeValue] = {}
    hidden: bool | None = None


class Unlinking(NamedTuple):
    """The first entry of a deletion. The node's own record remains, so that a retry still finds its neighbours."""

    key: int


class Deletion(NamedTuple):
    """The second entry of a deletion. Loads drop the node's file rows up to `time`."""

    key: int
    type: str
    id: str | None  # None for a user. Any other node is kept as a hidden record, which needs its id.
    time: int


Change = Event | NodeUpdate | Unlinking | Deletion
_CHANGE_TYPES: tuple[type[Change], ...] = (Event, NodeUpdate, Unlinking, Deletion)


def encode_change(change: Change) -> bytes:
    """Serialize `change` as a JSON array: the index of its type, then its fields in order."""
    return orjson.dumps((_CHANGE_TYPES.index(type(change)), *change))


def decode_change(payload: bytes) -> Change:
    """Deserialize a payload that `encode_change` returned."""
    type_index, *fields = orjson.loads(payload)
    change: Change = _CHANGE_TYPES[type_index]._make(fields)
    return change


def build_event_entries(schema: Schema, events: Sequence[Event]) -> list[PendingEntry]:
    """Validate and serialize events. An event without a time gets the current time.

    Returns:
        One log entry for each event, in order.

    Raises:
        FieldError: If an event's edge type or attributes do not match `schema`, or its time is out of range.
    """
    now = get_wall_time()
    attribute_types = _get_attribute_types(schema.edge_attributes)
    edge_types = {edge.name: edge for edge in schema.edges}
    payloads = []
    indices_by_type: dict[str, list[int]] = {}
    for index, event in enumerate(events):
        try:
            _check_choice("edge", event.edge, edge_types)
            normalised = _normalise_event(event, edge_types[event.edge].attributes, attribute_types, now)
        except FieldError as error:
            raise FieldError(f"events.{index}.{error.field}", error.message) from None
        payloads.append(encode_change(normalised))
        indices_by_type.setdefault(event.edge, []).append(index)

    # Ids are hashed in bulk, with a seed that depends on the type.
    entries = [PendingEntry(b"", b"", b"")] * len(events)
    for name, indices in indices_by_type.items():
        group = [events[index] for index in indices]
        sources = _pack_owner_keys(edge_types[name].source, [event.source for event in group])
        targets = _pack_owner_keys(edge_types[name].target, [event.target for event in group])
        dedup_keys = hash_node_ids(name, [event.id or "" for event in group]).tobytes()
        for group_index, index in enumerate(indices):
            key_slice = slice(8 * group_index, 8 * group_index + 8)
            dedup_key = dedup_keys[key_slice] if events[index].id else b""
            entries[index] = PendingEntry(sources[key_slice] + targets[key_slice], dedup_key, payloads[index])
    return entries


def _pack_owner_keys(node_type: str, ids: list[str]) -> bytes:
    """Return the packed node keys of `ids`, or no bytes for a node type that cannot own log entries."""
    return hash_node_ids(USER_TYPE, ids).tobytes() if node_type == USER_TYPE else b""


def _normalise_event(
    event: Event, allowed_names: Collection[str], attribute_types: Mapping[str, AttributeType], now: int
) -> Event:
    edge, source, target, time, attributes, event_id, request_id = event
    time = now if time is None else time
    if not _MIN_TIME_MS <= time <= now + _MAX_CLOCK_LEAD_MS:
        raise FieldError("time", f"must be after year 1, and at most an hour after {format_time(now)}")
    texts = _format_attributes(attributes, allowed_names, attribute_types)
    return Event(edge, source, target, time, texts, event_id or None, request_id)


def build_update_entries(schema: Schema, updates: Sequence[NodeUpdate]) -> list[PendingEntry]:
    """Validate and serialize node updates.

    Returns:
        One log entry for each update, in order.

    Raises:
        FieldError: If an update's node type or attributes do not match `schema`.
    """
    attribute_types = _get_attribute_types(schema.node_attributes)
    allowed_names = [attribute.name for attribute in schema.node_attributes]
    entries = []
    for index, update in enumerate(updates):
        try:
            _check_choice("type", update.type, schema.types)
            texts = _format_attributes(update.attributes, allowed_names, attribute_types)
        except FieldError as error:
            raise FieldError(f"nodes.{index}.{error.field}", error.message) from None
        owner = pack_key(hash_node_id(USER_TYPE, update.id)) if update.type == USER_TYPE else b""
        entries.append(PendingEntry(owner, b"", encode_change(update._replace(attributes=texts))))
    return entries


def validate_attribute_names(config: Config, updates: Sequence[NodeUpdate]) -> None:
    """Check each update's attribute names against its own node type, which a Schema does not record.

    Raises:
        FieldError: If a node type is unknown, or an attribute is not configured for it.
    """
    node_types = Schema.from_config(config).types
    for index, update in enumerate(updates):
        try:
            _check_choice("type", update.type, node_types)
            for name in update.attributes:
                _check_attribute_name(name, config.nodes[update.type].attributes if update.type in config.nodes else ())
        except FieldError as error:
            raise FieldError(f"nodes.{index}.{error.field}", error.message) from None


def _check_attribute_name(name: str, allowed_names: Collection[str]) -> None:
    if name not in allowed_names:
        truncated_name = name[:64].encode(errors="replace").decode()
        raise FieldError(
            f"attributes.{truncated_name}", f"is not configured; there is {', '.join(allowed_names) or 'none'}"
        )


def validate_node(schema: Schema, node_type: str, node_id: str) -> None:
    """Validate the node in a URL, whose parameters no request model checks.

    Raises:
        FieldError: If `node_type` is not in `schema`, or `node_id` is empty, too long or not valid Unicode.
    """
    _check_choice("type", node_type, schema.types)
    if not node_id:
        raise FieldError("id", "must not be empty")
    if len(node_id) > MAX_TEXT_LENGTH:
        raise FieldError("id", f"has more than {MAX_TEXT_LENGTH} characters")
    try:
        node_id.encode()
    except UnicodeEncodeError:
        raise FieldError("id", "is not valid Unicode") from None


def _get_attribute_types(attributes: Sequence[Attribute]) -> dict[str, AttributeType]:
    return {attribute.name: attribute.kind for attribute in attributes}


def _format_attributes(
    values: Mapping[str, AttributeValue], allowed_names: Collection[str], attribute_types: Mapping[str, AttributeType]
) -> dict[str, str]:
    texts = {}
    for name, value in values.items():
        _check_attribute_name(name, allowed_names)
        attribute_type = attribute_types[name]
        if type(value) is str and attribute_type == "category" and len(value) <= MAX_TEXT_LENGTH:
            texts[name] = value  # The usual cases, without a call.
        elif type(value) is int and attribute_type == "category":
            texts[name] = str(value)
        else:
            texts[name] = format_value(attribute_type, value, f"attributes.{name}")
    return texts


def _check_choice(field: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise FieldError(field, f"must be one of {', '.join(choices)}")
