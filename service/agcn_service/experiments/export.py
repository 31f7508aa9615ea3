"""Exporting shown items and their clicks as labelled pairs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import Config
from agcn_core.progress import create_progress_bar
from agcn_core.tables.writer import get_output_format, write_table
from agcn_service.experiments.aggregator import ResultsAggregator
from agcn_service.experiments.deleted_users import find_deleted_users
from agcn_service.experiments.id_dictionary import IdDictionary
from agcn_service.experiments.impressions import (
    Feedback,
    ResponseEntry,
    decode_entry,
    hash_ids,
    hash_request_id,
    select_ids,
)
from agcn_service.experiments.log_pages import read_log_page
from agcn_service.experiments.results_store import ResultsStore
from agcn_service.store.blocking import connect_blocking
from agcn_service.store.layout import USER_TYPE
from agcn_service.store.log.store_logs import StoreLogs

_BATCH_ROW_COUNT = 50_000
_PAIR_COLUMNS = {
    "source": pa.string(),
    "target": pa.string(),
    "at": pa.timestamp("ms", "UTC"),
    "label": pa.int8(),
    "case": pa.string(),
}
_RESPONSE_FIELDS = ("experiment", "bucket", "model", "degraded")
_EXTRA_COLUMNS = {"position": pa.int32(), **dict.fromkeys(_RESPONSE_FIELDS, pa.string())}


class _JoinedResponse(NamedTuple):
    response: ResponseEntry
    feedback: Feedback
    targets: list[tuple[int, str | None]]  # The key and id of each shown target. A deleted or evicted id is None.


def export_pairs(config: Config, url: str, scenario: str, file: Path) -> int:
    """Write a labelled pair for each shown item in the impression log.

    Args:
        config: The project's configuration.
        url: The store's URL.
        scenario: The name of the scenario whose responses are exported.
        file: The output file, whose extension selects the format.

    Returns:
        The number of rows written.

    Raises:
        AgcnError: If `scenario` or the extension of `file` is unknown.
        StoreError: If a command to the store fails.
    """
    settings = config.get_scenario(scenario)
    goal = config.get_goal_edge_type(scenario)
    node_types = TASK_TYPES[settings.task]
    get_output_format(file)  # Rejects an unknown extension before the logs are read.
    context_columns = {name: pa.string() for name in settings.context if name not in _PAIR_COLUMNS}
    feature_columns = dict.fromkeys(settings.candidate_features, pa.float32())
    schema = pa.schema(_PAIR_COLUMNS | _EXTRA_COLUMNS | context_columns | feature_columns)
    row_count = 0
    with (
        connect_blocking(url, config.store) as (portal, logs),
        create_progress_bar("Exporting", unit="responses") as progress_bar,
    ):
        end_position = portal.call(_count_logs, config, logs)

        def generate_batches() -> Iterator[pa.RecordBatch]:
            nonlocal row_count
            position = 0
            rows = []
            while position < end_position:
                position, responses = portal.call(_read_responses, logs, scenario, node_types, position, end_position)
                rows += [row for joined in responses for row in _build_rows(joined, goal, settings.context)]
                progress_bar.update(len(responses))
                if len(rows) >= _BATCH_ROW_COUNT or position >= end_position:
                    yield pa.RecordBatch.from_pylist(rows, schema)
                    row_count += len(rows)
                    rows = []

        write_table(pa.RecordBatchReader.from_batches(schema, generate_batches()), file)
    return row_count


async def _count_logs(config: Config, logs: StoreLogs) -> int:
    """Count the clicks that a stopped service left uncounted, and return the cursor of the impression log."""
    aggregator = ResultsAggregator(config, logs)
    async for _ in aggregator.run_steps():
        pass
    _, results = await aggregator.results_store.read_results()
    return results.answers


async def _read_responses(
    logs: StoreLogs, scenario: str, node_types: tuple[str, str], after: int, until: int
) -> tuple[int, list[_JoinedResponse]]:
    """Read one page of the log. Return its last position, and its responses of `scenario`."""
    page = (await read_log_page(logs, after, until)).entries
    entries = {entry.position: decode_entry(entry.payload) for entry in page}
    responses = {
        position: entry
        for position, entry in entries.items()
        if isinstance(entry, ResponseEntry) and entry.scenario == scenario
    }
    request_keys = [hash_request_id(response.request_id) for response in responses.values()]
    stored_feedback = await ResultsStore(logs).read_feedback(request_keys)
    joined = zip(responses.items(), map(Feedback.decode, stored_feedback), strict=True)
    # Comparing positions omits shadows, duplicates, and responses whose feedback has expired.
    matches = [(response, feedback) for (position, response), feedback in joined if feedback.position == position]
    return page[-1].position if page else until, await _resolve_targets(logs, matches, node_types)


async def _resolve_targets(
    logs: StoreLogs, matches: list[tuple[ResponseEntry, Feedback]], node_types: tuple[str, str]
) -> list[_JoinedResponse]:
    """Look up the ids of the shown targets, and omit deleted users. `node_types` are the source's and the targets'."""
    source_type, target_type = node_types
    shown_items = [feedback.get_shown_items(response) for response, feedback in matches]
    shown_keys = [hash_ids(items) for items in shown_items]
    owner_keys = [
        hash_ids(filter(None, (response.user, response.source if source_type == USER_TYPE else None)))
        for response, _ in matches
    ]
    dictionary_keys = (item for items in shown_items for item in items if isinstance(item, int))
    dictionary_ids = await IdDictionary(logs).read_ids(dictionary_keys)
    user_keys = [*owner_keys, *shown_keys] if target_type == USER_TYPE else owner_keys
    deletions = await find_deleted_users(logs, (key for keys in user_keys for key in keys))
    joined = []
    for (response, feedback), keys, owners in zip(matches, shown_keys, owner_keys, strict=True):
        position = response.time * 1000
        deleted = {key for key in (*owners, *keys) if key in deletions and deletions[key].covers_position(position)}
        if deleted.isdisjoint(owners):
            ids = select_ids(response.top_k)
            inline_ids = dict(zip(hash_ids(ids), ids, strict=True))
            omitted = deleted if target_type == USER_TYPE else ()
            targets = [
                (key, None if key in omitted else inline_ids.get(key) or dictionary_ids.get(key)) for key in keys
            ]
            joined.append(_JoinedResponse(response, feedback, targets))
    return joined


def _build_rows(joined: _JoinedResponse, goal: str, context: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    response, feedback, targets = joined
    if response.source is None:
        return
    clicks = feedback.find_credited_outcomes(response).get(goal, [])
    clicked_keys = {click.target for click in clicks}
    # A click that a lagging clock dated before its response would otherwise be in the graph that predicts it.
    at = min([response.at, *(click.time for click in clicks)])
    extras = {name: getattr(response, name) or None for name in _RESPONSE_FIELDS}
    extras |= {name: response.context.get(name) or None for name in context}
    features = response.decode_features()
    for rank, (key, target) in enumerate(targets, 1):
        if target is not None:
            pair = {"source": response.source, "target": target, "at": at, "label": int(key in clicked_keys)}
            yield {**features.get(key, {}), "position": rank, **extras, **pair, "case": response.request_id}
