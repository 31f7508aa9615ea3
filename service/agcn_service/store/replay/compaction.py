"""Trimming the values that event ingestion appends to. A trim does not change what readers see."""

from collections.abc import Sequence

import numpy as np

from agcn_core.graph.adjacency import Graph
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import count_content_words, get_row_dtype, pack_records
from agcn_core.graph.schema import Schema
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import RedisClient, build_command, build_script_command
from agcn_service.store.layout import (
    OLDER_ROW_DTYPE,
    OLDER_ROWS_TABLE,
    RECENT_ROW_DTYPE,
    USER_TYPE,
    Generation,
    select_newest_edges,
)

_MAX_TRIM_BYTES = 512 << 10  # Of the records in one pipeline.
_MAX_TRIM_RECORDS = 128


def pack_older_rows(schema: Schema, graph: Graph, slot: int, cap: int) -> bytes:
    """Return the rows that `cap` removes from the node in `slot`, as OLDER_ROW_DTYPE. Only users keep such rows."""
    node = graph.nodes[slot]
    if schema.types[node["type"]] != USER_TYPE:
        return b""
    removed = slice(node["start"], max(node["start"], node["end"] - cap))
    rows = np.empty(removed.stop - removed.start, OLDER_ROW_DTYPE)
    rows["neighbour"] = graph.neighbour[removed]
    rows["row_type"] = graph.row_type[removed]
    return rows.tobytes()


async def trim_records(client: RedisClient, generation: Generation, nodes: Sequence[int]) -> None:
    """Trim the records of the node keys `nodes` to the cap, keeping rows that are appended concurrently."""
    record_count = max(1, min(_MAX_TRIM_RECORDS, _MAX_TRIM_BYTES // generation.max_row_bytes))
    for chunk in split_by_count(nodes, record_count):
        await _trim_chunk(client, generation, chunk)


async def _trim_chunk(client: RedisClient, generation: Generation, nodes: Sequence[int]) -> None:
    schema, cap = generation.schema, generation.metadata.cap
    record_keys = generation.build_keys(nodes)
    records = await client.execute_many([build_command("GET", record_key) for record_key in record_keys])
    commands = []
    for node, record_key, record in zip(nodes, record_keys, records, strict=True):
        if record is None:
            continue
        cache = RecordCache(
            schema, 1, len(record) // get_row_dtype(schema).itemsize + count_content_words(schema, record)
        )
        cache.put_records(np.array([node], np.int64), [record])
        [trimmed] = pack_records(schema, cache.graph, [cache.ids[node]], cap)
        older_rows = pack_older_rows(schema, cache.graph, 0, cap)
        keys = [generation.cursor_keys[generation.get_partition(node)], record_key]
        if older_rows:
            keys += generation.build_keys([node], OLDER_ROWS_TABLE)
        commands.append(build_script_command("replace_prefix", keys, record, trimmed, older_rows))
    await client.execute_many(commands, write=True)


async def trim_recent_edges(client: RedisClient, generation: Generation, edge_type: int) -> None:
    """Trim the recent edges of `edge_type` to the newest RECENT_EVENT_COUNT, keeping concurrent appends."""
    content = await client.read(build_command("GET", generation.recent_keys[edge_type])) or b""
    rows = np.frombuffer(content, RECENT_ROW_DTYPE)
    kept = rows[select_newest_edges(rows["time"], rows["target"])].tobytes()
    keys = [generation.progress_key, generation.recent_keys[edge_type]]
    await client.write(build_script_command("replace_prefix", keys, content, kept))
