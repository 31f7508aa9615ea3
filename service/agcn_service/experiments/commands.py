"""The package's Lua scripts, and the size limits of one Redis command."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from agcn_service.store.client.chunking import split_by_cost
from agcn_service.store.client.client import Command

T = TypeVar("T")

MAX_BATCH_COUNT = 200
MAX_BATCH_BYTES = 256 << 10


def build_script(name: str, keys: Sequence[bytes], *arguments: Any, allow_oom: bool = False) -> Command:
    """Build the command that runs `lua/NAME.lua`. `allow_oom` lets a script without flags write past `maxmemory`.

    The store's `build_script_command` reads only the store's own scripts, and cannot set a flag.
    """
    source = _read_script(name)
    if allow_oom:
        source = source.replace(b"#!lua\n", b"#!lua flags=allow-oom\n", 1)
    return keys[0], ("EVAL", source, len(keys), *keys, *arguments)


@cache
def _read_script(name: str) -> bytes:
    return files(__package__).joinpath("lua", f"{name}.lua").read_bytes()


def split_batches(elements: Iterable[T], get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Split `elements`, in order, into batches within MAX_BATCH_COUNT and MAX_BATCH_BYTES."""
    min_cost = MAX_BATCH_BYTES // MAX_BATCH_COUNT
    return split_by_cost(elements, lambda element: max(min_cost, get_size(element)), MAX_BATCH_BYTES)
