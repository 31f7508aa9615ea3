"""The protocol of published tables: rank the whole catalogue for each user's last review, or for the one before it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from agcn_core.arrays import Int64Array, Scores
from agcn_core.evaluation.results import CUTOFF
from agcn_core.graph.adjacency import Graph, find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.batch_scoring import cache_per_thread, count_cpu_cores
from agcn_core.timestamps import SECOND

_FIRST_CHUNK_SIZE = 128
_MAX_CHUNK_SIZE = 1024


class HeldOutCases(NamedTuple):
    users: Int64Array
    positives: Int64Array
    times: Int64Array
    catalogue: Int64Array  # The most reviewed first.


def split_reviews(reviews_file: Path, split: str, training_file: Path, graph_file: Path) -> HeldOutCases:
    """Write the training rows, which lack each user's last two, and the rows before each user's case of `split`."""
    reviews = pyarrow.csv.read_csv(reviews_file).sort_by([("user", "ascending"), ("time", "ascending")])
    users = reviews["user"].to_numpy()
    later_counts = np.searchsorted(users, users, "right") - 1 - np.arange(len(users))
    case_later_count = 0 if split == "test" else 1
    pyarrow.csv.write_csv(reviews.filter(later_counts > 1), training_file)
    pyarrow.csv.write_csv(reviews.filter(later_counts > case_later_count), graph_file)
    user_keys, item_keys = (
        hash_node_ids(name, reviews[name].cast(pa.string()).to_pylist()) for name in ("user", "item")
    )
    catalogue, item_indices = np.unique(item_keys, return_inverse=True)
    is_case = later_counts == case_later_count
    times = reviews["time"].to_numpy() * SECOND
    return HeldOutCases(
        user_keys[is_case], item_keys[is_case], times[is_case], catalogue[np.argsort(-np.bincount(item_indices))]
    )


def compute_ndcg(scorer: Scorer, graph: Graph, cases: HeldOutCases, case_indices: Int64Array) -> Scores:
    """Return the NDCG@CUTOFF of each of `case_indices`, among all items that its user has not reviewed."""
    get_scorer = cache_per_thread(scorer.clone)

    def score_case(index: int) -> float:
        rank = _find_rank(get_scorer(), graph, cases, index)
        return 1 / np.log2(rank + 1) if rank <= CUTOFF else 0.0

    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        return np.array(list(pool.map(score_case, case_indices.tolist())))


def _find_rank(scorer: Scorer, graph: Graph, cases: HeldOutCases, index: int) -> float:
    """Return the positive's rank, with ties averaged. Scoring stops once it exceeds CUTOFF, where the NDCG is 0."""
    user, positive, time = (int(column[index]) for column in (cases.users, cases.positives, cases.times))
    node = graph.nodes[find_slots(graph, np.array([user]))[0]]
    items = cases.catalogue[~np.isin(cases.catalogue, [positive, *graph.neighbour[node["start"] : node["end"]]])]
    context = np.zeros(graph.values.shape[1], np.int32)
    rank, start, chunk_size = 1.0, 0, _FIRST_CHUNK_SIZE
    while start < len(items) and rank <= CUTOFF:
        targets = np.append(items[start : start + chunk_size], positive)
        scores = scorer.predict([scorer.sample(graph, Queries.from_single_source(user, targets, time, time, context))])
        rank += np.sum(scores[:-1] > scores[-1]) + np.sum(scores[:-1] == scores[-1]) / 2
        start, chunk_size = start + chunk_size, min(2 * chunk_size, _MAX_CHUNK_SIZE)
    return rank
