"""The cases of `recommend.py`, and its baselines: trending, and `implicit`'s ALS and item-kNN."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import CosineRecommender
from implicit.utils import ParameterWarning
from scipy import sparse

from agcn_core.arrays import Int64Array
from agcn_core.config.root import Config
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.tables.graph_reader import read_edges
from agcn_core.timestamps import DAY, HOUR

ACCURACY_TOP_K = 20


class BaselineSettings(NamedTuple):
    refit_interval: int  # The time between two fits.
    fit_count: int  # The number of those intervals, spread over the split, from which cases are sampled.
    als_window: int  # How far back a fit looks.
    als_settings: dict[str, float]
    knn_window: int
    neighbours: int
    decay: float  # In item-kNN, the user's n-th newest item has the weight n ** -decay.


BASELINE_SETTINGS = {
    "globo-u2i": BaselineSettings(
        refit_interval=HOUR,
        fit_count=12,
        als_window=HOUR // 2,
        als_settings={"factors": 16, "alpha": 10, "regularization": 100},
        knn_window=HOUR,
        neighbours=200,
        decay=3,
    ),
    "retail-u2i": BaselineSettings(
        refit_interval=DAY,
        fit_count=40,
        als_window=60 * DAY,
        als_settings={"factors": 32, "alpha": 3, "regularization": 30},
        knn_window=240 * DAY,
        neighbours=50,
        decay=0,
    ),
}


class Case(NamedTuple):
    user: int
    time: int
    history: Int64Array  # Distinct items, the newest first.
    positives: Int64Array


class EventLog:
    """Events in time order. Users and items are numbered by their index in `user_keys` and `item_keys`."""

    def __init__(self, config: Config) -> None:
        batches = [(batch.source, batch.target, batch.time) for batch in read_edges(config)]
        users, items, times = map(np.concatenate, zip(*batches, strict=True))
        order = np.argsort(times, kind="stable")
        self.time = times[order]
        self.user_keys, self.user = np.unique(users[order], return_inverse=True)
        self.item_keys, self.item = np.unique(items[order], return_inverse=True)
        self._by_user = np.argsort(self.user, kind="stable")
        self._starts = np.append(0, np.bincount(self.user).cumsum())

    def find_rows_between(self, start: int, end: int) -> slice:
        return slice(*np.searchsorted(self.time, [start, end]))

    def build_matrix(self, start: int, end: int) -> sparse.csr_matrix:
        rows = self.find_rows_between(start, end)
        users = np.unique(self.user[rows], return_inverse=True)[1]
        shape = users.max() + 1, len(self.item_keys)
        return sparse.csr_matrix((np.ones(len(users), np.float32), (users, self.item[rows])), shape).sign()

    def find_trending(self, time: int) -> tuple[Int64Array, Int64Array]:
        end = np.searchsorted(self.time, time)
        items, counts = np.unique(self.item[max(0, end - RECENT_EVENT_COUNT) : end], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return items[order], counts[order]

    def build_case(self, user: int, time: int) -> Case:
        rows = self._by_user[self._starts[user] : self._starts[user + 1]]
        history = np.array([*dict.fromkeys(self.item[rows[self.time[rows] < time]][::-1].tolist())], np.int64)
        return Case(user, time, history, np.setdiff1d(self.item[rows[self.time[rows] == time]], history))


def sample_cases(
    log: EventLog, settings: BaselineSettings, start: int, end: int, max_cases: int
) -> Iterator[tuple[int, list[Case]]]:
    """Yield the time of each fit, and the cases that are evaluated with it."""
    rows = log.find_rows_between(start, end)
    rng = np.random.default_rng(0)
    time_user_pairs = np.unique(np.column_stack([log.time[rows], log.user[rows]]), axis=0)
    intervals = time_user_pairs[:, 0] // settings.refit_interval
    active_intervals = np.unique(intervals)
    sampled_intervals = active_intervals[np.linspace(0, len(active_intervals) - 1, settings.fit_count).astype(int)]
    indices = np.flatnonzero(np.isin(intervals, sampled_intervals))
    cases = defaultdict(list)
    for time, user in time_user_pairs[np.sort(rng.permutation(indices)[:max_cases])].tolist():
        case = log.build_case(user, time)
        if len(case.history) and len(case.positives):
            cases[time // settings.refit_interval * settings.refit_interval].append(case)
    yield from cases.items()


def fit_als(matrix: sparse.csr_matrix, settings: dict[str, float]) -> Any:
    model = AlternatingLeastSquares(**settings, iterations=10, random_state=0, num_threads=1)
    model.fit(matrix, show_progress=False)
    return model


def build_history_matrix(log: EventLog, cases: list[Case], decay: float = 0) -> sparse.csr_matrix:
    weights = np.concatenate([np.arange(1.0, len(case.history) + 1) ** -decay for case in cases])
    starts = np.cumsum([0, *(len(case.history) for case in cases)])
    items = np.concatenate([case.history for case in cases])
    return sparse.csr_matrix((weights.astype(np.float32), items, starts), (len(cases), len(log.item_keys)))


def recommend_with_als(log: EventLog, settings: BaselineSettings, fit_time: int, cases: list[Case]) -> list[Int64Array]:
    model = fit_als(log.build_matrix(fit_time - settings.als_window, fit_time), settings.als_settings)
    users = np.arange(len(cases))
    items, scores = model.recommend(users, build_history_matrix(log, cases), ACCURACY_TOP_K, recalculate_user=True)
    return [pad_with_trending(log, case, row[score > 0]) for case, row, score in zip(cases, items, scores, strict=True)]


def recommend_with_knn(log: EventLog, settings: BaselineSettings, fit_time: int, cases: list[Case]) -> list[Int64Array]:
    model = CosineRecommender(settings.neighbours, num_threads=1)
    with warnings.catch_warnings(action="ignore", category=ParameterWarning):  # About an internal conversion.
        model.fit(log.build_matrix(fit_time - settings.knn_window, fit_time).astype(np.float64), show_progress=False)
    rows = build_history_matrix(log, cases, settings.decay) @ model.similarity
    return [
        pad_with_trending(log, case, row.indices[np.argsort(-row.data)]) for case, row in zip(cases, rows, strict=True)
    ]


def pad_with_trending(log: EventLog, case: Case, items: Int64Array) -> Int64Array:
    """Fill a baseline's list to `ACCURACY_TOP_K` unseen items with trending ones, as a deployment would."""
    items = np.array([*dict.fromkeys([*items.tolist(), *log.find_trending(case.time)[0].tolist()])])
    return items[~np.isin(items, case.history)][:ACCURACY_TOP_K]
