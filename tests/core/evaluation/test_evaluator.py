import csv
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.metrics import ndcg_score, roc_auc_score

import agcn
from agcn.testing.service_process import END, update_config
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.evaluation import cases
from agcn_core.evaluation.bootstrap import compute_estimate
from agcn_core.evaluation.evaluator import evaluate
from agcn_core.evaluation.holdout import TrainingCoverage
from agcn_core.evaluation.metrics import MetricCalculator
from agcn_core.evaluation.results import Evaluation
from agcn_core.evaluation.text_report import format_evaluation
from agcn_core.graph.batches import Pairs
from agcn_core.graph.encoding import encode_categories, hash_node_ids
from agcn_core.model.directory import read_manifest
from agcn_core.scorers.batch_scoring import score_pairs
from agcn_core.scorers.factory import HEURISTIC_NAMES, build_sampler_spec, open_scorer
from agcn_core.scorers.path_tracer import PathTracer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import DAY
from support.synthetic_evaluation import build_synthetic_evaluation

TRAINED_UNTIL = END - 3 * DAY  # The shop's models were trained before it.
NO_PAIR_HASHES = np.empty(0, np.int64)


@pytest.fixture(autouse=True)
def limit_cases(monkeypatch):
    monkeypatch.setattr(cases, "MAX_CASES", 150)


def build_case_pairs(label, case=True, source=None):
    """Pairs with a case, and by default a source, for each row of `label`."""
    case_indices = np.repeat(np.arange(len(label)), label.shape[1])
    return Pairs(
        source=case_indices if source is None else source,
        target=np.arange(label.size),
        at=None,
        context=np.zeros((label.size, 0), np.int32),
        label=label.ravel(),
        case=case_indices if case else None,
    )


def compute_estimates(pairs, scores):
    calculator = MetricCalculator(pairs, np.random.default_rng(0))
    [actual] = calculator.compute_metrics(scores.ravel(), [np.ones(scores.size, bool)])
    return {metric: compute_estimate(samples) for metric, samples in actual.items()}


@pytest.mark.parametrize("case", [True, False])
def test_metrics_give_ties_their_average_rank_in_any_row_order(case):
    rng = np.random.default_rng(0)
    label = np.eye(30, dtype=bool)[rng.integers(30, size=80)]
    scores = rng.integers(6, size=(80, 30)).astype(float)
    order = rng.permutation(label.size)
    ranks = rankdata(-scores, axis=1)[label]
    actual = compute_estimates(build_case_pairs(label, case).take_rows(order), scores.ravel()[order])
    assert actual["auc"].value == pytest.approx(roc_auc_score(label.ravel(), scores.ravel()))
    assert actual["mrr"].value == pytest.approx(np.mean(1 / ranks))
    assert actual["hit_rate"].value == pytest.approx(np.mean(ranks <= 10))


def test_metrics_match_scikit_learn_and_skip_single_class_cases():
    rng = np.random.default_rng(1)
    label = rng.random((60, 25)) < rng.choice([0, 0.2, 0.7, 1], (60, 1))
    scores = rng.random((60, 25))
    mixed = label.any(axis=1) & ~label.all(axis=1)
    actual = compute_estimates(build_case_pairs(label), scores)
    best = np.where(label, rankdata(-scores, axis=1), np.inf).min(axis=1)
    assert actual["ndcg"].value == pytest.approx(ndcg_score(label[mixed], scores[mixed], k=10))
    assert actual["mrr"].value == pytest.approx(np.mean(1 / best[mixed]))


def test_auc_interval_matches_resampling_of_sources():
    rng = np.random.default_rng(2)
    label = rng.random((100, 12)) < rng.random((100, 1))
    scores = label + rng.normal(size=(100, 1)) + rng.normal(0, 0.3, label.shape)
    resampled = [
        roc_auc_score(label[rows].ravel(), scores[rows].ravel()) for rows in rng.integers(100, size=(300, 100))
    ]
    actual = compute_estimates(build_case_pairs(label), scores)["auc"]
    assert [actual.low, actual.high] == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.012)


def test_repeated_cases_do_not_narrow_intervals():
    rng = np.random.default_rng(3)
    label = np.eye(20, dtype=bool)[rng.integers(20, size=50)]
    scores = rng.random((50, 20))
    once = compute_estimates(build_case_pairs(label), scores)
    repeated = compute_estimates(
        build_case_pairs(np.tile(label, (9, 1)), source=np.tile(build_case_pairs(label).source, 9)),
        np.tile(scores, (9, 1)),
    )
    for metric, actual in once.items():
        assert repeated[metric].model_dump() == pytest.approx(actual.model_dump())


def test_interval_has_about_95_percent_coverage():
    rng = np.random.default_rng(4)
    label = np.tile(np.arange(4) == 0, (150, 1))
    actual = [compute_estimates(build_case_pairs(label), rng.random(label.shape)) for _ in range(100)]
    for metric, truth in {"auc": 0.5, "mrr": np.mean(1 / np.arange(1, 5))}.items():
        assert 88 <= sum(estimates[metric].low <= truth <= estimates[metric].high for estimates in actual) < 100


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    return build_synthetic_evaluation(tmp_path_factory.mktemp("synthetic"))


def test_evaluate_splits_results_by_path_count(synthetic):
    assert {name: subset.pairs for name, subset in synthetic.by_paths.items()} == {
        "0": 40,
        "1": 240,
        "2 to 3": 40,
        "4 or more": 30,
    }
    assert [result.metrics["auc"].value for result in synthetic.by_paths["1"].results[:2]] == [0.5, 1]


def test_evaluate_pairs_baseline_and_lists_each_heuristic_once(synthetic):
    subject, baseline, *others = synthetic.overall.results
    assert baseline.scorer == "baseline"
    assert sorted(result.scorer for result in [subject, *others]) == sorted(HEURISTIC_NAMES)
    assert baseline.lead["auc"].value == pytest.approx(subject.metrics["auc"].value - 1)
    assert baseline.lead["auc"].high < 0
    # Adamic-Adar orders these pairs as the subject does, so the paired interval has no width, unlike its own.
    [adamic_adar] = [result for result in others if result.scorer == "adamic-adar"]
    assert (
        adamic_adar.lead["auc"].low
        == adamic_adar.lead["auc"].high
        == 0
        < adamic_adar.metrics["auc"].high - adamic_adar.metrics["auc"].low
    )


def test_single_path_analysis_reveals_deciding_attribute(synthetic):
    assert {rate.shared: (rate.pairs, rate.rate.value) for rate in synthetic.one_path.link_rates} == {
        "same mood": (120, 1),
        "same stars": (120, 1),
        "same day": (80, 0.5),
        "nothing shared": (80, 0),
        "all": (240, 0.5),
    }
    mood, stars = synthetic.one_path.heat_maps
    assert (mood.values, stars.values) == (["glad", "sad"], ["0", "1"])
    assert mood.pairs == stars.pairs == [[60, 60], [60, 60]]
    assert mood.positives == stars.positives == [[60, 0], [0, 60]]


def test_evaluation_formats_as_text_and_round_trips_json(synthetic):
    text = format_evaluation(synthetic)
    assert "baseline            1.000 ±0.000" in text
    assert "MRR" not in text  # No source has a list to rank.
    assert Evaluation.model_validate_json(synthetic.model_dump_json()) == synthetic


def run_evaluation(directory, scenario="feed", pairs=None, model=None):
    config = load_config(directory / "agcn.yaml")
    scorers = {"subject": open_scorer(config, config.get_scenario(scenario), model)}
    return evaluate(config, scenario, read_graph(config), scorers, pairs)


def sample_pairs(directory, scenario="feed", until=TRAINED_UNTIL):
    config = load_config(directory / "agcn.yaml")
    coverage = TrainingCoverage(until, NO_PAIR_HASHES)
    rng = np.random.default_rng(0)
    pairs, _ = cases.sample_cases(config, config.get_scenario(scenario), read_graph(config), coverage, rng)
    return pairs


def read_clicks(directory):
    with (directory / "clicks.csv").open() as file:
        return [
            (
                *hash_node_ids("user", [row["user"]]),
                *hash_node_ids("item", [row["item"]]),
                parse_time(row["time"]),
                row["query"],
            )
            for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize("scenario", ["feed", "similar"])
def test_evaluate_ranks_trained_model_above_popularity(trained_shop, scenario):
    actual = run_evaluation(trained_shop, scenario)
    [popularity] = [result for result in actual.overall.results if result.scorer == "popularity"]
    assert popularity.lead["mrr"].low > 0
    assert actual.curve
    assert actual.overall.cases == sum(subset.cases for subset in actual.by_paths.values()) == 150


@pytest.mark.parametrize("exclude_seen", [True, False, ["click"]])
def test_sample_cases_returns_trending_list_before_held_out_click(shop, exclude_seen):
    update_config(shop, scenarios={"feed": {"exclude_seen": exclude_seen}})
    pairs = sample_pairs(shop)
    log = read_clicks(shop)
    users, items, times, queries = map(np.array, zip(*log, strict=True))
    for case in range(0, 150, 5):
        case_pairs = pairs.take_rows(np.flatnonzero(pairs.case == case))
        user, at = case_pairs.source[0], case_pairs.at[0]
        [positive] = case_pairs.target[case_pairs.label]
        [query] = queries[(users == user) & (items == positive) & (times == at)]
        seen = items[(users == user) & (times < at)] if exclude_seen else []
        counts = dict(zip(*np.unique(items[(times < at) & ~np.isin(items, seen)], return_counts=True), strict=True))
        assert at > TRAINED_UNTIL
        assert len(set(case_pairs.target)) == cases.LIST_SIZE
        assert [counts[item] for item in case_pairs.target] == sorted(counts.values(), reverse=True)[: cases.LIST_SIZE]
        assert case_pairs.context[0].tolist() == [
            0,
            *encode_categories([query]),
            0,
        ]  # Device and session are not context.


def test_sample_cases_excludes_source_item(trained_shop):
    pairs = sample_pairs(trained_shop, "similar")
    assert not np.any(pairs.source == pairs.target)


def test_sample_cases_without_model_uses_newest_clicks(trained_shop):
    assert sample_pairs(trained_shop, until=None).at.min() >= np.quantile(
        [click[2] for click in read_clicks(trained_shop)], 0.79
    )


def test_evaluate_excludes_pairs_from_training_period(trained_shop):
    pairs = sample_pairs(trained_shop, until=TRAINED_UNTIL - 3 * DAY)
    early = pairs.at <= read_manifest(trained_shop / "models/feed").trained_until
    actual = run_evaluation(trained_shop, pairs=pairs)
    assert 0 < actual.overall.pairs == np.sum(~early) < len(early)
    assert actual.notes[0] == f"Left out {early.sum():,} of the {len(early):,} pairs as training data."
    with pytest.raises(AgcnError, match=r"All .* pairs are the model's training data.* --until"):
        run_evaluation(trained_shop, pairs=pairs.take_rows(np.flatnonzero(early)))


def test_evaluate_on_fully_trained_log_suggests_until(shop):
    header, *rows = (shop / "clicks.csv").read_text().splitlines()
    trained_until = read_manifest(shop / "models/feed").trained_until
    (shop / "clicks.csv").write_text(
        "\n".join([header, *(row for row in rows if parse_time(row[:24]) <= trained_until)])
    )
    with pytest.raises(AgcnError, match=r"trained on every link.* --until"):
        run_evaluation(shop)


@pytest.mark.usefixtures("quick_export")
def test_evaluate_without_timestamps_excludes_trained_pairs(shop):
    update_config(shop, edges={"click": {"time": None}}, scenarios={"feed": {"training": {"samples": 100}}})
    full_log = (shop / "clicks.csv").read_text()
    (shop / "clicks.csv").write_text("\n".join(full_log.splitlines()[:2001]))
    agcn.train("feed", config=shop / "agcn.yaml")
    with pytest.raises(AgcnError, match=r"trained on every link.* --pairs"):
        run_evaluation(shop)
    (shop / "clicks.csv").write_text(full_log)
    trained = {click[:2] for click in read_clicks(shop)[:2000]}
    pairs = sample_pairs(shop, until=None)
    is_held_out = [pair not in trained for pair in zip(pairs.source, pairs.target, strict=True)]
    assert run_evaluation(shop, pairs=pairs).overall.pairs == sum(is_held_out) < len(is_held_out)
    assert run_evaluation(shop).overall.cases == 150
    (shop / "models/feed/versions/2/trained_pairs.npy").unlink()
    with pytest.raises(AgcnError, match=r"trained_pairs\.npy is missing"):
        run_evaluation(shop)
    with pytest.raises(AgcnError, match="gives the label away"):
        run_evaluation(shop, "similar", model="jaccard")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pairs: pairs._replace(label=None), 'needs a "label" column'),
        (lambda pairs: pairs._replace(at=None), 'need an "at" column'),
        (lambda pairs: pairs.take_rows(np.flatnonzero(pairs.label)), "both classes, and no test pair has the label 0"),
        (lambda pairs: pairs.take_rows(np.flatnonzero(~pairs.label)), "both classes, and no test pair has the label 1"),
        (lambda pairs: pairs.take_rows(np.flatnonzero(pairs.case < 2)), "at least 5 sources"),
    ],
)
def test_evaluate_rejects_invalid_pairs(trained_shop, change, message):
    with pytest.raises(AgcnError, match=message):
        run_evaluation(trained_shop, pairs=change(sample_pairs(trained_shop)))


def test_evaluate_without_matching_edge_type_suggests_pairs(trained_shop):
    with pytest.raises(AgcnError, match="--pairs"):
        run_evaluation(trained_shop, "friends")


def test_evaluate_works_without_train_extra(trained_shop):
    blocked = "import sys; sys.modules |= dict.fromkeys(['torch', 'scipy', 'sklearn', 'matplotlib', 'jinja2'])"
    code = f"{blocked}; import agcn; print(agcn.evaluate('feed').overall.results[0].scorer)"
    result = subprocess.run([sys.executable, "-c", code], cwd=trained_shop, capture_output=True, text=True)
    assert result.stdout.startswith("feed@"), result.stderr


def test_single_path_analysis_skips_pairs_of_one_class(trained_shop):
    pairs = sample_pairs(trained_shop)
    config = load_config(trained_shop / "agcn.yaml")
    tracer = PathTracer(build_sampler_spec(config, config.get_scenario("feed")), 0)
    path_counts = score_pairs(tracer, read_graph(config), pairs)
    label = pairs.label & (path_counts != 1)
    actual = run_evaluation(trained_shop, pairs=pairs._replace(label=label)).one_path
    assert actual.pairs > 0
    assert (actual.positives, actual.link_rates, actual.heat_maps) == (0, [], [])
