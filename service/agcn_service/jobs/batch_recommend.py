"""`agcn recommend`: a list for each source in a file, from the service's own ranker, with one process per core."""

import asyncio
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
from pydantic import ValidationError

from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.schema import Schema
from agcn_core.progress import create_progress_bar
from agcn_core.retrieval.attribute_filter import find_attribute_column
from agcn_core.scorers.batch_scoring import count_cpu_cores
from agcn_core.scorers.factory import open_scorer
from agcn_core.tables.pairs_reader import read_sources
from agcn_core.tables.writer import get_output_format, write_table
from agcn_service.engine.supervisor import run_engines
from agcn_service.schemas import MAX_CANDIDATES, RecommendRequest
from agcn_service.validation_errors import build_field_error
from agcn_service.worker import open_ranker

OUTPUT_SCHEMA = pa.schema({"source": pa.string(), "rank": pa.int32(), "target": pa.string(), "score": pa.float64()})
SOURCES_PER_TASK = 256
MAX_IN_PROCESS_TASKS = 8  # This many tasks finish in less time than a process pool takes to start.
_BUDGET_MS = 60_000.0
_REQUEST_FIELDS = (
    "context",
    "at",
    "exclude",
    "exclude_seen",
    "filter",
    "diversity",
    "boost",
    "pin",
    "max_per",
    "explore",
    "fields",
)
_ARROW_TYPES = {"number": pa.float64(), "tags": pa.list_(pa.string())}
_DEGRADED_CAUSES = {
    "store": "a read from the store failed",
    "model": "the model failed",
    "deadline": f"the request exceeded its budget of {_BUDGET_MS / 1000:g} s",
}


class _JobSettings(NamedTuple):
    config: Config
    url: str
    request: RecommendRequest  # Each source replaces its `source`.
    output_schema: pa.Schema
    engine_sockets: Sequence[str] = ()


class _TaskResult(NamedTuple):
    rows: pa.RecordBatch
    source_count: int


def recommend_file(
    config: Config,
    url: str,
    scenario: str,
    sources: Any,
    output: Path,
    top_k: int,
    model: str | None = None,
    request: str | bytes | None = None,
) -> int:
    """Write the recommendations of each source, in the order of `sources`. Deleted sources are skipped.

    Args:
        config: The project's configuration.
        url: The URL of a loaded store.
        scenario: The name of the scenario.
        sources: A table with a `source` column, in any form that `read_sources` accepts.
        output: The file to write, with the columns of OUTPUT_SCHEMA.
        top_k: The maximum length of each list.
        model: A model to use in place of the scenario's own model and its experiments.
        request: A JSON object of request fields for every list. With it, `origin` and any `fields` are columns too.

    Returns:
        The number of rows written.

    Raises:
        AgcnError: If an argument is invalid or any list is degraded. `output` is then unchanged.
    """
    get_output_format(output)  # Rejects an unknown format before any work is done.
    settings = _build_settings(config, url, scenario, top_k, model, request)
    row_count = 0

    def iterate_batches(results: Iterable[_TaskResult], progress_bar: Any) -> Iterator[pa.RecordBatch]:
        nonlocal row_count
        for result in results:
            row_count += len(result.rows)
            progress_bar.update(result.source_count)
            yield result.rows

    with (
        closing(_run_tasks(settings, sources)) as results,
        create_progress_bar("Recommending", unit="sources") as progress_bar,
    ):
        write_table(
            pa.RecordBatchReader.from_batches(settings.output_schema, iterate_batches(results, progress_bar)), output
        )
    return row_count


def recommend_table(
    config: Config, url: str, scenario: str, sources: Any, top_k: int, model: str | None, request: bytes | None
) -> pa.Table:
    """Return the rows that `recommend_file` writes. It uses only this process, whose script a child would run again."""
    settings = _build_settings(config, url, scenario, top_k, model, request)
    with closing(_run_tasks(settings, sources, allows_pool=False)) as results:
        return pa.Table.from_batches([result.rows for result in results], settings.output_schema)


def _build_settings(
    config: Config, url: str, scenario: str, top_k: int, model: str | None, request_json: str | bytes | None
) -> _JobSettings:
    if not 1 <= top_k <= MAX_CANDIDATES:
        raise AgcnError(f"--top-k must be from 1 to {MAX_CANDIDATES:,}; got {top_k}.")
    try:
        fields = orjson.loads(request_json or "{}")
        if not isinstance(fields, dict) or fields.keys() - set(_REQUEST_FIELDS):
            raise AgcnError(f"The request must be an object with some of the fields {', '.join(_REQUEST_FIELDS)}.")
        request = RecommendRequest(scenario=scenario, source="-", top_k=top_k, budget_ms=_BUDGET_MS, **fields)
    except orjson.JSONDecodeError as error:
        raise AgcnError(f"The request is not JSON: {error}.") from None
    except ValidationError as error:
        raise build_field_error(error) from None
    columns = [*OUTPUT_SCHEMA, *[pa.field("origin", pa.string())] * bool(fields)]
    schema = Schema.from_config(config)
    for index, name in enumerate(request.fields):
        attribute = schema.node_attributes[find_attribute_column(schema, name, f"fields.{index}")]
        is_taken = any(column.name == name for column in columns)
        columns.append(pa.field(f"item_{name}" if is_taken else name, _ARROW_TYPES.get(attribute.kind, pa.string())))
    return _JobSettings(_restrict_config(config, scenario, model), url, request, pa.schema(columns))


def _restrict_config(config: Config, name: str, model: str | None) -> Config:
    """Keep only the scenario `name`, so that no other model is loaded. With `model`, drop its experiments too."""
    scenario = config.get_scenario(name)
    scenario = scenario.model_copy(update={"model": model or scenario.model})
    experiments = {
        experiment_name: experiment
        for experiment_name, experiment in config.experiments.items()
        if experiment.scenario == name and model is None
    }
    bucket_models = {bucket.model for experiment in experiments.values() for bucket in experiment.buckets.values()}
    for model_name in sorted({scenario.model, *bucket_models}):
        open_scorer(config, scenario, model_name)  # Raises for a missing model, where the service would use a fallback.
    return config.model_copy(update={"scenarios": {name: scenario}, "experiments": experiments})


def _run_tasks(settings: _JobSettings, sources: Any, allows_pool: bool = True) -> Generator[_TaskResult, None, None]:
    tasks = (
        batch[offset : offset + SOURCES_PER_TASK]
        for batch in read_sources(sources)
        for offset in range(0, len(batch), SOURCES_PER_TASK)
    )
    first_tasks = list(islice(tasks, MAX_IN_PROCESS_TASKS + 1))
    is_small = len(first_tasks) <= MAX_IN_PROCESS_TASKS
    needs_engines = settings.config.device == "cuda" or not is_small  # A small job ends before an engine has started.
    with run_engines(settings.config, settings.url) if needs_engines else nullcontext(()) as engine_sockets:
        settings = settings._replace(engine_sockets=engine_sockets)
        # Opened even if a pool does the work: it validates the store, and compiles the kernels once for all processes.
        with closing(_TaskRunner(settings)) as runner:
            if is_small or not allows_pool or count_cpu_cores() == 1:
                yield from map(runner.run_task, chain(first_tasks, tasks))
                return
        yield from _run_tasks_in_pool(settings, chain(first_tasks, tasks))


def _run_tasks_in_pool(settings: _JobSettings, tasks: Iterable[list[str]]) -> Iterator[_TaskResult]:
    pool = ProcessPoolExecutor(
        max_workers=count_cpu_cores(),
        mp_context=multiprocessing.get_context("spawn"),  # Not fork: DuckDB and ONNX Runtime have threads here.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    pending: deque[Future[_TaskResult]] = deque()
    try:
        for source_ids in tasks:
            pending.append(pool.submit(_run_task_in_child, settings, source_ids))
            if len(pending) > 2 * count_cpu_cores():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise AgcnError("A worker process terminated, possibly out of memory; see store.cache_mb.") from None
    finally:
        pool.shutdown(cancel_futures=True)


class _TaskRunner:
    """A ranker with its own event loop, behind a synchronous interface."""

    def __init__(self, settings: _JobSettings) -> None:
        self._settings = settings
        with ExitStack() as stack:
            self._loop_runner = stack.enter_context(asyncio.Runner())
            ranker_context = open_ranker(settings.config, settings.url, settings.engine_sockets)
            self._ranker = self._loop_runner.run(ranker_context.__aenter__())
            stack.callback(lambda: self._loop_runner.run(ranker_context.__aexit__(None, None, None)))
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        self._exit_stack.close()

    def run_task(self, source_ids: list[str]) -> _TaskResult:
        return self._loop_runner.run(self._recommend_for_sources(source_ids))

    async def _recommend_for_sources(self, source_ids: list[str]) -> _TaskResult:
        settings, graph_cache = self._settings, self._ranker.graph_cache
        await graph_cache.sync()
        await graph_cache.refresh_trending()
        await self._ranker.attribute_index.refresh()
        await self._ranker.backfill.refresh_trending_indexes(self._ranker.deployment)
        keys = hash_node_ids(self._ranker.deployment.scenarios[settings.request.scenario].source_type, source_ids)
        rows: list[tuple[Any, ...]] = []
        for source_id, is_deleted in zip(source_ids, await graph_cache.store.find_deleted(keys), strict=True):
            if is_deleted:
                continue
            request = settings.request.model_copy(update={"source": source_id})
            result = await self._ranker.recommend(request, time.perf_counter())
            if result.degraded:
                cause = _DEGRADED_CAUSES.get(result.degraded, result.degraded)
                raise AgcnError(f'There is no list for "{source_id}", since {cause}. Nothing was written.')
            values = [[attributes[name] for attributes in result.attributes or ()] for name in request.fields]
            targets = zip(result.ids, result.scores.tolist(), result.origins or (), *values, strict=True)
            rows += [(source_id, rank, *target) for rank, target in enumerate(targets, 1)]
        schema = settings.output_schema
        columns = [*zip(*rows, strict=True)] or [()] * len(schema)
        return _TaskResult(pa.record_batch(columns[: len(schema)], schema), len(source_ids))


_child_runner: _TaskRunner | None = None


def _run_task_in_child(settings: _JobSettings, source_ids: list[str]) -> _TaskResult:
    # Not created in the pool's initializer, whose errors do not reach the parent.
    global _child_runner
    _child_runner = _child_runner or _TaskRunner(settings)
    return _child_runner.run_task(source_ids)
