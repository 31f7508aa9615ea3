"""The result of the request path, which the response, the metrics and the impression log are built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from agcn_core.arrays import Float32Array, Int64Array, Scores
from agcn_core.config.rules import Rules
from agcn_core.graph.content import AttributeValue
from agcn_core.scorers.base import Scorer
from agcn_service.errors import DegradedReason

Endpoint = Literal["score", "rerank", "recommend"]


class BucketAssignment(NamedTuple):
    """The scorer and settings for one request: the scenario's own, or those of an experiment's bucket."""

    scorer: Scorer
    budget_ms: float
    diversity: float | None = None  # Overrides the request's `diversity`.
    experiment: str | None = None
    bucket: str | None = None
    forced: bool = False  # The caller named the bucket.
    split: str = ""  # The experiment's encoded user split, which determines the phase of its results.
    split_since: int = 0  # The time at which this worker loaded `split`.
    rules: Rules = Rules()  # The defaults for requests.


@dataclass(slots=True)
class Timings:
    """The duration of each stage, in seconds."""

    store: float = 0.0
    sample: float = 0.0
    model: float = 0.0
    total: float = 0.0


class CandidateFeatures(NamedTuple):
    names: Sequence[str]
    values: Float32Array  # [candidates, names], with NaN for a missing value.


@dataclass(slots=True)
class RankingResult:
    """The outcome of a score, rerank or recommend request."""

    request_id: str
    endpoint: Endpoint
    scenario: str
    assignment: BucketAssignment
    source: str | None
    user: str | None  # The request's `user`, else its source if that is a user.
    context: Mapping[str, AttributeValue]
    at: int  # The Unix time in milliseconds from which edge ages were measured.
    ids: Sequence[str]  # In response order. For `score`, all candidates, of which none counts as shown.
    scores: Scores  # Parallel to `ids`.
    model: str  # The scorer that produced `scores`: the assignment's, or a fallback.
    degraded: DegradedReason | None = None
    candidate_count: int = 0  # The number of scored candidates.
    cold_candidate_count: int = 0  # The number of scored candidates that have no edge.
    is_cold_source: bool = False
    timings: Timings = field(default_factory=Timings)
    origins: Sequence[str] | None = None  # For `recommend`: the retrieval origin of each of `ids`.
    explanations: Sequence[Any] | None = None
    top_k: int | None = None  # If None, only /v1/impressions can report which of `ids` were shown.
    keys: Int64Array = field(default_factory=lambda: np.empty(0, np.int64))  # Of `ids`.
    is_source_known: bool | None = None  # None if its record was not read.
    features: CandidateFeatures | None = None  # Parallel to `ids`.
    attributes: Sequence[Mapping[str, Any]] | None = None  # For `fields`, parallel to `ids`.
    new_keys: Int64Array | None = None  # For `recommend`: those of `ids` that have no edge.
    next_cursor: str | None = None
