"""Stage 6, on request: each pair's strongest paths with the values that their edges share, and its history shares."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.model import TASK_TYPES
from agcn_core.graph.adjacency import Graph, find_slots
from agcn_core.graph.encoding import MISSING_VALUE, decode_number
from agcn_core.graph.schema import Schema
from agcn_core.sampler.history.sampler import HistorySample
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.scorers.attribution import compute_history_shares
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.scorers.path_tracer import PathTrace, PathTracer, get_comparable_values, get_path_rows
from agcn_core.timestamps import NO_TIMESTAMP, format_time
from agcn_service.cache.graph_cache import CacheCapacityError, GraphCache
from agcn_service.explanation_schemas import (
    MAX_EXPLANATION_PATHS,
    Explanation,
    HistoryShare,
    Path,
    PathEdge,
    PathNode,
    SharedValue,
)
from agcn_service.ranking.context import RequestContext
from agcn_service.results import RankingResult
from agcn_service.schemas import MAX_EXPLAINED_ITEMS
from agcn_service.store.errors import StoreError

_TIMEOUT_SECONDS = 1.0  # Explanations are for people to read, so they do not count against the request's budget.


class _UnresolvedPath(NamedTuple):
    """A path, copied out of the cache, that still lacks its intermediate nodes' ids and its category labels."""

    path: Path
    intermediate_keys: list[int]
    category_codes: list[tuple[SharedValue, int]]


async def explain_scores(
    graph_cache: GraphCache, context: RequestContext, result: RankingResult, indices: Int64Array
) -> list[Explanation] | None:
    """Explain the first MAX_EXPLAINED scores of `result`.

    Args:
        graph_cache: The cache through which the paths are traced.
        context: The request.
        result: The ordered result. If it was degraded by the store or by overload, no read is waited for.
        indices: The indices of `result.ids` among the candidates.

    Returns:
        One explanation per target, or None on a store failure, a timeout or a schema change. The response then has
        only its scores.
    """
    if context.schema is not graph_cache.records.schema:
        return None
    scorer = context.assignment.scorer
    spec = scorer.manifest.sampler if isinstance(scorer, ModelScorer) else context.scenario.spec
    queries = context.build_queries(result.keys[:MAX_EXPLAINED_ITEMS], indices[:MAX_EXPLAINED_ITEMS])
    request = context.request
    source_id = request.source or (request.recent[0] if request.recent and spec.task == "i2i" else "")
    target_ids = result.ids[:MAX_EXPLAINED_ITEMS]
    try:
        async with asyncio.timeout(0 if result.degraded in ("store", "overload") else _TIMEOUT_SECONDS):
            explanations = await _explain_pairs(graph_cache, spec, queries, source_id, target_ids)
            if (
                isinstance(scorer, ModelScorer)
                and scorer.manifest.network.uses_history_sampler
                and result.model == scorer.name
            ):
                await _add_history_shares(graph_cache, scorer, queries, explanations)
            return explanations
    except (StoreError, TimeoutError):
        return None


async def _explain_pairs(
    graph_cache: GraphCache, spec: SamplerSpec, queries: Queries, source_id: str, target_ids: Sequence[str]
) -> list[Explanation]:
    trace: PathTrace = await _sample_with_fetches(graph_cache, _get_tracer(spec), queries)
    # No await until the rows are copied: another request may reset the cache.
    paths_by_target = [
        [_copy_path(graph_cache.graph, spec, path, source_id, target_id) for path in paths if path["length"]]
        for target_id, paths in zip(target_ids, trace.strongest_paths, strict=True)
    ]
    await _resolve_ids_and_labels(graph_cache, [path for paths in paths_by_target for path in paths])
    return [
        Explanation(path_count=path_count, paths=[unresolved.path for unresolved in paths])
        for path_count, paths in zip(trace.path_counts.sum(axis=1).tolist(), paths_by_target, strict=True)
    ]


@lru_cache(16)
def _get_tracer(spec: SamplerSpec) -> PathTracer:
    return PathTracer(spec, MAX_EXPLANATION_PATHS)


async def _sample_with_fetches(graph_cache: GraphCache, scorer: Scorer, queries: Queries) -> Any:
    """Sample `queries`. If their records do not stay cached, the sample is incomplete and `scorer` has missing keys."""
    sample = scorer.sample(graph_cache.graph, queries)

    async def sample_again() -> Int64Array:
        nonlocal sample
        sample = scorer.sample(graph_cache.graph, queries)
        return np.unique(scorer.get_missing_keys())

    if len(scorer.get_missing_keys()):
        with suppress(CacheCapacityError):
            await graph_cache.ensure_cached(np.unique(scorer.get_missing_keys()), find_missing=sample_again)
    return sample


async def _add_history_shares(
    graph_cache: GraphCache, scorer: ModelScorer, queries: Queries, explanations: list[Explanation]
) -> None:
    sample: HistorySample = await _sample_with_fetches(graph_cache, scorer, queries)
    if len(scorer.get_missing_keys()) or not sample.blocks:
        return
    graph, types = graph_cache.graph, scorer.manifest.sampler.graph.types
    keys = np.unique(np.concatenate([block.history_keys.ravel() for block in sample.blocks]))
    nodes: dict[int, dict[str, Any]] = {
        key: {"type": types[node_type], "id": graph_cache.records.ids.get(key)}
        for key, node_type in zip(keys.tolist(), graph.nodes["type"][find_slots(graph, keys)].tolist(), strict=True)
        if key in graph_cache.records.ids
    }

    def fill_explanations() -> None:
        for explanation, shares in zip(explanations, compute_history_shares(scorer.runtime, sample), strict=True):
            explanation.history = [
                HistoryShare(**nodes[key], share=share, score_without=score)
                for key, share, score in zip(*(column.tolist() for column in shares), strict=True)
                if key in nodes
            ]

    # A long history takes hundreds of milliseconds, which must not block other requests.
    await asyncio.to_thread(fill_explanations)


def _copy_path(graph: Graph, spec: SamplerSpec, traced_path: Any, source_id: str, target_id: str) -> _UnresolvedPath:
    schema = spec.graph
    source_type, target_type = TASK_TYPES[spec.task]
    rows = np.array(get_path_rows(traced_path))
    row_types = graph.row_type[rows].tolist()
    intermediate_nodes = [
        PathNode(type=schema.types[schema.row_types[row_type][1]], id=None) for row_type in row_types[:-1]
    ]
    edges = [
        PathEdge(kind=schema.edges[row_type // 2].name, time=None if time == NO_TIMESTAMP else format_time(time))
        for row_type, time in zip(row_types, graph.time[rows].tolist(), strict=True)
    ]
    shared_values = list(_find_shared_values(schema, get_comparable_values(graph, rows).T.tolist()))
    path = Path(
        nodes=[PathNode(type=source_type, id=source_id), *intermediate_nodes, PathNode(type=target_type, id=target_id)],
        edges=edges,
        shared=[shared for shared, _ in shared_values],
    )
    return _UnresolvedPath(
        path,
        intermediate_keys=graph.neighbour[rows[:-1]].tolist(),
        category_codes=[(shared, code) for shared, code in shared_values if shared.value is None],
    )


def _find_shared_values(schema: Schema, columns: list[list[int]]) -> Iterator[tuple[SharedValue, int]]:
    """Yield each run of adjacent edges with one value, and that value's code. The last of `columns` is the day."""
    for attribute, codes in zip([*schema.edge_attributes, None], columns, strict=True):
        for code, run in groupby(range(len(codes)), codes.__getitem__):
            edge_indices = list(run)
            if len(edge_indices) < 2 or code == MISSING_VALUE:
                continue
            if attribute is None:
                yield SharedValue(name="day", value=format_time(code)[:10], edges=edge_indices), code
            else:
                value = decode_number(code) if attribute.kind == "number" else None
                yield SharedValue(name=attribute.name, value=value, edges=edge_indices), code


async def _resolve_ids_and_labels(graph_cache: GraphCache, paths: list[_UnresolvedPath]) -> None:
    keys = {key for unresolved in paths for key in unresolved.intermediate_keys}
    ids = {key: graph_cache.records.ids.get(key) for key in keys}
    if missing_keys := [key for key in keys if ids[key] is None]:
        await graph_cache.fetch_records(np.array(missing_keys, np.int64))
        ids |= {key: graph_cache.records.ids.get(key) for key in missing_keys}
    codes = [code for unresolved in paths for _, code in unresolved.category_codes]
    labels = await graph_cache.store.read_labels(codes) if codes else {}
    for unresolved in paths:
        for node, key in zip(unresolved.path.nodes[1:-1], unresolved.intermediate_keys, strict=True):
            node.id = ids[key]
        for shared, code in unresolved.category_codes:
            shared.value = labels.get(code)
