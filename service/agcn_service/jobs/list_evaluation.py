"""`agcn evaluate --recommend`: the service's ranker on a temporary store, into which the newest links are replayed."""

import asyncio
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config, StoreSettings
from agcn_core.errors import AgcnError
from agcn_core.evaluation.bootstrap import MIN_SOURCES
from agcn_core.evaluation.holdout import TrainingCoverage
from agcn_core.evaluation.results import CUTOFF, Evaluation
from agcn_core.evaluation.whole_lists import ListCases, sample_list_cases, summarise_lists
from agcn_core.graph.batches import EdgeBatch
from agcn_core.graph.encoding import MISSING_VALUE, decode_number
from agcn_core.graph.schema import Schema
from agcn_core.item_index.builder import ItemIndexBuilder
from agcn_core.progress import create_progress_bar
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.factory import HEURISTIC_NAMES
from agcn_core.scorers.model import ModelScorer
from agcn_core.tables.graph_reader import read_edges, read_graph
from agcn_service.ranking.ranker import Ranker
from agcn_service.schemas import MAX_EVENTS, RecommendRequest
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.load.loader import load_graph
from agcn_service.store.log.entries import Event
from agcn_service.worker import open_ranker

_BUDGET_MS = 60_000.0
_REFRESH_COUNT = 100  # Of the trending lists and the co-occurrence, over the replay.


class _Replay(NamedTuple):
    """The edges of the test period, and the texts that the cases have only as hashes."""

    events: list[Event]  # In time order.
    times: Int64Array
    ids: dict[int, str]
    labels: dict[int, str]


def evaluate_lists(config: Config, scenario_name: str, scorers: Mapping[str, Scorer]) -> Evaluation:
    """Compare the lists of the first of `scorers` with those of the others and of the built-in scorers.

    The project's own store is not used.

    Raises:
        AgcnError: If the edges have no times, or there are too few links that no model was trained on.
    """
    scenario, graph = config.get_scenario(scenario_name), read_graph(config)
    rng = np.random.default_rng(0)
    cases = sample_list_cases(config, scenario, graph, TrainingCoverage.from_scorers(scorers.values()), rng)
    if len(np.unique(cases.pairs.source)) < MIN_SOURCES:
        raise AgcnError(f"Evaluation needs untrained links of {MIN_SOURCES} sources; train with an earlier --until.")
    models = {
        name: str(scorer.directory) if isinstance(scorer, ModelScorer) else name for name, scorer in scorers.items()
    }
    models |= {name: name for name in HEURISTIC_NAMES if name not in models}
    scenarios = {
        f"s{index}": scenario.model_copy(update={"model": model}) for index, model in enumerate(models.values())
    }
    store = StoreSettings(cap=config.store.cap, cache_mb=config.store.cache_mb, archive=config.store.archive)
    job_config = config.model_copy(update={"scenarios": scenarios, "experiments": {}, "store": store, "device": "cpu"})
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        open_server(job_config.with_file(Path(temp_directory, "agcn.yaml"))) as url,
    ):
        load_graph(job_config, url, cases.start_time, index_builder=ItemIndexBuilder(config))
        lists = asyncio.run(_recommend_for_cases(job_config, url, cases, _read_replay(config, cases)))
    subject = next(iter(scorers.values()))
    curve = subject.manifest.curve if isinstance(subject, ModelScorer) else ()
    return summarise_lists(config, scenario_name, graph, cases, dict(zip(models, lists, strict=True)), curve, rng)


def _read_replay(config: Config, cases: ListCases) -> _Replay:
    assert cases.pairs.at is not None
    schema, events, ids, labels = Schema.from_config(config), list[Event](), dict[int, str](), dict[int, str]()
    case_keys = np.append(cases.pairs.source, cases.users)
    for batch in read_edges(config, int(cases.pairs.at.max()) + 1, labels=True):
        for keys, texts in ((batch.source, batch.source_ids), (batch.target, batch.target_ids)):
            rows = np.flatnonzero(np.isin(keys, case_keys))
            ids.update(zip(keys[rows].tolist(), texts.take(rows).to_pylist(), strict=True))
        batch = batch.drop_rows(batch.time < cases.start_time)
        labels |= batch.labels
        events += _convert_edges(schema, batch)
    events.sort(key=lambda event: event.time or 0)
    return _Replay(events, np.array([event.time for event in events], np.int64), ids, labels)


def _decode_values(schema: Schema, codes: list[int], labels: Mapping[int, str]) -> dict[str, str | float]:
    return {
        attribute.name: decode_number(code) if attribute.kind == "number" else labels[code]
        for attribute, code in zip(schema.edge_attributes, codes, strict=True)
        if code != MISSING_VALUE
    }


def _convert_edges(schema: Schema, batch: EdgeBatch) -> Iterator[Event]:
    columns = batch.source_ids.to_pylist(), batch.target_ids.to_pylist(), batch.time.tolist(), batch.values.tolist()
    for source, target, timestamp, codes in zip(*columns, strict=True):
        yield Event(
            schema.edges[batch.edge_type].name, source, target, timestamp, _decode_values(schema, codes, batch.labels)
        )


async def _recommend_for_cases(config: Config, url: str, cases: ListCases, replay: _Replay) -> list[list[Int64Array]]:
    """Return the keys of each case's list, for each scenario of `config`."""
    pairs, lists = cases.pairs, defaultdict[str, list[Int64Array]](list)
    assert pairs.at is not None
    replayed_count, refreshed_count = 0, -len(replay.events)
    async with open_ranker(config, url) as ranker:
        with create_progress_bar("Recommending", len(pairs.at), "cases") as progress_bar:
            for row, at in enumerate(pairs.at.tolist()):
                end = int(replay.times.searchsorted(at))
                for events in split_by_count(replay.events[replayed_count:end], MAX_EVENTS):
                    await ranker.graph_cache.store.add_events(events)
                replayed_count = end
                await ranker.graph_cache.sync()
                if replayed_count - refreshed_count >= len(replay.events) / _REFRESH_COUNT:
                    await _refresh_candidates(ranker)
                    refreshed_count = replayed_count
                # Not validated: a log's values may exceed a request's limits.
                request = RecommendRequest.model_construct(
                    scenario="",
                    source=replay.ids[int(pairs.source[row])],
                    user=replay.ids.get(int(cases.users[row])),
                    context=_decode_values(ranker.deployment.schema, pairs.context[row].tolist(), replay.labels),
                    at=at,
                    top_k=CUTOFF,
                    budget_ms=_BUDGET_MS,
                )
                for name in config.scenarios:
                    result = await ranker.recommend(request.model_copy(update={"scenario": name}), time.perf_counter())
                    if result.degraded:
                        raise AgcnError(f"A list came from a fallback: degraded={result.degraded}.")
                    lists[name].append(result.keys)
                progress_bar.update()
    return [*lists.values()]


async def _refresh_candidates(ranker: Ranker) -> None:
    await ranker.graph_cache.refresh_trending()
    await ranker.attribute_index.refresh()
    await ranker.refresh_cooccurrence()
    await ranker.backfill.refresh_trending_indexes(ranker.deployment)
