"""What the consumers of a stream report, for the workers to publish as metrics."""

from collections.abc import Mapping
from typing import NamedTuple

from agcn_core.timestamps import get_wall_time
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.layout import KeyNames


class StreamStatus(NamedTuple):
    lag: int  # Summed over the partitions.
    time: int  # Of the latest report of lag, or 0.
    accepted: int
    duplicate: int
    rejected: int


async def report_stream_status(
    client: RedisClient, keys: KeyNames, stream: str, counts: Mapping[str, int], lags: Mapping[int, int] | None
) -> None:
    """Add `counts` to the totals of `StreamStatus`. Unless `lags` is None, set the time and those partitions' lag."""
    key = keys.build_key("streams", stream)
    commands = [build_command("HINCRBY", key, name, count) for name, count in counts.items()]
    if lags is not None:
        commands.append(build_command("HSET", key, "time", get_wall_time()))
        commands += [build_command("HSET", key, f"lag:{partition}", lag) for partition, lag in lags.items()]
    await client.execute_many(commands)


async def read_stream_status(client: RedisClient, keys: KeyNames, stream: str) -> StreamStatus:
    """Return the status of `stream`, which is all zeros before its first report."""
    fields = await client.read(build_command("HGETALL", keys.build_key("streams", stream)))
    values = {name.decode(): int(value) for name, value in zip(fields[::2], fields[1::2], strict=True)}
    values["lag"] = sum(value for name, value in values.items() if name.startswith("lag:"))
    return StreamStatus._make(values.get(name, 0) for name in StreamStatus._fields)
