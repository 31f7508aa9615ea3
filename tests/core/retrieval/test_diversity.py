import random

import numpy as np
import pytest

from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY, read_triangles
from agcn_core.retrieval.diversity import (
    _INTEREST_DIMENSION,
    _MIN_NOVELTY,
    DIVERSITY_POOL_SIZE,
    MAX_DIVERSIFIED_RANKS,
    diversify,
)
from support.sequences import build_item_index, build_sessions, get_item_keys


def build_entries(items, events):
    entries = build_item_index(events)
    return [entries.get(key, EMPTY_INDEX_ENTRY) for key in get_item_keys(items).tolist()]


@pytest.mark.parametrize(("diversity", "expected"), [(0, "abcd"), (0.5, "awpb"), (1, "awp")])
def test_diversify_alternates_between_interests(diversity, expected):
    items = "abcdwxyzpqr"
    entries = build_entries(items, build_sessions("abcdab", "wxyzwx", "pqr"))
    order = diversify(np.linspace(0.9, 0.5, len(items)), entries, float(diversity), len(expected))
    assert "".join(items[index] for index in order) == expected


def compute_reference_order(scores, entries, diversity, count):
    """Assign each rank to the item that maximises the weighted sum of log score and log determinant."""
    vectors = np.zeros((len(entries), _INTEREST_DIMENSION))
    for vector, entry in zip(vectors, entries, strict=True):
        for triangle in read_triangles(entry):
            for key in triangle.corners if triangle.order < 2 else ():
                vector[key % _INTEREST_DIMENSION] += np.sign(key) * triangle.score
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    kernel = (1 - _MIN_NOVELTY) * vectors @ vectors.T
    selected = []
    np.fill_diagonal(kernel, 1)

    def compute_gain(item):
        subset = [*selected, item]
        _, log_determinant = np.linalg.slogdet(kernel[np.ix_(subset, subset)])
        return (1 - diversity) * np.log(scores[item]) + diversity * log_determinant

    for _ in range(count):
        selected.append(max(set(range(len(entries))) - set(selected), key=compute_gain))
    return selected


@pytest.mark.parametrize("seed", range(6))
def test_diversify_matches_greedy_determinant_order(seed):
    rng = random.Random(seed)
    entries = build_entries(
        range(40), build_sessions(*([rng.randrange(6) + start for _ in range(3)] for start in range(30)))
    )
    scores = np.array(sorted((rng.random() for _ in entries), reverse=True))
    diversity = rng.uniform(0.2, 0.9)
    assert diversify(scores, entries, diversity, 15).tolist() == compute_reference_order(scores, entries, diversity, 15)


@pytest.mark.parametrize("count", [0, 1, 7, MAX_DIVERSIFIED_RANKS + 1, DIVERSITY_POOL_SIZE + 50])
@pytest.mark.parametrize("top_k", [None, 3, MAX_DIVERSIFIED_RANKS, 5000])
@pytest.mark.parametrize("score", [0.0, 0.5])
def test_diversify_returns_each_identical_item_once(count, top_k, score):
    entries = build_entries("a" * min(count, DIVERSITY_POOL_SIZE), build_sessions("abc"))
    assert diversify(np.full(count, score), entries, 1.0, top_k).tolist() == list(range(count))[:top_k]
