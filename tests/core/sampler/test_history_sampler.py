"""The history sampler: every column against the reference, and the invariants of its inputs."""

from functools import cache

import numpy as np
import pytest

from agcn_core.config.model import MAX_HISTORY, TASK_TYPES, SamplerSettings
from agcn_core.graph.adjacency import NOT_FOUND
from agcn_core.graph.history import NULL_KEY
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import pack_records
from agcn_core.sampler.history.blocks import split_groups, split_into_blocks
from agcn_core.sampler.history.length import choose_history_length
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.history.types import GROUP_DTYPE
from agcn_core.scorers.batch_scoring import build_queries
from agcn_core.timestamps import NO_TIMESTAMP
from support.random_graphs import START_TIME, Edge, EdgeLog, build_pairs, get_node_key
from support.reference_sampler.cases import (
    CUTOFF,
    DENSE_SHAPE,
    EDGE_ATTRIBUTES,
    NOW,
    SPARSE_SHAPES,
    TOKENS,
    Case,
    GraphShape,
    build_snapshot,
    build_spec,
    build_vocabulary,
    encode_query,
    generate_log,
    list_queries,
)
from support.reference_sampler.history_inputs import ReferenceHistoryInputs
from support.reference_sampler.neighbourhood import Neighbourhood

SHAPES = SPARSE_SHAPES | {"parallel-untimed": GraphShape(untimed_types=("buy",))}
SPARSE_CASES = {
    f"{task}-{shape_name}": Case(task, shape, cap=12, settings=SamplerSettings(history=6))
    for task in TASK_TYPES
    for shape_name, shape in SHAPES.items()
}
CASES = SPARSE_CASES | {
    f"{task}-dense": Case(task, DENSE_SHAPE, cap=1024, settings=SamplerSettings(history=history))
    for task, history in (("u2i", 70), ("i2i", 4), ("u2u", 4))
}


def build_sampler(case):
    spec = build_spec(case)
    return HistorySampler(spec, build_vocabulary(spec.graph))


def list_pair_inputs(sample):
    """Return each pair's inputs by name, as matrices without padding rows, and its `history_keys`."""
    inputs_by_pair = {}
    for inputs, pair_indices, history_keys in sample.blocks:
        for group, target in np.argwhere(pair_indices != NOT_FOUND):
            is_node = history_keys[group] != NULL_KEY
            assert not inputs.history[group, ~is_node].any() and pair_indices[group, target] not in inputs_by_pair
            inputs_by_pair[pair_indices[group, target]] = {
                "history_keys": history_keys[group, is_node],
                **{name: getattr(inputs, name)[group, None] for name in ("source", "source_tokens")},
                **{name: getattr(inputs, name)[group, is_node] for name in ("history", "history_tokens")},
                **{name: getattr(inputs, name)[group, target, None] for name in ("target", "target_tokens")},
                "path_stats": inputs.path_stats[group, target, is_node],
            }
    return [inputs_by_pair[pair_index] for pair_index in range(sample.pair_count)]


def sample_pairs(sampler, graph, *query):
    return list_pair_inputs(sampler.sample(graph, encode_query(sampler.spec.graph, *query)))


@cache
def check_case(case_name):
    """Compare a case's inputs with the reference, and return the (input, column) pairs that were ever non-zero."""
    case = CASES[case_name]
    log, sampler = generate_log(case.shape), build_sampler(case)
    non_zero_columns = set()
    for source, targets, cutoff, context in list_queries(case):
        actual_inputs = sample_pairs(sampler, log.graph, source, targets, cutoff, context)
        for target, actual in zip(targets, actual_inputs, strict=True):
            pair = Neighbourhood(build_snapshot(case.shape, cutoff, case.cap), sampler.spec, source, target)
            expected = ReferenceHistoryInputs(pair, cutoff or NOW, context, TOKENS)
            assert actual.pop("history_keys").tolist() == list(map(get_node_key, expected.history))
            assert set(actual) == set(expected.rows) == set(sampler.layout.names)
            for input_name, rows in expected.rows.items():
                for actual_row, row in zip(actual[input_name], rows, strict=True):
                    assert list(row) == sampler.layout.names[input_name]
                    mismatches = {
                        name: (value, row[name])
                        for name, value in zip(row, actual_row.tolist(), strict=True)
                        if not abs(value - row[name]) <= 1e-4
                    }
                    assert not mismatches, (source, target, cutoff, input_name)
                    non_zero_columns |= {(input_name, name) for name, value in row.items() if value}
    return non_zero_columns


@pytest.mark.parametrize("case_name", CASES)
def test_sample_matches_reference_in_every_column(case_name):
    assert ("path_stats", "fixed.paths") in check_case(case_name)


def test_reference_cases_make_every_reachable_column_non_zero():
    names = build_sampler(CASES["u2i-dense"]).layout.names
    zero_columns = {(input_name, name) for input_name, columns in names.items() for name in columns}
    assert zero_columns.difference(*map(check_case, CASES)) == {
        ("source", "context.query.value"),  # A category has no numeric value.
        ("source_tokens", "context.dwell"),  # A number has no token.
        ("target", "repeats.buy<"),  # No task has an item as the source and a user as the target.
        ("target", "repeats.click<"),
        ("target", "frequent_value_shares.2.query"),  # The vocabulary has two queries.
    }


@pytest.mark.parametrize("case_name", SPARSE_CASES)
def test_sample_is_independent_of_other_targets_and_queries(case_name):
    case = CASES[case_name]
    graph, sampler = generate_log(case.shape).graph, build_sampler(case)
    node_pairs = [(source, target) for source, targets, *_ in list_queries(case) for target in targets]
    node_pairs = [node_pairs[i] for i in np.sort(np.random.default_rng(0).integers(len(node_pairs), size=40))]
    pairs = build_pairs(node_pairs, CUTOFF)._replace(context=np.zeros((40, len(EDGE_ATTRIBUTES)), np.int32))
    individual = [sample_pairs(sampler, graph, source, [target], CUTOFF, {})[0] for source, target in node_pairs]
    np.testing.assert_equal(list_pair_inputs(sampler.sample(graph, build_queries(pairs, NOW))), individual)


@pytest.mark.parametrize("task", TASK_TYPES)
@pytest.mark.parametrize("shape_name", ["timed", "mixed", "bipartite"])
def test_sample_ignores_edges_at_or_after_the_cutoff(task, shape_name):
    case = CASES[f"{task}-{shape_name}"]
    log, sampler = generate_log(case.shape), build_sampler(case)
    assert any(edge.time == CUTOFF for edge in log.edges)
    truncated_log = EdgeLog([edge for edge in log.edges if edge.time < CUTOFF], EDGE_ATTRIBUTES, log.node_versions)
    for source, targets, _, context in list_queries(case):
        np.testing.assert_equal(
            sample_pairs(sampler, log.graph, source, targets, CUTOFF, context),
            sample_pairs(sampler, truncated_log.graph, source, targets, CUTOFF, context),
        )


@pytest.mark.parametrize("case_name", ["u2i-untimed", "u2i-parallel-untimed", "u2u-mixed"])
def test_sample_does_not_reveal_an_untimed_edge_between_the_pair(case_name):
    case = CASES[case_name]._replace(cap=1024)
    log, sampler = generate_log(case.shape), build_sampler(case)
    label_edges = [edge for edge in log.edges if edge.time == NO_TIMESTAMP and edge.source != edge.target]
    label_edges = [edge for edge in label_edges if (edge.source[0], edge.target[0]) == TASK_TYPES[case.task]]
    assert len(label_edges) > 20
    for label in label_edges:
        other_edges = [
            edge
            for edge in log.edges
            if edge.time != NO_TIMESTAMP or {edge.source, edge.target} != {label.source, label.target}
        ]
        unlabelled_graph = EdgeLog(other_edges, EDGE_ATTRIBUTES, log.node_versions).graph
        query = label.source, [label.target], None, {}
        np.testing.assert_equal(
            sample_pairs(sampler, log.graph, *query), sample_pairs(sampler, unlabelled_graph, *query)
        )


@pytest.mark.parametrize("case_name", SPARSE_CASES)
def test_sample_from_fetched_capped_records_matches_complete_graph(case_name):
    case = CASES[case_name]
    log, sampler = generate_log(case.shape), build_sampler(case)
    keys = log.graph.nodes["key"].tolist()
    records = dict(zip(keys, pack_records(log.schema, log.graph, list(map(str, keys)), case.cap), strict=True))
    for source, targets, _, context in list_queries(case):
        record_cache = RecordCache(log.schema, 100, 2000)
        queries = encode_query(log.schema, source, targets, None, context)
        for _ in range(4):  # Three fetches: the source, its history, and the targets.
            sample = sampler.sample(record_cache.graph, queries)
            missing_keys = sampler.get_missing_keys().copy()
            record_cache.put_records(missing_keys, [records.get(key) for key in missing_keys.tolist()])
        assert not len(missing_keys)
        np.testing.assert_equal(list_pair_inputs(sample), list_pair_inputs(sampler.sample(log.graph, queries)))


@pytest.mark.parametrize("max_target_count", [1, 3, 16, 1000])
def test_split_groups_covers_each_range_with_bounded_parts(max_target_count):
    groups = np.zeros(50, GROUP_DTYPE)
    groups["query_index"] = np.arange(len(groups))
    sizes = np.random.default_rng(0).integers(1, 50, len(groups))
    groups["end"], groups["start"] = sizes.cumsum(), sizes.cumsum() - sizes
    parts = split_groups(groups, max_target_count)
    part_sizes = parts["end"] - parts["start"]
    assert part_sizes.min() > 0 and part_sizes.max() <= max_target_count
    np.testing.assert_array_equal(parts["start"], part_sizes.cumsum() - part_sizes)
    np.testing.assert_array_equal(parts["query_index"].repeat(part_sizes), groups["query_index"].repeat(sizes))


@pytest.mark.parametrize("seed", range(5))
def test_split_into_blocks_keeps_every_group_and_pads_little(seed):
    rng = np.random.default_rng(seed)
    groups = np.zeros(400, GROUP_DTYPE)
    groups["query_index"] = np.arange(len(groups))
    groups["end"] = rng.choice([1, 16, 500], len(groups), p=[0.2, 0.78, 0.02])
    groups["history_count"] = np.minimum(rng.geometric(0.05, len(groups)), MAX_HISTORY)
    blocks = split_into_blocks(groups)
    np.testing.assert_array_equal(np.sort(np.concatenate(blocks), order="query_index"), groups)
    padded_size = sum(len(block) * block["end"].max() * block["history_count"].max() for block in blocks)
    assert padded_size < 1.6 * (groups["end"] * groups["history_count"]).sum()
    assert len(blocks) < 20


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [([1, 2, 3], 16), ([16] * 3, 16), ([17] * 3, 32), ([5] * 8 + [300], 16), ([5, 50, 60], 64), ([300] * 3, 128)],
)
def test_choose_history_length_covers_most_queries_within_bounds(degrees, expected):
    users = [("user", str(index)) for index in range(len(degrees))]
    edges = [
        Edge("click", user, ("item", str(item)), START_TIME + repeat)
        for user, degree in zip(users, degrees, strict=True)
        for item in range(degree)
        for repeat in range(2)
    ]
    log = EdgeLog(edges)
    queries = build_queries(build_pairs([(user, ("item", "0")) for user in users], None), NOW)
    assert choose_history_length(log.build_spec("u2i", history=None), log.graph, [queries]) == expected
