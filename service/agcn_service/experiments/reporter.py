"""Reading the experiments' reports from the store, and publishing their main figures as gauges."""

from contextlib import suppress

from agcn_core.config.root import Config
from agcn_service.experiments.recorder import Recorder
from agcn_service.experiments.report import ExperimentReport, build_report
from agcn_service.experiments.updater import ResultsUpdater
from agcn_service.observability import families
from agcn_service.observability.metrics import Metrics
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.log.store_logs import StoreLogs

PUBLISH_INTERVAL_SECONDS = 2
_CATCH_UP_TIMEOUT_SECONDS = 2  # The longest that a report waits for the logs to be counted.


class Reporter:
    """Builds the experiments' reports. Call `configure` before any other method.

    Args:
        store: The store that holds the logs and the results.
        metrics: The worker's metrics, or None in a command.
        recorder: The worker's recorder, whose buffered responses a report includes, or None in a command.
    """

    def __init__(self, store: GraphStore, metrics: Metrics | None = None, recorder: Recorder | None = None) -> None:
        self._client = store.client
        self._metrics = metrics
        self._recorder = recorder

    def configure(self, config: Config) -> None:
        """Use the experiments and the store settings of `config` from now on."""
        self._config = config
        self._updater = ResultsUpdater(config, StoreLogs(self._client, config.store), self._metrics)

    async def get_report(self, name: str) -> ExperimentReport:
        """Count the logs' new entries, and return an experiment's report.

        Args:
            name: The experiment's name.

        Returns:
            The report. Its `behind` is true if counting timed out or the store rejected a write.

        Raises:
            KeyError: If the configuration has no experiment `name`.
            StoreError: If the results cannot be read.
        """
        config = self._config  # A reload can replace it during the awaits below.
        if name not in config.experiments:
            raise KeyError(name)
        is_behind = True
        with suppress(StoreError):  # A full store can still be read.
            if self._recorder is not None:
                await self._recorder.write_buffer()
            is_behind = not await self._updater.catch_up_with_deferred(_CATCH_UP_TIMEOUT_SECONDS)
        reports = await self._read_reports(config)
        self._set_gauges(reports)
        return reports[name].model_copy(update={"behind": is_behind})

    async def publish_gauges(self) -> None:
        """Set the experiments' gauges from the stored results. Call it every PUBLISH_INTERVAL_SECONDS.

        Raises:
            StoreError: If the results cannot be read.
        """
        self._set_gauges(await self._read_reports(self._config))

    async def _read_reports(self, config: Config) -> dict[str, ExperimentReport]:
        _, results = await self._updater.aggregator.results_store.read_results()
        return {name: build_report(config, name, results) for name in config.experiments}

    def _set_gauges(self, reports: dict[str, ExperimentReport]) -> None:
        if self._metrics is None:
            return
        users: dict[tuple[str, ...], float] = {}
        lifts: dict[tuple[str, ...], float] = {}
        alarms: dict[tuple[str, ...], float] = {}
        for experiment, report in reports.items():
            alarms[(experiment,)] = report.sample_ratio.alarm
            for bucket_name, bucket in report.buckets.items():
                users[experiment, bucket_name] = bucket.users
                for figure, value in bucket.lift or ():
                    if value is not None:
                        lifts[experiment, bucket_name, figure] = value
        self._metrics.replace_series(families.EXPERIMENT_USERS, users)
        self._metrics.replace_series(families.EXPERIMENT_LIFT, lifts)
        self._metrics.replace_series(families.SAMPLE_RATIO_ALARM, alarms)


async def read_report(config: Config, url: str, name: str) -> ExperimentReport:
    """Connect to the store at `url`, and return the result of `Reporter.get_report`."""
    store = await GraphStore.connect(config, url)
    try:
        reporter = Reporter(store)
        reporter.configure(config)
        return await reporter.get_report(name)
    finally:
        await store.close()
