"""The endpoints that score candidates: rerank, score and recommend."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TypeVar

from fastapi import Request

from agcn_core.timestamps import format_time
from agcn_service.http.request_state import get_lifespan_state, get_start_time, get_worker
from agcn_service.http.route_class import JsonObject, create_api_router
from agcn_service.results import RankingResult
from agcn_service.schemas import ListAnswer, RecommendRequest, RerankRequest, ScoreAnswer, ScoreRequest, ScoringRequest
from agcn_service.worker import Worker

BodyT = TypeVar("BodyT", bound=ScoringRequest)

router = create_api_router()


@router.post("/v1/rerank", name="rerank", response_model=ListAnswer)
async def rerank_candidates(request: Request, body: RerankRequest) -> JsonObject:
    """The distinct candidates, best first, without those that are hidden, excluded or filtered out."""
    worker = get_worker(request)
    result = await _run_request(request, worker, worker.ranker.rerank, body)
    return {"items": _build_items(result), **_build_metadata(worker, result, body.explain)}


@router.post("/v1/score", name="score", response_model=ScoreAnswer)
async def score_candidates(request: Request, body: ScoreRequest) -> JsonObject:
    """A score for each candidate, in the order given."""
    worker = get_worker(request)
    result = await _run_request(request, worker, worker.ranker.score, body)
    response = {"scores": result.scores, **_build_metadata(worker, result, body.explain)}
    if result.explanations is not None:
        response["explanations"] = [explanation.model_dump(mode="json") for explanation in result.explanations]
    return response


@router.post("/v1/recommend", name="recommend", response_model=ListAnswer)
async def recommend_items(request: Request, body: RecommendRequest) -> JsonObject:
    """The best items for a source, or for a visitor's recent items, from the service's own candidates."""
    worker = get_worker(request)
    result = await _run_request(request, worker, worker.ranker.recommend, body)
    return {
        "items": _build_items(result),
        "next_cursor": result.next_cursor,
        **_build_metadata(worker, result, body.explain),
    }


async def _run_request(
    request: Request, worker: Worker, rank: Callable[[BodyT, float], Awaitable[RankingResult]], body: BodyT
) -> RankingResult:
    start_time = get_start_time(request)
    if body.explain or body.version is not None:  # `AuthMiddleware` cannot check this, since it is in the body.
        policy = get_lifespan_state(request.scope)["access_policy"]
        policy.check_operator_field(dict(request.scope["headers"]), "explain" if body.explain else "version")
    if body.version is not None:
        await asyncio.to_thread(worker.ranker.deployment.load_version, body.scenario, body.version)
        start_time = time.perf_counter()
    result = await rank(body, start_time)
    if not body.preview:
        worker.record_result(result)
    return result


def _build_items(result: RankingResult) -> list[JsonObject]:
    items: list[JsonObject] = [
        {"id": item_id, "score": score} for item_id, score in zip(result.ids, result.scores.tolist(), strict=True)
    ]
    for item, origin in zip(items, result.origins or (), strict=False):
        item["origin"] = origin
    for item, attributes in zip(items, result.attributes or (), strict=False):
        item["attributes"] = attributes
    for item, explanation in zip(items, result.explanations or (), strict=False):
        item["explanation"] = explanation.model_dump(mode="json")
    return items


def _build_metadata(worker: Worker, result: RankingResult, include_timings: bool) -> JsonObject:
    """Return the fields of `ScoringResponse`."""
    metadata: JsonObject = {
        "request_id": result.request_id,
        "at": format_time(result.at) if worker.graph_cache.records.schema.has_timestamps else None,
        "model": result.model,
        "experiment": result.assignment.experiment,
        "bucket": result.assignment.bucket,
        "degraded": result.degraded,
        "source_known": result.is_source_known,
    }
    if include_timings:
        metadata["timings_ms"] = {stage: round(1000 * seconds, 3) for stage, seconds in asdict(result.timings).items()}
    return metadata
