"""Test cases from the log: each reranks a trending list that contains the target that the source chose.

The list does not depend on which target was chosen, so the true link probability is the optimal score. Negatives
sampled by popularity around a given positive would penalise a scorer for modelling popularity.
"""

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.evaluation.bootstrap import MIN_SOURCES
from agcn_core.evaluation.holdout import TrainingCoverage
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.schema import Schema
from agcn_core.link_sampling import LinkSampler
from agcn_core.progress import create_progress_bar
from agcn_core.timestamps import format_time

MAX_CASES = 2000
LIST_SIZE = 50
TEST_SHARE = 0.2  # The share of the newest events that form the test set if no model was trained.
_MAX_ATTEMPTS = 40_000


class TrendingLists(LinkSampler):
    """Builds the list of trending targets at each event of the log."""

    def __init__(self, config: Config, scenario: Scenario, graph: Graph, rng: np.random.Generator) -> None:
        super().__init__(config, scenario, graph, rng)
        if self._uses_trigger_items and not self.has_timestamps:
            raise AgcnError("Without times, the user who links two items gives the label away; pass --pairs.")
        edge_types = Schema.from_config(config).edges
        seen_names = scenario.resolve_seen_edge_types([edge.name for edge in edge_types])
        # An edge type's outgoing adjacency rows have the row type 2 * index.
        self._seen_row_types = [
            2 * index for index, edge in enumerate(edge_types) if edge.source == "user" and edge.name in seen_names
        ]
        # Without timestamps, one random sample of events replaces the recent window.
        self._untimed_window = np.empty(0, np.int64)
        if not self.has_timestamps:
            self._untimed_window = rng.permutation(len(self.time))[:RECENT_EVENT_COUNT]

    def find_held_out_events(self, coverage: TrainingCoverage) -> Int64Array:
        """Return the indices of the events that no model under test was trained on, or raise AgcnError."""
        events = self.usable_events
        if not len(events):
            raise AgcnError("The log has no link to test on; pass --pairs.")
        if self.has_timestamps and coverage.until is None:
            return events[int((1 - TEST_SHARE) * len(events)) :]
        times = self.time[events] if self.has_timestamps else None
        events = events[~coverage.covers(self.get_sources(events), self.get_targets(events), times)]
        if not len(events):
            raise AgcnError(f"The model was trained on every link in the log. {coverage.describe_remedy()}")
        return events

    def build_covering_list(self, event: Int64Array, rng: np.random.Generator) -> Int64Array:
        """Return the trending list if it has the event's target, and otherwise the target among random other ones.

        Within either part of the catalogue, the list says nothing about which target was chosen.
        """
        trending, target = self.build_list(event), self.get_targets(event)
        if target[0] in trending:
            return trending
        excluded = np.concatenate([trending, target, self._get_seen_targets(event), self.get_sources(event)])
        others = rng.choice(self._catalogue, min(len(self._catalogue), LIST_SIZE + len(excluded)), replace=False)
        return np.append(others[~np.isin(others, excluded)][: LIST_SIZE - 1], target)

    def build_list(self, event: Int64Array) -> Int64Array:
        """Return the most frequent targets before `event`, an array of one index, that its source may be offered."""
        end = int(np.searchsorted(self.time, self.time[event[0]]))
        window = np.arange(max(0, end - RECENT_EVENT_COUNT), end) if self.has_timestamps else self._untimed_window
        targets, counts = np.unique(self.get_targets(window[window != event]), return_counts=True)
        excluded = np.append(self._get_seen_targets(event), self.get_sources(event))
        # Keys are hashes, so their order breaks ties at random.
        top_targets = targets[np.argsort(-counts, kind="stable")[: LIST_SIZE + len(excluded)]]
        return top_targets[~np.isin(top_targets, excluded)][:LIST_SIZE]

    def _get_seen_targets(self, event: Int64Array) -> Int64Array:
        graph = self.graph
        user = self.graph.nodes[self._owners[event[0]]]
        rows = slice(user["start"], user["end"])
        is_earlier = (
            graph.time[rows] < self.time[event]
            if self.has_timestamps
            else graph.neighbour[rows] != self.get_targets(event)
        )
        return graph.neighbour[rows][is_earlier & np.isin(graph.row_type[rows], self._seen_row_types)]

    def build_case_pairs(self, events: Int64Array, lists: list[Int64Array]) -> Pairs:
        """Return one labelled case for each of `events`, whose candidates are the matching entry of `lists`."""
        case = np.repeat(np.arange(len(events)), [len(candidates) for candidates in lists])
        targets = np.concatenate(lists)
        positives = self._build_pairs(events, self.get_targets(events)[:, None]).take_rows(case)
        return positives._replace(target=targets, label=targets == positives.target)


def sample_cases(
    config: Config, scenario: Scenario, graph: Graph, coverage: TrainingCoverage, rng: np.random.Generator
) -> tuple[Pairs, list[str]]:
    """Return the pairs of up to MAX_CASES cases, and notes that describe them.

    Raises:
        AgcnError: If the held-out events give fewer than MIN_SOURCES cases.
    """
    trending = TrendingLists(config, scenario, graph, rng)
    events = rng.permutation(trending.find_held_out_events(coverage))[:_MAX_ATTEMPTS]
    lists_by_event: dict[int, Int64Array] = {}
    attempt_count = 0
    with create_progress_bar("Drawing cases", MAX_CASES, "cases") as progress_bar:
        while attempt_count < len(events) and len(lists_by_event) < MAX_CASES:
            event = events[attempt_count : attempt_count + 1]
            attempt_count += 1
            candidates = trending.build_list(event)
            if len(candidates) > 1 and trending.get_targets(event)[0] in candidates:
                lists_by_event[int(event[0])] = candidates
                progress_bar.update()
    if len(lists_by_event) < MIN_SOURCES:
        raise AgcnError(
            f"Evaluation needs at least {MIN_SOURCES} cases, and {len(lists_by_event)} of {attempt_count:,} "
            f"untrained links led to one of the {LIST_SIZE} trending targets. "
            "Train with an earlier --until, or pass --pairs."
        )
    pairs = trending.build_case_pairs(np.array(list(lists_by_event)), list(lists_by_event.values()))
    period = ""
    if pairs.at is not None:
        period = f", from {format_time(int(pairs.at.min()))} to {format_time(int(pairs.at.max()))}"
    return pairs, [
        f"Each case is a link from the log{period}.",
        f"It ranks up to {LIST_SIZE} targets that were trending{' and not yet seen' if scenario.exclude_seen else ''}; "
        f"{len(lists_by_event) / attempt_count:.0%} of the links led to one of those.",
    ]


def sample_cases_by_edge_type(
    config: Config, scenario: Scenario, graph: Graph, coverage: TrainingCoverage, rng: np.random.Generator
) -> tuple[dict[str, Pairs], list[str]]:
    """Call `sample_cases` for each type of `scenario.edge_weights`. A type with too few cases only gets a note.

    Raises:
        AgcnError: If no type has enough cases.
    """
    cases, notes = {}, []
    for name in scenario.edge_weights:
        single_type = scenario.model_copy(update={"edge": name, "edge_weights": {}})
        try:
            cases[name], type_notes = sample_cases(config, single_type, graph, coverage, rng)
        except AgcnError as error:
            type_notes = [str(error)]
        notes.append(f"{name}: {' '.join(type_notes)}")
    if not cases:
        raise AgcnError(" ".join(notes))
    return cases, notes


def concatenate_cases(parts: list[Pairs]) -> Pairs:
    """Join results of `sample_cases`, and keep their cases distinct."""
    pairs = Pairs._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    assert pairs.case is not None
    offsets = np.repeat(MAX_CASES * np.arange(len(parts)), [len(part.source) for part in parts])
    return pairs._replace(case=np.unique(pairs.case + offsets, return_inverse=True)[1])
