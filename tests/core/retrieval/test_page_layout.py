from collections import Counter

import numpy as np

from agcn_core.retrieval.page_layout import ValueLimit, lay_out_page


def test_page_has_pins_then_evenly_spread_new_items_and_names_the_rules():
    sellers = ValueLimit("max_per.seller", 1, {0: [7], 1: [7]})
    page = lay_out_page(range(20), 8, {15: 0, 16: 30}, [sellers], [19, 18, 17], 2)
    assert page.candidates == [15, 0, 19, 2, 3, 4, 18, 5]
    limited = {index: ["max_per.seller"] for index in (2, 3, 4, 5)}
    assert page.rules == {15: ["pin"], 19: ["explore"], 18: ["explore"]} | limited


def test_random_pages_keep_every_rule():
    rng = np.random.default_rng(0)
    for _ in range(500):
        count, size, max_count = (int(number) for number in rng.integers([3, 1, 1], [30, 15, 4]))
        order = rng.permutation(count).tolist()
        codes = {index: rng.choice(6, rng.integers(3), replace=False).tolist() for index in order}
        pins = dict(
            zip(rng.choice(count, 2, replace=False).tolist(), rng.choice(16, 2, replace=False).tolist(), strict=True)
        )
        page, rules = lay_out_page(order, size, pins, [ValueLimit("limit", max_count, codes)], order[-3:], 2)
        pinned = [index for index, rank in pins.items() if rank < size]
        assert len(set(page)) == len(page) <= size and set(pinned) <= set(page)
        assert all(page[pins[index]] == index for index in pinned if len(page) == size)
        counts, pinned_counts = (Counter(code for index in part for code in codes[index]) for part in (page, pinned))
        assert all(counts[code] <= max(max_count, pinned_counts[code]) for code in counts)
        if len(page) < size:  # Only a limit may leave a place empty.
            assert all(any(counts[code] >= max_count for code in codes[index]) for index in set(order) - set(page))
        others = [index for index in page if index not in pins and rules.get(index) != ["explore"]]
        assert others == [index for index in order if index in others]
