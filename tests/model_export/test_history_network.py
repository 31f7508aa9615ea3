import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from agcn_core.config.model import NetworkSettings, SamplerSettings
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_export.history_network import HistoryNetwork
from agcn_export.optimiser import Muon
from support.reference_sampler.cases import Case, GraphShape, build_spec, build_vocabulary, encode_query, generate_log

CASE = Case("u2i", GraphShape(), cap=64, settings=SamplerSettings(history=6))


@pytest.fixture(scope="module")
def sampler():
    spec = build_spec(CASE)
    return HistorySampler(spec, build_vocabulary(spec.graph))


@pytest.fixture
def inputs(sampler):
    targets = [("item", str(item)) for item in range(5)]
    queries = encode_query(sampler.spec.graph, ("user", "0"), targets, None, {"query": "red"})
    [block] = sampler.sample(generate_log(CASE.shape).graph, queries).blocks
    return block.inputs


def build_network(sampler, variant="history"):
    torch.manual_seed(0)
    settings = NetworkSettings(variant=variant)
    return HistoryNetwork(sampler.layout, len(sampler.vocabulary.values), settings).requires_grad_(False)


def compute_logits(network, inputs):
    return network(*map(torch.from_numpy, inputs)).numpy()


def test_history_network_matches_equations(sampler, inputs):
    network = build_network(sampler)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def apply_linear(name, row):
        return weights[f"{name}.weight"] @ row + weights[f"{name}.bias"]

    def project(name, *index):
        tokens = weights["embedding.weight"][getattr(inputs, f"{name}_tokens")[index]].ravel()
        return apply_linear(f"{name}.linear", np.r_[getattr(inputs, name)[index], tokens])

    def apply_silu(row):
        return row * expit(row)

    source = project("source", 0)
    states = [apply_silu(project("history", 0, node) + source) for node in range(inputs.history.shape[1])]
    summary = apply_linear("summary", np.r_[apply_silu(source), states[0], sum(states) / (len(states) + 1)])
    target_shift, target_gate = np.split(summary, 2)
    shifts, gates, mean_logits, sum_logits = np.split(
        np.array([apply_linear("controls", row) for row in states]), [16, 32, 34], 1
    )
    attention = np.c_[softmax(mean_logits, 0), expit(sum_logits) / 2]
    expected = []
    for target, path_stats in enumerate(inputs.path_stats[0]):
        state = project("target", 0, target) + target_shift + apply_linear("first_paths.linear", path_stats[0])
        edges = [apply_linear("paths.linear", row) for row in path_stats]
        messages = np.maximum(0, edges + shifts) * (1 + gates)
        hidden = apply_linear("first", np.r_[apply_silu(state) * (1 + target_gate), (attention.T @ messages).ravel()])
        expected.append(apply_linear("last", apply_silu(apply_linear("second", apply_silu(hidden))))[0])
    np.testing.assert_allclose(compute_logits(network, inputs)[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("node_count", [0, 1, 3])
def test_padding_has_no_effect(sampler, inputs, node_count):
    network = build_network(sampler)
    inputs.history[:, node_count:] = 0  # The tokens and the path statistics of these rows stay.
    kept = slice(max(node_count, 1))
    unpadded = inputs._replace(
        history=inputs.history[:, kept],
        history_tokens=inputs.history_tokens[:, kept],
        path_stats=inputs.path_stats[:, :, kept] * (node_count > 0),
    )
    np.testing.assert_allclose(compute_logits(network, inputs), compute_logits(network, unpadded), atol=1e-5)


@pytest.mark.parametrize(
    ("variant", "ignored_blocks"), [("history", ()), ("no-path-unit", ("same", "context")), ("no-messages", None)]
)
def test_variant_ignores_only_its_ablated_path_statistics(sampler, inputs, variant, ignored_blocks):
    network = build_network(sampler, variant)
    logits = compute_logits(network, inputs)
    for column, name in enumerate(sampler.layout.names["path_stats"]):
        path_stats = inputs.path_stats.copy()
        path_stats[..., column] += 1
        is_ignored = np.array_equal(compute_logits(network, inputs._replace(path_stats=path_stats)), logits)
        assert is_ignored == (ignored_blocks is None or name.partition(".")[0] in ignored_blocks), name


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_matches_the_library_optimiser(shape):
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimisers = Muon([actual], 0.1, weight_decay=0.2), torch.optim.Muon([expected], 0.1, weight_decay=0.2)
    for _ in range(4):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert actual.std() > 0.05
    np.testing.assert_allclose(actual.detach(), expected.detach(), atol=0.01)  # The library rounds to bfloat16.
