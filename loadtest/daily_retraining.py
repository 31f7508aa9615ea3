"""Replay Globo's last three days as events, with `agcn retrain` after each, under traffic.

A case is a click on one of the 50 trending items that the user has not seen. It is ranked over HTTP, as of its own
time, by the live model and by the first version, which a bucket pins.
"""

import argparse
import resource
import subprocess
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np
import psutil

import agcn
from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import AGCN_COMMAND, ServiceProcess
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.timestamps import DAY, format_time
from globo_events import REPLAY_START, set_up_project
from harness import time_command
from quality import format_markdown_table

BATCH_SIZE = 500
CASES_PER_BATCH = 8
LIST_SIZE = 50
LOG_ENTRIES = 300_000  # Fewer than the three days have, so that the archive becomes the only copy of some.
TRICKLED_EVENT_COUNT = 5000  # The end of a day, which arrives during its retraining.
REQUEST_INTERVAL_SECONDS = 0.05
BUCKETS = {"retrained": "models/u2i", "frozen": "models/u2i/versions/1"}


class Traffic:
    """Sends events and requests. Any failed request raises `agcn.ServiceError`."""

    def __init__(self, client: agcn.Client) -> None:
        self.counts = Counter[str]()
        self._client, self._rng = client, np.random.default_rng(0)
        self._recent_events: deque[dict] = deque(maxlen=RECENT_EVENT_COUNT)

    def find_trending(self) -> list[str]:
        counts = Counter(event["target"] for event in self._recent_events)
        return [item for item, _ in counts.most_common(2 * LIST_SIZE)]

    def send_events(self, events: list[dict]) -> None:
        self._client.send_events(events)
        self._recent_events.extend(events)

    def rerank(self, user: str, candidates: list[str], **options: object) -> list[str]:
        response = self._client.rerank("u2i", user, candidates, **options)
        self.counts.update(requests=1, fallbacks=response.degraded is not None)
        return [item.id for item in response.items]

    def replay_with_cases(self, events: list[dict]) -> np.ndarray:
        """Send `events`, and return the reciprocal rank of each case in each of BUCKETS."""
        rows = []
        for start in range(0, len(events), BATCH_SIZE):
            batch, trending = events[start : start + BATCH_SIZE], self.find_trending()
            self.send_events(batch)
            for event in self._rng.choice(batch, CASES_PER_BATCH):
                edges = self._client.get_node("user", event["source"]).edges
                seen = {edge.id for edge in edges if edge.time < format_time(event["time"])}
                candidates = [item for item in trending if item not in seen][:LIST_SIZE]
                if event["target"] in candidates:
                    options = {"at": event["time"], "budget_ms": 10_000}
                    lists = [self.rerank(event["source"], candidates, bucket=name, **options) for name in BUCKETS]
                    rows.append([1 / (1 + items.index(event["target"])) for items in lists])
        return np.array(rows)

    def run_beside(self, process: subprocess.Popen, events: list[dict]) -> None:
        """Send reranks with the default budget until `process` ends, and one of `events` with each."""
        trending, pending = self.find_trending(), deque(events)
        while process.poll() is None:
            self.rerank(self._recent_events[self._rng.integers(len(self._recent_events))]["source"], trending)
            if pending:
                self.send_events([pending.popleft()])
            time.sleep(REQUEST_INTERVAL_SECONDS)
        self.send_events([*pending])


def format_mean(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def replay_day(service: ServiceProcess, traffic: Traffic, config_path: Path, events: list[dict]) -> list[str]:
    """Return the cells of the day's row."""
    retrained, frozen = traffic.replay_with_cases(events[:-TRICKLED_EVENT_COUNT]).T
    started = time.perf_counter()
    with subprocess.Popen(["nice", *AGCN_COMMAND, "retrain", "--config", config_path]) as process:
        traffic.run_beside(process, events[-TRICKLED_EVENT_COUNT:])
    seconds, newest = time.perf_counter() - started, agcn.list_models("u2i", config=config_path)[-1]
    if newest.live:
        wait_until(lambda: service.get_metric("agcn_model_info", model=newest.model))
    return [
        format_time(events[0]["time"])[:10],
        f"{len(events):,}",
        f"{len(frozen):,}",
        f"{frozen.mean():.3f}",
        f"{retrained.mean():.3f}",
        format_mean(retrained - frozen, "+"),
        f"{seconds:.0f} s, {newest.gate}",
        f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10:,}",
        f"{psutil.Process(service.process.pid).memory_info().rss >> 20:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--samples", type=int, help="`training.samples` of every version, to save time.")
    options = parser.parse_args()
    buckets = {name: {"model": model, "weight": int(name == "retrained")} for name, model in BUCKETS.items()}
    rows = [["Day", "Events", "Cases", "Frozen", "Retrained", "Difference", "Retraining", "Its MiB", "Worker, MiB"]]
    with tempfile.TemporaryDirectory() as temp_directory, run_redis_server() as server:
        config_path, events, row_count = set_up_project(
            options.data,
            Path(temp_directory),
            store={"url": server.url, "log_entries": LOG_ENTRIES},
            scenarios={"u2i": {"training": {"samples": options.samples}}},
            experiments={"daily": {"scenario": "u2i", "control": "retrained", "buckets": buckets}},
        )
        time_command([*AGCN_COMMAND, "train", "u2i", "--config", config_path])
        with ServiceProcess(temp_directory) as service, agcn.Client(service.url) as client:
            traffic = Traffic(client)
            for day in range(3):
                day_events = [event for event in events if min(2, (event["time"] - REPLAY_START) // DAY) == day]
                rows.append(replay_day(service, traffic, config_path, day_events))
                print(rows[-1], flush=True)
            logged_count = service.get_metric("agcn_event_log_entries")
        report = agcn.load(config=config_path)
    print(format_markdown_table(rows))
    print(f"No request of {traffic.counts['requests']:,} failed, and {traffic.counts['fallbacks']} fell back.")
    stored_count = report.edges + report.replayed - row_count
    print(f"A last load has {stored_count:,} of the {len(events):,} events; the log still held {logged_count:,.0f}.")
    if stored_count != len(events):
        raise SystemExit("Events were lost or doubled.")


if __name__ == "__main__":
    main()
