"""Key names, generation metadata and the reads that both readers and writers need. See `docs/store.md`."""

import itertools
import struct
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from agcn_core.arrays import Int64Array
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.records import get_max_row_count, get_row_dtype
from agcn_core.graph.schema import Schema
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.errors import StoreError

STORE_FORMAT = 1
USER_TYPE = "user"  # The node type whose full history is kept, and whose log entries can be erased.
ITEM_TYPE = "item"
# A table's name is the part of a Redis key between the partition's prefix and the packed node key.
RECORD_TABLE = b""
OLDER_ROWS_TABLE = b"o"
ITEM_INDEX_TABLE = b"r"
LABELS_TABLE = b"l"
HIDDEN_TABLE = b"h"  # For each partition, under its number, the set of its hidden nodes.
ITEM_PAGES_TABLE = b"a"  # Likewise, a hash of pages of `ItemAttributes`, by the key of their first item.
CHANGED_ITEMS_TABLE = b"c"  # Likewise, the set of its items that were updated since the load.
OLDER_ROW_DTYPE = np.dtype([("neighbour", "<i8"), ("row_type", "u1")])
RECENT_ROW_DTYPE = np.dtype([("time", "<i8"), ("target", "<i8")])
_LOW_BITS = 2**20 - 1  # A graph's hash table uses the bits above these.
_SET_SCAN_COUNT = 1000
_OVERRIDES_PAGE_BYTES = 256 << 10
_MAX_OVERRIDES_SCAN_COUNT = 500

# A flat JSON object: position, type, id, hidden, deleted_at, deleted_position, and "a:NAME" for each attribute.
# Numbers are strings, because Lua's JSON encoder keeps only 14 digits.
Override = dict[str, Any]

Codes = TypeVar("Codes", int, Int64Array)

pack_key = struct.Struct("<q").pack


def get_text_table(content_index: int) -> bytes:
    """Return the table of the stored texts of one of `Schema.node_content_columns`."""
    return b"t%c" % content_index


class GenerationMetadata(BaseModel):
    """The stored description of a generation. `edges` and `nodes` count the files, and not later events."""

    model_config = ConfigDict(frozen=True)
    format: int = STORE_FORMAT
    generation: int
    graph_schema: Schema
    cap: int
    partitions: int
    edges: int = 0
    nodes: int = 0
    label_buckets: int = 1
    identified: tuple[str, ...] = ()  # The edge types whose files have event ids.
    renames: dict[str, str] = {}  # The current name of each edge type that was renamed, by its earlier name.


class KeyNames:
    """The keys that outlive generations. Those with the hash tag `events` are updated together by scripts."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.state = self.build_key("events", "state")
        self.feed = self.build_key("events", "feed")
        self.overrides = self.build_key("events", "overrides")
        self.generations = self.build_key("events", "generations")
        self.trimmed = self.build_key("events", "trimmed")
        self.future_rows = self.build_key("events", "future_rows")
        self.deleted_users = self.build_key("events", "deleted_users")
        self.shown_items = self.build_key("new_items", "shown")

    def build_key(self, tag: str, *parts: str) -> bytes:
        """Return the key `PREFIX:{TAG}:PARTS`. Keys with the same hash tag are on the same shard."""
        return ":".join((self.prefix, f"{{{tag}}}", *parts)).encode()

    def build_generation_prefix(self, number: int) -> bytes:
        """Return the prefix of every key of the generation `number`."""
        return f"{self.prefix}:{number:x}:".encode()

    def build_progress_key(self, number: int) -> bytes:
        """Return the key of the generation's progress hash, which `GenerationProgress` describes."""
        return self.build_generation_prefix(number) + b"{events}progress"

    def build_partition_prefixes(self, number: int, partition_count: int) -> list[bytes]:
        """Return each partition's key prefix in the generation `number`. It is also the key of its cursor."""
        return [self.build_generation_prefix(number) + tag for tag in _find_hash_tags(partition_count)]


@cache
def _find_hash_tags(partition_count: int) -> list[bytes]:
    """Return a hash tag from each of `partition_count` equal slot ranges, so that shards get equal shares."""
    tags: dict[int, bytes] = {}
    numbers = itertools.count()
    while len(tags) < partition_count:
        tag = b"{%d}" % next(numbers)
        tags.setdefault(key_slot(tag) * partition_count // REDIS_CLUSTER_HASH_SLOTS, tag)
    return [tags[partition] for partition in range(partition_count)]


class Generation:
    """The graph of one load. A partition's cursor exists exactly as long as its records are valid.

    Attributes:
        cursors: The key of each partition's cursor, which is also the prefix of the partition's keys.
        file_ids_key: The set of the hashes of the files' newest event ids.
        recent_keys: For each edge type, the key of its newest edges, as RECENT_ROW_DTYPE.
        max_row_bytes: The size of a record's rows above which the record is trimmed to the cap.
    """

    def __init__(self, keys: KeyNames, metadata: GenerationMetadata) -> None:
        self.metadata = metadata
        self.number = metadata.generation
        self.schema = metadata.graph_schema
        self.cursor_keys = keys.build_partition_prefixes(self.number, metadata.partitions)
        self.progress_key = keys.build_progress_key(self.number)
        prefix = keys.build_generation_prefix(self.number)
        self.file_ids_key = prefix + b"{events}ids"
        self.recent_keys = [prefix + b"{events}recent%d" % edge_type for edge_type in range(len(self.schema.edges))]
        self.max_row_bytes = get_max_row_count(metadata.cap) * get_row_dtype(self.schema).itemsize

    def get_partition(self, key: int) -> int:
        """Return the index of the partition that holds the node `key`."""
        return (key & _LOW_BITS) % len(self.cursor_keys)

    def build_keys(self, keys: Iterable[int], table: bytes = RECORD_TABLE) -> list[bytes]:
        """Return the Redis key of each of the node keys `keys` in `table`."""
        prefixes, partition_count = self.cursor_keys, len(self.cursor_keys)
        return [prefixes[(key & _LOW_BITS) % partition_count] + table + pack_key(key) for key in keys]

    def build_partition_keys(self, table: bytes) -> list[bytes]:
        """Return the Redis key of each partition in a table that has one value for each."""
        return self.build_keys(range(len(self.cursor_keys)), table)

    def group_by_hidden_set(self, keys: Iterable[int]) -> dict[bytes, list[bytes]]:
        """Return the packed node keys, grouped by the Redis key of their partition's hidden set."""
        groups: dict[int, list[bytes]] = {}
        for key in keys:
            groups.setdefault(self.get_partition(key), []).append(pack_key(key))
        return dict(zip(self.build_keys(groups, HIDDEN_TABLE), groups.values(), strict=True))

    def get_label_bucket(self, code: Codes) -> Codes:
        """Return the bucket of a category code. Each bucket is a small hash, which Redis encodes compactly."""
        return code % self.metadata.label_buckets


class GenerationProgress:
    """A snapshot of a generation's progress hash, which `lua/commit.lua` updates. All positions are log positions."""

    PARTITION_FIELD = b"p%d"
    FIRST_EVENT_FIELD = b"first%d"
    LAST_EVENT_FIELD = b"last%d"
    NEWEST_TIME_FIELD = b"newest"

    def __init__(self, hgetall_reply: list[bytes]) -> None:
        self._fields = dict(zip(hgetall_reply[::2], hgetall_reply[1::2], strict=True))

    @property
    def cursor(self) -> int:
        """The position up to which every partition has its mutations."""
        return int(self._fields[b"cursor"])

    @property
    def floor(self) -> int:
        """The position up to which the load decided, from its files, which events to apply."""
        return int(self._fields[b"floor"])

    @property
    def newest_time(self) -> int | None:
        """The time of the newest edge, or None if no edge has a time."""
        time = int(self._fields[self.NEWEST_TIME_FIELD])
        return None if time == NO_TIMESTAMP else time

    def get_partition_cursor(self, partition: int) -> int:
        """Return the committed cursor of `partition`, or 0 if no log entry has changed it."""
        return int(self._fields.get(self.PARTITION_FIELD % partition, 0))

    def get_event_range(self, edge_type: int) -> tuple[int, int] | None:
        """Return the positions of the first and last applied events of `edge_type`, or None if there are none."""
        if (last := self._fields.get(self.LAST_EVENT_FIELD % edge_type)) is None:
            return None
        return int(self._fields[self.FIRST_EVENT_FIELD % edge_type]), int(last)


async def read_current_generation(client: RedisClient, keys: KeyNames) -> Generation | None:
    """Read the generation that is serving, retrying if a load replaces it during the read.

    Returns:
        The generation, or None if the store holds no graph.

    Raises:
        StoreError: If the read fails, or the stored format is not STORE_FORMAT.
    """
    number = None
    while (latest := await client.read(build_command("HGET", keys.state, "generation"))) != number:
        if latest is None:
            break
        number = latest
        version, metadata = await client.read(
            build_command("HMGET", keys.build_progress_key(int(number)), "format", "meta")
        )
        if metadata is not None:
            if int(version) != STORE_FORMAT:
                raise StoreError(f"The store has format {int(version)}, and this version reads format {STORE_FORMAT}.")
            return Generation(keys, GenerationMetadata.model_validate_json(metadata))
    return None


async def scan_set(client: RedisClient, key: bytes) -> list[bytes]:
    """Read all members of the set `key`, a page at a time. A member may be returned more than once."""
    members: list[bytes] = []
    cursor = None
    while cursor != b"0":
        cursor, page = await client.read(build_command("SSCAN", key, cursor or 0, "COUNT", _SET_SCAN_COUNT))
        members += page
    return members


async def read_overrides(client: RedisClient, keys: KeyNames) -> dict[int, Override]:
    """Read the changes that `/v1/nodes` has made, which `replay/overrides.py` writes.

    Returns:
        The override of each updated or deleted node, by node key.
    """
    overrides: dict[int, Override] = {}
    cursor = None
    count = 4
    while cursor != b"0":
        cursor, fields = await client.read(build_command("HSCAN", keys.overrides, cursor or 0, "COUNT", count))
        # Fields come in hash order, so one page's sizes predict those of the next.
        page_bytes = 1 + sum(map(len, fields))
        count = max(1, min(2 * count, _MAX_OVERRIDES_SCAN_COUNT, count * _OVERRIDES_PAGE_BYTES // page_bytes))
        for key, text in zip(fields[::2], fields[1::2], strict=True):
            overrides[int.from_bytes(key, "little", signed=True)] = orjson.loads(text)
    return overrides


def select_newest_edges(times: Int64Array, targets: Int64Array) -> Int64Array:
    """Return the indices of the newest RECENT_EVENT_COUNT edges, oldest first. Untimed edges keep their order."""
    return np.lexsort((np.where(times == NO_TIMESTAMP, 0, targets), times))[-RECENT_EVENT_COUNT:]
