import numpy as np
import pytest

from agcn_core.errors import FieldError
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.content import MAX_TOKENS, format_value, parse_tags, tokenise
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import get_row_dtype, pack_appended_row, pack_records
from support.content_graphs import SCHEMA, build_content_graph, generate_item


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (["Sci-Fi", " Drama ", "", "Drama"], ["Sci-Fi", "Drama"]),
        ("Comedy| Drama|", ["Comedy", "Drama"]),
        ('["a|b", 7]', ["a|b", "7"]),
        ("[new]|sale", ["[new]", "sale"]),
        ([["Toys", "Dolls"], ["Toys"]], ["Toys", "Dolls"]),
        (7, ["7"]),
        (None, []),
    ],
)
def test_tags_round_trip_through_their_stored_text(value, expected):
    assert parse_tags(format_value("tags", value, "")) == expected


@pytest.mark.parametrize(
    ("attribute_type", "value", "message"),
    [
        ("category", ["a"], "needs the type tags"),
        ("tags", '[{"a": 1}]', "strings or numbers"),
        ("tags", list(range(MAX_TOKENS + 1)), "at most 256 tags"),
        ("category", "x" * 1025, "at most 1024 characters"),
        ("text", "x" * 10_001, "at most 10000 characters"),
    ],
)
def test_format_value_rejects_a_value_that_does_not_fit(attribute_type, value, message):
    with pytest.raises(FieldError, match=message):
        format_value(attribute_type, value, "field")


def test_tokens_ignore_case_width_punctuation_and_repeats():
    assert tokenise("text", "Red_shoes, \uff32ED STRASSE!").tolist() == tokenise("text", "red shoes stra\xdfe").tolist()
    assert len(tokenise("text", "\u7ea2\u8272\u978b size 42")) == 5
    assert (
        tokenise("tags", '["Comedy"]').tolist() == tokenise("text", "comedy").tolist() == [1978909090]
    )  # Records store it.


def test_cache_keeps_each_record_s_tokens_through_appends_moves_and_evictions():
    rng = np.random.default_rng(0)
    ids = [f"i{n}" for n in range(60)]
    keys, cache, expected = hash_node_ids("item", ids), RecordCache(SCHEMA, 32, 300), {}
    for position in range(1, 1500):
        index = int(rng.integers(len(ids)))
        if rng.random() < 0.3:
            graph = build_content_graph({ids[index]: generate_item(rng)})
            cache.put_records(keys[[index]], list(pack_records(SCHEMA, graph, [ids[index]], 8)), log_positions=[0])
            expected[keys[index]] = ItemAttributes.from_graph(SCHEMA, graph, np.arange(1)).tokens.tolist()
        else:
            cache.append_rows(pack_appended_row(int(keys[index]), position, bytes(get_row_dtype(SCHEMA).itemsize)), 8)
        cache.graph.nodes["is_used"] = rng.random(32) < 0.3
        if position % 10 == 0:
            actual = ItemAttributes.from_graph(
                SCHEMA, cache.graph, find_slots(cache.graph, np.fromiter(cache.ids, np.int64))
            )
            assert actual.tokens.tolist() == [token for key in cache.ids for token in expected[key]]
    assert 0 < len(cache.ids) < len(expected) and set(cache.ids.values()) <= set(ids)


def test_combining_marks_do_not_split_a_word():
    assert [len(tokenise("text", text)) for text in ("हिन्दी किताब", "كِتَاب")] == [2, 1]
