"""The results of an evaluation. `agcn evaluate --json` prints them, so their field names are public."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from agcn_core.config.model import Task
from agcn_core.model.directory import ValidationRecord

CUTOFF = 10
METRIC_TITLES = {"auc": "AUC", "mrr": "MRR", "ndcg": f"NDCG@{CUTOFF}", "hit_rate": f"Hit rate@{CUTOFF}"}


class Estimate(BaseModel):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class ScorerResult(BaseModel):
    """One scorer's metrics, by the keys of METRIC_TITLES. A metric with too few sources is omitted."""

    scorer: str
    metrics: dict[str, Estimate]
    lead: dict[str, Estimate]  # The first scorer's metrics minus these, on the same resamples.
    # Only for whole lists:
    coverage: float | None = None  # The share of the catalogue that is in some list.
    novelty: float | None = None  # The mean of -log2 of a listed target's share of the earlier links.


class Comparison(BaseModel):
    """The results of all scorers on one subset of the pairs."""

    pairs: int
    positives: int
    sources: int
    cases: int  # Lists with a positive and a negative, which the ranking metrics average over.
    results: list[ScorerResult]  # The scorer under test is the first.

    def get_metric_names(self) -> list[str]:
        return list(self.results[0].metrics)

    def select_main_metric(self) -> str:
        """Return "mrr" if the pairs are mostly lists with few positives each, and "auc" otherwise."""
        return "mrr" if "mrr" in self.get_metric_names() and 2 * self.cases > self.positives else "auc"

    def get_result(self, scorer: str) -> ScorerResult:
        return next(result for result in self.results if result.scorer == scorer)

    def find_best_result(self, scorers: Collection[str]) -> ScorerResult:
        """Return the result with the highest main metric among `scorers`, other than the scorer under test."""
        metric = self.select_main_metric()
        candidates = [result for result in self.results[1:] if result.scorer in scorers]
        return max(candidates, key=lambda result: result.metrics[metric].value)


class LinkRate(BaseModel):
    """The share of positives among the pairs whose adjacent path edges have `shared` in common."""

    shared: str
    pairs: int
    rate: Estimate


class HeatMap(BaseModel):
    """Pairs and positives by an attribute's value on the source's edge (rows) and on the target's edge (columns)."""

    attribute: str
    values: list[str]
    pairs: list[list[int]]
    positives: list[list[int]]


class SinglePathStats(BaseModel):
    """Statistics of the pairs that exactly one path joins, which differ only in the attributes on its edges."""

    pairs: int
    positives: int
    link_rates: list[LinkRate]
    heat_maps: list[HeatMap]


class Evaluation(BaseModel):
    """The result of `agcn.evaluate`."""

    format: int = 1
    scenario: str
    task: Task
    notes: list[str]  # Where the pairs came from, and what was left out.
    best_baseline: str  # The strongest of the built-in scorers and the user's own ranker.
    overall: Comparison
    by_repeat: dict[str, Comparison] = {}  # "repeats" and "new", if a source had an earlier edge to a target.
    by_paths: dict[str, Comparison] = {}  # Empty for whole lists.
    by_edge: dict[str, Comparison] = {}  # For each type of `edge_weights`, if the cases were sampled from the log.
    one_path: SinglePathStats | None = None  # None for whole lists.
    curve: tuple[ValidationRecord, ...]  # The training curve of the first scorer.

    def to_arrow(self) -> Any:
        """Return an Arrow table with a row for each subset and scorer, and each metric with its bounds as columns."""
        import pyarrow as pa

        subsets = {"all": self.overall, **self.by_repeat}
        subsets |= {f"edge {name}": subset for name, subset in self.by_edge.items()}
        subsets |= {f"paths {name}": subset for name, subset in self.by_paths.items()}
        rows = []
        for name, subset in subsets.items():
            for result in subset.results:
                row: dict[str, Any] = {"subset": name, "scorer": result.scorer, "cases": subset.cases}
                for metric, estimate in result.metrics.items():
                    row |= {metric: estimate.value, f"{metric}_low": estimate.low, f"{metric}_high": estimate.high}
                rows.append(row | result.model_dump(include={"coverage", "novelty"}, exclude_none=True))
        return pa.Table.from_pylist(rows)

    def to_pandas(self) -> Any:
        """Return the table of `to_arrow` as a pandas dataframe."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        from agcn_core.evaluation.text_report import format_overview

        return format_overview(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from agcn_core.evaluation.text_report import format_overview_html

        return format_overview_html(self)
