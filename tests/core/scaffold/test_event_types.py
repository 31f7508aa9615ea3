"""Generating a configuration for a log that has several event types."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from agcn_core.config.loader import load_config
from agcn_core.graph.schema import Schema
from agcn_core.scaffold.config_generator import generate_config
from agcn_core.tables.graph_reader import read_edges


def generate_and_count(tmp_path, file, *columns, **options):
    """Return the generated configuration, and the number of edges that it reads for each type."""
    config_file = tmp_path / "agcn.yaml"
    config_file.write_text(generate_config(tmp_path / file, *columns, config_file, **options).text, encoding="utf-8")
    config = load_config(config_file)
    counts = Counter()
    for batch in read_edges(config):
        counts[batch.edge_type] += len(batch.time)
    return config, {name: counts[Schema.from_config(config).get_edge_type_index(name)] for name in config.edges}


def test_each_event_type_becomes_an_edge_type(tmp_path, caplog):
    events = ["view"] * 6 + ["Add to Cart"] * 3 + ["buy"] * 2 + ["remove_from_cart"]
    rows = "".join(f"u{index % 3},i{index},{event}\n" for index, event in enumerate(events))
    (tmp_path / "log.csv").write_text(f"user,item,what\n{rows}")
    config, counts = generate_and_count(tmp_path, "log.csv", "user", "item", None)
    assert counts == {"view": 6, "add_to_cart": 3, "buy": 2, "remove_from_cart": 1}
    assert config.scenarios["feed"].edge_weights == {"view": 1, "add_to_cart": 3, "buy": 10}
    assert not caplog.messages


def test_nested_export_gives_edge_types_only_for_events_with_items(tmp_path):
    item_counts = [("page_view", 0), ("view_item", 1), ("view_item", 1), ("purchase", 3)] * 3
    records = [
        {
            "event_name": event,
            "event_timestamp": str(1_704_888_000_000_000 + index * 1_000_000),
            "user_pseudo_id": f"{index % 2}.10",
            "device": {"category": "mobile"},
            "items": [{"item_id": f"i{number}", "price": number + 0.5} for number in range(item_count)],
        }
        for index, (event, item_count) in enumerate(item_counts)
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    config, counts = generate_and_count(tmp_path, "log.jsonl", "user_pseudo_id", "items.item_id", "event_timestamp")
    assert counts == {"purchase": 9, "view_item": 6}
    assert config.edges["purchase"].attributes == {"items.price": "number"}


def test_event_types_are_found_in_partition_directories(tmp_path):
    for event, items in {"buy": ["a"], "click": ["a", "b"]}.items():
        (directory := tmp_path / f"log/event={event}").mkdir(parents=True)
        pq.write_table(pa.table({"user": ["u1"] * len(items), "item": items}), directory / "part-0.parquet")
    (tmp_path / "log/_SUCCESS").touch()
    assert generate_and_count(tmp_path, "log", "user", "item", None)[1] == {"click": 2, "buy": 1}


def test_event_option_names_a_column_of_codes(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,code\nu1,a,1\nu1,b,1\nu2,a,2\n")
    assert generate_and_count(tmp_path, "log.csv", "user", "item", None, event="code")[1] == {"code_1": 2, "code_2": 1}


def test_order_status_is_not_an_event_type(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,Financial Status\nu1,a,paid\nu1,b,\nu2,a,refunded\nu3,c,paid\n")
    assert generate_and_count(tmp_path, "log.csv", "user", "item", None)[1] == {"click": 4}
