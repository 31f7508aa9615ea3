"""The `experiments` section of `agcn.yaml`."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from agcn_core.config.base import ConfigSection, Duration, Name
from agcn_core.config.rules import Rules

Share = Annotated[float, Field(ge=0, le=1)]


class Bucket(ConfigSection):
    model: str
    weight: Share | None = None
    shadow: bool = Field(default=False, description="Scored off the request path, measured, and never returned.")
    sample: float = Field(
        default=0.1, gt=0, le=1, description="The share of the scenario's requests that a shadow scores."
    )
    budget_ms: float | None = Field(default=None, gt=0, le=60_000)
    diversity: Share | None = None
    rules: Rules = Rules()

    @model_validator(mode="after")
    def _validate_weight(self) -> Self:
        if self.shadow and self.weight is not None:
            raise ValueError('a shadow bucket has no weight; "sample" is the share of requests that it scores')
        if not self.shadow and self.weight is None:
            raise ValueError('give the bucket a "weight", or "shadow: true"')
        return self


class Experiment(ConfigSection):
    scenario: str
    buckets: dict[Name, Bucket] = Field(min_length=1, max_length=32)
    control: str | None = None
    seed: str | None = Field(default=None, min_length=1, max_length=64, description="Default: the experiment's name.")
    coverage: Share = Field(default=1, description="The share of each bucket's users who take part.")
    users: tuple[Share, Share] = Field((0, 1), description="The range of the scenario's users that it claims.")
    goal: str | None = Field(default=None, description="The edge type that counts as a click. Default: the scenario's.")
    value: str | None = Field(default=None, description="A number attribute of the goal's edges, summed by user.")
    attribution_window: Duration | None = Field(
        default=None, description="How long after a user's request a goal event without a request_id counts."
    )

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the non-shadow buckets, in the order of their hash ranges: the control, then by name."""
        weights = {name: bucket.weight for name, bucket in self.buckets.items() if bucket.weight is not None}
        control = self.control or "control"
        return dict(sorted(weights.items(), key=lambda pair: (pair[0] != control, pair[0])))

    @model_validator(mode="after")
    def _validate_split(self) -> Self:
        if not math.isclose(total := sum(self.weights.values()), 1, abs_tol=1e-5):
            raise ValueError(f"the weights of the buckets sum to {total:g}, and must sum to 1")
        if self.control is not None and self.control not in self.weights:
            raise ValueError(f'the control "{self.control}" is not a bucket with a weight: {", ".join(self.weights)}')
        if self.users[0] >= self.users[1]:
            raise ValueError(f'"users" is {list(self.users)}, and must be an ascending range, such as [0, 0.5]')
        return self


def validate_experiments(
    experiments: Mapping[str, Experiment], scenarios: Collection[str], edge_types: Collection[str]
) -> None:
    """Raise ValueError if an experiment names an unknown scenario or edge type, or overlaps another's users."""
    for name, experiment in experiments.items():
        if experiment.scenario not in scenarios:
            raise ValueError(f'experiments.{name}.scenario: there is no scenario "{experiment.scenario}"')
        if experiment.goal is not None and experiment.goal not in edge_types:
            raise ValueError(f'experiments.{name}.goal: there is no edge type "{experiment.goal}"')
    for (first_name, first), (second_name, second) in itertools.combinations(sorted(experiments.items()), 2):
        if first.scenario == second.scenario and first.users[0] < second.users[1] and second.users[0] < first.users[1]:
            raise ValueError(
                f'experiments: {first_name} and {second_name} claim the same users of the scenario "{first.scenario}"; '
                'give them separate ranges, such as "users: [0, 0.5]" and "users: [0.5, 1]"'
            )
