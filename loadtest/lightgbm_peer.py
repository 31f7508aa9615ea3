"""The peer for quality, a conventional reranker: LightGBM on activity, path counts and attribute matches.

It shares no code with the product. Every feature uses only the edges strictly before the pair's time. It trains on
cases that are sampled in the same way as its test cases, which favours it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numba
import numpy as np
import polars as pl

from datasets import Benchmark

DAY = 86_400  # Times are Unix seconds here.
TRAINING_DAYS = {"globo": 6, "retail": 300}
TRAINING_CASE_COUNT = 30_000
CASE_SIZE = 10
TRENDING_COUNT = 50
RECENT_EVENT_COUNT = 10_000
EDGE_CAP = 1024
HISTORY_LENGTH = 30
MATCH_EDGE_COUNT = 256
WINDOWS = np.array([600, 3600, 6 * 3600, DAY, 7 * DAY, 30 * DAY], np.float64)
RECENCY_LAGS = np.array([2, 4, 16, 64, 256, 1024])
SETTINGS = {"n_estimators": 600, "learning_rate": 0.03, "min_child_samples": 200, "colsample_bytree": 0.5}

# Where each block of a pair's features starts. MATCH_SUMS has five columns for each attribute.
SOURCE = 0
TARGET = 9
COMMON_NEIGHBOURS = 18
ADAMIC_ADAR = 19
LONG_PATHS = 20
LAG_AGES = 23
SEQUENTIAL_PATHS = 29
MATCH_SUMS = 31


class Edges(NamedTuple):
    """Users and items in one numbering. A node's edges are start[node]:start[node + 1], oldest first."""

    start: np.ndarray
    neighbour: np.ndarray
    time: np.ndarray
    values: np.ndarray  # A column for each attribute, and one for the day.


def read_log(data_directory: Path, dataset: str) -> pl.DataFrame:
    """Return the edges, with the columns user, item and time, and one column for each attribute."""
    if dataset == "epinions":
        return pl.read_csv(data_directory / "epinions/ratings.csv.gz").with_columns(time=0.0)
    if dataset == "globo":
        names = {"user_id": "user", "click_article_id": "item", "session_id": "session", "click_timestamp": "time"}
        clicks = pl.read_parquet(data_directory / "globo/clicks.parquet")
        return clicks.rename(names).with_columns(pl.col("time") / 1000)
    sales = pl.read_csv(data_directory / "retail/sales.csv.gz", infer_schema=False).drop_nulls("CustomerID")
    time = pl.col("InvoiceDate").str.to_datetime().dt.epoch("s").cast(pl.Float64)
    return sales.filter(pl.col("Quantity").cast(pl.Int64) > 0).select(
        user="CustomerID", item="StockCode", time=time, invoice="InvoiceNo", country="Country"
    )


def read_pairs(path: Path) -> pl.DataFrame:
    pairs = pl.read_csv(path, schema_overrides={"source": pl.String, "target": pl.String})
    if "at" not in pairs.columns:
        return pairs.with_columns(at=1.0)  # After the edges of a log without times.
    return pairs.with_columns(pl.col("at").str.to_datetime(time_zone="UTC").dt.epoch("ms") / 1000)


def sample_trending_cases(log: pl.DataFrame, task: str, start: float, end: float, count: int) -> pl.DataFrame:
    """Sample clicks on trending items that were new to the user, each with other trending items as negatives."""
    rng = np.random.default_rng(3)
    log = log.sort("time", maintain_order=True)
    user, time = log["user"].to_numpy(), log["time"].to_numpy()
    names, item = np.unique(log["item"].to_numpy(), return_inverse=True)
    events_by_user = dict(log.with_row_index().group_by("user").agg("index").iter_rows())
    tie_break = rng.random(len(names))
    rows: list[tuple[str, str, float, bool]] = []
    for event in rng.permutation(np.arange(*np.searchsorted(time, [start, end]))).tolist():
        if len(rows) == count * CASE_SIZE:
            break
        earlier = np.asarray(events_by_user[user[event]])
        earlier = earlier[time[earlier] < time[event]]
        if not len(earlier) or (task == "i2i" and log["session"][int(earlier[-1])] != log["session"][event]):
            continue
        now = np.searchsorted(time, time[event])
        clicks = np.bincount(item[max(0, now - RECENT_EVENT_COUNT) : now], minlength=len(names)) + tie_break
        clicks[item[earlier]] = -1
        trending = np.argpartition(-clicks, TRENDING_COUNT)[:TRENDING_COUNT]
        if item[event] in trending:
            targets = [item[event], *rng.permutation(trending[trending != item[event]])[: CASE_SIZE - 1]]
            source = names[item[earlier[-1]]] if task == "i2i" else user[event]
            rows += [(str(source), str(names[targets[k]]), time[event], k == 0) for k in rng.permutation(CASE_SIZE)]
    return pl.DataFrame(rows, ["source", "target", "at", "label"], orient="row")


def index_log(log: pl.DataFrame) -> tuple[Edges, dict[str, int]]:
    """Return the edges, and node indices by prefixed id (u or i). An extra node without edges is for unknown ids."""
    endpoint_ids = [prefix + log[column].cast(pl.String) for prefix, column in (("u", "user"), ("i", "item"))]
    node_indices = {name: index for index, name in enumerate(pl.concat(endpoint_ids).unique(maintain_order=True))}
    users, items = (ids.replace_strict(node_indices).to_numpy() for ids in endpoint_ids)
    node = np.r_[users, items]
    time = np.tile(log["time"].to_numpy(), 2)
    order = np.lexsort((time, node))
    values = log.drop("user", "item").with_columns(pl.col("time") // DAY).select(pl.all().rank("dense")).to_numpy()
    start = np.searchsorted(node[order], np.arange(len(node_indices) + 2))
    return Edges(start, np.r_[items, users][order], time[order], values[order % len(log)]), node_indices


@numba.njit
def find_edges_before(edges: Edges, node: int, timestamp: float) -> tuple[int, int]:
    first = edges.start[node]
    return first, first + np.searchsorted(edges.time[first : edges.start[node + 1]], timestamp)


@numba.njit
def add_activity(edges: Edges, node: int, timestamp: float, row: np.ndarray) -> None:
    first, end = find_edges_before(edges, node, timestamp)
    if end > first:
        row[0], row[1], row[2] = end - first, timestamp - edges.time[first], timestamp - edges.time[end - 1]
        row[3 : 3 + len(WINDOWS)] = end - first - np.searchsorted(edges.time[first:end], timestamp - WINDOWS)


@numba.njit
def add_target_history(edges: Edges, source: int, target: int, timestamp: float, row: np.ndarray) -> None:
    """Add the ages of the target's edges at `RECENCY_LAGS`, and the share that match the source's newest edge."""
    first, end = find_edges_before(edges, target, timestamp)
    source_first, source_end = find_edges_before(edges, source, timestamp)
    for column, lag in enumerate(RECENCY_LAGS):
        row[LAG_AGES + column] = timestamp - edges.time[end - lag] if end - lag >= first else 1e9
    count = min(end - first, MATCH_EDGE_COUNT) if source_end > source_first else 0
    for edge in range(end - count, end):
        for column in range(edges.values.shape[1]):
            row[MATCH_SUMS + column] += (edges.values[edge, column] == edges.values[source_end - 1, column]) / count


@numba.njit
def add_short_path(edges: Edges, first: int, last: int, degree: int, row: np.ndarray) -> None:
    width = edges.values.shape[1]
    gap = edges.time[last] - edges.time[first]
    row[COMMON_NEIGHBOURS] += 1
    row[ADAMIC_ADAR] += 1 / np.log(degree + 1)
    row[SEQUENTIAL_PATHS] += 0 < gap < 600
    row[SEQUENTIAL_PATHS + 1] += 0 < -gap < 600
    for column in range(width):
        row[MATCH_SUMS + width + column] += edges.values[first, column] == edges.values[last, column]


@numba.njit
def add_long_path(
    edges: Edges, path: tuple[int, int, int], recency_rank: int, timestamp: float, row: np.ndarray
) -> None:
    """`recency_rank` is the rank of the path's first edge among the source's edges, from 1 for the newest."""
    first, middle, last = path
    width = edges.values.shape[1]
    near_start, near_end = find_edges_before(edges, edges.neighbour[first], timestamp)
    far_start, far_end = find_edges_before(edges, edges.neighbour[middle], timestamp)
    weight = 1 / np.sqrt((near_end - near_start) * (far_end - far_start))
    row[LONG_PATHS] += 1
    row[LONG_PATHS + 1] += weight
    row[LONG_PATHS + 2] += weight * (recency_rank == 1)
    for column in range(width):
        if edges.values[middle, column] == edges.values[last, column]:
            row[MATCH_SUMS + 2 * width + column] += 1
            row[MATCH_SUMS + 3 * width + column] += 1 / (recency_rank * np.sqrt(min(near_end - near_start, EDGE_CAP)))
            row[MATCH_SUMS + 4 * width + column] += edges.values[first, column] == edges.values[middle, column]


@numba.njit
def add_paths(edges: Edges, source: int, timestamp: float, target_edges: np.ndarray, row: np.ndarray) -> None:
    """`target_edges` holds the target's newest edge to each node, or -1."""
    start, end = find_edges_before(edges, source, timestamp)
    for first in range(max(start, end - EDGE_CAP), end):
        near_start, near_end = find_edges_before(edges, edges.neighbour[first], timestamp)
        if target_edges[edges.neighbour[first]] >= 0:
            add_short_path(edges, first, target_edges[edges.neighbour[first]], near_end - near_start, row)
        if first >= end - HISTORY_LENGTH:
            for middle in range(max(near_start, near_end - EDGE_CAP), near_end):
                if target_edges[edges.neighbour[middle]] >= 0:
                    last = target_edges[edges.neighbour[middle]]
                    add_long_path(edges, (first, middle, last), end - first, timestamp, row)


@numba.njit
def compute_features(edges: Edges, sources: np.ndarray, targets: np.ndarray, times: np.ndarray) -> np.ndarray:
    rows = np.zeros((len(sources), MATCH_SUMS + 5 * edges.values.shape[1]), np.float32)
    target_edges = np.full(len(edges.start), -1)
    for pair in range(len(rows)):
        source, target, timestamp, row = sources[pair], targets[pair], times[pair], rows[pair]
        add_activity(edges, source, timestamp, row[SOURCE:])
        add_activity(edges, target, timestamp, row[TARGET:])
        add_target_history(edges, source, target, timestamp, row)
        start, end = find_edges_before(edges, target, timestamp)
        for edge in range(max(start, end - EDGE_CAP), end):
            target_edges[edges.neighbour[edge]] = edge
        add_paths(edges, source, timestamp, target_edges, row)
        target_edges[edges.neighbour[max(start, end - EDGE_CAP) : end]] = -1
    return rows


def build_feature_matrix(edges: Edges, node_indices: dict[str, int], task: str, pairs: pl.DataFrame) -> np.ndarray:
    endpoint_ids = (task[0] + pairs["source"], task[-1] + pairs["target"])
    sources, targets = (
        ids.replace_strict(node_indices, default=len(node_indices)).to_numpy(writable=True) for ids in endpoint_ids
    )
    return compute_features(edges, sources, targets, pairs["at"].to_numpy(writable=True))


def predict_scores(
    data_directory: Path, benchmark: Benchmark, until: int | None, training: Path | None, cases: Path
) -> Iterator[np.ndarray]:
    """Yield the scores of a classifier and, without `training` pairs, of a ranker. `until` is in milliseconds."""
    log = read_log(data_directory, benchmark.dataset)
    if training:
        pairs = read_pairs(training)
    else:
        start = until / 1000 - TRAINING_DAYS[benchmark.dataset] * DAY
        pairs = sample_trending_cases(log, benchmark.task, start, until / 1000, TRAINING_CASE_COUNT)
    edges, node_indices = index_log(log)
    training_features, case_features = (
        build_feature_matrix(edges, node_indices, benchmark.task, table) for table in (pairs, read_pairs(cases))
    )
    labels = pairs["label"].cast(pl.Int64).to_numpy()
    settings = SETTINGS | {"verbose": -1, "n_jobs": 1}
    yield lightgbm.LGBMClassifier(**settings).fit(training_features, labels).predict_proba(case_features)[:, 1]
    if not training:
        groups = np.full(len(training_features) // CASE_SIZE, CASE_SIZE)
        yield lightgbm.LGBMRanker(**settings).fit(training_features, labels, group=groups).predict(case_features)
