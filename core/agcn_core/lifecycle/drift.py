"""The quantities whose live distribution is compared with that at training, and the distance between the two."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from agcn_core.arrays import Float32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph, find_slots
from agcn_core.lifecycle.gate_report import Quantiles
from agcn_core.model.directory import Manifest
from agcn_core.timestamps import NO_TIMESTAMP

_QUANTILE_LEVELS = (np.arange(100) + 0.5) / 100
_MISSING = -1e300  # Below every value, so that more missing values are drift too.


def measure_list(
    graph: Graph, manifest: Manifest, keys: Int64Array, now: int, score: float, features: Mapping[str, float]
) -> dict[str, float]:
    """Measure one ranked list.

    Args:
        graph: A complete graph, or a cache that has the records of `keys`.
        manifest: Describes the model that scored the list.
        keys: The source, and the candidate with the highest score.
        now: The time of the request. Only earlier edges count.
        score: The highest score.
        features: The candidate features of that candidate. Only those that the model reads are measured.

    Returns:
        The value of each quantity, by name.
    """
    now = manifest.time_grid.align_time(now) if manifest.time_grid else now
    values = {"best_score": score}
    for name, slot in zip(("source", "best"), find_slots(graph, keys).tolist(), strict=True):
        times, dropped_count = graph.time[:0], 0
        if slot != NOT_FOUND:
            node = graph.nodes[slot]
            times, dropped_count = graph.time[node["start"] : node["end"]], int(node["dropped"])
        times = times[: times.searchsorted(now)]
        values[f"{name}_degree"] = len(times) + dropped_count
        if manifest.sampler.graph.has_timestamps:
            values[f"{name}_idle"] = now - int(times[-1]) if len(times) and times[-1] != NO_TIMESTAMP else _MISSING
    for name in manifest.sampler.candidate_features:
        value = features.get(name, np.nan)
        values[f"feature:{name}"] = _MISSING if np.isnan(value) else value
    return values


def get_row_features(names: Sequence[str], features: Float32Array | None, row: int) -> dict[str, float]:
    """Return one row of `features`, whose columns have `names`."""
    return {} if features is None else dict(zip(names, features[row].tolist(), strict=True))


def compute_quantiles(measurements: Sequence[Mapping[str, float]]) -> dict[str, Quantiles]:
    """Summarise at least one result of `measure_list` by 100 quantiles of each quantity."""
    return {
        name: np.quantile([row[name] for row in measurements], _QUANTILE_LEVELS, method="nearest")
        .astype(float)
        .tolist()
        for name in measurements[0]
    }


def compute_distance(first: ArrayLike, second: ArrayLike) -> float:
    """Return the Kolmogorov distance of two sorted samples: the largest gap between their distribution functions."""
    first, second = np.asarray(first), np.asarray(second)
    points = np.concatenate([first, second])
    gaps = first.searchsorted(points, "right") / len(first) - second.searchsorted(points, "right") / len(second)
    return float(np.abs(gaps).max())
