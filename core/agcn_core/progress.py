"""Progress bars, which are shown on a terminal and disabled when the output is piped."""

from typing import Any

from tqdm import tqdm


def create_progress_bar(label: str, total: int | None = None, unit: str = "rows") -> Any:
    """Create a progress bar.

    Args:
        label: The text in front of the bar.
        total: The expected number of units, or None if it is unknown.
        unit: The plural name of what is counted.

    Returns:
        A context manager whose `update(count)` method advances the bar.
    """
    return tqdm(desc=label, total=total, unit=f" {unit}", unit_scale=True, disable=None, leave=False, delay=0.5)
