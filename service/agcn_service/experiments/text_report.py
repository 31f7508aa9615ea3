"""A report as text, for `agcn experiment`."""

from agcn_core.text_table import format_rows
from agcn_service.experiments.report import BucketReport, ExperimentReport, Lift, PhaseReport, name_goal_events


def format_report(report: ExperimentReport) -> str:
    """Format a report for the terminal.

    Args:
        report: An experiment's report.

    Returns:
        A table and a verdict for the current phase, then for the other phases, newest first.
    """
    lines = [f"Experiment {report.experiment} on {report.scenario}, covering {report.coverage:.0%} of its users"]
    if report.simulated:
        lines.append("SIMULATED: these shoppers are generated, and the figures say nothing about real ones.")
    for phase in (report, *reversed(report.other_phases)):
        lines += ["", *_format_phase(phase, report.goal, report.value)]
    if report.unmatched_events:
        lines += [
            "",
            f"{report.unmatched_events:,} events are unmatched: their request did not show that item to that user.",
        ]
    if report.behind:
        lines += ["", "The newest requests are not counted yet."]
    return "\n".join(lines)


def _format_phase(phase: PhaseReport, goal: str, value: str | None) -> list[str]:
    period = f"{phase.started} to {phase.last_request}" if phase.started else "no requests yet"
    rows = [_format_bucket(name, bucket, lift_placeholder="control") for name, bucket in phase.buckets.items()]
    for assignment, buckets in (("forced", phase.forced), ("shadow", phase.shadows)):
        for name, bucket in buckets.items():
            rows.append(_format_bucket(f"{name} ({assignment})", bucket, lift_placeholder="-"))
    outcomes = [
        f"{edge_type} in {name}: {outcome.count:,}"
        + (f"; for each user {_format_lift(outcome.lift)}" if outcome.lift else "")
        for name, bucket in phase.buckets.items()
        for edge_type, outcome in bucket.outcomes.items()
        if edge_type != goal
    ]
    outcomes += [
        f"{value} in {name}: {bucket.value.total:,.2f}; for each user {_format_number(bucket.value.per_user, ',.2f')}"
        + (f", {_format_lift(bucket.value.lift)}" if bucket.value.lift else "")
        for name, bucket in phase.buckets.items()
        if bucket.value
    ]
    goal_headings = [name_goal_events(goal), "CTR" if goal == "click" else f"{goal} rate"]
    lift_heading = f"lift{' per user' * (phase.metric == 'clicks_per_user')} (95% interval)"
    headings = ["bucket", "users", "requests", "shown", *goal_headings, lift_heading, "degraded", "ms", "model"]
    table = format_rows([headings, *rows], right_aligned=range(1, len(headings) - 1))
    return [f"Phase {phase.phase}: {period}", *table, *outcomes, "", phase.verdict, *phase.notes]


def _format_bucket(name: str, bucket: BucketReport, lift_placeholder: str) -> list[str]:
    return [
        name,
        *(f"{count:,}" for count in (bucket.users, bucket.requests, bucket.impressions, bucket.clicks)),
        _format_number(bucket.ctr, ".2%"),
        _format_lift(bucket.lift) if bucket.lift else lift_placeholder,
        _format_number(bucket.degraded_share, ".1%"),
        _format_number(bucket.mean_latency_ms, ".1f"),
        ", ".join(usage.model for usage in bucket.models[-3:]) or "-",
    ]


def _format_lift(lift: Lift) -> str:
    interval = "" if lift.low is None else f" ({lift.low:+.1%} to {lift.high:+.1%})"
    return _format_number(lift.value, "+.1%") + interval


def _format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
