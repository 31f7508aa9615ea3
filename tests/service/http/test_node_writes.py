"""Hides, deletions and attribute updates, on two replicas of one worker each and a real Redis."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import ServiceProcess, update_config
from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_service.cache.graph_cache import MAX_STALENESS_SECONDS
from agcn_service.store.worker_registry import EXPIRY_TICKS

REGISTRY_KEY = "agcn:{events}:workers"


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("node-writes")
    (directory / "clicks.csv").write_text("user,item\nu1,i1\nu1,i2\nu2,i2\n")
    (directory / "users.csv").write_text("user,age\nu1,30\n")
    (directory / "items.csv").write_text("item,price\ni1,5\n")
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    nodes = {
        node_type: {"file": f"{node_type}s.csv", "column": node_type, "attributes": {attribute: "number"}}
        for node_type, attribute in (("user", "age"), ("item", "price"))
    }
    scenarios = {"feed": {"task": "u2i", "model": "popularity", "budget_ms": 5000}}
    edges = {"click": {"file": "clicks.csv", **endpoints}}
    agcn.load(config=update_config(directory, edges=edges, nodes=nodes, scenarios=scenarios, store={"url": server.url}))
    with ExitStack() as stack:
        yield [stack.enter_context(ServiceProcess(directory)) for _ in range(2)]


@contextmanager
def pause_replica(replica):
    replica.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        replica.process.send_signal(signal.SIGCONT)


def rerank_items(replica, candidates, source="u1", **fields):
    response = replica.post("rerank", scenario="feed", source=source, candidates=candidates, **fields)
    return [item["id"] for item in response["items"]]


def hide_item(replica, item):
    return replica.http.post("/v1/nodes", json={"nodes": [{"type": "item", "id": item, "hidden": True}]})


def delete_item(replica, item):
    return replica.http.delete(f"/v1/nodes/item/{item}")


def wait_for_recovery(replicas):
    wait_until(lambda: all(replica.http.get("/readyz").json()["store"] == "up" for replica in replicas))


@pytest.mark.parametrize("remove_item", [hide_item, delete_item])
def test_remove_item_succeeds_only_after_every_worker_applied_it(replicas, server, remove_item):
    item = remove_item.__name__
    with ThreadPoolExecutor(1) as executor:
        with pause_replica(replicas[1]):
            response = executor.submit(remove_item, replicas[0], item)
            wait_until(lambda: not rerank_items(replicas[0], [item]))
            time.sleep(2 * MAX_STALENESS_SECONDS)
            assert not response.done()
        assert response.result().is_success
    with server.freeze():
        assert [rerank_items(replica, [item, "i1"], budget_ms=20) for replica in replicas] == [["i1"]] * 2
    wait_for_recovery(replicas)


def test_hide_returns_503_when_redis_freezes_after_the_commit(replicas, server):
    initial_barrier = server.client.hget(REGISTRY_KEY, "barrier")
    with ThreadPoolExecutor(1) as executor, pause_replica(replicas[1]):
        response = executor.submit(hide_item, replicas[0], "unconfirmed")
        wait_until(lambda: server.client.hget(REGISTRY_KEY, "barrier") != initial_barrier)
        with server.freeze():
            assert response.result().status_code == 503
    wait_for_recovery(replicas)


def test_hide_succeeds_after_an_unresponsive_worker_expires(replicas, server):
    def count_workers():
        return sum(field.startswith(b"worker:") for field in server.client.hkeys(REGISTRY_KEY))

    with pause_replica(replicas[1]):
        assert hide_item(replicas[0], "expired").status_code == 200
        assert count_workers() == 1
    wait_until(lambda: count_workers() == 2)
    assert rerank_items(replicas[1], ["expired"]) == []


def test_heartbeat_after_an_outage_expires_no_worker(replicas, server):
    with pause_replica(replicas[1]):
        initial_fields = set(server.client.hkeys(REGISTRY_KEY))
        outage_start = int((time.time() - 100 * EXPIRY_TICKS) * 1e6)
        server.client.hset(REGISTRY_KEY, "tick_time", outage_start)
        wait_until(lambda: int(server.client.hget(REGISTRY_KEY, "tick_time")) != outage_start)
        assert set(server.client.hkeys(REGISTRY_KEY)) == initial_fields


def test_delete_removes_exactly_the_node_with_any_accepted_id(replicas):
    service = replicas[0]
    users = [
        "a\n",
        "a\nb",
        "\r\n",
        "a/",
        "/a//b",
        ".",
        "..",
        "a/../b",
        "%61",
        "%",
        "a?b#c",
        "a\0",
        "😀" * MAX_TEXT_LENGTH,
    ]
    other_users = ["a", "b", "\ufffd"]
    service.post("events", events=[{"edge": "click", "source": user, "target": "i1"} for user in users + other_users])

    def delete_user(user):  # Clients remove the path segments `.` and `..` unless they are percent-encoded.
        return service.http.delete("/v1/nodes/user/" + quote(user, safe="").replace(".", "%2E")).status_code

    with ThreadPoolExecutor(len(users)) as executor:
        assert list(executor.map(delete_user, users)) == [204] * len(users)
    assert service.http.delete("/v1/nodes/user/%FF").json()["field"] == "id"
    remaining = [user for user in users + other_users if not rerank_items(service, ["i1"], user, exclude_seen=True)]
    assert remaining == other_users
    assert "/v1/nodes/{type}/{id}" in service.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(("node_type", "valid", "invalid"), [("item", "price", "age"), ("user", "age", "price")])
def test_update_rejects_an_attribute_of_another_node_type(replicas, node_type, valid, invalid):
    nodes = [{"type": node_type, "id": "x", "attributes": {name: 1}} for name in (valid, invalid)]
    response = replicas[0].http.post("/v1/nodes", json={"nodes": nodes})
    assert (response.status_code, response.json()["field"]) == (422, f"nodes.1.attributes.{invalid}")
    assert replicas[0].post("nodes", nodes=nodes[:1]) == {"accepted": 1}


def test_readyz_reports_read_only_while_the_store_is_full(replicas, server):
    server.client.config_set("maxmemory", 1)
    try:
        wait_until(lambda: replicas[0].http.get("/readyz").raise_for_status().json()["store"] == "read-only")
        initial_tick = int(server.client.hget(REGISTRY_KEY, "tick"))
        wait_until(lambda: int(server.client.hget(REGISTRY_KEY, "tick")) > initial_tick)  # Heartbeats continue.
    finally:
        server.client.config_set("maxmemory", 0)
    wait_for_recovery(replicas)
