"""`agcn bench`: time each stage of scoring, and batches of several sizes, on each device."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Scores
from agcn_core.config.root import Config
from agcn_core.device.discovery import count_devices
from agcn_core.errors import AgcnError
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.factory import BUILT_IN_SCORERS
from agcn_core.text_table import format_rows
from agcn_service.cache.active_nodes import find_active_ids
from agcn_service.deployment import UntrainedScorer
from agcn_service.engine.supervisor import run_engines
from agcn_service.jobs.throughput import BATCH_SIZES, measure_throughputs
from agcn_service.ranking.candidates import CandidateSet
from agcn_service.ranking.context import RequestContext, build_context
from agcn_service.ranking.ranker import Ranker
from agcn_service.results import Timings
from agcn_service.schemas import ScoreRequest
from agcn_service.worker import open_ranker

CANDIDATE_COUNTS = (10, 100, 1000)
SCORE_TOLERANCE = 1e-4  # The maximum difference between a CPU score and a GPU score.
_MAX_ACTIVE_IDS = 1000
_HEADER = ("device", "candidates", "store", "sample", "model", "total", "p99")
_THROUGHPUT_CANDIDATE_COUNT = 100


class _Workload(NamedTuple):
    scenario: str
    model: str
    source_ids: list[str]
    target_ids: list[str]
    request_count: int  # For each of CANDIDATE_COUNTS.
    graph_time: int  # Fixed, so that the devices' scores are comparable.


class DeviceReport(NamedTuple):
    name: str  # "cpu", "cuda", or "engine-cpu" for an engine with the CPU backend.
    latency_rows: list[list[str]]
    throughputs: list[float]  # In pairs a second, for each of BATCH_SIZES.
    scores: Scores


def run_benchmark(config: Config, url: str, scenario: str | None, request_count: int) -> Iterator[str]:
    """Time score requests in this process, without HTTP.

    Args:
        config: The project's configuration.
        url: The URL of a loaded store.
        scenario: The scenario to time, or None for all scenarios.
        request_count: The number of requests for each device and each of CANDIDATE_COUNTS.

    Yields:
        The lines of the report.

    Raises:
        AgcnError: If the store does not match `config`, a request is degraded, or the devices' scores differ by more
            than SCORE_TOLERANCE.
    """
    for name in [scenario] if scenario else sorted(config.scenarios):
        reports, notes = benchmark_scenario(config, url, name, request_count)
        if reports:
            yield f"{name}: {request_count} requests of each size, without HTTP. Median milliseconds:"
            rows = [[report.name, *row] for report in reports for row in report.latency_rows]
            yield from format_rows([list(_HEADER), *rows], right_aligned=range(1, len(_HEADER)))
            yield f"Pairs a second, sampling included, by the lists of {_THROUGHPUT_CANDIDATE_COUNT} in a batch:"
            rows = [[f"on {report.name}", *map("{:,.0f}".format, report.throughputs)] for report in reports]
            yield from format_rows([["lists", *map(str, BATCH_SIZES)], *rows], right_aligned=range(1, len(rows[0])))
        yield from (*notes, "")


def benchmark_scenario(config: Config, url: str, name: str, request_count: int) -> tuple[list[DeviceReport], list[str]]:
    """Benchmark the scenario `name`, as `run_benchmark` describes. Return a report for each device, and notes."""
    overrides = {"scenarios": {name: config.get_scenario(name)}, "experiments": {}}
    cpu_config, gpu_config = (config.model_copy(update=overrides | {"device": device}) for device in ("cpu", "cuda"))
    workload = asyncio.run(_build_workload(cpu_config, url, name, request_count))
    if workload is None:
        return [], [f"{name} has no model yet."]
    reports, notes = (
        [asyncio.run(_benchmark_device(cpu_config, url, (), workload))],
        [f"The model is {workload.model}."],
    )
    if config.scenarios[name].model in BUILT_IN_SCORERS:
        return reports, notes
    try:
        count_devices(gpu_config)
    except AgcnError as error:
        return reports, [*notes, f"No GPU timings: {str(error).removeprefix('device is cuda, but ')}"]
    with run_engines(gpu_config, url) as engine_sockets:
        reports.append(asyncio.run(_benchmark_device(gpu_config, url, engine_sockets, workload)))
    return reports, [*notes, _compare_devices(name, reports[0].scores, reports[1].scores)]


async def _build_workload(config: Config, url: str, name: str, request_count: int) -> _Workload | None:
    async with open_ranker(config, url) as ranker:
        scenario, scorer = ranker.deployment.scenarios[name], _get_scorer(ranker, name)
        if isinstance(scorer, UntrainedScorer):
            return None
        return _Workload(
            scenario=name,
            model=scorer.name,
            source_ids=await find_active_ids(ranker.graph_cache, scenario.source_type, _MAX_ACTIVE_IDS),
            target_ids=await find_active_ids(ranker.graph_cache, scenario.target_type, _MAX_ACTIVE_IDS),
            request_count=request_count,
            graph_time=ranker.graph_cache.clock.get_current_time(),
        )


def _get_scorer(ranker: Ranker, scenario: str) -> Scorer:
    return ranker.deployment.router.assign_bucket(scenario, None, None).scorer


async def _benchmark_device(
    config: Config, url: str, engine_sockets: Sequence[str], workload: _Workload
) -> DeviceReport:
    rows, scores = [], []
    async with open_ranker(config, url, engine_sockets) as ranker:
        for candidate_count in CANDIDATE_COUNTS:
            timings = []
            for context, candidates in _iterate_requests(ranker, workload, candidate_count):
                result = await ranker.rank(context, candidates)
                if result.degraded:
                    raise AgcnError(f"A request was not scored by the model: degraded={result.degraded}.")
                timings.append(result.timings)
                scores.append(result.scores)
            rows.append([str(candidate_count), *_format_timings(timings)])
        if ranker.engine.client.get_state() is not None and ranker.engine.job_count < len(scores):
            raise AgcnError("The engine failed during the benchmark; its log above has the cause.")
        requests = _iterate_requests(ranker, workload, _THROUGHPUT_CANDIDATE_COUNT)
        queries = [context.build_queries(candidates.keys) for context, candidates in requests]
        throughputs = await measure_throughputs(
            config, ranker.graph_cache, _get_scorer(ranker, workload.scenario), queries
        )
    name = "engine-cpu" if engine_sockets and config.engine.backend == "cpu" else config.device
    return DeviceReport(name, rows, throughputs, np.concatenate(scores))


def _iterate_requests(
    ranker: Ranker, workload: _Workload, candidate_count: int
) -> Iterator[tuple[RequestContext, CandidateSet]]:
    """Yield the same requests for every device. A request's clock starts when it is yielded."""
    rng = np.random.default_rng(candidate_count)
    for source_id in rng.choice(workload.source_ids, workload.request_count).tolist():
        ids = rng.choice(workload.target_ids, candidate_count, replace=candidate_count > len(workload.target_ids))
        request = ScoreRequest(scenario=workload.scenario, source=source_id, candidates=ids.tolist(), budget_ms=60_000)
        context = build_context(ranker.deployment, "score", request, workload.graph_time, time.perf_counter())
        yield context, CandidateSet.from_ids(context.scenario.target_type, request.candidates)


def _format_timings(timings: list[Timings]) -> list[str]:
    """Return each stage's median and the total's 99th percentile, in milliseconds."""
    medians = np.median([[timing.store, timing.sample, timing.model, timing.total] for timing in timings], axis=0)
    total_p99 = np.percentile([timing.total for timing in timings], 99)
    return [f"{1000 * seconds:.3f}" for seconds in (*medians, total_p99)]


def _compare_devices(name: str, cpu_scores: Scores, gpu_scores: Scores) -> str:
    difference = np.abs(cpu_scores - gpu_scores).max()
    if not difference <= SCORE_TOLERANCE:  # Also true for NaN.
        raise AgcnError(f"The scores of {name} differ by {difference:.2g} between the CPU and the GPU.")
    return f"The devices agree: scores differ by at most {difference:.1g}."
