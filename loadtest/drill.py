"""The fault drill: Globo behind a real service on loopback, under steady open-loop load. Run it on an idle machine.

It prints one row for each fault, and exits with status 1 if any check failed.
"""

import asyncio
import gc
import itertools
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import psutil
import uvloop

from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import AGCN_COMMAND, ServiceProcess, update_config
from agcn_core.config.loader import load_config
from agcn_core.graph.adjacency import find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.record_cache import RecordCache
from agcn_service.store.graph_store import GraphStore
from drill_client import EVENTS_PER_BATCH, OpenLoopClient, Response
from harness import Harness, build_argument_parser, encode_request, open_harness, time_requests
from support.bandwidth_proxy import run_proxy
from support.store_faults import break_feed

BUDGET_MS = 50
RECOVERY_LOAD = 0.8  # The load during a store outage, as a share of the measured capacity.
STEADY_LOAD = 0.25  # The load during reloads and loads, as a share of a single connection's throughput.
LINK_MEGABITS_PER_SECOND = 400


def count_failures(responses: list[Response]) -> int:
    return sum(response.status != 200 for response in responses)


def count_full_responses(responses: list[Response]) -> int:
    return sum(response.is_full for response in responses)


def compute_p99_ms(responses: list[Response]) -> float:
    return float(np.percentile([response.latency_ms for response in responses], 99))


def compute_recovery_seconds(responses: list[Response], outage_end: float) -> float:
    """Return the time from `outage_end` to the start of the first whole second without a fallback."""
    fallback_times = [
        response.scheduled_time
        for response in responses
        if response.scheduled_time > outage_end and not response.is_full
    ]
    for start, end in itertools.pairwise([outage_end, *fallback_times, responses[-1].scheduled_time]):
        if end - start > 1:
            return start - outage_end
    return np.inf


class Drill:
    """The checks on one service process. `passed` becomes false when one of them fails."""

    def __init__(self, harness: Harness, service: ServiceProcess, candidates: list[str] | None = None) -> None:
        """`candidates` replaces the sampled candidates of every request."""
        self.harness = harness
        self.service = service
        self.passed = True
        self.bodies = [body | {"top_k": 10} for body in harness.traffic.sample_bodies("u2i", 4000)]
        if candidates:
            self.bodies = [body | {"candidates": candidates} for body in self.bodies]
        # A long budget, because the cache is cold and `time_requests` accepts no fallback.
        latencies = time_requests(service.port, "rerank", [body | {"budget_ms": 10_000} for body in self.bodies])
        self.single_connection_rate = 1000 / latencies.mean()
        self.steady_rate = STEADY_LOAD * self.single_connection_rate
        self.capacity = 0.0

    def create_client(self) -> OpenLoopClient:
        return OpenLoopClient(self.service.port, [encode_request("rerank", body) for body in self.bodies])

    def get_memory_mib(self) -> int:
        return int(psutil.Process(self.service.process.pid).memory_info().rss >> 20)

    def report_result(self, fault: str, observation: str, passed: bool) -> None:
        print(f"| {fault} | {observation} | {'yes' if passed else 'NO'} |", flush=True)
        self.passed &= bool(passed)

    async def are_events_stored_once(self, client: OpenLoopClient) -> bool:
        """Return whether the user of each acknowledged batch has exactly `EVENTS_PER_BATCH` edges."""
        store = await GraphStore.connect(load_config(self.harness.config_path), self.harness.server.url)
        keys = hash_node_ids("user", list(client.acknowledgement_times))
        cache = RecordCache.from_byte_limit(store.metadata.graph_schema, 64 << 20)
        cache.put_records(keys, await store.read(keys))
        await store.close()
        nodes = cache.graph.nodes[find_slots(cache.graph, keys)]
        return len(keys) > 0 and bool((nodes["end"] - nodes["start"] == EVENTS_PER_BATCH).all())

    async def measure_capacity(self) -> None:
        """Raise the open-loop rate until over 5% of responses are fallbacks, and keep the peak rate of full ones."""
        client = self.create_client()
        rate = self.single_connection_rate / 2
        peak_rate = 0.0
        while (full_rate := count_full_responses(await client.send_during(rate, asyncio.sleep(2))) / 2) > 0.95 * rate:
            peak_rate = full_rate
            rate *= 1.1
        self.capacity = max(peak_rate, full_rate)

    async def check_outage(self, fault: str, inject_outage: Callable[[], float]) -> None:
        """`inject_outage` blocks until the store is available again, and returns the time when the outage began."""
        client = self.create_client()
        rate = RECOVERY_LOAD * self.capacity
        outage_start = outage_end = 0.0

        async def run_outage() -> None:
            nonlocal outage_start, outage_end
            await asyncio.sleep(2)
            outage_start = await asyncio.to_thread(inject_outage)
            outage_end = time.perf_counter()
            await asyncio.sleep(10)

        writer = asyncio.create_task(client.write_events(fault))
        responses = await client.send_during(rate, run_outage())
        writer.cancel()
        p99_ms = compute_p99_ms(responses)
        failure_count = count_failures(responses)
        recovery_seconds = compute_recovery_seconds(responses, outage_end)
        acknowledged_in_outage = any(
            outage_start + 0.05 < timestamp < outage_end - 0.05 for timestamp in client.acknowledgement_times.values()
        )
        stored_once = await self.are_events_stored_once(client)
        reads_passed = not failure_count and p99_ms <= BUDGET_MS + 10 and recovery_seconds <= 3
        writes_passed = set(client.write_error_counts) == {503} and not acknowledged_in_outage and stored_once
        observation = (
            f"{failure_count} failed, p99 {p99_ms:.0f} ms, normal after {recovery_seconds:.1f} s; "
            f"{client.write_error_counts[503]} writes got 503; "
            f"{rate:.0f} requests a second, of a capacity of {self.capacity:.0f}"
        )
        self.report_result(fault, observation, reads_passed and writes_passed)

    def freeze_store(self, seconds: float = 10) -> float:
        with self.harness.server.freeze():
            outage_start = time.perf_counter()
            time.sleep(seconds)
        return outage_start

    def freeze_and_invalidate(self) -> float:
        """Freeze the store for 3 s, and then make every cached record stale, which a freeze alone does not do."""
        outage_start = self.freeze_store(3)
        break_feed(self.harness.server.client)
        return outage_start

    def restart_store(self) -> float:
        self.harness.server.kill()
        outage_start = time.perf_counter()
        time.sleep(2)
        self.harness.server.start()
        return outage_start

    async def check_overload(self) -> None:
        client = self.create_client()
        rate = 3 * self.capacity
        await client.send_during(rate, asyncio.sleep(5))
        memory_before = self.get_memory_mib()
        responses = await client.send_during(rate, asyncio.sleep(30))
        full_rate = count_full_responses(responses) / 30
        memory_after = self.get_memory_mib()
        observation = (
            f"{full_rate:.0f} full responses a second, {full_rate / self.capacity:.0%} of the peak; "
            f"p99 {compute_p99_ms(responses):.0f} ms; {memory_before} to {memory_after} MiB"
        )
        passed = full_rate > 0.7 * self.capacity and memory_after < 1.1 * memory_before
        self.report_result(
            f"{rate:.0f} requests a second for 30 s", observation, passed and not count_failures(responses)
        )

    async def check_reloads(self) -> None:
        model_directory = self.harness.project_directory / "models/u2i"
        backup_directory = model_directory.with_name("backup")
        staging_directory = model_directory.with_name("staging")
        client = self.create_client()

        def replace_model(index: int) -> None:
            reload_count = self.service.get_metric("agcn_reloads_total")
            shutil.copytree(backup_directory, staging_directory, copy_function=shutil.copy)
            if index == 25:
                (staging_directory / "model.onnx").write_bytes(b"corrupt")
            model_directory.rename(model_directory.with_name(f"old{index}"))
            staging_directory.rename(model_directory)
            wait_until(lambda: self.service.get_metric("agcn_reloads_total") > reload_count)

        def replace_models() -> None:
            for index in range(50):
                replace_model(index)

        shutil.copytree(model_directory, backup_directory)
        memory_before = self.get_memory_mib()
        responses = await client.send_during(self.steady_rate, asyncio.to_thread(replace_models))
        memory_after = self.get_memory_mib()
        failure_count = count_failures(responses)
        fallback_count = len(responses) - count_full_responses(responses)
        observation = (
            f"{failure_count} of {len(responses):,} failed, {fallback_count} fell back; "
            f"{memory_before} to {memory_after} MiB"
        )
        passed = not failure_count and memory_after < 1.1 * memory_before
        self.report_result("50 model reloads, one of them corrupt", observation, passed)

    async def check_load_with_killed_worker(self) -> None:
        async def load_and_kill_worker() -> None:
            command = [*AGCN_COMMAND, "load", "--config", str(self.harness.config_path)]
            load_process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
            await asyncio.sleep(4)
            children = psutil.Process(self.service.process.pid).children()
            next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
            if exit_status := await load_process.wait():
                raise RuntimeError(f"`agcn load` exited with status {exit_status}.")
            await asyncio.sleep(2)

        client = self.create_client()
        writers = [asyncio.create_task(client.write_events(f"load{index}")) for index in range(4)]
        responses = await client.send_during(self.steady_rate, load_and_kill_worker())
        for writer in writers:
            writer.cancel()
        observation = (
            f"{EVENTS_PER_BATCH * len(client.acknowledgement_times):,} events acknowledged; "
            f"{count_failures(responses)} requests failed with the worker"
        )
        passed = await self.are_events_stored_once(client)
        self.report_result("A load under traffic and events, and a worker killed", observation, passed)


def run_slow_link_drill(harness: Harness) -> bool:
    """Freeze Redis behind a bandwidth limit while the largest records are requested, and return whether it passed."""
    fault = f"Behind a {LINK_MEGABITS_PER_SECOND} Mbit/s link, Redis frozen for 3 s, reranks of the 100 trending items"
    with run_proxy(harness.server.port, LINK_MEGABITS_PER_SECOND) as url:
        update_config(harness.project_directory, store={"url": url})
        try:
            with ServiceProcess(harness.project_directory) as service:
                drill = Drill(harness, service, harness.traffic.find_trending_items(100))
                uvloop.run(drill.measure_capacity())
                uvloop.run(drill.check_outage(fault, lambda: drill.freeze_store(3)))
                uvloop.run(drill.check_outage("The same, and every cached record stale", drill.freeze_and_invalidate))
        finally:
            update_config(harness.project_directory, store={"url": harness.server.url})
    return drill.passed


def main() -> None:
    options = build_argument_parser(__doc__).parse_args()
    gc.disable()  # A collection in this process would count as the service's latency.
    print("| Fault | Result | Passed |\n|---|---|---|")
    with open_harness(options.data, "globo", options.models, run_redis_server("--appendonly", "yes")) as harness:
        with ServiceProcess(harness.project_directory) as service:
            drill = Drill(harness, service)
            print(f"| None | The steady load is {drill.steady_rate:.0f} requests a second | |")
            uvloop.run(drill.measure_capacity())
            uvloop.run(drill.check_outage("Redis frozen for 10 s", drill.freeze_store))
            uvloop.run(drill.check_outage("Redis killed and restarted", drill.restart_store))
            uvloop.run(drill.check_overload())
            uvloop.run(drill.check_reloads())
        slow_link_passed = run_slow_link_drill(harness)
        with ServiceProcess(harness.project_directory, "--workers", 2) as service:
            wait_until(lambda: service.read_log().count("Worker ready") == 2)
            two_worker_drill = Drill(harness, service)
            uvloop.run(two_worker_drill.check_load_with_killed_worker())
    sys.exit(not (drill.passed and slow_link_passed and two_worker_drill.passed))


if __name__ == "__main__":
    main()
