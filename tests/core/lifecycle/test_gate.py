import numpy as np
import pytest
from scipy.stats import ks_2samp

from agcn.testing.service_process import END
from agcn_core.config.loader import load_config
from agcn_core.evaluation.cases import TrendingLists
from agcn_core.evaluation.results import Comparison, Estimate, ScorerResult
from agcn_core.lifecycle.drift import compute_distance
from agcn_core.lifecycle.gate import LIVE_MODEL, MIN_AMPLE_LINKS, judge_comparison
from agcn_core.lifecycle.gate_report import read_gate_report
from agcn_core.model.directory import read_manifest
from agcn_core.tables.graph_reader import read_graph
from agcn_core.timestamps import DAY


def build_comparison(new, baseline, live=None, auc=0.8, error=0.01, sources=500):
    def build_estimate(value):
        return Estimate(value=value, low=value - error, high=value + error)

    results = [
        ScorerResult(
            scorer=name,
            metrics={"auc": build_estimate(auc), "mrr": build_estimate(mrr)},
            lead={"mrr": build_estimate(new - mrr)},
        )
        for name, mrr in {"new": new, LIVE_MODEL: live, "jaccard": 0.01, "popularity": baseline}.items()
        if mrr is not None
    ]
    return Comparison(pairs=50_000, positives=1000, sources=sources, cases=1000, results=results)


@pytest.mark.parametrize(
    ("comparison", "link_count", "expected"),
    [
        (build_comparison(0.4, 0.3, 0.4), MIN_AMPLE_LINKS, []),
        (build_comparison(0.35, 0.3, 0.4), 100, [True]),
        (build_comparison(0.35, 0.3, 0.4, error=0.06), 100, []),
        (build_comparison(0.395, 0.3, 0.4, error=0.001), 100, []),
        (build_comparison(0.2, 0.3), MIN_AMPLE_LINKS, [True]),
        (build_comparison(0.2, 0.3), MIN_AMPLE_LINKS - 1, [False]),
        (build_comparison(0.2, 0.3, 0.2), MIN_AMPLE_LINKS, [True]),
        (build_comparison(0.2, 0.3, 0.1), MIN_AMPLE_LINKS, [False]),
        (build_comparison(0.2, 0.3, auc=0.28), 100, [True, False]),
        (build_comparison(0.1, 0.3, 0.4, sources=10), 100, [False]),
    ],
    ids=[
        *("sound", "behind-live", "within-noise", "within-margin", "behind-baseline", "little-data"),
        *("as-poor-as-live", "better-than-live", "below-chance", "few-sources"),
    ],
)
def test_judge_comparison_fails_only_a_clearly_worse_model(comparison, link_count, expected):
    assert [finding.is_fatal for finding in judge_comparison(comparison, link_count)] == expected


def test_gate_tests_every_link_after_the_last_trained_one(trained_shop):
    config, rng = load_config(trained_shop / "agcn.yaml"), np.random.default_rng(0)
    lists = TrendingLists(config, config.scenarios["feed"], read_graph(config, END - 3 * DAY), rng)
    events = np.flatnonzero(lists.time > read_manifest(trained_shop / "models/feed").trained_until)
    report = read_gate_report(trained_shop / "models/feed/versions/1")
    assert (report.status, report.comparison.cases) == ("passed", len(events)) and len(events) >= 300
    for event in events[:100, None]:
        candidates, trending = lists.build_covering_list(event, rng), lists.build_list(event)
        assert len(set(candidates)) == 50 and lists.get_targets(event)[0] in candidates
        assert len(np.intersect1d(candidates, trending)) in (0, 50)


def test_compute_distance_matches_scipy_with_ties():
    rng = np.random.default_rng(0)
    for _ in range(20):
        first, second = (np.sort(rng.poisson(rng.uniform(1, 5), size)) for size in (100, 333))
        assert compute_distance(first, second) == pytest.approx(ks_2samp(first, second, method="asymp").statistic)
