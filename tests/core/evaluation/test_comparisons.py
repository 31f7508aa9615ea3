"""The best baseline, repeats, several models, whole lists, and an evaluation in a notebook."""

import json
import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import agcn
from agcn.testing.service_process import END, run_command
from agcn_core.errors import AgcnError
from agcn_core.evaluation.text_report import format_evaluation
from agcn_core.timestamps import DAY, MINUTE
from support.training_config import build_config


def test_own_history_sums_earlier_edges_decayed_by_age(tmp_path):
    log = {"user": [*"aaaab"], "item": [*"xxyzw"], "time": [END - DAY, END - 3 * DAY, END - 9 * DAY, END, END - DAY]}
    pairs = pa.table({"source": [*"aaaac"], "target": [*"xyzwx"], "at": [END] * 5})
    scores = agcn.score("s", pairs, config=build_config(tmp_path, log), model="own-history")["score"]
    assert scores.to_pylist() == pytest.approx([1 / 2 + 1 / 4, 1 / 10, 0, 0, 0])


def test_own_history_ignores_untimed_edges(tmp_path):
    config = build_config(tmp_path, {"user": ["a"], "item": ["x"]})
    scores = agcn.score("s", pa.table({"source": ["a"], "target": ["x"]}), config=config, model="own-history")
    assert scores["score"].to_pylist() == [0]


@pytest.fixture(scope="module")
def habit_config(tmp_path_factory):
    """Each of 40 users has one usual item, and takes a random one in a fifth of the events."""
    rng = np.random.default_rng(0)
    users = rng.integers(40, size=600)
    items = np.where(rng.random(600) < 0.8, users, rng.integers(40, size=600))
    log = {"user": users, "item": items, "time": END + MINUTE * np.arange(600)}
    return build_config(tmp_path_factory.mktemp("habits"), log, model="popularity", exclude_seen=False)


def test_evaluate_leads_with_own_history_and_splits_repeats(habit_config):
    result = agcn.evaluate("s", config=habit_config)
    assert format_evaluation(result).startswith("popularity is behind the best baseline, own-history: MRR ")
    repeats, new = (result.by_repeat[name] for name in ("repeats", "new"))
    assert repeats.cases + new.cases == result.overall.cases and repeats.cases > 3 * new.cases
    assert repeats.get_result("own-history").metrics["hit_rate"].value == 1
    assert new.get_result("own-history").metrics["hit_rate"].value == 0


def test_evaluation_converts_to_dataframes_and_renders_briefly(habit_config):
    result = agcn.evaluate("s", config=habit_config)
    frame = result.to_pandas().set_index(["subset", "scorer"])
    estimate = result.by_repeat["new"].get_result("jaccard").metrics["mrr"]
    assert frame.loc[("new", "jaccard"), ["mrr", "mrr_low", "mrr_high"]].tolist() == [*dict(estimate).values()]
    assert pl.DataFrame(result).shape == (len(frame), 15)
    assert len(repr(result)) < 1000 and "own-history" in repr(result)
    result = type(result).model_validate_json(result.model_dump_json().replace("popularity", "<script>"))
    assert "<td>&lt;script&gt;</td>" in result._repr_html_() and "<script>" not in result._repr_html_()


def test_evaluate_lists_covers_every_link_and_never_sees_its_label(habit_config, tmp_path):
    result = agcn.evaluate("s", config=habit_config, recommend=True, report=tmp_path / "report.html")
    assert (result.overall.cases, result.best_baseline) == (120, "own-history")
    hit_rates = {name: part.get_result("own-history").metrics["hit_rate"] for name, part in result.by_repeat.items()}
    assert hit_rates["repeats"].value > 0.95 and hit_rates["new"].value < 0.5
    popularity, own_history = map(result.overall.get_result, ("popularity", "own-history"))
    assert popularity.coverage < own_history.coverage <= 1 and 4 < popularity.novelty < own_history.novelty < 6
    assert "Coverage" in format_evaluation(result) and "Novelty" in (tmp_path / "report.html").read_text()
    assert not habit_config.resolve_path(".agcn").exists()


def test_evaluate_lists_rejects_pairs_and_untimed_logs(habit_config, tmp_path):
    with pytest.raises(AgcnError, match="takes no --pairs"):
        agcn.evaluate("s", "pairs.csv", config=habit_config, recommend=True)
    with pytest.raises(AgcnError, match="need times"):
        agcn.evaluate("s", config=build_config(tmp_path, {"user": [1], "item": [2]}, model="swing"), recommend=True)


def test_evaluate_command_compares_every_model_and_score_refuses_two(shop):
    shutil.copytree(shop / "models/feed", shop / "other")
    options = "--model", "other", "--model", "passthrough", "--model", "models/feed"
    results = json.loads(run_command(shop, "evaluate", "feed", "--json", *options).stdout)["overall"]["results"]
    assert [result["scorer"].partition("@")[0] for result in results[:3]] == ["other", "passthrough", "feed"]
    assert results[2]["lead"]["mrr"] == {"value": 0, "low": 0, "high": 0}
    assert "takes one --model" in run_command(shop, "score", "feed", "p.csv", "-o", "s.csv", *options).stderr
