"""Train, evaluate and score from Python, and call a running service. The `agcn` command uses the same functions."""

import importlib
from typing import TYPE_CHECKING, Any

from agcn_core.errors import AgcnError

if TYPE_CHECKING:
    from agcn.api.evaluation import evaluate, get_experiment_report
    from agcn.api.project import init, load
    from agcn.api.retraining import retrain
    from agcn.api.scoring import recommend, score
    from agcn.api.training import export, train
    from agcn.api.versions import list_models, promote, rollback
    from agcn.client import Client, ServiceError

__all__ = [
    "AgcnError",
    "Client",
    "ServiceError",
    "evaluate",
    "export",
    "get_experiment_report",
    "init",
    "list_models",
    "load",
    "promote",
    "recommend",
    "retrain",
    "rollback",
    "score",
    "train",
]
_NAMES_BY_MODULE = {
    "api.evaluation": ("evaluate", "get_experiment_report"),
    "api.project": ("init", "load"),
    "api.retraining": ("retrain",),
    "api.scoring": ("recommend", "score"),
    "api.training": ("export", "train"),
    "api.versions": ("list_models", "promote", "rollback"),
    "client": ("Client", "ServiceError"),
}


def __getattr__(name: str) -> Any:
    # The API is imported on first use; otherwise `agcn --help` would wait for numba and DuckDB.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"agcn.{module}"), name)
    raise AttributeError(f"module 'agcn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
