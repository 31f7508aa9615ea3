import numpy as np
import pytest

from agcn_core.config.root import MAX_CAP
from agcn_core.graph.adjacency import build_adjacency_rows, build_graph
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import pack_records
from agcn_core.graph.schema import EdgeType, Schema

EDGE_TYPE = EdgeType(name="click", source="user", target="item", timed=True, attributes=())
SCHEMA = Schema(types=("item", "user"), edges=(EDGE_TYPE,), edge_attributes=(), node_attributes=())


def assert_repeat_distances(graph, node_count):
    for node in graph.nodes[:node_count]:
        later_rows = {}
        for row in reversed(range(node["start"], node["end"])):
            distance = later_rows.get(graph.neighbour[row], row) - row
            assert graph.repeat_distance[row] == (distance if distance < MAX_CAP else 0)
            later_rows[graph.neighbour[row]] = row


@pytest.mark.parametrize("seed", range(3))
def test_repeat_distance_leads_to_the_next_row_with_the_same_neighbour(seed):
    rng = np.random.default_rng(seed)
    edge_count = 12_000  # Each user has more than MAX_CAP rows, and many items share a hash bucket.
    users, items = (rng.choice(rng.integers(2**63, size=count), edge_count) for count in (2, 3000))
    times, values = rng.integers(1000, size=edge_count), np.zeros((edge_count, 0), np.int32)
    graph = build_graph(SCHEMA, build_adjacency_rows(0, users, items, times, values))
    node_count = len(graph.nodes)
    assert graph.repeat_distance.max() > MAX_CAP // 2
    assert_repeat_distances(graph, node_count)
    cache = RecordCache(SCHEMA, 2 * node_count, 6 * edge_count)
    for cap in (MAX_CAP, 300):  # The shorter records overwrite the rows of the longer ones.
        cache.put_records(graph.nodes["key"].copy(), list(pack_records(SCHEMA, graph, ["id"] * node_count, cap)))
        assert_repeat_distances(cache.graph, node_count)
