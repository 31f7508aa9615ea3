"""The rows of the GCN's inputs: node and edge features, and the one-hot message matrices."""

from agcn_core.graph.adjacency import Graph
from agcn_core.graph.history import find_version
from agcn_core.jit.decorators import inline
from agcn_core.sampler.features.attributes import add_node_numbers, write_edge_tokens, write_node_tokens
from agcn_core.sampler.features.layout import EDGE_FEATURE_COUNT, NODE_FEATURE_COUNT, EdgeFeature, NodeFeature
from agcn_core.sampler.features.transforms import encode_log_age, encode_log_number, log2p
from agcn_core.sampler.types import NetworkInputs, NodePair, SamplerParameters, ScratchBuffers

SOURCE_NODE, TARGET_NODE = 0, 1  # Indices into `ScratchBuffers.subgraph_nodes`.
_UNLABELLED_DISTANCE = 3


@inline
def add_edge(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    now: int,
    inputs: NetworkInputs,
    pair_index: int,
    edge_count: int,
    edge: tuple[int, int, int],
) -> int:
    """Append `edge` unless it is a loop, a duplicate or beyond the capacity. Return the new edge count.

    `edge` holds the subgraph indices of the owner and of the neighbour, and the owner's graph row.
    """
    owner, neighbour, row = edge
    capacity = inputs.edges.shape[1]
    if edge_count == capacity or owner == neighbour or buffers.adjacency[owner, neighbour]:
        return edge_count
    buffers.adjacency[owner, neighbour] = buffers.adjacency[neighbour, owner] = True
    forward, reverse = edge_count, capacity + edge_count
    inputs.senders[pair_index, forward, owner] = inputs.receivers[pair_index, neighbour, forward] = 1
    inputs.senders[pair_index, reverse, neighbour] = inputs.receivers[pair_index, owner, reverse] = 1
    features = inputs.edges[pair_index, edge_count]
    features[EdgeFeature.age] = encode_log_age(graph.time[row], now)
    features[EDGE_FEATURE_COUNT + graph.row_type[row]] = 1
    for i in range(len(params.encoder.columns.edge_numbers)):
        code = graph.values[row, params.encoder.columns.edge_numbers[i]]
        features[EDGE_FEATURE_COUNT + params.limits.row_type_count + i] = encode_log_number(code)
    write_edge_tokens(graph, params.encoder, row, inputs.edge_tokens[pair_index, edge_count])
    return edge_count + 1


@inline
def _label_distances(
    buffers: ScratchBuffers, node_count: int, origin: int, first_column: int, inputs: NetworkInputs, pair_index: int
) -> None:
    """One-hot encode each node's distance to `origin`. As in SEAL, no path passes through the other endpoint."""
    inputs.nodes[pair_index, origin, first_column] = 1
    for node_index in range(2, node_count):
        distance = 1 if buffers.adjacency[origin, node_index] else _UNLABELLED_DISTANCE
        for intermediate in range(2, node_count):
            if buffers.adjacency[origin, intermediate] and buffers.adjacency[intermediate, node_index]:
                distance = min(distance, 2)
        if distance < _UNLABELLED_DISTANCE:
            inputs.nodes[pair_index, node_index, first_column + distance] = 1


@inline
def compute_node_features(
    graph: Graph,
    params: SamplerParameters,
    buffers: ScratchBuffers,
    pair: NodePair,
    node_count: int,
    inputs: NetworkInputs,
    pair_index: int,
) -> None:
    """Fill a pair's rows of `inputs.nodes` and `inputs.node_tokens`. All edges must have been added."""
    for node_index in range(node_count):
        node = buffers.subgraph_nodes[node_index]
        features = inputs.nodes[pair_index, node_index]
        features[NODE_FEATURE_COUNT + node.type] = 1
        if node.degree:
            features[NodeFeature.degree] = log2p(node.degree)
            features[NodeFeature.idle] = encode_log_age(node.last_time, pair.time_context.now)
        version = find_version(graph, pair.time_context, node.slot)
        add_node_numbers(
            graph, params.encoder, version, 1.0, features[NODE_FEATURE_COUNT + params.limits.node_type_count :]
        )
        write_node_tokens(graph, params.encoder, version, inputs.node_tokens[pair_index, node_index])
    # Adding 0 converts the enum member to an integer for numba.
    _label_distances(buffers, node_count, SOURCE_NODE, NodeFeature.is_source + 0, inputs, pair_index)
    _label_distances(buffers, node_count, TARGET_NODE, NodeFeature.is_target + 0, inputs, pair_index)
