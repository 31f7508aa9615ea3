"""The cases and the metrics of an evaluation of whole lists, in which each scorer also depends on retrieval."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.evaluation.bootstrap import Bootstrap
from agcn_core.evaluation.cases import TrendingLists
from agcn_core.evaluation.evaluator import build_results, split_repeats
from agcn_core.evaluation.holdout import TrainingCoverage
from agcn_core.evaluation.metrics import Mask, compute_rank_metrics
from agcn_core.evaluation.results import CUTOFF, Comparison, Evaluation
from agcn_core.graph.adjacency import Graph, find_slots
from agcn_core.graph.batches import Pairs
from agcn_core.graph.history import NULL_KEY
from agcn_core.graph.schema import Schema
from agcn_core.model.directory import ValidationRecord
from agcn_core.scorers.batch_scoring import score_pairs
from agcn_core.scorers.factory import BUILT_IN_SCORERS, open_scorer
from agcn_core.timestamps import format_time, get_wall_time

MAX_LIST_CASES = 1000
MAX_REPLAYED_LINKS = 100_000


class ListCases(NamedTuple):
    pairs: Pairs  # One link for each case, in time order.
    users: Int64Array  # Who made each link, or NULL_KEY if no user did.
    start_time: int  # Of the test period.


def sample_list_cases(
    config: Config, scenario: Scenario, graph: Graph, coverage: TrainingCoverage, rng: np.random.Generator
) -> ListCases:
    """Sample from the newest links that no model was trained on, or raise AgcnError if there is none."""
    links = TrendingLists(config, scenario, graph, rng)
    if not links.has_timestamps:
        raise AgcnError("--recommend replays the log in time order, so the edges need times.")
    events = links.find_held_out_events(coverage)
    events = events[links.time[events] <= get_wall_time()][-MAX_REPLAYED_LINKS:]  # The store refuses future events.
    sampled = np.sort(rng.permutation(events)[:MAX_LIST_CASES])
    if not len(sampled):
        raise AgcnError("The links that no model was trained on are all dated in the future.")
    pairs = links.build_case_pairs(sampled, [*links.get_targets(sampled)[:, None]])
    owners = links.get_owners(sampled)
    is_user = config.edges[str(config.get_predicted_edge_type(scenario))].source.type == "user"
    return ListCases(pairs, np.where(is_user, owners, NULL_KEY), int(links.time[events[0]]))


def summarise_lists(
    config: Config,
    scenario_name: str,
    graph: Graph,
    cases: ListCases,
    lists_by_scorer: Mapping[str, Sequence[Int64Array]],
    curve: tuple[ValidationRecord, ...],
    rng: np.random.Generator,
) -> Evaluation:
    """Compare the first scorer of `lists_by_scorer`, which has the keys of each case's list, with the others."""
    scenario, pairs, schema = config.get_scenario(scenario_name), cases.pairs, Schema.from_config(config)
    assert pairs.at is not None
    bootstrap = Bootstrap(pairs.source, rng)
    metrics_by_scorer = {
        name: compute_rank_metrics(np.array([*map(_find_rank, lists, pairs.target)]))
        for name, lists in lists_by_scorer.items()
    }

    def compare_subset(subset: Mask) -> Comparison:
        rows = np.flatnonzero(subset)
        samples_by_scorer = {
            name: {
                metric: samples
                for metric, values in metrics.items()
                if (samples := bootstrap.compute_mean(rows, values[rows])) is not None
            }
            for name, metrics in metrics_by_scorer.items()
        }
        counts = dict.fromkeys(("pairs", "positives", "cases"), len(rows))
        return Comparison(
            sources=len(np.unique(pairs.source[rows])), results=build_results(samples_by_scorer), **counts
        )

    overall = compare_subset(np.ones(len(pairs.source), np.bool_))
    is_target = graph.nodes["type"] == schema.types.index(TASK_TYPES[scenario.task][1])
    earlier_counts = np.append(0, np.cumsum(graph.time < cases.start_time))
    degrees = 1 + earlier_counts[graph.nodes["end"]] - earlier_counts[graph.nodes["start"]]
    for result in overall.results:
        slots = find_slots(graph, np.concatenate([NO_KEYS, *lists_by_scorer[result.scorer]]))
        result.coverage = len(np.unique(slots)) / int(np.count_nonzero(is_target & ~graph.nodes["hidden"]) or 1)
        result.novelty = float(np.log2(degrees[is_target].sum() / degrees[slots]).sum() / max(len(slots), 1))
    is_repeat = score_pairs(open_scorer(config, scenario, "own-history"), graph, pairs) > 0
    notes = [
        f"Each case is a link from the log, from {format_time(int(pairs.at[0]))} to {format_time(int(pairs.at[-1]))}.",
        f"Each scorer orders the service's own candidates into a list of {CUTOFF}; a link outside it counts as 0.",
    ]
    if is_repeat.any() and scenario.resolve_seen_edge_types([*config.edges], default=True):
        notes.append(f"{is_repeat.mean():.0%} of the links are repeats, which exclude_seen keeps out of the lists.")
    return Evaluation(
        scenario=scenario_name,
        task=scenario.task,
        notes=notes,
        best_baseline=overall.find_best_result(BUILT_IN_SCORERS).scorer,
        overall=overall,
        by_repeat={name: compare_subset(subset) for name, subset in split_repeats(is_repeat).items()},
        curve=curve,
    )


def _find_rank(keys: Int64Array, target: int) -> float:
    return float(min(np.flatnonzero(keys == target) + 1, default=np.inf))
