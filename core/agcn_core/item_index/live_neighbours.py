"""The co-occurrence of items among recent events, which the stored index lacks until the next load."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.root import TriangleSettings
from agcn_core.item_index.ragged_array import NEIGHBOUR_DTYPE, RaggedArray


class LiveNeighbours(NamedTuple):
    keys: Int64Array  # Sorted. An item of `neighbours` is an index into them.
    neighbours: RaggedArray


NO_LIVE_NEIGHBOURS = LiveNeighbours(
    np.empty(0, np.int64), RaggedArray(np.zeros(1, np.int64), np.empty(0, NEIGHBOUR_DTYPE))
)


def find_live_neighbours(
    users: Int64Array, items: Int64Array, times: Int64Array, settings: TriangleSettings
) -> LiveNeighbours:
    """Count co-occurrence as a load does, among one or more events. Its kernels release the GIL."""
    from agcn_core.item_index.cooccurrence import find_strongest_neighbours
    from agcn_core.item_index.sequences import sort_events  # It imports pyarrow.

    keys, item_indices = np.unique(items, return_inverse=True)
    user_indices = np.unique(users, return_inverse=True)[1]
    events = sort_events(user_indices.astype(np.int32), item_indices.astype(np.int32), times)
    return LiveNeighbours(keys, find_strongest_neighbours(events, len(keys), settings))
