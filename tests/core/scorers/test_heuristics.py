import math
from itertools import combinations

import networkx as nx
import numpy as np
import pytest

from agcn_core.scorers.batch_scoring import build_queries, score_pairs
from agcn_core.scorers.heuristics import MAX_SWING_NEIGHBOURS, HeuristicScorer
from agcn_core.timestamps import HOUR, NO_TIMESTAMP, SECOND
from support.random_graphs import (
    START_TIME,
    Edge,
    EdgeLog,
    build_pairs,
    generate_edges,
    get_newest_neighbours,
    get_node_key,
    list_all_pairs,
)

CUTOFF = START_TIME + 50 * HOUR  # One edge has exactly this timestamp.
LATE_CUTOFF = START_TIME + 1000 * HOUR
ITEM_A, ITEM_B = ("item", "a"), ("item", "b")


def compute_swing(simple_graph, a, b):
    """Yang et al., "Large Scale Product Graph Construction for Recommendation in E-commerce", with alpha = 1."""
    neighbour_sets = [set(simple_graph[node]) for node in nx.common_neighbors(simple_graph, a, b)]
    return sum(1 / math.sqrt(len(u) * len(v)) / (1 + len(u & v)) for u, v in combinations(neighbour_sets, 2))


SIMILARITIES = {
    "common-neighbours": lambda simple_graph, a, b: len(nx.common_neighbors(simple_graph, a, b)),
    "jaccard": lambda simple_graph, a, b: next(nx.jaccard_coefficient(simple_graph, [(a, b)]))[2],
    "adamic-adar": lambda simple_graph, a, b: next(nx.adamic_adar_index(simple_graph, [(a, b)]))[2],
    "swing": compute_swing,
}


def compute_scores(name, log, task, node_pairs, cutoff=None, **limits):
    scorer = HeuristicScorer(name, log.build_spec(task, **limits))
    return score_pairs(scorer, log.graph, build_pairs(node_pairs, cutoff)).tolist()


def build_click_log(*user_item_pairs):
    return EdgeLog(
        [
            Edge("click", ("user", str(user)), item, START_TIME + i * SECOND)
            for i, (user, item) in enumerate(user_item_pairs)
        ]
    )


@pytest.mark.parametrize("name", SIMILARITIES)
@pytest.mark.parametrize("cutoff", [CUTOFF, None])
@pytest.mark.parametrize(("task", "edge_types"), [("i2i", ["click"]), ("u2u", ["click"]), ("u2u", ["click", "trust"])])
def test_same_type_similarity_matches_networkx_without_the_pair_edge(name, cutoff, task, edge_types):
    log = EdgeLog(generate_edges(1, cutoff is not None, edge_types))
    node_pairs = list_all_pairs(task)
    simple_graph = log.build_simple_graph(cutoff)
    expected = [SIMILARITIES[name](nx.restricted_view(simple_graph, [], [pair]), *pair) for pair in node_pairs]
    assert any(expected)
    assert compute_scores(name, log, task, node_pairs, cutoff) == pytest.approx(expected)


@pytest.mark.parametrize("name", SIMILARITIES)
@pytest.mark.parametrize(("cutoff", "history"), [(CUTOFF, 32), (CUTOFF, 2), (None, 32)])
def test_u2i_similarity_sums_over_other_history_items(name, cutoff, history):
    log = EdgeLog(generate_edges(2, cutoff is not None))
    node_pairs = list_all_pairs("u2i")
    simple_graph = log.build_simple_graph(cutoff)
    expected = []
    for user, item in node_pairs:
        graph_without_user = nx.restricted_view(simple_graph, [user], [])
        history_items = [node for node in get_newest_neighbours(simple_graph, user, history) if node != item]
        expected.append(sum(SIMILARITIES[name](graph_without_user, node, item) for node in history_items))
    assert any(expected)
    assert compute_scores(name, log, "u2i", node_pairs, cutoff, history=history) == pytest.approx(expected)


@pytest.mark.parametrize("task", ["u2i", "i2i", "u2u"])
def test_popularity_equals_edges_per_hour(task):
    log = EdgeLog(generate_edges(3, is_timed=True))
    node_pairs = list_all_pairs(task)
    expected = []
    for _, target in node_pairs:
        times = [edge.time for edge in log.edges if target in (edge.source, edge.target) and edge.time < CUTOFF]
        expected.append(len(times) / ((CUTOFF - min(times, default=0)) / HOUR + 1 - len(times) / 129))
    assert compute_scores("popularity", log, task, node_pairs, CUTOFF) == pytest.approx(expected)


def test_untimed_popularity_equals_degree_without_pair_edges():
    log = EdgeLog(generate_edges(4, is_timed=False))
    node_pairs = list_all_pairs("u2i")
    expected = [sum(edge.target == item and edge.source != user for edge in log.edges) for user, item in node_pairs]
    assert compute_scores("popularity", log, "u2i", node_pairs) == expected


def test_popularity_ignores_untimed_edges_in_a_timed_log():
    busy, idle = ("user", "busy"), ("user", "idle")
    friends = [("user", str(n)) for n in range(9)]
    log = EdgeLog(
        [Edge("click", busy, ITEM_A, START_TIME), *(Edge("trust", friend, idle, NO_TIMESTAMP) for friend in friends)]
    )
    node_pairs = [(("user", "new"), busy), (("user", "new"), idle)]
    busy_score, idle_score = compute_scores("popularity", log, "u2u", node_pairs, LATE_CUTOFF)
    assert busy_score > idle_score == 0


def test_common_neighbours_reads_only_capped_edges():
    log = build_click_log(*((user, item) for user in range(10) for item in (ITEM_A, ITEM_B)))
    assert compute_scores("common-neighbours", log, "i2i", [(ITEM_A, ITEM_B)], LATE_CUTOFF, cap=4) == [4]


def test_adamic_adar_counts_degree_beyond_the_cap():
    log = build_click_log(*((0, ("item", str(n))) for n in range(8)), (0, ITEM_A), (0, ITEM_B))
    scores = compute_scores("adamic-adar", log, "i2i", [(ITEM_A, ITEM_B)], LATE_CUTOFF, cap=4)
    assert scores == pytest.approx([1 / math.log(10)])


def test_swing_uses_only_newest_common_neighbours():
    old_clicks = [(user, item) for user in range(8) for item in (ITEM_A, ITEM_B, ("item", "c"))]
    log = build_click_log(
        *old_clicks, *((user, item) for user in range(8, 8 + MAX_SWING_NEIGHBOURS) for item in (ITEM_A, ITEM_B))
    )
    scores = compute_scores("swing", log, "i2i", [(ITEM_A, ITEM_B)], LATE_CUTOFF)
    assert scores == pytest.approx([math.comb(MAX_SWING_NEIGHBOURS, 2) / 2 / 3])


@pytest.mark.parametrize("name", ["popularity", *SIMILARITIES])
def test_get_missing_keys_lists_the_absent_record(name):
    log = build_click_log((0, ITEM_A))
    unknown = ("item", "unknown")
    scorer = HeuristicScorer(name, log.build_spec("i2i"))
    partial_graph = log.graph._replace(is_complete=False)
    queries = build_queries(build_pairs([(ITEM_A, unknown)], LATE_CUTOFF), 0)
    assert np.array_equal(scorer.sample(partial_graph, queries), [0])
    assert scorer.get_missing_keys().tolist() == [get_node_key(unknown)]
