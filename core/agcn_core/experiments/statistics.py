"""Lift intervals and the sample-ratio test. Both are valid under repeated looks, and use the user as the unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

ALPHA = 0.05
ALARM_ALPHA = 0.001
MIN_USERS = 100
MIN_EVENTS = 10
MIN_EFFECTIVE_USERS = 10
MIN_EFFECTIVE_BUYERS = 5
# The number of users in the two buckets at which the interval is closest to a fixed-horizon interval.
_TUNING_USER_COUNT = 5000
# The concentration, in users, of the Dirichlet prior around the planned split.
_PRIOR_CONCENTRATION = 100


class RatioSums(NamedTuple):
    """Sums over a bucket's users of a numerator `y` and a denominator `x`, such as clicks and impressions.

    `yy`, `xy` and `xx` are the sums of each user's products.
    """

    users: float
    y: float
    x: float
    yy: float
    xy: float
    xx: float

    @property
    def effective_users(self) -> float:
        """Kish's effective sample size, which is about 1 if one bot generates most of the traffic."""
        return self.x**2 / self.xx if self.xx else 0.0

    @property
    def has_enough_data(self) -> bool:
        return self.users >= MIN_USERS and self.y >= MIN_EVENTS and self.effective_users >= MIN_EFFECTIVE_USERS

    def compute_log_variance(self) -> float:
        """Return the variance of log(y / x), by the delta method."""
        variance = self.yy / self.y**2 - 2 * self.xy / (self.x * self.y) + self.xx / self.x**2
        # Heavy users pull the rate towards their own and so hide their residuals. This is the variance of a
        # t distribution with as many degrees of freedom as there are effective users.
        return max(variance, 0.0) * self.effective_users / (self.effective_users - 2)


class Lift(NamedTuple):
    """A relative change: 0.1 is 10% more than the control. The bounds are None until there is enough data."""

    value: float | None
    low: float | None = None
    high: float | None = None


def compute_lift(treatment: RatioSums, control: RatioSums, alpha: float = ALPHA) -> Lift:
    """Compute the relative change of `y / x`, with a confidence sequence.

    Args:
        treatment: The sums of the bucket under test.
        control: The sums of the control bucket.
        alpha: The error probability over all looks.

    Returns:
        The lift. Its value is None if either rate is undefined or the control's is 0.
    """
    if not (treatment.x and control.x and control.y):
        return Lift(None)
    ratio = (treatment.y / treatment.x) / (control.y / control.x)
    if not (treatment.has_enough_data and control.has_enough_data):
        return Lift(ratio - 1)
    log_variance = treatment.compute_log_variance() + control.compute_log_variance()
    return _build_lift(ratio, log_variance, treatment.users + control.users, alpha)


def compute_value_lift(treatment: RatioSums, control: RatioSums, alpha: float = ALPHA) -> Lift:
    """Compute the relative change of a value for each user, such as revenue, of which a few users may have most.

    A bucket that has not met such a user yet looks both poor and certain. So its variance is at least what the two
    buckets together suggest, and the interval widens as the number of effective buyers falls.

    Args:
        treatment: The sums of the bucket under test, in which `x` is 1 for each user.
        control: The sums of the control bucket.
        alpha: The error probability over all looks.

    Returns:
        The lift. Its value is None unless the control's total is positive.
    """
    if not (treatment.users and control.y > 0):
        return Lift(None)
    ratio = (treatment.y / treatment.users) / (control.y / control.users)
    buckets = treatment, control
    if any(sums.users < MIN_USERS or sums.y <= 0 or sums.y**2 < MIN_EFFECTIVE_BUYERS * sums.yy for sums in buckets):
        return Lift(ratio - 1)
    user_count = treatment.users + control.users
    pooled_moment = user_count * (treatment.yy + control.yy) / (treatment.y + control.y) ** 2
    log_variance = 0.0
    for sums in buckets:
        buyer_count = sums.y**2 / sums.yy  # Kish's effective number.
        moment = max(sums.users / buyer_count, pooled_moment)  # The mean square over the squared mean.
        log_variance += max(moment - 1, 0) / sums.users * buyer_count / (buyer_count - 2)
    return _build_lift(ratio, log_variance, user_count, alpha)


def _build_lift(ratio: float, log_variance: float, user_count: float, alpha: float) -> Lift:
    factor = math.exp(math.sqrt(log_variance) * _compute_half_width(user_count, alpha))
    return Lift(ratio - 1, ratio / factor - 1, ratio * factor - 1)


def _compute_half_width(user_count: float, alpha: float) -> float:
    """Return the half-width, in standard errors, of an asymptotic normal-mixture confidence sequence: about 3."""
    penalty = -2 * math.log(alpha)
    information = user_count * (penalty + math.log(penalty + 1)) / _TUNING_USER_COUNT
    return math.sqrt((1 + 1 / information) * (math.log(information + 1) + penalty))


def compute_sample_ratio_p_value(user_counts: Sequence[float], weights: Sequence[float]) -> float:
    """Test the observed split of users against the planned one.

    The Bayes factor of a Dirichlet mixture against `weights` is a martingale while the split is correct, so the
    probability that its reciprocal ever falls below p is at most p.

    Args:
        user_counts: The number of users in each bucket.
        weights: The planned weight of each bucket.

    Returns:
        The reciprocal of the Bayes factor, capped at 1.
    """
    log_bayes_factor = math.lgamma(_PRIOR_CONCENTRATION) - math.lgamma(_PRIOR_CONCENTRATION + sum(user_counts))
    for count, weight in zip(user_counts, weights, strict=True):
        share = weight / sum(weights)
        log_bayes_factor += math.lgamma(_PRIOR_CONCENTRATION * share + count) - math.lgamma(
            _PRIOR_CONCENTRATION * share
        )
        log_bayes_factor -= count * math.log(share)
    return math.exp(-max(log_bayes_factor, 0.0))
