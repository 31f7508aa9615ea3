"""Writing responses to the impression log, off the request path."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import Config
from agcn_core.graph.encoding import hash_node_id
from agcn_core.timestamps import SECOND, get_wall_time
from agcn_service.experiments.commands import split_batches
from agcn_service.experiments.deleted_users import find_deleted_users
from agcn_service.experiments.id_dictionary import IdDictionary
from agcn_service.experiments.impressions import (
    ResponseEntry,
    ShownItemsEntry,
    decode_entry,
    encode_entry,
    hash_ids,
    select_ids,
)
from agcn_service.experiments.updater import ResultsUpdater
from agcn_service.observability import families
from agcn_service.observability.metrics import Metrics
from agcn_service.results import RankingResult
from agcn_service.store.errors import StoreError
from agcn_service.store.graph_store import GraphStore
from agcn_service.store.layout import USER_TYPE, pack_key
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.streams import PendingEntry

MAX_BUFFERED_BYTES = 32 << 20  # Of the responses that one worker has not yet written.
BUFFER_TIMEOUT_MS = 15 * SECOND  # The longest that a response stays buffered. It covers a failover.
_MAX_INLINE_BYTES = 16 << 10  # A larger response is logged with keys instead of its item ids.
_LEASE_MS = 500
_EXPIRY_INTERVAL_SECONDS = 2
_ERASE_TIMEOUT_SECONDS = 2  # The longest that a deletion waits for the logs to be counted.


class _BufferedResponse(NamedTuple):
    time: int
    owner_ids: Sequence[str]  # The users whose deletion erases it.
    payload: bytes
    has_user_targets: bool


_OwnedResponses = list[tuple[_BufferedResponse, list[int]]]  # Each response with the keys of its owners.


class Recorder:
    """Buffers one worker's responses, and logs them in the background. Call `configure` before any other method.

    Args:
        store: The store that holds the logs and the results.
        metrics: The worker's metrics.
    """

    def __init__(self, store: GraphStore, metrics: Metrics) -> None:
        self._client = store.client
        self._metrics = metrics
        self._buffer: deque[_BufferedResponse] = deque()
        self._buffered_bytes = 0
        self._last_expiry_time = 0.0
        self._write_lock = asyncio.Lock()

    def configure(self, config: Config) -> None:
        """Use the scenarios and the store settings of `config` from now on."""
        self._logs = StoreLogs(self._client, config.store)
        self._updater = ResultsUpdater(config, self._logs, self._metrics)
        self._dictionary = IdDictionary(self._logs)
        self._node_types = {name: TASK_TYPES[scenario.task] for name, scenario in config.scenarios.items()}

    def record(self, result: RankingResult, shadow: bool = False) -> None:
        """Buffer a response for the impression log. If the buffer is full, count it as lost.

        Args:
            result: The request's result.
            shadow: Whether the result is from a shadow bucket.
        """
        response = ResponseEntry.from_result(result, shadow)
        payload = encode_entry(response)
        if self._buffered_bytes + len(payload) > MAX_BUFFERED_BYTES:
            self._metrics.increment(families.LOST_ENTRIES)
            return
        self._buffered_bytes += len(payload)
        # A reload can remove a scenario while its requests are in flight.
        source_type, target_type = self._node_types.get(response.scenario, (USER_TYPE, USER_TYPE))
        owner_ids = [response.user] if response.user else []
        if source_type == USER_TYPE and response.source and response.source != response.user:
            owner_ids.append(response.source)
        self._buffer.append(_BufferedResponse(response.time, owner_ids, payload, target_type == USER_TYPE))

    async def flush(self) -> None:
        """Write the buffered responses, and update the results. Call it a few times per second.

        After a store error, the responses stay buffered for the next call, until BUFFER_TIMEOUT_MS.
        """
        try:
            if time.monotonic() > self._last_expiry_time + _EXPIRY_INTERVAL_SECONDS:
                self._last_expiry_time = time.monotonic()
                # This comes first: on a full store, nothing else can succeed.
                await self._updater.aggregator.expire_feedback()
            await self.write_buffer()
            if await self._updater.aggregator.results_store.try_acquire_lease(_LEASE_MS):
                await self._updater.catch_up(_LEASE_MS / 1000)
        except StoreError:
            self._metrics.increment(families.LOG_FAILURES)
        async with self._write_lock:
            while self._buffer and self._buffer[0].time < get_wall_time() - BUFFER_TIMEOUT_MS:
                self._remove_oldest_response()
                self._metrics.increment(families.LOST_ENTRIES)

    async def record_shown_items(self, request_id: str, items: Sequence[str]) -> None:
        """Log a client's report of the items that it showed.

        Args:
            request_id: The id of the response that the items came from.
            items: The ids of the shown items, in order.

        Raises:
            StoreError: If the write fails.
        """
        await self._dictionary.store_ids(items)
        await self._logs.impressions.append([(None, encode_entry(ShownItemsEntry(request_id, hash_ids(items))))])

    async def erase_user(self, user_id: str) -> None:
        """Remove a user's id from all data that experiments store.

        Buffered responses, in this and in other workers, are checked against the tombstones when they are written.

        Args:
            user_id: The id of a user whose deletion has been committed.

        Raises:
            StoreError: If a read or a write fails.
        """
        user_key = hash_node_id(USER_TYPE, user_id)
        await self._logs.impressions.erase_user(user_key)
        await self._dictionary.remove_users([user_key])
        await self._updater.catch_up_with_deferred(_ERASE_TIMEOUT_SECONDS, finish_migration=True)

    async def write_buffer(self) -> None:
        """Append the buffered responses to the impression log. After a StoreError, the remainder stays buffered."""
        async with self._write_lock:
            for batch in split_batches(list(self._buffer), lambda response: len(response.payload)):
                await self._write_batch(batch)
                for _ in batch:
                    self._remove_oldest_response()

    def _remove_oldest_response(self) -> None:
        self._buffered_bytes -= len(self._buffer.popleft().payload)

    async def _write_batch(self, batch: list[_BufferedResponse]) -> None:
        """Log the responses of `batch`, except those of deleted users."""
        keys = iter(hash_ids(owner_id for buffered in batch for owner_id in buffered.owner_ids))
        owned_responses = [(buffered, [next(keys) for _ in buffered.owner_ids]) for buffered in batch]
        deleted_keys = await self._erase_deleted_owners(owned_responses)
        pending_entries = []
        dictionary_ids: list[str] = []
        for buffered, owner_keys in owned_responses:
            if not deleted_keys.isdisjoint(owner_keys):
                continue
            payload = buffered.payload
            needs_keys = buffered.has_user_targets or len(payload) > _MAX_INLINE_BYTES
            if needs_keys and isinstance(response := decode_entry(payload), ResponseEntry):
                dictionary_ids += select_ids(response.top_k)
                payload = encode_entry(response._replace(top_k=hash_ids(response.top_k)))
            pending_entries.append(PendingEntry(b"".join(map(pack_key, owner_keys)), b"", payload))
        if pending_entries:
            await self._dictionary.store_ids(dictionary_ids)
            await self._logs.impressions.append_entries(pending_entries)
            # For a deletion that committed between the lookup and the append.
            await self._erase_deleted_owners(owned_responses)

    async def _erase_deleted_owners(self, owned_responses: _OwnedResponses) -> set[int]:
        """Erase the log entries of the owners whose deletion covers their response, and return those owners."""
        deletions = await find_deleted_users(self._logs, (key for _, keys in owned_responses for key in keys))
        deleted_keys = {
            key
            for buffered, owner_keys in owned_responses
            for key in owner_keys
            if key in deletions and deletions[key].covers_position(buffered.time * 1000)
        }
        for key in deleted_keys:
            await self._logs.impressions.erase_user(key)
        return deleted_keys
