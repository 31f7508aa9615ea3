"""A histogram that observes a whole array. prometheus-client's takes one value per call, too slow for every score."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric

from agcn_service.observability.families import MetricFamily
from agcn_service.observability.registry import SeriesRegistry

_SUM = "sum"  # The `le` label of the series that holds the sum of the observed values.


class BulkHistogram:
    """It is stored as one series for each bucket's own count, and one for the sum. `build_histogram` converts them."""

    def __init__(self, registry: SeriesRegistry, family: MetricFamily, labels: tuple[str, ...]) -> None:
        self._registry = registry
        self._family = family
        self._bounds = np.array([*family.bounds, np.inf])
        self._bucket_labels = [(*labels, bound) for bound in _format_bounds(family)]
        self._sum_labels = (*labels, _SUM)
        registry.increment(family, self._sum_labels, 0)

    def observe_all(self, values: NDArray[np.float64]) -> None:
        counts = np.bincount(self._bounds.searchsorted(values)).tolist()
        for labels, count in zip(self._bucket_labels, counts, strict=False):
            if count:
                self._registry.increment(self._family, labels, count)
        self._registry.increment(self._family, self._sum_labels, float(values.sum()))


def build_histogram(family: MetricFamily, stored: Metric) -> Metric:
    """Convert the series that `BulkHistogram` stored for `family` to Prometheus's cumulative buckets."""
    values_by_labels = defaultdict[tuple[str, ...], dict[str, float]](dict)
    for sample in stored.samples:
        labels = tuple(sample.labels[name] for name in family.labels)
        values_by_labels[labels][sample.labels["le"]] = sample.value
    bounds = _format_bounds(family)
    histogram = Metric(family.name, family.help, "histogram")
    for labels, values in values_by_labels.items():
        cumulative_counts = list(accumulate(values.get(bound, 0.0) for bound in bounds))
        label_values = dict(zip(family.labels, labels, strict=True))
        for bound, count in zip(bounds, cumulative_counts, strict=True):
            histogram.add_sample(f"{family.name}_bucket", label_values | {"le": bound}, count)
        histogram.add_sample(f"{family.name}_count", label_values, cumulative_counts[-1])
        histogram.add_sample(f"{family.name}_sum", label_values, values.get(_SUM, 0.0))
    return histogram


def _format_bounds(family: MetricFamily) -> list[str]:
    return [*map(str, family.bounds), "+Inf"]
