"""Retrieval of candidates for a source, in descending order of votes.

Four origins vote: trending items, the co-occurrence neighbours and the triangles of the source's items, and the nodes
within two edges of the source. Each shares a fixed number of votes among its candidates. Co-occurrence votes in both
directions: for the neighbours of the source's items, and for the trending items that have those items as neighbours.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.config.model import TASK_TYPES, Task
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    find_lower_bound,
    get_row_at_rank,
    read_edge_window,
)
from agcn_core.graph.schema import Schema
from agcn_core.item_index.live_neighbours import NO_LIVE_NEIGHBOURS, LiveNeighbours
from agcn_core.item_index.ragged_array import get_row_slice
from agcn_core.item_index.serialization import IndexCells, locate_entry
from agcn_core.jit.decorators import inline, kernel
from agcn_core.retrieval.trending_index import EMPTY_TRENDING_INDEX, MAX_TRENDING_ITEMS, TrendingIndex

MAX_SEED_ITEMS = 32  # The source's newest items, whose stored neighbours and triangles vote.
MAX_INTERMEDIATE_NODES = 12  # Per row type, the source's newest neighbours from which a second hop is followed.
MAX_SECOND_HOP_EDGES = 32  # Per row type, the edges that are followed from each intermediate node.
_RECENCY_EXPONENT = 0.75  # An edge at the source's n-th newest timestamp has the weight n ** -_RECENCY_EXPONENT.


class Origin(IntEnum):
    trending = 0
    co_occurrence = 1
    triangle = 2
    neighbour = 3
    catalogue = 4
    content = 5
    new = 6
    pin = 7


ORIGIN_NAMES = tuple(origin.name.replace("_", "-") for origin in Origin)
_ORIGIN_WEIGHTS = (1.0, 0.4, 0.1, 0.4)  # The total votes of each origin, indexed by `Origin`, before the scales below.
_REVERSE_SCALE = 1.5  # Multiplies the co-occurrence votes that are cast through a `TrendingIndex` of coverage 1.
_MIN_FORWARD_SCALE = 0.25  # Multiplies the votes of the seed items' entries beside a `TrendingIndex` of coverage 1.

_LIVE_SCALE = 0.5  # Multiplies the co-occurrence votes of recent events.
_LIVE_PRIOR_WEIGHT = 2.0  # Added to a seed's total live weight, so that one event does not get all of those votes.


def get_shortlist_size(top_k: int) -> int:
    """Return the number of candidates to score for a list of `top_k` items.

    On the benchmark logs, six times as many added under 1% to the MRR.
    """
    return 110 + 2 * top_k


class RetrievalSeeds(NamedTuple):
    """The nodes whose data `Retriever.rank_candidates` needs, newest first."""

    seed_items: Int64Array  # The items whose index entries are needed.
    seed_weights: Float32Array  # Parallel to `seed_items`.
    intermediate_nodes: Int64Array  # The nodes whose records are needed.
    history_items: Int64Array  # The item of every visible edge, with duplicates, to look up in the `TrendingIndex`.
    history_weights: Float32Array  # Parallel to `history_items`.


class RetrievedCandidates(NamedTuple):
    keys: Int64Array
    origins: Int64Array


class _RowTypeRoles(NamedTuple):
    """For each row type, the roles that its neighbour can have."""

    is_seed: NDArray[np.bool_]
    is_intermediate: NDArray[np.bool_]
    is_target: NDArray[np.bool_]


class _VoteAccumulator(NamedTuple):
    table: Int32Array  # Open addressing from a key to its index in the other arrays, counted from 1.
    keys: Int64Array
    votes: NDArray[np.float32]  # [candidates, origins]
    counts: Int64Array  # The candidate count, and the `missing` buffer of `read_edge_window`.


class Retriever:
    """Retrieves candidates for one task: call `find_seeds`, fetch the seeds' data, then call `rank_candidates`."""

    def __init__(self, schema: Schema, task: Task) -> None:
        target_type = schema.types.index(TASK_TYPES[task][1])
        neighbour_types = np.array([neighbour for _, neighbour in schema.row_types])
        intermediate_types = [owner for owner, neighbour in schema.row_types if neighbour == target_type]
        is_target = neighbour_types == target_type
        is_intermediate = np.isin(neighbour_types, intermediate_types)
        self._roles = _RowTypeRoles(
            is_seed=is_target & (task == "u2i"), is_intermediate=is_intermediate, is_target=is_target
        )
        self._source_is_seed = task == "i2i"
        self._max_intermediate_nodes = MAX_INTERMEDIATE_NODES * int(is_intermediate.sum())
        self._max_second_hop_edges = MAX_SECOND_HOP_EDGES * int(is_target.sum())

    def find_seeds(self, graph: Graph, time_context: TimeContext, source: int) -> RetrievalSeeds:
        """Select the source's newest neighbours from which candidates are retrieved.

        Args:
            graph: Holds the record of `source`.
            time_context: The cutoff time and the cap on edges.
            source: The key of the source node.

        Returns:
            The seed items, the intermediate nodes and the history.
        """
        seeds = RetrievalSeeds(
            seed_items=np.empty(MAX_SEED_ITEMS, np.int64),
            seed_weights=np.empty(MAX_SEED_ITEMS, np.float32),
            intermediate_nodes=np.empty(self._max_intermediate_nodes, np.int64),
            history_items=np.empty(time_context.cap, np.int64),
            history_weights=np.empty(time_context.cap, np.float32),
        )
        missing = np.zeros(1, np.int64)
        seed_count, intermediate_count, history_count = _find_seeds(
            graph, time_context, self._roles, source, seeds, missing
        )
        if self._source_is_seed:
            seeds.seed_items[0], seeds.seed_weights[0], seed_count = source, 1, 1
        return RetrievalSeeds(
            seed_items=seeds.seed_items[:seed_count],
            seed_weights=seeds.seed_weights[:seed_count],
            intermediate_nodes=seeds.intermediate_nodes[:intermediate_count],
            history_items=seeds.history_items[:history_count],
            history_weights=seeds.history_weights[:history_count],
        )

    def rank_candidates(
        self,
        graph: Graph,
        time_context: TimeContext,
        source: int,
        seeds: RetrievalSeeds,
        index_entries: Sequence[bytes],
        trending: tuple[Int64Array, Int64Array],
        trending_index: TrendingIndex = EMPTY_TRENDING_INDEX,
        live_neighbours: LiveNeighbours = NO_LIVE_NEIGHBOURS,
    ) -> RetrievedCandidates:
        """Collect and rank the candidates. The source is excluded, but the nodes that it has seen are not.

        Args:
            graph: Holds the records of `source` and of `seeds.intermediate_nodes`.
            time_context: The cutoff time and the cap on edges.
            source: The key of the source node.
            seeds: The result of `find_seeds`.
            index_entries: The index entry of each of `seeds.seed_items`.
            trending: The keys of the trending nodes, and their event counts.
            trending_index: The index of the trending items' neighbours. It may be older than `trending`.
                Only u2i has a history to look up in it.
            live_neighbours: The co-occurrence among the events since the load.

        Returns:
            The candidates in descending order of votes, each with the origin that contributed most.
        """
        cells = IndexCells.from_entries(index_entries)
        second_hop_count = len(seeds.intermediate_nodes) * self._max_second_hop_edges
        trending_count = min(len(trending[0]), MAX_TRENDING_ITEMS) + len(trending_index.trending_keys)
        capacity = trending_count + len(cells.headers) + time_context.cap + second_hop_count
        capacity += _count_live_neighbours(live_neighbours, seeds.seed_items)
        accumulator = _VoteAccumulator(
            table=np.zeros(1 << (2 * capacity).bit_length(), np.int32),
            keys=np.empty(capacity, np.int64),
            votes=np.zeros((capacity, len(_ORIGIN_WEIGHTS)), np.float32),
            counts=np.zeros(2, np.int64),
        )
        sort_keys = np.empty(capacity, np.int64)
        _vote_for_trending(accumulator, *trending)
        forward_scale, reverse_scale = _compute_vote_scales(trending_index.coverage)
        _vote_for_index_entries(accumulator, cells, seeds.seed_weights[: len(index_entries)], forward_scale)
        _vote_through_trending_index(
            accumulator,
            trending_index,
            seeds,
            np.zeros(len(trending_index.neighbour_keys), np.bool_),
            np.zeros(len(trending_index.trending_keys), np.float32),
            reverse_scale,
        )
        _vote_for_live_neighbours(accumulator, live_neighbours, seeds)
        _vote_for_neighbours(accumulator, graph, time_context, self._roles, source, seeds.intermediate_nodes)
        sort_keys = np.sort(sort_keys[: _compute_sort_keys(accumulator, source, sort_keys)])
        return RetrievedCandidates(keys=accumulator.keys[sort_keys >> 2 & 0x3FFFFFFF], origins=sort_keys & 3)


def _compute_vote_scales(coverage: float) -> tuple[float, float]:
    """Return the scales of the votes from the seed items' entries, and of those from a `TrendingIndex` of `coverage`.

    The index ranks better, but only the entries reach a long tail. They keep all their votes up to a coverage of 0.6.
    """
    return min(1.0, max(_MIN_FORWARD_SCALE, 2.5 * (1 - coverage))), _REVERSE_SCALE * coverage


@kernel
def _find_seeds(
    graph: Graph, time_context: TimeContext, roles: _RowTypeRoles, key: int, seeds: RetrievalSeeds, missing: Int64Array
) -> tuple[int, int, int]:
    source = read_edge_window(graph, time_context, key, NULL_KEY, missing)
    seed_count = intermediate_count = history_count = timestamp_count = 0
    previous_time = 0
    weight = 1.0
    for rank in range(source.size):
        row = get_row_at_rank(source, rank)
        if not roles.is_seed[graph.row_type[row]]:
            continue
        # Edges with the same timestamp, such as a basket, have no order, and so have the same weight.
        if timestamp_count == 0 or graph.time[row] != previous_time:
            timestamp_count += 1
            previous_time = graph.time[row]
            weight = timestamp_count**-_RECENCY_EXPONENT
        seeds.history_items[history_count] = graph.neighbour[row]
        seeds.history_weights[history_count] = weight
        history_count += 1
        if seed_count < MAX_SEED_ITEMS:
            seeds.seed_weights[seed_count] = weight
            seed_count = _append_unique(seeds.seed_items, seed_count, graph.neighbour[row])
    for row_type in range(len(roles.is_intermediate)):
        limit = intermediate_count + MAX_INTERMEDIATE_NODES
        for rank in range(source.size if roles.is_intermediate[row_type] else 0):
            if intermediate_count < limit and graph.row_type[get_row_at_rank(source, rank)] == row_type:
                neighbour = graph.neighbour[get_row_at_rank(source, rank)]
                intermediate_count = _append_unique(seeds.intermediate_nodes, intermediate_count, neighbour)
    return seed_count, intermediate_count, history_count


@inline
def _append_unique(keys: Int64Array, count: int, key: int) -> int:
    for existing_key in keys[:count]:
        if existing_key == key:
            return count
    keys[count] = key
    return count + 1


@inline
def _find_or_insert(accumulator: _VoteAccumulator, key: int) -> int:
    """Return the index of the candidate `key`, inserting it if it is new."""
    mask = len(accumulator.table) - 1
    position = key & mask
    while accumulator.table[position] and accumulator.keys[accumulator.table[position] - 1] != key:
        position = (position + 1) & mask
    if not accumulator.table[position]:
        accumulator.keys[accumulator.counts[0]] = key
        accumulator.counts[0] += 1
        accumulator.table[position] = accumulator.counts[0]
    return int(accumulator.table[position] - 1)


@inline
def _add_vote(accumulator: _VoteAccumulator, key: int, origin: Any, share: float) -> None:
    accumulator.votes[_find_or_insert(accumulator, key), origin.value] += _ORIGIN_WEIGHTS[origin.value] * share


@kernel
def _vote_for_trending(accumulator: _VoteAccumulator, keys: Int64Array, counts: Int64Array) -> None:
    total = counts.sum()
    for i in range(min(len(keys), MAX_TRENDING_ITEMS)):
        _add_vote(accumulator, keys[i], Origin.trending, counts[i] / total)


@kernel
def _vote_for_index_entries(
    accumulator: _VoteAccumulator, cells: IndexCells, seed_weights: Float32Array, scale: float
) -> None:
    """Vote for the neighbours and triangles of each seed item, in proportion to its weight."""
    offset = 0
    total_weight = seed_weights.sum()
    for seed_weight in seed_weights:
        members, triangles = locate_entry(cells, offset)
        weight = scale * seed_weight / total_weight
        _vote_for_index_entry(accumulator, cells.members[members], cells.triangles[triangles], weight)
        offset = triangles.stop


@inline
def _vote_for_index_entry(
    accumulator: _VoteAccumulator, members: NDArray[Any], triangles: NDArray[Any], weight: float
) -> None:
    total_weight = total_score = 0.0
    for member in members:
        total_weight += member.weight
    for member in members:
        if member.weight > 0:
            _add_vote(accumulator, member.key, Origin.co_occurrence, weight * member.weight / total_weight)
    for triangle in triangles:
        total_score += 3 * triangle.score
    for triangle in triangles:
        for corner in (triangle.a, triangle.b, triangle.c):
            _add_vote(accumulator, members[corner].key, Origin.triangle, weight * triangle.score / total_score)


@inline
def _locate_live_neighbours(live: LiveNeighbours, key: int) -> slice:
    index = find_lower_bound(live.keys, 0, len(live.keys), key)
    return get_row_slice(live.neighbours, index) if index < len(live.keys) and live.keys[index] == key else slice(0, 0)


@kernel
def _count_live_neighbours(live: LiveNeighbours, seed_items: Int64Array) -> int:
    count = 0
    for key in seed_items:
        count += len(live.neighbours.rows[_locate_live_neighbours(live, key)])
    return count


@kernel
def _vote_for_live_neighbours(accumulator: _VoteAccumulator, live: LiveNeighbours, seeds: RetrievalSeeds) -> None:
    scale = _LIVE_SCALE / seeds.seed_weights.sum()
    for index, key in enumerate(seeds.seed_items):
        neighbours, total_weight = live.neighbours.rows[_locate_live_neighbours(live, key)], _LIVE_PRIOR_WEIGHT
        for neighbour in neighbours:
            total_weight += neighbour.weight
        for neighbour in neighbours:
            share = scale * seeds.seed_weights[index] * neighbour.weight / total_weight
            _add_vote(accumulator, live.keys[neighbour.item], Origin.co_occurrence, share)


@kernel
def _vote_through_trending_index(
    accumulator: _VoteAccumulator,
    trending_index: TrendingIndex,
    seeds: RetrievalSeeds,
    is_visited: NDArray[np.bool_],
    scores: Float32Array,
    scale: float,
) -> None:
    """Vote for the trending items that have history items as neighbours. Only an item's newest edge counts.

    `is_visited` and `scores` are zeroed buffers, parallel to the index's `neighbour_keys` and `trending_keys`.
    """
    neighbour_keys = trending_index.neighbour_keys
    for rank, item in enumerate(seeds.history_items):
        index = find_lower_bound(neighbour_keys, 0, len(neighbour_keys), item)
        if index < len(neighbour_keys) and neighbour_keys[index] == item and not is_visited[index]:
            is_visited[index] = True
            for posting in range(trending_index.offsets[index], trending_index.offsets[index + 1]):
                score = seeds.history_weights[rank] * trending_index.posting_weights[posting]
                scores[trending_index.posting_items[posting]] += score
    total_score = scores.sum()
    for index, key in enumerate(trending_index.trending_keys):
        if scores[index] > 0:
            _add_vote(accumulator, key, Origin.co_occurrence, scale * scores[index] / total_score)


@kernel
def _vote_for_neighbours(
    accumulator: _VoteAccumulator,
    graph: Graph,
    time_context: TimeContext,
    roles: _RowTypeRoles,
    key: int,
    intermediate_nodes: Int64Array,
) -> None:
    missing = accumulator.counts[1:]
    source_window = read_edge_window(graph, time_context, key, NULL_KEY, missing)
    _vote_for_edges(accumulator, graph, roles, source_window, time_context.cap, 1.0)
    for intermediate_node in intermediate_nodes:
        window = read_edge_window(graph, time_context, intermediate_node, NULL_KEY, missing)
        _vote_for_edges(accumulator, graph, roles, window, MAX_SECOND_HOP_EDGES, 1 / len(intermediate_nodes))


@inline
def _vote_for_edges(
    accumulator: _VoteAccumulator, graph: Graph, roles: _RowTypeRoles, window: EdgeWindow, limit: int, weight: float
) -> None:
    """Vote for the neighbours on the newest `limit` edges in `window` of each row type that leads to a target."""
    for row_type in range(len(roles.is_target)):
        remaining = limit if roles.is_target[row_type] else 0
        for rank in range(window.size):
            if remaining == 0:
                break
            if graph.row_type[get_row_at_rank(window, rank)] == row_type:
                neighbour = graph.neighbour[get_row_at_rank(window, rank)]
                _add_vote(accumulator, neighbour, Origin.neighbour, weight / min(window.size, limit))
                remaining -= 1


@kernel
def _compute_sort_keys(accumulator: _VoteAccumulator, source: int, sort_keys: Int64Array) -> int:
    """Write a sort key for each candidate except `source`, and return their count.

    From the high bits to the low, a key holds the negated votes (32 bits), the index (30) and the main origin (2).
    """
    count = 0
    for index in range(accumulator.counts[0]):
        total = 0.0
        main_origin = 0
        for origin in range(len(_ORIGIN_WEIGHTS)):
            total += accumulator.votes[index, origin]
            is_greater = accumulator.votes[index, origin] > accumulator.votes[index, main_origin]
            main_origin = origin if is_greater else main_origin
        if accumulator.keys[index] != source:
            # The bits of positive floats sort as the floats do.
            sort_keys[count] = -np.int64(np.float32(total).view(np.int32)) << 32 | index << 2 | main_origin
            count += 1
    return count
