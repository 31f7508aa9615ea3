"""A deleted user's id is in no key, export or response, and other users' results stay correct."""

import csv
from dataclasses import replace

import orjson
import pytest

from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import ServiceProcess, run_command, update_config
from agcn_core.graph.encoding import hash_node_id
from agcn_core.timestamps import get_wall_time
from agcn_service.experiments import deleted_users
from agcn_service.experiments.export import export_pairs
from agcn_service.experiments.impressions import ResponseEntry, hash_request_id
from agcn_service.store.layout import pack_key
from agcn_service.store.log import entries
from agcn_service.store.log.entries import Event
from agcn_service.store.log.streams import PendingEntry
from support.experiment_workers import get_counts, open_workers
from support.store_project import StoreProject, make_click
from support.store_scan import find_keys_containing

pytestmark = pytest.mark.anyio

DELETED_USER = "deleted-user"


def configure_u2u(*workers):
    """Make `feed` a u2u scenario, whose clicks are `trust` edges."""
    workers[0].project.settings["scenarios"]["feed"] = {"task": "u2u", "model": "own"}
    for worker in workers:
        worker.reload_config()


@pytest.fixture
async def two_workers(tmp_path, server):
    server.client.flushall()
    async with open_workers(tmp_path, server.url, 2) as workers:
        configure_u2u(*workers)
        yield workers


async def delete_user(worker, user=DELETED_USER):
    await worker.store.delete_node("user", user)
    await worker.recorder.erase_user(user)


def read_pairs(project, scenario="feed"):
    file = project.directory / "pairs.csv"
    export_pairs(project.config, project.url, scenario, file)
    rows = csv.DictReader(file.read_text().splitlines())
    return [(row["source"], row["target"], int(row["position"]), int(row["label"])) for row in rows]


@pytest.mark.parametrize("deletion_index", range(5))
@pytest.mark.parametrize(("order", "top_k"), [(("response", "report"), 3), (("report", "response"), None)])
async def test_delete_shown_user_keeps_the_other_items(two_workers, server, order, deletion_index, top_k):
    worker, other_worker = two_workers
    response = other_worker.build_result("ann", ["bob", DELETED_USER, "cy"], top_k=top_k)
    steps = [order[0], "flush", order[1], "flush", "click", "flush"]
    steps.insert(deletion_index, "delete")
    for index, step in enumerate(steps):
        if step == "response":
            other_worker.recorder.record(response)
        elif step == "report":
            await worker.recorder.record_shown_items(response.request_id, [DELETED_USER, "cy"])
        elif step == "click":
            await worker.send_click(response, "cy", "trust")
        elif step == "delete":
            await delete_user(worker)
        else:
            await other_worker.get_report()
        if index >= deletion_index:
            assert find_keys_containing(server.client, DELETED_USER) == []
    assert get_counts((await worker.get_report()).buckets[response.assignment.bucket]) == (1, 1, 2, 1)
    assert read_pairs(worker.project) == [("ann", "cy", 2, 1)]


async def test_delete_clicked_user_keeps_the_sums(two_workers, server):
    worker, _ = two_workers
    response = worker.serve_request("ann", ["bob", DELETED_USER])
    await worker.send_click(response, DELETED_USER, "trust")
    await worker.recorder.record_shown_items("unknown-request", [DELETED_USER])
    await worker.send_click(replace(response, request_id="unknown-request"), DELETED_USER, "trust")
    await worker.get_report()
    assert find_keys_containing(server.client, DELETED_USER)
    await delete_user(worker)
    assert find_keys_containing(server.client, DELETED_USER) == []
    await worker.send_click(response, "bob", "trust")
    assert get_counts((await worker.get_report()).buckets[response.assignment.bucket]) == (1, 1, 2, 2)
    assert read_pairs(worker.project) == [("ann", "bob", 1, 1)]


async def test_flush_after_outage_drops_deleted_users_responses(tmp_path, monkeypatch):
    monkeypatch.setattr(deleted_users, "DELETION_WINDOW_MICROSECONDS", 0)
    with run_redis_server("--appendfsync", "always") as dedicated_server:
        async with open_workers(tmp_path, dedicated_server.url, 2) as (worker, other_worker):
            configure_u2u(worker, other_worker)
            other_worker.serve_request(DELETED_USER)
            other_worker.recorder.record(other_worker.build_result(DELETED_USER), shadow=True)
            other_worker.recorder.record(replace(other_worker.build_result("ann"), source=DELETED_USER))
            other_worker.serve_request("ann", [DELETED_USER, "bob"])
            await delete_user(worker)
            dedicated_server.kill()
            await other_worker.recorder.flush()
            dedicated_server.start()
            await other_worker.recorder.flush()
            assert find_keys_containing(dedicated_server.client, DELETED_USER) == []
            assert read_pairs(worker.project) == [("ann", "bob", 2, 0)]


@pytest.mark.parametrize("is_requester", [True, False])
async def test_delete_during_flush_leaves_no_id(two_workers, server, is_requester):
    worker, other_worker = two_workers
    target, method = (
        (other_worker.recorder._logs.impressions, "append_entries")
        if is_requester
        else (other_worker.recorder._dictionary, "_run_script")
    )
    write = getattr(target, method)

    async def delete_then_write(*arguments):
        setattr(target, method, write)
        await delete_user(worker)
        return await write(*arguments)

    setattr(target, method, delete_then_write)
    other_worker.serve_request(*((DELETED_USER, ["bob"]) if is_requester else ("bob", [DELETED_USER])))
    await other_worker.recorder.write_buffer()
    assert getattr(target, method) == write
    assert find_keys_containing(server.client, DELETED_USER) == []


async def test_export_applies_a_deletion_that_is_only_logged(two_workers):
    worker, _ = two_workers
    worker.serve_request("ann", ["bob", DELETED_USER])
    worker.serve_request(DELETED_USER, ["bob"])
    await worker.get_report()
    deletion = entries.Deletion(hash_node_id("user", DELETED_USER), "user", None, get_wall_time())
    await worker.recorder._logs.events.append([(None, entries.encode_change(deletion))])
    assert read_pairs(worker.project) == [("ann", "bob", 1, 0)]


async def test_export_includes_recreated_user_only_after_the_deletion(two_workers, monkeypatch):
    monkeypatch.setattr(deleted_users, "DELETION_WINDOW_MICROSECONDS", 0)
    worker, _ = two_workers
    worker.serve_request("ann", [DELETED_USER])
    await worker.get_report()
    await delete_user(worker)
    await worker.store.add_events([Event("trust", DELETED_USER, "bob")])
    deletion_time = get_wall_time()
    wait_until(lambda: get_wall_time() > deletion_time + 1)
    worker.serve_request("bob", [DELETED_USER])
    await worker.get_report()
    assert read_pairs(worker.project) == [("bob", DELETED_USER, 1, 0)]


async def test_delete_user_keeps_item_with_the_same_id(tmp_path, server):
    async with open_workers(tmp_path, server.url) as [worker]:
        early, late = worker.serve_request("ann", top_k=None), worker.serve_request("bob", top_k=None)
        await worker.recorder.record_shown_items(early.request_id, ["a"])
        await delete_user(worker, "a")
        await worker.get_report()
        assert read_pairs(worker.project) == [("ann", "a", 1, 0)]
        await worker.recorder.record_shown_items(late.request_id, ["a"])
        assert read_pairs(worker.project) == [("ann", "a", 1, 0), ("bob", "a", 1, 0)]


async def append_format_1(worker, entry, owners=()):
    """Log a response or a report as version 0.1.0 did, and return its position."""
    payload = orjson.dumps((1, isinstance(entry, ResponseEntry), *entry))
    owner_keys = b"".join(pack_key(hash_node_id("user", owner)) for owner in owners)
    return (await worker.store.impressions.append_entries([PendingEntry(owner_keys, b"", payload)]))[1]


async def test_migration_removes_ids_and_keeps_feedback(two_workers, server):
    worker, _ = two_workers
    client, get_key = server.client, worker.get_results_key
    await worker.store.delete_node("user", "deleted-earlier")
    counted, leaked = (
        ResponseEntry.from_result(worker.build_result("ann", ids, top_k=top_k), False)._replace(experiment="")
        for ids, top_k in [(["bob"], None), (["deleted-earlier"], 1)]
    )
    position = await append_format_1(worker, counted, ["ann"])
    await append_format_1(worker, leaked, ["ann", "deleted-earlier"])
    reported = ["deleted-earlier", DELETED_USER, "bob", "cy"]
    last_position = await append_format_1(worker, (counted.request_id, reported))
    await append_format_1(worker, (counted.request_id, [DELETED_USER, "dan"]))  # Not counted yet.
    feedback = {
        hash_request_id(f"unknown-{index}"): [None, 0, [DELETED_USER] * 9000, {}]
        for index in range(4)  # More than one step can read.
    }
    feedback[hash_request_id(counted.request_id)] = [
        position,
        0,
        reported,
        {"trust": {"bob": 2**50, DELETED_USER: 2**50}},
    ]
    client.hset(get_key("feedback"), mapping={key: orjson.dumps(value) for key, value in feedback.items()})
    client.rpush(get_key("ages"), b"%016d" % get_wall_time() + b"".join(feedback))
    results = {"answers": last_position, "events": (await worker.recorder._logs.events.read_extent()).last}
    client.hset(get_key("state"), mapping={"version": 7, "format": 1, "results": orjson.dumps(results)})

    await delete_user(worker)
    assert find_keys_containing(client, "deleted-") == []
    await worker.store.add_events([Event("trust", "ann", "cy", request_id=counted.request_id)])
    assert read_pairs(worker.project) == [("ann", "bob", 3, 1), ("ann", "cy", 4, 1), ("ann", "dan", 5, 0)]
    assert (client.hlen(get_key("feedback")), client.hlen(get_key("unmatched"))) == (1, 4)


def test_delete_endpoint_leaves_id_in_no_key_export_or_response(tmp_path, redis_server):
    trust = [
        Event("trust", *pair) for pair in [("ann", "bob"), ("bob", DELETED_USER), ("bob", "cy"), (DELETED_USER, "cy")]
    ]
    project = StoreProject(tmp_path, redis_server.url, [make_click(DELETED_USER, "a"), *trust])
    buckets = {
        "control": {"model": "adamic-adar", "weight": 1},
        "next": {"model": "popularity", "shadow": True, "sample": 1},
    }
    project.settings["store"]["url"] = redis_server.url
    project.settings["scenarios"] = {"friends": {"task": "u2u", "model": "adamic-adar", "budget_ms": 20_000}}
    project.settings["experiments"] = {"trial": {"scenario": "friends", "buckets": buckets}}
    update_config(tmp_path, **project.settings)
    project.load()
    request = {"scenario": "friends", "source": "ann", "candidates": [DELETED_USER, "cy"]}
    with ServiceProcess(tmp_path) as service:
        request_ids = [service.post("rerank", **request, **options)["request_id"] for options in ({"top_k": 2}, {})]
        service.post("impressions", request_id=request_ids[1], items=[DELETED_USER, "cy"])
        event = {"edge": "trust", "source": "ann", "request_id": request_ids[0]}
        service.post("events", events=[event | {"target": DELETED_USER}])
        service.post("rerank", scenario="friends", source=DELETED_USER, candidates=["bob"], top_k=1)
        assert service.http.get("/v1/experiments/trial").json()["buckets"]["control"]["clicks"] == 1
        service.post("rerank", scenario="friends", source=DELETED_USER, candidates=["bob"], top_k=1)
        assert find_keys_containing(redis_server.client, DELETED_USER)

        assert service.http.delete(f"/v1/nodes/user/{DELETED_USER}").status_code == 204
        assert find_keys_containing(redis_server.client, DELETED_USER) == []
        service.post("impressions", request_id=request_ids[0], items=[DELETED_USER, "cy"])
        service.post("events", events=[event | {"target": "cy"}])
        assert service.http.get("/v1/experiments/trial").json()["buckets"]["control"]["clicks"] == 2
        assert [item["id"] for item in service.post("rerank", **request, top_k=2)["items"]] == ["cy"]
        recommended = service.http.post("/v1/recommend", json={"scenario": "friends", "source": "ann"})
        assert recommended.status_code == 200 and DELETED_USER not in recommended.text
        service.post(
            "rerank", scenario="friends", source=DELETED_USER, candidates=["bob"], top_k=1
        )  # Flushed at SIGTERM.
    assert find_keys_containing(redis_server.client, DELETED_USER) == []
    assert [(target, label) for _, target, _, label in read_pairs(project, "friends")[:2]] == [("cy", 1), ("cy", 0)]
    result = run_command(tmp_path, "events", "export", "--edge", "trust", "-o", "events.csv")
    assert result.returncode == 0, result.stderr
    assert DELETED_USER not in (tmp_path / "events.csv").read_text() + (tmp_path / "pairs.csv").read_text()
