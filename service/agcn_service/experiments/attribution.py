"""Joining a response, its reports of shown items and its events, in any order of arrival."""

from collections import defaultdict

from agcn_service.experiments.aggregates import (
    OUTCOME_PREFIX,
    Group,
    RowChange,
    build_group_name,
    compute_row_counts,
    find_or_start_phase,
)
from agcn_service.experiments.goals import Goals, WindowAttribution
from agcn_service.experiments.impressions import (
    MAX_FEEDBACK_ITEMS,
    UNKNOWN_USER,
    Feedback,
    Outcome,
    ResponseEntry,
    ShownItemsEntry,
    hash_ids,
)
from agcn_service.experiments.results_store import Results
from agcn_service.experiments.user_rows import GroupKey, RowChanges
from agcn_service.observability import families
from agcn_service.store.log.entries import Event

# The entries of one page that have one request id, each with its log position.
RequestEntries = list[tuple[int, ResponseEntry | ShownItemsEntry | Event]]


class FeedbackJoiner:
    """Updates the phases and counter increments in `results`, and collects the changes to users' rows."""

    def __init__(self, results: Results, goals: Goals, windows: WindowAttribution) -> None:
        self._results, self._goals, self._windows = results, goals, windows
        self.row_changes: RowChanges = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))

    def join_entries(self, feedback: Feedback, response: ResponseEntry | None, entries: RequestEntries) -> None:
        """Apply one request's new `entries` to its `feedback`. `response` is None unless an earlier page had it."""
        previous_counts, previous_unmatched_count = _count_feedback(feedback, response)
        for position, entry in entries:
            if isinstance(entry, ShownItemsEntry):
                self._add_shown_items(feedback, response, entry)
            elif not isinstance(entry, ResponseEntry):
                self._add_event(feedback, entry)
            elif feedback.position is None:  # Otherwise it is a duplicate, from a write whose outcome was unknown.
                response = entry
                feedback.position = position
                self._add_response(feedback, response)
        changes, unmatched_count = _count_feedback(feedback, response)
        if unmatched_change := unmatched_count - previous_unmatched_count:
            self._results.unmatched += unmatched_change
            family = families.UNMATCHED_EVENTS if unmatched_change > 0 else families.LATE_MATCHES
            self._results.add_increment(family, abs(unmatched_change))
        if response:
            for column, count in previous_counts.items():  # A report can take back the credit that `top_k` gave.
                changes[column] -= count
            self._add_changes(response, feedback.phase, changes)

    def _add_changes(self, response: ResponseEntry, phase_number: int, changes: RowChange) -> None:
        for column, change in changes.items():
            if change > 0 and column.startswith(OUTCOME_PREFIX):
                labels = *response.traffic_labels, column.removeprefix(OUTCOME_PREFIX)
                self._results.add_increment(families.OUTCOMES, int(change), *labels)
        if response.experiment:
            key = GroupKey(response.experiment, phase_number, build_group_name(response.assignment, response.bucket))
            row_change = self.row_changes[key][response.user or None]
            for column, change in changes.items():
                row_change[column] += change

    def _add_response(self, feedback: Feedback, response: ResponseEntry) -> None:
        results = self._results
        results.add_increment(families.IMPRESSIONS, len(feedback.get_shown_items(response)), *response.traffic_labels)
        if response.experiment:
            phase = find_or_start_phase(results.experiments.setdefault(response.experiment, []), response)
            phase.last = max(phase.last, response.time)
            feedback.phase = phase.number
            group_name = build_group_name(response.assignment, response.bucket)
            if group_name not in phase.groups:
                phase.groups[group_name] = Group()
            phase.groups[group_name].record_model(response)
            self._windows.add_response(response, phase.number)

    def _add_shown_items(self, feedback: Feedback, response: ResponseEntry | None, report: ShownItemsEntry) -> None:
        is_first_report = feedback.reported is None
        previous_keys = feedback.reported or []
        feedback.reported = list(dict.fromkeys([*previous_keys, *hash_ids(report.items)]))[:MAX_FEEDBACK_ITEMS]
        if response:
            labels = response.traffic_labels
            self._results.add_increment(families.IMPRESSIONS, len(feedback.reported) - len(previous_keys), *labels)
            if is_first_report:
                self._results.add_increment(families.REPLACED_IMPRESSIONS, len(response.top_k), *labels)

    def _add_event(self, feedback: Feedback, event: Event) -> None:
        outcomes = feedback.outcomes.setdefault(event.edge, {})
        target, user = hash_ids((event.target, event.source))
        if (target, UNKNOWN_USER) in outcomes:  # Counted by version 0.1.0.
            user = UNKNOWN_USER
        values = self._goals.read_values(event)
        if earlier := outcomes.get((target, user)):
            sums = {name: earlier.values.get(name, 0) + value for name, value in values.items()}
            outcomes[target, user] = earlier._replace(values={**earlier.values, **sums})
        elif len(outcomes) < MAX_FEEDBACK_ITEMS:
            outcomes[target, user] = Outcome(target, event.time or 0, user, values)


def _count_feedback(feedback: Feedback, response: ResponseEntry | None) -> tuple[RowChange, int]:
    """Return what a request adds to its user's row, and the number of its outcomes that are not credited."""
    outcome_count = sum(map(len, feedback.outcomes.values()))
    if response is None:
        return defaultdict(float), outcome_count
    credited = feedback.find_credited_outcomes(response)
    return compute_row_counts(response, feedback, credited), outcome_count - sum(map(len, credited.values()))
