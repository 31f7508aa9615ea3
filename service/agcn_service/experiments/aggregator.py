"""Aggregating the impression log and the event log into results, one page at a time.

A page's effects are committed together with the logs' cursors, so each entry counts once, whichever worker reads it.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from agcn_core.config.root import Config
from agcn_service.experiments.goals import Goals
from agcn_service.experiments.migration import convert_feedback_page, scrub_log_page
from agcn_service.experiments.page_counter import PageCounter
from agcn_service.experiments.results_store import CounterIncrement, Results, ResultsStore, VersionConflictError
from agcn_service.experiments.user_rows import delete_pending_rows
from agcn_service.store.client.client import Command
from agcn_service.store.log.store_logs import StoreLogs

_STEPS_PER_EXPIRY = 4
_MAX_CONVERSION_STEPS = 50  # In one call of `expire_feedback`.


class StepResult(NamedTuple):
    increments: list[CounterIncrement]
    backlog_position: int | None  # The log position reached, if work remains.
    is_migrating: bool


class ResultsAggregator:
    """Without `takes_increments`, it leaves the counter increments in the store for a worker that serves /metrics."""

    def __init__(self, config: Config, logs: StoreLogs, takes_increments: bool = False) -> None:
        self.has_deferred_events = False  # The last step stopped before an event that is too young to count.
        self._goals = Goals(config)
        self.results_store = ResultsStore(logs)
        self._logs = logs
        self._takes_increments = takes_increments
        self._step_count = 0

    async def run_steps(self) -> AsyncIterator[StepResult]:
        """Yield steps until all entries that are now in the logs are counted, by this or another worker."""
        end_positions = None
        while True:
            if step := await self._run_step():
                yield step
                self._step_count += 1
                if self._step_count % _STEPS_PER_EXPIRY == 0:
                    await self.results_store.expire_feedback()
                if step.backlog_position is None:
                    return
            if end_positions is None:
                end_positions = [(await log.read_extent()).last for log in (self._logs.impressions, self._logs.events)]
            impressions_end, events_end = end_positions
            _, results = await self.results_store.read_results()
            is_counted = results.answers >= impressions_end and results.events >= events_end
            if is_counted and not (results.pending_deletions or results.is_migrating):
                return

    async def expire_feedback(self) -> None:
        """Delete the feedback and ids that exceed their limits, even on a full store. Format 1 is converted first."""
        for _ in range(_MAX_CONVERSION_STEPS):
            if await self._convert_feedback() is None:
                break
        await self.results_store.expire_feedback()

    async def _run_step(self) -> StepResult | None:
        """Count a page of each log, or do a page of the work that must precede that. None after a version conflict."""
        version, results = await self.results_store.read_results()
        if results.legacy_feedback_pages:
            return await self._convert_feedback()
        try:
            writes, backlog_position = await self._process_page(version, results)
        except VersionConflictError:
            return None
        increments = results.pop_increments() if self._takes_increments else []
        has_changes = writes is not None or bool(increments)
        if has_changes and not await self.results_store.commit_results(version, results, writes or []):
            return None
        return StepResult(increments, backlog_position, results.is_migrating)

    async def _process_page(self, version: int, results: Results) -> tuple[list[Command] | None, int | None]:
        """Update `results`. Return the writes to commit, or None if there was no work; and the backlog position."""
        if results.pending_deletions:
            return delete_pending_rows(self.results_store, results), results.answers or results.events
        if results.needs_scrub:
            await scrub_log_page(self._logs, results)
            return [], results.answers or results.events
        counter = PageCounter(self._logs, self._goals, self.results_store, version, results)
        writes, backlog_position = await counter.count_page()
        self.has_deferred_events = counter.has_deferred_events
        if backlog_position is None and not (results.pending_deletions or results.needs_scrub):
            return writes, None
        return writes, backlog_position or max(results.answers, results.events)

    async def _convert_feedback(self) -> StepResult | None:
        """Convert a page of format 1 feedback. None if there is none, or after a version conflict."""
        version, results = await self.results_store.read_results()
        if results.legacy_feedback_pages:
            with suppress(VersionConflictError):
                writes = await convert_feedback_page(self._logs, self.results_store, version, results)
                # Only converted feedback can expire, so a full store must accept this commit.
                if await self.results_store.commit_results(version, results, writes, allow_oom=True):
                    return StepResult(increments=[], backlog_position=results.answers, is_migrating=True)
        return None
