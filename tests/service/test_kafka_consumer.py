"""`agcn events consume` against librdkafka's built-in cluster, over the wire. No real broker is involved."""

import json
import subprocess
import time
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

import agcn
from agcn.testing.kafka_cluster import MockKafkaCluster
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import AGCN_COMMAND, END, ServiceProcess, run_command, update_config
from agcn_core.config.loader import load_config


@pytest.fixture
def cluster(tmp_path, redis_server):
    cluster = MockKafkaCluster("orders")
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    config = update_config(
        tmp_path,
        edges={"buy": {**endpoints, "time": "time", "id": "id", "attributes": {"amount": "number"}}},
        scenarios={"feed": {"task": "u2i", "model": "popularity"}},
        streams={"shop": {"kafka": cluster.settings, "topic": "orders"}},
        store={"url": redis_server.url},
    )
    agcn.load(config=config)
    return cluster


@contextmanager
def run_consumer(directory):
    with subprocess.Popen([*AGCN_COMMAND, "events", "consume", "shop"], cwd=directory) as process:
        try:
            yield process
        finally:
            process.kill()


def encode_event(user, **fields):
    return json.dumps({"edge": "buy", "source": user, "target": "i1", **fields}).encode()


def read_logged_events(directory):
    assert run_command(directory, "events", "export", "--edge", "buy", "-o", "logged.parquet").returncode == 0
    return pq.read_table(directory / "logged.parquet").to_pylist()


def test_consumer_sets_bad_records_aside_and_reports_metrics(tmp_path, cluster):
    batch = b'{"events": [%s, %s]}' % (encode_event("b", id="own"), encode_event("c", time=END - 1))
    bad_records = [
        b"\xff{",
        None,
        b"[]",
        encode_event(""),
        encode_event("x", edge="view"),
        encode_event("x", time=9e12),
    ]
    cluster.produce([encode_event("a"), batch, *bad_records, encode_event("b", id="own")], END)
    with run_consumer(tmp_path) as consumer, ServiceProcess(tmp_path) as service:
        wait_until(lambda: cluster.count_committed() == 9, 60)
        wait_until(lambda: service.get_metric("agcn_stream_rejected_records", stream="shop") == 6, 30)
        assert [service.get_metric("agcn_stream_events", result=name) for name in ("accepted", "duplicate")] == [3, 1]
        wait_until(lambda: service.get_metric("agcn_stream_report_timestamp_seconds") > time.time() - 5, 30)
        wait_until(lambda: service.get_metric("agcn_stream_lag_records") == 0, 30)
        buy = load_config(tmp_path / "agcn.yaml").edges["buy"].model_dump(mode="json", exclude_defaults=True)
        for record_count, (new_edge, edge) in enumerate([("cart", "buy"), ("wish", "wish")], 10):
            agcn.load(config=update_config(tmp_path, edges={new_edge: buy}, scenarios={"feed": {"edge": "buy"}}))
            cluster.produce([encode_event("b", edge=edge, id="own")])
            wait_until(lambda count=record_count: cluster.count_committed() == count, 30)
        consumer.terminate()
        assert consumer.wait(30) == 0
    events = {row["user"]: (row["id"], row["time"].timestamp() * 1000) for row in read_logged_events(tmp_path)}
    assert events == {"a": ("orders:0:0:0", END), "b": ("own", END), "c": ("orders:1:0:1", END - 1)}
    rejected = [json.loads(line) for line in (tmp_path / "rejected/shop.jsonl").read_text().splitlines()]
    fields = sorted(entry["error"].partition(":")[0] for entry in rejected)
    assert fields == ["body", "body", "events.0", "events.0.edge", "events.0.source", "events.0.time"]


def test_consumer_loses_and_doubles_nothing_when_killed_or_the_store_fails(tmp_path, cluster, redis_server):
    def count_logged():
        return redis_server.client.xlen("agcn:{events}:log")

    cluster.produce(encode_event(f"u{number}") for number in range(30_000))
    with run_consumer(tmp_path):
        wait_until(lambda: count_logged() > 3000, 60)
    assert cluster.count_committed() <= count_logged() < 30_000
    with run_consumer(tmp_path):
        wait_until(lambda: count_logged() == 30_000, 60)
        wait_until(lambda: cluster.count_committed() == 30_000, 30)
        with redis_server.freeze():
            cluster.produce(encode_event(f"v{number}") for number in range(10))
            time.sleep(3)
            assert cluster.count_committed() == 30_000
        wait_until(lambda: cluster.count_committed() == 30_010, 60)
    users = [row["user"] for row in read_logged_events(tmp_path)]
    assert len(users) == len(set(users)) == 30_010


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ({"kafka": {"no.such.setting": "secret"}}, 'No such configuration property: "no.such.setting"'),
        ({"kafka": {"bootstrap.servers": None}}, 'kafka needs "bootstrap.servers"'),
        ({"rejected": "agcn.yaml/rejected"}, "Set the stream's `rejected`"),
    ],
)
def test_consumer_names_an_invalid_setting(tmp_path, cluster, stream, message):
    update_config(tmp_path, streams={"shop": stream})
    result = run_command(tmp_path, "events", "consume", "shop")
    assert result.returncode == 1 and message in result.stderr and "secret" not in result.stderr
