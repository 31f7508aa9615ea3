"""Trimming the event log, and tracking the events that no file holds yet."""

from typing import NamedTuple

import orjson

from agcn_core.graph.schema import Schema
from agcn_core.timestamps import DAY
from agcn_service.store.client.client import build_command, build_script_command
from agcn_service.store.layout import Generation, GenerationProgress
from agcn_service.store.log.entries import decode_change
from agcn_service.store.log.event_batches import group_events_by_type
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.trimmed_events import TrimmedBlock, TrimmedEvents, list_attributes

_MAX_TRIM_PAGES = 50  # In one call, which then keeps up with 50,000 entries a second.
_ARCHIVE_FIELD, _ARCHIVE_HOLD_FIELD = "archived", "archive_hold"  # Of the state hash.


class LogStatus(NamedTuple):
    entries: int
    unexported_entries: int  # The entries from the oldest event on that neither the loaded files nor an export holds.
    unexported_seconds: float  # That event's age.
    unexported_share: float  # The fraction of the log's age or size limit that it has used. At 1 it is trimmed.
    newest_time: int | None  # Of all edges in the graph.


async def trim_events(logs: StoreLogs, generation: Generation, applied_position: int) -> None:
    """Drop the expired events up to `applied_position` and store their fingerprints, unless a load is running.

    While an archiver holds the log, only archived events are dropped.
    """
    lease = await logs.client.read(build_command("HGET", logs.keys.state, "lease"))
    now = (await logs.events.read_extent()).now
    if lease and int(lease) * 1000 > now:
        return  # A load is going to replay the log.
    if await _read_mark(logs, _ARCHIVE_HOLD_FIELD) > now:
        applied_position = min(applied_position, await read_archive_position(logs))
    schema = generation.schema
    trimmed_events = TrimmedEvents(logs)
    for _ in range(_MAX_TRIM_PAGES):
        if not (entries := await logs.events.read_expired(applied_position)):
            break
        changes = [(position, decode_change(payload)) for position, payload in entries]
        for edges in group_events_by_type(schema, changes, generation.metadata.renames):
            name = schema.edges[edges.edge_type].name
            await trimmed_events.append(TrimmedBlock(name, list_attributes(schema), False, edges.build_fingerprints()))
        # A load that began since the first check may have read the fingerprints already, and so needs these entries.
        if await logs.client.read(build_command("HGET", logs.keys.state, "lease")) != lease:
            break
        await logs.events.drop_until(entries[-1].position)


async def _read_mark(logs: StoreLogs, field: str) -> int:
    record = await logs.client.read(build_command("HGET", logs.keys.state, field))
    return int(orjson.loads(record)[0]) if record else 0


async def _raise_mark(logs: StoreLogs, field: str, position: int) -> None:
    await logs.client.write(build_script_command("set_maximum", [logs.keys.state], field, orjson.dumps([position])))


async def read_export_position(logs: StoreLogs, edge: str) -> int:
    """Return the log position up to which the edge type `edge` was exported, or 0 if it never was."""
    return await _read_mark(logs, f"exported:{edge}")


async def record_export(logs: StoreLogs, edge: str, position: int) -> None:
    """Raise the export position of the edge type `edge` to `position`. A lower value has no effect."""
    await _raise_mark(logs, f"exported:{edge}", position)


async def read_archive_position(logs: StoreLogs) -> int:
    """Return the log position up to which all events are archived."""
    return await _read_mark(logs, _ARCHIVE_FIELD)


async def record_archive(logs: StoreLogs, position: int) -> None:
    """Raise the position of `read_archive_position`."""
    await _raise_mark(logs, _ARCHIVE_FIELD, position)


async def hold_unarchived_events(logs: StoreLogs, duration_ms: int) -> None:
    """Keep workers from trimming the events that are not archived, for `duration_ms` from now."""
    await _raise_mark(logs, _ARCHIVE_HOLD_FIELD, (await logs.events.read_extent()).now + 1000 * duration_ms)


async def measure_backlog(logs: StoreLogs, after: int) -> tuple[float, int, float]:
    """Return the age in seconds and the number of the entries after `after`, and their share of the log's limits."""
    seconds, count = await logs.events.read_backlog(after)
    return seconds, count, max(seconds * 1000 / (logs.settings.log_days * DAY), count / logs.settings.log_entries)


async def build_log_status(logs: StoreLogs, schema: Schema, progress: GenerationProgress) -> LogStatus:
    """Measure the backlog of events that neither the loaded files nor an export holds.

    Args:
        logs: The store's logs.
        schema: The current generation's schema.
        progress: The current generation's progress.
    """
    saved_positions = []  # For each edge type with a backlog, the position up to which files hold its events.
    archive_position = await read_archive_position(logs)
    for edge_type, edge in enumerate(schema.edges):
        if event_range := progress.get_event_range(edge_type):
            first_position, last_position = event_range
            if (export_position := max(archive_position, await read_export_position(logs, edge.name))) < last_position:
                saved_positions.append(max(export_position, first_position - 1))
    seconds, entry_count, share = await measure_backlog(logs, min(saved_positions)) if saved_positions else (0, 0, 0)
    return LogStatus(
        entries=(await logs.events.read_extent()).length,
        unexported_entries=entry_count,
        unexported_seconds=seconds,
        unexported_share=share,
        newest_time=progress.newest_time,
    )
