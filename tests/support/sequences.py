"""Small logs of (user, item, time) events, and the item index that a load builds from them."""

import numpy as np

from agcn_core.config.root import Config
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.item_index.builder import ItemIndexBuilder
from agcn_core.timestamps import NO_TIMESTAMP

CLICK = {"file": "unread", "source": {"type": "user", "column": "u"}, "target": {"type": "item", "column": "i"}}


def get_item_keys(items):
    return hash_node_ids("item", map(str, items))


def get_item_key(item):
    return hash_node_id("item", str(item))


def build_item_index(events, **triangle_settings):
    """Return the index entries by key. The log has no timestamps if the first event's time is None."""
    has_timestamps = events[0][2] is not None
    edges = {"click": CLICK | ({"time": "t"} if has_timestamps else {})}
    builder = ItemIndexBuilder(Config.model_validate({"edges": edges, "triangles": triangle_settings}))
    for batch_events in (events[: len(events) // 2], events[len(events) // 2 :]):
        if batch_events:
            users, items, times = zip(*batch_events, strict=True)
            endpoints = hash_node_ids("user", map(str, users)), get_item_keys(items)
            time = np.array(times) if has_timestamps else np.full(len(batch_events), NO_TIMESTAMP)
            builder.add_batch(
                EdgeBatch(
                    0, *endpoints, time, values=None, source_ids=None, target_ids=None, event_ids=None, labels=None
                )
            )
    return dict(builder.build_entries())


def build_sessions(*sequences):
    """Return the events of one user per sequence, who interacts with its items in order."""
    return [(user, item, time) for user, items in enumerate(sequences) for time, item in enumerate(items)]
