from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import growthbook
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from agcn_core.config.experiments import Experiment
from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError, FieldError
from agcn_core.experiments.assignment import BucketAssigner
from agcn_service.experiments.routing import BucketRouter

USERS = [str(number) for number in range(10_000)]


def build_experiment(weights=None, **overrides):
    buckets = {name: {"model": name, "weight": weight} for name, weight in (weights or {"a": 0.5, "b": 0.5}).items()}
    return {"scenario": "feed", "buckets": buckets} | overrides


def assign_all_users(name, **settings):
    assigner = BucketAssigner(name, Experiment.model_validate(build_experiment(**settings)))
    return [assigner.assign_bucket(user) for user in USERS]


def build_config(**experiments):
    endpoints = {"source": {"type": "user", "column": "u"}, "target": {"type": "item", "column": "i"}}
    data = {"edges": {"click": {"file": "c.csv", **endpoints}}, "scenarios": {"feed": {"task": "u2i", "model": "own"}}}
    return parse_config(data | {"experiments": experiments}, Path("agcn.yaml"))


def build_router(**experiments):
    return BucketRouter(build_config(**experiments), lambda scenario, model: SimpleNamespace(name=model))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    user=st.text(min_size=1),
    seed=st.none() | st.text(min_size=1, max_size=20),
    coverage=st.sampled_from([0.1, 0.7, 1]),
    users=st.sampled_from([(0, 1), (0.2, 0.9)]),
)
def test_assign_bucket_matches_growthbook(user, seed, coverage, users):
    settings = build_experiment(
        {"b": 0.1, "now": 0.6, "a": 0.3}, control="now", seed=seed, coverage=coverage, users=users
    )
    reference = growthbook.Experiment(
        key="trial",
        variations=["now", "a", "b"],
        weights=[0.6, 0.3, 0.1],
        coverage=coverage,
        seed=seed,
        hashVersion=2,
        filters=[{"seed": "users:feed", "ranges": [users], "hashVersion": 2}],
    )
    result = growthbook.GrowthBook(attributes={"id": user}).run(reference)
    actual = BucketAssigner("trial", Experiment.model_validate(settings)).assign_bucket(user)
    assert actual == (result.value if result.inExperiment else None)


def test_control_defaults_to_bucket_named_control_then_first_by_name():
    assert [*Experiment.model_validate(build_experiment({"z": 0.2, "control": 0.4, "a": 0.4})).weights] == [
        "control",
        "a",
        "z",
    ]
    assert [*Experiment.model_validate(build_experiment({"z": 0.5, "a": 0.5})).weights] == ["a", "z"]


def test_assign_bucket_is_independent_across_experiments():
    pairs = Counter(zip(assign_all_users("trial-1"), assign_all_users("trial-2"), strict=True))
    assert chi2_contingency([[pairs[one, other] for other in "ab"] for one in "ab"]).pvalue > 0.01


def test_raising_coverage_adds_users_and_reassigns_none():
    low_coverage = assign_all_users("trial", coverage=0.1)
    high_coverage = assign_all_users("trial", coverage=0.6)
    assert all(before in (None, after) for before, after in zip(low_coverage, high_coverage, strict=True))
    assert 1 - high_coverage.count(None) / len(USERS) == pytest.approx(0.6, abs=0.02)


def test_router_splits_scenario_between_disjoint_user_ranges():
    router = build_router(one=build_experiment(users=[0, 0.3]), two=build_experiment(users=[0.3, 1]))
    assignments = [router.assign_bucket("feed", user, None) for user in USERS]
    shares = {
        key: count / len(USERS)
        for key, count in Counter((assignment.experiment, assignment.bucket) for assignment in assignments).items()
    }
    expected = {("one", "a"): 0.15, ("one", "b"): 0.15, ("two", "a"): 0.35, ("two", "b"): 0.35}
    assert shares == pytest.approx(expected, abs=0.02)
    assert [router.assign_bucket("feed", user, "a").experiment for user in USERS] == [
        assignment.experiment for assignment in assignments
    ]


@pytest.mark.parametrize(
    ("experiments", "cause"),
    [
        ({"x": build_experiment({"a": 0.5, "b": 0.4})}, "experiments.x: the weights of the buckets sum to 0.9"),
        (
            {"x": build_experiment(), "y": build_experiment(coverage=0.1)},
            'x and y claim the same users of the scenario "feed"',
        ),
        ({"x": build_experiment(users=[0, 0.6]), "y": build_experiment(users=[0.5, 1])}, "claim the same users"),
        ({"x": build_experiment(users=[0.5, 0.5])}, "ascending range"),
        ({"x": build_experiment(control="c")}, 'the control "c" is not a bucket'),
        ({"x": build_experiment(scenario="mail")}, 'no scenario "mail"'),
        ({"x": build_experiment(goal="buy")}, 'no edge type "buy"'),
        ({"x": build_experiment({"a": 1, "b": None})}, 'buckets.b: give the bucket a "weight"'),
        (
            {"x": build_experiment(buckets={"a": {"model": "m", "weight": 1, "shadow": True}})},
            "a shadow bucket has no weight",
        ),
        ({"x": build_experiment({'a"}': 1})}, "a name has at most"),
    ],
)
def test_parse_config_rejects_invalid_experiment(experiments, cause):
    with pytest.raises(AgcnError, match=cause):
        build_config(**experiments)


def test_router_names_bucket_of_unusable_model():
    def open_scorer(scenario, model):
        if model == "b":
            raise AgcnError("b is a model for i2i.")

    with pytest.raises(AgcnError, match=r"experiments\.x\.buckets\.b: b is a model for i2i"):
        BucketRouter(build_config(x=build_experiment()), open_scorer)


def test_router_excludes_request_without_user():
    assignment = build_router(x=build_experiment()).assign_bucket("feed", None, None)
    assert (assignment.scorer.name, assignment.experiment, assignment.bucket) == ("own", None, None)


def test_router_applies_overrides_of_forced_bucket():
    buckets = {"a": {"model": "a", "weight": 1}, "b": {"model": "b", "weight": 0, "budget_ms": 7, "diversity": 0.5}}
    router = build_router(x=build_experiment(buckets=buckets))
    forced = router.assign_bucket("feed", "u", "b")
    randomised = router.assign_bucket("feed", "u", None)
    assert (forced.scorer.name, forced.budget_ms, forced.diversity, forced.forced) == ("b", 7, 0.5, True)
    assert (randomised.scorer.name, randomised.budget_ms, randomised.diversity, randomised.forced) == (
        "a",
        50,
        None,
        False,
    )


def test_router_samples_shadow_and_never_assigns_it():
    buckets = {"a": {"model": "a", "weight": 1}, "next": {"model": "next", "shadow": True, "sample": 0.25}}
    router = build_router(x=build_experiment(buckets=buckets))
    assert {router.assign_bucket("feed", user, None).bucket for user in USERS} == {"a"}
    assert sum(len(router.sample_shadows("feed")) for _ in USERS) / len(USERS) == pytest.approx(0.25, abs=0.03)
    with pytest.raises(FieldError, match=r"bucket: must be one of a$"):
        router.assign_bucket("feed", "u", "next")
