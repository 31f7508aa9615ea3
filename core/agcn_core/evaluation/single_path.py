"""Link rates by the attributes on a pair's only path. They describe the data, and involve no model."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.evaluation.bootstrap import compute_estimate
from agcn_core.evaluation.metrics import MetricCalculator
from agcn_core.evaluation.results import HeatMap, LinkRate, SinglePathStats
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.encoding import MISSING_VALUE, decode_number
from agcn_core.graph.schema import Attribute, Schema
from agcn_core.scorers.path_tracer import get_comparable_values
from agcn_core.tables.graph_reader import read_edges

MIN_PAIRS_PER_CLASS = 5
MAX_MAP_VALUES = 6  # The maximum number of rows, and of columns, in a heat map.
MIN_PAIRS_PER_VALUE = 20  # The minimum mean number of pairs for each value of a heat map.


def analyse_single_paths(
    config: Config, graph: Graph, calculator: MetricCalculator, rows: Int64Array, paths: NDArray[Any]
) -> SinglePathStats:
    """Compute link rates and heat maps for the pairs that exactly one path joins.

    Args:
        config: The configuration, whose edge files supply the text of category values.
        graph: The graph that `paths` index.
        calculator: Supplies the labels and the bootstrap.
        rows: The indices of the pairs whose only path has two or three edges.
        paths: The path of each of `rows`, as PATH_DTYPE.
    """
    label = calculator.label[rows]
    if min(label.sum(), (~label).sum()) < MIN_PAIRS_PER_CLASS:
        return SinglePathStats(pairs=len(rows), positives=int(label.sum()), link_rates=[], heat_maps=[])
    attributes = Schema.from_config(config).edge_attributes
    first = get_comparable_values(graph, paths["first"])
    last = get_comparable_values(graph, paths["last"])
    middle = get_comparable_values(graph, np.where(paths["middle"] == NOT_FOUND, paths["last"], paths["middle"]))
    shared = (middle != MISSING_VALUE) & ((first == middle) | ((middle == last) & (paths["length"] == 3)[:, None]))
    # The comparable values have a column for each attribute, and then one for the day.
    names = [*(f"same {attribute.name}" for attribute in attributes), "same day"]
    groups = [
        *zip(names, shared.T, strict=True),
        ("nothing shared", ~shared.any(axis=1)),
        ("all", np.ones(len(rows), bool)),
    ]
    link_rates = []
    for name, members in groups:
        samples = calculator.bootstrap.compute_mean(rows[members], label[members].astype(np.float64))
        if samples is not None:
            link_rates.append(LinkRate(shared=name, pairs=int(members.sum()), rate=compute_estimate(samples)))
    heat_maps = []
    for index, attribute in enumerate(attributes):
        codes = np.stack([first[:, index], last[:, index]])
        if heat_map := _build_heat_map(config, attribute, codes, label):
            heat_maps.append(heat_map)
    return SinglePathStats(pairs=len(rows), positives=int(label.sum()), link_rates=link_rates, heat_maps=heat_maps)


def _build_heat_map(
    config: Config, attribute: Attribute, codes: Int64Array, label: NDArray[np.bool_]
) -> HeatMap | None:
    """Count pairs by their two `codes`, of shape (2, pairs). None if values rarely repeat or never differ."""
    is_present = (codes != MISSING_VALUE).all(axis=0)
    codes, label = codes[:, is_present], label[is_present]
    if len(label) < 2 * MIN_PAIRS_PER_VALUE:
        return None
    values, bins = _bin_numbers(codes) if attribute.kind == "number" else _bin_categories(config, codes)
    is_binned = (bins != NOT_FOUND).all(axis=0)
    if len(values) < 2 or is_binned.sum() < MIN_PAIRS_PER_VALUE * len(values):
        return None
    size = len(values)
    cells = (bins[0] * size + bins[1])[is_binned]
    pairs = np.bincount(cells, minlength=size**2).reshape(size, size)
    positives = np.bincount(cells[label[is_binned]], minlength=size**2).reshape(size, size)
    return HeatMap(attribute=attribute.name, values=values, pairs=pairs.tolist(), positives=positives.tolist())


def _bin_numbers(codes: Int64Array) -> tuple[list[str], Int64Array]:
    """Return each bin's name and each code's bin. Up to MAX_MAP_VALUES distinct numbers get one bin each."""
    numbers = codes.astype(np.int32).view(np.float32)
    starts = np.unique(numbers)
    if len(starts) > MAX_MAP_VALUES:
        starts = np.unique(np.quantile(numbers, np.arange(MAX_MAP_VALUES) / MAX_MAP_VALUES, method="lower"))
    bins = np.searchsorted(starts, numbers, "right") - 1
    names = []
    for index, start in enumerate(starts):
        end = numbers[bins == index].max()
        low, high = (f"{decode_number(bound.view(np.int32)):g}" for bound in (start, end))
        names.append(low if low == high else f"{low} to {high}")
    return names, bins


def _bin_categories(config: Config, codes: Int64Array) -> tuple[list[str], Int64Array]:
    """Return the text of each frequent value, and each code's index among them or NOT_FOUND."""
    distinct, counts = np.unique(codes, return_counts=True)
    top = np.argsort(-counts, kind="stable")[:MAX_MAP_VALUES]
    texts = _read_category_texts(config, distinct[top[counts[top] >= 2 * MIN_PAIRS_PER_VALUE]].tolist())
    bins = np.full(codes.shape, NOT_FOUND)
    for index, code in enumerate(sorted(texts, key=texts.__getitem__)):
        bins[codes == code] = index
    return sorted(texts.values()), bins


def _read_category_texts(config: Config, codes: Collection[int]) -> dict[int, str]:
    """Read the text of `codes`, which a graph only has as hashes. Frequent values tend to be in the first batch."""
    texts: dict[int, str] = {}
    batches = read_edges(config, labels=True)
    with suppress(AgcnError):  # A graph from dataframes may have no files. Only this heat map is lost.
        while len(texts) < len(codes) and (batch := next(batches, None)):
            texts |= {code: batch.labels[code] for code in codes if code in batch.labels}
    return texts
