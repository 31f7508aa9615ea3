"""The rows of counts that a phase keeps for each user and group, so that the sums of products can be updated.

Each function updates `results`, and returns the writes that the caller commits with it.
"""

from collections import defaultdict
from itertools import chain, islice
from typing import NamedTuple

import orjson

from agcn_core.graph.encoding import hash_node_ids
from agcn_core.timestamps import DAY, get_wall_time
from agcn_service.experiments.aggregates import USERS, Phase, RowChange
from agcn_service.experiments.commands import MAX_BATCH_COUNT
from agcn_service.experiments.results_store import Results, ResultsStore
from agcn_service.store.client.client import Command, build_command
from agcn_service.store.layout import USER_TYPE, pack_key

EXPOSURE_FIELD = "@"  # In place of a group's name: the field that has the times of a user's requests.
_MAX_CLOSED_PHASES = 20  # In one step.
_PHASE_IDLE_TIMEOUT_MS = 90 * DAY  # A phase without a response for this long is closed, and its rows are deleted.


class GroupKey(NamedTuple):
    experiment: str
    phase_number: int
    group_name: str


RowChanges = dict[GroupKey, dict[str | None, RowChange]]  # By group and user id, the change of each column.


async def apply_row_changes(
    results_store: ResultsStore, version: int, results: Results, row_changes: RowChanges
) -> list[Command]:
    """Add `row_changes` to the users' rows and to their groups' sums."""
    writes = []
    for (experiment, phase_number, group_name), changes in row_changes.items():
        phase = results.experiments[experiment][phase_number - 1]
        if phase.closed:
            continue
        group = phase.groups[group_name]
        if anonymous_change := changes.pop(None, None):  # A forced request need not have a user.
            group.apply_changes([[]], [anonymous_change])
        if not changes:
            continue
        rows_key = results_store.get_rows_key(experiment, phase_number)
        user_keys = hash_node_ids(USER_TYPE, filter(None, changes)).tolist()
        fields = [build_row_field(user_key, group_name) for user_key in user_keys]
        stored_rows = await results_store.read_rows(rows_key, fields, version)
        for change, stored_row in zip(changes.values(), stored_rows, strict=True):
            change[USERS] = int(stored_row is None)
        new_rows = group.apply_changes([orjson.loads(row or "[]") for row in stored_rows], list(changes.values()))
        pairs = zip(fields, map(orjson.dumps, new_rows), strict=True)
        writes.append(build_command("HSET", rows_key, *chain.from_iterable(pairs)))
    return writes


def delete_pending_rows(results_store: ResultsStore, results: Results) -> list[Command]:
    """Delete the next MAX_BATCH_COUNT rows that deleted users can have. The sums keep those users' contributions.

    Nothing is counted until all are deleted, so the phases and groups are the same at every call.
    """
    rows = (
        (experiment, phase.number, group_name, user_key)
        for experiment, phase in _list_open_phases(results)
        for group_name in (*phase.groups, EXPOSURE_FIELD)
        for user_key in results.pending_deletions
    )
    batch = list(islice(rows, results.deleted_row_count, results.deleted_row_count + MAX_BATCH_COUNT))
    fields_by_key = defaultdict[bytes, list[bytes]](list)
    for experiment, phase_number, group_name, user_key in batch:
        rows_key = results_store.get_rows_key(experiment, phase_number)
        fields_by_key[rows_key].append(build_row_field(user_key, group_name))
    results.deleted_row_count += MAX_BATCH_COUNT
    if len(batch) < MAX_BATCH_COUNT:
        results.pending_deletions = []
        results.deleted_row_count = 0
    return [build_command("HDEL", rows_key, *fields) for rows_key, fields in fields_by_key.items()]


def close_idle_phases(results_store: ResultsStore, results: Results) -> list[Command]:
    writes: list[Command] = []
    min_time = get_wall_time() - _PHASE_IDLE_TIMEOUT_MS
    for experiment, phase in _list_open_phases(results):
        if phase.last < min_time and len(writes) < _MAX_CLOSED_PHASES:
            phase.closed = True
            writes.append(build_command("UNLINK", results_store.get_rows_key(experiment, phase.number)))
    return writes


def _list_open_phases(results: Results) -> list[tuple[str, Phase]]:
    return [(name, phase) for name, phases in results.experiments.items() for phase in phases if not phase.closed]


def build_row_field(user_key: int, group_name: str) -> bytes:
    return pack_key(user_key) + group_name.encode()
