"""The endpoint that reports an experiment's results."""

from fastapi import Request

from agcn_service.experiments.report import ExperimentReport
from agcn_service.http.errors import HttpError
from agcn_service.http.request_state import get_worker
from agcn_service.http.route_class import create_api_router

router = create_api_router()


@router.get("/v1/experiments/{name}", name="experiment")
async def get_experiment_report(request: Request, name: str) -> ExperimentReport:
    """An experiment's results so far."""
    worker = get_worker(request)
    if name not in worker.ranker.deployment.config.experiments:
        raise HttpError(404, "name: there is no such experiment")
    worker.graph_cache.circuit_breaker.raise_if_open()
    return await worker.reporter.get_report(name)
