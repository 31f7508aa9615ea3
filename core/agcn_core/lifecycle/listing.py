"""The versions of a model directory, as `agcn models` and `GET /v1/models` list them."""

from pathlib import Path

from pydantic import BaseModel, Field

from agcn_core.errors import AgcnError
from agcn_core.evaluation.results import METRIC_TITLES
from agcn_core.lifecycle.gate_report import GateStatus, read_gate_report
from agcn_core.model.directory import MANIFEST_FILE, Manifest, read_manifest
from agcn_core.model.versions import ModelVersions, format_model_name, get_model_directory
from agcn_core.text_table import format_rows
from agcn_core.timestamps import format_time


class ModelVersion(BaseModel):
    version: int
    model: str = Field(description="Its name in responses and metrics.")
    live: bool
    trained_at: str | None = None
    trained_until: str | None = Field(default=None, description="The time of the newest label that it saw.")
    gate: GateStatus | None = Field(default=None, description="Null for a model that was not gated.")
    notes: list[str] = []
    metrics: dict[str, float] = Field(default={}, description="On its own held-out cases, which differ by version.")
    best_baseline: str | None = None
    baseline_metrics: dict[str, float] = Field(default={}, description="Of `best_baseline`, on the same cases.")


def get_training_time(model_path: Path, manifest: Manifest) -> int:
    """Return when the model in `model_path` was trained. For format 1, that is when its manifest was written."""
    return manifest.trained_at or int(1000 * (model_path / MANIFEST_FILE).stat().st_mtime)


def list_versions(path: Path) -> list[ModelVersion]:
    """Return the versions, the oldest first. A live model that is not a version yet has the number that it will get."""
    versions = ModelVersions(model_directory := get_model_directory(path))
    paths = {number: versions.get_version_path(number) for number in versions.list_numbers()}
    live_number = versions.find_live_number()
    if live_number is None and (model_directory / MANIFEST_FILE).is_file():
        live_number = max(paths, default=0) + 1
        paths[live_number] = model_directory
    return [_describe_version(path, number, number == live_number) for number, path in paths.items()]


def _describe_version(path: Path, number: int, is_live: bool) -> ModelVersion:
    try:
        manifest = read_manifest(path)
        trained_at = get_training_time(path, manifest)
    except (AgcnError, OSError):
        return ModelVersion(version=number, model="damaged", live=is_live, notes=[f"{MANIFEST_FILE} cannot be read."])
    version = ModelVersion(
        version=number,
        model=format_model_name(path, manifest),
        live=is_live,
        trained_at=format_time(trained_at),
        trained_until=None if manifest.trained_until is None else format_time(manifest.trained_until),
    )
    if report := read_gate_report(path):
        version.gate, version.notes, version.best_baseline = report.status, report.notes, report.best_baseline
        if report.comparison and report.best_baseline:
            version.metrics, version.baseline_metrics = (
                {name: estimate.value for name, estimate in result.metrics.items()}
                for result in (report.comparison.results[0], report.comparison.get_result(report.best_baseline))
            )
    return version


def format_versions(versions: list[ModelVersion]) -> str:
    """Return the table that `agcn models` prints."""
    rows = [["version", "", "model", "trained (UTC)", "labels until", "gate", "AUC", "MRR", "best baseline"]]
    for version in versions:
        times = [time[:16].replace("T", " ") if time else "-" for time in (version.trained_at, version.trained_until)]
        figures = [f"{version.metrics[name]:.3f}" if name in version.metrics else "-" for name in ("auc", "mrr")]
        baseline = "-"
        if version.baseline_metrics:
            metric = "mrr" if "mrr" in version.baseline_metrics else "auc"
            baseline = f"{version.best_baseline}, {METRIC_TITLES[metric]} {version.baseline_metrics[metric]:.3f}"
        marker = "live" if version.live else ""
        rows.append([str(version.version), marker, version.model, *times, version.gate or "-", *figures, baseline])
    return "\n".join(format_rows(rows, right_aligned=[0]))
