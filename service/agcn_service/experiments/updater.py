"""Running the aggregator for a limited time, and passing its counts to the metrics."""

import asyncio
import time

from agcn_core.config.root import Config
from agcn_service.experiments.aggregator import ResultsAggregator, StepResult
from agcn_service.experiments.page_counter import DEFERRAL_SECONDS
from agcn_service.observability import families
from agcn_service.observability.metrics import Metrics
from agcn_service.store.log.store_logs import StoreLogs


class ResultsUpdater:
    """Without `metrics`, the counter increments stay in the store until a worker that has metrics takes them."""

    def __init__(self, config: Config, logs: StoreLogs, metrics: Metrics | None) -> None:
        self.aggregator = ResultsAggregator(config, logs, takes_increments=metrics is not None)
        self._config = config
        self._metrics = metrics

    async def catch_up(self, timeout_seconds: float, finish_migration: bool = False) -> bool:
        """Count the logs' new entries, and return whether all were counted before the timeout.

        With `finish_migration`, the timeout does not apply while data of format 1 remains.
        """
        deadline = time.monotonic() + timeout_seconds
        async for step in self.aggregator.run_steps():
            if self._metrics is not None:
                self._record_step(self._metrics, step)
            can_stop = step.backlog_position is not None and not (finish_migration and step.is_migrating)
            if can_stop and time.monotonic() > deadline:
                return False
        return True

    async def catch_up_with_deferred(self, timeout_seconds: float, finish_migration: bool = False) -> bool:
        """Call `catch_up`, and again after a wait if it deferred an event."""
        is_complete = await self.catch_up(timeout_seconds, finish_migration)
        if not (is_complete and self.aggregator.has_deferred_events):
            return is_complete
        await asyncio.sleep(DEFERRAL_SECONDS)
        return await self.catch_up(timeout_seconds, finish_migration)

    def _record_step(self, metrics: Metrics, step: StepResult) -> None:
        for name, labels, amount in step.increments:
            metrics.increment(families.FAMILIES[name], amount, *labels)
            if name == families.OUTCOMES.name:
                scenario, experiment, bucket, assignment, edge_type = labels
                if edge_type == self._config.get_goal_edge_type(scenario, experiment):
                    metrics.increment(families.CLICKS, amount, scenario, experiment, bucket, assignment)
        metrics.set_results_timestamp(time.time() if step.backlog_position is None else step.backlog_position / 1e6)
