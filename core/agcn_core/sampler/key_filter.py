"""A Bloom filter of node keys with one hash. It rejects most of a target's rows without a hash table probe."""

import numpy as np

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import EdgeWindow
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_unsigned

FILTER_BITS = 18  # The filter reads this many low bits of a key. 2**18 bits are 32 KB, which fit the L1 cache.


def allocate_key_filter() -> Int64Array:
    """Return an empty filter."""
    return np.zeros(1 << FILTER_BITS - 6, np.int64)


@inline
def _get_word_index(key: int) -> int:
    return to_unsigned(key >> 6 & (1 << FILTER_BITS - 6) - 1)


@inline
def add_key(key_filter: Int64Array, key: int) -> None:
    """Add `key` to the filter."""
    key_filter[_get_word_index(key)] |= 1 << (key & 63)


@inline
def _prefilter_range(
    graph: Graph, key_filter: Int64Array, start: int, end: int, first_rank: int, ranks: Int32Array, passed_count: int
) -> int:
    # Branch-free: most rows fail the filter, and which ones is unpredictable.
    for offset in range(end - start):
        key = graph.neighbour[to_unsigned(end - 1 - offset)]
        ranks[to_unsigned(passed_count)] = first_rank + offset
        passed_count += key_filter[_get_word_index(key)] >> (key & 63) & 1
    return passed_count


@inline
def prefilter_rows(graph: Graph, key_filter: Int64Array, window: EdgeWindow, ranks: Int32Array) -> int:
    """Write to `ranks` the ranks of the rows of `window` whose neighbour passes the filter. Return their count."""
    masked_start = window.masked_end - window.masked_count
    passed_count = _prefilter_range(graph, key_filter, window.masked_end, window.end, 0, ranks, 0)
    first_rank = window.end - window.masked_end
    return _prefilter_range(graph, key_filter, window.start, masked_start, first_rank, ranks, passed_count)
