"""The GPU table of docs/gpu.md, on Globo. It fails if the GPU's scores differ from the CPU's by over 1e-4."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import AGCN_COMMAND, ServiceProcess
from agcn_core.config.loader import load_config
from agcn_core.scorers.batch_scoring import count_cpu_cores
from agcn_service.jobs.benchmark import benchmark_scenario
from agcn_service.jobs.throughput import BATCH_SIZES
from datasets import write_config
from harness import RequestBody, open_harness, time_command, time_requests, time_warm_reranks

P99_LIMIT_MS = 10
CONNECTION_COUNTS = (4, 16, 32, 64, 128)
REQUESTS_PER_CONNECTION = 1000


def time_connection(port: int, bodies: list[RequestBody], start_time: float) -> tuple[np.ndarray, float]:
    """Send `bodies` from `start_time` on. Return their milliseconds, and the time of the last response."""
    time.sleep(max(0, start_time - time.perf_counter()))
    return time_requests(port, "rerank", bodies), time.perf_counter()


def measure_highest_rate(port: int, bodies: list[RequestBody]) -> str:
    """Add connections, each of which sends one request at a time, until the p99 exceeds P99_LIMIT_MS."""
    best = f"none with a p99 under {P99_LIMIT_MS} ms"
    for connection_count in CONNECTION_COUNTS:
        parts = [np.roll(bodies, -37 * index)[:REQUESTS_PER_CONNECTION].tolist() for index in range(connection_count)]
        with ProcessPoolExecutor(connection_count, get_context("fork")) as pool:
            start_time = time.perf_counter() + 1 + connection_count / 20
            results = list(pool.map(partial(time_connection, port, start_time=start_time), parts))
        latencies = np.concatenate([milliseconds for milliseconds, _ in results])
        rate = len(latencies) / (max(end_time for _, end_time in results) - start_time)
        summary = f"{rate:,.0f} a second on {connection_count} connections, p99 {np.percentile(latencies, 99):.1f} ms"
        print(summary, flush=True)
        if np.percentile(latencies, 99) > P99_LIMIT_MS:
            break
        best = summary
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda", help="cpu checks this script.")
    options = parser.parse_args()
    os.environ |= {"AGCN_DEVICE": "cuda", "AGCN_ENGINE__BACKEND": options.backend}
    worker_count = max(1, count_cpu_cores() - 5)  # The engine, Redis and the clients need the other cores.
    rows = {}
    with tempfile.TemporaryDirectory() as directory:
        models_directory, config_path = Path(directory), write_config(options.data, "globo", Path(directory))
        model_directory = models_directory / "globo-u2i-seed0"
        seconds = time_command([*AGCN_COMMAND, "train", "u2i", "--config", config_path, "-o", model_directory])
        rows["`agcn train` on Globo"] = f"{seconds:.0f} s"
        with open_harness(options.data, "globo", models_directory) as harness:
            reports, notes = benchmark_scenario(load_config(harness.config_path), harness.server.url, "u2i", 640)
            print(*notes, sep="\n", flush=True)
            rows[f"The engine, in batches of {BATCH_SIZES[-1]}"] = f"{reports[1].throughputs[-1]:,.0f} pairs a second"
            with ServiceProcess(harness.project_directory, "--workers", worker_count) as service:
                wait_until(lambda: service.get_metric("agcn_workers") == worker_count, timeout_seconds=300)
                wait_until(lambda: service.get_metric("agcn_engine_up") == 1, timeout_seconds=300)
                bodies = [body | {"budget_ms": 1000} for body in harness.traffic.sample_bodies("u2i", 5000)]
                time_requests(service.port, "rerank", bodies)  # Fills the engine's cache.
                latencies = time_warm_reranks(service.port, harness.traffic, "u2i", 1000, request_count=300)
                rows["`/v1/rerank` of 1,000 candidates"] = f"a median of {np.median(latencies):.2f} ms"
                rows[f"`/v1/rerank` of 100, on {count_cpu_cores()} cores"] = measure_highest_rate(service.port, bodies)
    print(f"\n| On the backend {options.backend} | Result |\n|---|---|")
    print(*(f"| {title} | {result} |" for title, result in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
