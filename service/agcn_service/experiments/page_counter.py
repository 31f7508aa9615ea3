"""Counting one page of the impression log and of the event log: cursors, lost entries and deleted users."""

import asyncio
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple, cast

from agcn_core.graph.encoding import hash_node_id
from agcn_service.experiments.attribution import FeedbackJoiner, RequestEntries
from agcn_service.experiments.commands import MAX_BATCH_COUNT
from agcn_service.experiments.deleted_users import DELETION_WINDOW_MICROSECONDS
from agcn_service.experiments.goals import Goals, WindowAttribution
from agcn_service.experiments.id_dictionary import IdDictionary
from agcn_service.experiments.impressions import (
    Feedback,
    ResponseEntry,
    ShownItemsEntry,
    decode_entry,
    hash_request_id,
    is_legacy_entry,
    select_ids,
)
from agcn_service.experiments.log_pages import ImpressionLogEntry, read_log_page
from agcn_service.experiments.results_store import Results, ResultsStore
from agcn_service.experiments.user_rows import apply_row_changes, close_idle_phases
from agcn_service.observability.families import LOST_ENTRIES
from agcn_service.store.client.client import Command
from agcn_service.store.layout import USER_TYPE
from agcn_service.store.log import entries
from agcn_service.store.log.store_logs import StoreLogs

# A goal event without a request id waits this long, so that workers can log the responses that came before it.
DEFERRAL_SECONDS = 1
_PAGE_SIZE = MAX_BATCH_COUNT  # Entries of each log in one step, which blocks the event loop for a few milliseconds.


class _DecodedEntry(NamedTuple):
    position: int
    content: ResponseEntry | ShownItemsEntry | entries.Change
    request_key: bytes | None  # The key of the feedback that it changes.


class PageCounter:
    """Adds one page to `results`, which were read at `version`. Create one for each step."""

    def __init__(
        self, logs: StoreLogs, goals: Goals, results_store: ResultsStore, version: int, results: Results
    ) -> None:
        self.has_deferred_events = False
        self._goals = goals
        self._logs = logs
        self._results_store = results_store
        self._version = version
        self._results = results
        self._entries_by_request = defaultdict[bytes, RequestEntries](list)
        self._erase_until: dict[int, int] = {}  # By deleted user, the last position to erase in the impression log.

    async def count_page(self) -> tuple[list[Command] | None, int | None]:
        """Add the next page of each log to the results.

        Returns:
            The writes to commit with the results, or None if both logs are counted; and the position that was reached
            in a log that has more entries.

        Raises:
            VersionConflictError: If another worker has committed since the results were read.
        """
        results, logs = self._results, self._logs
        impressions_end = (await logs.impressions.read_extent()).last
        _, _, events_end, now = await logs.events.read_extent()
        page = await read_log_page(logs, results.answers)
        impressions = [_decode_impression(entry) for entry in page.entries]
        events = []
        # Impressions go first, so that a backlog does not make their events look unmatched.
        if not impressions or impressions[-1].position >= impressions_end:
            events = [_decode_event(*entry) for entry in await logs.events.read_page(results.events, count=_PAGE_SIZE)]
        for index, (position, change, _) in enumerate(events if self._goals.windows else ()):
            if position > now - DEFERRAL_SECONDS * 1_000_000 and self._goals.is_window_event(change):
                events, events_end, self.has_deferred_events = events[:index], 0, True
                break
        if not (impressions or events):
            return None, None

        stored_feedback, entry_count = await self._read_feedback([*impressions, *events])
        included_impressions = impressions[:entry_count]
        included_events = events[: entry_count - len(included_impressions)]
        self._track_entries(page.entries[:entry_count], page.oldest_position)
        writes = await self._count_entries(included_impressions, included_events, stored_feedback)

        if impressions and (len(included_impressions) < len(impressions) or results.answers < impressions_end):
            return writes, results.answers
        if events and (len(included_events) < len(events) or results.events < events_end):
            return writes, results.events
        return writes, None

    async def _read_feedback(self, page: list[_DecodedEntry]) -> tuple[dict[bytes, bytes | None], int]:
        """Return the stored feedback by request key, and the number of leading entries that it covers.

        One read is limited in bytes. The entries from the first whose feedback exceeds it are left for the next step.
        """
        keys = list(dict.fromkeys(entry.request_key for entry in page if entry.request_key))
        stored = dict(zip(keys, await self._results_store.read_feedback_page(keys, self._version), strict=False))
        covered = takewhile(lambda entry: entry.request_key is None or entry.request_key in stored, page)
        return stored, len(list(covered))

    def _track_entries(self, page: list[ImpressionLogEntry], oldest_position: int) -> None:
        """Count the entries that the log dropped before `page`, and schedule the scrub of its format 1 entries."""
        results = self._results
        if not page:
            return
        if oldest_position > results.answers and (results.sequence or not results.answers):
            results.add_increment(LOST_ENTRIES, max(0, page[0].sequence - results.sequence - 1))
        results.sequence = page[-1].sequence
        if legacy_positions := [entry.position for entry in page if is_legacy_entry(entry.payload)]:
            if not results.is_migrating:
                results.scrubbed_position = results.answers
            results.legacy_position = max(results.legacy_position, legacy_positions[-1])

    async def _count_entries(
        self, impressions: list[_DecodedEntry], events: list[_DecodedEntry], stored_feedback: dict[bytes, bytes | None]
    ) -> list[Command]:
        results_store, results = self._results_store, self._results
        dictionary = IdDictionary(self._logs)
        reports = [entry.content for entry in impressions if isinstance(entry.content, ShownItemsEntry)]
        await dictionary.store_ids(select_ids(item for report in reports for item in report.items))
        self._group_impressions(impressions)
        self._group_events(events)
        self._advance_cursors(impressions, events)

        # The worker that handles a deletion does both of these too, unless it fails first.
        await dictionary.remove_users(results.pending_deletions)
        await asyncio.gather(*(self._logs.impressions.erase_user(key, end) for key, end in self._erase_until.items()))

        feedback_by_request = {key: Feedback.decode(stored_feedback[key]) for key in self._entries_by_request}
        positions = [feedback.position for feedback in feedback_by_request.values() if feedback.position]
        earlier_responses = await self._read_responses(positions)
        windows = WindowAttribution(self._goals, results_store, self._version, results)
        joiner = FeedbackJoiner(results, self._goals, windows)
        for key, feedback in feedback_by_request.items():
            joiner.join_entries(feedback, earlier_responses.get(feedback.position or 0), self._entries_by_request[key])

        last_position = (impressions or events)[-1].position
        window_events = [entry.content for entry in events if self._goals.is_window_event(entry.content)]
        return [
            *await windows.credit_events(cast(list[entries.Event], window_events), joiner.row_changes),
            *results_store.build_feedback_writes(feedback_by_request, stored_feedback, last_position),
            *await apply_row_changes(results_store, self._version, results, joiner.row_changes),
            *close_idle_phases(results_store, results),
        ]

    def _group_impressions(self, impressions: list[_DecodedEntry]) -> None:
        """Group the entries by request. The responses of recently deleted users are marked for erasure instead."""
        for position, entry, request_key in impressions:
            if isinstance(entry, ResponseEntry) and entry.user and self._is_recently_deleted(entry.user, position):
                self._erase_until[hash_node_id(USER_TYPE, entry.user)] = position
            elif request_key and isinstance(entry, ResponseEntry | ShownItemsEntry):
                self._entries_by_request[request_key].append((position, entry))

    def _group_events(self, events: list[_DecodedEntry]) -> None:
        """Group the events by request, and schedule the deletions of users."""
        for position, change, request_key in events:
            if request_key and isinstance(change, entries.Event):
                self._entries_by_request[request_key].append((position, change))
            elif isinstance(change, entries.Deletion) and change.type == USER_TYPE:
                self._results.pending_deletions.append(change.key)
                self._results.forgotten[change.key] = position
                self._erase_until[change.key] = position + DELETION_WINDOW_MICROSECONDS

    def _advance_cursors(self, impressions: list[_DecodedEntry], events: list[_DecodedEntry]) -> None:
        """Move the cursors past these entries, and drop the deletions whose window the cursors have passed."""
        results = self._results
        if impressions:
            results.answers = impressions[-1].position
        if events:
            results.events = events[-1].position
        min_position = max(results.answers, results.events) - DELETION_WINDOW_MICROSECONDS
        results.forgotten = {key: position for key, position in results.forgotten.items() if position > min_position}

    def _is_recently_deleted(self, user_id: str, position: int) -> bool:
        if not self._results.forgotten:
            return False
        deletion_position = self._results.forgotten.get(hash_node_id(USER_TYPE, user_id), 0)
        return position < deletion_position + DELETION_WINDOW_MICROSECONDS

    async def _read_responses(self, positions: list[int]) -> dict[int, ResponseEntry]:
        """Return the responses at those of `positions` that are still in the impression log."""
        log = self._logs.impressions
        pages = await asyncio.gather(*(log.read_page(position - 1, position) for position in positions))
        decoded = {position: decode_entry(payload) for page in pages for position, payload in page if payload}
        return {position: entry for position, entry in decoded.items() if isinstance(entry, ResponseEntry)}


def _decode_impression(entry: ImpressionLogEntry) -> _DecodedEntry:
    content = decode_entry(entry.payload)
    shadow_bucket = content.bucket if isinstance(content, ResponseEntry) and content.assignment == "shadow" else ""
    return _DecodedEntry(entry.position, content, hash_request_id(content.request_id, shadow_bucket))


def _decode_event(position: int, payload: bytes) -> _DecodedEntry:
    change = entries.decode_change(payload)
    request_id = change.request_id if isinstance(change, entries.Event) else None
    return _DecodedEntry(position, change, hash_request_id(request_id) if request_id else None)
