"""Stage 1: validate a request against the configuration, and resolve its scenario, bucket and deadline."""

from dataclasses import dataclass, field

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array, Int64Array, clip_to_float32
from agcn_core.config.root import INPUT_RANK
from agcn_core.errors import FieldError
from agcn_core.graph.content import allocate_context_tokens, encode_context_tokens, encode_values, format_value
from agcn_core.graph.encoding import hash_node_id, hash_node_ids
from agcn_core.graph.history import NULL_KEY
from agcn_core.graph.schema import Schema
from agcn_core.sampler.types import Queries
from agcn_core.scorers.passthrough import PassthroughScorer
from agcn_service.deployment import Deployment, ResolvedScenario
from agcn_service.results import BucketAssignment, Endpoint, Timings
from agcn_service.schemas import RerankRequest, ScoreRequest, ScoringRequest

_RESPONSE_BUDGET_SHARE = 0.04  # Reserved for the fallback and for writing the response.
MAX_SOURCE_ITEMS = 8  # Of an i2i request. Each is scored against every candidate.


@dataclass(slots=True)
class RequestContext:
    """The state of one request, which every stage reads."""

    endpoint: Endpoint
    request: ScoringRequest
    scenario: ResolvedScenario
    schema: Schema
    assignment: BucketAssignment
    source_key: int  # With `recent` in u2i, `attach_recent_items` replaces it with the key of a local record.
    other_source_keys: list[int]  # The further sources of an i2i request.
    user_id: str | None  # The request's `user`, else its source if that is a user.
    user_key: int | None
    context_values: Int32Array  # The encoded `request.context`, with one value per edge attribute.
    context_tokens: Int32Array  # As in `Queries`.
    graph_time: int  # The Unix time in milliseconds from which edge ages are measured.
    start_time: float  # This and `deadline` are `time.perf_counter` values.
    deadline: float
    timings: Timings = field(default_factory=Timings)
    is_shadow: bool = False  # A shadow request is recorded but not returned, and has no diversity or explanation.
    source_alias: int = NULL_KEY  # As in `Queries`.
    is_source_known: bool | None = None
    features: Float32Array | None = None  # The scenario's candidate features, for each of the request's candidates.
    listed: tuple[Int64Array, Float32Array] | None = None  # The keys and the features of the caller's whole list.

    @property
    def is_passthrough(self) -> bool:
        """Whether the scorer keeps the caller's order. Its subclass `UntrainedScorer` does not count."""
        return type(self.assignment.scorer) is PassthroughScorer

    def build_queries(self, target_keys: Int64Array, indices: Int64Array | None = None) -> Queries:
        """Build the sampler's input for the source and `target_keys`, which have `indices` among the candidates."""
        queries = Queries.from_single_source(
            self.source_key, target_keys, self.request.at, self.graph_time, self.context_values, self.source_alias
        )
        if self.context_tokens.size:
            queries = queries._replace(context_tokens=self.context_tokens)
        if self.features is not None and self.listed is not None and indices is not None:
            return queries.with_features(self.features[indices], *self.listed)
        if names := self.scenario.spec.candidate_features:
            return queries.with_missing_features(len(names))
        return queries

    def set_features(self, keys: Int64Array, features: Float32Array | None) -> None:
        """Set the result of `encode_features`, for the candidates that have `keys`."""
        self.features, self.listed = features, None if features is None else (keys, features)


def build_context(
    deployment: Deployment, endpoint: Endpoint, request: ScoringRequest, graph_time: int, start_time: float
) -> RequestContext:
    """Resolve a request's scenario, bucket and deadline.

    Args:
        deployment: The configuration and scorers that serve the request.
        endpoint: The endpoint that received the request.
        request: The validated request body.
        graph_time: The graph clock's time in milliseconds. `request.at` takes precedence.
        start_time: The `time.perf_counter` value at which the request's budget starts.

    Returns:
        The context for the later stages.

    Raises:
        FieldError: If the request's `scenario`, `bucket`, `recent` or `context` does not match the configuration.
    """
    scenario = deployment.scenarios.get(request.scenario)
    if scenario is None:
        names = ", ".join(sorted(deployment.scenarios)) or "none: none is set up"
        raise FieldError("scenario", f"must be one of {names}")
    user_id = request.user or (request.source if scenario.source_type == "user" else None) or None
    assignment = deployment.router.assign_bucket(request.scenario, user_id, request.bucket)
    if request.version is not None:
        if (scorer := deployment.version_scorers.get((request.scenario, request.version))) is None:
            raise FieldError("version", "was unloaded by a reload; send the request again")
        assignment = deployment.router.assign_bucket(request.scenario, None, None)._replace(scorer=scorer)
    budget_seconds = (request.budget_ms or assignment.budget_ms) / 1000
    source_key, *other_source_keys = _hash_sources(scenario, request)
    context_values = _encode_context(deployment.schema, scenario, request)
    return RequestContext(
        endpoint=endpoint,
        request=request,
        scenario=scenario,
        schema=deployment.schema,
        assignment=assignment,
        source_key=source_key,
        other_source_keys=other_source_keys,
        user_id=user_id,
        user_key=None if user_id is None else hash_node_id("user", user_id),
        context_values=context_values,
        context_tokens=_tokenise_context(deployment.schema, request),
        graph_time=graph_time if request.at is None else request.at,
        start_time=start_time,
        deadline=start_time + budget_seconds * (1 - _RESPONSE_BUDGET_SHARE),
    )


def _hash_sources(scenario: ResolvedScenario, request: ScoringRequest) -> list[int]:
    if request.recent is not None and scenario.settings.task == "i2i":
        if not (ids := [*dict.fromkeys(filter(None, [request.source, *request.recent]))]):
            raise FieldError("recent", "must have an item, since there is no source")
        return hash_node_ids("item", ids[:MAX_SOURCE_ITEMS]).tolist()  # type: ignore[no-any-return]
    if request.recent is not None and (scenario.settings.task != "u2i" or scenario.edge_type is None):
        raise FieldError("recent", "needs an i2i scenario, or a u2i one with edges from users to items; send a source")
    return [hash_node_id(scenario.source_type, request.source)]


def encode_features(scenario: ResolvedScenario, request: ScoreRequest | RerankRequest) -> Float32Array | None:
    """Return the scenario's candidate features for each of `request.candidates`, or None if it has none.

    Raises:
        FieldError: If a feature is unknown, or does not have one value for each candidate.
    """
    names, count = scenario.spec.candidate_features, len(request.candidates)
    for name, values in request.features.items():
        if name not in names:
            listed = ", ".join(names) or "none"
            raise FieldError(
                f"features.{name[:64]}", f"is not in the scenario's candidate_features, which lists {listed}"
            )
        if len(values) != count:
            raise FieldError(
                f"features.{name}", f"must have one value for each of {count} candidates, and has {len(values)}"
            )
    if not names:
        return None
    features = np.full((count, len(names)), np.nan)
    for column, name in enumerate(names):
        if name in request.features:
            features[:, column] = request.features[name]
        elif name == INPUT_RANK:
            features[:, column] = np.arange(1, count + 1)
    return clip_to_float32(features)


def _tokenise_context(schema: Schema, request: ScoringRequest) -> Int32Array:
    tokens = allocate_context_tokens(schema, 1)
    for index, column in enumerate(schema.edge_content_columns):
        name, attribute_type = schema.edge_attributes[column].name, schema.edge_attributes[column].kind
        if (value := request.context.get(name)) is not None:
            tokens[:, index] = encode_context_tokens(
                attribute_type, [format_value(attribute_type, value, f"context.{name}")]
            )
    return tokens


def _encode_context(schema: Schema, scenario: ResolvedScenario, request: ScoringRequest) -> Int32Array:
    if not request.context:
        return np.zeros(len(schema.edge_attributes), np.int32)
    if unknown_names := request.context.keys() - set(scenario.settings.context):
        names = ", ".join(scenario.settings.context) or "none"
        raise FieldError(f"context.{min(unknown_names)}", f"is not in the scenario's context, which lists {names}")
    return encode_values(schema.edge_attributes, request.context, "context")
