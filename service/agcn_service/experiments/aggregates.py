"""The sufficient statistics of an experiment. The fields of these dataclasses are stored in Redis by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from agcn_core.experiments.statistics import RatioSums
from agcn_service.experiments.impressions import Feedback, Outcome, ResponseEntry

# The columns of a user's row.
USERS = "users"
REQUESTS = "requests"
IMPRESSIONS = "impressions"
DEGRADED = "degraded"
MICROSECONDS = "microseconds"
OUTCOME_PREFIX = "outcome:"  # Followed by an edge type.
VALUE_PREFIX = "value:"  # Followed by an edge type, a colon and an attribute.

RowChange = defaultdict[str, float]  # By column.


@dataclass
class ServingPeriod:
    """The times of the first and the last request that one model served in a bucket."""

    first: int
    last: int
    requests: int = 0


@dataclass
class Group:
    """The requests that share a bucket and an assignment label. Each user has a row of counts in `columns`."""

    columns: list[str] = field(default_factory=list)
    sums: list[float] = field(default_factory=list)
    products: list[list[float]] = field(default_factory=list)  # The sum of products for each pair of columns.
    models: dict[str, ServingPeriod] = field(default_factory=dict)

    def get_total(self, column: str) -> float:
        return self.sums[self.columns.index(column)] if column in self.columns else 0.0

    def get_ratio_sums(self, numerator: str, denominator: str) -> RatioSums:
        return RatioSums(
            self.get_total(USERS),
            self.get_total(numerator),
            self.get_total(denominator),
            self._get_product_sum(numerator, numerator),
            self._get_product_sum(denominator, numerator),
            self._get_product_sum(denominator, denominator),
        )

    def record_model(self, response: ResponseEntry) -> None:
        if (period := self.models.get(response.model)) is None:
            period = self.models[response.model] = ServingPeriod(first=response.time, last=response.time)
        period.requests += 1
        period.last = max(period.last, response.time)

    def apply_changes(self, rows: Sequence[Sequence[float]], changes: Sequence[RowChange]) -> list[list[float]]:
        """Add each user's change to their row, update the sums, and return the new rows."""
        self.columns += sorted(set[str]().union(*changes) - set(self.columns))
        old_rows = self._pad_rows(rows, len(rows))
        new_rows = old_rows + np.array([[change.get(column, 0) for column in self.columns] for change in changes])
        self.sums = (self._pad_rows([self.sums], 1)[0] + (new_rows - old_rows).sum(axis=0)).tolist()
        # Not `@`: BLAS would start its threads, on cores that requests need.
        product_changes = np.einsum("ui,uj->ij", new_rows, new_rows) - np.einsum("ui,uj->ij", old_rows, old_rows)
        self.products = (self._pad_rows(self.products, len(self.columns)) + product_changes).tolist()
        return [[int(cell) if cell.is_integer() else cell for cell in row] for row in new_rows.tolist()]

    def _pad_rows(self, rows: Sequence[Sequence[float]], row_count: int) -> NDArray[np.float64]:
        table = np.zeros((row_count, len(self.columns)))
        for index, row in enumerate(rows):
            if row:
                table[index, : len(row)] = row
        return table

    def _get_product_sum(self, left: str, right: str) -> float:
        if left not in self.columns or right not in self.columns:
            return 0.0
        return self.products[self.columns.index(left)][self.columns.index(right)]


@dataclass
class Phase:
    """The period in which an experiment had one split."""

    number: int
    split: str
    started: int
    last: int  # The time of the latest response.
    closed: bool = False  # Its users' rows are deleted, so nothing more can be added.
    groups: dict[str, Group] = field(default_factory=dict)


def build_group_name(assignment: str, bucket: str) -> str:
    return f"{assignment}:{bucket}"


def find_latest_phase(phases: list[Phase], split: str) -> Phase | None:
    return next((phase for phase in reversed(phases) if phase.split == split), None)


def find_or_start_phase(phases: list[Phase], response: ResponseEntry) -> Phase:
    """Return the phase of `response`, appending it to `phases` if it is new.

    A worker that has not yet loaded a new split stays in the old phase. A return to an old split starts a new phase.
    """
    phase = find_latest_phase(phases, response.split)
    if phase is None or phase.closed or (phase is not phases[-1] and response.split_since > phases[-1].started):
        phase = Phase(number=len(phases) + 1, split=response.split, started=response.time, last=response.time)
        phases.append(phase)
    return phase


def build_value_column(edge_type: str, attribute: str) -> str:
    return f"{VALUE_PREFIX}{edge_type}:{attribute}"


def compute_row_counts(response: ResponseEntry, feedback: Feedback, credited: Mapping[str, list[Outcome]]) -> RowChange:
    """Return what one response, its feedback and its `credited` outcomes add to each column of the user's row."""
    shown_count = len(feedback.get_shown_items(response))
    counts = defaultdict[str, float](
        float, {REQUESTS: 1, IMPRESSIONS: shown_count, MICROSECONDS: response.microseconds}
    )
    if response.degraded:
        counts[DEGRADED] = 1
    for edge_type, outcomes in credited.items():
        if outcomes:
            counts[OUTCOME_PREFIX + edge_type] = len({outcome.target for outcome in outcomes})
        for attribute, value in (pair for outcome in outcomes for pair in outcome.values.items()):
            counts[build_value_column(edge_type, attribute)] += value
    return counts
