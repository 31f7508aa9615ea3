"""Seeded simulations of experiments whose results are read every day."""

import numpy as np
import pytest

from agcn_core.experiments.statistics import (
    ALARM_ALPHA,
    RatioSums,
    compute_lift,
    compute_sample_ratio_p_value,
    compute_value_lift,
)

DAYS = 20


def simulate_daily_sums(rng, users, true_lift=0.0, pareto_shape=1.2):
    """Return each day's cumulative sums, for returning users with Pareto activity and individual click rates."""
    activity = 0.1 * (1 + rng.pareto(pareto_shape, users))
    requests = rng.poisson(activity, (DAYS, users))
    clicks = rng.binomial(10 * requests, rng.beta(1, 19, users) * (1 + true_lift))
    x = 10.0 * requests.cumsum(axis=0)
    y = 1.0 * clicks.cumsum(axis=0)
    columns = [values.sum(axis=1).tolist() for values in (x > 0, y, x, y * y, x * y, x * x)]
    return [RatioSums(*day) for day in zip(*columns, strict=True)]


def simulate_daily_lifts(rng, users, true_lift=0.0, pareto_shape=1.2):
    days = zip(
        simulate_daily_sums(rng, users, true_lift, pareto_shape),
        simulate_daily_sums(rng, users, 0, pareto_shape),
        strict=True,
    )
    return [lift for lift in (compute_lift(*day) for day in days) if lift.low is not None]


def test_compute_lift_bounds_false_positives_in_aa_runs():
    rng = np.random.default_rng(0)
    runs = [simulate_daily_lifts(rng, 1000) for _ in range(1000)]
    assert sum(map(bool, runs)) > 750  # Otherwise the test could pass without computing any interval.
    assert sum(any(day.low > 0 or day.high < 0 for day in run) for run in runs) <= 50


def test_compute_lift_detects_and_covers_true_lift():
    rng = np.random.default_rng(1)
    runs = [simulate_daily_lifts(rng, 30_000, true_lift=0.1, pareto_shape=2) for _ in range(20)]
    assert sum(run[-1].low > 0 for run in runs) >= 18
    assert sum(all(day.low < 0.1 < day.high for day in run) for run in runs) >= 19


def test_log_variance_matches_bootstrap_over_users():
    rng = np.random.default_rng(2)
    x = 10.0 * rng.geometric(0.2, 2000)
    y = rng.binomial(x.astype(int), rng.beta(1, 9, 2000))
    resamples = rng.integers(2000, size=(2000, 2000))
    expected = np.log(y[resamples].sum(axis=1) / x[resamples].sum(axis=1)).var()
    assert RatioSums(2000, y.sum(), x.sum(), y @ y, x @ y, x @ x).compute_log_variance() == pytest.approx(
        expected, rel=0.1
    )


def test_compute_lift_gives_no_interval_when_one_bot_dominates():
    humans = RatioSums(1000, 500, 10_000, 500, 5000, 100_000)
    with_bot = RatioSums(*np.add(humans, (1, 50_000, 100_000, 50_000**2, 50_000 * 100_000, 100_000**2)))
    assert compute_lift(with_bot, humans) == (pytest.approx(8.18, abs=0.01), None, None)


def test_compute_lift_without_data_returns_none():
    assert compute_lift(RatioSums(0, 0, 0, 0, 0, 0), RatioSums(5, 0, 50, 0, 0, 500)) == (None, None, None)


def simulate_alarm(rng, actual, planned):
    looks = rng.multinomial(500, actual, 100).cumsum(axis=0).tolist()
    return any(compute_sample_ratio_p_value(users, planned) < ALARM_ALPHA for users in looks)


def test_sample_ratio_alarm_tolerates_repeated_looks_and_detects_mismatch():
    rng = np.random.default_rng(3)
    assert sum(simulate_alarm(rng, [0.7, 0.2, 0.1], [0.7, 0.2, 0.1]) for _ in range(1000)) <= 3
    assert all(simulate_alarm(rng, [0.52, 0.48], [0.5, 0.5]) for _ in range(50))


def simulate_daily_revenue(rng, users, tail_index, true_lift=0.0):
    """Return each day's cumulative sums, for users who arrive evenly, and whose orders have Pareto amounts."""
    is_present = np.arange(users) % DAYS <= np.arange(DAYS)[:, None]
    has_order = is_present & (rng.random((DAYS, users)) < 0.01)
    y = np.zeros((DAYS, users))
    y[has_order] = (1 + true_lift) * 20 * (1 + rng.pareto(tail_index, has_order.sum()))
    y, count = y.cumsum(axis=0), is_present.sum(axis=1)
    columns = count, y.sum(axis=1), count, (y * y).sum(axis=1), y.sum(axis=1), count
    return [RatioSums(*day) for day in np.column_stack(columns).tolist()]


def simulate_revenue_lifts(rng, user_counts, tail_index, true_lift=0.0, compute=compute_value_lift):
    treatment = simulate_daily_revenue(rng, user_counts[0], tail_index, true_lift)
    lifts = map(compute, treatment, simulate_daily_revenue(rng, user_counts[1], tail_index))
    return [lift for lift in lifts if lift.low is not None]


@pytest.mark.parametrize("user_counts", [(2000, 2000), (400, 3600)], ids=["even", "one-tenth"])
@pytest.mark.parametrize("tail_index", [1.1, 1.5])
def test_compute_value_lift_bounds_false_positives_under_heavy_tails(user_counts, tail_index):
    rng = np.random.default_rng(4)
    runs = [simulate_revenue_lifts(rng, user_counts, tail_index) for _ in range(400)]
    assert sum(map(bool, runs)) > 240
    assert sum(any(day.low > 0 or day.high < 0 for day in run) for run in runs) <= 20


def test_compute_value_lift_detects_and_covers_true_lift():
    rng = np.random.default_rng(5)
    runs = [simulate_revenue_lifts(rng, (30_000, 30_000), 2.5, true_lift=0.2) for _ in range(20)]
    assert sum(run[-1].low > 0 for run in runs) >= 18
    assert sum(all(day.low < 0.2 < day.high for day in run) for run in runs) >= 19


@pytest.mark.parametrize("total", [0, -50])
def test_compute_value_lift_gives_no_interval_without_a_positive_total(total):
    sound, refunded = RatioSums(500, 900, 500, 9000, 900, 500), RatioSums(500, total, 500, total**2, total, 500)
    assert compute_value_lift(refunded, sound) == (pytest.approx(total / 900 - 1), None, None)
    assert compute_value_lift(sound, refunded) == (None, None, None)
