"""How an engine forms batches, and how a worker chooses between an engine and its own CPU."""

import asyncio
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest

import agcn
from agcn.testing.service_process import END, update_config
from agcn_core.config.loader import load_config
from agcn_core.cost_model import CostModel
from agcn_core.device.backend import CpuBackend
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.sampler.types import Queries
from agcn_service.engine.device_models import DeviceModels
from agcn_service.engine.protocol import Channel, Job, JobFailure, MessageKind, ModelKey
from agcn_service.engine.scheduler import Scheduler
from agcn_service.ranking.batcher import Batcher
from agcn_service.ranking.engine_stage import EngineStage
from agcn_service.worker import open_ranker

KEY = ModelKey("models/feed", "version")


async def connect_channels(on_reply):
    """Return the engine's end of a real connection, and the worker's, which passes replies to `on_reply`."""
    channels = [Channel(lambda _, kind, fields: on_reply(kind, fields), lambda _: None) for _ in range(2)]
    for channel, end in zip(channels, socket.socketpair(), strict=True):
        await asyncio.get_running_loop().create_unix_connection(lambda channel=channel: channel, sock=end)
    return channels


@pytest.mark.anyio
async def test_batches_are_bounded_by_the_memory_and_by_each_deadline(shop, server):
    config = load_config(update_config(shop, store={"url": server.url}))
    await asyncio.to_thread(agcn.load, config=config)
    failures = []
    engine_end, worker_end = await connect_channels(
        lambda kind, fields: failures.append(JobFailure(*fields)) if kind == MessageKind.failure else None
    )
    async with open_ranker(config, server.url) as ranker:
        graph_cache, scheduler = ranker.graph_cache, Scheduler(ranker.graph_cache)
        models = scheduler.device_models = DeviceModels(CpuBackend(), graph_cache.records)
        models.load_models({KEY: ranker.deployment.router.assign_bucket("feed", None, None).scorer}, 128 << 20)
        max_group_count = models.models[KEY].executor.max_group_count
        assert 4 <= max_group_count < 64
        models.models[KEY] = models.models[KEY]._replace(cost=CostModel(1e-3, 1.0))  # 100 s for each job.
        targets = hash_node_ids("item", [f"i{number}" for number in range(1, 101)])
        await graph_cache.fetch_records(hash_node_ids("item", [f"i{number}" for number in range(160)]))
        context = np.zeros(len(ranker.deployment.schema.edge_attributes), np.int32)
        queries = Queries.from_single_source(hash_node_id("user", "u1"), targets, None, END, context)

        async def get_batch_sizes(budgets_seconds, key=KEY):
            for index, seconds in enumerate(budgets_seconds):
                arrays = [array.tobytes() for array in queries]
                scheduler.submit_job(engine_end, Job(index, key, time.perf_counter() + seconds, arrays, None, 0))
            await asyncio.gather(*scheduler._tasks)
            return [len(jobs) for jobs, _ in iter(scheduler.plan_next_batch, None)]

        assert await get_batch_sizes([1e6] * (max_group_count + 3)) == [max_group_count, 3]
        assert await get_batch_sizes([1e6, 250, 1e6, 1e6, -1, 50]) == [2, 2]
        assert await get_batch_sizes([1e6], ModelKey("other", "version")) == []
        async with asyncio.timeout(10):
            while len(failures) < 3:
                await asyncio.sleep(0.01)
    assert failures == [(4, "deadline"), (5, "deadline"), (0, None)]
    engine_end.close()
    worker_end.close()
    await asyncio.sleep(0)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_auto_learns_the_faster_path_for_each_size_and_cuda_always_uses_the_engine(device):
    """The paths cross at 50 candidates. Each choice is followed by a noisy measurement of the chosen path."""
    rng, batcher = np.random.default_rng(0), Batcher(None)
    stage = EngineStage(SimpleNamespace(is_ready=lambda _: True, set_scorers=lambda _: None), None, batcher)
    stage.configure(SimpleNamespace(config=SimpleNamespace(device=device), scorers={}))
    context = SimpleNamespace(assignment=SimpleNamespace(scorer=SimpleNamespace(name="feed")))
    true_costs = {True: CostModel(9e-4, 1e-6), False: CostModel(2e-4, 15e-6)}
    choices = {10: [], 200: [], 1000: []}
    for size in rng.choice(list(choices), 3000).tolist():
        uses_engine = stage.is_preferred(context, size)
        cost = (stage._costs if uses_engine else batcher.costs)["feed"]
        cost.add_measurement(size, true_costs[uses_engine].estimate_seconds(size) * rng.uniform(0.8, 1.2))
        choices[size].append(uses_engine)
    shares = {size: np.mean(values[200:]) for size, values in choices.items()}
    assert shares[200] == shares[1000] == 1
    assert shares[10] < 0.05 if device == "auto" else shares[10] == 1
    batcher.backlog_seconds = 0.005
    assert stage.is_preferred(context, 10)
    batcher.close()
