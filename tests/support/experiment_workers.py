"""The parts of a worker that experiments use, on a real store."""

import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agcn_core.timestamps import get_wall_time
from agcn_service.experiments.recorder import Recorder
from agcn_service.experiments.reporter import Reporter
from agcn_service.experiments.routing import BucketRouter
from agcn_service.observability.metrics import Metrics
from agcn_service.results import RankingResult
from agcn_service.store.log.entries import Event
from support.store_project import StoreProject, make_click


class ExperimentWorker:
    """A worker without a ranker. It serves the scenario `feed`, and reports on the experiment `trial`."""

    def __init__(self, project, store, metrics):
        self.project = project
        self.store = store
        self.metrics = metrics
        self.recorder = Recorder(store, metrics)
        self.reporter = Reporter(store, metrics, self.recorder)
        self.reload_config()

    def reload_config(self):
        config = self.project.config
        self.router = BucketRouter(config, lambda scenario, model: SimpleNamespace(name=model))
        self.recorder.configure(config)
        self.reporter.configure(config)

    def build_result(self, user, ids=("a", "b", "c"), bucket=None, assignment=None, **fields):
        defaults = {"request_id": uuid.uuid4().hex, "context": {}, "at": get_wall_time(), "top_k": len(ids)}
        return RankingResult(
            endpoint="rerank",
            scenario="feed",
            assignment=assignment or self.router.assign_bucket("feed", user, bucket),
            source=user,
            user=user,
            ids=ids,
            scores=np.ones(len(ids)),
            model="m",
            **(defaults | fields),
        )

    def serve_request(self, user, *arguments, **fields):
        result = self.build_result(user, *arguments, **fields)
        self.recorder.record(result)
        return result

    async def send_click(self, result, item, edge="click", **fields):
        event = Event(edge, result.user or "someone", item, request_id=result.request_id, **fields)
        await self.store.add_events([event])

    async def get_report(self):
        return await self.reporter.get_report("trial")

    async def expire_feedback(self):
        await self.recorder._updater.aggregator.results_store.expire_feedback()

    def get_results_key(self, *parts):
        return self.store.keys.build_key("results", *parts)

    def get_metric(self, name):
        families = text_string_to_metric_families(self.metrics.render()[0].decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def set_buckets(project, **buckets):
    project.settings["experiments"] = {"trial": {"scenario": "feed", "control": "old", "buckets": buckets}}


def set_split(project, control_weight=0.5, new_model="v1"):
    control = {"model": "passthrough", "weight": control_weight}
    set_buckets(project, old=control, new={"model": new_model, "weight": 1 - control_weight})


@asynccontextmanager
async def open_workers(directory, url, worker_count=1, **store_settings):
    project = StoreProject(directory, url, [make_click("u", "a")], **store_settings)
    project.settings["scenarios"] = {"feed": {"task": "u2i", "model": "own", "context": ["query"]}}
    set_split(project)
    project.load()
    async with AsyncExitStack() as stack:
        workers = []
        for _ in range(worker_count):
            metrics = Metrics()
            stack.callback(metrics.close)
            workers.append(ExperimentWorker(project, await stack.enter_async_context(project.connect()), metrics))
        yield workers


@pytest.fixture
async def worker(tmp_path, server):
    async with open_workers(tmp_path, server.url) as [single_worker]:
        yield single_worker


def get_counts(bucket):
    return bucket.users, bucket.requests, bucket.impressions, bucket.clicks
