"""The response of `GET /v1/experiments/{name}`. Its models' names and descriptions are in the OpenAPI schema."""

from typing import Literal, NamedTuple

import orjson
from pydantic import BaseModel, Field

from agcn_core.config.experiments import Experiment
from agcn_core.config.root import Config
from agcn_core.experiments.statistics import (
    ALARM_ALPHA,
    ALPHA,
    MIN_EVENTS,
    MIN_USERS,
    compute_lift,
    compute_sample_ratio_p_value,
    compute_value_lift,
)
from agcn_core.timestamps import format_time
from agcn_service.experiments.aggregates import (
    DEGRADED,
    IMPRESSIONS,
    MICROSECONDS,
    OUTCOME_PREFIX,
    REQUESTS,
    USERS,
    Group,
    Phase,
    ServingPeriod,
    build_group_name,
    build_value_column,
    find_latest_phase,
)
from agcn_service.experiments.results_store import Results
from agcn_service.experiments.routing import encode_split

Status = Literal["collecting", "undecided", "better", "worse", "invalid"]
Metric = Literal["ctr", "clicks_per_request", "clicks_per_user"]
_DENOMINATORS: dict[Metric, str] = {"ctr": IMPRESSIONS, "clicks_per_request": REQUESTS, "clicks_per_user": USERS}
_MIN_NOTED_DEGRADED_SHARE = 0.01
_MAX_NOTED_MODELS = 3


class Lift(BaseModel):
    value: float | None = Field(description="The change from the control's rate: 0.1 is 10% more.")
    low: float | None = Field(description="With `high`, a 95% interval that holds however often it is read.")
    high: float | None


class Outcome(BaseModel):
    count: int
    per_user: float | None
    lift: Lift | None = Field(description="Of `per_user`.")


class Value(BaseModel):
    total: float
    per_user: float | None
    lift: Lift | None = Field(description="Of `per_user`.")


class ModelUse(BaseModel):
    model: str
    requests: int
    first: str
    last: str


class BucketReport(BaseModel):
    weight: float | None
    users: int
    requests: int
    impressions: int
    clicks: int = Field(description="The credited events of the experiment's `goal`.")
    ctr: float | None = Field(description="Clicks for each impression.")
    clicks_per_request: float | None
    lift: Lift | None = Field(description="Of the phase's `metric`. Only randomised buckets have one.")
    outcomes: dict[str, Outcome]
    value: Value | None = Field(default=None, description="The sum of the experiment's `value`, if it has one.")
    degraded: int
    degraded_share: float | None
    mean_latency_ms: float | None
    models: list[ModelUse]


class SampleRatio(BaseModel):
    alarm: bool
    p_value: float


class PhaseReport(BaseModel):
    phase: int
    started: str | None
    last_request: str | None
    control: str
    metric: Metric
    status: Status
    verdict: str
    notes: list[str]
    sample_ratio: SampleRatio
    buckets: dict[str, BucketReport]
    forced: dict[str, BucketReport] = Field(description="Requests whose caller named the bucket.")
    shadows: dict[str, BucketReport]


class ExperimentReport(PhaseReport):
    """The phase that the present weights belong to, and the others."""

    experiment: str
    scenario: str
    goal: str = Field(description="The kind of edge that counts as a click.")
    value: str | None = Field(default=None, description="The attribute that each bucket's `value` sums.")
    coverage: float
    simulated: bool = Field(description="The experiment's name starts with `simulated-`, as the demo's does.")
    behind: bool = Field(default=False, description="The newest requests are not counted yet.")
    unmatched_events: int = Field(
        description="Of all scenarios: events with a request_id whose response did not show that item to that user."
    )
    other_phases: list[PhaseReport]


def build_report(config: Config, name: str, results: Results) -> ExperimentReport:
    experiment = config.experiments[name]
    phases = results.experiments.get(name, [])
    split = encode_split(name, experiment)
    goal = config.get_goal_edge_type(experiment.scenario, name)
    current_phase = find_latest_phase(phases, split) or Phase(number=len(phases) + 1, split=split, started=0, last=0)
    return ExperimentReport(
        **dict(_build_phase_report(current_phase, goal, experiment, is_current=True)),
        experiment=name,
        scenario=experiment.scenario,
        goal=goal,
        value=experiment.value,
        coverage=experiment.coverage,
        simulated=name.startswith("simulated-"),
        unmatched_events=results.unmatched,
        other_phases=[_build_phase_report(phase, goal, experiment) for phase in phases if phase is not current_phase],
    )


def name_goal_events(goal: str) -> str:
    """Return what a report calls the events of the edge type `goal`."""
    return "clicks" if goal == "click" else f"{goal} events"


def _name_metric(metric: Metric, goal: str) -> str:
    if metric == "ctr":
        return "click-through rate" if goal == "click" else f"{goal} rate"
    return f"{name_goal_events(goal)} per {metric.removeprefix('clicks_per_')}"


def _build_phase_report(phase: Phase, goal: str, experiment: Experiment, is_current: bool = False) -> PhaseReport:
    """The current phase also lists the shadow buckets that have no requests."""
    weights: dict[str, float] = orjson.loads(phase.split)[-1]
    groups = {name: phase.groups.get(build_group_name("random", name), Group()) for name in weights}
    control, *treatments = weights
    # Without a top_k or a report nothing counts as shown, and clicks can only be divided by requests.
    lacks_impressions = any(group.get_total(REQUESTS) and not group.get_total(IMPRESSIONS) for group in groups.values())
    metric: Metric = "clicks_per_request" if lacks_impressions else "ctr"
    if experiment.attribution_window:  # Such events belong to a user, and to no impression.
        metric = "clicks_per_user"
    comparison = _Comparison(goal, experiment.value, _DENOMINATORS[metric], ALPHA / max(1, len(treatments)))
    buckets = {
        name: comparison.build_bucket_report(group, None if name == control else groups[control], weights[name])
        for name, group in groups.items()
    }
    p_value = compute_sample_ratio_p_value([bucket.users for bucket in buckets.values()], [*weights.values()])
    sample_ratio = SampleRatio(alarm=p_value < ALARM_ALPHA, p_value=p_value)
    forced = _select_groups(phase, "forced")
    shadows = {name: Group() for name, bucket in experiment.buckets.items() if bucket.shadow and is_current}
    shadows |= _select_groups(phase, "shadow")
    status, verdict = _build_verdict(buckets, goal, metric, sample_ratio)
    return PhaseReport(
        phase=phase.number,
        started=format_time(phase.started) if phase.groups else None,
        last_request=format_time(phase.last) if phase.groups else None,
        control=control,
        metric=metric,
        status=status,
        verdict=verdict,
        notes=_build_notes(buckets, goal, metric),
        sample_ratio=sample_ratio,
        buckets=buckets,
        forced={name: comparison.build_bucket_report(group) for name, group in forced.items()},
        shadows={name: comparison.build_bucket_report(group) for name, group in shadows.items()},
    )


def _select_groups(phase: Phase, assignment: str) -> dict[str, Group]:
    """Return the groups that have the label `assignment`, by bucket name."""
    prefix = build_group_name(assignment, "")
    return {name.removeprefix(prefix): group for name, group in sorted(phase.groups.items()) if name.startswith(prefix)}


class _Comparison(NamedTuple):
    goal: str
    value: str | None
    denominator: str  # The column that clicks are divided by.
    alpha: float

    def build_bucket_report(
        self, group: Group, control: Group | None = None, weight: float | None = None
    ) -> BucketReport:
        click_column = OUTCOME_PREFIX + self.goal
        columns = group.columns + (control.columns if control else [])
        outcome_columns = sorted({column for column in columns if column.startswith(OUTCOME_PREFIX)})
        mean_microseconds = _compute_rate(group, MICROSECONDS, REQUESTS)
        return BucketReport(
            weight=weight,
            users=round(group.get_total(USERS)),
            requests=round(group.get_total(REQUESTS)),
            impressions=round(group.get_total(IMPRESSIONS)),
            clicks=round(group.get_total(click_column)),
            ctr=_compute_rate(group, click_column, IMPRESSIONS),
            clicks_per_request=_compute_rate(group, click_column, REQUESTS),
            lift=self._compute_lift(group, control, click_column, self.denominator),
            outcomes={
                column.removeprefix(OUTCOME_PREFIX): self._build_outcome(group, control, column)
                for column in outcome_columns
            },
            value=self._build_value(group, control),
            degraded=round(group.get_total(DEGRADED)),
            degraded_share=_compute_rate(group, DEGRADED, REQUESTS),
            mean_latency_ms=None if mean_microseconds is None else mean_microseconds / 1000,
            models=[_build_model_use(model, period) for model, period in group.models.items()],
        )

    def _build_outcome(self, group: Group, control: Group | None, column: str) -> Outcome:
        return Outcome(
            count=round(group.get_total(column)),
            per_user=_compute_rate(group, column, USERS),
            lift=self._compute_lift(group, control, column, USERS),
        )

    def _build_value(self, group: Group, control: Group | None) -> Value | None:
        if self.value is None:
            return None
        column, lift = build_value_column(self.goal, self.value), None
        if control is not None:
            sums = group.get_ratio_sums(column, USERS), control.get_ratio_sums(column, USERS)
            lift = Lift(**compute_value_lift(*sums, self.alpha)._asdict())
        return Value(total=group.get_total(column), per_user=_compute_rate(group, column, USERS), lift=lift)

    def _compute_lift(self, group: Group, control: Group | None, numerator: str, denominator: str) -> Lift | None:
        if control is None:
            return None
        treatment_sums = group.get_ratio_sums(numerator, denominator)
        control_sums = control.get_ratio_sums(numerator, denominator)
        if denominator == USERS and min(treatment_sums.y, control_sums.y) >= MIN_EVENTS:
            return Lift(**compute_value_lift(treatment_sums, control_sums, self.alpha)._asdict())
        return Lift(**compute_lift(treatment_sums, control_sums, self.alpha)._asdict())


def _build_model_use(model: str, period: ServingPeriod) -> ModelUse:
    first, last = format_time(period.first), format_time(period.last)
    return ModelUse(model=model, requests=period.requests, first=first, last=last)


def _compute_rate(group: Group, numerator: str, denominator: str) -> float | None:
    return group.get_total(numerator) / group.get_total(denominator) if group.get_total(denominator) else None


def _build_verdict(
    buckets: dict[str, BucketReport], goal: str, metric: Metric, sample_ratio: SampleRatio
) -> tuple[Status, str]:
    control, *treatments = buckets
    if sample_ratio.alarm:
        user_counts = ", ".join(f"{name} has {bucket.users:,}" for name, bucket in buckets.items())
        return "invalid", (
            f"Do not trust these results: the users are not split as the weights say ({user_counts}). "
            "Look for requests that are dropped, cached or forced in one bucket only."
        )
    if not treatments:
        return "collecting", f"All users are in {control}, so there is nothing to compare."
    findings = [_compare_with_control(buckets, name, control, goal, metric) for name in treatments]
    precedence: tuple[Status, ...] = ("better", "undecided", "collecting", "worse")
    return min((status for status, _ in findings), key=precedence.index), " ".join(text for _, text in findings)


def _compare_with_control(
    buckets: dict[str, BucketReport], name: str, control: str, goal: str, metric: Metric
) -> tuple[Status, str]:
    bucket, baseline = buckets[name], buckets[control]
    lift = bucket.lift
    if lift is None or lift.value is None or lift.low is None or lift.high is None:
        if min(bucket.users, baseline.users) >= MIN_USERS and min(bucket.clicks, baseline.clicks) >= MIN_EVENTS:
            return "collecting", f"{name} cannot be judged yet: a few users, perhaps robots, make most of the traffic."
        minimum = f"{MIN_USERS} users and {MIN_EVENTS} {name_goal_events(goal)}"
        return "collecting", f"Too early to judge {name}: each bucket needs {minimum}."
    figures = f"{_name_metric(metric, goal)} {lift.value:+.1%}, and likely between {lift.low:+.1%} and {lift.high:+.1%}"
    if lift.low > 0:
        return "better", f"{name} beats {control}: {figures}."
    if lift.high < 0:
        return "worse", f"{name} does worse than {control}: {figures}."
    return "undecided", f"No clear difference yet between {name} and {control}: {figures}."


def _build_notes(buckets: dict[str, BucketReport], goal: str, metric: Metric) -> list[str]:
    notes = []
    if metric == "clicks_per_request":
        notes.append(
            f"Nothing counts as shown: send top_k or call /v1/impressions to get a {_name_metric('ctr', goal)}."
        )
    for name, bucket in buckets.items():
        if len(bucket.models) > _MAX_NOTED_MODELS:
            latest = bucket.models[-1]
            notes.append(f"{name} has had {len(bucket.models)} models, the latest {latest.model} from {latest.first}.")
        elif len(bucket.models) > 1:
            history = ", then ".join(f"{usage.model} from {usage.first}" for usage in bucket.models)
            notes.append(f"The model of {name} changed: {history}.")
        if bucket.degraded_share and bucket.degraded_share >= _MIN_NOTED_DEGRADED_SHARE:
            notes.append(f"A fallback gave {bucket.degraded_share:.1%} of the answers of {name}; they are included.")
    return notes
