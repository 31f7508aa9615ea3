"""Updating and rendering `/metrics`. Label values come from the configuration or this code, never from a request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

import numpy as np
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from agcn_core.arrays import Scores
from agcn_service.errors import DegradedReason
from agcn_service.observability import families
from agcn_service.observability.families import MetricFamily, TrafficLabels
from agcn_service.observability.histogram import BulkHistogram, build_histogram
from agcn_service.observability.registry import ENDED, SeriesRegistry
from agcn_service.results import BucketAssignment, RankingResult
from agcn_service.store.log.retention import LogStatus
from agcn_service.store.stream_status import StreamStatus

_STAGES = ("store", "sample", "model", "total")
_MAX_BUFFERED_RESULTS = 1024
_HISTOGRAMS = {name: family for name, family in families.FAMILIES.items() if family.metric_type == "histogram"}
# A counter that first appears at 1 shows no increase, so those that alerts read start at 0.
_INITIAL_COUNTERS: dict[MetricFamily, list[tuple[str, ...]]] = {
    families.UNMATCHED_EVENTS: [()],
    families.LATE_MATCHES: [()],
    families.LOST_ENTRIES: [()],
    families.LOG_FAILURES: [()],
    families.GPU_FAILURES: [()],
    families.FIRST_IMPRESSIONS: [()],
    families.EVENTS: [("accepted",), ("duplicate",)],
    families.CACHE_READS: [("hit",), ("miss",)],
    families.RELOADS: [("refused",), ("applied",)],
}


def get_assignment_label(assignment: BucketAssignment, shadow: bool) -> str:
    """Return the `assignment` label of a request.

    Args:
        assignment: The request's bucket.
        shadow: Whether the result is from a shadow bucket.

    Returns:
        "shadow", "forced", "random", or "none" outside an experiment.
    """
    if shadow:
        return "shadow"
    if assignment.experiment is None:
        return "none"
    return "forced" if assignment.forced else "random"


class _TrafficBuffer:
    """The measurements of the requests that share `labels`, until `flush` adds them to the series in bulk."""

    def __init__(self, registry: SeriesRegistry, labels: TrafficLabels, shadow: bool) -> None:
        self._registry = registry
        self._labels = labels
        self._rows: list[tuple[float, ...]] = []
        self._scores: list[Scores] = []
        self._stage_histograms = [
            BulkHistogram(registry, families.STAGE_SECONDS, (*labels, stage)) for stage in _STAGES
        ]
        self._candidate_histogram = BulkHistogram(registry, families.CANDIDATES, labels)
        self._score_histogram = BulkHistogram(registry, families.SCORES, labels)
        for reason in get_args(DegradedReason):
            registry.increment(families.DEGRADED, (*labels, reason), 0)
        counters = [families.COLD_CANDIDATES, families.COLD_SOURCES]
        if not shadow:
            counters += [families.IMPRESSIONS, families.REPLACED_IMPRESSIONS, families.CLICKS]
        for family in counters:
            registry.increment(family, labels, 0)

    def add_result(self, result: RankingResult) -> None:
        if not result.degraded:
            self._scores.append(result.scores)
        timings = result.timings
        counts = result.candidate_count, result.cold_candidate_count, result.is_cold_source
        self._rows.append((timings.store, timings.sample, timings.model, timings.total, *counts))
        if len(self._rows) >= _MAX_BUFFERED_RESULTS:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            *stage_seconds, candidates, cold_candidates, cold_sources = np.array(self._rows, np.float64).T
            for histogram, seconds in zip(self._stage_histograms, stage_seconds, strict=True):
                histogram.observe_all(seconds)
            self._candidate_histogram.observe_all(candidates)
            self._registry.increment(families.COLD_CANDIDATES, self._labels, float(cold_candidates.sum()))
            self._registry.increment(families.COLD_SOURCES, self._labels, float(cold_sources.sum()))
            self._rows = []
        if self._scores:
            scores = np.concatenate(self._scores)
            self._score_histogram.observe_all(scores[np.isfinite(scores)])
            self._scores = []


class Metrics:
    """One worker's metrics. Use it from the worker's event loop; only `render` may run in another thread."""

    def __init__(self) -> None:
        self._registry = SeriesRegistry()
        self._buffers: dict[TrafficLabels, _TrafficBuffer] = {}
        self._current_labels: dict[str, list[tuple[str, ...]]] = {}  # By family name, for `replace_series`.
        for family, label_sets in _INITIAL_COUNTERS.items():
            for labels in label_sets:
                self._registry.increment(family, labels, 0)
        self._registry.set_gauge(families.WORKERS, 1)
        self._registry.set_gauge(families.LAST_RELOAD_OK, 1)

    def record_result(self, result: RankingResult, shadow: bool = False) -> None:
        """Count a scored request. Its histograms and cold counts are buffered until `flush`.

        Args:
            result: The request's result.
            shadow: Whether the result is from a shadow bucket.
        """
        assignment = result.assignment
        assignment_label = get_assignment_label(assignment, shadow)
        labels = result.scenario, assignment.experiment or "", assignment.bucket or "", assignment_label
        if (buffer := self._buffers.get(labels)) is None:
            buffer = self._buffers[labels] = _TrafficBuffer(self._registry, labels, shadow)
        self._registry.increment(families.SHADOW_REQUESTS if shadow else families.REQUESTS, (*labels, result.endpoint))
        if result.degraded:
            self._registry.increment(families.DEGRADED, (*labels, result.degraded))
        buffer.add_result(result)

    def increment(self, family: MetricFamily, amount: int = 1, *labels: str) -> None:
        """Increment a counter.

        Args:
            family: The counter.
            amount: The increase, which is not negative.
            *labels: A value for each of `family.labels`.
        """
        self._registry.increment(family, labels, amount)

    def record_error(self, endpoint: str, status: int) -> None:
        """Count an error response.

        Args:
            endpoint: The name of a route, never a path that the client sent.
            status: The HTTP status code.
        """
        self.increment(families.ERRORS, 1, endpoint, str(status))

    def record_events(self, accepted: int, duplicates: int) -> None:
        """Add the numbers of accepted and of duplicate events."""
        self.increment(families.EVENTS, accepted, "accepted")
        self.increment(families.EVENTS, duplicates, "duplicate")

    def record_cache_reads(self, hits: int, misses: int) -> None:
        """Add the record cache's hits and misses since the previous call."""
        self.increment(families.CACHE_READS, hits, "hit")
        self.increment(families.CACHE_READS, misses, "miss")

    def record_reload(self, ok: bool) -> None:
        """Count a reload, which was applied if `ok` and otherwise rejected."""
        self.increment(families.RELOADS, 1, "applied" if ok else "refused")
        self._registry.set_gauge(families.LAST_RELOAD_OK, ok)

    def set_active_models(self, models: Iterable[tuple[str, str, str]]) -> None:
        """Replace the series of `agcn_model_info`.

        Args:
            models: The scenario, name and device of every model in use.
        """
        self.replace_series(families.MODEL_INFO, dict.fromkeys(models, 1))

    def replace_series(self, family: MetricFamily, values: Mapping[tuple[str, ...], float]) -> None:
        """Replace all of this worker's series of a gauge.

        Args:
            family: A gauge of the type "livemax".
            values: The value for each tuple of label values. Series that are not in it end.
        """
        for labels in {*self._current_labels.get(family.name, ()), *values}:
            self._registry.set_gauge(family, values.get(labels, ENDED), labels)
        self._current_labels[family.name] = [*values]

    def record_engine_state(self, is_up: bool | None, job_count: int, gpu_failure_count: int) -> None:
        """Set whether the engines are ready, or None if no model needs one, and add the counts since the last call."""
        self._registry.set_gauge(families.ENGINE_UP, ENDED if is_up is None else is_up)
        self.increment(families.ENGINE_JOBS, job_count)
        self.increment(families.GPU_FAILURES, gpu_failure_count)

    def set_store_state(self, up: bool, status: LogStatus | None, writable: bool = True) -> None:
        """Set the store's gauges.

        Args:
            up: Whether the store is reachable.
            status: The event log's status, or None to keep the previous values.
            writable: Whether the store accepts writes.
        """
        self._registry.set_gauge(families.STORE_UP, up and writable)
        self._registry.set_gauge(families.STORE_WRITABLE, writable if up else ENDED)
        if status is not None:
            self._registry.set_gauge(families.EVENT_LOG_ENTRIES, status.entries)
            self._registry.set_gauge(families.UNEXPORTED_RATIO, status.unexported_share)
            if status.newest_time is not None:
                self._registry.set_gauge(families.NEWEST_EDGE_TIMESTAMP, status.newest_time / 1000)

    def set_stream_statuses(self, statuses: Mapping[str, StreamStatus]) -> None:
        """Replace the gauges of streams with `statuses`, by stream name."""
        items = statuses.items()
        self.replace_series(families.STREAM_LAG, {(name,): status.lag for name, status in items})
        self.replace_series(families.STREAM_TIMESTAMP, {(name,): status.time / 1000 for name, status in items})
        self.replace_series(families.STREAM_REJECTED, {(name,): status.rejected for name, status in items})
        self.replace_series(
            families.STREAM_EVENTS,
            {(name, result): getattr(status, result) for name, status in items for result in ("accepted", "duplicate")},
        )

    def set_results_timestamp(self, seconds: float) -> None:
        """Set the Unix time up to which the logs are counted in the experiments' results."""
        self._registry.set_gauge(families.RESULTS_TIMESTAMP, seconds)

    def flush(self) -> None:
        """Add the buffered measurements to their series."""
        for buffer in self._buffers.values():
            buffer.flush()

    def collect(self) -> Sequence[Metric]:
        """Return the combined metrics of all workers, as a prometheus-client collector does."""
        return [
            build_histogram(_HISTOGRAMS[metric.name], metric) if metric.name in _HISTOGRAMS else metric
            for metric in self._registry.collect()
        ]

    def render(self) -> tuple[bytes, str]:
        """Render the combined metrics of all workers.

        Returns:
            The body in Prometheus's text format, and its content type.

        Raises:
            OSError: If the workers' shared directory cannot be read or recreated.
        """
        return generate_latest(self), CONTENT_TYPE_PLAIN_0_0_4

    def close(self) -> None:
        """Flush, and release this worker's files. Other workers keep reporting its counts, but not its gauges."""
        self.flush()
        self._registry.close()
