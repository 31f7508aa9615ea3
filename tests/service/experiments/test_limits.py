"""The memory that experiments take in the store, and the size of their commands."""

# ruff: noqa: F811

from contextlib import contextmanager

import pytest

from agcn.testing.redis_server import run_redis_server
from agcn_core.graph.encoding import hash_node_id
from agcn_service.experiments import results_store
from agcn_service.experiments.impressions import hash_request_id
from agcn_service.store.log import entries
from agcn_service.store.log.entries import Event
from support.experiment_workers import (
    get_counts,
    open_workers,
    worker,  # noqa: F401
)

pytestmark = pytest.mark.anyio

MAX_ARGUMENTS = 3999
TABLES = ("feedback", "ages", "unmatched", "unmatched_ages", "ids", "id_times")


def measure_table_bytes(client, worker):
    return sum(client.memory_usage(worker.get_results_key(name), samples=0) or 0 for name in TABLES)


@contextmanager
def record_commands(client):
    """Yield a list of the commands sent. A script passes on at most its own arguments to one command."""
    commands = []
    execute_many, read = client.execute_many, client.read

    def record_and_execute(batch, *arguments, **options):
        commands.extend(batch)
        return execute_many(batch, *arguments, **options)

    def record_and_read(command):
        commands.append(command)
        return read(command)

    client.execute_many, client.read = record_and_execute, record_and_read
    try:
        yield commands
    finally:
        del client.execute_many, client.read


async def test_unmatched_reports_stay_within_the_byte_limit(tmp_path, server):
    async with open_workers(tmp_path, server.url, impression_log_mb=1) as [worker]:
        for index in range(8):
            await worker.recorder.record_shown_items(f"unknown-{index}", [f"{index}-{n:0200}" for n in range(2000)])
            await worker.get_report()
            assert measure_table_bytes(server.client, worker) < 1 << 20
        await worker.expire_feedback()
        assert 0 < server.client.hlen(worker.get_results_key("unmatched")) <= 6


async def test_unmatched_events_do_not_evict_matched_feedback(tmp_path, server):
    async with open_workers(tmp_path, server.url, impression_log_mb=1) as [worker]:
        response = worker.serve_request("ann")
        await worker.get_report()
        await worker.store.add_events([Event("click", "bob", "a", request_id=f"unknown-{n}") for n in range(4000)])
        while (await worker.get_report()).behind:
            pass
        await worker.expire_feedback()
        assert server.client.hlen(worker.get_results_key("unmatched")) < 1000
        await worker.send_click(response, "a")
        assert get_counts((await worker.get_report()).buckets[response.assignment.bucket]) == (1, 1, 3, 1)


async def test_expire_frees_all_tables_of_a_full_store(tmp_path):
    with run_redis_server() as dedicated_server:
        async with open_workers(tmp_path, dedicated_server.url) as [worker]:
            for request_id in (worker.serve_request("ann").request_id, "unknown"):
                await worker.recorder.record_shown_items(request_id, ["a", "b"])
            await worker.get_report()
            dedicated_server.client.config_set("maxmemory", 1)
            await worker.expire_feedback()
            assert measure_table_bytes(dedicated_server.client, worker) == 0


async def test_flush_frees_format_1_feedback_of_a_full_store(tmp_path):
    with run_redis_server() as dedicated_server:
        async with open_workers(tmp_path, dedicated_server.url) as [worker]:
            client, get_key = dedicated_server.client, worker.get_results_key
            client.hset(get_key("feedback"), hash_request_id("unknown"), b'[null,0,["a"],{}]')
            client.rpush(get_key("ages"), b"%016d" % 1 + hash_request_id("unknown"))
            client.hset(get_key("state"), mapping={"version": 1, "format": 1, "results": "{}"})
            client.config_set("maxmemory", 1)
            await worker.recorder.flush()
            assert measure_table_bytes(client, worker) == 0


async def test_feedback_expires_when_its_response_leaves_the_log(worker, server, monkeypatch):
    log, get_key = worker.store.impressions, worker.get_results_key
    worker.serve_request("ann")
    early_click = worker.build_result("bob")
    await worker.send_click(early_click, "a")
    await worker.recorder.record_shown_items("unknown", ["a"])
    await worker.get_report()
    await log.drop_until((await log.read_extent()).last)
    await worker.expire_feedback()
    assert (server.client.hlen(get_key("feedback")), server.client.hlen(get_key("unmatched"))) == (0, 2)
    worker.recorder.record(early_click)
    assert (await worker.get_report()).buckets[early_click.assignment.bucket].clicks == 1
    monkeypatch.setattr(results_store, "MAX_LOG_DELAY_MICROSECONDS", 0)
    await worker.expire_feedback()
    assert [name for name in TABLES if server.client.exists(get_key(name))] == ["feedback", "ages"]
    await log.drop_until((await log.read_extent()).last)
    await worker.expire_feedback()
    assert server.client.hmget(get_key("state"), "feedback_bytes", "unmatched_bytes", "id_bytes") == [b"0"] * 3


@pytest.mark.parametrize("counted_count", [0, 2])
async def test_entries_dropped_before_counting_are_reported_lost(worker, counted_count):
    for _ in range(counted_count):
        worker.serve_request("ann")
    await worker.get_report()
    for _ in range(3):
        worker.serve_request("ann")
    await worker.recorder.write_buffer()
    await worker.store.impressions.drop_until((await worker.store.impressions.read_extent()).last)
    response = worker.serve_request("ann")
    assert (await worker.get_report()).buckets[response.assignment.bucket].requests == counted_count + 1
    assert worker.get_metric("agcn_impression_log_lost_total") == 3


async def test_commands_stay_within_argument_and_byte_limits(worker, server):
    logs = worker.recorder._logs
    users = [f"user-{index}" for index in range(200)]
    assignment = worker.router.assign_bucket("feed", "ann", "old")
    assignments = [assignment, *(assignment._replace(bucket=f"bucket-{index}") for index in range(199))]
    items = [f"{index:0200}" for index in range(10_000)]

    async def count_all_entries():
        while (report := await worker.get_report()).behind:
            pass
        return report

    with record_commands(worker.store.client) as commands:
        # A full page of each log, in which every entry has its own group and user.
        responses = [
            worker.serve_request(user, assignment=assignment)
            for user, assignment in zip(users, assignments, strict=True)
        ]
        await count_all_entries()
        for user, assignment in zip(reversed(users), assignments, strict=True):
            worker.serve_request(user, assignment=assignment)
        events = [Event("click", response.user, "a", 0, request_id=response.request_id) for response in responses]
        await logs.events.append([(None, entries.encode_change(event)) for event in events])
        await count_all_entries()
        # Feedback that is too large for one page.
        responses = [worker.serve_request("ann", items, bucket="old") for _ in range(4)]
        for response in responses:
            await worker.recorder.record_shown_items(response.request_id, items)
        await count_all_entries()
        await worker.store.add_events(
            [Event("click", "ann", items[0], request_id=response.request_id) for response in responses]
        )
        assert get_counts((await count_all_entries()).forced["old"]) == (3, 6, 40_006, 5)
        # 25 deletions times 200 groups.
        deletions = [entries.Deletion(hash_node_id("user", user), "user", None, 0) for user in users[:25]]
        await logs.events.append([(None, entries.encode_change(deletion)) for deletion in deletions])
        await count_all_entries()
        assert server.client.hlen(worker.get_results_key("users", "trial", "1")) == 2 * 175 + 1
        await logs.impressions.drop_until((await logs.impressions.read_extent()).last)
        await worker.expire_feedback()
    assert max(len(arguments) for _, arguments in commands) <= MAX_ARGUMENTS
    assert max(sum(len(part) for part in arguments if isinstance(part, bytes)) for _, arguments in commands) < 1 << 20
