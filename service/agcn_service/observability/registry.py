"""One worker's prometheus-client counters and gauges, in memory or in files that all workers share."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from prometheus_client import Counter, Gauge, Metric

from agcn_service.observability.families import FAMILIES, MetricFamily
from agcn_service.observability.multiprocess import DIRECTORY_VARIABLE, WorkerFiles, reset_value_class

RESTORE_INTERVAL_SECONDS = 0.5
# The multiprocess mode cannot remove a series from its file, so an ended gauge has this value, which `collect` omits.
ENDED = float("-inf")

_Labels = tuple[str, ...]


class SeriesRegistry:
    """A series is created at its first update, so a gauge that was never set is absent rather than 0."""

    def __init__(self) -> None:
        self._metrics: dict[str, Counter | Gauge] = {}
        self._series: dict[tuple[str, _Labels], Counter | Gauge] = {}
        self._mutex = threading.Lock()  # Scrapes and `_restore_files` run in other threads.
        self._closed = threading.Event()
        self._files: WorkerFiles | None = None
        if directory := os.environ.get(DIRECTORY_VARIABLE):
            self._files = WorkerFiles(Path(directory))
            threading.Thread(target=self._restore_periodically, name="agcn-metrics", daemon=True).start()
        else:
            reset_value_class()

    def increment(self, family: MetricFamily, labels: _Labels = (), amount: float = 1) -> None:
        """Add `amount` to a series. An amount of 0 only creates the series."""
        with self._mutex:
            self._get_series(family, labels).inc(amount)

    def set_gauge(self, family: MetricFamily, value: float, labels: _Labels = ()) -> None:
        with self._mutex:
            gauge = self._get_series(family, labels)
            assert isinstance(gauge, Gauge)
            gauge.set(value)

    def collect(self) -> list[Metric]:
        """Return the metrics of all workers. Histograms are still in the form that `BulkHistogram` stores."""
        try:
            metrics = self._read_metrics()
        except FileNotFoundError:  # A file was removed between the listing and the read.
            metrics = self._read_metrics()
        for metric in metrics:
            # Only the in-memory mode has `_created` samples.
            metric.samples = [
                sample for sample in metric.samples if sample.value != ENDED and not sample.name.endswith("_created")
            ]
        return metrics

    def close(self) -> None:
        with self._mutex:
            if self._files and not self._closed.is_set():
                self._files.close()
            self._closed.set()

    def _read_metrics(self) -> list[Metric]:
        if self._files:
            self._restore_files()
            return self._files.merge_all_workers()
        with self._mutex:
            collectors = list(self._metrics.values())
        return [metric for collector in collectors for metric in collector.collect()]

    def _get_series(self, family: MetricFamily, labels: _Labels) -> Counter | Gauge:
        series = self._series.get((family.name, labels))
        if series is None:
            if self._files:
                self._files.track_value_file(_get_file_prefix(family))
            series = self._series[family.name, labels] = _create_series(self._metrics, family, labels)
        return series

    def _restore_periodically(self) -> None:
        """Another worker may serve every scrape, so this one cannot wait for a scrape of its own."""
        while not self._closed.wait(RESTORE_INTERVAL_SECONDS):
            with suppress(OSError):  # `collect` raises it, if it persists.
                self._restore_files()

    def _restore_files(self) -> None:
        """Recreate this worker's removed files, with the values that its series have in memory."""
        with self._mutex:
            if self._files is None or self._closed.is_set():
                return
            self._files.restore_lock_file()
            if self._files.has_all_value_files():
                return
            with self._files.reopen_value_files():
                self._metrics = {}
                self._series = {key: self._copy_series(*key) for key in self._series}

    def _copy_series(self, name: str, labels: _Labels) -> Counter | Gauge:
        value = _read_value(self._series[name, labels])
        copy = _create_series(self._metrics, FAMILIES[name], labels)
        if isinstance(copy, Gauge):
            copy.set(value)
        else:
            copy.inc(value - _read_value(copy))  # If its file was not removed, the copy already has the value.
        return copy


def _create_series(metrics: dict[str, Counter | Gauge], family: MetricFamily, labels: _Labels) -> Counter | Gauge:
    """Create a series of `family`, and add the family's metric to `metrics` if it is the first."""
    if family.name not in metrics:
        metrics[family.name] = _create_metric(family)
    return metrics[family.name].labels(*labels) if labels else metrics[family.name]


def _create_metric(family: MetricFamily) -> Counter | Gauge:
    if family.metric_type == "counter":
        return Counter(family.name, family.help, family.labels, registry=None)
    if family.metric_type == "histogram":
        # A gauge, since a sum of scores can fall. The mode "sum" includes dead workers, as a counter does.
        return Gauge(family.name, family.help, (*family.labels, "le"), registry=None, multiprocess_mode="sum")
    return Gauge(family.name, family.help, family.labels, registry=None, multiprocess_mode=family.metric_type)


def _get_file_prefix(family: MetricFamily) -> str:
    """Return the prefix of the file in which the library keeps the metric that `_create_metric` returns."""
    return {"counter": "counter", "histogram": "gauge_sum"}.get(family.metric_type, f"gauge_{family.metric_type}")


def _read_value(series: Counter | Gauge) -> float:
    [metric] = series.collect()
    return metric.samples[0].value
