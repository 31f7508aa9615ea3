"""The models of request and response bodies, with their limits.

This is the only check of the syntax of events and node updates: empty ids, string lengths and invalid Unicode. The
store checks them against the graph schema. Class names and descriptions are public: see `/openapi.json`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    model_validator,
)
from pydantic_core import core_schema

from agcn_core.config.base import MAX_ATTRIBUTES, MAX_TEXT_LENGTH
from agcn_core.config.rules import Boosts, Filter, Pins, ValueLimits
from agcn_core.errors import AgcnError, FieldError
from agcn_core.graph.content import MAX_CONTENT_LENGTH, MAX_TOKENS, AttributeValue
from agcn_core.lifecycle.listing import ModelVersion
from agcn_core.time_parsing import parse_time
from agcn_service.errors import DegradedReason
from agcn_service.explanation_schemas import Explanation

MAX_CANDIDATES = 10_000
MAX_EVENTS = 10_000
MAX_EXPLAINED_ITEMS = 100
MAX_RECENT_ITEMS = 1000
MAX_CURSOR_LENGTH = 550_000


def _build_union(message: str, *choices: Any) -> GetPydanticSchema:
    """Build a union of `choices` that fails with `message` alone, instead of one error for each choice."""
    union = core_schema.union_schema(
        list(choices), mode="left_to_right", custom_error_type="value", custom_error_message=message
    )
    return GetPydanticSchema(lambda _type, _handler: union)


def _parse_timestamp(value: Any) -> int:
    try:
        return parse_time(value)
    except AgcnError as error:
        raise ValueError(str(error)) from None


_STRING_SCHEMA = core_schema.str_schema(max_length=MAX_TEXT_LENGTH, strict=True)
_INTEGER_SCHEMA = core_schema.int_schema(strict=True, gt=-(10**40), lt=10**40)
_FLOAT_SCHEMA = core_schema.float_schema(strict=True, allow_inf_nan=False)
Id = Annotated[
    str,
    _build_union(
        f"must be an id: a string of 1 to {MAX_TEXT_LENGTH} characters, or an integer",
        core_schema.str_schema(min_length=1, max_length=MAX_TEXT_LENGTH, strict=True),
        core_schema.no_info_after_validator_function(str, _INTEGER_SCHEMA),
    ),
]


def _build_value_union(max_length: int) -> GetPydanticSchema:
    tag = core_schema.union_schema([_STRING_SCHEMA, _INTEGER_SCHEMA], mode="left_to_right")
    return _build_union(
        f"must be a string of at most {max_length} characters, a number, true, false, null or up to {MAX_TOKENS} tags",
        core_schema.str_schema(max_length=max_length, strict=True),
        _INTEGER_SCHEMA,
        _FLOAT_SCHEMA,
        core_schema.bool_schema(strict=True),
        core_schema.none_schema(),
        core_schema.list_schema(tag, max_length=MAX_TOKENS, fail_fast=True),
    )


Timestamp = Annotated[
    int,
    _build_union("must be ISO 8601 or a Unix time", _STRING_SCHEMA, _FLOAT_SCHEMA),
    AfterValidator(_parse_timestamp),
]
Name = Annotated[str, StringConstraints(max_length=MAX_TEXT_LENGTH)]
AttributeValues = Annotated[
    dict[Name, Annotated[AttributeValue, _build_value_union(MAX_TEXT_LENGTH)]], Field(max_length=64)
]
NodeValues = Annotated[
    dict[Name, Annotated[AttributeValue, _build_value_union(MAX_CONTENT_LENGTH)]], Field(max_length=64)
]
FeatureValues = Annotated[
    list[Annotated[StrictFloat, Field(allow_inf_nan=False)] | None], Field(max_length=MAX_CANDIDATES, fail_fast=True)
]
Features = Annotated[
    dict[Name, FeatureValues],
    Field(max_length=MAX_ATTRIBUTES, description="By name, a number or null for each candidate."),
]
ReturnedValue = str | float | list[str] | None
IdList = Annotated[list[Id], Field(max_length=MAX_CANDIDATES, fail_fast=True)]


def _build_model_config(**fields: Any) -> ConfigDict:
    """Forbid unknown fields, and show `fields` as the example in the OpenAPI spec."""
    return ConfigDict(extra="forbid", json_schema_extra={"examples": [fields]})


class ScoringRequest(BaseModel):
    """The fields that score, rerank and recommend requests share."""

    model_config = ConfigDict(extra="forbid", cache_strings="keys")  # Ids bypass pydantic's string cache.
    scenario: Name
    source: Id = Field(default_factory=str, description="It may be left out if there is `recent`.")
    recent: Annotated[list[Id], Field(max_length=MAX_RECENT_ITEMS, fail_fast=True)] | None = Field(
        default=None, description="Items, the newest first: a visitor's, a user's cart, or for i2i more sources."
    )
    user: Id | None = Field(default=None, description="Who is looking, where the source is an item.")
    context: AttributeValues = Field(default_factory=dict, description="Values of the scenario's context attributes.")
    at: Timestamp | None = Field(default=None, description="Only edges strictly before this time count.")
    budget_ms: StrictFloat | None = Field(default=None, gt=0, le=60_000, description="Overrides the scenario's budget.")
    bucket: Name | None = Field(default=None, description="A bucket that the caller chose.")
    explain: StrictBool = Field(
        default=False, description=f"Adds the paths behind the first {MAX_EXPLAINED_ITEMS} scores."
    )
    preview: StrictBool = Field(
        default=False, description="A trial that no result, log or metric counts. Leave it out of real requests."
    )
    version: StrictInt | None = Field(
        default=None, ge=1, description="With `preview`: a version of the scenario's model."
    )

    @model_validator(mode="after")
    def _check_source_or_recent(self) -> Self:
        if not self.source and self.recent is None:
            raise FieldError("source", "send a source, recent items or both")
        if self.version is not None and (self.bucket is not None or not self.preview):
            raise FieldError("version", "needs preview, and no bucket")
        return self


class ListRequest(ScoringRequest):
    """The fields that rerank and recommend requests share."""

    top_k: StrictInt | None = Field(default=None, ge=1, le=MAX_CANDIDATES)
    exclude: IdList = Field(default_factory=list)
    exclude_seen: StrictBool | Annotated[list[Name], Field(max_length=64)] | None = Field(
        default=None, description="True, false or kinds of edge. The default is the scenario's."
    )
    filter: Filter | None = None
    diversity: StrictFloat = Field(default=0, ge=0, le=1, description="How much score to give up for variety.")
    boost: Boosts | None = Field(default=None, description="Multiplies scores. The default is the scenario's.")
    pin: Pins | None = Field(default=None, description="Items at fixed ranks. The default is the scenario's.")
    max_per: ValueLimits | None = Field(
        default=None, description="By attribute, the most items of one value on a page. The default is the scenario's."
    )
    fields: Annotated[list[Name], Field(max_length=MAX_ATTRIBUTES, fail_fast=True)] = Field(
        default_factory=list, description="The attributes to return with each item."
    )


class ScoreRequest(ScoringRequest):
    model_config = _build_model_config(scenario="feed", source="u1", candidates=["i1", "i2"], preview=True)
    candidates: IdList
    features: Features = Field(default_factory=dict)


class RerankRequest(ListRequest):
    model_config = _build_model_config(
        scenario="feed", source="u1", candidates=["i1", "i2", "i3"], top_k=2, preview=True
    )
    candidates: IdList
    features: Features = Field(default_factory=dict)
    blend: StrictFloat | None = Field(
        default=None, ge=0, le=10, description="Multiplies each score by its candidate's rank to the power of -blend."
    )


class RecommendRequest(ListRequest):
    model_config = _build_model_config(scenario="feed", source="u1", top_k=5, preview=True)
    top_k: StrictInt = Field(default=10, ge=1, le=MAX_CANDIDATES)
    explore: StrictFloat | None = Field(default=None, ge=0, le=1, description="The share of a page for new items.")
    cursor: Annotated[str, StringConstraints(max_length=MAX_CURSOR_LENGTH)] | None = Field(
        default=None, description="The `next_cursor` of the page before."
    )


class StageTimings(BaseModel):
    store: float
    sample: float
    model: float
    total: float


class ScoringResponse(BaseModel):
    request_id: str
    at: str | None = Field(description="The time that ages were measured from; null on a graph without times.")
    model: str
    experiment: str | None
    bucket: str | None
    degraded: DegradedReason | None = Field(description="Why a fallback answered.")
    source_known: bool | None = Field(description="Whether the graph has the source; null if it was not read.")
    timings_ms: StageTimings | None = Field(default=None, description="With `explain`.")


class ScoreAnswer(ScoringResponse):
    scores: list[float]
    explanations: list[Explanation] | None = None


class Item(BaseModel):
    id: str
    score: float
    origin: str | None = Field(default=None, description="In a recommendation, where the item came from.")
    attributes: dict[str, ReturnedValue] | None = Field(default=None, description="With `fields`.")
    explanation: Explanation | None = None


class ListAnswer(ScoringResponse):
    items: list[Item]
    next_cursor: str | None = Field(default=None, description="In a recommendation, null on the last page.")


class NodeEdge(BaseModel):
    edge: str
    direction: Literal["out", "in"] = Field(description="`out` if the node is the edge's source.")
    type: str = Field(description="Of the other endpoint.")
    id: str | None
    time: str | None
    attributes: dict[str, ReturnedValue]


class NodeDetails(BaseModel):
    type: str
    id: str
    hidden: bool
    attributes: dict[str, ReturnedValue]
    degree: int
    edges: list[NodeEdge] = Field(description="The newest first.")


class Triangle(BaseModel):
    items: list[str]
    order: int = Field(description="The hops from the item to the nearest corner.")
    score: float


class Triangles(BaseModel):
    triangles: list[Triangle]


class EventBody(BaseModel):
    model_config = ConfigDict(extra="forbid")
    edge: Name
    source: Id
    target: Id
    time: Timestamp | None = None
    attributes: AttributeValues = Field(default_factory=dict)
    id: Id | None = Field(default=None, description="A retry with the same id counts once.")
    request_id: Name | None = Field(default=None, description="Of the answer that led to this event.")


class EventsRequest(BaseModel):
    model_config = _build_model_config(events=[{"edge": "click", "source": "example-user", "target": "i1", "id": "e1"}])
    events: list[EventBody] = Field(max_length=MAX_EVENTS, fail_fast=True)


class EventsAnswer(BaseModel):
    accepted: int
    duplicates: int


class ImpressionsRequest(BaseModel):
    model_config = _build_model_config(request_id="5f1c0e7a9b2d4c6e8a0b1c2d", items=["i2"])
    request_id: Id
    items: IdList


class NodeBody(BaseModel):
    model_config = ConfigDict(extra="forbid")
    type: Name
    id: Id
    attributes: NodeValues = Field(default_factory=dict, description="Those left out stay, and null clears one.")
    hidden: StrictBool | None = None


class NodesRequest(BaseModel):
    model_config = _build_model_config(nodes=[{"type": "item", "id": "i9", "hidden": True}])
    nodes: list[NodeBody] = Field(max_length=MAX_EVENTS, fail_fast=True)


class Accepted(BaseModel):
    accepted: int


class ScenarioSummary(BaseModel):
    task: str
    model: str
    context: list[str]
    examples: list[str] = Field(description="Ids of a few sources to try.")
    buckets: list[str] = Field(default=[], description="Those that a request may name.")


class Overview(BaseModel):
    scenarios: dict[str, ScenarioSummary]
    experiments: list[str]
    item_attributes: dict[str, str] = Field(default={}, description="The type of each, by name.")


class ScenarioModels(BaseModel):
    model: str = Field(description="The name of the scorer that is being served.")
    versions: list[ModelVersion]


class ModelOverview(BaseModel):
    scenarios: dict[str, ScenarioModels]


class Status(BaseModel):
    status: str
    store: str | None = Field(default=None, description="`up`, `read-only` while writes are refused, or `down`.")


class Problem(BaseModel):
    """RFC 9457."""

    title: str
    status: int
    detail: str
    field: str | None = None
