"""The bounds of the feedback and the id dictionary, which follow those of the impression log."""

from typing import NamedTuple

from agcn_core.timestamps import DAY
from agcn_service.experiments.log_pages import read_log_page
from agcn_service.store.client.client import build_command
from agcn_service.store.client.server_info import read_memory
from agcn_service.store.log.store_logs import StoreLogs

# A response can be logged this long after its feedback and its ids: a worker buffers it for up to 15 s.
MAX_LOG_DELAY_MICROSECONDS = 60_000_000
# The fields of the state hash that count each table's bytes.
FEEDBACK_BYTES_FIELD = "feedback_bytes"
UNMATCHED_BYTES_FIELD = "unmatched_bytes"
_ID_BYTES_FIELD = "id_bytes"
_MAX_MEMORY_SHARE = 0.9


class ByteLimits(NamedTuple):
    feedback: int
    unmatched: int
    ids: int


def get_state_key(logs: StoreLogs) -> bytes:
    return logs.keys.build_key("results", "state")


async def read_byte_limits(logs: StoreLogs) -> ByteLimits:
    """Divide `store.impression_log_mb`, or two thirds of the memory that all other data leaves if that is less."""
    total_bytes = logs.settings.impression_log_mb << 20
    state_key = get_state_key(logs)
    used_bytes, max_bytes = await read_memory(logs.client, state_key)
    if max_bytes:
        command = build_command("HMGET", state_key, FEEDBACK_BYTES_FIELD, UNMATCHED_BYTES_FIELD, _ID_BYTES_FIELD)
        sizes = await logs.client.read(command)
        available_bytes = int(_MAX_MEMORY_SHARE * max_bytes) - used_bytes + sum(int(size or 0) for size in sizes)
        total_bytes = max(0, min(total_bytes, available_bytes * 2 // 3))
    return ByteLimits(feedback=total_bytes // 2, unmatched=total_bytes // 8, ids=total_bytes * 3 // 8)


async def read_min_position(logs: StoreLogs) -> int:
    """Return the position before which every entry has left the impression log or is past `store.log_days`."""
    extent = await logs.impressions.read_extent()
    oldest_position = (await read_log_page(logs, 0, max_entries=0)).oldest_position
    max_age_microseconds = int(logs.settings.log_days * DAY * 1000)
    return max(oldest_position or max(extent.now, extent.last) + 1, extent.now - max_age_microseconds)
