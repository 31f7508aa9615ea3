"""Lists from the whole catalogue, beside trending and `implicit`'s ALS and item-kNN, and the diversity curve.

A case is a time at which a known user clicks new items. Every method sees that user's history strictly before it.
The baselines are refitted, and the triangles rebuilt, at the start of the case's hour (Globo) or day (Retail).
The baselines' settings were chosen on `--split valid`; run `--split test` only to report.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import uvloop
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from agcn_core.arrays import Int64Array
from agcn_core.config.loader import load_config
from agcn_core.config.root import Config
from agcn_core.graph.history import TimeContext
from agcn_core.graph.schema import Schema
from agcn_core.item_index.builder import ItemIndexBuilder
from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY, read_neighbour_cells
from agcn_core.retrieval.diversity import diversify
from agcn_core.retrieval.retriever import Retriever, get_shortlist_size
from agcn_core.retrieval.trending_index import MAX_INDEXED_NEIGHBOURS, MAX_TRENDING_ITEMS, TrendingIndex
from agcn_core.sampler.types import Queries
from agcn_core.scorers.factory import open_scorer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import MAX_TIMESTAMP
from agcn_service.cache.active_nodes import find_active_ids
from agcn_service.schemas import RecommendRequest, RerankRequest
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.load.loader import load_graph
from agcn_service.worker import run_worker
from datasets import BENCHMARKS, write_config
from quality import format_markdown_table
from recommend_baselines import (
    ACCURACY_TOP_K,
    BASELINE_SETTINGS,
    Case,
    EventLog,
    fit_als,
    pad_with_trending,
    recommend_with_als,
    recommend_with_knn,
    sample_cases,
)

DIVERSITY_TOP_K = 10
DIVERSITIES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
INTEREST_COUNT = 20
AGCN_METHOD = "agcn"
CANDIDATES_METHOD = "agcn's candidates"


class OfflineRecommender:
    """The service's retrieval and scoring, on an in-memory graph with complete histories."""

    def __init__(self, config: Config, log: EventLog, model: Path) -> None:
        self._config = config
        self._log = log
        self._graph = read_graph(config)
        self._scorer = open_scorer(config, config.get_scenario("u2i"), str(model.absolute()))
        self._retriever = Retriever(Schema.from_config(config), "u2i")
        self._index_entries: dict[int, bytes] = {}

    def build_index(self, until: int) -> None:
        log = self._log
        builder = ItemIndexBuilder(self._config)
        rows = log.find_rows_between(-MAX_TIMESTAMP, until)
        builder.add_edges(0, log.user_keys[log.user[rows]], log.item_keys[log.item[rows]], log.time[rows])
        self._index_entries = dict(builder.build_entries())

    def get_index_entries(self, keys: Int64Array) -> list[bytes]:
        return [self._index_entries.get(key, EMPTY_INDEX_ENTRY) for key in keys.tolist()]

    def rank_items(self, case: Case) -> tuple[Int64Array, np.ndarray]:
        """Return the candidates for a list of `DIVERSITY_TOP_K` items and their scores, the best first."""
        log = self._log
        graph = self._graph
        time_context = TimeContext(case.time, case.time, self._config.store.cap)
        source = int(log.user_keys[case.user])
        items, counts = log.find_trending(case.time)
        trending = log.item_keys[items], counts
        trending_entries = self.get_index_entries(log.item_keys[items[:MAX_TRENDING_ITEMS]])
        neighbour_cells = [read_neighbour_cells(entry, MAX_INDEXED_NEIGHBOURS) for entry in trending_entries]
        trending_index = TrendingIndex.from_neighbour_cells(*trending, neighbour_cells)
        seeds = self._retriever.find_seeds(graph, time_context, source)
        index_entries = self.get_index_entries(seeds.seed_items)
        keys = self._retriever.rank_candidates(
            graph, time_context, source, seeds, index_entries, trending, trending_index
        ).keys
        keys = keys[~np.isin(keys, log.item_keys[case.history])][: get_shortlist_size(DIVERSITY_TOP_K)]
        empty_context = np.zeros(graph.values.shape[1], np.int32)
        queries = Queries.from_single_source(source, keys, case.time, case.time, empty_context)
        scores = self._scorer.predict([self._scorer.sample(graph, queries)])
        order = np.argsort(-scores, kind="stable")
        return np.searchsorted(log.item_keys, keys[order]), scores[order]


def cluster_interests(log: EventLog, start: int, end: int) -> Int64Array:
    """Return each item's cluster of ALS vectors. Neither the model nor the diversity reranker sees the clusters."""
    matrix = log.build_matrix(start, end)
    vectors = normalize(fit_als(matrix, {"factors": 32, "alpha": 10}).item_factors)
    return KMeans(INTEREST_COUNT, n_init=2, random_state=0).fit_predict(vectors, sample_weight=matrix.getnnz(0))


class BenchmarkResult(NamedTuple):
    """Each array has a row for each case."""

    positive_counts: np.ndarray
    accuracy: dict[str, np.ndarray]  # The sum of the reciprocal ranks, and the hits.
    diversity: np.ndarray  # For each diversity: the hits and the distinct interests.


def score_list(case: Case, items: Int64Array) -> tuple[float, int]:
    """Return the sum of the positives' reciprocal ranks in `items`, and the number of hits."""
    ranks = 1 + np.flatnonzero(np.isin(items, case.positives))
    return (1 / ranks).sum(), len(ranks)


def evaluate_benchmark(name: str, options: argparse.Namespace) -> BenchmarkResult:
    benchmark = BENCHMARKS[name]
    settings = BASELINE_SETTINGS[name]
    with tempfile.TemporaryDirectory() as temp_directory:
        config = load_config(write_config(options.data, benchmark.dataset, Path(temp_directory)))
    cuts = [parse_time(benchmark.valid_until), parse_time(benchmark.test_until), MAX_TIMESTAMP]
    start, end = cuts[1:] if options.split == "test" else cuts[:2]
    log = EventLog(config)
    recommender = OfflineRecommender(config, log, options.models / f"{name}-seed0")
    interests = cluster_interests(log, start - 24 * settings.refit_interval, end)
    positive_counts = []
    accuracy = defaultdict(list)
    diversity = []
    for fit_time, cases in sample_cases(log, settings, start, end, options.cases):
        recommender.build_index(fit_time)
        als_lists = recommend_with_als(log, settings, fit_time, cases)
        knn_lists = recommend_with_knn(log, settings, fit_time, cases)
        for case, als, knn in zip(cases, als_lists, knn_lists, strict=True):
            items, scores = recommender.rank_items(case)
            lists = {
                "trending": pad_with_trending(log, case, items[:0]),
                "ALS": als,
                "item-kNN": knn,
                AGCN_METHOD: items[:ACCURACY_TOP_K],
                CANDIDATES_METHOD: items,
            }
            for method, ranked_items in lists.items():
                accuracy[method].append(score_list(case, ranked_items))
            index_entries = recommender.get_index_entries(log.item_keys[items])
            diversified_lists = [
                items[diversify(scores, index_entries, weight, DIVERSITY_TOP_K)] for weight in DIVERSITIES
            ]
            diversity.append(
                [(score_list(case, top_items)[1], len(set(interests[top_items]))) for top_items in diversified_lists]
            )
            positive_counts.append(len(case.positives))
    return BenchmarkResult(
        positive_counts=np.array(positive_counts),
        accuracy={method: np.array(rows) for method, rows in accuracy.items()},
        diversity=np.array(diversity),
    )


def format_ratio(numerators: np.ndarray, denominators: np.ndarray, digits: int) -> str:
    """Format a ratio of sums over cases, with its standard error."""
    value = numerators.sum() / denominators.sum()
    return f"{value:.{digits}f} ± {np.linalg.norm(numerators - value * denominators) / denominators.sum():.{digits}f}"


def format_accuracy_rows(name: str, result: BenchmarkResult) -> Iterator[list[str]]:
    baselines = [
        rows[:, 0] for method, rows in result.accuracy.items() if method not in (AGCN_METHOD, CANDIDATES_METHOD)
    ]
    best = max(baselines, key=sum)
    title = f"{name}, {len(result.positive_counts):,} cases"
    for method, rows in result.accuracy.items():
        mrr_columns = (
            [format_ratio(rows[:, 0], result.positive_counts, 4), format_ratio(rows[:, 0], best, 2)]
            if method != CANDIDATES_METHOD
            else ["", ""]
        )
        yield [title, method, *mrr_columns, format_ratio(rows[:, 1], result.positive_counts, 3)]
        title = ""


def format_diversity_rows(name: str, result: BenchmarkResult) -> Iterator[list[str]]:
    for index, weight in enumerate(DIVERSITIES):
        hits, interests = result.diversity[:, index].T
        baseline_hits, baseline_interests = result.diversity[:, 0].T
        changes = format_ratio(interests, baseline_interests, 2), format_ratio(hits, baseline_hits, 2)
        yield ["" if index else name, str(weight), f"{interests.mean():.2f}", *changes]


def measure_speed_row(name: str, options: argparse.Namespace) -> list[str]:
    scenarios = {"u2i": {"task": "u2i", "model": str(options.models.absolute() / f"{name}-seed0"), "budget_ms": 1000}}
    with tempfile.TemporaryDirectory() as temp_directory:
        config = load_config(
            write_config(options.data, BENCHMARKS[name].dataset, Path(temp_directory), scenarios=scenarios)
        )
        with open_server(config) as url:
            # The first load compiles the kernels, and gives each later load a graph to replace.
            load_graph(config, url, index_builder=ItemIndexBuilder(config))
            graph_seconds = load_graph(config, url).seconds
            indexed_seconds = load_graph(config, url, index_builder=ItemIndexBuilder(config)).seconds
            rerank_seconds, *recommend_seconds = uvloop.run(measure_request_times(config, url))
    times = [f"{1000 * seconds:.2f} ms (x{seconds / rerank_seconds:.2f})" for seconds in recommend_seconds]
    load_times = [f"{graph_seconds:.1f} s", f"{indexed_seconds:.1f} s (x{indexed_seconds / graph_seconds:.2f})"]
    return [name, *load_times, f"{1000 * rerank_seconds:.2f} ms", *times]


async def measure_request_times(config: Config, url: str) -> np.ndarray:
    """Return median seconds over recent users. HTTP is excluded: its fixed cost would move the ratios towards 1."""
    async with run_worker(config, url) as worker:
        users = await find_active_ids(worker.graph_cache, "user", 1000)
        items = await find_active_ids(worker.graph_cache, "item", 100)
        endpoints = [
            (worker.ranker.rerank, RerankRequest, {"candidates": items}),
            (worker.ranker.recommend, RecommendRequest, {}),
            (worker.ranker.recommend, RecommendRequest, {"diversity": 0.5}),
        ]
        seconds = np.zeros((1000, len(endpoints)))
        rng = np.random.default_rng(0)
        for row in seconds:
            for index, (handler, request_type, fields) in enumerate(endpoints):
                user = str(rng.choice(users))
                started = perf_counter()
                result = await handler(
                    request_type(scenario="u2i", source=user, top_k=DIVERSITY_TOP_K, **fields), started
                )
                row[index] = perf_counter() - started
                if result.degraded:
                    raise RuntimeError(f"Expected a response from the model, but degraded={result.degraded}.")
        return np.median(seconds, axis=0)


def plot_diversity(results: dict[str, BenchmarkResult], split: str, output_path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        totals = result.diversity.sum(axis=0)
        recall, interests = (100 * (totals / totals[0] - 1)).T
        axes.plot(interests, recall, "o-", label=name)
        for weight, *position in list(zip(DIVERSITIES, interests, recall, strict=True))[2::2]:
            axes.annotate(str(weight), position, (4, 5), textcoords="offset points", fontsize=8)
    axes.set(
        xlabel=f"Change in distinct interests in the top {DIVERSITY_TOP_K} (%)",
        ylabel=f"Change in recall@{DIVERSITY_TOP_K} (%)",
    )
    axes.set_title(f"Diversity from 0 to {DIVERSITIES[-1]}, {split} split")
    axes.grid(alpha=0.3)
    axes.legend()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=110)


def report_quality(options: argparse.Namespace) -> None:
    with threadpool_limits(1):
        results = {name: evaluate_benchmark(name, options) for name in options.sets}
    accuracy = [
        f"Set ({options.split} split)",
        "Method",
        f"MRR@{ACCURACY_TOP_K}",
        "÷ best baseline",
        f"Recall@{ACCURACY_TOP_K}",
    ]
    diversity = [
        "Set",
        "`diversity`",
        f"Interests in the top {DIVERSITY_TOP_K}",
        "÷ at 0",
        f"Recall@{DIVERSITY_TOP_K} ÷ at 0",
    ]
    for titles, rows in ((accuracy, format_accuracy_rows), (diversity, format_diversity_rows)):
        print(format_markdown_table([titles, *(row for pair in results.items() for row in rows(*pair))]), end="\n\n")
    shortlist_size = get_shortlist_size(DIVERSITY_TOP_K)
    print(
        f"± is a standard error. The recall of {CANDIDATES_METHOD} is that of all {shortlist_size} that are scored.\n"
    )
    plot_diversity(results, options.split, options.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds globo/ and retail/")
    parser.add_argument("--models", type=Path, required=True, help="as quality.py leaves them")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--sets", nargs="+", choices=list(BASELINE_SETTINGS), default=list(BASELINE_SETTINGS))
    parser.add_argument("--cases", type=int, default=10_000, help="the maximum number of cases sampled per set")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent.parent / "docs/images/diversity.png")
    parser.add_argument("--only", choices=["quality", "speed"])
    options = parser.parse_args()
    if options.only != "speed":
        report_quality(options)
    if options.only != "quality":
        titles = ["Set", "Load", "With triangles", "Rerank of 100", "Recommend", "With diversity"]
        print(format_markdown_table([titles, *(measure_speed_row(name, options) for name in options.sets)]))


if __name__ == "__main__":
    main()
