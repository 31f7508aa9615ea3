"""The speed table of docs/benchmarks.md, with the peer timed in the same run. Run it on an idle machine."""

import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from agcn.testing.redis_server import run_redis_cluster
from agcn.testing.service_process import AGCN_COMMAND, ServiceProcess
from agcn_core.config.loader import load_config
from agcn_core.scorers.batch_scoring import count_cpu_cores, score_pairs
from agcn_core.scorers.factory import open_scorer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.tables.pairs_reader import open_pairs
from agcn_core.tables.writer import write_table
from event_stream import EVENTS_PER_SECOND, EventStream
from harness import (
    TIMED_REQUESTS,
    WARM_UP_REQUESTS,
    Harness,
    build_argument_parser,
    open_harness,
    time_command,
    time_requests,
    time_warm_reranks,
)
from support.store_faults import break_feed

EVENT_BATCH_SIZE = 500
ROUND_COUNT = 5
HEADLINE_TITLE = "Globo u2i, 100 candidates"
STAGES = ("store", "sample", "model", "total")


def measure_peer_ms(data_directory: Path) -> float:
    return float(subprocess.check_output([sys.executable, Path(__file__).with_name("pyg_peer.py"), data_directory]))


def read_stage_seconds(service: ServiceProcess) -> np.ndarray:
    return np.array([service.get_metric("agcn_stage_seconds_sum", stage=stage) for stage in STAGES])


def time_reranks_beside_peer(
    service: ServiceProcess, harness: Harness, data_directory: Path
) -> tuple[float, dict[str, np.ndarray]]:
    """Alternate between the peer and three kinds of rerank, so that a change in the host's speed affects all of them.

    Returns:
        The peer's median, and the latencies of each kind, in milliseconds.
    """
    kinds = {HEADLINE_TITLE: ("u2i", 100), "10 candidates": ("u2i", 10), "Globo i2i": ("i2i", 100)}
    bodies = {
        title: harness.traffic.sample_bodies(task, WARM_UP_REQUESTS + TIMED_REQUESTS, candidate_count)
        for title, (task, candidate_count) in kinds.items()
    }
    for title in kinds:
        time_requests(service.port, "rerank", bodies[title][:WARM_UP_REQUESTS])
    peer_runs, stage_seconds, latencies = [], np.zeros(len(STAGES)), {title: [] for title in kinds}
    for index in range(ROUND_COUNT):
        peer_runs.append(measure_peer_ms(data_directory))
        for title in kinds:
            initial_seconds = read_stage_seconds(service)
            round_bodies = bodies[title][WARM_UP_REQUESTS + index :: ROUND_COUNT]
            latencies[title].append(time_requests(service.port, "rerank", round_bodies))
            if title == HEADLINE_TITLE:
                stage_seconds += read_stage_seconds(service) - initial_seconds
    print("By round, the peer:", peer_runs, "and ours:", np.median(latencies[HEADLINE_TITLE], axis=1).round(2))
    means = (
        f"{stage} {1000 * seconds / TIMED_REQUESTS:.2f} ms"
        for stage, seconds in zip(STAGES, stage_seconds, strict=True)
    )
    print(f"Means inside the service: {', '.join(means)}.")
    return float(np.median(peer_runs)), {title: np.concatenate(parts) for title, parts in latencies.items()}


def time_globo_requests(port: int, harness: Harness) -> dict[str, np.ndarray]:
    """Return the latencies in milliseconds for each of the table's other Globo rows."""

    def invalidate_cache() -> None:
        break_feed(harness.server.client)
        time.sleep(0.12)  # Longer than the worker's poll interval.

    traffic = harness.traffic
    top_items = traffic.find_highest_degree_ids("i", 100)
    top_users = traffic.find_highest_degree_ids("u", 200)
    high_degree_bodies = [{"scenario": "u2i", "source": user, "candidates": top_items} for user in top_users]
    recommend_bodies = [
        {"scenario": "u2i", "source": body["source"]}
        for body in traffic.sample_bodies("u2i", WARM_UP_REQUESTS + TIMED_REQUESTS, candidate_count=0)
    ]
    return {
        "The floor: no candidates, with the source read from Redis": time_warm_reranks(port, traffic, "u2i", 0),
        "1,000 candidates": time_warm_reranks(port, traffic, "u2i", 1000, request_count=300),
        "The 200 busiest users with the busiest items": time_requests(port, "rerank", high_degree_bodies),
        "10 requests a second": time_requests(
            port, "rerank", traffic.sample_bodies("u2i", 100), before_each=lambda: time.sleep(0.1)
        ),
        "`/v1/recommend`": time_requests(port, "recommend", recommend_bodies)[WARM_UP_REQUESTS:],
        "An empty cache": time_requests(port, "rerank", traffic.sample_bodies("u2i", 60), before_each=invalidate_cache),
    }


def time_reranks_beside_events(service: ServiceProcess, harness: Harness) -> tuple[dict[str, np.ndarray], float]:
    """Alternate between reranks with and without events. Return their latencies, and Redis's bytes for each event."""
    latencies: dict[bool, list[np.ndarray]] = {False: [], True: []}
    sent_bytes = {False: 0, True: 0}
    with EventStream(service.port, harness.traffic) as events:
        for period, has_events in enumerate([False, True] * 4):
            if period % 2 == 0:  # Both periods read the same cached records, so the events cause any extra bytes.
                bodies = harness.traffic.sample_bodies("u2i", TIMED_REQUESTS // 4)
                time_requests(service.port, "rerank", bodies)
            sent_bytes[has_events] -= harness.server.client.info("stats")["total_net_output_bytes"]
            with events.run() if has_events else nullcontext():
                latencies[has_events].append(time_requests(service.port, "rerank", bodies))
            time.sleep(0.2)  # Longer than the worker's poll interval.
            sent_bytes[has_events] += harness.server.client.info("stats")["total_net_output_bytes"]
        print(f"Events beside reranks: {events.get_rate():,.0f} a second.")
        event_bytes = (sent_bytes[True] - sent_bytes[False]) / events.get_count()
    titles = {
        False: "Requests whose records are all cached",
        True: f"The same beside {EVENTS_PER_SECOND:,} events a second",
    }
    return {titles[has_events]: np.concatenate(parts) for has_events, parts in latencies.items()}, event_bytes


def time_other_stores(data_directory: Path, models_directory: Path) -> dict[str, np.ndarray]:
    """Return the latencies in milliseconds on the other data sets, and on a cluster."""
    latencies = {}
    for title, dataset, task, run_server in (
        ("Retail u2i", "retail", "u2i", None),
        ("Epinions u2u", "epinions", "u2u", None),
        ("Globo u2i on a cluster of 3 + 3", "globo", "u2i", run_redis_cluster()),
    ):
        with (
            open_harness(data_directory, dataset, models_directory, run_server) as harness,
            ServiceProcess(harness.project_directory) as service,
        ):
            latencies[title] = time_warm_reranks(service.port, harness.traffic, task)
    return latencies


def measure_events_per_second(port: int, harness: Harness) -> float:
    users = harness.traffic.recent_ids["u"].tolist()
    items = harness.traffic.recent_ids["i"].tolist()
    events = [
        {
            "edge": "click",
            "source": user,
            "target": item,
            "id": f"e{index}",
            "attributes": {"session_id": f"s{index // 3}", "click_os": "2"},
        }
        for index, (user, item) in enumerate(zip(users, items, strict=True))
    ]
    bodies = [{"events": events[start : start + EVENT_BATCH_SIZE]} for start in range(0, len(events), EVENT_BATCH_SIZE)]
    return len(events) / (time_requests(port, "events", bodies).sum() / 1000)


def measure_pairs_per_second(harness: Harness) -> dict[str, float]:
    """Return the throughput per core on a million pairs: of scoring alone, and of the whole `agcn score` command."""
    bodies = harness.traffic.sample_bodies("u2i", 10_000)
    sources = np.repeat([body["source"] for body in bodies], 100)
    targets = [candidate for body in bodies for candidate in body["candidates"]]
    pairs_path = harness.project_directory / "pairs.parquet"
    scores_path = harness.project_directory / "scores.parquet"
    write_table(pa.table({"source": sources, "target": targets}), pairs_path)
    command = [*AGCN_COMMAND, "score", "u2i", pairs_path, "-o", scores_path, "--config", harness.config_path]
    command_seconds = time_command(command)

    config = load_config(harness.config_path)
    scorer = open_scorer(config, config.scenarios["u2i"])
    graph = read_graph(config)
    with open_pairs(config, config.scenarios["u2i"], pairs_path) as table:
        score_pairs(scorer, graph, table.pairs.take_rows(np.arange(100)))  # Warm-up.
        started = time.perf_counter()
        score_pairs(scorer, graph, table.pairs)
    scoring_seconds = time.perf_counter() - started
    pairs_per_core = len(targets) / count_cpu_cores()
    return {"Scoring pairs": pairs_per_core / scoring_seconds, "`agcn score`, whole": pairs_per_core / command_seconds}


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--headline", action="store_true", help="Only the first row.")
    options = parser.parse_args()
    with open_harness(options.data, "globo", options.models) as harness:
        with ServiceProcess(harness.project_directory) as service:
            peer_ms, rows = time_reranks_beside_peer(service, harness, options.data)
            headline_ms = float(np.median(rows[HEADLINE_TITLE]))
            print(
                f"Peer: {peer_ms:.1f} ms. Ours: {headline_ms:.2f} ms, {peer_ms / headline_ms:.1f} times faster.",
                flush=True,
            )
            if options.headline:
                return
            rows |= time_globo_requests(service.port, harness)
            event_rows, event_bytes = time_reranks_beside_events(service, harness)
            rows |= event_rows
            memory_mib = psutil.Process(service.process.pid).memory_info().rss >> 20
            events_per_second = measure_events_per_second(service.port, harness)
        started = time.perf_counter()
        with ServiceProcess(harness.project_directory):
            startup_seconds = time.perf_counter() - started
        pair_rates = measure_pairs_per_second(harness)
    rows |= time_other_stores(options.data, options.models)

    print("\n| Request | Median, ms | p99, ms | Median over the first row's |\n|---|---|---|---|")
    for title, latencies in rows.items():
        median_ms = np.median(latencies)
        print(f"| {title} | {median_ms:.2f} | {np.percentile(latencies, 99):.2f} | {median_ms / headline_ms:.2f} |")
    peer_rate = 100_000 / peer_ms  # The peer scores 100 pairs in `peer_ms`.
    for title, rate in pair_rates.items():
        print(f"{title}: {rate:,.0f} pairs a second for each core, {rate / peer_rate:.0f} times the peer's.")
    print(f"Events in batches of {EVENT_BATCH_SIZE}: {events_per_second:,.0f} a second.", end=" ")
    print(f"Redis sends {event_bytes:,.0f} bytes for each event.", end=" ")
    print(f"A worker's memory: {memory_mib} MiB.")
    help_seconds = min(time_command([*AGCN_COMMAND, "--help"]) for _ in range(5))
    print(f"`agcn --help`: {help_seconds:.2f} s. Start to ready: {startup_seconds:.1f} s.")


if __name__ == "__main__":
    main()
