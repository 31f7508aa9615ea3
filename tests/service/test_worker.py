"""Writes, reloads and faults, on a real service with two workers and a real Redis."""

import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import agcn
from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from agcn_core.timestamps import DAY, get_wall_time

ITEMS = [f"i{n}" for n in range(1, 101)]
CLOSE_CONNECTION = {"Connection": "close"}  # So that requests spread over the workers.


@pytest.fixture(scope="module")
def server():
    with run_redis_server("--appendonly", "yes") as server:
        yield server


@pytest.fixture(scope="module")
def service(trained_shop, tmp_path_factory, server):
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("workers") / "shop")
    agcn.load(config=update_config(directory, store={"url": server.url}))
    with ServiceProcess(directory, "--workers", 2) as service:
        service.http.headers.update(CLOSE_CONNECTION)
        wait_until(lambda: service.read_log().count("Worker ready") == 2, 120)
        yield service


def rerank_items(service, source="u1", **body):
    """Return the ids and the whole response of a rerank request, by default for ITEMS."""
    response = service.post("rerank", **{"scenario": "feed", "source": source, "candidates": ITEMS} | body)
    return [item["id"] for item in response["items"]], response


def make_click(source, target, **fields):
    return {"edge": "click", "source": source, "target": target} | fields


def holds_repeatedly(condition, repeat_count=12):
    """Evaluate `condition` often enough for its requests to reach both workers."""
    return all(condition() for _ in range(repeat_count))


def test_event_is_visible_to_the_next_request_of_its_source(service):
    for item in ITEMS[:12]:
        assert item in rerank_items(service, "active-user", exclude_seen=True)[0]
        assert service.post("events", events=[make_click("active-user", item)]) == {"accepted": 1, "duplicates": 0}
        assert item not in rerank_items(service, "active-user", exclude_seen=True)[0]


def test_event_is_visible_to_other_sources_within_the_staleness_bound(service):
    def get_score():
        return service.post("score", scenario="friends", source="left", candidates=["right"])["scores"][0]

    service.post("events", events=[make_click("left", "rare")])
    assert holds_repeatedly(lambda: get_score() == 0)
    service.post("events", events=[make_click("right", "rare")])
    time.sleep(0.4)
    assert holds_repeatedly(lambda: get_score() > 0)


def test_events_deduplicate_a_retry_and_reject_an_invalid_batch(service):
    event = make_click("retrying", "i1", id="once")
    assert [service.post("events", events=[event])["duplicates"] for _ in range(2)] == [0, 1]
    for invalid_fields, field in [
        ({"edge": "buy"}, "edge"),
        ({"time": get_wall_time() + DAY}, "time"),
        ({"target": None}, "target"),
    ]:
        response = service.http.post(
            "/v1/events", json={"events": [make_click("retrying", "i2"), make_click("retrying", "i3") | invalid_fields]}
        )
        assert (response.status_code, response.json()["field"]) == (422, f"events.1.{field}")
    assert set(ITEMS) - set(rerank_items(service, "retrying", exclude_seen=True)[0]) == {"i1"}


def test_exclude_seen_covers_the_history_beyond_the_cap(service):
    service.post("events", events=[make_click("busy", f"old{n}", time=END - n) for n in range(400)])
    assert rerank_items(service, "busy", candidates=[f"old{n}" for n in range(401)], exclude_seen=["click"])[0] == [
        "old400"
    ]
    similar_request = {"scenario": "similar", "user": "busy", "candidates": ["old399", "i2"], "exclude_seen": True}
    assert rerank_items(service, "i1", **similar_request)[0] == ["i2"]


def test_rerank_omits_a_hidden_item_after_a_load_and_in_an_outage(service, server):
    assert holds_repeatedly(lambda: "i5" in rerank_items(service)[0])
    service.post("nodes", nodes=[{"type": "item", "id": name, "hidden": True} for name in ("i5", "never-fetched")])
    assert holds_repeatedly(lambda: "i5" not in rerank_items(service)[0])
    agcn.load(config=service.directory / "agcn.yaml")
    time.sleep(0.4)
    assert holds_repeatedly(lambda: "i5" not in rerank_items(service)[0])
    with server.freeze():
        for _ in range(6):
            ids, response = rerank_items(service, candidates=["i5", "never-fetched", "i6"], budget_ms=50)
            assert (ids, response["degraded"]) == (["i6"], "store")
    wait_until(lambda: holds_repeatedly(lambda: rerank_items(service)[1]["degraded"] is None))
    service.post("nodes", nodes=[{"type": "item", "id": "i5", "hidden": False}])
    assert holds_repeatedly(lambda: "i5" in rerank_items(service)[0])


def test_delete_user_gives_the_scores_of_an_unknown_user(service):
    def get_scores(source):
        return service.post("score", scenario="feed", source=source, candidates=ITEMS, at=END + DAY)["scores"]

    service.post("events", events=[make_click("a/b c", "i9", time=END)])
    assert get_scores("a/b c") != get_scores("unknown-user")
    assert service.http.delete("/v1/nodes/user/a%2Fb%20c").status_code == 204
    assert get_scores("a/b c") == pytest.approx(get_scores("unknown-user"), rel=1e-5)
    assert service.http.delete("/v1/nodes/robot/1").json()["field"] == "type"


def test_rerank_returns_a_fallback_when_the_budget_is_too_short(service):
    initial_count = service.get_metric("agcn_degraded_total", reason="deadline")
    assert holds_repeatedly(lambda: rerank_items(service)[1]["degraded"] is None)
    ids, response = rerank_items(service, budget_ms=0.001)
    assert (sorted(ids), response["degraded"], response["model"]) == (sorted(ITEMS), "deadline", "popularity")
    wait_until(lambda: service.get_metric("agcn_degraded_total", reason="deadline") == initial_count + 1)


def test_store_outage_degrades_scoring_and_rejects_writes(service, server):
    service.post("events", events=[make_click("outage-user", "i1")])
    server.kill()
    ids, response = rerank_items(service, candidates=["uncached", *ITEMS])
    assert (len(ids), response["degraded"], response["model"]) == (101, "store", "trending")
    assert service.http.post("/v1/events", json={"events": [make_click("outage-user", "i2")]}).status_code == 503
    assert service.http.get("/readyz").status_code == 200
    server.start()
    wait_until(lambda: holds_repeatedly(lambda: rerank_items(service)[1]["degraded"] is None))
    assert set(ITEMS) - set(rerank_items(service, "outage-user", exclude_seen=True)[0]) == {"i1"}


def test_reload_applies_a_valid_model_and_rejects_a_corrupt_one(service):
    def get_model():
        return rerank_items(service)[1]["model"]

    initial_model = get_model()
    model_directory = service.directory / "models/feed"
    shutil.copytree(model_directory, service.directory / "models/next")
    update_config(service.directory, scenarios={"feed": {"model": "models/next"}})
    wait_until(lambda: holds_repeatedly(lambda: get_model() == initial_model.replace("feed", "next")))
    (model_directory / "versions/1/model.onnx").write_bytes(b"broken")
    update_config(service.directory, scenarios={"feed": {"model": "models/feed"}})
    wait_until(lambda: service.get_metric("agcn_reloads_total", result="refused") >= 2)
    assert holds_repeatedly(lambda: get_model().startswith("next@"))
    assert "model.onnx is missing or damaged" in service.read_log()
    shutil.copy(service.directory / "models/next/model.onnx", model_directory / "versions/1")
    wait_until(lambda: holds_repeatedly(lambda: get_model() == initial_model))
    assert all(json.loads(line)["message"] for line in service.read_log().splitlines())


def test_killed_worker_is_replaced_once_a_worker_can_start(service):
    network_path = service.directory / "models/feed/versions/1/model.onnx"
    children = psutil.Process(service.process.pid).children()
    content = network_path.read_bytes()
    network_path.write_bytes(b"broken")
    next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
    wait_until(lambda: "A worker cannot start" in service.read_log(), 120)
    assert holds_repeatedly(lambda: rerank_items(service)[1]["degraded"] is None)
    network_path.write_bytes(content)
    wait_until(lambda: service.read_log().count("Worker ready") == 3, 120)


def test_sigterm_completes_a_request_in_flight_and_leaves_no_process(shop):
    body = json.dumps({"scenario": "feed", "source": "u1", "candidates": ITEMS}).encode()
    with ServiceProcess(shop) as service, socket.create_connection(("127.0.0.1", service.port)) as client:
        processes = [
            process for process in psutil.process_iter(["cwd"]) if (process.info["cwd"] or "").startswith(str(shop))
        ]
        client.sendall(b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        service.http.get("/healthz")
        os.kill(service.process.pid, signal.SIGTERM)
        time.sleep(0.5)
        client.sendall(body)
        with client.makefile("rb") as stream:
            assert b'"degraded":null' in stream.read()
        assert service.process.wait(30) == 0
    assert len(processes) > 1  # The service, and its embedded store.
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in processes))


def test_overload_returns_fallback_scores(service):
    def send_request(_):
        return service.post("score", scenario="feed", source="u1", candidates=ITEMS * 30, budget_ms=10)

    with ThreadPoolExecutor(24) as pool:
        responses = list(pool.map(send_request, range(200)))
    assert {len(response["scores"]) for response in responses} == {3000}
    assert "overload" in {response["degraded"] for response in responses}


def test_serve_fails_when_the_store_does_not_match_the_config(service, tmp_path):
    directory = shutil.copytree(service.directory, tmp_path / "other")
    update_config(directory, store={"cap": 64})
    completed = run_command(directory, "serve", "--port", 0)
    assert completed.returncode == 1
    assert completed.stderr.splitlines()[-1].startswith("Error: The graph in the store does not fit")
