"""The metrics of one worker, and their combination over several."""

import multiprocessing
import os
import shutil
import tempfile
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from agcn.testing.redis_server import wait_until
from agcn_service.observability.families import SCORES
from agcn_service.observability.metrics import Metrics
from agcn_service.observability.multiprocess import DIRECTORY_VARIABLE, share_metrics_across_workers
from agcn_service.results import BucketAssignment, RankingResult, Timings
from agcn_service.store.log.retention import LogStatus

ASSIGNMENT = BucketAssignment(SimpleNamespace(name="m"), 50, None, "trial", "new")


def build_result(scores=(0.5,), assignment=ASSIGNMENT, **fields):
    return RankingResult(
        request_id="id",
        endpoint="score",
        scenario="feed",
        assignment=assignment,
        source="u",
        user="u",
        context={},
        at=0,
        ids=["a"] * len(scores),
        scores=np.array(scores),
        model="m",
        **fields,
    )


def get_samples(metrics, name, **labels):
    metrics.flush()
    families = text_string_to_metric_families(metrics.render()[0].decode())
    matches = [sample for family in families for sample in family.samples if sample.name == name]
    return [sample for sample in matches if labels.items() <= sample.labels.items()]


def get_total(metrics, name, **labels):
    return sum(sample.value for sample in get_samples(metrics, name, **labels))


@pytest.fixture
def metrics():
    with closing(Metrics()) as worker_metrics:
        yield worker_metrics


def test_record_result_counts_by_bucket_and_separates_shadows(metrics):
    counts = {"candidate_count": 10, "cold_candidate_count": 4, "is_cold_source": True}
    metrics.record_result(build_result(**counts, timings=Timings(total=0.0009)))
    metrics.record_result(build_result(assignment=ASSIGNMENT._replace(forced=True), degraded="store"))
    metrics.record_result(build_result(), shadow=True)
    assert get_total(metrics, "agcn_requests_total", scenario="feed", experiment="trial", bucket="new") == 2
    assert get_total(metrics, "agcn_shadow_requests_total") == 1
    assert get_total(metrics, "agcn_degraded_total", assignment="forced", reason="store") == 1
    assert get_total(metrics, "agcn_score_count", assignment="forced") == 0
    assert (get_total(metrics, "agcn_cold_candidates_total"), get_total(metrics, "agcn_cold_sources_total")) == (4, 1)
    stage = {"stage": "total", "assignment": "random"}
    assert [get_total(metrics, "agcn_stage_seconds_bucket", le=le, **stage) for le in ("0.00075", "0.001")] == [0, 1]


def test_bulk_histogram_equals_library_histogram(metrics):
    values = [*np.random.default_rng(0).lognormal(-2, 4, 1500), *SCORES.bounds, -1.0]
    reference = Histogram("agcn_score", "", buckets=SCORES.bounds, registry=CollectorRegistry())
    for value in values:
        metrics.record_result(build_result([value]))
        reference.observe(value)
    expected = {sample.labels["le"]: sample.value for sample in reference.collect()[0].samples if "le" in sample.labels}
    assert {sample.labels["le"]: sample.value for sample in get_samples(metrics, "agcn_score_bucket")} == expected
    assert get_total(metrics, "agcn_score_sum") == pytest.approx(sum(values))


def test_set_active_models_ends_previous_series(metrics):
    metrics.set_active_models([("feed", "feed@1", "cuda"), ("similar", "swing", "cpu")])
    metrics.set_active_models([("feed", 'a "b"\n', "cpu"), ("similar", "swing", "cpu")])
    assert {sample.labels["model"] for sample in get_samples(metrics, "agcn_model_info")} == {'a "b"\n', "swing"}


def test_set_store_state_sets_gauges(metrics):
    metrics.set_store_state(True, LogStatus(7, 3, 1.0, 0.25, 1_700_000_000_000))
    metrics.set_store_state(False, None)
    names = "store_up", "event_log_entries", "event_log_unexported_ratio", "graph_newest_edge_timestamp_seconds"
    assert [get_total(metrics, f"agcn_{name}") for name in names] == [0, 7, 0.25, 1.7e9]


def test_two_instances_in_one_process_are_independent(metrics):
    other = Metrics()
    other.record_result(build_result())
    assert (get_total(metrics, "agcn_requests_total"), get_total(other, "agcn_requests_total")) == (0, 1)
    other.close()


def run_worker_process(ready):
    metrics = Metrics()
    metrics.set_store_state(False, None)
    for _ in range(5):
        metrics.record_result(build_result())
    metrics.flush()
    ready.set()
    time.sleep(60)


def test_collect_keeps_counts_and_omits_gauges_of_killed_worker():
    context = multiprocessing.get_context("spawn")
    with share_metrics_across_workers(2):
        metrics = Metrics()
        ready = context.Event()
        metrics.record_result(build_result())
        metrics.set_store_state(True, None)
        names = "agcn_requests_total", "agcn_workers", "agcn_store_up"
        worker = context.Process(target=run_worker_process, args=(ready,))
        worker.start()
        try:
            assert ready.wait(60)
            assert [get_total(metrics, name) for name in names] == [6, 2, 0]
        finally:
            worker.kill()
            worker.join()
        assert [get_total(metrics, name) for name in names] == [6, 1, 1]
        assert get_total(metrics, "agcn_score_count") == 6
        metrics.close()


def remove_metrics_files(temp_directory, pattern):
    paths = list(temp_directory.glob(pattern))
    assert paths
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path.rename(path.with_name("removed")))  # Atomic, since workers recreate files meanwhile.
        else:
            path.unlink()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_collect_restores_removed_files(worker_count, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    context = multiprocessing.get_context("spawn")
    names = "agcn_requests_total", "agcn_workers"
    with share_metrics_across_workers(2):  # With `worker_count` 1, the second worker has not started.
        metrics = Metrics()
        ready = context.Event()
        workers = [
            context.Process(target=run_worker_process, args=(ready,), daemon=True) for _ in range(worker_count - 1)
        ]
        try:
            for worker in workers:
                worker.start()
                assert ready.wait(60)
            expected = [5 * len(workers), worker_count]
            for pattern in ("agcn-metrics-*", "agcn-metrics-*/*.lock", "agcn-metrics-*/*.db", "agcn-metrics-*"):
                remove_metrics_files(tmp_path, pattern)
                metrics.record_result(build_result())
                metrics.flush()  # The first one creates the histogram file, in the removed directory.
                expected[0] += 1
                wait_until(lambda: [get_total(metrics, name) for name in names] == expected)
                assert get_total(metrics, "agcn_score_count") == expected[0]
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        remove_metrics_files(tmp_path, "agcn-metrics-*/*.lock")
        assert [get_total(metrics, name) for name in names] == [expected[0], 1]
        metrics.close()
    assert not list(tmp_path.glob("agcn-metrics-*"))


def test_single_worker_creates_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    with share_metrics_across_workers(1), closing(Metrics()) as metrics:
        metrics.record_result(build_result())
        assert get_total(metrics, "agcn_requests_total") == 1
        assert not list(tmp_path.iterdir())
    assert os.environ[DIRECTORY_VARIABLE] == str(tmp_path)


def render_samples(worker_count):
    with share_metrics_across_workers(worker_count), closing(Metrics()) as metrics:
        metrics.record_result(build_result([-2.0, 0.5]))
        metrics.set_store_state(False, None)
        metrics.set_active_models([("feed", "old", "cpu")])
        metrics.set_active_models([("feed", "new", "cpu")])
        metrics.flush()
        return sorted(metrics.render()[0].decode().splitlines())


def test_render_is_the_same_in_memory_and_in_shared_files():
    lines = render_samples(worker_count=1)
    assert lines == render_samples(worker_count=2)
    assert not [line for line in lines if line.startswith("agcn_store_writable") or 'model="old"' in line]
