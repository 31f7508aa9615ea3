"""An evaluation as text tables, for the terminal and for the HTML report."""

from html import escape
from typing import NamedTuple

from agcn_core.evaluation.results import METRIC_TITLES, Comparison, Estimate, Evaluation, ScorerResult
from agcn_core.text_table import format_rows

_MISSING_CELL = "-"


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The first is the header.


def format_verdict(evaluation: Evaluation) -> str:
    """Compare the scorer under test with the best baseline, on the main metric."""
    overall, metric = evaluation.overall, evaluation.overall.select_main_metric()
    subject, baseline = overall.results[0], overall.get_result(evaluation.best_baseline)
    lead = baseline.lead[metric]
    relation = "is ahead of" if lead.low > 0 else "is behind" if lead.high < 0 else "cannot be told apart from"
    return (
        f"{subject.scorer} {relation} the best baseline, {baseline.scorer}: {METRIC_TITLES[metric]} "
        f"{subject.metrics[metric].value:.3f} against {baseline.metrics[metric].value:.3f}, "
        f"a difference of {_format_estimate(lead, '+')}."
    )


def format_summary(evaluation: Evaluation) -> str:
    overall = evaluation.overall
    counts = f"{overall.cases:,} whole lists for {overall.sources:,} sources"
    if evaluation.by_paths:
        counts = (
            f"{overall.pairs:,} pairs of {overall.sources:,} sources, {overall.positives:,} of them links, "
            f"in {overall.cases:,} ranked lists"
        )
    return f"{counts}.\n± is half of a 95% interval, bootstrapped by source."


def _format_estimate(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return _MISSING_CELL
    return f"{estimate.value:{sign}.3f} ±{(estimate.high - estimate.low) / 2:.3f}"


def _format_lead(lead: Estimate) -> str:
    """Format a paired difference, with an asterisk if its interval excludes 0."""
    return _format_estimate(lead, "+") + (" *" if lead.low > 0 or lead.high < 0 else "")


def _sort_other_results(comparison: Comparison) -> list[ScorerResult]:
    """Return the results after the first, the strongest first."""
    metric = comparison.select_main_metric()
    return sorted(comparison.results[1:], key=lambda result: -result.metrics[metric].value)


def build_metric_table(comparison: Comparison, title: str = "All pairs") -> Table:
    metrics, subject = comparison.get_metric_names(), comparison.results[0]
    rows = [["scorer", *map(METRIC_TITLES.__getitem__, metrics)]]
    if subject.coverage is not None:
        title = "All lists"
        rows[0] += ["Coverage", "Novelty"]
    for result in (subject, *_sort_other_results(comparison)):
        rows.append([result.scorer, *(_format_estimate(result.metrics[metric]) for metric in metrics)])
        if result.coverage is not None:
            rows[-1] += [f"{result.coverage:.1%}", f"{result.novelty:.1f}"]
    return Table(title, rows)


def build_lead_table(comparison: Comparison) -> Table:
    metrics, subject = comparison.get_metric_names(), comparison.results[0]
    rows = [
        [result.scorer, *(_format_lead(result.lead[metric]) for metric in metrics)]
        for result in _sort_other_results(comparison)
    ]
    title = f"{subject.scorer} minus each other scorer, on the same pairs (* where the interval excludes 0)"
    return Table(title, [["minus", *map(METRIC_TITLES.__getitem__, metrics)], *rows])


def _build_split_table(overall: Comparison, subsets: dict[str, Comparison], metric: str, name: str, by: str) -> Table:
    """`name` heads the first column, and `by` ends the title."""
    counts = {"pairs": "pairs", "links": "positives"} if metric == "auc" else {"lists": "cases"}
    rows = [[name, *subsets]]
    rows += [[label, *(f"{getattr(part, field):,}" for part in subsets.values())] for label, field in counts.items()]
    for result in (overall.results[0], *_sort_other_results(overall)):
        estimates = [subset.get_result(result.scorer).metrics.get(metric) for subset in subsets.values()]
        rows.append([result.scorer, *map(_format_estimate, estimates)])
    return Table(f"{METRIC_TITLES[metric]} by {by}", rows)


def build_split_tables(evaluation: Evaluation) -> list[Table]:
    """Return the tables of repeats and of edge types, where they apply."""
    overall, tables = evaluation.overall, []
    if evaluation.by_repeat:
        by = "whether the source had the target before"
        tables.append(_build_split_table(overall, evaluation.by_repeat, overall.select_main_metric(), "targets", by))
    if evaluation.by_edge:
        tables.append(_build_split_table(overall, evaluation.by_edge, "mrr", "edge", "edge type"))
    return tables


def build_path_tables(evaluation: Evaluation) -> list[Table]:
    overall = evaluation.overall
    endpoints = {"auc": "the pair", "mrr": "the source and the target that it took"}
    return [
        _build_split_table(
            overall, evaluation.by_paths, metric, "paths", f"the number of paths between {endpoints[metric]}"
        )
        for metric in dict.fromkeys(["auc", overall.select_main_metric()])
        if evaluation.by_paths
    ]


def format_table(table: Table) -> str:
    return "\n".join([table.title, *(f"  {line}" for line in format_rows(table.rows, separator="   "))])


def format_evaluation(evaluation: Evaluation) -> str:
    """Return the text that `agcn evaluate` prints for `evaluation`: the verdict, the notes and all tables."""
    heading = "\n".join([f"{evaluation.scenario} ({evaluation.task}): {format_summary(evaluation)}", *evaluation.notes])
    tables = [
        build_metric_table(evaluation.overall),
        build_lead_table(evaluation.overall),
        *build_split_tables(evaluation),
        *build_path_tables(evaluation),
    ]
    return "\n\n".join([format_verdict(evaluation), heading, *map(format_table, tables)])


def format_overview(evaluation: Evaluation) -> str:
    """Return the verdict and the main table, as a Python prompt shows them."""
    return f"{format_verdict(evaluation)}\n{format_table(build_metric_table(evaluation.overall))}"


def format_overview_html(evaluation: Evaluation) -> str:
    """Return the verdict and the main tables, as a notebook shows them."""
    parts = [f"<p>{escape(format_verdict(evaluation))}</p>"]
    for title, rows in (build_metric_table(evaluation.overall), *build_split_tables(evaluation)):
        parts.append(f"<table><caption>{escape(title)}</caption>")
        for index, row in enumerate(rows):
            tag = "td" if index else "th"
            parts.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
        parts.append("</table>")
    return "\n".join(parts)
