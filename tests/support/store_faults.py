"""Faults injected into a store's data, for tests and the fault drill."""

import numpy as np

from agcn_service.store.layout import KeyNames


def break_feed(client, prefix="agcn"):
    """Append a feed entry with an unknown predecessor, which makes every worker mark all of its records as stale."""
    keys = KeyNames(prefix)
    client.hset(keys.state, "feed", client.xadd(keys.feed, {"after": "0-1", "nodes": b""}))


def evict_all_records(record_cache):
    """Fill every slot with a node that does not exist."""
    keys = np.random.default_rng(0).integers(2**63, size=len(record_cache.graph.nodes))
    record_cache.put_records(keys, [None] * len(keys))
