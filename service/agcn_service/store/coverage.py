"""The items that each scenario has listed recently, on any replica."""

from collections.abc import Collection

from agcn_core.timestamps import DAY, get_wall_time
from agcn_service.store.client.chunking import split_by_count
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.layout import KeyNames, pack_key

_WINDOW_MS = DAY
_MAX_MEMBERS = 400  # In one command.


async def add_listed_items(client: RedisClient, keys: KeyNames, scenario: str, item_keys: Collection[int]) -> int:
    """Note that `item_keys` were listed now, and return the number of items that were within the window."""
    key, now = keys.build_key("coverage", scenario), get_wall_time()
    commands = [
        build_command("ZADD", key, *(part for item_key in chunk for part in (now, pack_key(item_key))))
        for chunk in split_by_count([*item_keys], _MAX_MEMBERS)
    ]
    if commands:
        commands.append(build_command("ZREMRANGEBYSCORE", key, "-inf", now - _WINDOW_MS))
    replies = await client.execute_many([*commands, build_command("ZCOUNT", key, now - _WINDOW_MS, "+inf")])
    return int(replies[-1])
