"""An experiment through the real commands and two replicas of the service."""

import csv

from agcn.demo.dataset import Shop
from agcn.demo.traffic import simulate_traffic
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import ServiceProcess, run_command, update_config

BUCKETS = {
    "current": {"model": "passthrough", "weight": 0.5},
    "agcn": {"model": "models/feed", "weight": 0.5},
    "next": {"model": "popularity", "shadow": True, "sample": 0.5},
}
VISIT_COUNT = 1000


def test_experiment_traffic_yields_report_and_training_pairs(shop, redis_server):
    experiment = {"scenario": "feed", "control": "current", "buckets": BUCKETS}
    update_config(shop, store={"url": redis_server.url}, experiments={"simulated-feed": experiment})
    assert run_command(shop, "load").returncode == 0
    with ServiceProcess(shop) as first, ServiceProcess(shop) as second:

        def get_report(service=first):
            return service.http.get("/v1/experiments/simulated-feed").json()

        simulate_traffic(first.url, Shop(0, users=500, items=150), VISIT_COUNT, None)
        request = {"scenario": "feed", "source": "u1", "candidates": ["i1", "i2", "i3"]}
        assert len({service.post("rerank", **request)["bucket"] for service in (first, second)}) == 1
        forced_id = first.post("score", **request, bucket="agcn")["request_id"]
        second.post("impressions", request_id=forced_id, items=["i3", "i1"])
        second.post("events", events=[{"edge": "click", "source": "u1", "target": "i1", "request_id": forced_id}] * 2)
        wait_until(lambda: get_report() == get_report(second) == get_report())

        report = get_report()
        totals = {
            name: sum(bucket[name] for bucket in report["buckets"].values())
            for name in ("requests", "impressions", "clicks")
        }
        assert (totals["requests"], totals["impressions"]) == (VISIT_COUNT + 2, 5 * VISIT_COUNT)
        assert [report["forced"]["agcn"][name] for name in totals] == [1, 2, 1]
        assert 0.3 * VISIT_COUNT < report["shadows"]["next"]["requests"] < 0.7 * VISIT_COUNT
        assert report["buckets"]["agcn"]["lift"]["low"] < report["buckets"]["agcn"]["lift"]["high"]
        assert (
            sum(service.get_metric("agcn_requests_total", scenario="feed") for service in (first, second))
            == VISIT_COUNT + 3
        )

        for invalid_fields in ({"bucket": "unknown-name"}, {"scenario": "unknown-name"}):
            assert first.http.post("/v1/rerank", json=request | invalid_fields).is_client_error
        assert first.http.get("/v1/experiments/unknown-name").status_code == 404
        assert "unknown-name" not in first.http.get("/metrics").text

        update_config(
            shop, experiments={"simulated-feed": {"buckets": {"current": {"weight": 0}, "agcn": {"weight": 1}}}}
        )
        wait_until(lambda: get_report()["phase"] == 2)
        assert get_report()["other_phases"][0]["buckets"] == report["buckets"]

    text = run_command(shop, "experiment", "simulated-feed").stdout
    assert "SIMULATED" in text and report["verdict"] in text
    assert run_command(shop, "events", "export", "--pairs", "feed", "-o", "shown.csv").returncode == 0
    labels = [int(row["label"]) for row in csv.DictReader((shop / "shown.csv").read_text().splitlines())]
    assert (len(labels), sum(labels)) == (5 * VISIT_COUNT + 2, totals["clicks"] + 1)


def test_score_succeeds_while_impression_log_writes_fail(shop, redis_server):
    update_config(shop, store={"url": redis_server.url})
    assert run_command(shop, "load").returncode == 0
    with ServiceProcess(shop) as service:
        redis_server.client.config_set("maxmemory", 1)
        assert service.post("score", scenario="feed", source="u1", candidates=["i1"])["degraded"] is None
        wait_until(lambda: service.get_metric("agcn_impression_log_failures_total") > 0)
