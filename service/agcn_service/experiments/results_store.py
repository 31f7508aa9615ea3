"""The results and the feedback in Redis. All keys share a hash tag, so that one script changes them atomically."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from agcn_service.experiments.aggregates import Phase
from agcn_service.experiments.commands import MAX_BATCH_BYTES, build_script
from agcn_service.experiments.id_dictionary import IdDictionary
from agcn_service.experiments.impressions import FORMAT, LEGACY_FORMAT, Feedback, validate_format
from agcn_service.experiments.limits import (
    FEEDBACK_BYTES_FIELD,
    MAX_LOG_DELAY_MICROSECONDS,
    UNMATCHED_BYTES_FIELD,
    get_state_key,
    read_byte_limits,
    read_min_position,
)
from agcn_service.observability.families import MetricFamily
from agcn_service.store.client.client import Command, build_command
from agcn_service.store.log.store_logs import StoreLogs

_MAX_EXPIRED_PAGES = 500
_FEEDBACK_OVERHEAD_BYTES = 112  # A hash field and its key in the expiry list, without the value.


class CounterIncrement(NamedTuple):
    name: str
    labels: list[str]
    amount: int


@dataclass
class Results:
    """The state of the aggregation. It is stored as JSON, so the field names must not change."""

    answers: int = 0  # The cursor of the impression log: the position of its last counted entry.
    events: int = 0  # The cursor of the event log.
    unmatched: int = 0  # Events whose request id matches no logged response.
    unpublished: dict[str, int] = field(default_factory=dict)  # Counter increments that no worker has taken yet.
    forgotten: dict[int, int] = field(default_factory=dict)  # By user key, the position of a recent deletion.
    experiments: dict[str, list[Phase]] = field(default_factory=dict)
    sequence: int = 0  # Of the last counted entry of the impression log; 0 if unknown.
    pending_deletions: list[int] = field(default_factory=list)  # The keys of users whose rows are being deleted.
    deleted_row_count: int = 0  # Of the rows that those users can have, how many are deleted.
    legacy_feedback_pages: int = 0  # Leading elements of the expiry list whose feedback has format 1.
    legacy_position: int = 0  # No known entry of format 1 is after this position of the impression log.
    scrubbed_position: int = 0  # Entries of format 1 are scrubbed up to this position.

    @property
    def is_migrating(self) -> bool:
        return self.legacy_feedback_pages > 0 or self.scrubbed_position < self.legacy_position

    @property
    def needs_scrub(self) -> bool:
        """Whether an entry of format 1 may be counted, but not yet scrubbed."""
        return self.scrubbed_position < min(self.legacy_position, self.answers)

    def add_increment(self, family: MetricFamily, amount: int, *labels: str) -> None:
        if amount:
            series = " ".join((family.name, *labels))  # No name or label contains a space.
            self.unpublished[series] = self.unpublished.get(series, 0) + amount

    def pop_increments(self) -> list[CounterIncrement]:
        increments = []
        for series, amount in self.unpublished.items():
            name, *labels = series.split(" ")
            increments.append(CounterIncrement(name, labels, amount))
        self.unpublished = {}
        return increments


class _FeedbackTable(NamedTuple):
    hash_key: bytes
    expiry_key: bytes
    size_field: str  # The field of the state that counts its bytes.


_RESULTS_ADAPTER = TypeAdapter(Results)


class VersionConflictError(Exception):
    """Another worker has committed since the results were read."""


class ResultsStore:
    def __init__(self, logs: StoreLogs) -> None:
        self._logs = logs
        self._client = logs.client
        self._state_key = get_state_key(logs)
        self._lease_key = self._build_key("turn")
        self.feedback_key = self._build_key("feedback")
        self.expiry_key = self._build_key("ages")
        self._matched = _FeedbackTable(self.feedback_key, self.expiry_key, FEEDBACK_BYTES_FIELD)
        # Separate, so that unknown request ids cannot evict the feedback of real responses.
        self._unmatched = _FeedbackTable(
            self._build_key("unmatched"), self._build_key("unmatched_ages"), UNMATCHED_BYTES_FIELD
        )

    def get_rows_key(self, experiment: str, phase_number: int) -> bytes:
        """Return the key of a phase's hash, which maps a user's key and a group's name to the user's row."""
        return self._build_key("users", experiment, str(phase_number))

    async def try_acquire_lease(self, duration_ms: int) -> bool:
        """The lease only avoids duplicate work: the version check of `commit_results` makes each entry count once."""
        return bool(await self._client.read(build_command("SET", self._lease_key, 1, "NX", "PX", duration_ms)))

    async def read_results(self) -> tuple[int, Results]:
        """Return the version and the results."""
        command = build_command("HMGET", self._state_key, "version", "format", "results")
        version, stored_format, payload = await self._client.read(command)
        format_version = int(stored_format or FORMAT)
        validate_format(format_version)
        results = _RESULTS_ADAPTER.validate_json(payload or "{}")
        if format_version == LEGACY_FORMAT:
            results.legacy_feedback_pages = await self._client.read(build_command("LLEN", self.expiry_key))
            results.legacy_position = (await self._logs.impressions.read_extent()).last
        return int(version or 0), results

    async def read_feedback(self, request_keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = []
        while len(values) < len(request_keys):
            values += await self.read_feedback_page(request_keys[len(values) :])
        return values

    async def read_feedback_page(self, request_keys: Sequence[bytes], version: int | None = None) -> list[bytes | None]:
        """Read the feedback of as many leading `request_keys` as MAX_BATCH_BYTES allows, and of at least one.

        Raises:
            VersionConflictError: If the results no longer have `version`.
        """
        keys = [self._state_key, self._matched.hash_key, self._unmatched.hash_key]
        command = build_script("read_feedback", keys, MAX_BATCH_BYTES, *request_keys)
        actual_version, values = await self._client.read(command)
        if version not in (None, int(actual_version)):
            raise VersionConflictError
        return list(values)

    async def read_rows(self, rows_key: bytes, fields: Sequence[bytes], version: int) -> list[bytes | None]:
        """Read users' rows as of `version` of the results.

        Raises:
            VersionConflictError: If the results have a later version, whose rows can have columns that `version` lacks.
        """
        rows, actual_version = await self._client.execute_many(
            [build_command("HMGET", rows_key, *fields), build_command("HGET", self._state_key, "version")]
        )
        if version != int(actual_version or 0):
            raise VersionConflictError
        return list(rows)

    def build_feedback_writes(
        self, feedback: Mapping[bytes, Feedback], stored: Mapping[bytes, bytes | None], position: int
    ) -> list[Command]:
        """Build the writes that replace the `stored` values by `feedback`. New fields expire with `position`."""
        hset_arguments = defaultdict[_FeedbackTable, list[bytes]](list)
        new_keys = defaultdict[_FeedbackTable, bytes](bytes)
        size_changes = defaultdict[_FeedbackTable, int](int)
        newly_matched_keys = []
        for key, updated in feedback.items():
            value, old_value = updated.encode(), stored.get(key)
            if value == old_value:
                continue
            table = self._unmatched if updated.position is None else self._matched
            hset_arguments[table] += key, value
            size_changes[table] += len(value) + _FEEDBACK_OVERHEAD_BYTES
            if old_value is None:
                new_keys[table] += key
                continue
            old_table = self._unmatched if old_value.startswith(b"[null") else self._matched
            size_changes[old_table] -= len(old_value) + _FEEDBACK_OVERHEAD_BYTES
            if old_table != table:
                new_keys[table] += key
                newly_matched_keys.append(key)

        writes = [build_command("HDEL", self._unmatched.hash_key, *newly_matched_keys)] if newly_matched_keys else []
        for table, arguments in hset_arguments.items():
            writes.append(build_command("HSET", table.hash_key, *arguments))
        for table, keys in new_keys.items():
            writes.append(build_command("RPUSH", table.expiry_key, b"%016d" % position + keys))
        for table, size_change in size_changes.items():
            writes.append(build_command("HINCRBY", self._state_key, table.size_field, size_change))
        return writes

    async def commit_results(
        self, version: int, results: Results, writes: list[Command], allow_oom: bool = False
    ) -> bool:
        """Store `results` and run `writes`, atomically. Return False if another worker committed after `version`."""
        payload = _RESULTS_ADAPTER.dump_json(results)
        writes = [*writes, build_command("HSET", self._state_key, "format", FORMAT, "results", payload)]
        keys = [self._state_key]
        arguments: list[Any] = [version]
        for key, (command_name, _, *command_arguments) in writes:
            keys.append(key)
            arguments += command_name, len(command_arguments), *command_arguments
        return bool(await self._client.write(build_script("commit", keys, *arguments, allow_oom=allow_oom)))

    async def expire_feedback(self) -> None:
        """Delete the feedback and ids whose responses have left the log, and the oldest past their byte limits."""
        _, results = await self.read_results()
        if results.legacy_feedback_pages:
            return  # Unconverted feedback is not in the byte counts, and its conversion rotates the expiry list.
        limits = await read_byte_limits(self._logs)
        min_position = await read_min_position(self._logs)
        delayed_position = min_position - MAX_LOG_DELAY_MICROSECONDS
        await self._expire_table(self._matched, min_position, limits.feedback)
        await self._expire_table(self._unmatched, delayed_position, limits.unmatched)
        await IdDictionary(self._logs).expire_ids(delayed_position, limits.ids)

    async def _expire_table(self, table: _FeedbackTable, min_position: int, max_bytes: int) -> None:
        keys = [self._state_key, table.hash_key, table.expiry_key]
        command = build_script("expire", keys, table.size_field, _FEEDBACK_OVERHEAD_BYTES, min_position, max_bytes)
        for _ in range(_MAX_EXPIRED_PAGES):
            if not await self._client.write(command):
                break

    def _build_key(self, *parts: str) -> bytes:
        return self._logs.keys.build_key("results", *parts)
