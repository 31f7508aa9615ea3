"""Pages of the impression log that are bounded in bytes."""

from typing import NamedTuple

from agcn_service.experiments.commands import MAX_BATCH_BYTES, MAX_BATCH_COUNT, build_script
from agcn_service.store.log.store_logs import StoreLogs
from agcn_service.store.log.streams import MAX_LOG_POSITION


class ImpressionLogEntry(NamedTuple):
    position: int
    owners: bytes
    payload: bytes
    sequence: int  # The number of entries ever appended, up to and including this one.


class ImpressionLogPage(NamedTuple):
    oldest_position: int  # Of the whole log; 0 if it is empty.
    entries: list[ImpressionLogEntry]


async def read_log_page(
    logs: StoreLogs, after: int, until: int = MAX_LOG_POSITION, max_entries: int = MAX_BATCH_COUNT
) -> ImpressionLogPage:
    """Read the first entries with `after` < position <= `until`."""
    log_key = logs.keys.build_key("impressions", "log")
    command = build_script("read_log", [log_key], after + 1, until, max_entries, MAX_BATCH_BYTES)
    oldest_id, rows = await logs.client.read(command)
    entries = [
        ImpressionLogEntry(_parse_position(stream_id), owners, payload, int(sequence))
        for stream_id, owners, payload, sequence in rows
    ]
    return ImpressionLogPage(_parse_position(oldest_id), entries)


def _parse_position(stream_id: bytes) -> int:
    """A stream id is the position followed by "-0"."""
    return int(stream_id[:-2])
