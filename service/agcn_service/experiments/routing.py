"""Assigning a request to a bucket, and so to a scorer."""

import random
from collections.abc import Callable
from typing import NamedTuple

import orjson

from agcn_core.config.experiments import Experiment
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError, FieldError
from agcn_core.experiments.assignment import BucketAssigner
from agcn_core.scorers.base import Scorer
from agcn_core.timestamps import get_wall_time
from agcn_service.results import BucketAssignment

OpenScorer = Callable[[Scenario, str], Scorer]


class _ActiveExperiment(NamedTuple):
    assigner: BucketAssigner
    buckets: dict[str, BucketAssignment]  # Without the shadow buckets.


class _ShadowBucket(NamedTuple):
    sample_rate: float
    assignment: BucketAssignment


def encode_split(name: str, experiment: Experiment) -> str:
    """Encode all settings that decide a user's bucket. The results of two different splits cannot be added."""
    weights = {bucket: weight for bucket, weight in experiment.weights.items() if weight}
    return orjson.dumps([experiment.scenario, experiment.seed or name, weights]).decode()


class BucketRouter:
    """The buckets of every scenario. It is immutable: a reload builds a new router.

    Args:
        config: The scenarios and the experiments.
        open_scorer: Returns the scorer for a scenario and a model name.

    Raises:
        AgcnError: If a scorer cannot be opened.
    """

    def __init__(self, config: Config, open_scorer: OpenScorer) -> None:
        self._defaults = {
            name: BucketAssignment(open_scorer(scenario, scenario.model), scenario.budget_ms, rules=scenario.rules)
            for name, scenario in config.scenarios.items()
        }
        self._experiments: dict[str, list[_ActiveExperiment]] = {name: [] for name in config.scenarios}
        self._shadows: dict[str, list[_ShadowBucket]] = {name: [] for name in config.scenarios}
        for name, experiment in sorted(config.experiments.items()):
            buckets = _open_buckets(name, experiment, config.get_scenario(experiment.scenario), open_scorer)
            for bucket_name, bucket in experiment.buckets.items():
                if bucket.shadow:
                    self._shadows[experiment.scenario].append(_ShadowBucket(bucket.sample, buckets.pop(bucket_name)))
            self._experiments[experiment.scenario].append(_ActiveExperiment(BucketAssigner(name, experiment), buckets))

    def assign_bucket(self, scenario: str, user: str | None, bucket: str | None) -> BucketAssignment:
        """Choose the bucket that serves a request.

        Args:
            scenario: The name of a configured scenario.
            user: The id of the request's user, if it has one.
            bucket: The bucket that the request forces, or None to assign one by `user`.

        Returns:
            The bucket's assignment, or the scenario's default if no experiment includes the request.

        Raises:
            FieldError: If no experiment of `scenario` has the forced `bucket`.
        """
        if bucket is not None:
            return self._force_bucket(scenario, user, bucket)
        if user:
            for assigner, buckets in self._experiments[scenario]:
                if bucket_name := assigner.assign_bucket(user):
                    return buckets[bucket_name]
        return self._defaults[scenario]

    def sample_shadows(self, scenario: str) -> list[BucketAssignment]:
        """Draw the shadow buckets that also score a request.

        Args:
            scenario: The name of a configured scenario.

        Returns:
            The scenario's shadow buckets, each included with the probability of its `sample` setting.
        """
        return [assignment for sample_rate, assignment in self._shadows[scenario] if random.random() < sample_rate]

    def list_buckets(self, scenario: str) -> list[str]:
        """Return the sorted names of the buckets that a request of `scenario` may force."""
        return sorted({name for experiment in self._experiments[scenario] for name in experiment.buckets})

    def _force_bucket(self, scenario: str, user: str | None, bucket: str) -> BucketAssignment:
        experiments = self._experiments[scenario]
        matches = [experiment for experiment in experiments if bucket in experiment.buckets]
        if not matches:
            names = ", ".join(self.list_buckets(scenario))
            raise FieldError("bucket", f"must be one of {names}" if names else f"{scenario} has no experiment")
        # Two experiments can both have a bucket of this name.
        experiment = next((match for match in matches if user and match.assigner.includes_user(user)), matches[0])
        return experiment.buckets[bucket]._replace(forced=True)


def _open_buckets(
    name: str, experiment: Experiment, scenario: Scenario, open_scorer: OpenScorer
) -> dict[str, BucketAssignment]:
    split = encode_split(name, experiment)
    now = get_wall_time()
    assignments = {}
    for bucket_name, bucket in experiment.buckets.items():
        try:
            scorer = open_scorer(scenario, bucket.model)
        except AgcnError as error:
            raise AgcnError(f"experiments.{name}.buckets.{bucket_name}: {error}") from None
        assignments[bucket_name] = BucketAssignment(
            scorer=scorer,
            budget_ms=bucket.budget_ms or scenario.budget_ms,
            diversity=bucket.diversity,
            experiment=name,
            bucket=bucket_name,
            split=split,
            split_since=now,
            rules=scenario.rules.override(bucket.rules),
        )
    return assignments
