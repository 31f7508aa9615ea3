"""`agcn events consume` beside `/v1/events`, on Globo's clicks. The broker is librdkafka's built-in cluster."""

import argparse
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

import orjson

from agcn.testing.kafka_cluster import MockKafkaCluster
from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import AGCN_COMMAND, ServiceProcess
from globo_events import set_up_project
from harness import time_requests

HTTP_EVENT_COUNT, HTTP_BATCH_SIZE = 50_000, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--events", type=int, default=200_000, help="The records to consume, of one event each.")
    parser.add_argument("--attributes", type=int, default=7, help="How many of the seven attributes each one has.")
    options = parser.parse_args()
    cluster = MockKafkaCluster("clicks")
    with tempfile.TemporaryDirectory() as temp_directory, run_redis_server() as server:
        _, events, _ = set_up_project(
            options.data,
            Path(temp_directory),
            store={"url": server.url},
            streams={"clicks": {"kafka": cluster.settings, "topic": "clicks"}},
        )
        for event in events:
            event["attributes"] = dict(islice(event["attributes"].items(), options.attributes))
        cluster.produce(map(orjson.dumps, events[: options.events]))

        def count_logged() -> int:
            return server.client.xlen("agcn:{events}:log")

        with subprocess.Popen([*AGCN_COMMAND, "events", "consume", "clicks"], cwd=temp_directory) as consumer:
            try:
                wait_until(count_logged, 120)
                started, first_count = time.perf_counter(), count_logged()
                wait_until(lambda: count_logged() == options.events, 600)
                kafka_rate = (options.events - first_count) / (time.perf_counter() - started)
            finally:
                consumer.terminate()
        later = [event | {"id": number} for number, event in enumerate(events[options.events :][:HTTP_EVENT_COUNT])]
        bodies = [{"events": later[start : start + HTTP_BATCH_SIZE]} for start in range(0, len(later), HTTP_BATCH_SIZE)]
        with ServiceProcess(temp_directory) as service:
            http_rate = 1000 * len(later) / time_requests(service.port, "events", bodies).sum()
    print(
        f"Kafka: {kafka_rate:,.0f} events a second, {kafka_rate / http_rate:.2f} times /v1/events ({http_rate:,.0f})."
    )


if __name__ == "__main__":
    main()
