from collections import defaultdict

import numba
import numpy as np
import pytest

from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY, parse_member_cells, read_neighbour_cells
from agcn_core.retrieval.trending_index import EMPTY_TRENDING_INDEX, TrendingIndex
from support.sequences import build_item_index, build_sessions, get_item_key, get_item_keys


@pytest.mark.parametrize(("max_count", "expected"), [(1, {"b": 2}), (9, {"b": 2, "c": 1})])
def test_read_neighbour_cells_omits_the_item_and_other_triangle_corners(max_count, expected):
    entry = build_item_index(build_sessions("ab", "ab", "ac", "cde"))[get_item_key("a")]
    keys, weights = parse_member_cells(read_neighbour_cells(entry, max_count))
    assert (keys.tolist(), weights.tolist()) == (get_item_keys(expected).tolist(), list(expected.values()))


def test_trending_index_matches_a_reference_implementation():
    rng = np.random.default_rng(0)
    entries = build_item_index(build_sessions(*rng.integers(40, size=(60, 4)).tolist()))
    keys = get_item_keys(["without an entry", *range(30)])
    counts = np.sort(rng.integers(1, 50, len(keys)))[::-1]
    neighbour_cells = [read_neighbour_cells(entries.get(key, EMPTY_INDEX_ENTRY), 5) for key in keys[:20].tolist()]
    links = defaultdict(dict)
    for key, count, cells in zip(keys, counts, neighbour_cells, strict=False):
        neighbours, weights = parse_member_cells(cells)
        for neighbour, weight in zip(neighbours, weights, strict=True):
            links[neighbour][key] = count * weight / weights.sum()
    expected = {
        (neighbour, key): weight / sum(postings.values()) ** 0.5
        for neighbour, postings in links.items()
        for key, weight in postings.items()
    }

    index = TrendingIndex.from_neighbour_cells(keys, counts, neighbour_cells)

    neighbours = np.repeat(index.neighbour_keys, np.diff(index.offsets))
    pairs = zip(neighbours, index.trending_keys[index.posting_items], strict=True)
    assert dict(zip(pairs, index.posting_weights, strict=True)) == pytest.approx(expected, rel=1e-5)
    assert index.neighbour_keys.tolist() == sorted(links)
    assert index.coverage == pytest.approx(counts[:20].sum() / counts.sum())


def test_empty_trending_index_has_the_types_of_a_full_one():
    """The warm-up compiles the kernel for the empty index, so another type would be compiled during a request."""
    entry = build_item_index(build_sessions("ab"))[get_item_key("a")]
    index = TrendingIndex.from_neighbour_cells(get_item_keys("a"), np.array([1]), [read_neighbour_cells(entry, 1)])
    assert numba.typeof(index) == numba.typeof(EMPTY_TRENDING_INDEX)
