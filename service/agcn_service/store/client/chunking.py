"""Splitting work into commands that each block the server for about 2 ms at most."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def split_by_count(items: Sequence[T], max_count: int) -> Iterator[Sequence[T]]:
    """Yield consecutive slices of `items`, each with at most `max_count` of them."""
    return (items[start : start + max_count] for start in range(0, len(items), max_count))


def split_by_cost(items: Iterable[T], get_cost: Callable[[T], int], max_cost: int) -> Iterator[list[T]]:
    """Yield non-empty chunks that cost at most `max_cost`. An item that costs more is a chunk of its own."""
    chunk: list[T] = []
    total = 0
    for item in items:
        cost = get_cost(item)
        if chunk and total + cost > max_cost:
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += cost
    if chunk:
        yield chunk
