"""The service with an engine: its scores, its freshness under load and events, and its failures."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pytest

import agcn
from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from agcn_service.cache.graph_cache import MAX_STALENESS_SECONDS
from support.gpus import BACKEND_NAMES

ITEMS = [f"i{n}" for n in range(1, 160)]  # The last ones are unknown.
AT = END + 1000


@pytest.fixture(scope="module", params=BACKEND_NAMES)
def service(request, trained_shop, tmp_path_factory):
    """Two workers and an engine. The tests share them, and change the graph, in the order of this file."""
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("engine") / "shop")
    with run_redis_server() as server:
        engine = {"backend": request.param, "memory_mb": 512}
        agcn.load(config=update_config(directory, store={"url": server.url}, device="cuda", engine=engine))
        with ServiceProcess(directory, "--workers", 2) as process:
            wait_until(lambda: process.get_metric("agcn_workers") == 2 and is_engine_up(process), timeout_seconds=200)
            yield process


@pytest.fixture(scope="module")
def cpu_service(service):
    with ServiceProcess(service.directory, env={"AGCN_DEVICE": "cpu"}) as process:
        yield process


def is_engine_up(service):
    return service.get_metric("agcn_engine_up") == 1


def find_engine(service):
    [engine] = [
        child for child in psutil.Process(service.process.pid).children() if "agcn_service.engine" in child.cmdline()
    ]
    return engine


def score_items(service, source, candidates=ITEMS, scenario="feed"):
    response = service.post("score", scenario=scenario, source=source, candidates=candidates)
    assert response["degraded"] is None
    return response["scores"]


def wait_for_engine_jobs(service, expected_count):
    wait_until(lambda: service.get_metric("agcn_engine_jobs_total") >= expected_count)


def test_concurrent_requests_get_the_scores_of_the_files(service):
    rng = np.random.default_rng(0)
    requests = [
        (f"{prefix}{n}", rng.choice(ITEMS, size).tolist(), scenario)
        for n, size in enumerate([700, *rng.integers(1, 200, 40)], 1)
        for scenario, prefix in (("feed", "u"), ("similar", "i"))
    ]
    with ThreadPoolExecutor(16) as pool:
        scores = list(pool.map(lambda request: score_items(service, *request), requests))
    for offset, scenario in enumerate(("feed", "similar")):
        pairs = [(source, target) for source, targets, _ in requests[offset::2] for target in targets]
        table = pa.table(list(zip(*pairs, strict=True)), ["source", "target"])
        expected = agcn.score(scenario, table, config=service.directory / "agcn.yaml")["score"]
        np.testing.assert_allclose(np.concatenate(scores[offset::2]), expected, rtol=4e-4)
    wait_for_engine_jobs(service, len(requests))


def test_recommend_returns_the_best_of_the_whole_catalogue(service, cpu_service):
    for user in ("u1", "u2", "u3"):
        scores = np.array(score_items(cpu_service, user, ITEMS[:150]))
        # So many exclusions leave only items that retrieval ranks low.
        best_items = [ITEMS[index] for index in np.argsort(-scores)]
        response = service.post(
            "recommend", scenario="feed", source=user, top_k=3, exclude_seen=False, exclude=best_items[:2]
        )
        assert [item["id"] for item in response["items"]] == best_items[2:5]


def test_visitors_filters_and_explanations_equal_the_cpu_service(service, cpu_service):
    bodies = [
        ("recommend", {"scenario": "feed", "recent": ["i3", "i9"], "top_k": 20}),
        ("rerank", {"scenario": "feed", "source": "u5", "candidates": ITEMS[:150], "exclude_seen": True, "top_k": 20}),
        ("rerank", {"scenario": "feed", "source": "u5", "candidates": ["i1"], "exclude": ["i1"]}),
        ("rerank", {"scenario": "feed", "source": "u5", "candidates": ITEMS[:5], "explain": True}),
    ]
    for endpoint, body in bodies:
        actual, expected = (process.post(endpoint, **body)["items"] for process in (service, cpu_service))
        assert [item["id"] for item in actual] == [item["id"] for item in expected]
        assert [item["score"] for item in actual] == pytest.approx([item["score"] for item in expected], rel=4e-4)
        assert all(("explanation" in item) == ("explain" in body) for item in actual)


def test_scores_follow_events_that_arrive_under_load(service):
    rng = np.random.default_rng(1)
    before = score_items(service, "u7")

    def send_events(seed):
        events = [
            {"edge": "click", "source": f"u{user}", "target": f"i{item}", "time": END - int(age)}
            for user, item, age in np.random.default_rng(seed).integers(1, [30, 40, 600_000], (40, 3))
        ]
        service.post("events", events=events)

    with ThreadPoolExecutor(8) as pool:
        futures = []
        for seed in range(30):
            futures.append(pool.submit(send_events, seed))
            futures += [pool.submit(score_items, service, f"u{user}") for user in rng.integers(1, 30, 4)]
        for future in futures:
            future.result()
    time.sleep(MAX_STALENESS_SECONDS + 1)  # Workers refresh the graph's clock once a second.
    actual = [score_items(service, f"u{user}") for user in range(1, 10)]
    with ServiceProcess(service.directory, env={"AGCN_DEVICE": "cpu"}) as fresh_service:
        expected = [score_items(fresh_service, f"u{user}") for user in range(1, 10)]
    np.testing.assert_allclose(actual, expected, rtol=4e-4)
    assert not np.allclose(actual[6], before, rtol=0.05)


def test_request_sees_its_source_events_and_hides_at_once(service):
    before = score_items(service, "new-user")
    service.post("events", events=[{"edge": "click", "source": "new-user", "target": "i2", "time": END - 1000}])
    assert not np.allclose(score_items(service, "new-user"), before, rtol=0.05)
    service.post("nodes", nodes=[{"type": "item", "id": "i149", "hidden": True}])
    for _ in range(4):
        response = service.post("rerank", scenario="feed", source="u1", candidates=["i149", "i148"])
        assert [item["id"] for item in response["items"]] == ["i148"]


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_workers_score_on_the_cpu_while_the_engine_is_down(service, fault):
    expected = score_items(service, "u100")
    engine, failure_count = find_engine(service), service.get_metric("agcn_gpu_failures_total")
    deadline = time.monotonic() + 1.5

    def score_until_deadline(_):
        while time.monotonic() < deadline:
            np.testing.assert_allclose(score_items(service, "u100"), expected, rtol=4e-4)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(score_until_deadline, range(4))
        time.sleep(0.3)
        getattr(engine, fault)()
        list(results)
    wait_until(lambda: not is_engine_up(service))
    if fault == "kill":
        wait_until(lambda: service.get_metric("agcn_gpu_failures_total") == failure_count + 2)
    else:
        engine.resume()
    wait_until(lambda: is_engine_up(service), timeout_seconds=200)
    assert (find_engine(service).pid != engine.pid) == (fault == "kill")
    job_count = service.get_metric("agcn_engine_jobs_total")
    np.testing.assert_allclose(score_items(service, "u100"), expected, rtol=4e-4)
    wait_for_engine_jobs(service, job_count + 1)


def test_engine_follows_a_load_and_a_new_model(service, cpu_service):
    shutil.copytree(service.directory / "models/feed", service.directory / "models/copy")
    config = update_config(service.directory, scenarios={"feed": {"model": "models/copy"}})
    agcn.load(config=config, until=END - 10 * 86_400_000)
    for process in (service, cpu_service):
        wait_until(
            lambda p=process: p.post("score", scenario="feed", source="u1", candidates=[])["model"].startswith("copy")
        )
    wait_until(lambda: "The engine scores copy" in service.read_log() and is_engine_up(service), timeout_seconds=60)
    job_count = service.get_metric("agcn_engine_jobs_total")
    for user in map("u{}".format, count(200)):
        np.testing.assert_allclose(score_items(service, user), score_items(cpu_service, user), rtol=4e-4)
        if service.get_metric("agcn_engine_jobs_total") > job_count:
            break


def test_recommend_command_equals_the_service(service, tmp_path):
    (tmp_path / "sources.csv").write_text("source\nu1\nu2\n")
    result = run_command(service.directory, "recommend", "feed", tmp_path / "sources.csv", "-o", tmp_path / "lists.csv")
    assert result.returncode == 0, result.stderr
    assert "The engine scores" in result.stderr
    expected = [
        item["id"] for user in ("u1", "u2") for item in service.post("recommend", scenario="feed", source=user)["items"]
    ]
    assert pyarrow.csv.read_csv(tmp_path / "lists.csv")["target"].to_pylist() == expected


def test_bench_command_times_the_engine_and_compares_its_scores(service):
    result = run_command(service.directory, "bench", "feed", "--requests", 3)
    assert result.returncode == 0, result.stderr
    assert "The devices agree" in result.stdout
    assert len([line for line in result.stdout.splitlines() if line.startswith("on ")]) == 2


def test_engine_exits_with_its_supervisor(service):
    engine = find_engine(service)
    service.process.kill()
    wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
