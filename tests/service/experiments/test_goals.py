"""Which events are credited: by what was shown to whom, or by an attribution window; and their values."""

# ruff: noqa: F811

import asyncio
import itertools

import pytest

from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError
from agcn_core.timestamps import HOUR, MINUTE, get_wall_time
from agcn_service.experiments import impressions
from agcn_service.experiments.text_report import format_report
from agcn_service.store.log.entries import Event
from support.experiment_workers import open_workers, set_split, worker  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("top_k", [3, None])
@pytest.mark.parametrize("is_response_first", [True, False])
async def test_events_of_other_items_and_other_users_are_unmatched(worker, top_k, is_response_first):
    response = worker.build_result("ann", top_k=top_k)
    clicks = [("bob", "a"), ("bob", "b"), ("ann", "a"), *(("ann", f"never-shown-{index}") for index in range(5))]
    for is_response in (is_response_first, not is_response_first):
        if is_response:
            worker.recorder.record(response)
        else:
            await worker.store.add_events([Event("click", *click, request_id=response.request_id) for click in clicks])
        report = await worker.get_report()
    assert (report.buckets[response.assignment.bucket].clicks, report.unmatched_events) == (1, 7)
    assert worker.get_metric("agcn_unmatched_events_total") - worker.get_metric("agcn_late_matches_total") == 7


async def test_report_of_shown_items_decides_credit_in_any_order(worker):
    for count, order in enumerate(itertools.permutations(["response", "shown", "clicks"]), 1):
        response = worker.build_result("ann")
        for step in order:
            if step == "response":
                worker.recorder.record(response)
            elif step == "shown":
                await worker.recorder.record_shown_items(response.request_id, ["a"])
            else:
                await asyncio.gather(worker.send_click(response, "a"), worker.send_click(response, "c"))
            report = await worker.get_report()
        assert (report.buckets[response.assignment.bucket].clicks, report.unmatched_events) == (count, count)


def set_goal(worker, **settings):
    worker.project.settings["experiments"]["trial"] |= {"goal": "buy", "value": "amount"} | settings
    worker.reload_config()


@pytest.fixture
async def shop_worker(worker):
    endpoints = {name: worker.project.settings["edges"]["click"][name] for name in ("source", "target")}
    worker.project.settings["edges"]["buy"] = {**endpoints, "time": "at", "attributes": {"amount": "number"}}
    worker.project.settings["scenarios"]["feed"]["edge"] = "click"
    await asyncio.to_thread(worker.project.load)
    await worker.store.poll()
    return worker


async def test_value_sums_credited_goal_events_and_names_the_goal(shop_worker):
    set_goal(shop_worker)
    response = shop_worker.serve_request("ann")
    for item, amount in [("a", 10.5), ("a", 4), ("b", None), ("never-shown", 1000)]:
        await shop_worker.send_click(response, item, "buy", attributes={"amount": amount})
    await shop_worker.store.add_events([Event("buy", "ann", "a", attributes={"amount": 1000})])
    report = await shop_worker.get_report()
    bucket = report.buckets[response.assignment.bucket]
    assert (bucket.clicks, bucket.value.total, bucket.value.per_user, report.value) == (2, 14.5, 14.5, "amount")
    text = format_report(report)
    assert "click" not in text.lower() and "CTR" not in text and "buy events" in text and "14.50" in text


async def test_window_credits_goal_events_to_the_bucket_of_their_user(shop_worker, monkeypatch):
    set_goal(shop_worker, attribution_window="1h")
    now = get_wall_time()
    with monkeypatch.context() as patch:
        patch.setattr(impressions, "get_wall_time", lambda: now - 3 * HOUR)
        bucket_name = shop_worker.serve_request("ann").assignment.bucket
        shop_worker.serve_request("forced", bucket="old")
    minutes_by_amount = {1: -181, 2: -179, 4: -121, 8: -119}
    events = [Event("buy", "ann", "x", now + MINUTE * offset, {"amount": n}) for n, offset in minutes_by_amount.items()]
    events += [Event("buy", user, "x", now - 179 * MINUTE, {"amount": 16}) for user in ("forced", "unknown")]
    events += [Event("click", "ann", "a", now - 179 * MINUTE)]
    await shop_worker.store.add_events(events)
    report = await shop_worker.get_report()
    bucket = report.buckets[bucket_name]
    assert (bucket.users, bucket.clicks, bucket.value.total, [*bucket.outcomes]) == (1, 2, 6, ["buy"])
    assert (report.metric, report.unmatched_events, report.forced["old"].clicks) == ("clicks_per_user", 0, 0)
    assert shop_worker.get_metric("agcn_clicks_total") == 2


async def test_window_waits_for_a_buffered_response_and_follows_phases(shop_worker):
    set_goal(shop_worker, attribution_window="7d")
    response = shop_worker.build_result("ann")
    await shop_worker.store.add_events([Event("buy", "ann", "x", attributes={"amount": 1e300})])
    await shop_worker.recorder.flush()
    shop_worker.recorder.record(response)
    assert (await shop_worker.get_report()).buckets[response.assignment.bucket].value.total == 1e12
    set_split(shop_worker.project, 0.4)
    set_goal(shop_worker, attribution_window="7d")
    shop_worker.serve_request("bob")
    await shop_worker.store.add_events([Event("buy", user, "x") for user in ("ann", "bob")])
    report = await shop_worker.get_report()
    assert [sum(b.clicks for b in phase.buckets.values()) for phase in (*report.other_phases, report)] == [2, 1]


async def test_deletion_removes_the_times_of_a_user(shop_worker, server):
    set_goal(shop_worker, attribution_window="7d")
    shop_worker.serve_request("ann")
    await shop_worker.get_report()
    assert server.client.hlen(rows_key := shop_worker.get_results_key("users", "trial", "1")) == 2
    await shop_worker.store.add_events([Event("buy", "bob", "x")])
    await shop_worker.store.delete_node("user", "ann")
    await shop_worker.recorder.erase_user("ann")
    assert server.client.hlen(rows_key) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"value": "query"}, 'click edges have no number "query"'), ({"attribution_window": "7"}, "such as 7d")],
)
async def test_invalid_goal_settings_name_their_cause(worker, settings, message):
    worker.project.settings["experiments"]["trial"] |= settings
    with pytest.raises(AgcnError, match=message):
        parse_config(worker.project.settings, worker.project.directory / "agcn.yaml")
