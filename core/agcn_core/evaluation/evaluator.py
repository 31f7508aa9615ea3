"""The evaluation pipeline: select the pairs, score them with every scorer, and compute the metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Scores
from agcn_core.config.root import Config, Scenario
from agcn_core.evaluation.bootstrap import BootstrapSamples, compute_estimate
from agcn_core.evaluation.cases import concatenate_cases, sample_cases, sample_cases_by_edge_type
from agcn_core.evaluation.holdout import TrainingCoverage, exclude_training_pairs, validate_source_counts
from agcn_core.evaluation.metrics import Mask, MetricCalculator
from agcn_core.evaluation.results import Comparison, Evaluation, ScorerResult
from agcn_core.evaluation.single_path import analyse_single_paths
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.batch_scoring import map_pairs, score_pairs
from agcn_core.scorers.factory import BUILT_IN_SCORERS, HEURISTIC_NAMES, build_sampler_spec, open_scorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.scorers.path_tracer import PATH_DTYPE, PathTracer

BASELINE = "baseline"
PATH_COUNT_RANGES = {"0": (0, 0), "1": (1, 1), "2 to 3": (2, 3), "4 or more": (4, np.inf)}
MIN_RELIABLE_SOURCES = 30  # With fewer sources, a note warns about the intervals.

_PATH_SUMMARY_DTYPE = np.dtype([("count", np.int64), ("strongest", PATH_DTYPE)])


def evaluate(
    config: Config, scenario_name: str, graph: Graph, scorers: Mapping[str, Scorer], pairs: Pairs | None, seed: int = 0
) -> Evaluation:
    """Compare the first of `scorers` with the others, with `pairs.baseline` and with the built-in scorers.

    Args:
        config: The configuration.
        scenario_name: The scenario to evaluate.
        graph: The whole log. Each pair is scored as of its own time.
        scorers: The scorers by name. The first is the one under test.
        pairs: Labelled test pairs, or None to sample cases from the log.
        seed: The seed for case sampling and for the bootstrap.

    Returns:
        The metrics, overall and by subset, and the analysis of single-path pairs.

    Raises:
        AgcnError: If the pairs lack labels or times, or too few remain once training data is excluded.
    """
    scenario = config.get_scenario(scenario_name)
    rng = np.random.default_rng(seed)
    subject = next(iter(scorers.values()))
    coverage = TrainingCoverage.from_scorers(scorers.values())
    spec = subject.manifest.sampler if isinstance(subject, ModelScorer) else build_sampler_spec(config, scenario)
    edge_cases: dict[str, Pairs] = {}
    if pairs is None and scenario.edge_weights:
        edge_cases, notes = sample_cases_by_edge_type(config, scenario, graph, coverage, rng)
        pairs = concatenate_cases([*edge_cases.values()])
    elif pairs is None:
        pairs, notes = sample_cases(config, scenario, graph, coverage, rng)
    else:
        pairs, notes = exclude_training_pairs(pairs, coverage, spec.graph.has_timestamps)
    validate_source_counts(pairs)

    scores = score_with_baselines(config, scenario, graph, scorers, pairs)
    path_summaries = _trace_paths(spec, graph, pairs)
    path_counts, is_repeat = path_summaries["count"], scores["own-history"] > 0
    edge_indices = np.repeat(np.arange(len(edge_cases)), [len(cases.source) for cases in edge_cases.values()])
    masks_by_split = {
        "by_repeat": split_repeats(is_repeat),
        "by_paths": {
            name: (path_counts >= low) & (path_counts <= high) for name, (low, high) in PATH_COUNT_RANGES.items()
        },
        "by_edge": {name: edge_indices == index for index, name in enumerate(edge_cases)},
    }
    calculator = MetricCalculator(pairs, rng)
    subsets = [mask for masks in masks_by_split.values() for mask in masks.values()]
    comparisons = iter(compare_scorers(calculator, pairs, scores, subsets))
    overall = next(comparisons)
    splits: dict[str, Any] = {
        split: {name: next(comparisons) for name in masks} for split, masks in masks_by_split.items()
    }
    single_path_rows = np.flatnonzero((path_counts == 1) & (path_summaries["strongest"]["length"] > 1))
    if overall.sources < MIN_RELIABLE_SOURCES:
        notes.append(f"With only {overall.sources} sources, the intervals are likely too narrow.")
    return Evaluation(
        scenario=scenario_name,
        task=scenario.task,
        notes=notes,
        best_baseline=overall.find_best_result([BASELINE, *BUILT_IN_SCORERS]).scorer,
        overall=overall,
        one_path=analyse_single_paths(
            config, graph, calculator, single_path_rows, path_summaries["strongest"][single_path_rows]
        ),
        curve=subject.manifest.curve if isinstance(subject, ModelScorer) else (),
        **splits,
    )


def split_repeats(is_repeat: Mask) -> dict[str, Mask]:
    """Return the subsets of `Evaluation.by_repeat`."""
    return {"repeats": is_repeat, "new": ~is_repeat} if is_repeat.any() else {}


def score_with_baselines(
    config: Config, scenario: Scenario, graph: Graph, scorers: Mapping[str, Scorer], pairs: Pairs
) -> dict[str, Scores]:
    """Return the scores of `scorers`, of `pairs.baseline` and of the built-in scorers, by name and in that order."""
    scores = {name: score_pairs(scorer, graph, pairs) for name, scorer in scorers.items()}
    if pairs.baseline is not None:
        scores[BASELINE] = pairs.baseline
    for name in HEURISTIC_NAMES:
        if name not in scores:
            scores[name] = score_pairs(open_scorer(config, scenario, name), graph, pairs)
    return scores


def _trace_paths(spec: SamplerSpec, graph: Graph, pairs: Pairs) -> NDArray[Any]:
    """Return each pair's path count and strongest path."""

    def trace_batch(tracer: PathTracer, queries: Queries) -> NDArray[Any]:
        trace = tracer.sample(graph, queries)
        path_summaries = np.empty(len(queries.targets), _PATH_SUMMARY_DTYPE)
        path_summaries["count"] = tracer.predict([trace])
        path_summaries["strongest"] = trace.strongest_paths[:, 0]
        return path_summaries

    return map_pairs(PathTracer(spec, max_paths=1), graph, pairs, trace_batch)


def compare_scorers(
    calculator: MetricCalculator, pairs: Pairs, scores: Mapping[str, Scores], subsets: Sequence[Mask] = ()
) -> list[Comparison]:
    """Compare the first of `scores` with the others: on all pairs, and then on each of `subsets`."""
    subsets = [np.ones(len(pairs.source), np.bool_), *subsets]
    samples_by_scorer = {name: calculator.compute_metrics(values, subsets) for name, values in scores.items()}
    return [
        Comparison(
            pairs=int(subset.sum()),
            positives=int(calculator.label[subset].sum()),
            sources=len(np.unique(pairs.source[subset])),
            cases=int(subset[calculator.case_rows].sum()),
            results=build_results({name: subset_samples[index] for name, subset_samples in samples_by_scorer.items()}),
        )
        for index, subset in enumerate(subsets)
    ]


def build_results(samples_by_scorer: Mapping[str, Mapping[str, BootstrapSamples]]) -> list[ScorerResult]:
    """Summarise each scorer's bootstrap samples, and their paired differences from those of the first scorer."""
    subject_samples = next(iter(samples_by_scorer.values()))
    results = []
    for name, scorer_samples in samples_by_scorer.items():
        metrics = {metric: compute_estimate(samples) for metric, samples in scorer_samples.items()}
        lead = {
            metric: compute_estimate(subject_samples[metric] - samples)
            for metric, samples in scorer_samples.items()
            if scorer_samples is not subject_samples
        }
        results.append(ScorerResult(scorer=name, metrics=metrics, lead=lead))
    return results
