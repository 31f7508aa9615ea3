"""Multithreaded scoring of a table of pairs on a graph that was read from files."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, Scores
from agcn_core.device.discovery import count_devices
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.graph.clock import GraphClock
from agcn_core.progress import create_progress_bar
from agcn_core.sampler.types import QUERY_DTYPE, Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.device_scorer import DeviceScorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.scorers.passthrough import PassthroughScorer
from agcn_core.timestamps import MAX_TIMESTAMP

_PAIRS_PER_CHUNK = 512
_PAIRS_PER_DEVICE_CHUNK = 16_384
_MAX_LIST_SIZE = 10_000
_MIN_DEVICE_PAIRS_PER_CORE = 1_000_000  # A core scores this many while a GPU's kernels compile and its graph is copied.

T = TypeVar("T")


def count_cpu_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_per_thread(build: Callable[[], T]) -> Callable[[], T]:
    """Return a function that calls `build` once in each thread, for objects that own scratch buffers."""
    thread_state = threading.local()

    def get_instance() -> T:
        if not hasattr(thread_state, "instance"):
            thread_state.instance = build()
        return cast(T, thread_state.instance)

    return get_instance


def get_graph_time(graph: Graph) -> int:
    """Return the current time of a `GraphClock` over the edges of `graph`."""
    return GraphClock.from_timestamps(graph.time[graph.row_type % 2 == 0]).get_current_time()


def build_queries(pairs: Pairs, now: int) -> Queries:
    """Merge consecutive pairs with equal source, time and context into one query, so that the source is indexed once.

    Args:
        pairs: At least one pair.
        now: The timestamp from which ages are measured for pairs without `at`.

    Returns:
        Queries whose targets are in the order of `pairs`.
    """
    cutoffs = np.full(len(pairs.source), MAX_TIMESTAMP) if pairs.at is None else pairs.at
    is_boundary = (np.diff(pairs.source) != 0) | (np.diff(cutoffs) != 0) | np.diff(pairs.context, axis=0).any(axis=1)
    if pairs.features is not None and pairs.case is not None:
        is_boundary |= np.diff(pairs.case) != 0
    last_indices = np.flatnonzero(np.append(is_boundary, True))
    headers = np.zeros(len(last_indices), QUERY_DTYPE)
    headers["source"] = pairs.source[last_indices]
    headers["cutoff"] = cutoffs[last_indices]
    headers["now"] = np.where(headers["cutoff"] == MAX_TIMESTAMP, now, headers["cutoff"])
    headers["end"] = last_indices + 1
    return select_query_rows(pairs, headers)


def select_query_rows(pairs: Pairs, headers: NDArray[Any]) -> Queries:
    """Return the queries of `headers`, each with the context of its last pair."""
    last_rows = headers["end"] - 1
    queries = Queries(headers, np.ascontiguousarray(pairs.context[last_rows]), pairs.target.copy())
    if pairs.context_tokens is not None:
        queries = queries._replace(context_tokens=pairs.context_tokens[last_rows])
    if pairs.features is None:
        return queries
    headers["listed_end"], features = headers["end"], pairs.features.copy()
    return queries._replace(features=features, listed_keys=queries.targets, listed_features=features)


def get_grouping_order(pairs: Pairs) -> Int64Array:
    """Return a stable order by time, so that consecutive queries read the same records, and then by source."""
    case = None if pairs.features is None else pairs.case
    return np.lexsort([key for key in (case, pairs.source, pairs.at) if key is not None])


def map_pairs(
    scorer: Scorer, graph: Graph, pairs: Pairs, function: Callable[[Any, Queries], NDArray[Any]]
) -> NDArray[Any]:
    """Apply a function to chunks of pairs, on every core.

    Args:
        scorer: The scorer to clone for each thread.
        graph: The graph that supplies the current time for pairs without `at`.
        pairs: At least one pair.
        function: Takes a thread's scorer and a chunk's queries, and returns one element for each pair.

    Returns:
        The results, in the order of `pairs`.
    """
    order = get_grouping_order(pairs)
    now = get_graph_time(graph) if pairs.at is None else 0
    is_device_scorer = isinstance(scorer, DeviceScorer)
    chunk_size = _PAIRS_PER_DEVICE_CHUNK if is_device_scorer else _PAIRS_PER_CHUNK
    if isinstance(scorer, PassthroughScorer):
        chunk_size = len(order)
    starts = np.arange(0, len(order), chunk_size)
    if (
        pairs.features is not None
    ):  # A candidate's features are compared with others of its list, which must stay whole.
        keys = [key[order] for key in (pairs.source, pairs.at) if key is not None]
        list_starts = np.flatnonzero(np.any([np.diff(key, prepend=0) != 0 for key in keys], axis=0))
        cuts = list_starts[list_starts.searchsorted(starts, "right") - 1]
        starts = np.unique(np.where(starts - cuts < _MAX_LIST_SIZE, cuts, starts))
    get_scorer = cache_per_thread(scorer.clone)

    def process_chunk(bounds: tuple[int, int]) -> NDArray[Any]:
        return function(get_scorer(), build_queries(pairs.take_rows(order[slice(*bounds)]), now))

    chunks = []
    # A GPU session's bound buffers serve one batch at a time.
    executor = ThreadPoolExecutor(count_cpu_cores() if scorer.device == "cpu" and not is_device_scorer else 1)
    try:
        with create_progress_bar(scorer.name, len(order), "pairs") as progress_bar:
            for chunk in executor.map(process_chunk, pairwise([*starts, len(order)])):
                chunks.append(chunk)
                progress_bar.update(len(chunk))
    finally:
        executor.shutdown(cancel_futures=True)
    grouped_results = np.concatenate(chunks)
    results = np.empty_like(grouped_results)
    results[order] = grouped_results
    return results


def score_pairs(scorer: Scorer, graph: Graph, pairs: Pairs) -> Scores:
    """Score pairs on every core, or with a history network on a GPU if `device` allows it and that is faster.

    Args:
        scorer: The scorer to clone for each thread.
        graph: A complete graph.
        pairs: Any number of pairs.

    Returns:
        The scores, in the order of `pairs`.

    Raises:
        AgcnError: If `device` is "cuda", and there is no GPU or it fails.
    """
    if not len(pairs.source):
        return np.empty(0)
    if isinstance(scorer, ModelScorer) and scorer.is_history_network:
        is_large = len(pairs.source) > _MIN_DEVICE_PAIRS_PER_CORE * count_cpu_cores()
        if (is_large or scorer.config.device == "cuda") and count_devices(scorer.config):
            scorer = DeviceScorer(scorer)

    def score_chunk(thread_scorer: Scorer, queries: Queries) -> Scores:
        return thread_scorer.predict([thread_scorer.sample(graph, queries)])

    return map_pairs(scorer, graph, pairs, score_chunk)
