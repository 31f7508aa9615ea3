"""Responses, impressions and events, through a real store to reports and exported pairs."""

# ruff: noqa: F811

import asyncio
import itertools
import random

import numpy as np
import pyarrow.parquet as pq
import pytest

from agcn.testing.redis_server import run_redis_server
from agcn_core.experiments.statistics import RatioSums, compute_lift
from agcn_core.tables.pairs_reader import open_pairs
from agcn_service.experiments import recorder
from agcn_service.experiments.export import export_pairs
from agcn_service.experiments.reporter import Reporter
from agcn_service.experiments.text_report import format_report
from agcn_service.store.log.entries import Event
from support.experiment_workers import (
    get_counts,
    open_workers,
    set_buckets,
    set_split,
    worker,  # noqa: F401
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("order", [*itertools.permutations(["response", "shown", "click"])], ids="-".join)
async def test_join_credits_click_once_for_any_order_and_duplicates(worker, order):
    response = worker.build_result("ann")
    for step in order * 2:
        if step == "response":
            worker.recorder.record(response)
        elif step == "shown":
            await worker.recorder.record_shown_items(response.request_id, ["b", "a"])
        else:
            await worker.send_click(response, "a")
        report = await worker.get_report()
    assert (get_counts(report.buckets[response.assignment.bucket]), report.unmatched_events) == ((1, 1, 2, 1), 0)
    assert worker.get_metric("agcn_clicks_total") == 1
    assert worker.get_metric("agcn_impressions_total") - worker.get_metric("agcn_impressions_replaced_total") == 2
    assert worker.get_metric("agcn_unmatched_events_total") == worker.get_metric("agcn_late_matches_total")


@pytest.mark.parametrize("method", ["read_feedback_page", "read_rows"], ids=["feedback", "rows"])
async def test_step_with_version_conflict_counts_nothing(tmp_path, server, method):
    async with open_workers(tmp_path, server.url, 2) as (slow_worker, fast_worker):
        response = slow_worker.serve_request("ann")
        results_store = slow_worker.reporter._updater.aggregator.results_store
        read_counter = itertools.count()
        read = getattr(results_store, method)
        await slow_worker.send_click(response, "a")

        async def read_after_concurrent_commit(*arguments):
            if next(read_counter) == 0:
                await fast_worker.get_report()
            return await read(*arguments)

        setattr(results_store, method, read_after_concurrent_commit)
        assert get_counts((await slow_worker.get_report()).buckets[response.assignment.bucket]) == (1, 1, 3, 1)
        assert (slow_worker.get_metric("agcn_clicks_total"), fast_worker.get_metric("agcn_clicks_total")) == (0, 1)


async def test_concurrent_aggregation_gives_one_exact_report(tmp_path, any_server):
    rng = random.Random(0)
    click_rates = {"old": 0.1, "new": 0.2}
    expected_counts = {"old": {}, "new": {}}  # By bucket and user, the clicks and the impressions.
    async with open_workers(tmp_path, any_server.url, 3) as workers:
        for _ in range(6):
            events = []
            for user in (f"u{rng.randrange(500)}" for _ in range(300)):
                response = rng.choice(workers).serve_request(user)
                items = [item for item in response.ids if rng.random() < click_rates[response.assignment.bucket]]
                events += [Event("click", user, item, request_id=response.request_id) for item in items]
                expected_counts[response.assignment.bucket].setdefault(user, np.zeros(2))[:] += len(items), 3
            await rng.choice(workers).store.add_events(events)
            await asyncio.gather(*(worker.get_report() for worker in workers))
        report, *other_reports = [await worker.get_report() for worker in workers]
        assert other_reports == [report, report]
        assert sum(worker.get_metric("agcn_clicks_total") for worker in workers) == sum(
            bucket.clicks for bucket in report.buckets.values()
        )
    ratios = {}
    for name, users in expected_counts.items():
        y, x = np.array([*users.values()]).T
        assert get_counts(report.buckets[name]) == (len(users), x.sum() / 3, x.sum(), y.sum())
        ratios[name] = RatioSums(len(users), y.sum(), x.sum(), y @ y, x @ y, x @ x)
    assert tuple(dict(report.buckets["new"].lift).values()) == pytest.approx(compute_lift(ratios["new"], ratios["old"]))
    assert (report.status, report.sample_ratio.alarm) == ("better", False)
    assert "new beats old: click-through rate +" in format_report(report)


async def test_join_counts_unknown_request_id_as_unmatched(worker):
    await worker.send_click(worker.build_result("ann"), "a")
    report = await worker.get_report()
    assert (report.unmatched_events, worker.get_metric("agcn_unmatched_events_total")) == (1, 1)
    assert [bucket.clicks for bucket in report.buckets.values()] == [0, 0]


async def test_report_keeps_other_outcomes_and_degraded_responses_in_their_bucket(worker):
    response = worker.serve_request("ann", degraded="deadline")
    worker.serve_request("ann")
    await worker.send_click(response, "b", "trust")
    report = await worker.get_report()
    bucket = report.buckets[response.assignment.bucket]
    assert (bucket.requests, bucket.degraded_share, bucket.clicks, bucket.outcomes["trust"].count) == (2, 0.5, 0, 1)
    assert "A fallback gave 50.0%" in format_report(report)


async def test_report_separates_forced_and_shadow_requests(worker):
    set_buckets(worker.project, old={"model": "m", "weight": 1}, next={"model": "n", "shadow": True, "sample": 1})
    worker.reload_config()
    response = worker.serve_request("ann")
    [shadow] = worker.router.sample_shadows("feed")
    worker.recorder.record(worker.build_result("ann", assignment=shadow, request_id=response.request_id), shadow=True)
    for result in (
        response,
        worker.serve_request("ann", bucket="old"),
        worker.serve_request(None, bucket="old"),
        worker.serve_request(None),
    ):
        await worker.send_click(result, "a")
    report = await worker.get_report()
    assert get_counts(report.buckets["old"]) == (1, 1, 3, 1)
    assert get_counts(report.forced["old"]) == (1, 2, 6, 2)
    assert get_counts(report.shadows["next"]) == (1, 1, 0, 0)


async def test_report_without_impressions_uses_clicks_per_request(worker):
    response = worker.serve_request("ann", top_k=None)
    await worker.send_click(response, "a")
    report = await worker.get_report()
    bucket = report.buckets[response.assignment.bucket]
    assert report.metric == "clicks_per_request"
    assert (bucket.impressions, bucket.ctr, bucket.clicks_per_request) == (0, None, 1)


async def test_report_with_missing_users_raises_sample_ratio_alarm(worker):
    for index in range(1500):
        response = worker.build_result(f"u{index}")
        if response.assignment.bucket == "old" or index % 3:
            worker.recorder.record(response)
    report = await worker.get_report()
    assert (report.status, report.sample_ratio.alarm) == ("invalid", True)
    assert report.verdict.startswith("Do not trust")
    assert worker.get_metric("agcn_experiment_sample_ratio_alarm") == 1


async def test_reload_starts_phase_for_new_weights_and_notes_new_model(tmp_path, server):
    async def serve_all_users(worker):
        responses = [worker.serve_request(f"u{index}") for index in range(20)]
        await worker.get_report()
        await asyncio.sleep(0.003)  # Phases are ordered by the millisecond.
        return responses

    async with open_workers(tmp_path, server.url, 2) as (worker, stale_worker):
        early = await serve_all_users(worker)
        set_split(worker.project, new_model="v2")
        worker.reload_config()
        await serve_all_users(worker)
        report = await worker.get_report()
        assert (report.phase, [usage.model for usage in report.buckets["new"].models]) == (1, ["v1", "v2"])
        assert "The model of new changed" in report.notes[0]
        set_split(worker.project, control_weight=0.25)
        worker.reload_config()
        assert (await worker.get_report()).phase == 2
        await serve_all_users(worker)
        await serve_all_users(stale_worker)
        await worker.send_click(early[0], "a")
        set_split(worker.project)
        worker.reload_config()
        await serve_all_users(worker)
        report = await worker.get_report()
    totals = {
        phase.phase: np.sum([*map(get_counts, phase.buckets.values())], axis=0).tolist()
        for phase in (report, *report.other_phases)
    }
    assert (report.phase, totals) == (3, {1: [20, 60, 180, 1], 2: [20, 20, 60, 0], 3: [20, 20, 60, 0]})


async def test_log_trimming_keeps_results_and_bounds_feedback(tmp_path, server):
    async with open_workers(tmp_path, server.url, log_entries=10) as [worker]:
        for _ in range(5):
            for index in range(10):
                worker.serve_request(f"u{index}")
            await worker.get_report()
        await worker.store.maintain()
        await worker.recorder.flush()
        assert (await worker.store.impressions.read_extent()).length == 10
        assert server.client.hlen(worker.get_results_key("feedback")) == 10
        assert sum(bucket.requests for bucket in (await worker.get_report()).buckets.values()) == 50


async def test_flush_expires_feedback_after_log_days(tmp_path, server):
    async with open_workers(tmp_path, server.url, log_days=1e-8) as [worker]:
        worker.serve_request("ann")
        await worker.get_report()
        await asyncio.sleep(0.01)
        await worker.recorder.flush()
        assert not server.client.exists(*(worker.get_results_key(part) for part in ("feedback", "ages")))


async def test_erase_user_keeps_only_the_sums(tmp_path, server):
    async with open_workers(tmp_path, server.url, 2) as (worker, other):
        first = worker.serve_request("ann")
        await worker.get_report()
        rows_key = worker.get_results_key("users", "trial", "1")
        assert server.client.hlen(rows_key) == 1
        worker.serve_request("ann")
        other.serve_request("ann")
        await worker.store.delete_node("user", "ann")
        await worker.recorder.erase_user("ann")
        await worker.get_report()
        assert [entry async for entry in worker.store.impressions.scan()] == []
        report = await other.get_report()  # Its response reaches the log after the deletion.
        assert (server.client.hlen(rows_key), report.buckets[first.assignment.bucket].requests) == (0, 1)


async def test_flush_during_outage_buffers_responses_and_counts_losses(tmp_path, monkeypatch):
    with run_redis_server("--appendonly", "yes", "--appendfsync", "always") as dedicated_server:
        async with open_workers(tmp_path, dedicated_server.url) as [worker]:
            dedicated_server.kill()
            response = worker.serve_request("ann")
            with monkeypatch.context() as patch:
                patch.setattr(recorder, "MAX_BUFFERED_BYTES", 1)
                worker.serve_request("ann")
            await worker.recorder.flush()
            assert worker.get_metric("agcn_impression_log_lost_total") == 1
            assert worker.get_metric("agcn_impression_log_failures_total") == 1
            dedicated_server.start()
            assert (await worker.get_report()).buckets[response.assignment.bucket].requests == 1
            dedicated_server.kill()
            monkeypatch.setattr(recorder, "BUFFER_TIMEOUT_MS", -1)
            worker.serve_request("ann")
            await worker.recorder.flush()
            assert worker.get_metric("agcn_impression_log_lost_total") == 2


async def test_get_report_succeeds_on_a_full_store(tmp_path):
    with run_redis_server() as dedicated_server:
        async with open_workers(tmp_path, dedicated_server.url) as [worker]:
            response = worker.serve_request("ann")
            await worker.get_report()
            dedicated_server.client.config_set("maxmemory", 1)
            worker.serve_request("ann")
            report = await worker.get_report()
            assert (report.behind, report.buckets[response.assignment.bucket].requests) == (True, 1)


async def test_export_pairs_writes_the_shown_items(worker, tmp_path):
    returned = worker.serve_request("ann", ["a", "b"], context={"query": "red"})
    reported, unseen = worker.serve_request("bob"), worker.serve_request("cy", top_k=None)
    worker.recorder.record(returned)
    await worker.recorder.flush()
    await worker.recorder.record_shown_items(reported.request_id, ["c"])
    await worker.recorder.record_shown_items(reported.request_id, ["c", "a"])
    await worker.send_click(returned, "b", time=returned.at - 5000)
    await worker.send_click(reported, "c")
    await worker.send_click(unseen, "a")
    config, file = worker.project.config, tmp_path / "pairs.parquet"
    assert export_pairs(config, worker.project.url, "feed", file) == 4
    rows = pq.read_table(file, columns=["source", "target", "position", "label", "query"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        ("ann", "a", 1, 0, "red"),
        ("ann", "b", 2, 1, "red"),
        ("bob", "c", 1, 1, None),
        ("bob", "a", 2, 0, None),
    ]
    with open_pairs(config, config.get_scenario("feed"), file) as table:
        assert table.pairs.case.tolist() == [0, 0, 1, 1]
        assert table.pairs.at.tolist() == [returned.at - 5000] * 2 + [reported.at] * 2
    await worker.get_report()
    assert worker.get_metric("agcn_clicks_total") == 3  # The export counted them, and this worker published them.


async def test_export_pairs_writes_header_for_empty_log(worker, tmp_path):
    assert export_pairs(worker.project.config, worker.project.url, "feed", tmp_path / "pairs.csv") == 0
    assert (tmp_path / "pairs.csv").read_text().startswith("source,target,at,label,case,position")


async def test_reporter_without_metrics_leaves_increments_for_a_worker(worker):
    response = worker.serve_request("ann")
    await worker.recorder.write_buffer()
    await worker.send_click(response, "a")
    reporter = Reporter(worker.store)
    reporter.configure(worker.project.config)
    assert get_counts((await reporter.get_report("trial")).buckets[response.assignment.bucket]) == (1, 1, 3, 1)
    await worker.recorder.flush()
    await worker.reporter.publish_gauges()
    assert (worker.get_metric("agcn_clicks_total"), worker.get_metric("agcn_experiment_users")) == (1, 1)
