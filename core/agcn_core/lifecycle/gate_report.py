"""The gate's result, as a version stores it in `report.json`. Its field names are stored."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from agcn_core.evaluation.results import Comparison
from agcn_core.model.directory import REPORT_FILE

Quantiles = list[float]
GateStatus = Literal["passed", "warning", "failed"]


class GateReport(BaseModel):
    status: GateStatus
    notes: list[str] = []  # The causes of a warning or a failure.
    comparison: Comparison | None = None  # None if there were too few cases.
    best_baseline: str | None = None
    reference: dict[str, Quantiles] = {}  # The distributions that drift is measured from.


def read_gate_report(version_path: Path) -> GateReport | None:
    """Return None if the version was not gated, as an exported or a released model is not."""
    with suppress(OSError, ValidationError):
        return GateReport.model_validate_json((version_path / REPORT_FILE).read_bytes())
    return None
