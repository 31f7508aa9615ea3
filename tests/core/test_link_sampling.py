"""Positives from a log, their grouping into cases, and the sampling probabilities of their negatives."""

import numpy as np
import pytest

from agcn.testing.service_process import END
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.link_sampling import MASKED_LOG_Q, LinkSampler
from agcn_core.tables.graph_reader import read_graph
from agcn_core.timestamps import DAY, HOUR, MINUTE
from support.training_config import build_config


def build_link_sampler(directory, rows, task, walk_share=0, **options):
    columns = dict(zip(("user", "item", "time", "query", "stars"), zip(*rows, strict=True), strict=False))
    config = build_config(directory, columns, task, **options)
    return LinkSampler(config, config.scenarios["s"], read_graph(config), np.random.default_rng(0), walk_share)


def test_i2i_source_is_same_basket_or_previous_item(tmp_path):
    rows = [
        ("u", "a", END),
        ("u", "b", END),
        ("u", "c", END + DAY),
        ("u", "d", END + DAY + MINUTE),
        ("v", "e", END + DAY + 2 * MINUTE),
    ]
    link_sampler = build_link_sampler(tmp_path, rows, "i2i")
    names = dict(zip(hash_node_ids("item", "abcde").tolist(), "abcde", strict=True))
    events = link_sampler.usable_events
    positives = zip(link_sampler.get_sources(events).tolist(), link_sampler.get_targets(events).tolist(), strict=True)
    assert {names[source] + names[target] for source, target in positives} == {"ab", "ba", "cd"}


def test_sample_negatives_masks_seen_items_for_i2i(tmp_path):
    link_sampler = build_link_sampler(tmp_path, [("u", "a", END), ("v", "c", END), ("u", "b", END + MINUTE)], "i2i")
    cases = link_sampler.sample_negatives(link_sampler.usable_events, 200, np.random.default_rng(0))
    np.testing.assert_array_equal(cases.log_q == MASKED_LOG_Q, cases.pairs.target == hash_node_ids("item", "a")[0])


def test_sample_negatives_frequencies_match_log_q(tmp_path):
    rows = [("u", item, END + n * HOUR) for n, item in enumerate("aaaaaabbcaz")]
    link_sampler = build_link_sampler(tmp_path, rows, "u2i")
    negative_count = 100_000
    assert len(link_sampler.usable_events) == len(rows)  # Repeats are samples too.
    cases = link_sampler.sample_negatives(np.array([9]), negative_count, np.random.default_rng(0))
    targets, first_indices, counts = np.unique(cases.pairs.target[1:], return_index=True, return_counts=True)
    assert len(targets) == 4  # With "z", which has no edge yet.
    np.testing.assert_allclose(counts, np.exp(cases.log_q[1:][first_indices]), rtol=0.05)


def test_sample_negatives_masks_attributes_outside_context(tmp_path):
    rows = [("u", "a", END, "red", 5), ("u", "b", END + HOUR, "blue", 4)]
    link_sampler = build_link_sampler(
        tmp_path, rows, "u2i", attributes={"query": "category", "stars": "number"}, context=["query"]
    )
    query, stars = link_sampler.sample_negatives(
        link_sampler.usable_events, 3, np.random.default_rng(0)
    ).pairs.context.T
    assert query.all() and not stars.any()


@pytest.mark.parametrize("task", ["u2i", "i2i"])
def test_walk_negatives_follow_earlier_edges_and_match_log_q(tmp_path, task):
    earlier_rows = [("v", "a"), ("v", "b"), ("w", "c"), ("u", "a")]
    rows = [(*row, END + n * MINUTE) for n, row in enumerate([*earlier_rows, ("u", "d"), ("v", "e")])]
    link_sampler = build_link_sampler(tmp_path, rows, task, walk_share=0.5)
    cases = link_sampler.sample_negatives(np.array([4]), 50_000, np.random.default_rng(0))
    keys = hash_node_ids("item", "bcde")
    b_count, c_count, d_count, e_count = counts = (cases.pairs.target[1:] == keys[:, None]).sum(axis=1)
    log_q = [cases.log_q[cases.pairs.target == key][0] for key in keys]
    np.testing.assert_allclose(counts, np.exp(log_q), rtol=0.12)
    assert b_count - c_count == pytest.approx(25_000, rel=0.03)  # Only "b" is reached by a walk.
    assert max(d_count, e_count) < c_count / 5


def test_basket_shares_negatives_unless_its_context_differs(tmp_path):
    rows = [("u", item, END, "red") for item in "abcde"] + [
        ("v", "a", END + HOUR, "red"),
        ("v", "b", END + HOUR, "blue"),
    ]
    link_sampler = build_link_sampler(tmp_path, rows, "u2i", attributes={"query": "category"}, context=["query"])
    first_events, sizes = link_sampler.group_into_cases(3)
    assert (first_events.tolist(), sizes.tolist()) == ([0, 3, 5, 6], [3, 2, 1, 1])
    cases = link_sampler.sample_negatives(first_events, 4, np.random.default_rng(0), sizes)
    pairs = cases.pairs
    assert sorted(pairs.target[pairs.label]) == sorted(hash_node_ids("item", "abcdeab"))
    assert np.bincount(pairs.case, pairs.label).tolist() == sizes.tolist()
    assert np.bincount(pairs.case, ~pairs.label).tolist() == [4] * 4
    # No edge precedes the first basket, so its 4 negatives are uniform over 5 items, and are shared by 3 positives.
    np.testing.assert_allclose(cases.log_q[pairs.case == 0], np.log(4 / 5 / 3))
