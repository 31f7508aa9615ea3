"""Random items with a category, a number, tags and a text, and a graph of them."""

import numpy as np

from agcn_core.graph.adjacency import NodeVersions, build_adjacency_rows, build_graph
from agcn_core.graph.content import encode_context_tokens, encode_values, format_value
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.graph.schema import Attribute, EdgeType, Schema
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary, fit_content_weights, fit_feature_quantiles

SCHEMA = Schema(
    types=("item", "user"),
    edges=(EdgeType(name="click", source="user", target="item", timed=True, attributes=("query",)),),
    edge_attributes=(Attribute(name="query", kind="text"),),
    node_attributes=tuple(
        Attribute(name=name, kind=kind)
        for name, kind in {"genres": "tags", "price": "number", "seller": "category", "title": "text"}.items()
    ),
)
QUERY = "W1 w3 g2 unheard"
FEATURE_VALUES = [np.nan, 0, 8.5, 32, 1e30]


def generate_item(rng):
    """Return attributes, each of which may be missing."""
    return {
        "genres": [f"g{n}" for n in rng.choice(12, rng.integers(4), replace=False)],
        "price": None if rng.random() < 0.2 else int(rng.integers(10)),
        "seller": None if rng.random() < 0.2 else f"s{rng.integers(5)}",
        "title": " ".join(f"w{n}" for n in rng.zipf(1.5, rng.integers(7)) % 40),
    }


def build_content_graph(items, clicks=()):
    """`items` has the attributes by id. `clicks` are pairs of a user and an item, oldest first."""
    attributes = SCHEMA.node_attributes
    texts = [[format_value("tags", item["genres"], ""), item["title"]] for item in items.values()]
    versions = NodeVersions(
        node=hash_node_ids("item", items),
        type=np.zeros(len(items), np.uint8),
        time=np.zeros(len(items), np.int64),
        values=np.array([encode_values(attributes, item, "") for item in items.values()]),
        hidden=np.zeros(len(items), np.bool_),
        texts=np.array(texts, np.object_),
    )
    users, targets = (
        hash_node_ids(name, [click[side] for click in clicks]) for side, name in enumerate(["user", "item"])
    )
    rows = build_adjacency_rows(0, users, targets, 1000 + np.arange(len(clicks)), np.zeros((len(clicks), 1), np.int32))
    return build_graph(SCHEMA, rows, [versions])


def build_content_case():
    """Return 30 items, a user's history (newest first), a sampler, a graph, and that user's query for all items."""
    rng = np.random.default_rng(0)
    items = {f"i{n}": generate_item(rng) for n in range(30)}
    history = ["i3", "i7", "unlisted", "i11", "i2"]
    clicks = [(f"u{rng.integers(6)}", f"i{rng.integers(30)}") for _ in range(60)]
    graph = build_content_graph(items, clicks + [("shopper", item) for item in reversed(history)])
    content_keys, content_weights = fit_content_weights(SCHEMA, graph)
    quantiles = fit_feature_quantiles(np.arange(33, dtype=np.float32)[:, None])
    vocabulary = Vocabulary(*Vocabulary.empty()[:3], content_keys, content_weights, quantiles)
    spec = SamplerSpec(graph=SCHEMA, task="u2i", cap=32, context=("query",), candidate_features=("bm25",))
    queries = Queries.from_single_source(
        source=hash_node_id("user", "shopper"),
        targets=hash_node_ids("item", items),
        at=None,
        now=10_000,
        context=encode_values(SCHEMA.edge_attributes, {"query": QUERY}, ""),
    )._replace(context_tokens=encode_context_tokens("text", [QUERY])[None])
    features = np.resize(np.array(FEATURE_VALUES, np.float32), (len(items), 1))
    queries = queries.with_features(features, queries.targets, features)
    return items, history, HistorySampler(spec, vocabulary), graph, queries
