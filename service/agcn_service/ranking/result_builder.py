"""The result of a request: its ordered candidates, with the attributes and explanations that it asks for."""

import asyncio
import os
import time

from agcn_core.errors import FieldError
from agcn_core.retrieval.attribute_filter import find_attribute_column
from agcn_service.cache.attribute_reader import AttributeReader
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.cache.shared_reads import retrieve_exception
from agcn_service.ranking.candidates import (
    CandidateSet,
)
from agcn_service.ranking.context import RequestContext
from agcn_service.ranking.explanation import explain_scores
from agcn_service.ranking.ordering import OrderedCandidates, read_in_time
from agcn_service.results import CandidateFeatures, RankingResult
from agcn_service.schemas import ListRequest


def resolve_fields(context: RequestContext) -> list[int]:
    """Return the columns of the request's `fields`, or raise FieldError."""
    fields = context.request.fields if isinstance(context.request, ListRequest) else ()
    if fields and context.scenario.target_type != "item":
        raise FieldError("fields", "needs a scenario that ranks items")
    return [find_attribute_column(context.schema, name, f"fields.{index}") for index, name in enumerate(fields)]


def build_result(
    graph_cache: GraphCache,
    context: RequestContext,
    candidates: CandidateSet,
    ordered: OrderedCandidates,
    candidate_count: int,
) -> RankingResult:
    """Return the result for `ordered`, which was chosen from `candidate_count` scored candidates."""
    request, scored = context.request, ordered.scored
    context.timings.total = time.perf_counter() - context.start_time
    indices = scored.indices.tolist()
    ids, origins, is_source_known = candidates.ids, None, context.is_source_known
    if candidates.origins is not None:
        origins = [
            "new" if "explore" in ordered.rules.get(index, ()) else candidates.origins[index] for index in indices
        ]
    if is_source_known is None:
        is_source_known = graph_cache.has_node(context.source_key)
    features = None
    if context.features is not None:
        features = CandidateFeatures(context.scenario.spec.candidate_features, context.features[scored.indices])
    return RankingResult(
        request_id=os.urandom(12).hex(),
        endpoint=context.endpoint,
        scenario=request.scenario,
        assignment=context.assignment,
        source=request.source or None,
        user=context.user_id,
        context=request.context,
        at=context.graph_time,
        ids=[ids[index] for index in indices],
        keys=candidates.keys[scored.indices],
        scores=scored.scores,
        model=scored.model,
        degraded=scored.degraded,
        candidate_count=candidate_count,
        cold_candidate_count=scored.cold_count,
        is_cold_source=scored.is_cold_source and scored.degraded is None,
        timings=context.timings,
        origins=origins,
        is_source_known=is_source_known,
        features=features,
        top_k=getattr(request, "top_k", None),
    )


async def add_details(
    graph_cache: GraphCache,
    reader: AttributeReader,
    context: RequestContext,
    result: RankingResult,
    ordered: OrderedCandidates,
    columns: list[int],
) -> None:
    """Add the attributes of `columns` and the explanations, if the request asks for them."""
    if columns and context.schema is graph_cache.records.schema:
        task = asyncio.create_task(reader.read_attributes(result.keys, columns))  # It fills the cache even if late.
        task.add_done_callback(retrieve_exception)
        result.attributes, result.degraded = await read_in_time(
            context,
            result.degraded,
            lambda: asyncio.shield(task),
            lambda: reader.get_cached_attributes(result.keys, columns),
        )
        context.timings.total = time.perf_counter() - context.start_time
    if context.request.explain:
        indices = ordered.scored.indices
        result.explanations = await explain_scores(graph_cache, context, result, indices)
        for index, explanation in zip(indices.tolist(), result.explanations or (), strict=False):
            explanation.rules = ordered.rules.get(index, [])
