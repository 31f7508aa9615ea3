"""Random walks from a source, whose endpoints are hard negatives: like the best candidates, they have a path."""

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import NULL_KEY, TimeContext, allocate_missing_keys, get_row_at_rank, read_edge_window
from agcn_core.jit.decorators import inline, kernel

_WALK_COUNT = 32
_ENDPOINTS_PER_WALK = 8  # The last step takes consecutive rows, which cost one read of a record.
_MAX_SOURCE_ROWS = 8  # The first step chooses among the source's newest rows.
_MAX_ROWS = 32  # Each later step chooses among a node's newest rows.


def sample_walk_endpoints(
    graph: Graph, sources: Int64Array, cutoffs: Int64Array, length: int, last_row_type: int, rng: np.random.Generator
) -> tuple[Int64Array, Int64Array]:
    """Walk from each source along edges strictly before its cutoff.

    Args:
        graph: A complete graph.
        sources: The keys from which the walks start.
        cutoffs: A timestamp for each source.
        length: The number of edges in a walk: 2 or 3.
        last_row_type: The row type of the last edge.
        rng: The random generator.

    Returns:
        A row of endpoint keys for each source, with repeats and padded with NULL_KEY, and the length of each row.
    """
    endpoints = np.full((len(sources), _WALK_COUNT * _ENDPOINTS_PER_WALK), NULL_KEY, np.int64)
    counts = np.zeros(len(sources), np.int64)
    fractions = rng.random((len(sources), _WALK_COUNT, length))
    _walk(graph, sources, cutoffs, last_row_type, fractions, allocate_missing_keys(), endpoints, counts)
    return endpoints, counts


@inline
def _step(graph: Graph, cutoff: int, key: int, max_rows: int, fraction: float, missing_keys: Int64Array) -> int:
    window = read_edge_window(graph, TimeContext(cutoff, cutoff, max_rows), key, NULL_KEY, missing_keys)
    return graph.neighbour[get_row_at_rank(window, int(fraction * window.size))] if window.size else NULL_KEY


@kernel
def _walk(
    graph: Graph,
    sources: Int64Array,
    cutoffs: Int64Array,
    last_row_type: int,
    fractions: NDArray[np.float64],
    missing_keys: Int64Array,
    endpoints: Int64Array,
    counts: Int64Array,
) -> None:
    for i in range(len(sources)):
        for walk in fractions[i]:
            previous_key = key = sources[i]
            for step in range(len(walk) - 1):
                max_rows = _MAX_SOURCE_ROWS if len(walk) - step == 3 else _MAX_ROWS
                previous_key, key = key, _step(graph, cutoffs[i], key, max_rows, walk[step], missing_keys)
            window = read_edge_window(
                graph, TimeContext(cutoffs[i], cutoffs[i], _MAX_ROWS), key, NULL_KEY, missing_keys
            )
            for offset in range(min(window.size, _ENDPOINTS_PER_WALK) if key != sources[i] else 0):
                row = get_row_at_rank(window, (int(walk[-1] * window.size) + offset) % window.size)
                if graph.row_type[row] == last_row_type and graph.neighbour[row] != previous_key:
                    endpoints[i, counts[i]] = graph.neighbour[row]
                    counts[i] += 1
