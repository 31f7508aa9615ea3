"""The changes made through `/v1/nodes`, stored apart from the graph and the log so that they outlive both."""

from collections.abc import Sequence

import orjson

from agcn_core.graph.encoding import hash_node_id
from agcn_service.store.client.chunking import split_by_cost
from agcn_service.store.client.client import RedisClient, build_script_command
from agcn_service.store.layout import KeyNames, Override, pack_key
from agcn_service.store.log.entries import Change, Deletion, NodeUpdate

_MAX_MERGE_BYTES = 24 << 10  # A change has at least 48 bytes, so this also bounds the number of arguments.


def build_override(position: int, change: NodeUpdate | Deletion) -> tuple[int, Override]:
    """Return the node key and the override fields for the change at the log position `position`."""
    fields: Override = {"position": str(position), "type": change.type, "id": change.id}
    if isinstance(change, Deletion):
        key = change.key
        fields |= {"hidden": change.id is not None, "deleted_at": str(change.time), "deleted_position": str(position)}
    else:
        key = hash_node_id(change.type, change.id)
        fields |= {"hidden": change.hidden} | {f"a:{name}": text for name, text in change.attributes.items()}
    return key, {name: value for name, value in fields.items() if value is not None}


async def merge_overrides(client: RedisClient, keys: KeyNames, changes: Sequence[tuple[int, Change]]) -> None:
    """Merge the node updates and deletions among `changes` into the stored overrides. Idempotent."""
    overrides = [
        build_override(position, change) for position, change in changes if isinstance(change, NodeUpdate | Deletion)
    ]
    pairs = ((pack_key(key), orjson.dumps(fields)) for key, fields in overrides)
    for chunk in split_by_cost(pairs, lambda pair: len(pair[1]), _MAX_MERGE_BYTES):
        while chunk:
            arguments = (part for pair in chunk for part in pair)
            command = build_script_command("merge_overrides", [keys.overrides, keys.deleted_users], *arguments)
            merged_count = await client.write(command)
            del chunk[:merged_count]
