"""Logged events as arrays under one schema."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.graph.encoding import encode_attribute, hash_node_ids
from agcn_core.graph.event_identity import hash_event_ids
from agcn_core.graph.fingerprints import Fingerprints, build_fingerprints
from agcn_core.graph.schema import Schema
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.log.entries import Change, Event


class EventColumns(NamedTuple):
    """The fields that match events of one edge type with file rows, as integer arrays."""

    position: Int64Array
    time: Int64Array
    source: Int64Array
    target: Int64Array
    id: Int64Array  # The hash of the event's id, or NO_ID.


class EventBatch(NamedTuple):
    """Events of one edge type, in log order. `values` holds their attribute codes, one row for each event."""

    edge_type: int
    events: list[Event]
    columns: EventColumns
    values: Int32Array

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return the batch of the events where `mask` is true."""
        events = [event for event, is_kept in zip(self.events, mask.tolist(), strict=True) if is_kept]
        columns = EventColumns(*(column[mask] for column in self.columns))
        return self._replace(events=events, columns=columns, values=self.values[mask])

    def build_fingerprints(self) -> Fingerprints:
        """Return the fingerprint of each event."""
        return build_fingerprints(self.values, **self.columns._asdict())


def group_events_by_type(
    schema: Schema, changes: Sequence[tuple[int, Change]], renames: Mapping[str, str] | None = None
) -> Iterator[EventBatch]:
    """Convert the events among `changes` to arrays. Edge types and attributes that `schema` lacks are omitted.

    Args:
        schema: The schema that defines the edge types and the attribute columns.
        changes: Log positions and their changes, in log order.
        renames: The current name of each renamed edge type, by its earlier name.

    Yields:
        One batch for each edge type that has events.
    """
    for edge_type, edge in enumerate(schema.edges):
        names = {edge.name, *(old for old, new in (renames or {}).items() if new == edge.name)}
        matches = [
            (position, change) for position, change in changes if isinstance(change, Event) and change.edge in names
        ]
        if not matches:
            continue
        events = [event for _, event in matches]
        values = np.zeros((len(events), len(schema.edge_attributes)), np.int32)
        for column, attribute in enumerate(schema.edge_attributes):
            if attribute.name in edge.attributes:
                values[:, column] = encode_attribute(attribute, get_attribute_texts(events, attribute.name))
        source = hash_node_ids(edge.source, [event.source for event in events])
        target = hash_node_ids(edge.target, [event.target for event in events])
        columns = EventColumns(
            position=np.array([position for position, _ in matches], np.int64),
            time=np.array([event.time if edge.timed else NO_TIMESTAMP for event in events], np.int64),
            source=source,
            target=target,
            id=hash_event_ids(edge.name, [event.id for event in events]),
        )
        yield EventBatch(edge_type, events, columns, values)


def get_attribute_texts(events: Iterable[Event], name: str) -> list[str]:
    """Return each logged event's value of the attribute `name`, or "" where it has none."""
    return cast(list[str], [event.attributes.get(name, "") for event in events])
