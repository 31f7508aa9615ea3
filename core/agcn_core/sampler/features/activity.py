"""Features of each endpoint's activity, and of the relative timing of the two endpoints' edges."""

from agcn_core.arrays import Float32Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import EdgeWindow, count_rows_since, get_masked_key, get_row_at_rank
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_unsigned
from agcn_core.sampler.features.layout import (
    ACTIVITY_FEATURE_COUNT,
    ACTIVITY_WINDOWS_MS,
    RECENCY_LAGS,
    SESSION_GAP_MS,
    ActivityFeature,
    PairFeature,
)
from agcn_core.sampler.features.transforms import encode_log_age, encode_log_gap, log2p
from agcn_core.timestamps import HOUR

MAX_LOG_AGE = 27.0  # Four years on the scale of `encode_log_age`. It is also the age of an edge that does not exist.
_MAX_SESSION_ROWS = 64  # The number of the source's newest edges in which sessions are counted.


@inline
def compute_activity_features(graph: Graph, window: EdgeWindow, now: int, features: Float32Array) -> None:
    """Fill one node's activity block, which starts at `features[0]`."""
    features[ActivityFeature.has_edges] = window.degree > 0
    features[ActivityFeature.degree] = log2p(window.degree)
    features[ActivityFeature.age] = encode_log_age(window.first_time, now)
    column = ACTIVITY_FEATURE_COUNT
    for lag in RECENCY_LAGS:
        features[column] = (
            min(MAX_LOG_AGE, encode_log_age(graph.time[get_row_at_rank(window, min(lag, window.size) - 1)], now))
            if lag <= window.nominal_size
            else MAX_LOG_AGE
        )
        column += 1
    for duration in ACTIVITY_WINDOWS_MS:
        features[column] = log2p(count_rows_since(graph, window, now - duration))
        column += 1


@inline
def compute_relative_time_features(graph: Graph, source: EdgeWindow, target: EdgeWindow, block: Float32Array) -> None:
    """Relate the target's edges to the source's newest edge, and the source's edges to the target's oldest edge."""
    if source.size == 0 or target.size == 0:
        return
    source_last_time = graph.time[get_row_at_rank(source, 0)]
    later_count = count_rows_since(graph, target, source_last_time + 1)
    block[PairFeature.target_edges_since_source] = log2p(later_count)
    preceding_hour_count = count_rows_since(graph, target, source_last_time - HOUR) - later_count
    block[PairFeature.target_edges_in_hour_before_source] = log2p(preceding_hour_count)
    block[PairFeature.target_began_after_source] = encode_log_gap(source_last_time, target.first_time)
    # In each session since the target's first edge, the source could have chosen the target.
    edge_count = count_rows_since(graph, source, target.first_time)
    session_count = 0
    for row in range(source.end - min(edge_count, _MAX_SESSION_ROWS), source.end - 1):
        session_count += graph.time[row + 1] - graph.time[row] > SESSION_GAP_MS
    block[PairFeature.source_edges_since_target_began] = log2p(edge_count)
    block[PairFeature.source_sessions_since_target_began] = log2p(session_count)


@inline
def count_edges_to(graph: Graph, window: EdgeWindow, key: int) -> int:
    """Count the rows of `window` whose neighbour is `key`."""
    count = 0
    for row in range(window.start, window.end):
        count += graph.neighbour[to_unsigned(row)] == key
    return count - window.masked_count if key == get_masked_key(graph, window) else count


@inline
def compute_repeat_features(
    graph: Graph, source: EdgeWindow, target_key: int, now: int, block: Float32Array, row_type_counts: Float32Array
) -> int:
    """Fill the ages of the direct edges from the source to the target, and count them by row type and in all."""
    block[PairFeature.last_repeat_age] = block[PairFeature.first_repeat_age] = MAX_LOG_AGE
    repeat_count = count_edges_to(graph, source, target_key)
    if repeat_count == 0:
        return 0
    newest_row = oldest_row = NOT_FOUND
    for rank in range(source.size):
        row = get_row_at_rank(source, rank)
        if graph.neighbour[to_unsigned(row)] == target_key:
            newest_row, oldest_row = max(newest_row, row), row
            row_type_counts[graph.row_type[row]] += 1
    block[PairFeature.has_repeats] = 1
    block[PairFeature.last_repeat_age] = encode_log_age(graph.time[newest_row], now)
    block[PairFeature.first_repeat_age] = encode_log_age(graph.time[oldest_row], now)
    return repeat_count
