"""The enclosing subgraph of a pair: the nodes of its paths first, then recent neighbours, and the edges among them."""

from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import NULL_KEY, EdgeWindow, get_row_at_rank, read_edge_window
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_int64
from agcn_core.sampler.features.subgraph_inputs import SOURCE_NODE, TARGET_NODE, add_edge, compute_node_features
from agcn_core.sampler.source_index import IndexCounter, SourceIndex, find_entry
from agcn_core.sampler.types import NetworkInputs, NodePair, SamplerParameters, ScratchBuffers


@inline
def _find_node(buffers: ScratchBuffers, node_count: int, key: int) -> int:
    for node_index in range(node_count):
        if buffers.subgraph_nodes[node_index].key == key:
            return node_index
    return NOT_FOUND


@inline
def _add_neighbour(graph: Graph, params: SamplerParameters, buffers: ScratchBuffers, node_count: int, row: int) -> int:
    """Append the neighbour of `row` unless it is in the subgraph. Return the new node count."""
    if _find_node(buffers, node_count, graph.neighbour[row]) != NOT_FOUND:
        return node_count
    node = buffers.subgraph_nodes[node_count]
    node.key = graph.neighbour[row]
    node.type = params.neighbour_types[graph.row_type[row]]
    node.slot = NOT_FOUND
    node.degree = 0
    node.target_row = NOT_FOUND
    return node_count + 1


@inline
def _attach_record(graph: Graph, buffers: ScratchBuffers, node_index: int, window: EdgeWindow) -> None:
    node = buffers.subgraph_nodes[node_index]
    node.slot = window.slot
    node.degree = window.degree if window.size else 0
    node.last_time = graph.time[get_row_at_rank(window, 0)] if window.size else 0


@inline
def _add_first_hop_nodes(
    graph: Graph, params: SamplerParameters, buffers: ScratchBuffers, pair: NodePair, selected_count: int
) -> int:
    """Add up to `fanout` neighbours of each endpoint, those on selected paths first. Return the node count."""
    node_count = 2
    source_remaining = target_remaining = params.limits.fanout
    for i in range(selected_count):
        path = buffers.paths[buffers.selected_paths[i]]
        is_first_new = _find_node(buffers, node_count, graph.neighbour[path.first_row]) == NOT_FOUND
        is_last_new = _find_node(buffers, node_count, graph.neighbour[path.last_row]) == NOT_FOUND
        if is_first_new <= source_remaining and is_last_new <= target_remaining:
            node_count = _add_neighbour(graph, params, buffers, node_count, path.first_row)
            node_count = _add_neighbour(graph, params, buffers, node_count, path.last_row)
            source_remaining -= is_first_new
            target_remaining -= is_last_new
    max_node_count = node_count + source_remaining
    for rank in range(pair.source.size):
        if node_count == max_node_count:
            break
        node_count = _add_neighbour(graph, params, buffers, node_count, get_row_at_rank(pair.source, rank))
    max_node_count = node_count + target_remaining
    for rank in range(pair.target.size):
        if node_count == max_node_count:
            break
        previous_count = node_count
        node_count = _add_neighbour(graph, params, buffers, node_count, get_row_at_rank(pair.target, rank))
        if node_count > previous_count:
            buffers.subgraph_nodes[previous_count].target_row = get_row_at_rank(pair.target, rank)
    return node_count


@inline
def _add_second_hop_nodes(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    first_hop_end: int,
) -> int:
    """Add up to `fanout` newest neighbours of each first-hop node. Return the node count."""
    node_count = first_hop_end
    for node_index in range(2, first_hop_end):
        key = buffers.subgraph_nodes[node_index].key
        window = read_edge_window(graph, pair.time_context, key, NULL_KEY, index.missing_keys)
        _attach_record(graph, buffers, node_index, window)
        max_node_count = node_count + params.limits.fanout
        for rank in range(window.size):
            if node_count == max_node_count:
                break
            node_count = _add_neighbour(graph, params, buffers, node_count, get_row_at_rank(window, rank))
    return node_count


@inline
def _add_indexed_edges(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    node_count: int,
    inputs: NetworkInputs,
    pair_index: int,
) -> int:
    """Add the edges from the records of the source, the target and the history nodes. Return the edge count."""
    now = pair.time_context.now
    edge_count = 0
    for node_index in range(1, node_count):
        node = buffers.subgraph_nodes[node_index]
        entry_index = find_entry(index, node.key)
        is_indexed = entry_index != NOT_FOUND
        if is_indexed and index.entries[entry_index].source_rank != NOT_FOUND:
            row = get_row_at_rank(pair.source, to_int64(index.entries[entry_index].source_rank))
            edge = (SOURCE_NODE, node_index, row)
            edge_count = add_edge(graph, params, buffers, now, inputs, pair_index, edge_count, edge)
        if is_indexed and index.entries[entry_index].target_serial == index.counters[IndexCounter.target_serial]:
            node.target_row = get_row_at_rank(pair.target, to_int64(index.entries[entry_index].target_rank))
        if node.target_row != NOT_FOUND:
            edge = (TARGET_NODE, node_index, node.target_row)
            edge_count = add_edge(graph, params, buffers, now, inputs, pair_index, edge_count, edge)
        edge_index = index.entries[entry_index].first_edge if is_indexed and node_index > TARGET_NODE else NOT_FOUND
        while edge_index != NOT_FOUND:
            history_edge = index.history_edges[edge_index]
            owner = _find_node(buffers, node_count, index.history_nodes[history_edge.history_index].key)
            if owner > TARGET_NODE:
                edge = (owner, node_index, history_edge.row)
                edge_count = add_edge(graph, params, buffers, now, inputs, pair_index, edge_count, edge)
            edge_index = history_edge.next_edge
    return edge_count


@inline
def _attach_source_neighbour_records(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    node_count: int,
) -> None:
    """Attach only records that this pair reads anyway: which other records are cached differs between runs."""
    for node_index in range(2, node_count):
        node = buffers.subgraph_nodes[node_index]
        entry_index = find_entry(index, node.key)
        if entry_index == NOT_FOUND or index.entries[entry_index].source_rank == NOT_FOUND:
            continue
        # The first entries are the source's distinct neighbours in order, so entry i is also history node i.
        if params.limits.has_3_hop_paths and entry_index < index.counters[IndexCounter.history_nodes]:
            history_node = index.history_nodes[entry_index]
            node.slot = history_node.slot
            node.degree = history_node.degree
            node.last_time = history_node.last_time
        elif (
            params.limits.reads_common_neighbours
            and index.entries[entry_index].target_serial == index.counters[IndexCounter.target_serial]
        ):
            window = read_edge_window(graph, pair.time_context, node.key, NULL_KEY, index.missing_keys)
            _attach_record(graph, buffers, node_index, window)


@inline
def extract_enclosing_subgraph(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    selected_count: int,
    inputs: NetworkInputs,
    pair_index: int,
) -> None:
    """Fill the node, edge and message inputs at `pair_index`, given `selected_count` selected paths."""
    source = buffers.subgraph_nodes[SOURCE_NODE]
    source.key = pair.source_key
    source.type = params.limits.source_type
    target = buffers.subgraph_nodes[TARGET_NODE]
    target.key = pair.target_key
    target.type = params.limits.target_type
    target.target_row = NOT_FOUND
    _attach_record(graph, buffers, SOURCE_NODE, pair.source)
    _attach_record(graph, buffers, TARGET_NODE, pair.target)
    node_count = first_hop_end = _add_first_hop_nodes(graph, params, buffers, pair, selected_count)
    if params.limits.hops == 2:
        node_count = _add_second_hop_nodes(graph, params, index, buffers, pair, first_hop_end)
    buffers.adjacency[:] = False
    edge_count = _add_indexed_edges(graph, params, index, buffers, pair, node_count, inputs, pair_index)
    now = pair.time_context.now
    # With two hops, the records of the target and of the first-hop nodes have edges that are not indexed.
    for owner in range(TARGET_NODE, first_hop_end if params.limits.hops == 2 else TARGET_NODE):
        window = pair.target
        if owner > TARGET_NODE:
            key = buffers.subgraph_nodes[owner].key
            window = read_edge_window(graph, pair.time_context, key, NULL_KEY, index.missing_keys)
        for rank in range(window.size):
            row = get_row_at_rank(window, rank)
            neighbour = _find_node(buffers, node_count, graph.neighbour[row])
            if neighbour > TARGET_NODE:
                edge = (owner, neighbour, row)
                edge_count = add_edge(graph, params, buffers, now, inputs, pair_index, edge_count, edge)
    _attach_source_neighbour_records(graph, params, index, buffers, pair, node_count)
    compute_node_features(graph, params, buffers, pair, node_count, inputs, pair_index)
