"""An estimate of the duration of a job from its size, which follows the measured durations."""

from dataclasses import dataclass


@dataclass(slots=True)
class CostModel:
    """A job takes `fixed_seconds`, and `seconds_per_pair` for each of its pairs. Both are positive."""

    fixed_seconds: float
    seconds_per_pair: float

    def estimate_seconds(self, pair_count: int) -> float:
        """Return the expected duration of a job."""
        return self.fixed_seconds + self.seconds_per_pair * pair_count

    def add_measurement(self, pair_count: int, seconds: float) -> None:
        """Correct each term by its share of the error. The estimate moves by at most 10%, even in a stall."""
        estimated_seconds = self.estimate_seconds(pair_count)
        correction = 0.1 * (min(seconds / estimated_seconds, 2) - 1)
        fixed_share = self.fixed_seconds / estimated_seconds
        self.fixed_seconds *= 1 + correction * fixed_share
        self.seconds_per_pair *= 1 + correction * (1 - fixed_share)

    def decay(self, pair_count: int, share: float = 0.1) -> None:
        """Lower the estimate after it caused a job to be rejected. Otherwise no measurement would ever correct it."""
        self.add_measurement(pair_count, (1 - share) * self.estimate_seconds(pair_count))
