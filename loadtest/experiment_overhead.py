"""The CPU time that assignment, metrics, the impression log and the results add to a request.

python loadtest/experiment_overhead.py [REQUESTS]

It replays the service's calls at a rate of 1,000 requests per second: each is a top 10 of 100 for a user among
100,000, and one in ten is clicked. Compare the sum with the median of `agcn bench`.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import uvloop

import agcn
from agcn.demo.dataset import CONFIG, Shop
from agcn_core.config.loader import load_config
from agcn_core.config.root import Config
from agcn_core.scorers.passthrough import PassthroughScorer
from agcn_core.timestamps import get_wall_time
from agcn_service.experiments.recorder import Recorder
from agcn_service.experiments.reporter import PUBLISH_INTERVAL_SECONDS, Reporter
from agcn_service.experiments.routing import BucketRouter
from agcn_service.observability.metrics import Metrics
from agcn_service.results import BucketAssignment, RankingResult, Timings
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.entries import Event

_BATCH_SIZE = 200  # Requests between two flushes.
_FLUSH_INTERVAL_SECONDS = 0.2
_FLUSHES_PER_PUBLISH = round(PUBLISH_INTERVAL_SECONDS / _FLUSH_INTERVAL_SECONDS)
_ITEM_IDS = [f"i{index}" for index in range(10)]
_BACKGROUND = "background: metrics, log and results"
cpu_seconds = Counter[str]()


@contextmanager
def measure_cpu_time(stage: str) -> Iterator[None]:
    start = time.thread_time()
    yield
    cpu_seconds[stage] += time.thread_time() - start


def build_result(user: str, assignment: BucketAssignment, rng: np.random.Generator) -> RankingResult:
    return RankingResult(
        request_id=os.urandom(12).hex(),
        endpoint="rerank",
        scenario="feed",
        assignment=assignment,
        source=user,
        user=user,
        context={},
        at=0,
        ids=_ITEM_IDS,
        scores=rng.random(len(_ITEM_IDS)),
        model="m",
        candidate_count=100,
        timings=Timings(store=1e-4, sample=3e-4, model=3e-4, total=9e-4),
        top_k=len(_ITEM_IDS),
    )


async def measure_overhead(config: Config, url: str, request_count: int) -> None:
    rng = np.random.default_rng(0)
    router = BucketRouter(config, lambda scenario, model: PassthroughScorer())
    store = await GraphStore.connect(config, url)
    with closing(Metrics()) as metrics:
        recorder = Recorder(store, metrics)
        recorder.configure(config)
        reporter = Reporter(store, metrics, recorder)
        reporter.configure(config)
        for batch_index in range(request_count // _BATCH_SIZE):
            users = [f"user-{index:08}" for index in rng.integers(100_000, size=_BATCH_SIZE)]
            assignments = []
            with measure_cpu_time("request path: assignment"):
                for user in users:
                    assignments.append(router.assign_bucket("feed", user, None))
                    router.sample_shadows("feed")
            results = [build_result(user, assignment, rng) for user, assignment in zip(users, assignments, strict=True)]
            with measure_cpu_time("request path: metrics and log"):
                for result in results:
                    metrics.record_result(result)
                    recorder.record(result)
            clicks = [Event("click", result.user or "", "i1", request_id=result.request_id) for result in results[::10]]
            await store.add_events(clicks)
            with measure_cpu_time(_BACKGROUND):
                metrics.flush()
                await recorder.flush()
                if batch_index % _FLUSHES_PER_PUBLISH == 0:
                    await reporter.publish_gauges()
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
        with measure_cpu_time(_BACKGROUND):
            report = await reporter.get_report("simulated-feed")
    await store.close()
    counted_requests = sum(bucket.requests for bucket in report.buckets.values())
    for stage, seconds in (*cpu_seconds.items(), ("sum, without Redis's own time", cpu_seconds.total())):
        print(f"{stage:40}{1e6 * seconds / counted_requests:6.1f} µs per request")


def main() -> None:
    request_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    with tempfile.TemporaryDirectory() as temp_directory:
        Shop(users=100).write_files(Path(temp_directory), get_wall_time())
        config_path = Path(temp_directory, "agcn.yaml")
        config_path.write_text(CONFIG, encoding="utf-8")
        config = load_config(config_path)
        with open_server(config) as url:
            agcn.load(config=config)
            uvloop.run(measure_overhead(config, url, request_count))


if __name__ == "__main__":
    main()
