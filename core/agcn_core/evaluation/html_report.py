"""An evaluation as a self-contained HTML page."""

from importlib.resources import files
from pathlib import Path

from agcn_core.errors import AgcnError, require_extra
from agcn_core.evaluation import text_report
from agcn_core.evaluation.results import METRIC_TITLES, Evaluation, HeatMap

MIN_CELL_PAIRS = 10  # A heat map cell with fewer pairs is not coloured.


def write_report(evaluation: Evaluation, file: Path) -> None:
    """Render `evaluation` to the HTML file `file`, creating its directory if necessary.

    Raises:
        AgcnError: If the `train` extra is not installed, or the file cannot be written.
    """
    require_extra("train", "jinja2")
    import jinja2

    template = files("agcn_core.evaluation").joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        evaluation=evaluation,
        text_report=text_report,
        titles=METRIC_TITLES,
        compute_shades=_compute_shades,
        min_cell_pairs=MIN_CELL_PAIRS,
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, "utf-8")
    except OSError as error:
        raise AgcnError(f"Cannot write {file}: {error.strerror}.") from None


def _compute_shades(heat_map: HeatMap) -> dict[tuple[int, int], float]:
    """Return the link rate of each cell with at least MIN_CELL_PAIRS pairs, min-max scaled to [0, 1]."""
    rates = {
        (row, column): heat_map.positives[row][column] / pair_count
        for row, counts in enumerate(heat_map.pairs)
        for column, pair_count in enumerate(counts)
        if pair_count >= MIN_CELL_PAIRS
    }
    low, high = min(rates.values(), default=0), max(rates.values(), default=0)
    return {cell: (rate - low) / (high - low or 1) for cell, rate in rates.items()}
