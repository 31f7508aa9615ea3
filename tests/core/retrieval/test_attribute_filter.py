import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from agcn_core.config.root import Config
from agcn_core.config.rules import MAX_VALUES, Filter
from agcn_core.errors import FieldError
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.schema import Schema
from agcn_core.retrieval.attribute_filter import compile_filter
from agcn_core.tables.graph_reader import read_graph

ITEMS = ["a", "b", "c", "d", "undescribed", "unknown"]


@pytest.fixture(scope="module")
def apply_filter(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters")
    (directory / "clicks.csv").write_text("user,item\nu,a\nu,undescribed\n")
    (directory / "items.csv").write_text(
        "item,at,section,price\na,2020-01-01,old,1\na,2021-01-01,toys,9.99\n"
        "b,2020-01-01,7,0\nc,2020-01-01,true,-3\nd,2020-01-01,,\n"
    )
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    items = {"file": "items.csv", "column": "item", "time": "at"}
    items["attributes"] = {"section": "category", "price": "number"}
    config = Config.model_validate({"edges": {"click": {"file": "clicks.csv", **endpoints}}, "nodes": {"item": items}})
    graph = read_graph(config.with_file(directory / "agcn.yaml"))

    def get_passing_ids(conditions):
        predicate = compile_filter(Schema.from_config(config), TypeAdapter(Filter).validate_python(conditions))
        passed = predicate(graph, find_slots(graph, hash_node_ids("item", ITEMS)))
        return " ".join(np.array(ITEMS)[passed])

    return get_passing_ids


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, "a b c d undescribed unknown"),
        ({"section": "toys"}, "a"),
        ({"section": "old"}, ""),
        ({"section": [7, True]}, "b c"),
        ({"section": []}, ""),
        ({"section": None}, "d undescribed unknown"),
        ({"section": {"not": "toys"}}, "b c d undescribed unknown"),
        ({"section": {"not": None}}, "a b c"),
        ({"section": {"in": ["toys", "7"], "not": ["7"]}}, "a"),
        ({"price": 0}, "b"),
        ({"price": "9.99"}, "a"),
        ({"price": {"max": 9.99}}, "a b c"),
        ({"price": {"min": 9.99}}, "a"),
        ({"price": {"min": 0, "max": 1e300}}, "a b"),
        ({"price": {"min": -5}, "section": {"not": 7}}, "a c"),
    ],
)
def test_filter_passes_nodes_by_latest_attributes(apply_filter, conditions, expected):
    assert apply_filter(conditions) == expected


@pytest.mark.parametrize(
    ("conditions", "field"),
    [
        ({"colour": "red"}, "filter.colour"),
        ({"price": "cheap"}, "filter.price"),
        ({"price": {"not": 10**400}}, "filter.price.not"),
        ({"section": {"min": 1}}, "filter.section"),
    ],
)
def test_compile_filter_names_field_that_mismatches_schema(apply_filter, conditions, field):
    with pytest.raises(FieldError) as raised:
        apply_filter(conditions)
    assert raised.value.field == field


@pytest.mark.parametrize(
    "condition",
    [{"above": 3}, {"min": "low"}, {"max": float("nan")}, [["a"]], "x" * 2000, "\ud800", ["a"] * (MAX_VALUES + 1)],
    ids=range(7),
)
def test_malformed_condition_raises_one_error_at_its_attribute(apply_filter, condition):
    with pytest.raises(ValidationError) as raised:
        apply_filter({"section": condition})
    assert [error["loc"][0] for error in raised.value.errors()] == ["section"]
