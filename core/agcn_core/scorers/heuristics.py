"""The built-in scorers: popularity, the source's own history, and the classic similarities of neighbour sets.

A similarity compares the target with reference nodes, and sums the results. For two nodes of one type, the only
reference node is the source. For a user and an item, the reference nodes are the user's newest items.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    count_rows_since,
    get_row_at_rank,
    read_edge_window,
)
from agcn_core.jit.decorators import inline, kernel
from agcn_core.jit.intrinsics import count_bits, find_lowest_bit
from agcn_core.sampler.source_index import (
    IndexCounter,
    SourceIndex,
    allocate_source_index,
    find_entry,
    get_history_mask_without,
    index_source,
    insert_node,
    intersect_neighbours,
    reset_index,
)
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.timestamps import DAY, HOUR, NO_TIMESTAMP

MAX_SWING_NEIGHBOURS = 32  # Swing sums over the pairs among this many newest common neighbours.
SWING_ALPHA = 1.0
MAX_POPULARITY_EDGES = 128


class Heuristic(IntEnum):
    popularity = 0
    common_neighbours = 1
    jaccard = 2
    adamic_adar = 3
    swing = 4
    own_history = 5


class HeuristicParameters(NamedTuple):
    heuristic: int
    uses_history: bool  # The reference nodes are the history nodes instead of the source.
    has_timestamps: bool
    cap: int


class HeuristicBuffers(NamedTuple):
    source_index: SourceIndex
    neighbour_set: SourceIndex  # A hash set for the neighbours of the target or of the common neighbours.
    reference_masks: Int64Array  # For each common neighbour, one bit for each adjacent reference node.
    common_counts: Int64Array  # For each reference node, the number of its common neighbours with the target.
    degrees: Int64Array  # For each entry of `source_index`, its distinct neighbour count, or 0 until it is computed.
    overlaps: Int64Array  # For each two common neighbours, the number of neighbours that they share.


class HeuristicScorer:
    """Scores pairs with a Heuristic.

    Args:
        name: The name of a Heuristic, with hyphens in place of underscores.
        spec: The schema, the task, the cap and the history size.
    """

    device = "cpu"

    def __init__(self, name: str, spec: SamplerSpec) -> None:
        self.name = name
        self._spec = spec
        self._params = HeuristicParameters(
            heuristic=Heuristic[name.replace("-", "_")].value,
            uses_history=spec.task == "u2i",
            has_timestamps=spec.graph.has_timestamps,
            cap=spec.cap,
        )
        source_index = allocate_source_index(spec.indexed_history, spec.cap)
        self._buffers = HeuristicBuffers(
            source_index=source_index,
            neighbour_set=allocate_source_index(MAX_SWING_NEIGHBOURS, spec.cap),
            reference_masks=np.zeros(spec.cap, np.int64),
            common_counts=np.zeros(spec.indexed_history, np.int64),
            degrees=np.zeros(len(source_index.entries), np.int64),
            overlaps=np.zeros((MAX_SWING_NEIGHBOURS, MAX_SWING_NEIGHBOURS), np.int64),
        )

    def sample(self, graph: Graph, queries: Queries) -> Scores:
        scores = np.zeros(len(queries.targets))
        _score_queries(graph, self._buffers, self._params, queries, scores)
        return scores

    def get_missing_keys(self) -> Int64Array:
        return self._buffers.source_index.get_missing_keys()

    def predict(self, samples: Sequence[Scores]) -> Scores:
        return np.concatenate(samples)

    def clone(self) -> "HeuristicScorer":
        return HeuristicScorer(self.name, self._spec)


@kernel
def _score_queries(
    graph: Graph, buffers: HeuristicBuffers, params: HeuristicParameters, queries: Queries, scores: Scores
) -> None:
    index = buffers.source_index
    index.missing_keys[0] = 0
    for query_index in range(len(queries.headers)):
        header = queries.headers[query_index]
        time_context = TimeContext(header.cutoff, header.now, params.cap)
        start = queries.headers[query_index - 1].end if query_index else 0
        if params.heuristic != Heuristic.popularity:
            source = read_edge_window(graph, time_context, header.source, int(NULL_KEY), index.missing_keys)
            if params.heuristic == Heuristic.own_history:
                for i in range(start, header.end):
                    scores[i] = _compute_decayed_count(graph, source, queries.targets[i], header.now)
                continue
            index_source(graph, time_context, index, header.source, source, params.uses_history)
            buffers.degrees[: index.counters[IndexCounter.entries]] = 0
        for i in range(start, header.end):
            target_key = queries.targets[i]
            target = read_edge_window(graph, time_context, target_key, header.source, index.missing_keys)
            if params.heuristic == Heuristic.popularity:
                scores[i] = _compute_edge_rate(graph, target, header.now) if params.has_timestamps else target.degree
                continue
            common_count = _find_common_neighbours(graph, buffers, target_key, target, params.uses_history)
            if params.heuristic == Heuristic.common_neighbours:
                scores[i] = buffers.common_counts.sum()
            elif params.heuristic == Heuristic.jaccard:
                scores[i] = _compute_jaccard(graph, buffers, target_key, header.source, target, params.uses_history)
            elif params.heuristic == Heuristic.adamic_adar:
                scores[i] = _compute_adamic_adar(graph, time_context, buffers, common_count)
            else:
                scores[i] = _compute_swing(graph, time_context, buffers, min(common_count, MAX_SWING_NEIGHBOURS))


@inline
def _compute_edge_rate(graph: Graph, target: EdgeWindow, now: int) -> float:
    """Return the edges per hour over the node's newest timed edges, which adapts to both high and low traffic."""
    edge_count = min(count_rows_since(graph, target, NO_TIMESTAMP), MAX_POPULARITY_EDGES)
    if edge_count == 0:
        return 0.0
    hours = max(now - graph.time[get_row_at_rank(target, edge_count - 1)], 0) / HOUR
    # Up to one hour of smoothing keeps a single edge, one second old, from giving a very high rate.
    return float(edge_count / (hours + 1 - edge_count / (MAX_POPULARITY_EDGES + 1)))


@inline
def _compute_decayed_count(graph: Graph, source: EdgeWindow, target_key: int, now: int) -> float:
    """Sum 1 / (1 + age in days) over the source's edges to the target. An untimed edge may be the label."""
    total = 0.0
    for row in range(source.start, source.end):
        if graph.neighbour[row] == target_key and graph.time[row] != NO_TIMESTAMP:
            total += 1 / (1 + max(now - graph.time[row], 0) / DAY)
    return total


@inline
def _find_common_neighbours(
    graph: Graph, buffers: HeuristicBuffers, target_key: int, target: EdgeWindow, uses_history: bool
) -> int:
    """Reduce `hits` to the common neighbours, fill `reference_masks` and `common_counts`, and return their count."""
    index = buffers.source_index
    common_count = 0
    buffers.common_counts[:] = 0
    allowed_mask = get_history_mask_without(index, target_key)
    for hit in range(intersect_neighbours(graph, index, target_key, target)):
        entry = index.entries[index.hits[hit]]
        reference_mask = entry.history_mask & allowed_mask if uses_history else 1
        index.hits[common_count] = index.hits[hit]
        buffers.reference_masks[common_count] = reference_mask
        common_count += reference_mask != 0
        while reference_mask:
            buffers.common_counts[find_lowest_bit(reference_mask)] += 1
            reference_mask &= reference_mask - 1
    return common_count


@inline
def _count_distinct_neighbours(
    graph: Graph, neighbour_set: SourceIndex, window: EdgeWindow, owner_key: int, excluded_key: int
) -> int:
    """Count the distinct neighbours in `window` other than `owner_key` and `excluded_key`."""
    reset_index(neighbour_set, window.size)
    for rank in range(window.size):
        key = graph.neighbour[get_row_at_rank(window, rank)]
        if key != owner_key and key != excluded_key:
            insert_node(neighbour_set, key)
    return int(neighbour_set.counters[IndexCounter.entries])


@inline
def _compute_jaccard(
    graph: Graph, buffers: HeuristicBuffers, target_key: int, source_key: int, target: EdgeWindow, uses_history: bool
) -> float:
    """Both sets exclude an edge between the source and the target: in an untimed log, it may be the label."""
    index = buffers.source_index
    total = 0.0
    target_size = _count_distinct_neighbours(graph, buffers.neighbour_set, target, target_key, source_key)
    for reference in range(index.counters[IndexCounter.history_nodes] if uses_history else 1):
        common_count = buffers.common_counts[reference]
        if common_count:
            reference_size = (
                index.history_nodes[reference].neighbour_count
                if uses_history
                else index.counters[IndexCounter.entries] - (find_entry(index, target_key) != NOT_FOUND)
            )
            total += common_count / (reference_size + target_size - common_count)
    return total


@inline
def _read_hit_window(graph: Graph, time_context: TimeContext, index: SourceIndex, hit: int) -> EdgeWindow:
    return read_edge_window(graph, time_context, index.entries[index.hits[hit]].key, int(NULL_KEY), index.missing_keys)


@inline
def _compute_adamic_adar(
    graph: Graph, time_context: TimeContext, buffers: HeuristicBuffers, common_count: int
) -> float:
    index = buffers.source_index
    total = 0.0
    for hit in range(common_count):
        entry_index = index.hits[hit]
        if buffers.degrees[entry_index] == 0:
            window = _read_hit_window(graph, time_context, index, hit)
            key = index.entries[entry_index].key
            distinct_count = _count_distinct_neighbours(graph, buffers.neighbour_set, window, key, key)
            # The neighbours of the edges beyond the cap are unknown, so each counts as distinct.
            buffers.degrees[entry_index] = max(2, distinct_count + window.degree - window.size)
        total += count_bits(buffers.reference_masks[hit]) / np.log(buffers.degrees[entry_index])
    return total


@inline
def _compute_swing(graph: Graph, time_context: TimeContext, buffers: HeuristicBuffers, common_count: int) -> float:
    """Sum over each two common neighbours u and v: 1 / (sqrt|N(u)| sqrt|N(v)| (alpha + |N(u) & N(v)|))."""
    index, neighbour_set, overlaps = buffers.source_index, buffers.neighbour_set, buffers.overlaps
    total = 0.0
    if common_count < 2:
        return total
    row_count = 0
    for u in range(common_count):
        row_count += _read_hit_window(graph, time_context, index, u).size
    reset_index(neighbour_set, row_count)
    overlaps[:] = 0
    for u in range(common_count):
        window = _read_hit_window(graph, time_context, index, u)
        for row in range(window.start, window.end):
            if graph.neighbour[row] == index.entries[index.hits[u]].key:
                continue
            # In `neighbour_set`, the bits of `history_mask` identify common neighbours.
            entry = neighbour_set.entries[insert_node(neighbour_set, graph.neighbour[row])]
            adjacent_mask = 0 if entry.history_mask >> u & 1 else entry.history_mask | 1 << u
            entry.history_mask |= 1 << u
            while adjacent_mask:
                overlaps[u, find_lowest_bit(adjacent_mask)] += 1
                adjacent_mask &= adjacent_mask - 1
        for v in range(u):
            if overlaps[u, u] and overlaps[v, v]:
                reference_count = count_bits(buffers.reference_masks[u] & buffers.reference_masks[v])
                weight = reference_count / np.sqrt(overlaps[u, u] * overlaps[v, v])
                total += weight / (SWING_ALPHA + overlaps[u, v])
    return total
