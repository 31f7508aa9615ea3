"""Training on several edge types, and on a search query."""

import numpy as np
import pyarrow as pa
import pytest

import agcn
from agcn.testing.service_process import END
from agcn_core.config.loader import parse_config
from agcn_core.evaluation.text_report import format_evaluation
from agcn_core.tables.writer import write_table
from agcn_core.timestamps import DAY

ENDPOINTS = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}


def build_shop_config(directory, edge_weights):
    """Items 0 to 9 get three quarters of 3,000 clicks, and items 10 to 19 nine tenths of 600 purchases."""
    rng = np.random.default_rng(0)
    edges = {}
    for name, count, second_half_share in (("click", 3000, 0.25), ("buy", 600, 0.9)):
        items = rng.integers(10, size=count) + 10 * (rng.random(count) < second_half_share)
        log = {"user": rng.integers(400, size=count), "item": items, "time": END - rng.integers(30 * DAY, size=count)}
        write_table(pa.table(log), directory / f"{name}.parquet")
        edges[name] = {"file": f"{name}.parquet", **ENDPOINTS, "time": "time"}
    scenario = {"task": "u2i", "model": "model", "edge_weights": edge_weights, "training": {"samples": 2000}}
    return parse_config({"edges": edges, "scenarios": {"s": scenario}, "device": "cpu"}, directory / "agcn.yaml")


@pytest.mark.parametrize(("buy_weight", "better_type"), [(1, "click"), (10, "buy")])
@pytest.mark.usefixtures("quick_export")
def test_edge_weights_decide_between_clicked_and_bought_items(tmp_path, buy_weight, better_type):
    config = build_shop_config(tmp_path, {"click": 1, "buy": buy_weight})
    agcn.train("s", config=config, until=END - 6 * DAY)
    sources, targets = np.divmod(np.arange(50 * 20), 20)
    pairs = pa.table({"source": sources, "target": targets, "at": np.full(len(sources), END - 6 * DAY)})
    scores = agcn.score("s", pairs, config=config)["score"].to_numpy()
    expected_ratio = (750 + 540 * buy_weight) / (2250 + 60 * buy_weight)  # 0.56 and 2.2.
    ratio = scores[targets >= 10].mean() / scores[targets < 10].mean()
    assert np.log(ratio) / np.log(expected_ratio) == pytest.approx(1, abs=0.6)  # A short training shrinks it towards 1.
    evaluation = agcn.evaluate("s", config=config)
    mrr_by_type = {name: part.results[0].metrics["mrr"].value for name, part in evaluation.by_edge.items()}
    assert max(mrr_by_type, key=mrr_by_type.get) == better_type and len(mrr_by_type) == 2
    assert sum(part.cases for part in evaluation.by_edge.values()) == evaluation.overall.cases
    assert "MRR by edge type" in format_evaluation(evaluation)


@pytest.mark.usefixtures("quick_export")
def test_model_trained_on_the_log_matches_an_unseen_query_with_an_unseen_title(tmp_path):
    rng = np.random.default_rng(0)
    items = rng.integers(200, size=2000)
    log = {"user": rng.integers(500, size=2000), "item": items, "time": END - rng.integers(30 * DAY, size=2000)}
    write_table(pa.table(log | {"query": [f"cheap word{item}" for item in items]}), tmp_path / "log.parquet")
    write_table(
        pa.table({"item": range(220), "title": [f"Word{n} used" for n in range(220)]}), tmp_path / "items.parquet"
    )
    sections = {
        "edges": {"click": {"file": "log.parquet", **ENDPOINTS, "time": "time", "attributes": {"query": "text"}}},
        "nodes": {"item": {"file": "items.parquet", "column": "item", "attributes": {"title": "text"}}},
        "scenarios": {"s": {"task": "u2i", "model": "model", "context": ["query"], "training": {"samples": 1200}}},
    }
    config = parse_config(sections | {"device": "cpu"}, tmp_path / "agcn.yaml")
    agcn.train("s", config=config)
    asked, targets = np.divmod(np.arange(400), 20)
    pairs = pa.table({"source": ["1"] * 400, "target": 200 + targets, "query": [f"WORD{200 + n}" for n in asked]})
    assert agcn.score("s", pairs, config=config)["score"].to_numpy().reshape(20, 20).argmax(1).tolist() == [*range(20)]
