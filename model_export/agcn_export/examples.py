"""Real inputs that a checkpoint keeps, and batches of any size drawn from them, for export and its verification."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agcn_core.sampler.types import AnyInputs, HistoryInputs, NetworkInputs, concatenate_inputs

_PAIR_COUNT = 512
_QUERY_COUNT = 8
_MAX_TARGET_COUNT = 16
# The variable axes of each input.
HISTORY_AXES = {
    "source": ("queries",),
    "source_tokens": ("queries",),
    "history": ("queries", "nodes"),
    "history_tokens": ("queries", "nodes"),
    "target": ("queries", "targets"),
    "target_tokens": ("queries", "targets"),
    "path_stats": ("queries", "targets", "nodes"),
}


def get_variable_axes(inputs: AnyInputs) -> list[tuple[str, ...]]:
    """Return the names of the leading axes of each of `inputs`, whose sizes differ between runs."""
    return [HISTORY_AXES[name] if isinstance(inputs, HistoryInputs) else ("pairs",) for name in inputs._fields]


def resample_inputs(inputs: AnyInputs, sizes: dict[str, int], rng: np.random.Generator) -> AnyInputs:
    """Draw indices with replacement along each variable axis.

    Args:
        inputs: The inputs to draw from.
        sizes: The new size of each axis, by its name. An axis that is not named is kept.
        rng: The random generator.

    Returns:
        Inputs of the same type.
    """
    indices: dict[str, np.ndarray] = {}
    arrays: list[Any] = []
    for array, axes in zip(inputs, get_variable_axes(inputs), strict=True):
        for axis, name in enumerate(axes):
            if name in sizes:
                array = array.take(indices.setdefault(name, rng.integers(array.shape[axis], size=sizes[name])), axis)
        arrays.append(array)
    return type(inputs)(*arrays)


def select_examples(blocks: Sequence[Any], rng: np.random.Generator) -> AnyInputs:
    """Draw the examples of a checkpoint: from all pairs, or from the block with the longest history."""
    if isinstance(blocks[0], NetworkInputs):
        return resample_inputs(concatenate_inputs(blocks), {"pairs": _PAIR_COUNT}, rng)
    longest = max(blocks, key=lambda inputs: inputs.history.shape[1])
    return resample_inputs(longest, {"queries": _QUERY_COUNT, "targets": _MAX_TARGET_COUNT}, rng)
