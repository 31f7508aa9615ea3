"""The gate, switches between versions, retraining and drift, through the commands and a running service."""

import json
import signal
import subprocess
import time

import pyarrow.dataset as ds
import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import AGCN_COMMAND, END, ServiceProcess, run_command, update_config
from agcn_core.errors import AgcnError
from agcn_core.model.directory import read_manifest
from agcn_core.timestamps import DAY, MINUTE

ITEMS = [f"i{number}" for number in range(1, 51)]


def list_states(shop):
    return [(entry.gate, entry.live) for entry in agcn.list_models("feed", config=shop / "agcn.yaml")]


def wait_for_model(service, name):
    def is_served_everywhere():
        # Each request has its own connection, so that both workers get some.
        requests = [
            {"scenario": "feed", "source": "u1", "candidates": ["i1"]} | extra for extra in ({}, {"bucket": "b"})
        ]
        responses = [
            service.http.post("/v1/score", json=body, headers={"Connection": "close"}) for body in requests * 8
        ]
        assert all(response.json()["degraded"] is None for response in responses)
        return {response.json()["model"] for response in responses} == {name}

    wait_until(is_served_everywhere, 60)


@pytest.mark.usefixtures("quick_export")
def test_broken_training_is_kept_and_served_only_on_request(shop):
    broken = {"training": {"learning_rate": 1, "samples": 1000}}
    buckets = {"a": {"model": "passthrough", "weight": 1}, "b": {"model": "./models/feed", "weight": 0}}
    experiments = {"trial": {"scenario": "feed", "buckets": buckets, "coverage": 0}}
    config = update_config(shop, scenarios={"feed": broken}, experiments=experiments)
    with pytest.raises(AgcnError, match=r"(?s)Version 2 .* failed the gate.*MRR.*clearly worse than the live model"):
        agcn.train("feed", config=config)
    assert list_states(shop) == [("passed", True), ("failed", False)]
    first, second = agcn.list_models("feed", config=config)
    assert second.metrics["mrr"] < second.baseline_metrics["mrr"] < first.metrics["mrr"]
    with ServiceProcess(shop, "--workers", 2) as service, agcn.Client(service.url) as client:
        assert client.list_models().scenarios["feed"].model_dump() == {
            "model": first.model,
            "versions": [first.model_dump(), second.model_dump()],
        }
        assert run_command(shop, "promote", "feed", 2).stdout == f"Version 2 ({second.model}) is live.\n"
        wait_for_model(service, second.model)
        assert "Version 1" in run_command(shop, "rollback", "feed").stdout
        wait_for_model(service, first.model)
        assert service.get_metric("agcn_reloads_total", result="refused") == 0
    with pytest.raises(AgcnError, match="failed the gate"):
        agcn.train("feed", config=config, seed=1)
    assert agcn.train("feed", config=config, force=True) == shop / "models/feed"
    assert list_states(shop) == [("passed", False), ("failed", False), ("failed", False), ("failed", True)]
    assert agcn.rollback("feed", config=config).version == 1
    listed = json.loads(run_command(shop, "models", "feed", "--json").stdout)
    assert [entry["live"] for entry in listed] == [True, False, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda config: agcn.promote("feed", 7, config=config), 'no version "7"; it has 1'),
        (lambda config: agcn.rollback("feed", config=config), "no version that was live before"),
        (lambda config: agcn.list_models("friends", config=config), "built-in scorer"),
        (lambda config: agcn.promote("feed", 1, config=config, model=config.parent / "models/similar"), "for i2i"),
        (lambda config: agcn.promote("feed", 1, config=config, model=config.parent / "absent"), "holds no model"),
        (lambda config: agcn.retrain("friends", config=config), "cannot be retrained"),
    ],
)
def test_version_commands_name_the_cause_of_a_refusal(shop, call, message):
    with pytest.raises(AgcnError, match=message):
        call(shop / "agcn.yaml")


def build_clicks(start, count):
    return [
        {"edge": "click", "source": f"u{1 + n % 300}", "target": ITEMS[n % 50], "time": END + n * MINUTE}
        for n in range(start, start + count)
    ]


@pytest.mark.usefixtures("quick_export")
def test_retrain_learns_from_received_events_and_reports_drift(shop):
    config = update_config(shop, scenarios={"feed": {"training": {"epochs": 2}}})
    with ServiceProcess(shop) as service, agcn.Client(service.url) as client:

        def get_distance(quantity):
            return service.get_metric("agcn_drift_distance", scenario="feed", quantity=quantity)

        def send_requests(prefix):
            for number in range(1, 31):
                client.rerank("feed", f"{prefix}{number * 7 % 500}", ITEMS[:30], top_k=30)
            time.sleep(0.2)

        wait_until(lambda: send_requests("unknown") or get_distance("source_degree") > 0.8, 60)
        assert service.get_metric("agcn_catalogue_coverage_ratio", scenario="feed") == pytest.approx(30 / 150)
        client.send_events(build_clicks(0, 1500))
        agcn.retrain("feed", config=config)
        manifest = read_manifest(shop / "models/feed")
        assert manifest.trained_until > END + DAY // 2
        wait_until(lambda: client.list_models().scenarios["feed"].model == f"feed@{manifest.version}")
        trained_at = service.get_metric("agcn_model_trained_timestamp_seconds", scenario="feed")
        assert trained_at == manifest.trained_at / 1000
        wait_until(lambda: send_requests("u") or 0 < get_distance("source_degree") < 0.6, 60)
    assert agcn.load(config=config).replayed == 0


def test_retrain_leaves_a_model_of_pairs_until_there_are_enough_impressions(shop):
    manifest_file = shop / "models/feed/model.json"
    manifest_file.write_text(json.dumps(json.loads(manifest_file.read_text()) | {"is_trained_on_pairs": True}))
    with pytest.raises(AgcnError, match="The impression log has 0 clicks"):
        agcn.retrain("feed", config=shop / "agcn.yaml")


def test_retrain_loop_loses_no_event_of_a_burst_beyond_the_log(shop):
    scenarios = {"feed": {"model": "popularity"}, "similar": None}
    config = update_config(shop, scenarios=scenarios, store={"log_entries": 50})
    command = [*AGCN_COMMAND, "retrain", "--every", "1s"]
    with (
        ServiceProcess(shop) as service,
        subprocess.Popen(command, cwd=shop, stdout=subprocess.PIPE, text=True) as loop,
    ):
        try:
            assert loop.stdout.readline() == "Archived 0 events.\n"
            edge_count = int(loop.stdout.readline().split()[-2].replace(",", ""))
            for start in range(0, 900, 300):
                service.post("events", events=build_clicks(start, 300))
                time.sleep(0.7)
            wait_until(lambda: f"{edge_count + 900:,} edges" in loop.stdout.readline(), 120)
        finally:
            loop.terminate()
        assert loop.wait(60) == 128 + signal.SIGTERM
        wait_until(lambda: service.get_metric("agcn_event_log_entries") == 50)
    assert ds.dataset(shop / "event-archive").count_rows() == 900
    assert agcn.load(config=config).edges == edge_count + 900
    assert "must be a positive number" in run_command(shop, "retrain", "--every", "daily").stderr
