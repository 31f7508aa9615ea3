"""Logs, vocabularies and queries that exercise every feature of both samplers."""

from functools import cache
from typing import NamedTuple

import numpy as np

from agcn_core.config.model import TASK_TYPES, SamplerSettings
from agcn_core.graph.content import encode_values
from agcn_core.graph.encoding import encode_categories
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.timestamps import DAY, MINUTE, NO_TIMESTAMP, SECOND
from support.random_graphs import ENDPOINT_TYPES, START_TIME, Edge, EdgeLog, NodeVersion, get_node_key
from support.reference_sampler.neighbourhood import GraphSnapshot

END = START_TIME + 50 * DAY
NOW = END - MINUTE  # Some edges are later.
CUTOFF = END - 5 * MINUTE  # Some edges and node versions have exactly this timestamp.
# The differences between these ages fall in every gap bin, and on its bounds.
AGES_MINUTES = (0, 1, 2, 5, 6, 10, 20, 30, 35, 40, 65, 200, 370, 900, 1445, 3000, 4330, 9000, 20_000, 60_000)
QUERIES = ("", "red", "blue", "rare")
DEVICES = ("", "phone", "tablet")
REGIONS = ("", "north", "south", "remote")
NUMBERS = (None, 0.0, -3.0, 2.5, 40.0)
EDGE_ATTRIBUTES = ("device", "dwell", "query")
CONTEXTS = ({"dwell": 2.5, "query": "red"}, {"dwell": -3.0}, {"query": "rare"})
# `device`, "rare" and "remote" have no token.
TOKENS = {("query", "red"): 1, ("query", "blue"): 2, ("region", "north"): 3, ("region", "south"): 4}
ITEM_VECTORS = {("item", str(i)): np.random.default_rng(i).normal(size=3) for i in (0, 1, 2, 4, 7)}
ALL_EDGE_TYPES = ("buy", "click", "trust")


class GraphShape(NamedTuple):
    edge_types: tuple[str, ...] = ALL_EDGE_TYPES
    untimed_types: tuple[str, ...] = ()
    user_count: int = 12
    item_count: int = 12
    edge_count: int = 120


class Case(NamedTuple):
    task: str
    shape: GraphShape
    cap: int
    settings: SamplerSettings


SPARSE_SHAPES = {
    "timed": GraphShape(),
    "untimed": GraphShape(untimed_types=ALL_EDGE_TYPES),
    "mixed": GraphShape(untimed_types=("trust",)),
    "bipartite": GraphShape(edge_types=("click",)),
    "low-degree": GraphShape(edge_count=25),
}
# It exceeds every row limit, the default cap, and the bound of the last degree bin.
DENSE_SHAPE = GraphShape(user_count=150, item_count=40, edge_count=14_000)


@cache
def generate_log(shape):
    """Generate a log with Zipf-distributed degrees, repeats, loops, tied timestamps and missing values."""
    rng = np.random.default_rng(0)
    node_counts = {"user": shape.user_count, "item": shape.item_count}
    weights = {node_type: 1 / np.arange(1, count + 1) for node_type, count in node_counts.items()}

    def choose_value(values):
        return values[rng.integers(len(values))]

    def choose_node(node_type):
        return node_type, str(rng.choice(node_counts[node_type], p=weights[node_type] / weights[node_type].sum()))

    edges = []
    for _ in range(shape.edge_count):
        edge_type = choose_value(shape.edge_types)
        source, target = map(choose_node, ENDPOINT_TYPES[edge_type])
        timestamp = END - choose_value(AGES_MINUTES) * MINUTE - choose_value((0, 0, 500, 20 * SECOND))
        if edge_type in shape.untimed_types:
            timestamp = NO_TIMESTAMP
        values = {"query": choose_value(QUERIES), "device": choose_value(DEVICES), "dwell": choose_value(NUMBERS)}
        edges.append(Edge(edge_type, source, target, timestamp, **values))
    node_versions = [
        NodeVersion((node_type, str(node_id)), timestamp, region=choose_value(REGIONS), price=choose_value(NUMBERS))
        for node_type, count in node_counts.items()
        for node_id in range(count + 1)  # The last node has no edge.
        for timestamp in (NO_TIMESTAMP, CUTOFF, END)
        if rng.random() < 0.5
    ]
    return EdgeLog(edges, EDGE_ATTRIBUTES, node_versions)


@cache
def build_snapshot(shape, cutoff, cap):
    return GraphSnapshot(generate_log(shape), cutoff, cap)


def build_spec(case):
    schema = generate_log(case.shape).schema
    return SamplerSpec(graph=schema, task=case.task, cap=case.cap, context=("dwell", "query"), settings=case.settings)


def build_vocabulary(schema):
    columns = [attribute.name for attribute in (*schema.edge_attributes, *schema.node_attributes)]
    value_keys = [columns.index(name) << 32 | int(encode_categories([value])[0]) % 2**32 for name, value in TOKENS]
    return Vocabulary.from_arrays(
        {
            "values": np.array(value_keys),
            "items": np.array([get_node_key(item) for item in ITEM_VECTORS]),
            "vectors": np.array([np.zeros(3), *ITEM_VECTORS.values()]),
        }
    )


def list_queries(case):
    """Yield (source, targets, cutoff, context) over frequent nodes, rare nodes and nodes without edges."""
    node_counts = {"user": case.shape.user_count, "item": case.shape.item_count}
    sources, targets = (
        [(node_type, str(node_id)) for node_id in (0, 1, 2, 4, 7, *range(count - 1, count + 2))]
        for node_type, count in ((node_type, node_counts[node_type]) for node_type in TASK_TYPES[case.task])
    )
    for i, source in enumerate(sources):
        cutoff = CUTOFF if i % 2 else None
        yield source, [target for target in targets if target != source], cutoff, CONTEXTS[i % len(CONTEXTS)]


def encode_query(schema, source, targets, cutoff, context):
    target_keys = np.array([get_node_key(target) for target in targets])
    context_codes = encode_values(schema.edge_attributes, context, "context")
    return Queries.from_single_source(get_node_key(source), target_keys, cutoff, NOW, context_codes)
