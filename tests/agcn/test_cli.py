import csv
import json
import subprocess
import sys
from typing import get_args

import pandas as pd
import pytest

import agcn
from agcn.cli import common
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from agcn_core.config.model import Variant
from agcn_core.timestamps import format_time


def test_init_train_serve_and_export_work_end_to_end(trained_shop, tmp_path):
    first_lines = (trained_shop / "clicks.csv").read_text().splitlines(keepends=True)[:1500]
    (tmp_path / "log.csv").write_text("".join(first_lines))
    initialised = run_command(tmp_path, "init", "log.csv", "--user", "user", "--item", "item", "--time", "time")
    assert initialised.returncode == 0
    assert "exists already" in run_command(tmp_path, "init", "log.csv", "--user", "user", "--item", "item").stderr
    trained = run_command(tmp_path, "train", "feed", env={"AGCN_SCENARIOS__FEED__TRAINING__EPOCHS": "1"})
    assert (trained.returncode, trained.stderr) == (0, "")  # There is no progress bar without a terminal.
    with ServiceProcess(tmp_path) as service:
        request = {"source": "u1", "candidates": ["i1", "i2"], "budget_ms": 20_000}
        assert service.post("score", scenario="feed", **request)["model"].startswith("feed@")
        # `similar` was never trained, and must not prevent serving the other scenarios.
        assert service.post("score", scenario="similar", **request)["degraded"] == "model"
        service.post("events", events=[{"edge": "click", "source": "u1", "target": "new", "time": END}])
        assert run_command(tmp_path, "events", "export", "--edge", "click", "-o", "events.csv").returncode == 0
    assert pd.read_csv(tmp_path / "events.csv")[["user", "item"]].values.tolist() == [["u1", "new"]]


def test_score_preserves_rows_and_order(shop):
    rows = [
        ["note", "source", "target", "at"],
        ["a, b", "u1", "i2", format_time(END)],
        ["", "", "i1", format_time(END)],
        ["c", "007", "NA", format_time(END - 1)],
    ]
    with (shop / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert run_command(shop, "score", "feed", "pairs.csv", "-o", "out.csv", "--model", "popularity").returncode == 0
    output_rows = list(csv.reader((shop / "out.csv").read_text().splitlines()))
    assert [row[:-1] for row in output_rows] == rows
    assert (output_rows[0][-1], float(output_rows[1][-1]) > 0, output_rows[2][-1], float(output_rows[3][-1])) == (
        "score",
        True,
        "",
        0,
    )


@pytest.mark.parametrize(
    ("change", "command", "cause"),
    [
        ({"edges": {"click": {"time": "when"}}}, ["load"], 'no column "when"'),
        ({"edges": {"click": {"time": "device"}}}, ["train", "feed"], "device"),
        ({"scenarios": {"feed": {"budget": 5}}}, ["serve", "--port", "0"], 'the nearest is "budget_ms"'),
        ({"device": "cuda"}, ["train", "feed", "--until", "soon"], "neither ISO 8601"),
        ({}, ["train", "fed"], 'no scenario "fed"'),
        ({}, ["train", "friends", "-o", "out"], "needs labelled pairs"),
        ({}, ["score", "feed", "absent.csv", "-o", "out.csv"], "absent.csv"),
    ],
)
def test_command_failure_prints_one_line_with_cause(shop, change, command, cause):
    update_config(shop, **change)
    original_manifest = (shop / "models/feed/model.json").read_text()
    result = run_command(shop, *command)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert cause in result.stderr
    assert (shop / "models/feed/model.json").read_text() == original_manifest


def test_missing_train_extra_allows_serve_and_prints_install_command(shop):
    import_blocker = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    def find_spec(name, *args):
        absent = name in ("torch", "onnx", "scipy", "sklearn", "matplotlib", "pandas")
        return None if absent else PathFinder.find_spec(name, *args)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
    command = [sys.executable, "-c", f"{import_blocker}from agcn.cli import main; main()"]
    with ServiceProcess(shop, command=[*command, "serve"]) as service:
        assert service.post("score", scenario="feed", source="u1", candidates=["i1"])["degraded"] is None
    result = subprocess.run([*command, "train", "feed"], cwd=shop, capture_output=True, text=True)
    assert 'pip install ".[train]"' in result.stderr


def test_cli_import_loads_no_heavy_module():
    program = "import sys, agcn.cli; print(*sorted({'numpy', 'pydantic', 'duckdb'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


def test_bench_times_each_stage(shop):
    lines = run_command(shop, "bench", "feed", "--requests", 3).stdout.splitlines()
    rows = [line.split() for line in lines if line.startswith("cpu")]
    assert [row[1] for row in rows] == ["10", "100", "1000"]
    assert all(float(value) > 0 for row in rows for value in row[2:])
    [throughputs] = [line.split()[2:] for line in lines if line.startswith("on cpu")]
    assert len(throughputs) == 3 and all(int(value.replace(",", "")) > 0 for value in throughputs)


def test_api_score_accepts_dataframes(shop):
    clicks, config = pd.read_csv(shop / "clicks.csv"), shop / "agcn.yaml"
    pairs = pd.DataFrame({"source": ["u1", "u2"], "target": ["i1", "i2"]})
    from_file = agcn.score("feed", pairs, config=config)
    assert agcn.score("feed", pairs, config=config, edges={"click": clicks}) == from_file
    assert agcn.score("feed", pairs, config=config, edges={"click": clicks[:3000]}) != from_file


def test_variant_option_offers_every_variant():
    assert [variant.value for variant in common.Variant] == list(get_args(Variant))


def test_evaluate_trains_requested_variants(shop):
    update_config(shop, scenarios={"feed": {"training": {"samples": 200}}})
    result = run_command(shop, "evaluate", "feed", "--variant", "seal", "--json")
    assert '"seal"' in result.stdout and json.loads(result.stdout)["scenario"] == "feed", result.stderr
