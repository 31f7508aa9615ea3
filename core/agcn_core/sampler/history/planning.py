"""The first stage of sampling, which always runs on the host: it groups pairs, and resolves nodes to their rows."""

from typing import Any

from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import (
    NULL_KEY,
    EdgeWindow,
    TimeContext,
    find_version,
    get_masked_key,
    get_row_at_rank,
    has_untimed_edge,
    is_newest_to_neighbour,
    read_edge_window,
)
from agcn_core.jit.decorators import inline, kernel
from agcn_core.sampler.history.types import HistoryLimits, SamplePlan, SourceSide
from agcn_core.sampler.types import Queries
from agcn_core.timestamps import MAX_TIMESTAMP


@inline
def get_window(node: Any) -> EdgeWindow:
    """Return the visible rows of a node of a `SamplePlan`."""
    return EdgeWindow(
        node.slot,
        node.start,
        node.end,
        node.masked_end,
        node.masked_count,
        node.size,
        node.degree,
        node.first_time,
        node.nominal_size,
    )


@inline
def get_source_side(plan: SamplePlan, group_index: int) -> SourceSide:
    """Return the source and the history nodes of one group."""
    source = plan.sources[group_index]
    history_nodes = plan.history_nodes[group_index][: source.history_count]
    context = plan.contexts[group_index]
    return SourceSide(source.key, source.version, source.now, get_window(source), context, history_nodes)


@inline
def _resolve_node(
    graph: Graph, time_context: TimeContext, key: int, masked_key: int, missing_keys: Int64Array, node: Any
) -> None:
    window = read_edge_window(graph, time_context, key, masked_key, missing_keys)
    node.key = key
    node.version = find_version(graph, time_context, window.slot)
    node.slot, node.start, node.end, node.masked_end, node.masked_count = window[:5]
    node.size, node.degree, node.first_time, node.nominal_size = window[5:]


@inline
def _apply_attribute_dropout(seed: int, node: Any) -> None:
    if seed and (node.key ^ seed) % 5 == 0:
        node.version = NOT_FOUND


@inline
def _select_history(
    graph: Graph, limits: HistoryLimits, source_key: int, source: EdgeWindow, history_nodes: NDArray[Any]
) -> int:
    """Set `key`, `source_row` and `source_rank` of the history nodes, and return their count.

    They are the source itself if `limits.includes_source`, and then its newest distinct neighbours.
    """
    history_count = 0
    if limits.includes_source:
        history_nodes[0].key = source_key
        history_nodes[0].source_row = NOT_FOUND
        history_nodes[0].source_rank = 0
        history_count = 1
    for rank in range(source.size):
        if history_count == limits.max_history_count:
            break
        row = get_row_at_rank(source, rank)
        if is_newest_to_neighbour(graph, source.end, row) and graph.neighbour[row] != source_key:
            history_node = history_nodes[history_count]
            history_node.key = graph.neighbour[row]
            history_node.source_row = row
            history_node.source_rank = rank
            history_count += 1
    return history_count


@kernel
def group_pairs(
    graph: Graph,
    limits: HistoryLimits,
    queries: Queries,
    history_nodes: NDArray[Any],
    missing_keys: Int64Array,
    groups: NDArray[Any],
    pair_indices: Int64Array,
) -> int:
    """Fill the arrays of a `GroupedPairs`, and list the missing records.

    Args:
        graph: A complete graph, or a cache of records.
        limits: The cap and the history length.
        queries: The pairs.
        history_nodes: A scratch buffer.
        missing_keys: Emptied, and then filled as by `read_edge_window`.
        groups: With capacity for one group for each pair.
        pair_indices: With one element for each pair.

    Returns:
        The number of groups. None is empty.
    """
    missing_keys[0] = 0
    group_count = start = 0
    for query_index in range(len(queries.headers)):
        header = queries.headers[query_index]
        time_context = TimeContext(header.cutoff, header.now, limits.cap)
        source = read_edge_window(graph, time_context, header.source, header.source_ignores, missing_keys)
        shared_end, masked_start = start, header.end
        for pair_index in range(start, header.end):
            if not graph.is_complete:
                read_edge_window(graph, time_context, queries.targets[pair_index], NULL_KEY, missing_keys)
            if has_untimed_edge(graph, source, queries.targets[pair_index], header.source_ignores):
                masked_start -= 1
                pair_indices[masked_start] = pair_index
            else:
                pair_indices[shared_end] = pair_index
                shared_end += 1
        while start < header.end:
            is_shared = start < shared_end
            group = groups[group_count]
            group.query_index = query_index
            group.masked_key = header.source_ignores if is_shared else queries.targets[pair_indices[start]]
            group.start = start
            group.end = start = shared_end if is_shared else start + 1
            window = read_edge_window(graph, time_context, header.source, group.masked_key, missing_keys)
            group.history_count = _select_history(graph, limits, header.source, window, history_nodes)
            for history_index in range(0 if graph.is_complete else group.history_count):
                read_edge_window(graph, time_context, history_nodes[history_index].key, NULL_KEY, missing_keys)
            group_count += 1
    return group_count


@kernel
def fill_plan(
    graph: Graph,
    limits: HistoryLimits,
    queries: Queries,
    groups: NDArray[Any],
    grouped_pair_indices: Int64Array,
    missing_keys: Int64Array,
    plan: SamplePlan,
    pair_indices: Int64Array,
) -> None:
    """Resolve `groups`, whose records are all in `graph`, into a zeroed `plan`.

    `pair_indices` has the shape of `plan.targets`, and receives the index of each pair, or NOT_FOUND for padding.
    """
    pair_indices[:] = NOT_FOUND
    for group_index in range(len(groups)):
        group, source, history_nodes = groups[group_index], plan.sources[group_index], plan.history_nodes[group_index]
        header = queries.headers[group.query_index]
        time_context = TimeContext(header.cutoff, header.now, limits.cap)
        _resolve_node(graph, time_context, header.source, group.masked_key, missing_keys, source)
        source.now = header.now
        source.target_count = group.end - group.start
        source.history_count = _select_history(graph, limits, source.key, get_window(source), history_nodes)
        for column in range(plan.contexts.shape[1]):
            plan.contexts[group_index, column] = queries.context[group.query_index, column]
        for node in history_nodes[: source.history_count]:
            if node.source_row == NOT_FOUND:
                masked_key, node.edge_time = group.masked_key, header.now
            else:  # An edge that is masked at the source is masked at its other endpoint too.
                masked_key = source.key if node.key == get_masked_key(graph, get_window(source)) else NULL_KEY
                node.edge_time = graph.time[node.source_row]
            _resolve_node(graph, time_context, node.key, masked_key, missing_keys, node)
            _apply_attribute_dropout(header.attribute_dropout_seed, node)
            source.history_row_count += node.size
        if header.source_alias != NULL_KEY:
            source.key = header.source_alias
        masked_key = source.key if header.targets_ignore == NULL_KEY else header.targets_ignore
        for index in range(source.target_count):
            pair_index = pair_indices[group_index, index] = grouped_pair_indices[group.start + index]
            target = plan.targets[group_index, index]
            _resolve_node(graph, time_context, queries.targets[pair_index], masked_key, missing_keys, target)
            _apply_attribute_dropout(header.attribute_dropout_seed, target)
            if header.hides_target_edges and target.version != NOT_FOUND:
                target.end = target.masked_end = target.start
                target.masked_count = target.size = target.degree = target.nominal_size = 0
                target.first_time = MAX_TIMESTAMP
