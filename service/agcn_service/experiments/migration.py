"""Converting format 1, which holds shown and clicked ids as text, a page at a time.

Each function updates `results`, which the caller commits. Effects outside that commit are idempotent.
"""

import numpy as np
import orjson

from agcn_core.graph.encoding import hash_node_id
from agcn_service.experiments.deleted_users import find_deleted_users
from agcn_service.experiments.id_dictionary import IdDictionary
from agcn_service.experiments.impressions import (
    Feedback,
    ShownItemsEntry,
    decode_entry,
    hash_ids,
    index_outcomes,
    is_legacy_entry,
)
from agcn_service.experiments.log_pages import read_log_page
from agcn_service.experiments.results_store import Results, ResultsStore
from agcn_service.store.client.client import Command, build_command
from agcn_service.store.layout import pack_key
from agcn_service.store.log.store_logs import StoreLogs

_REPORT_OWNER = hash_node_id("format 1 report", "")  # A key that no user has.
_FIELD_BYTES = 16  # Of an expiry list element's time, and of each request key after it.


async def convert_feedback_page(
    logs: StoreLogs, results_store: ResultsStore, version: int, results: Results
) -> list[Command]:
    """Convert the feedback of the first element of the expiry list, whose converted keys go to the list's end."""
    page = await logs.client.read(build_command("LINDEX", results_store.expiry_key, 0)) or b""
    time_ms, *keys = [page[start : start + _FIELD_BYTES] for start in range(0, len(page), _FIELD_BYTES)] or [b"0"]
    values = await results_store.read_feedback_page(keys, version)
    converted = {}
    reported_ids: list[str] = []
    for key, value in zip(keys, values, strict=False):
        if value is not None:
            position, phase, reported, outcomes = orjson.loads(value)
            reported_ids += reported or ()
            for edge_type, times in outcomes.items():
                outcomes[edge_type] = index_outcomes(zip(hash_ids(times), times.values(), strict=True))
            converted[key] = Feedback(position, phase, None if reported is None else hash_ids(reported), outcomes)
    await IdDictionary(logs).store_ids(reported_ids)
    if remaining_keys := keys[len(values) :]:
        writes = [build_command("LSET", results_store.expiry_key, 0, time_ms + b"".join(remaining_keys))]
    else:
        writes = [build_command("LPOP", results_store.expiry_key)]
        results.legacy_feedback_pages -= 1
    if converted:
        writes.append(build_command("HDEL", results_store.feedback_key, *converted))
    return writes + results_store.build_feedback_writes(converted, stored={}, position=int(time_ms) * 1000)


async def scrub_log_page(logs: StoreLogs, results: Results) -> None:
    """Remove the counted format 1 entries that a deletion cannot reach, or did not.

    A report has no owners, and its feedback now holds all its items. A response is erased if it refers to a user whose
    deletion preceded its arrival in the log.
    """
    until = min(results.legacy_position, results.answers)
    page = (await read_log_page(logs, results.scrubbed_position, until)).entries
    report_positions = []
    references: list[tuple[int, int]] = []  # An owner's key, and the position of its entry.
    for position, owners, payload, _ in page:
        if not is_legacy_entry(payload):
            continue
        if isinstance(decode_entry(payload), ShownItemsEntry):
            report_positions.append(position)
        references += [(key, position) for key in np.frombuffer(owners, "<i8").tolist()]
    deletions = await find_deleted_users(logs, (key for key, _ in references))
    erase_until = {
        key: position for key, position in references if key in deletions and deletions[key].covers_position(position)
    }
    for key, position in erase_until.items():
        await logs.impressions.erase_user(key, position)
    if report_positions:
        # Erasing through the owners index keeps the log's byte count correct, which XDEL would not.
        members = (part for position in report_positions for part in (0, pack_key(_REPORT_OWNER) + b"%d" % position))
        await logs.client.write(build_command("ZADD", logs.keys.build_key("impressions", "owners"), *members))
        await logs.impressions.erase_user(_REPORT_OWNER)
    results.scrubbed_position = page[-1].position if page else until
