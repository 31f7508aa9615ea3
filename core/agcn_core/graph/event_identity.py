"""The hashes by which an event is recognised, in the event log and in edge files."""

from collections.abc import Iterable

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.encoding import hash_node_ids

NO_ID = 0
_SOURCE_MULTIPLIER = 0x2545F4914F6CDD1D
_TARGET_MULTIPLIER = 0x5851F42D4C957F2D


def hash_event_ids(edge_type: str, event_ids: Iterable[str | None]) -> Int64Array:
    """Return a 64-bit hash of each event id, or NO_ID for a missing one."""
    hashes = hash_node_ids(edge_type, [event_id or "" for event_id in event_ids])
    return np.where(hashes == hash_node_ids(edge_type, [""]), NO_ID, hashes)


def hash_endpoints(sources: Int64Array, targets: Int64Array) -> Int64Array:
    """Return a 64-bit hash of each ordered pair of node keys."""
    return sources * _SOURCE_MULTIPLIER + targets * _TARGET_MULTIPLIER
