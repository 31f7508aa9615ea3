import itertools
import random
from collections import Counter, defaultdict

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from agcn_core.config.root import TriangleSettings
from agcn_core.errors import AgcnError
from agcn_core.item_index import ragged_array
from agcn_core.item_index.cooccurrence import MAX_BASKET_DISTANCE
from agcn_core.item_index.serialization import (
    CATALOGUE_PAGE_SIZE,
    CELL_BYTES,
    EMPTY_INDEX_ENTRY,
    IndexCells,
    get_catalogue_page_key,
    read_member_keys,
    read_triangles,
    validate_index_entry,
)
from support.sequences import build_item_index, build_sessions, get_item_key, get_item_keys

UNPRUNED_SETTINGS = {"neighbours": 16, "keep": 560}  # More than 16 items can have.


def get_neighbour_weights(entries, item):
    cells = IndexCells.from_entries([entries.get(get_item_key(item), EMPTY_INDEX_ENTRY)])
    return dict(cells.members[2 : 2 + cells.headers[0]["neighbours"]].tolist())


def build_reference_graph(events, window):
    """Slide the window over every order that the ties allow, and take the mean."""
    baskets = defaultdict(lambda: defaultdict(list))
    weights = Counter()
    for index, (user, item, time) in enumerate(events):
        baskets[user][index if time is None else time].append(get_item_key(item))
    for user_baskets in baskets.values():
        orders = list(itertools.product(*(itertools.permutations(user_baskets[time]) for time in sorted(user_baskets))))
        for order in orders:
            for (i, a), (j, b) in itertools.combinations(enumerate(itertools.chain(*order)), 2):
                if j - i < window and a != b:
                    weights[min(a, b), max(a, b)] += 1 / len(orders)
    return nx.Graph((a, b, {"weight": weight}) for (a, b), weight in weights.items())


def assert_same_weights(entries, graph, items):
    for item in items:
        neighbours = graph.adj.get(get_item_key(item), {})
        assert get_neighbour_weights(entries, item) == pytest.approx(
            {other: edge["weight"] for other, edge in neighbours.items()}
        )


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=7),
    st.integers(2, 5),
)
def test_cooccurrence_weight_is_mean_over_orders_of_tied_events(events, window):
    assert_same_weights(build_item_index(events, window=window), build_reference_graph(events, window), range(6))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 7), st.none()), min_size=1, max_size=30))
def test_cooccurrence_uses_file_order_without_timestamps(events):
    assert_same_weights(build_item_index(events), build_reference_graph(events, 3), range(8))


@given(st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=5), min_size=1, max_size=14), st.integers(2, 4))
def test_unpruned_triangles_match_brute_force(sequences, window):
    events = build_sessions(*sequences)
    entries = build_item_index(events, window=window, orders=4, **UNPRUNED_SETTINGS)
    graph = build_reference_graph(events, window)
    cliques = [frozenset(clique) for clique in nx.enumerate_all_cliques(graph) if len(clique) == 3]
    for item in graph:
        hops = nx.single_source_shortest_path_length(graph, item)
        orders = {clique: min(hops.get(corner, 99) for corner in clique) for clique in cliques}
        actual = Counter(
            (frozenset(triangle.corners), triangle.order)
            for triangle in read_triangles(validate_index_entry(entries[item]))
        )
        assert actual == Counter((clique, order) for clique, order in orders.items() if order < 4)


def test_triangle_score_combines_edge_and_path_weights():
    entries = build_item_index(build_sessions(*["ab"] * 2, *["bc"] * 4, *["ac"] * 4, *["cv"] * 6))
    [own_triangle] = read_triangles(entries[get_item_key("a")])
    [adjacent_triangle] = read_triangles(entries[get_item_key("v")])
    assert (own_triangle.corners[0], own_triangle.order) == (get_item_key("a"), 0)
    assert own_triangle.score == pytest.approx(3 / (1 / 2 + 1 / 4 + 1 / 4))
    assert (adjacent_triangle.order, adjacent_triangle.score) == (1, pytest.approx(2 / (1 / 3 + 1 / (6 / 3))))


def test_triangle_selection_prefers_new_corners_to_overlap():
    entry = build_item_index(build_sessions(*["vab"] * 9, *["vac"] * 8, *["vxy"] * 5), keep=2)[get_item_key("v")]
    kept = [set(triangle.corners) for triangle in read_triangles(entry) if triangle.order == 0]
    assert kept == [set(get_item_keys("vab")), set(get_item_keys("vxy"))]


def test_pruning_keeps_highest_weighted_neighbours():
    events = build_sessions(*(["hub", other] for other in range(1, 9) for _ in range(other)))
    weights = get_neighbour_weights(build_item_index(events, neighbours=3), "hub")
    assert list(weights.items()) == [(get_item_key(n), n) for n in (8, 7, 6)]
    assert list(get_neighbour_weights(build_item_index(events, min_weight=7), "hub").values()) == [8, 7]


def test_build_entries_is_independent_of_row_order_and_chunk_size(monkeypatch):
    rng = random.Random(0)
    events = [(0, item, 5) for item in range(4 * MAX_BASKET_DISTANCE)]
    events += [(rng.randrange(60), int(rng.paretovariate(0.5)) % 700, rng.randrange(8)) for _ in range(2000)]
    entries = build_item_index(events)
    monkeypatch.setattr(ragged_array, "_MAX_CHUNK_CELLS", 300)
    assert build_item_index(rng.sample(events, len(events))) == entries
    assert all(
        read_triangles(validate_index_entry(entries[get_item_key(item)])) for item in range(4 * MAX_BASKET_DISTANCE)
    )


def test_build_entries_bounds_size_for_hub_and_large_basket():
    count, settings = 8000, TriangleSettings()
    events = build_sessions(*(["hub", n, n + 1] for n in range(count))) + [("bot", n, 0) for n in range(count)]
    entries = build_item_index(events)
    assert len(get_neighbour_weights(entries, "hub")) == settings.neighbours
    max_cells = 2 + settings.neighbours + 4 * settings.orders * settings.keep
    assert max(len(entries[key]) for key in get_item_keys(["hub", *range(count)]).tolist()) <= CELL_BYTES * max_cells


def test_catalogue_lists_all_items_by_descending_frequency():
    entries = build_item_index(build_sessions(range(CATALOGUE_PAGE_SIZE + 3), [7, 9, 7]))
    pages = [entries[get_catalogue_page_key("item", page_number)] for page_number in range(2)]
    catalogue_keys = [key for page in pages for key in read_member_keys(page).tolist()]
    assert catalogue_keys[:2] == get_item_keys([7, 9]).tolist()
    assert sorted(catalogue_keys) == sorted(get_item_keys(range(CATALOGUE_PAGE_SIZE + 3)))


@pytest.mark.parametrize(
    ("corrupt_entry", "message"),
    [
        (lambda entry: b"\2" + entry[1:], "format 2"),
        (lambda entry: entry[:-CELL_BYTES], "damaged"),
        (lambda entry: entry[:-1], "damaged"),
        (lambda entry: entry[:-CELL_BYTES] + b"\xff" * CELL_BYTES, "damaged"),
    ],
)
def test_validate_index_entry_rejects_other_format_and_corruption(corrupt_entry, message):
    with pytest.raises(AgcnError, match=message):
        validate_index_entry(corrupt_entry(build_item_index(build_sessions("abc"))[get_item_key("a")]))


def test_triangle_settings_reject_window_below_two():
    with pytest.raises(ValidationError, match="window"):
        TriangleSettings(window=1)
