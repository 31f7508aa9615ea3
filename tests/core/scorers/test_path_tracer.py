import networkx as nx
import numpy as np
import pytest

from agcn.testing.service_process import END
from agcn_core.graph.encoding import decode_number, encode_numbers
from agcn_core.scorers.batch_scoring import build_queries
from agcn_core.scorers.path_tracer import PathTracer, get_path_rows
from agcn_core.timestamps import DAY, HOUR, MINUTE, NO_TIMESTAMP, format_time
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

CUTOFF = START_TIME + 50 * HOUR
ITEM_A, ITEM_B = ("item", "a"), ("item", "b")


def trace_paths(log, task, node_pairs, cutoff, max_paths, **limits):
    tracer = PathTracer(log.build_spec(task, **limits), max_paths)
    return tracer.sample(log.graph, build_queries(build_pairs(node_pairs, cutoff), 0))


def list_intermediate_keys(log, paths):
    return [tuple(log.graph.neighbour[get_path_rows(path)[:-1]].tolist()) for path in paths if path["length"]]


@pytest.mark.parametrize("task", ["u2i", "i2i", "u2u"])
@pytest.mark.parametrize("edge_types", [["click"], ["click", "trust"]])
@pytest.mark.parametrize(("cutoff", "history"), [(CUTOFF, 32), (CUTOFF, 2), (None, 32)])
def test_trace_finds_all_simple_paths_up_to_length_3(task, edge_types, cutoff, history):
    log = EdgeLog(generate_edges(5, cutoff is not None, edge_types))
    node_pairs = list_all_pairs(task)
    simple_graph = log.build_simple_graph(cutoff)
    trace = trace_paths(log, task, node_pairs, cutoff, 200, history=history)
    assert trace.path_counts.any()
    for (source, target), counts, strongest in zip(node_pairs, *trace, strict=True):
        history_nodes = get_newest_neighbours(simple_graph, source, history)
        paths = [
            path
            for path in nx.all_simple_paths(simple_graph, source, target, 3)
            if (len(path) < 4 or path[1] in history_nodes) and (len(path) > 2 or log.schema.has_timestamps)
        ]
        assert counts.tolist() == [sum(len(path) == node_count for path in paths) for node_count in (2, 3, 4)]
        expected_keys = [tuple(map(get_node_key, path[1:-1])) for path in paths]
        assert sorted(list_intermediate_keys(log, strongest)) == sorted(expected_keys)


def test_trace_keeps_shortest_and_strongest_paths():
    log = EdgeLog(generate_edges(6, is_timed=True, edge_types=["click", "trust"], count=150))
    node_pairs = list_all_pairs("u2u")
    all_paths, top_paths = (
        trace_paths(log, "u2u", node_pairs, None, max_paths).strongest_paths for max_paths in (200, 3)
    )
    assert np.array_equal(all_paths[:, :3], top_paths)
    for paths in all_paths:
        order = [(path["length"], -path["strength"]) for path in paths if path["length"]]
        assert order == sorted(order)


def test_strength_ranks_rare_shared_value_above_recency():
    queries = {"older": ("x", "y"), "shares": ("boots", "boots"), "newer": ("v", "w")}
    log = EdgeLog(
        [
            Edge("click", ("user", user), item, START_TIME + (2 * n + side) * DAY, queries[user][side])
            for n, user in enumerate(queries)
            for side, item in enumerate((ITEM_A, ITEM_B))
        ]
    )
    [paths] = trace_paths(log, "i2i", [(ITEM_A, ITEM_B)], None, 5).strongest_paths
    expected_keys = [(get_node_key(("user", user)),) for user in ("shares", "newer", "older")]
    assert list_intermediate_keys(log, paths) == expected_keys


def test_strength_ranks_rare_neighbour_above_popular_neighbour():
    users = [("user", str(n)) for n in range(9)]
    log = EdgeLog(
        [
            Edge("click", user, item, NO_TIMESTAMP)
            for item, item_users in ((ITEM_A, users), (ITEM_B, users[:2]))
            for user in item_users
        ]
    )
    [paths] = trace_paths(log, "u2u", [users[:2]], None, 5).strongest_paths
    assert list_intermediate_keys(log, paths) == [(get_node_key(ITEM_B),), (get_node_key(ITEM_A),)]


def test_decode_number_round_trips():
    numbers = [0.0, 0.1, -2.55, 12.0]
    assert [str(decode_number(code)) for code in encode_numbers(np.array(numbers))] == [*map(str, numbers)]


def test_explain_returns_ids_times_and_shared_values(service):
    reader, known, neighbour, candidate = (
        f"explained-{name}" for name in ("reader", "known", "neighbour", "candidate")
    )
    edges = [
        (reader, known, END - 2 * DAY, {"query": "rare 🙂", "device": "tablet"}),
        (neighbour, known, END - 2 * MINUTE, {"query": "rare 🙂", "session": "explained"}),
        (neighbour, candidate, END - MINUTE, {"query": "rare 🙂", "session": "explained", "device": "tablet"}),
    ]
    fields = ("source", "target", "time", "attributes")
    service.post("events", events=[{"edge": "click", **dict(zip(fields, edge, strict=True))} for edge in edges])
    request = {"scenario": "feed", "source": reader, "candidates": [candidate, known, "explained-new"], "explain": True}

    def explain_paths(**fields):
        explanations = service.post("score", **request, **fields)["explanations"]
        return [{name: explanation[name] for name in ("path_count", "paths")} for explanation in explanations]

    indirect, direct, cold = explain_paths()
    nodes = zip(["user", "item"] * 2, [reader, known, neighbour, candidate], strict=True)
    path = {
        "nodes": [{"type": node_type, "id": node_id} for node_type, node_id in nodes],
        "edges": [{"kind": "click", "time": format_time(time)} for _, _, time, _ in edges],
        "shared": [
            {"name": "query", "value": "rare 🙂", "edges": [0, 1, 2]},
            {"name": "session", "value": "explained", "edges": [1, 2]},
            {"name": "day", "value": "2024-02-29", "edges": [1, 2]},
        ],
    }
    assert indirect == {"path_count": 1, "paths": [path]}
    assert direct["paths"] == [{"nodes": path["nodes"][:2], "edges": path["edges"][:1], "shared": []}]
    assert cold == {"path_count": 0, "paths": []}
    assert explain_paths(at=END - MINUTE)[0] == cold
    assert service.http.delete(f"/v1/nodes/user/{neighbour}").status_code == 204
    assert explain_paths()[0] == cold
