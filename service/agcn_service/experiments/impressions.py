"""The entries of the impression log, and the feedback on each response in it."""

import math
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from agcn_core.arrays import Int64Array
from agcn_core.graph.content import format_tags
from agcn_core.graph.encoding import format_category, hash_node_ids
from agcn_core.timestamps import get_wall_time
from agcn_service.observability.families import TrafficLabels
from agcn_service.observability.metrics import get_assignment_label
from agcn_service.results import RankingResult
from agcn_service.store.errors import StoreError
from agcn_service.store.layout import USER_TYPE

FORMAT = 2
LEGACY_FORMAT = 1  # See migration.py.
UNKNOWN_USER = 0  # Version 0.1.0 did not store the user of an outcome.
MAX_FEEDBACK_ITEMS = 10_000  # The limit on one response's shown items, and on its outcomes of each edge type.
MAX_LOGGED_FEATURE_ROWS = 500  # The best candidates of a response, among which the shown items are.

Target = str | int  # An id, or its key in the id dictionary.


def hash_ids(targets: Iterable[Target]) -> list[int]:
    """Return the key of each target. A target that is already a key is unchanged."""
    targets = list(targets)
    keys = iter(hash_node_ids(USER_TYPE, select_ids(targets)).tolist())
    return [next(keys) if isinstance(target, str) else target for target in targets]


def select_ids(targets: Iterable[Target]) -> list[str]:
    return [target for target in targets if isinstance(target, str)]


class ResponseEntry(NamedTuple):
    """A response, as it is logged. The field order is stored."""

    request_id: str
    time: int  # By the worker's clock.
    scenario: str
    experiment: str
    bucket: str
    assignment: str
    split: str
    split_since: int
    model: str  # The bucket's model, even if a fallback scored the request.
    degraded: str | None
    microseconds: int
    user: str | None
    source: str | None
    context: Mapping[str, str]
    at: int
    top_k: Sequence[Target]
    features: Sequence[str] = ()  # Base64 of candidates' keys and of their features as float32, and then the names.
    # Without a `top_k`: base64 of the low 32 bits of each returned item's key. None in an entry of version 0.1.0.
    returned: str | None = None

    @property
    def traffic_labels(self) -> TrafficLabels:
        return self.scenario, self.experiment, self.bucket, self.assignment

    @classmethod
    def from_result(cls, result: RankingResult, shadow: bool) -> "ResponseEntry":
        assignment = result.assignment
        return cls(
            request_id=result.request_id,
            time=get_wall_time(),
            scenario=result.scenario,
            experiment=assignment.experiment or "",
            bucket=assignment.bucket or "",
            assignment=get_assignment_label(assignment, shadow),
            split=assignment.split,
            split_since=assignment.split_since,
            model=assignment.scorer.name,
            degraded=result.degraded,
            microseconds=round(result.timings.total * 1e6),
            user=result.user,
            source=result.source,
            context={
                name: format_tags(value) if isinstance(value, list) else format_category(value)
                for name, value in result.context.items()
            },
            at=result.at,
            top_k=() if shadow or result.top_k is None else result.ids,
            features=() if shadow else _encode_features(result),
            returned="" if shadow or result.top_k is not None else _encode_returned(result.ids),
        )

    def decode_features(self) -> dict[int, dict[str, float | None]]:
        """Return the logged features, by the key that `hash_ids` gives each candidate."""
        if not self.features:
            return {}
        packed_keys, packed_values, *names = self.features
        keys = np.frombuffer(b64decode(packed_keys), "<i8").tolist()
        rows = np.frombuffer(b64decode(packed_values), "<f4").reshape(len(keys), len(names)).tolist()
        return {
            key: {name: None if math.isnan(value) else value for name, value in zip(names, row, strict=True)}
            for key, row in zip(keys, rows, strict=True)
        }


def _encode_returned(ids: Sequence[str]) -> str:
    return b64encode(hash_node_ids(USER_TYPE, ids).astype("<u4").tobytes()).decode()


def _encode_features(result: RankingResult) -> Sequence[str]:
    if result.features is None:
        return ()
    ids, (names, values) = result.ids[:MAX_LOGGED_FEATURE_ROWS], result.features
    rows: slice | Int64Array = slice(len(ids))
    if result.endpoint == "score" and len(ids) < len(result.ids):  # Its ids are not sorted.
        rows = np.argsort(-result.scores, kind="stable")[:MAX_LOGGED_FEATURE_ROWS]
        ids = [result.ids[row] for row in rows.tolist()]
    return (
        b64encode(np.array(hash_ids(ids), "<i8").tobytes()).decode(),
        b64encode(values[rows].tobytes()).decode(),
        *names,
    )


class ShownItemsEntry(NamedTuple):
    """A client's report of the items that it showed. The field order is stored."""

    request_id: str
    items: Sequence[Target]  # Keys, except in format 1.


class Outcome(NamedTuple):
    """The events of one edge type, target and user that name one response. The field order is stored."""

    target: int
    time: int  # Of the first.
    user: int = UNKNOWN_USER
    values: Mapping[str, float] = {}  # The sum of each attribute that is an experiment's `value`.


@dataclass(slots=True)
class Feedback:
    """The shown items and the outcomes of one response. It holds ids only as keys of the id dictionary."""

    position: int | None = None  # Of the response in the log. None until the response is counted.
    phase: int = 0
    reported: list[int] | None = None
    outcomes: dict[str, dict[tuple[int, int], Outcome]] = field(default_factory=dict)  # By edge type, target and user.

    @classmethod
    def decode(cls, payload: bytes | None) -> "Feedback":
        if not payload:
            return cls()
        position, phase, packed_keys, outcomes = orjson.loads(payload)
        reported = None if packed_keys is None else np.frombuffer(b64decode(packed_keys), "<i8").tolist()
        return cls(position, phase, reported, {edge_type: index_outcomes(rows) for edge_type, rows in outcomes.items()})

    def encode(self) -> bytes:
        packed_keys = None if self.reported is None else b64encode(np.array(self.reported, "<i8").tobytes()).decode()
        outcomes = {edge_type: [*map(tuple, by_key.values())] for edge_type, by_key in self.outcomes.items()}
        return orjson.dumps((self.position, self.phase, packed_keys, outcomes))

    def get_shown_items(self, response: ResponseEntry) -> Sequence[Target]:
        return response.top_k if self.reported is None else self.reported

    def find_credited_outcomes(self, response: ResponseEntry) -> dict[str, list[Outcome]]:
        """Return, by edge type, the outcomes of the response's user on an item that was shown.

        If no item counts as shown, any returned item can be credited. If the response has no user, anyone can.
        """
        if not self.outcomes:
            return {}
        key_mask, keys = -1, set(hash_ids(self.get_shown_items(response)))
        if self.reported is None and not keys:
            key_mask, keys = 0, {0}  # Every target matches.
            if response.returned is not None:
                key_mask, keys = 0xFFFFFFFF, set(np.frombuffer(b64decode(response.returned), "<u4").tolist())
        users = {UNKNOWN_USER, *hash_ids(filter(None, (response.user, response.source)))}
        return {
            edge_type: [
                outcome
                for outcome in by_key.values()
                if outcome.target & key_mask in keys and (not response.user or outcome.user in users)
            ]
            for edge_type, by_key in self.outcomes.items()
        }


def index_outcomes(rows: Iterable[Sequence[Any]]) -> dict[tuple[int, int], Outcome]:
    """Return the `Outcome` of each row of fields, by its target and its user."""
    return {(outcome.target, outcome.user): outcome for outcome in starmap(Outcome, rows)}


def encode_entry(entry: ResponseEntry | ShownItemsEntry) -> bytes:
    return orjson.dumps((FORMAT, isinstance(entry, ResponseEntry), *entry))


def decode_entry(payload: bytes) -> ResponseEntry | ShownItemsEntry:
    version, is_response, *fields = orjson.loads(payload)
    validate_format(version)
    return ResponseEntry(*fields) if is_response else ShownItemsEntry._make(fields)


def is_legacy_entry(payload: bytes) -> bool:
    return payload.startswith(b"[%d," % LEGACY_FORMAT)


def validate_format(version: int) -> None:
    if version not in (LEGACY_FORMAT, FORMAT):
        raise StoreError(f"The store's experiments have format {version}; expected {LEGACY_FORMAT} or {FORMAT}.")


def hash_request_id(request_id: str, shadow_bucket: str = "") -> bytes:
    """Return a request's 16-byte key. A shadow bucket's response has its own key, so no event is credited to it."""
    return xxhash.xxh3_128_digest(request_id.encode(), xxhash.xxh3_64_intdigest(shadow_bucket.encode()))
