"""The gate: a new model against the live one and the built-in scorers, on the cases that its training left out."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array, Scores, is_in_sorted
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.evaluation.cases import MAX_CASES, TrendingLists
from agcn_core.evaluation.evaluator import MIN_RELIABLE_SOURCES, compare_scorers, score_with_baselines
from agcn_core.evaluation.holdout import validate_source_counts
from agcn_core.evaluation.metrics import MetricCalculator
from agcn_core.evaluation.results import METRIC_TITLES, Comparison, ScorerResult
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.lifecycle.drift import compute_quantiles, get_row_features, measure_list
from agcn_core.lifecycle.gate_report import GateReport, GateStatus, Quantiles
from agcn_core.scorers.batch_scoring import get_graph_time
from agcn_core.scorers.factory import HEURISTIC_NAMES
from agcn_core.scorers.model import ModelScorer

MIN_DEFICIT_SHARE = 0.03  # Of the other scorer's metric. Two seeds can differ by less than this.
MIN_AMPLE_LINKS = 50_000  # With fewer, a built-in scorer is often ahead of a sound model.
LIVE_MODEL = "live model"


class Finding(NamedTuple):
    is_fatal: bool
    text: str


def run_gate(
    config: Config,
    scenario: Scenario,
    graph: Graph,
    training_pairs: Pairs | None,
    held_out: Int64Array,
    model: ModelScorer,
    live_model: ModelScorer | None,
) -> GateReport:
    """Decide whether `model` may be served.

    Args:
        config: The configuration from which `graph` was read.
        scenario: The scenario that `model` was trained for.
        graph: The graph that it was trained on.
        training_pairs: The labelled pairs that it was trained on, or None if it was trained on the edges.
        held_out: The rows of `training_pairs`, or else the events of the log, that training left out.
        model: The new model.
        live_model: The model that it would replace.

    Returns:
        The figures and the status. With too few cases to compare on, the status is "warning".
    """
    rng = np.random.default_rng(0)
    try:
        if training_pairs is None:
            pairs = _sample_cases(config, scenario, graph, held_out, rng)
        else:
            pairs = training_pairs.take_rows(held_out)
        validate_source_counts(pairs)
    except AgcnError as error:
        return GateReport(status="warning", notes=[f"It is untested. {error}"])
    scorers = {model.name: model} | ({LIVE_MODEL: live_model} if live_model else {})
    scores = score_with_baselines(config, scenario, graph, scorers, pairs)
    calculator = MetricCalculator(pairs, rng)
    [comparison] = compare_scorers(calculator, pairs, scores)
    findings = judge_comparison(comparison, model.manifest.link_count)
    status: GateStatus = "failed" if any(is_fatal for is_fatal, _ in findings) else "warning" if findings else "passed"
    return GateReport(
        status=status,
        notes=[finding.text for finding in findings],
        comparison=comparison,
        best_baseline=comparison.find_best_result(HEURISTIC_NAMES).scorer,
        reference=_measure_reference(scenario, graph, model, pairs, calculator.case, scores[model.name]),
    )


def _sample_cases(
    config: Config, scenario: Scenario, graph: Graph, held_out: Int64Array, rng: np.random.Generator
) -> Pairs:
    lists = TrendingLists(config, scenario, graph, rng)
    events = rng.permutation(held_out[is_in_sorted(held_out, lists.usable_events)])[:MAX_CASES]
    if not len(events):
        raise AgcnError("The log has too few links to hold any out.")
    return lists.build_case_pairs(events, [lists.build_covering_list(event, rng) for event in events[:, None]])


def judge_comparison(comparison: Comparison, link_count: int) -> list[Finding]:
    """Return what speaks against the first scorer of `comparison`, which was trained on `link_count` links."""
    if comparison.sources < MIN_RELIABLE_SOURCES:
        return [Finding(False, f"Its figures are from only {comparison.sources} sources, too few to judge it by.")]
    metric, subject = comparison.select_main_metric(), comparison.results[0]

    def is_behind(other: ScorerResult) -> bool:
        lead = other.lead[metric]
        return lead.high < 0 and lead.value < -MIN_DEFICIT_SHARE * other.metrics[metric].value

    def describe_deficit(other: ScorerResult, name: str) -> str:
        figures = f"{subject.metrics[metric].value:.3f} against {other.metrics[metric].value:.3f}"
        return f"It is clearly worse than {name}: {METRIC_TITLES[metric]} {figures}."

    findings = []
    if (auc := subject.metrics["auc"]).high < 0.5:
        findings.append(Finding(True, f"It is worse than chance: AUC {auc.value:.3f}."))
    live = next((result for result in comparison.results if result.scorer == LIVE_MODEL), None)
    if live and is_behind(live):
        findings.append(Finding(True, describe_deficit(live, "the live model")))
    if is_behind(baseline := comparison.find_best_result(HEURISTIC_NAMES)):
        improves_on_live = live is not None and live.lead[metric].low > 0
        is_fatal = link_count >= MIN_AMPLE_LINKS and not improves_on_live
        findings.append(Finding(is_fatal, describe_deficit(baseline, f"the built-in scorer {baseline.scorer}")))
    return findings


def _measure_reference(
    scenario: Scenario, graph: Graph, model: ModelScorer, pairs: Pairs, case: Int64Array, scores: Scores
) -> dict[str, Quantiles]:
    order = np.lexsort((-scores, case))
    best_rows = order[np.unique(case[order], return_index=True)[1]][:MAX_CASES]
    times = np.full(len(case), get_graph_time(graph)) if pairs.at is None else pairs.at
    names, keys = sorted(scenario.candidate_features), np.column_stack([pairs.source, pairs.target])
    return compute_quantiles(
        [
            measure_list(
                graph,
                model.manifest,
                keys[row],
                int(times[row]),
                scores[row],
                get_row_features(names, pairs.features, row),
            )
            for row in best_rows.tolist()
        ]
    )
