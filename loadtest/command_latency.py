"""The slowest Redis command of each store operation of maximum size, from SLOWLOG. Run it on an idle machine.

python loadtest/command_latency.py --partitions 1
"""

import argparse
import asyncio
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from agcn.testing.redis_server import run_redis_server
from agcn_service.store.log import scripts
from support.store_workload import create_workload_project, run_store_operations

_SCRIPT_DIRECTORY = Path(str(files("agcn_service.store") / "lua"))


def describe_command(arguments: list[bytes]) -> str:
    """Return the command's name, or the names of the scripts that match an EVAL, whose source SLOWLOG truncates."""
    if arguments[0] != b"EVAL":
        return arguments[0].decode()
    start, _, suffix = arguments[1].partition(b"... (")
    length = len(start) + int(suffix.split()[0]) if suffix else len(start)
    for path in sorted(_SCRIPT_DIRECTORY.glob("*.lua")):
        for source in (path.read_bytes(), scripts.build_log_script(path.stem, [b""])[1][1]):
            if len(source) == length and source.startswith(start):
                return path.name
    return "EVAL"


def print_slowest_commands(client: Any, operation: str) -> None:
    connection = client.connection_pool.get_connection()
    connection.send_command("SLOWLOG", "GET", -1)  # redis-py's own parser joins the arguments.
    entries = sorted(connection.read_response(), key=lambda entry: -entry[2])
    client.connection_pool.release(connection)
    client.slowlog_reset()
    slowest = ", ".join(f"{describe_command(entry[3])} {entry[2] / 1000:.1f}" for entry in entries[:3])
    print(f"| {operation} | {slowest or 'under 0.2'} |", flush=True)


async def measure_operations(neighbour_count: int, partitions: int) -> None:
    options = "--slowlog-log-slower-than", 200, "--slowlog-max-len", 100_000
    with run_redis_server(*options) as server, tempfile.TemporaryDirectory() as temp_directory:
        shop = create_workload_project(Path(temp_directory), server.url, neighbour_count, partitions)
        print("| Operation | Slowest three commands (ms) |\n|---|---|")
        async with shop.load_and_connect() as store:
            print_slowest_commands(server.client, "first load")
            async for operation in run_store_operations(shop, store):
                print_slowest_commands(server.client, operation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neighbours", type=int, default=100_000, help="The neighbour count of the deleted user.")
    parser.add_argument("--partitions", type=int, default=1)
    arguments = parser.parse_args()
    asyncio.run(measure_operations(arguments.neighbours, arguments.partitions))
