"""A public data set in a real Redis, requests sampled from its newest edges, and an HTTP client that times them."""

import argparse
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

import agcn
from agcn.testing.redis_server import run_redis_server
from agcn_core.config.loader import load_config
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.tables.graph_reader import read_edges
from agcn_core.timestamps import NO_TIMESTAMP
from datasets import BENCHMARKS, write_config

SAMPLED_EDGE_COUNT = 60_000  # Requests are sampled from this many of the newest edges.
WARM_UP_REQUESTS = 200
TIMED_REQUESTS = 2000
_RECEIVE_BYTES = 1 << 17

RequestBody = dict[str, Any]


def build_argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--models", type=Path, default=Path(".agcn/quality-test/models"), help="From quality.py.")
    return parser


class TrafficSampler:
    """Samples sources and candidates from the newest edges. Candidates are weighted by their number of edges.

    A `node_type` is "u" for users or "i" for items, as in the name of a task.
    """

    def __init__(self, config_path: Path) -> None:
        batches = list(read_edges(load_config(config_path)))
        times = np.concatenate([batch.time for batch in batches])
        self._rng = np.random.default_rng(11)
        order = self._rng.permutation(len(times)) if times[0] == NO_TIMESTAMP else np.argsort(times, kind="stable")
        self._all_ids = {
            "u": pa.chunked_array([batch.source_ids for batch in batches]).cast(pa.string()),
            "i": pa.chunked_array([batch.target_ids for batch in batches]).cast(pa.string()),
        }
        self.newest_time = int(times.max())
        newest = order[-SAMPLED_EDGE_COUNT:]
        self.recent_ids = {node_type: np.array(ids.take(newest)) for node_type, ids in self._all_ids.items()}

    def find_highest_degree_ids(self, node_type: str, count: int) -> list[str]:
        counts = self._all_ids[node_type].value_counts()
        return counts.field(0).take(np.argsort(-counts.field(1).to_numpy())[:count]).to_pylist()

    def find_trending_items(self, count: int) -> list[str]:
        """Return the most frequent targets of the newest edges, as the service counts them."""
        items, counts = np.unique(self.recent_ids["i"][-RECENT_EVENT_COUNT:], return_counts=True)
        return items[np.argsort(-counts, kind="stable")[:count]].tolist()

    def sample_candidates(self, node_type: str, count: int) -> list[str]:
        distinct_ids: dict[str, None] = {}
        while len(distinct_ids) < count:
            distinct_ids |= dict.fromkeys(self._rng.choice(self.recent_ids[node_type], 10 * count).tolist())
        return list(distinct_ids)[:count]

    def sample_bodies(self, task: str, request_count: int, candidate_count: int = 100) -> list[RequestBody]:
        """Return the bodies of rerank requests. No user repeats until all recent users have been used."""
        source_type, target_type = task.split("2")
        users = np.resize(self._rng.permutation(np.unique(self.recent_ids["u"])), request_count).tolist()
        sources = users if source_type == "u" else self._rng.choice(self.recent_ids["i"], request_count).tolist()
        return [
            {
                "scenario": task,
                "source": source,
                "user": user,
                "candidates": self.sample_candidates(target_type, candidate_count),
            }
            for source, user in zip(sources, users, strict=True)
        ]


class Harness(NamedTuple):
    config_path: Path
    traffic: TrafficSampler
    server: Any  # A RedisServer or a RedisTestCluster.

    @property
    def project_directory(self) -> Path:
        return self.config_path.parent


@contextmanager
def open_harness(
    data_directory: Path,
    dataset: str,
    models_directory: Path,
    run_server: AbstractContextManager[Any] | None = None,
) -> Iterator[Harness]:
    """Load one data set into a store, with default settings and an A/A experiment of AGCN on each scenario.

    `run_server` provides the store. The default is a single Redis server. A scenario without a model is not served.
    """
    names = {benchmark.task: name for name, benchmark in BENCHMARKS.items() if benchmark.dataset == dataset}
    names = {task: name for task, name in names.items() if (models_directory / f"{name}-seed0").exists()}
    buckets = {task: {bucket: {"weight": 0.5, "model": f"models/{task}"} for bucket in "ab"} for task in names}
    experiments = {task: {"scenario": task, "buckets": buckets[task]} for task in names}
    with tempfile.TemporaryDirectory() as temp_directory, run_server or run_redis_server() as server:
        config_path = write_config(
            data_directory, dataset, Path(temp_directory), store={"url": server.url}, experiments=experiments
        )
        for task, name in names.items():
            shutil.copytree(models_directory / f"{name}-seed0", config_path.parent / "models" / task)
        agcn.load(config=config_path)
        yield Harness(config_path, TrafficSampler(config_path), server)


def time_command(command: list[Any]) -> float:
    """Return the command's wall time in seconds."""
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def encode_request(endpoint: str, body: RequestBody) -> bytes:
    content = orjson.dumps(body)
    headers = f"POST /v1/{endpoint} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{headers}Content-Length: {len(content)}\r\n\r\n".encode() + content


def parse_content_length(headers: bytes) -> int:
    return int(headers.partition(b"content-length: ")[2].partition(b"\r")[0])


def time_requests(
    port: int, endpoint: str, bodies: list[RequestBody], before_each: Callable[[], object] | None = None
) -> np.ndarray:
    """Send the requests one by one on one connection.

    Returns:
        Each request's milliseconds from the first byte sent to the last byte read.

    Raises:
        RuntimeError: If a response is an error or comes from a fallback.
    """
    durations = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in [encode_request(endpoint, body) for body in bodies]:
            if before_each:
                before_each()
            started = time.perf_counter()
            connection.sendall(request)
            headers, _, content = connection.recv(_RECEIVE_BYTES).partition(b"\r\n\r\n")
            while len(content) < parse_content_length(headers):
                content += connection.recv(_RECEIVE_BYTES)
            durations.append(time.perf_counter() - started)
            if not headers.startswith(b"HTTP/1.1 200") or b'"degraded":"' in content:
                raise RuntimeError(f"/v1/{endpoint} returned an error or a degraded response: {content[-300:]!r}")
    return 1000 * np.array(durations)


def time_warm_reranks(
    port: int, traffic: TrafficSampler, task: str, candidate_count: int = 100, request_count: int = TIMED_REQUESTS
) -> np.ndarray:
    """Return the milliseconds of `request_count` reranks that follow `WARM_UP_REQUESTS` discarded ones."""
    bodies = traffic.sample_bodies(task, WARM_UP_REQUESTS + request_count, candidate_count)
    return time_requests(port, "rerank", bodies)[WARM_UP_REQUESTS:]
