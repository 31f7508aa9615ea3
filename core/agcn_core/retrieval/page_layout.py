"""The choice of a page from ordered candidates, under `pin`, `explore` and `max_per`. Candidates are indices."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, filterfalse
from typing import NamedTuple


class ValueLimit(NamedTuple):
    """One entry of `max_per`."""

    rule: str  # Its name in explanations.
    max_count: int
    codes: dict[int, list[int]]  # Each candidate's value, or its tags. One without any is not limited.


class ValueCounter:
    """Counts the values of the candidates on a page."""

    def __init__(self, limits: Sequence[ValueLimit]) -> None:
        self._counts: list[tuple[ValueLimit, dict[int, int]]] = [(limit, {}) for limit in limits]

    def find_exceeded_rule(self, candidate: int) -> str | None:
        """Return the first rule that does not allow `candidate` any more."""
        for (rule, max_count, codes), counts in self._counts:
            for code in codes.get(candidate, ()):
                if counts.get(code) == max_count:
                    return rule
        return None

    def add(self, candidate: int) -> None:
        for (_, max_count, codes), counts in self._counts:
            for code in codes.get(candidate, ()):
                counts[code] = min(counts.get(code, 0) + 1, max_count)

    def list_full_codes(self) -> list[list[int]]:
        """Return, for each limit, the values that have reached it."""
        return [[code for code, count in counts.items() if count == limit.max_count] for limit, counts in self._counts]


class Page(NamedTuple):
    candidates: list[int]
    rules: dict[int, list[str]]  # For a candidate that was moved up: "pin", "explore" or the rules of `ValueLimit`.


def lay_out_page(
    order: Sequence[int],
    size: int,
    pins: Mapping[int, int],
    limits: Sequence[ValueLimit],
    new_candidates: Sequence[int] = (),
    explore_count: int = 0,
) -> Page:
    """Fill a page with the pins, then the explored candidates, and then the others.

    Args:
        order: All candidates, best first.
        size: The maximum length of the page.
        pins: A distinct rank, from 0, by candidate. One beyond the page is shown only if no other candidate is left.
        limits: Pins count towards them, but are never removed.
        new_candidates: The candidates to explore, best first.
        explore_count: The number of places for those, which are spread evenly.

    Returns:
        The page, and why candidates were moved.
    """
    counter = ValueCounter(limits)
    pinned = sorted((rank, candidate) for candidate, rank in pins.items())
    rules = {candidate: ["pin"] for rank, candidate in pinned if rank < size}
    for candidate in rules:
        counter.add(candidate)

    def take_candidates(candidates: Iterable[int], count: int) -> list[int]:
        taken: list[int] = []
        exceeded_rules: list[str] = []
        for candidate in candidates:
            if len(taken) >= count:
                break
            if (rule := counter.find_exceeded_rule(candidate)) is None:
                counter.add(candidate)
                taken.append(candidate)
                if exceeded_rules:
                    rules[candidate] = exceeded_rules
            elif rule not in exceeded_rules:
                exceeded_rules = [*exceeded_rules, rule]
        return taken

    free_count = size - len(rules)
    explored = take_candidates((index for index in new_candidates if index not in pins), min(explore_count, free_count))
    rules |= {candidate: ["explore"] for candidate in explored}
    placed = {*pins, *explored}
    others = chain(filterfalse(placed.__contains__, order), (index for rank, index in pinned if rank >= size))
    page = take_candidates(others, free_count - len(explored))
    length = len(page) + len(explored)
    for index, candidate in enumerate(explored):
        page.insert((2 * index + 1) * length // (2 * len(explored)), candidate)
    for rank, candidate in pinned:
        if rank < size:
            page.insert(rank, candidate)
    return Page(page, rules)
