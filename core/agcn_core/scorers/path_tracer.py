"""The paths of length 1 to 3 between a pair that are visible to the sampler: their counts, and the strongest paths.

A path is a sequence of nodes. If several edges join two of them, only the newest edge is used.

Shorter paths are stronger. Among paths of one length, the strength in bits is the sum of:
- for each value or day that two adjacent edges share, the surprisal of such a match among the target's newest edges;
- minus log2 of the 1-based recency rank of the first edge at the source, and of the last edge at the target;
- minus log2 of the degree of the source's neighbour, if the sampler reads that node's record.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int64Array, Scores
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    get_row_at_rank,
    has_untimed_edge,
    read_edge_window,
)
from agcn_core.jit.decorators import inline, kernel
from agcn_core.sampler.features.transforms import is_same_day, is_same_value, log2p
from agcn_core.sampler.source_index import (
    SourceIndex,
    allocate_source_index,
    find_entry,
    get_history_mask_without,
    index_source,
    intersect_neighbours,
)
from agcn_core.sampler.spec import SamplerSpec, build_sampler_limits
from agcn_core.sampler.types import NodePair, Queries, SamplerLimits
from agcn_core.timestamps import DAY, NO_TIMESTAMP

MAX_COMPARED_EDGES = 16  # The number of the target's newest edges from which match probabilities are estimated.

PATH_DTYPE = np.dtype(
    [
        ("length", np.int64),  # 0 marks an unused element.
        ("first", np.int64),  # The source's graph row.
        ("middle", np.int64),  # The row of the source's neighbour, or NOT_FOUND below length 3.
        ("last", np.int64),  # The target's row, which points towards the source, or NOT_FOUND for length 1.
        ("strength", np.float64),
    ]
)


class PathTrace(NamedTuple):
    path_counts: Int64Array  # [pairs, 3]: the numbers of paths of length 1, 2 and 3.
    strongest_paths: NDArray[Any]  # [pairs, max_paths] of PATH_DTYPE, strongest first. Valid until the graph changes.


class PathTracer:
    """Finds the paths between pairs. It implements Scorer, with the path count as the score.

    Args:
        spec: The spec of the sampler whose paths are traced.
        max_paths: The number of strongest paths to return for each pair.
    """

    name = "paths"
    device = "cpu"

    def __init__(self, spec: SamplerSpec, max_paths: int) -> None:
        self._spec = spec
        self._max_paths = max_paths
        self._limits = build_sampler_limits(spec)
        self._index = allocate_source_index(spec.indexed_history, spec.cap)
        self._surprisals = np.zeros(len(spec.graph.edge_attributes) + 1, np.float32)

    def sample(self, graph: Graph, queries: Queries) -> PathTrace:
        """Return the path counts and the strongest paths for each of `queries.targets`."""
        pair_count = len(queries.targets)
        trace = PathTrace(np.zeros((pair_count, 3), np.int64), np.zeros((pair_count, self._max_paths), PATH_DTYPE))
        _trace_queries(graph, self._limits, self._index, self._surprisals, queries, trace)
        return trace

    def get_missing_keys(self) -> Int64Array:
        return self._index.get_missing_keys()

    def predict(self, samples: Sequence[PathTrace]) -> Scores:
        return np.concatenate([trace.path_counts.sum(axis=1) for trace in samples]).astype(np.float64)

    def clone(self) -> "PathTracer":
        return PathTracer(self._spec, self._max_paths)


def get_path_rows(path: Any) -> list[int]:
    """Return the graph rows of a PATH_DTYPE element, from the source to the target."""
    return [int(path[name]) for name in ("first", "middle", "last") if path[name] != NOT_FOUND]


def get_comparable_values(graph: Graph, rows: Int64Array) -> Int64Array:
    """Return the values on which edges can match.

    Args:
        graph: The graph that holds the rows.
        rows: Row indices.

    Returns:
        For each row, its attribute codes and then its day. The day is its first timestamp plus 1, so that it never
        equals MISSING_VALUE, which marks an untimed row.
    """
    timestamps = graph.time[rows]
    days = np.where(timestamps == NO_TIMESTAMP, MISSING_VALUE, timestamps // DAY * DAY + 1)
    return np.column_stack([graph.values[rows], days])


@kernel
def _trace_queries(
    graph: Graph,
    limits: SamplerLimits,
    index: SourceIndex,
    surprisals: Float32Array,
    queries: Queries,
    trace: PathTrace,
) -> None:
    index.missing_keys[0] = 0
    for query_index in range(len(queries.headers)):
        header = queries.headers[query_index]
        time_context = TimeContext(header.cutoff, header.now, limits.cap)
        default_source = read_edge_window(graph, time_context, header.source, int(NULL_KEY), index.missing_keys)
        source = default_source
        is_default_indexed = False
        for i in range(queries.headers[query_index - 1].end if query_index else 0, header.end):
            target_key = queries.targets[i]
            # As in the sampler, an untimed edge to the target is masked, and the source is re-indexed without it.
            mask_target_edge = has_untimed_edge(graph, default_source, target_key, int(NULL_KEY))
            if mask_target_edge or not is_default_indexed:
                source = default_source
                if mask_target_edge:
                    source = read_edge_window(graph, time_context, header.source, target_key, index.missing_keys)
                index_source(graph, time_context, index, header.source, source, limits.has_3_hop_paths)
                is_default_indexed = not mask_target_edge
            target = read_edge_window(graph, time_context, target_key, header.source, index.missing_keys)
            pair = NodePair(time_context, header.source, target_key, source, target)
            _estimate_surprisals(graph, target, surprisals)
            _trace_pair(graph, limits, index, surprisals, pair, trace.path_counts[i], trace.strongest_paths[i])


@inline
def _is_match(graph: Graph, row: int, other_row: int, column: int) -> bool:
    """Compare two rows on an attribute. The column after the last attribute is the day."""
    if column == graph.values.shape[1]:
        return is_same_day(graph.time[row], graph.time[other_row])
    return is_same_value(graph.values[row, column], graph.values[other_row, column])


@inline
def _estimate_surprisals(graph: Graph, target: EdgeWindow, surprisals: Float32Array) -> None:
    row_count = min(target.size, MAX_COMPARED_EDGES)
    for column in range(len(surprisals)):
        match_count = 0
        for rank in range(row_count):
            for other_rank in range(rank):
                row, other_row = get_row_at_rank(target, rank), get_row_at_rank(target, other_rank)
                match_count += _is_match(graph, row, other_row, column)
        surprisals[column] = np.log2((row_count * (row_count - 1) // 2 + 2) / (match_count + 1))


@inline
def _sum_match_surprisals(graph: Graph, surprisals: Float32Array, row: int, other_row: int) -> float:
    total = 0.0
    for column in range(len(surprisals)):
        total += surprisals[column] * _is_match(graph, row, other_row, column)
    return total


@inline
def _get_rank_penalty(graph: Graph, row: int, rank: int) -> float:
    return 0.0 if graph.time[row] == NO_TIMESTAMP else log2p(rank)


@inline
def _trace_pair(
    graph: Graph,
    limits: SamplerLimits,
    index: SourceIndex,
    surprisals: Float32Array,
    pair: NodePair,
    counts: Int64Array,
    strongest: NDArray[Any],
) -> None:
    target_entry_index = find_entry(index, pair.target_key)
    allowed_mask = get_history_mask_without(index, pair.target_key)
    if target_entry_index != NOT_FOUND and index.entries[target_entry_index].source_rank != NOT_FOUND:
        first_row = get_row_at_rank(pair.source, index.entries[target_entry_index].source_rank)
        _record_path(counts, strongest, 1, (first_row, NOT_FOUND, NOT_FOUND), 0.0)
    for hit in range(intersect_neighbours(graph, index, pair.target_key, pair.target)):
        entry = index.entries[index.hits[hit]]
        last_row = get_row_at_rank(pair.target, entry.target_rank)
        last_penalty = _get_rank_penalty(graph, last_row, entry.target_rank)
        if entry.source_rank != NOT_FOUND:
            first_row = get_row_at_rank(pair.source, entry.source_rank)
            first_penalty = _get_rank_penalty(graph, first_row, entry.source_rank)
            strength = _sum_match_surprisals(graph, surprisals, first_row, last_row) - first_penalty - last_penalty
            if limits.reads_common_neighbours:
                window = read_edge_window(graph, pair.time_context, entry.key, int(NULL_KEY), index.missing_keys)
                strength -= log2p(window.degree)
            _record_path(counts, strongest, 2, (first_row, NOT_FOUND, last_row), strength)
        edge_index = entry.first_edge
        while edge_index != NOT_FOUND:
            edge = index.history_edges[edge_index]
            if allowed_mask >> edge.history_index & 1:
                history_node = index.history_nodes[edge.history_index]
                first_row = history_node.source_row
                first_penalty = _get_rank_penalty(graph, first_row, history_node.source_rank)
                strength = _sum_match_surprisals(graph, surprisals, first_row, edge.row)
                strength += _sum_match_surprisals(graph, surprisals, edge.row, last_row)
                strength -= first_penalty + last_penalty + log2p(history_node.degree)
                _record_path(counts, strongest, 3, (first_row, edge.row, last_row), strength)
            edge_index = edge.next_edge


@inline
def _is_stronger(length: int, strength: float, other: Any) -> bool:
    return bool(other.length == 0 or length < other.length or (length == other.length and strength > other.strength))


@inline
def _record_path(
    counts: Int64Array, strongest: NDArray[Any], length: int, rows: tuple[int, int, int], strength: float
) -> None:
    """Count a path, and insert it into the sorted `strongest` if it ranks high enough."""
    counts[length - 1] += 1
    rank = len(strongest)
    while rank > 0 and _is_stronger(length, strength, strongest[rank - 1]):
        if rank < len(strongest):
            strongest[rank] = strongest[rank - 1]
        rank -= 1
    if rank < len(strongest):
        path = strongest[rank]
        path.length = length
        path.strength = strength
        path.first, path.middle, path.last = rows
