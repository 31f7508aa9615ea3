"""The division of a batch's groups into blocks of similar shape, so that padding costs little."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A cost is a number of rows of `path_stats`, which is one pair and one history node.
_PAIR_COST = 12  # The part of the network that runs once for each pair.
_BLOCK_COST = 4000  # The fixed overhead of one more run of the network on a CPU.


class BlockShape(NamedTuple):
    group_count: int
    target_count: int
    history_count: int


def get_block_shape(groups: NDArray[Any]) -> BlockShape:
    """Return the smallest shape that holds `groups`, of which there is at least one."""
    _, _, starts, ends, history_counts = zip(*groups.tolist(), strict=True)  # For few groups, faster than NumPy.
    return BlockShape(len(groups), max(map(int.__sub__, ends, starts)), max(1, *history_counts))


def split_groups(groups: NDArray[Any], max_target_count: int) -> NDArray[Any]:
    """Split each group that has more than `max_target_count` targets into consecutive parts."""
    part_counts = (groups["end"] - groups["start"] - 1) // max_target_count + 1
    if part_counts.sum() == len(groups):
        return groups
    parts = groups.repeat(part_counts)
    parts["start"] += (
        np.arange(len(parts)) - (part_counts.cumsum() - part_counts).repeat(part_counts)
    ) * max_target_count
    parts["end"] = np.minimum(parts["end"], parts["start"] + max_target_count)
    return parts


def split_into_blocks(groups: NDArray[Any], block_cost: int = _BLOCK_COST) -> list[NDArray[Any]]:
    """Split groups of GROUP_DTYPE wherever a split saves more padding than another block costs.

    Args:
        groups: Any number of groups.
        block_cost: The fixed overhead of one more block, in rows of `path_stats`.

    Returns:
        The groups of each block. A block is padded to its greatest target count and history count.
    """
    if len(groups) < 2:
        return [groups] if len(groups) else []
    target_counts, pair_costs = groups["end"] - groups["start"], groups["history_count"] + _PAIR_COST
    best_cost, best_split = len(groups) * target_counts.max() * pair_costs.max() - block_cost, []
    for sizes in (pair_costs, target_counts):
        order = np.argsort(sizes, kind="stable")
        head_costs, tail_costs = (
            np.arange(1, len(groups))
            * np.maximum.accumulate(target_counts[indices])
            * np.maximum.accumulate(pair_costs[indices])
            for indices in (order[:-1], order[:0:-1])
        )
        costs = head_costs + tail_costs[::-1]
        if costs.min() < best_cost:
            best_cost, best_split = costs.min(), np.split(groups[order], [costs.argmin() + 1])
    return [block for part in best_split for block in split_into_blocks(part, block_cost)] or [groups]
