"""The commands that run a log's Lua scripts, which share the functions of `lua/log_common.lua`."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from agcn_service.store.client.client import Command


def build_log_script(name: str, keys: Sequence[bytes], *arguments: bytes | str | int) -> Command:
    return keys[0], ("EVAL", _read_source(name), len(keys), *keys, *arguments)


@cache
def _read_source(name: str) -> bytes:
    directory = files("agcn_service.store").joinpath("lua")
    shebang, *body = directory.joinpath(f"{name}.lua").read_bytes().splitlines()
    lines = map(bytes.strip, [*directory.joinpath("log_common.lua").read_bytes().splitlines(), *body])
    # The source is sent and hashed with every call, so comments are left out.
    return b"\n".join([shebang, *(line for line in lines if not line.startswith(b"--"))])
