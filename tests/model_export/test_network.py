import numpy as np
import pytest
import torch

from agcn_core.config.model import NetworkSettings
from agcn_core.graph.encoding import encode_categories
from agcn_core.sampler.sampler import Sampler
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_export.network import VARIANTS, GcnLayer, Network
from support.random_graphs import START_TIME, Edge, EdgeLog, generate_edges, get_node_key

VOCABULARY = Vocabulary.empty()._replace(values=encode_categories(["red", "blue"]).view(np.uint32).astype(np.int64))


def sample_inputs(log, source="0", targets=("0",)):
    sampler = Sampler(log.build_spec("u2i"), VOCABULARY)
    keys = np.array([get_node_key(("item", target)) for target in targets])
    queries = Queries.from_single_source(get_node_key(("user", source)), keys, None, START_TIME, np.zeros(1, np.int32))
    return sampler, sampler.sample(log.graph, queries)


def build_network(sampler, variant):
    torch.manual_seed(0)
    return Network(sampler.layout, len(VOCABULARY.values), NetworkSettings(variant=variant)).requires_grad_(False)


def test_gcn_layer_matches_worked_example():
    # The path 0 - 2 - 1, with states and edges that are already projected.
    nodes = torch.tensor([[[1.0, 2], [3, -1], [2, 4]]])
    edges = torch.tensor([[[1.0, 0.5], [2, 1]]]).repeat(1, 2, 1)
    senders, receivers = torch.eye(3)[[0, 1, 2, 2]][None], torch.eye(3)[[2, 2, 0, 1]].T[None]
    layer = GcnLayer(2, "interaction").requires_grad_(False)
    layer.w.weight[:], layer.w.bias[:] = torch.tensor([[1.0, 1], [0, -1]]), 0
    actual = layer(nodes, edges, senders, receivers, torch.tensor([[[1 / 2], [1 / 2], [1 / 3]]]))
    # Node 0: ([1, 2] + [1, .5] * [2, 4]) / 2 = [1.5, 2]. Node 1: ([3, -1] + [2, 1] * [2, 4]) / 2 = [3.5, 1.5].
    # Node 2: ([2, 4] + [1, .5] * [1, 2] + [2, 1] * [3, -1]) / 3 = [3, 4 / 3]. Then (a, b) -> relu(a + b, -b).
    np.testing.assert_allclose(actual, [[3.5, 0], [5, 0], [3 + 4 / 3, 0]], rtol=1e-6)


def test_published_network_matches_equations():
    clicks = [("0", "1", "red"), ("1", "1", "red"), ("1", "0", "red"), ("2", "0", "blue")]
    log = EdgeLog(
        [Edge("click", ("user", u), ("item", i), START_TIME - n, query) for n, (u, i, query) in enumerate(clicks)]
    )
    sampler, inputs = sample_inputs(log)
    network = build_network(sampler, "published")
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def apply_linear(name, row):
        return weights[f"{name}.weight"] @ row + weights.get(f"{name}.bias", 0)

    def apply_projection(name, row):
        return apply_linear(f"{name}.linear", row * weights[f"{name}.scale"])

    # Nodes: the user 0, the item 0, the path's item 1 and user 1, and the user 2.
    endpoints = [(0, 2), (1, 3), (2, 3), (1, 4)]
    one_hot_pairs = zip(inputs.senders[0, :4], inputs.receivers[0].T, strict=False)
    assert [tuple(sorted((sender.argmax(), receiver.argmax()))) for sender, receiver in one_hot_pairs] == endpoints
    tokens = weights["embedding.weight"][[1, 1, 1, 2]]
    edges = [apply_projection("gcn.w_e", np.r_[inputs.edges[0, e], tokens[e]]) for e in range(4)]
    states = [apply_projection("gcn.first_w_v", row) for row in inputs.nodes[0, :5]]
    for layer in range(2):
        states = [apply_linear("gcn.w_v.0", state) for state in states] if layer else states
        messages = [
            [edges[e] * states[a + b - y] for e, (a, b) in enumerate(endpoints) if y in (a, b)] for y in range(5)
        ]
        means = [(states[y] + sum(messages[y])) / (len(messages[y]) + 1) for y in range(5)]
        states = [np.maximum(0, apply_linear(f"gcn.layers.{layer}.w", mean)) for mean in means]
    # The path unit: one path of length 3, all of whose edges share the query and the day. log2(1 + 1) is 1.
    sums = [float(name.startswith("path_sums.length_3")) for name in sampler.layout.names["pair"]]
    hidden = np.maximum(0, apply_projection("first", np.r_[sums, states[0], states[1]]))
    expected = apply_linear("last", np.maximum(0, apply_linear("second", hidden)))
    np.testing.assert_allclose(network(*map(torch.from_numpy, inputs)), expected, atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_network_ignores_edge_attributes_only_in_seal_variant(variant):
    edges = generate_edges(0, True, count=150)
    targets = [str(n) for n in range(14)]
    sampler, with_queries = sample_inputs(EdgeLog(edges), "3", targets)
    _, without_queries = sample_inputs(EdgeLog([edge._replace(query="") for edge in edges]), "3", targets)
    network = build_network(sampler, variant)
    logits = [network(*map(torch.from_numpy, inputs)) for inputs in (with_queries, without_queries)]
    assert torch.equal(*logits) == (variant == "seal")
