"""The compiled sampler on small graphs with many ties: agreement with the reference, and its invariants."""

from itertools import pairwise, product

import numpy as np
import pytest

from agcn_core.config.model import SamplerSettings
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import pack_records
from agcn_core.sampler.path_selection import MAX_PATHS_PER_HIT
from agcn_core.sampler.sampler import Sampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import NetworkInputs, Queries
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.timestamps import DAY, HOUR, MINUTE, NO_TIMESTAMP
from support.random_graphs import ENDPOINT_TYPES, START_TIME, Edge, EdgeLog, get_node_key, list_all_pairs
from support.reference_sampler.inputs import ReferenceInputs, assert_inputs_match
from support.reference_sampler.neighbourhood import GraphSnapshot, Neighbourhood

CAP = 7
NOW = START_TIME + 4 * DAY
TASK_CASES = [
    ("u2i", ["click"]),
    ("i2i", ["click"]),
    ("u2u", ["click"]),
    ("u2u", ["click", "trust"]),
    ("u2i", ["click", "trust"]),
]
CASES = [(task, edge_types, is_timed) for task, edge_types in TASK_CASES for is_timed in (True, False)]


def generate_tied_edges(seed, edge_types, is_timed):
    """Generate edges with repeats, many equal timestamps, and nodes whose degree exceeds CAP."""
    rng = np.random.default_rng(seed)
    base_times = START_TIME + rng.integers(3 * DAY // HOUR, size=8) * HOUR
    edges = []
    for edge_type in rng.choice(edge_types, 70).tolist():
        source, target = ((node_type, str(rng.integers(11))) for node_type in ENDPOINT_TYPES[edge_type])
        timestamp = int(rng.choice(base_times) + rng.integers(3) * 10 * MINUTE) if is_timed else NO_TIMESTAMP
        query = str(rng.choice(["", "red", "blue"]))
        if source != target:
            edges.append(Edge(edge_type, source, target, timestamp, query))
    return edges


def build_sampler(log, task, **overrides):
    """By default, the limits are so high that every path through a history node is enumerated."""
    settings = SamplerSettings(**{"history": MAX_PATHS_PER_HIT, "walks": 1000} | overrides)
    return Sampler(SamplerSpec(graph=log.schema, task=task, cap=CAP, settings=settings), Vocabulary.empty())


def sample_inputs(sampler, graph, source, targets, cutoff=None):
    target_keys = np.array([get_node_key(target) for target in targets])
    queries = Queries.from_single_source(get_node_key(source), target_keys, cutoff, NOW, np.zeros(1, np.int32))
    return sampler.sample(graph, queries)


def assert_inputs_equal(actual, expected):
    for name in actual._fields:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


@pytest.mark.parametrize(("task", "edge_types", "is_timed"), CASES)
@pytest.mark.parametrize("seed", range(2))
def test_sample_with_tied_timestamps_matches_reference(task, edge_types, is_timed, seed):
    log = EdgeLog(generate_tied_edges(seed, edge_types, is_timed))
    sampler = build_sampler(log, task)
    # One cutoff equals the timestamp of some edges, which must then be invisible.
    snapshots = {
        cutoff: GraphSnapshot(log, cutoff, CAP) for cutoff in ([None, log.edges[0].time] if is_timed else [None])
    }
    connected_count = 0
    for (source, target), cutoff in product(list_all_pairs(task)[::3], snapshots):
        pair = Neighbourhood(snapshots[cutoff], sampler.spec, source, target)
        expected = ReferenceInputs(pair, cutoff or NOW, context={}, tokens={}, item_vectors={})
        actual = sample_inputs(sampler, log.graph, source, [target], cutoff)
        assert_inputs_match(actual, 0, sampler.layout, expected, label=(source, target, cutoff))
        connected_count += bool(pair.all_paths)
    assert connected_count > 10


def list_indexed_edges(pair):
    """List the edges in the records of the source, the target and the history nodes, as sets of two nodes."""
    edges = [(pair.source, node) for node in pair.source_rows]
    edges += [(pair.target, node) for node in pair.target_rows if node != pair.source]
    for history_node, rows in zip(pair.history, pair.history_rows, strict=True):
        edges += [(history_node, node) for node in rows if pair.target not in (history_node, node)]
    return set(map(frozenset, edges))


def list_path_edges(pair, path):
    nodes = [pair.source, *(row.neighbour for row in path.rows[:-1]), pair.target]
    return set(map(frozenset, pairwise(nodes)))


@pytest.mark.parametrize(("task", "edge_types", "is_timed"), CASES)
@pytest.mark.parametrize("hops", [1, 2])
def test_subgraph_contains_a_path_and_the_edges_among_its_nodes(task, edge_types, is_timed, hops):
    fanout = 2
    log = EdgeLog(generate_tied_edges(5, edge_types, is_timed))
    sampler = build_sampler(log, task, hops=hops, fanout=fanout)
    snapshot = GraphSnapshot(log, None, CAP)
    nodes_by_key = {get_node_key(node): node for edge in log.edges for node in (edge.source, edge.target)}
    for source, target in list_all_pairs(task)[::2]:
        inputs = sample_inputs(sampler, log.graph, source, [target])
        node_count = inputs.nodes[0].any(axis=1).sum()
        nodes = [source, target, *(nodes_by_key[key] for key in sampler.buffers.subgraph_nodes["key"][2:node_count])]
        assert len(set(nodes)) == len(nodes) <= 2 + 2 * fanout + (hops == 2) * 2 * fanout**2
        adjacency = inputs.receivers[0] @ inputs.senders[0]
        assert (adjacency == adjacency.T).all() and adjacency.max() <= 1
        edges = {frozenset((nodes[row], nodes[column])) for row, column in np.argwhere(adjacency)}

        pair = Neighbourhood(snapshot, sampler.spec, source, target)
        induced_edges = {edge for edge in list_indexed_edges(pair) if edge <= set(nodes)}
        if hops == 1:
            assert all(node in pair.source_rows or node in pair.target_rows for node in nodes[2:])
            assert edges == induced_edges or (edges < induced_edges and len(edges) == inputs.edges.shape[1])
        else:
            assert induced_edges <= edges <= {frozenset((edge.source, edge.target)) for edge in log.edges}
            assert all(any(node in edge for edge in edges) for node in nodes[2:])
        assert not pair.all_paths or any(list_path_edges(pair, path) <= edges for path in pair.all_paths)
        assert inputs.paths[0].any(axis=1).sum() == min(len(pair.all_paths), inputs.paths.shape[1])


def test_subgraph_has_more_nodes_with_two_hops():
    log = EdgeLog(generate_tied_edges(5, ["click"], is_timed=True))
    node_counts = []
    for hops in (1, 2):
        inputs = sample_inputs(build_sampler(log, "u2i", hops=hops), log.graph, ("user", "1"), [("item", "1")])
        node_counts.append(inputs.nodes.any(axis=2).sum())
    assert node_counts[0] < node_counts[1]


@pytest.mark.parametrize(("task", "edge_types", "is_timed"), CASES)
@pytest.mark.parametrize("hops", [1, 2])
def test_sample_is_independent_of_other_targets(task, edge_types, is_timed, hops):
    rng = np.random.default_rng(0)
    log = EdgeLog(generate_tied_edges(1, edge_types, is_timed))
    sampler = build_sampler(log, task, hops=hops, walks=5)
    pairs = list_all_pairs(task)
    for source in sorted({source for source, _ in pairs}):
        targets = [pairs[i][1] for i in rng.integers(len(pairs), size=25)]
        batched = sample_inputs(sampler, log.graph, source, targets)
        individual = [sample_inputs(sampler, log.graph, source, [target]) for target in targets]
        assert_inputs_equal(batched, NetworkInputs(*map(np.concatenate, zip(*individual, strict=True))))


@pytest.mark.parametrize(("task", "edge_types"), TASK_CASES)
@pytest.mark.parametrize("hops", [1, 2])
def test_sample_ignores_edges_at_or_after_the_cutoff(task, edge_types, hops):
    full_log = EdgeLog(generate_tied_edges(2, edge_types, is_timed=True))
    cutoff = sorted(edge.time for edge in full_log.edges)[40]
    truncated_log = EdgeLog([edge for edge in full_log.edges if edge.time < cutoff])
    sampler = build_sampler(full_log, task, hops=hops)
    for source, target in list_all_pairs(task):
        assert_inputs_equal(
            sample_inputs(sampler, full_log.graph, source, [target], cutoff),
            sample_inputs(sampler, truncated_log.graph, source, [target], cutoff),
        )


def test_sample_masks_untimed_edges_between_the_pair():
    log = EdgeLog(generate_tied_edges(3, ["click"], is_timed=False)[:30])
    sampler = Sampler(log.build_spec("u2i"), Vocabulary.empty())
    for edge in log.edges:
        other_edges = [other for other in log.edges if (other.source, other.target) != (edge.source, edge.target)]
        assert_inputs_equal(
            sample_inputs(sampler, log.graph, edge.source, [edge.target]),
            sample_inputs(sampler, EdgeLog(other_edges).graph, edge.source, [edge.target]),
        )


@pytest.mark.parametrize(("task", "edge_types", "is_timed"), CASES)
@pytest.mark.parametrize("hops", [1, 2])
def test_sample_from_fetched_capped_records_matches_complete_graph(task, edge_types, is_timed, hops):
    log = EdgeLog(generate_tied_edges(4, edge_types, is_timed))
    sampler = build_sampler(log, task, hops=hops)
    keys = log.graph.nodes["key"].tolist()
    records = dict(zip(keys, pack_records(log.schema, log.graph, list(map(str, keys)), CAP), strict=True))
    for source, target in list_all_pairs(task)[::5]:
        cache = RecordCache(log.schema, 100, 1000)
        for _ in range(5):
            actual = sample_inputs(sampler, cache.graph, source, [target])
            missing_keys = sampler.get_missing_keys().copy()
            if not len(missing_keys):
                break
            cache.put_records(missing_keys, [records.get(key) for key in missing_keys.tolist()])
        assert_inputs_equal(actual, sample_inputs(sampler, log.graph, source, [target]))


def build_mixed_logs():
    """Return a log in which a pair has a timed and an untimed edge, and that log without the untimed one."""
    user, item = ("user", "0"), ("item", "0")
    edges = [Edge("click", user, item, START_TIME), Edge("buy", ("user", "1"), ("item", "1"), NO_TIMESTAMP)]
    return EdgeLog([*edges, Edge("buy", user, item, NO_TIMESTAMP)]), EdgeLog(edges)


def test_sample_does_not_reveal_an_untimed_edge_beside_timed_edges():
    log, unlabelled_log = build_mixed_logs()
    sampler = Sampler(log.build_spec("u2i"), Vocabulary.empty())
    assert_inputs_equal(
        *(sample_inputs(sampler, graph, ("user", "0"), [("item", "0")]) for graph in (log.graph, unlabelled_log.graph))
    )


def test_format_1_model_keeps_the_inputs_that_it_was_trained_on():
    log, _ = build_mixed_logs()
    sampler = Sampler(log.build_spec("u2i").model_copy(update={"has_format_1_masking": True}), Vocabulary.empty())
    [row] = sample_inputs(sampler, log.graph, ("user", "0"), [("item", "0")]).pair
    columns = dict(zip(sampler.layout.names["pair"], row, strict=True))
    assert columns["source.age"] == columns["target.age"] == columns["pair.first_repeat_age"] == 0
    assert columns["repeat_row_types.buy>"] == columns["source.degree"] == 1 < columns["newest_neighbour.degree"]
