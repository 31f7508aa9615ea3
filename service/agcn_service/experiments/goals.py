"""The goals of the experiments: the values of their events, and credit for those that name no request."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import orjson

from agcn_core.config.root import Config
from agcn_core.graph.encoding import hash_node_id, parse_number
from agcn_core.timestamps import SECOND, parse_duration
from agcn_service.experiments.aggregates import OUTCOME_PREFIX, Phase, build_group_name, build_value_column
from agcn_service.experiments.impressions import ResponseEntry
from agcn_service.experiments.results_store import Results, ResultsStore
from agcn_service.experiments.user_rows import EXPOSURE_FIELD, GroupKey, RowChanges, build_row_field
from agcn_service.observability import families
from agcn_service.store.client.client import Command, build_command
from agcn_service.store.layout import USER_TYPE
from agcn_service.store.log.entries import Event

_MAX_VALUE = 1e12  # Larger values are cut to this, so that the sums of squares stay finite.
_CLOCK_TOLERANCE_MS = SECOND  # An event's time may be in whole seconds.


class GoalWindow(NamedTuple):
    scenario: str
    edge_type: str
    duration_ms: int


class Exposure(NamedTuple):
    """A user's randomised requests in one phase. The field order is stored."""

    bucket: str
    first: int
    last: int


class Goals:
    """What the experiments of `config` need of an event."""

    def __init__(self, config: Config) -> None:
        self.windows: dict[str, GoalWindow] = {}  # By experiment.
        self._value_attributes = defaultdict[str, set[str]](set)  # By edge type.
        for name, experiment in config.experiments.items():
            edge_type = config.get_goal_edge_type(experiment.scenario, name)
            if experiment.value:
                self._value_attributes[edge_type].add(experiment.value)
            if experiment.attribution_window:
                duration_ms = parse_duration(experiment.attribution_window)
                self.windows[name] = GoalWindow(experiment.scenario, edge_type, duration_ms)
        self._window_edge_types = {window.edge_type for window in self.windows.values()}

    def read_values(self, event: Event) -> dict[str, float]:
        """Return the attributes of `event` that are an experiment's `value`."""
        names = self._value_attributes.get(event.edge, ())
        numbers = {name: parse_number(str(event.attributes.get(name))) for name in names}
        return {
            name: max(-_MAX_VALUE, min(value, _MAX_VALUE)) for name, value in numbers.items() if not math.isnan(value)
        }

    def is_window_event(self, change: object) -> bool:
        """Return whether `change` is a goal event that only an attribution window can credit."""
        return isinstance(change, Event) and not change.request_id and change.edge in self._window_edge_types


class WindowAttribution:
    """Credits one page's goal events to their users' buckets. Create one for each step."""

    def __init__(self, goals: Goals, results_store: ResultsStore, version: int, results: Results) -> None:
        self._goals, self._results_store, self._version, self._results = goals, results_store, version, results
        self._responses = defaultdict[tuple[str, int], list[ResponseEntry]](list)  # By experiment and phase number.

    def add_response(self, response: ResponseEntry, phase_number: int) -> None:
        if response.experiment in self._goals.windows and response.assignment == "random":
            self._responses[response.experiment, phase_number].append(response)

    async def credit_events(self, events: Sequence[Event], row_changes: RowChanges) -> list[Command]:
        """Add `events` to `row_changes`, and return the writes that store the new exposures."""
        writes = []
        for name, window in self._goals.windows.items():
            remaining = [event for event in events if event.edge == window.edge_type]
            for phase in reversed(self._results.experiments.get(name, [])):
                if phase.closed:
                    continue
                users = [event.source for event in remaining if (event.time or 0) <= phase.last + window.duration_ms]
                exposures, write = await self._update_exposures(name, phase, users)
                writes += write
                remaining = [
                    event
                    for event in remaining
                    if not self._credit_event(name, phase, event, exposures.get(event.source), row_changes)
                ]
        return writes

    async def _update_exposures(
        self, experiment: str, phase: Phase, users: list[str]
    ) -> tuple[dict[str, Exposure], list[Command]]:
        """Return the exposures of `users` as of this page, and the write that stores those that it changed."""
        responses = self._responses[experiment, phase.number]
        fields = {
            user: build_row_field(hash_node_id(USER_TYPE, user), EXPOSURE_FIELD)
            for user in chain(users, (response.user or "" for response in responses))
        }
        if not fields:
            return {}, []
        rows_key = self._results_store.get_rows_key(experiment, phase.number)
        stored = await self._results_store.read_rows(rows_key, [*fields.values()], self._version)
        exposures = {user: Exposure(*orjson.loads(row)) for user, row in zip(fields, stored, strict=True) if row}
        changed = {}
        for response in responses:
            user, time = response.user or "", response.time
            _, first, last = exposures.get(user) or (None, time, time)
            exposures[user] = Exposure(response.bucket, min(first, time), max(last, time))
            changed[fields[user]] = orjson.dumps(tuple(exposures[user]))
        return exposures, [build_command("HSET", rows_key, *chain(*changed.items()))] if changed else []

    def _credit_event(
        self, experiment: str, phase: Phase, event: Event, exposure: Exposure | None, row_changes: RowChanges
    ) -> bool:
        window, time = self._goals.windows[experiment], event.time or 0
        if not exposure or not exposure.first - _CLOCK_TOLERANCE_MS <= time <= exposure.last + window.duration_ms:
            return False
        change = row_changes[GroupKey(experiment, phase.number, build_group_name("random", exposure.bucket))][
            event.source
        ]
        change[OUTCOME_PREFIX + event.edge] += 1
        for attribute, value in self._goals.read_values(event).items():
            change[build_value_column(event.edge, attribute)] += value
        labels = window.scenario, experiment, exposure.bucket, "random", event.edge
        self._results.add_increment(families.OUTCOMES, 1, *labels)
        return True
