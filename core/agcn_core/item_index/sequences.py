"""Each user's items in time order."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array

# A basket, start:end, is the events of one user that share a timestamp.
EVENT_DTYPE = np.dtype([(name, np.int32) for name in ("item", "user", "start", "end")])


class FrequencyRanking(NamedTuple):
    keys: Int64Array  # The most frequent first. Ties are broken by key, so the order of the log has no effect.
    ranks: Int32Array  # For each occurrence, its index in `keys`.


def rank_by_frequency(parts: list[Int64Array]) -> FrequencyRanking:
    """Rank the distinct keys in `parts` by frequency. Clears `parts`, which may be a large share of the memory."""
    encoded = pa.chunked_array(parts, pa.int64()).dictionary_encode().combine_chunks()
    parts.clear()
    keys, codes = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
    order = np.lexsort((keys, -np.bincount(codes)))
    ranks = np.empty(len(keys), np.int32)
    ranks[order] = np.arange(len(keys))
    return FrequencyRanking(keys[order], ranks[codes])


def sort_events(users: Int32Array, items: Int32Array, times: Int64Array) -> NDArray[Any]:
    """Return the events sorted by user, time and item, each with the bounds of its basket."""
    table = pa.table({"user": users, "time": times, "item": items})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy()
    events = np.empty(len(order), EVENT_DTYPE)
    events["user"] = users[order]
    events["item"] = items[order]
    times = times[order]
    starts_basket = np.ones(len(events) + 1, np.bool_)
    starts_basket[1:-1] = (times[1:] != times[:-1]) | (events["user"][1:] != events["user"][:-1])
    del order, times
    bounds = np.flatnonzero(starts_basket).astype(np.int32)
    events["start"] = np.repeat(bounds[:-1], np.diff(bounds))
    events["end"] = np.repeat(bounds[1:], np.diff(bounds))
    return events
