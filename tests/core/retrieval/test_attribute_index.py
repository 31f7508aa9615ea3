"""The index, and the filter on records, against plain Python."""

import math
from collections import Counter

import numpy as np
import pytest
from pydantic import TypeAdapter

from agcn_core.config.rules import Filter
from agcn_core.graph import item_attributes
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.content import encode_context_tokens
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.retrieval import attribute_index
from agcn_core.retrieval.attribute_filter import compile_filter
from agcn_core.retrieval.attribute_index import AttributeIndex, ContentQuery, Selection
from support.content_graphs import SCHEMA, build_content_graph, generate_item

NO_CONTEXT = np.zeros(0, np.int32)
FILTERS = [
    ({"genres": ["G1", "g2"]}, lambda item: bool({"g1", "g2"} & {*item["genres"]})),
    ({"genres": {"not": ["g1", "g2"]}}, lambda item: not {"g1", "g2"} & {*item["genres"]}),
    ({"genres": None}, lambda item: not item["genres"]),
    ({"genres": {"in": "g3", "not": "g4"}}, lambda item: "g3" in item["genres"] and "g4" not in item["genres"]),
    (
        {"seller": ["s1", None], "price": {"min": 3}},
        lambda item: item["seller"] in ("s1", None) and (item["price"] or 0) >= 3,
    ),
    ({"seller": {"not": "s1"}, "price": [0, 4]}, lambda item: item["seller"] != "s1" and item["price"] in (0, 4)),
    ({"seller": []}, lambda item: False),
]


def read_attributes(items, clicked_ids=()):
    graph = build_content_graph(items, [("user", item_id) for item_id in clicked_ids])
    return ItemAttributes.from_graph(SCHEMA, graph, find_slots(graph, hash_node_ids("item", items)))


def build_index(items, clicked_ids=()):
    return AttributeIndex(SCHEMA, [page for _, page in read_attributes(items, clicked_ids).pack_pages()])


def get_keys(ids):
    return hash_node_ids("item", ids).tolist()


def test_index_and_records_pass_the_expected_items_through_changes(monkeypatch):
    monkeypatch.setattr(attribute_index, "_MIN_SEGMENT_SIZE", 4)
    monkeypatch.setattr(item_attributes, "_PAGE_WORDS", 200)
    rng = np.random.default_rng(0)
    items = {f"i{n}": generate_item(rng) for n in range(200)}
    index, segment_counts = build_index(items, [f"i{n}" for n in range(100)]), []
    for size in [100, 1, 1, 30, 2, 1, 5, 1]:
        changed_ids = [f"i{n}" for n in rng.choice(300, size + 1, replace=False)]
        items.pop(changed_ids[0], None)
        updates = {item_id: generate_item(rng) for item_id in changed_ids[1:]}
        keys, items = hash_node_ids("item", changed_ids), items | updates
        index.apply_changes(keys, index.prepare_changes(keys, read_attributes(updates)))
        segment_counts.append(len(index.segments))
        graph, all_keys = build_content_graph(items), hash_node_ids("item", items)
        for conditions, passes in FILTERS:
            predicate = compile_filter(SCHEMA, TypeAdapter(Filter).validate_python(conditions))
            expected, selection = [passes(item) for item in items.values()], Selection(index, predicate)
            assert predicate(graph, find_slots(graph, all_keys)).tolist() == expected
            assert selection.may_pass(all_keys).tolist() == expected
            assert sorted(key for keys in selection.iterate_keys() for key in keys) == sorted(all_keys[expected])
    assert min(segment_counts) == 3 < max(segment_counts) < 6


def test_find_similar_orders_items_by_the_cosine_of_their_tf_idf_vectors():
    rng = np.random.default_rng(1)
    items = {f"i{n}": generate_item(rng) for n in range(300)}
    terms = {
        item_id: {*item["genres"], *item["title"].split(), item["seller"]} - {None} for item_id, item in items.items()
    }
    frequencies = Counter(term for item_terms in terms.values() for term in item_terms)

    def compute_square(item_terms):
        return sum(math.log(301 / frequencies[term]) ** 2 for term in item_terms)

    index = build_index(items, [f"i{n}" for n in range(200)])
    seed_id = max(terms, key=lambda item_id: len(terms[item_id]))
    query = index.build_query(read_attributes({seed_id: items[seed_id]}), np.ones(1, np.float32), NO_CONTEXT)
    cosines = {
        key: compute_square(item_terms & terms[seed_id]) / math.sqrt(compute_square(item_terms) or 1)
        for key, item_terms in zip(get_keys(terms), terms.values(), strict=True)
    }
    similar_keys, new_keys = Selection(index, None).find_similar(query, 10)
    assert [cosines[key] for key in similar_keys] == pytest.approx(sorted(cosines.values(), reverse=True)[:10])
    assert [cosines[key] for key in new_keys] == pytest.approx(sorted([*cosines.values()][200:], reverse=True)[:10])


def test_find_unexplored_follows_a_query_and_then_rotates_through_unshown_items():
    items = {f"i{n}": {"genres": [], "title": "oak table" if n == 5 else f"item{n}"} for n in range(12)}
    index = build_index(items, ["i0"])
    no_seeds = read_attributes(items).take_rows(np.arange(0))
    query = index.build_query(no_seeds, np.ones(0, np.float32), encode_context_tokens("text", ["Oak"]))
    assert Selection(index, None).find_unexplored(query, 1).tolist() == get_keys(["i5"])
    index.mark_active(hash_node_ids("item", ["i1"]))
    shown_keys = []
    for _ in range(5):
        index.add_impressions(keys := Selection(index, None).find_unexplored(ContentQuery(), 2))
        shown_keys += keys.tolist()
    assert (sorted(shown_keys), index.count_new_items()) == (sorted(get_keys([*items][2:])), 10)
