"""The endpoints that describe the service: its scenarios, its metrics and its health probes."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response

from agcn_core.lifecycle.listing import list_versions
from agcn_core.scorers.factory import BUILT_IN_SCORERS
from agcn_service.cache.active_nodes import find_active_ids
from agcn_service.http.request_state import get_worker
from agcn_service.http.route_class import create_api_router, get_operation_id
from agcn_service.schemas import ModelOverview, Overview, ScenarioModels, ScenarioSummary, Status
from agcn_service.store.errors import StoreError

_EXAMPLE_ID_COUNT = 8

router = create_api_router()
probe_router = APIRouter(generate_unique_id_function=get_operation_id)  # Probes need no API key.


@router.get("/v1/scenarios", name="scenarios")
async def list_scenarios(request: Request) -> Overview:
    """What is being served."""
    worker = get_worker(request)
    deployment = worker.ranker.deployment
    summaries = {}
    for name, scenario in deployment.scenarios.items():
        example_ids = []
        with suppress(StoreError):
            example_ids = await find_active_ids(worker.graph_cache, scenario.source_type, _EXAMPLE_ID_COUNT)
        summaries[name] = ScenarioSummary(
            task=scenario.settings.task,
            model=deployment.router.assign_bucket(name, None, None).scorer.name,
            context=list(scenario.settings.context),
            examples=example_ids,
            buckets=deployment.router.list_buckets(name),
        )
    items = deployment.config.nodes.get("item")
    return Overview(
        scenarios=summaries,
        experiments=sorted(deployment.config.experiments),
        item_attributes=dict(items.attributes) if items else {},
    )


@router.get("/v1/models", name="models")
async def list_models(request: Request) -> ModelOverview:
    """The versions of each scenario's model, the oldest first, and the one that this worker serves."""
    deployment = get_worker(request).ranker.deployment
    scenarios = {}
    for name, scenario in deployment.config.scenarios.items():
        path = deployment.config.resolve_path(scenario.model)
        scenarios[name] = ScenarioModels(
            model=deployment.router.assign_bucket(name, None, None).scorer.name,
            versions=[] if scenario.model in BUILT_IN_SCORERS else await asyncio.to_thread(list_versions, path),
        )
    return ModelOverview(scenarios=scenarios)


@router.get("/metrics", name="metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the workers."""
    worker = get_worker(request)
    await worker.update_metrics()
    content, media_type = await asyncio.to_thread(worker.metrics.render)
    return Response(content, headers={"Content-Type": media_type})


@probe_router.get("/healthz", name="healthz")
async def get_liveness() -> Status:
    """The process is alive."""
    return Status(status="alive")


@probe_router.get("/readyz", name="readyz")
async def get_readiness(request: Request) -> Status:
    """It is warm, and answers. It stays ready while the store is down, since fallbacks are better than no replica."""
    worker = get_worker(request)
    if worker.graph_cache.circuit_breaker.failure:
        return Status(status="ready", store="down")
    return Status(status="ready", store="read-only" if worker.store.health.failure else "up")
