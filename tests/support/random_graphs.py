"""Small random logs, both as a `Graph` and in networkx, for checking kernels against their definitions."""

from typing import NamedTuple

import networkx as nx
import numpy as np

from agcn_core.config.model import TASK_TYPES, SamplerSettings
from agcn_core.graph.adjacency import NodeVersions, build_adjacency_rows, build_graph
from agcn_core.graph.batches import Pairs
from agcn_core.graph.content import encode_values
from agcn_core.graph.encoding import hash_node_id
from agcn_core.graph.schema import Attribute, EdgeType, Schema
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.timestamps import HOUR, NO_TIMESTAMP

START_TIME = 1_700_000_000_000
NODES_PER_TYPE = 14
ENDPOINT_TYPES = {"buy": ("user", "item"), "click": ("user", "item"), "trust": ("user", "user")}
ATTRIBUTE_TYPES = {
    "device": "category",
    "dwell": "number",
    "query": "category",
    "price": "number",
    "region": "category",
}


class Edge(NamedTuple):
    """An edge between two nodes, each given as (node type, id). An empty string or None is a missing value."""

    edge_type: str
    source: tuple[str, str]
    target: tuple[str, str]
    time: int
    query: str = ""
    device: str = ""
    dwell: float | None = None


class NodeVersion(NamedTuple):
    node: tuple[str, str]
    time: int
    region: str = ""
    price: float | None = None


def get_node_key(node):
    return hash_node_id(*node)


def encode_attributes(attributes, record):
    """Return the value codes of an Edge or a NodeVersion."""
    return encode_values(attributes, record._asdict(), "attributes")


def generate_edges(seed, is_timed, edge_types=("click",), count=70):
    """Generate edges with repeats and loops. All timestamps differ, so that the recency order is unambiguous."""
    rng = np.random.default_rng(seed)
    edges = []
    for hour in rng.permutation(count).tolist():
        edge_type = str(rng.choice(edge_types))
        endpoints = [(node_type, str(rng.integers(NODES_PER_TYPE))) for node_type in ENDPOINT_TYPES[edge_type]]
        timestamp = START_TIME + hour * HOUR if is_timed else NO_TIMESTAMP
        edges.append(Edge(edge_type, *endpoints, timestamp, query=str(rng.choice(["", "red", "blue"]))))
    return edges


class EdgeLog:
    """Edges and node versions, with their schema and graph. The schema has only the listed `edge_attributes`."""

    def __init__(self, edges, edge_attributes=("query",), node_versions=()):
        self.edges = edges
        self.node_versions = node_versions
        self.schema = _build_schema(edges, edge_attributes, ("price", "region") if node_versions else ())
        rows = [part for edge_type in self.schema.edges for part in self._build_rows(edge_type.name)]
        self.graph = build_graph(self.schema, rows, [self._build_versions()] if node_versions else [])

    def _build_rows(self, edge_type):
        edges = [edge for edge in self.edges if edge.edge_type == edge_type]
        return build_adjacency_rows(
            self.schema.get_edge_type_index(edge_type),
            np.array([get_node_key(edge.source) for edge in edges]),
            np.array([get_node_key(edge.target) for edge in edges]),
            np.array([edge.time for edge in edges]),
            np.array([encode_attributes(self.schema.edge_attributes, edge) for edge in edges]),
        )

    def _build_versions(self):
        versions = self.node_versions
        return NodeVersions(
            node=np.array([get_node_key(version.node) for version in versions]),
            type=np.array([self.schema.types.index(version.node[0]) for version in versions], np.uint8),
            time=np.array([version.time for version in versions]),
            values=np.array([encode_attributes(self.schema.node_attributes, version) for version in versions]),
            hidden=np.zeros(len(versions), np.bool_),
            texts=np.empty((len(versions), 0), np.object_),
        )

    def build_spec(self, task, cap=1024, history=32):
        return SamplerSpec(graph=self.schema, task=task, cap=cap, settings=SamplerSettings(history=history))

    def build_simple_graph(self, cutoff):
        """Return the simple graph of the edges strictly before `cutoff`, each with the time of its newest repeat."""
        simple_graph = nx.Graph()
        simple_graph.add_nodes_from([*_list_nodes("user"), *_list_nodes("item")])
        for edge in sorted(self.edges, key=lambda edge: edge.time):
            if (cutoff is None or edge.time < cutoff) and edge.source != edge.target:
                simple_graph.add_edge(edge.source, edge.target, time=edge.time)
        return simple_graph


def _build_schema(edges, edge_attributes, node_attributes):
    is_timed = {edge.edge_type: edge.time != NO_TIMESTAMP for edge in edges}
    edge_types = []
    for name in sorted(is_timed):
        source, target = ENDPOINT_TYPES[name]
        edge_types.append(
            EdgeType(name=name, source=source, target=target, timed=is_timed[name], attributes=edge_attributes)
        )
    return Schema(
        types=sorted({node_type for name in is_timed for node_type in ENDPOINT_TYPES[name]}),
        edges=edge_types,
        edge_attributes=[Attribute(name=name, kind=ATTRIBUTE_TYPES[name]) for name in edge_attributes],
        node_attributes=[Attribute(name=name, kind=ATTRIBUTE_TYPES[name]) for name in node_attributes],
    )


def _list_nodes(node_type):
    """List the nodes that `generate_edges` uses, and one more that has no edge."""
    return [(node_type, str(node_id)) for node_id in range(NODES_PER_TYPE + 1)]


def list_all_pairs(task):
    sources, targets = map(_list_nodes, TASK_TYPES[task])
    return [(source, target) for source in sources for target in targets if source != target]


def build_pairs(node_pairs, cutoff):
    sources, targets = (np.array([get_node_key(node) for node in nodes]) for nodes in zip(*node_pairs, strict=True))
    cutoffs = None if cutoff is None else np.full(len(node_pairs), cutoff)
    return Pairs(sources, targets, cutoffs, np.zeros((len(node_pairs), 1), np.int32))


def get_newest_neighbours(simple_graph, node, count):
    return sorted(simple_graph[node], key=lambda neighbour: -simple_graph[node][neighbour]["time"])[:count]
