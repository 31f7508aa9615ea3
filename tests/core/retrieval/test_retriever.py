import numpy as np
import pytest

from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import Config
from agcn_core.graph.adjacency import build_adjacency_rows, build_graph
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.graph.history import TimeContext
from agcn_core.graph.schema import Schema
from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY, read_neighbour_cells
from agcn_core.retrieval.retriever import MAX_SEED_ITEMS, ORIGIN_NAMES, Retriever
from agcn_core.retrieval.trending_index import MAX_INDEXED_NEIGHBOURS, MAX_TRENDING_ITEMS, TrendingIndex
from agcn_core.timestamps import MAX_TIMESTAMP
from support.sequences import CLICK, build_item_index, build_sessions, get_item_keys

FOLLOW = CLICK | {"target": {"type": "user", "column": "i"}}
SCHEMA = Schema.from_config(
    Config.model_validate({"edges": {"click": CLICK | {"time": "t"}, "follow": FOLLOW | {"time": "t"}}})
)


def build_rows(edge_type, target_type, events):
    sources, targets, times = zip(*events, strict=True)
    endpoints = hash_node_ids("user", map(str, sources)), hash_node_ids(target_type, map(str, targets))
    return build_adjacency_rows(edge_type, *endpoints, np.array(times), np.zeros((len(events), 0), np.int32))


def retrieve_candidates(
    task,
    source,
    clicks,
    indexed_events=None,
    follows=(("x", "y", 0),),
    trending=(),
    at=MAX_TIMESTAMP,
    indexed_item_count=0,
):
    """Return the origin of each candidate by its id, in rank order.

    The first `indexed_item_count` items of `trending` are in the trending index.
    """
    graph = build_graph(SCHEMA, [*build_rows(0, "item", clicks), *build_rows(1, "user", follows)])
    retriever = Retriever(SCHEMA, task)
    time_context = TimeContext(at, 0, 1024)
    source_type, target_type = TASK_TYPES[task]
    entries = build_item_index(indexed_events) if indexed_events else {}
    key = hash_node_id(source_type, source)
    seeds = retriever.find_seeds(graph, time_context, key)
    trending_counts = get_item_keys(trending), np.arange(len(trending), 0, -1)
    seed_entries = [entries.get(item, EMPTY_INDEX_ENTRY) for item in seeds.seed_items.tolist()]
    neighbour_cells = [
        read_neighbour_cells(entries.get(item, EMPTY_INDEX_ENTRY), MAX_INDEXED_NEIGHBOURS)
        for item in trending_counts[0][:indexed_item_count].tolist()
    ]
    trending_index = TrendingIndex.from_neighbour_cells(*trending_counts, neighbour_cells)
    candidates = retriever.rank_candidates(
        graph, time_context, key, seeds, seed_entries, trending_counts, trending_index
    )
    ids = {str(node_id) for event in [*clicks, *follows, *(indexed_events or ())] for node_id in event[:2]} | set(
        map(str, trending)
    )
    names = {hash_node_id(target_type, name): name for name in ids}
    assert len(set(candidates.keys.tolist())) == len(candidates.keys)
    return {
        names[key]: ORIGIN_NAMES[origin]
        for key, origin in zip(*(column.tolist() for column in candidates), strict=True)
    }


def test_retrieve_reports_each_origin():
    clicks = [("me", "a", 0), ("friend", "f", 0)]
    indexed_events = build_sessions("ab", "bcd")
    candidates = retrieve_candidates("u2i", "me", clicks, indexed_events, follows=[("me", "friend", 1)], trending="t")
    expected = {"t": "trending", "b": "co-occurrence", "c": "triangle", "d": "triangle"}
    assert candidates == expected | {"a": "neighbour", "f": "neighbour"}


def test_retrieve_returns_trending_order_for_new_user():
    candidates = retrieve_candidates("u2i", "new", build_sessions("ab"), trending=range(2 * MAX_TRENDING_ITEMS))
    assert list(candidates.items()) == [(str(item), "trending") for item in range(MAX_TRENDING_ITEMS)]


def test_retrieve_ranks_higher_weights_and_newer_seeds_first():
    indexed_events = build_sessions("ab", "ab", "ac", "xy", "xy", "xz")
    candidates = list(retrieve_candidates("u2i", "me", [("me", "a", 0), ("me", "x", 1)], indexed_events))
    assert [item for item in candidates if item not in "ax"] == ["y", "b", "z", "c"]


def test_find_seeds_selects_only_newest_distinct_items():
    clicks = [("me", "a", 0), *(("me", n // 2, 1 + n) for n in range(2 * MAX_SEED_ITEMS - 2))]
    assert "b" in retrieve_candidates("u2i", "me", clicks, build_sessions("ab"))
    assert "b" not in retrieve_candidates("u2i", "me", [*clicks, ("me", "one more", 999)], build_sessions("ab"))


@pytest.mark.parametrize("history", ["ax", "xa"])
def test_retrieve_gives_the_items_of_a_basket_the_same_weight(history):
    indexed_events = build_sessions(*["ab"] * 3, *["ac"] * 2, *["xy"] * 5, *["xz"] * 4)
    candidates = retrieve_candidates("u2i", "me", [("me", item, 7) for item in history], indexed_events)
    assert [item for item in candidates if item not in "ax"] == ["b", "y", "z", "c"]


def test_retrieve_ranks_a_specific_neighbour_above_a_popular_one_with_a_trending_index():
    # "p" is the strongest neighbour of "a", but also that of every other item. "s" occurs only with "a".
    indexed_events = build_sessions("ap", "ap", "as", *(f"{item}p" for item in "bcdefghijk" * 2))
    arguments = ("u2i", "me", [("me", "a", 0)], indexed_events)
    for indexed_item_count, expected in ((0, ["p", "s"]), (6, ["s", "p"])):
        candidates = retrieve_candidates(*arguments, trending="psbcde", indexed_item_count=indexed_item_count)
        assert [item for item in candidates if item in "ps"] == expected


@pytest.mark.parametrize(("at", "expected"), [(MAX_TIMESTAMP, "co-occurrence"), (0, "trending")])
def test_trending_index_uses_history_beyond_the_seed_items_and_before_the_cutoff(at, expected):
    clicks = [("me", "a", 0), *(("me", n, 1 + n) for n in range(4 * MAX_SEED_ITEMS))]
    candidates = retrieve_candidates(
        "u2i", "me", clicks, build_sessions("ab"), trending="tb", at=at, indexed_item_count=2
    )
    assert (candidates["t"], candidates["b"]) == ("trending", expected)


def test_trending_index_counts_a_repeated_item_once():
    clicks = [*[("me", "a", 0)] * 5, ("me", "x", 0)]
    indexed_events = build_sessions("ab", "xy")
    candidates = retrieve_candidates("u2i", "me", clicks, indexed_events, trending="yb", indexed_item_count=2)
    assert [item for item in candidates if item in "by"] == ["y", "b"]


@pytest.mark.parametrize(("indexed_item_count", "expected"), [(1, ["n", "t"]), (4, ["t", "n"])])
def test_seed_neighbours_keep_their_votes_at_a_low_trending_index_coverage(indexed_item_count, expected):
    # "t" has 0.3 of the trending votes. "n" has 0.4 votes at a coverage of 0.4, and 0.1 at a coverage of 1.
    candidates = retrieve_candidates(
        "u2i", "me", [("me", "a", 0)], build_sessions("an"), trending="stuv", indexed_item_count=indexed_item_count
    )
    assert [item for item in candidates if item in "nt"] == expected


@pytest.mark.parametrize(("at", "expected"), [(5, set()), (6, {"a", "b"})])
def test_retrieve_uses_only_edges_strictly_before_cutoff(at, expected):
    assert retrieve_candidates("u2i", "me", [("me", "a", 5)], build_sessions("ab"), at=at).keys() == expected


def test_retrieve_uses_neighbours_of_unindexed_item_and_excludes_source():
    assert retrieve_candidates("i2i", "n", build_sessions("na", "anb", "xy"), trending="n") == {
        "a": "neighbour",
        "b": "neighbour",
    }


def test_retrieve_finds_two_hop_users_through_follows_and_items():
    clicks = [("me", "a", 1), ("alike", "a", 2), ("unrelated", "b", 2)]
    candidates = retrieve_candidates("u2u", "me", clicks, follows=[("me", "friend", 0), ("friend", "theirs", 0)])
    assert candidates.keys() == {"alike", "friend", "theirs"}
