"""The content overlaps and the candidate features in the history network's inputs, against plain Python."""

import math
from collections import Counter

import numpy as np
import pytest

from support.content_graphs import QUERY, build_content_case


def get_terms(item, name):
    return set(item["genres"] if name == "genres" else item["title"].split()) if item else set()


@pytest.mark.parametrize("name", ["genres", "title"])
def test_overlaps_are_cosines_under_inverse_document_frequency(name):
    items, history, sampler, graph, queries = build_content_case()
    [(inputs, _, _)] = sampler.sample(graph, queries).blocks
    frequencies = Counter(term for item in items.values() for term in get_terms(item, name))

    def compute_square(terms):
        return sum(math.log((len(items) + 2) / max(frequencies[term], 1)) ** 2 for term in terms)

    def compute_cosine(first, second):
        return compute_square(first & second) / math.sqrt(compute_square(first) * compute_square(second) or 1)

    def get_column(input_name, column):
        return getattr(inputs, input_name)[0, ..., sampler.layout.names[input_name].index(f"planned.{name}.{column}")]

    terms, query_terms = [get_terms(item, name) for item in items.values()], set(QUERY.lower().split())
    expected = np.array(
        [[compute_cosine(target, get_terms(items.get(node), name)) for node in history] for target in terms]
    )
    coverages = [compute_square(target & query_terms) / compute_square(query_terms) for target in terms]
    assert 0 < np.count_nonzero(expected) < expected.size and any(coverages)
    np.testing.assert_allclose(get_column("path_stats", "overlap"), expected, atol=1e-5)
    np.testing.assert_allclose(get_column("target", "max_overlap"), expected.max(axis=1), atol=1e-5)
    np.testing.assert_allclose(get_column("target", "query.coverage"), coverages, atol=1e-5)
    np.testing.assert_allclose(
        get_column("target", "query.overlap"), [compute_cosine(target, query_terms) for target in terms], atol=1e-5
    )


def test_feature_is_its_quantile_in_training_and_a_missing_one_is_zeros():
    *_, sampler, graph, queries = build_content_case()
    [(inputs, _, _)] = sampler.sample(graph, queries).blocks
    # Training had the values 0 to 32. Those of the query are missing, 0, 8.5, 32 and 1e30.
    expected = [[0, 0, 0], [1, 0, 0], [1, 8.5 / 32, math.log2(9.5)], [1, 1, math.log2(33)], [1, 1, math.log2(33)]]
    np.testing.assert_allclose(inputs.target[0, :5, -3:], expected, atol=0.02)
    # The history is i3, i7, an item that is not listed, i11 and i2. The target i2 is 23.5 quantiles below i3.
    expected = [[1 / (1 + 23.5 / 4), -23.5 / 24.5], [1, 0], [0, 0], [1 / (1 + 8.5 / 4), 8.5 / 9.5], [1, 0]]
    np.testing.assert_allclose(inputs.path_stats[0, 2, :, -2:], expected, atol=1e-5)
    assert not inputs.path_stats[0, 0, :, -2:].any()
