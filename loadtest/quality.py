"""Regenerate the quality table: every built-in scorer, every variant, the default model and LightGBM on each data set.

Models train on what precedes the split's cut, and each pair is scored on all edges strictly before its own time.
Tune on `--split valid`, and run `--split test` only to report.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow.csv

from agcn_core.arrays import Scores
from agcn_core.config.loader import load_config
from agcn_core.config.model import DEFAULT_VARIANTS, HistoryVariant, Variant
from agcn_core.config.root import Config, Scenario
from agcn_core.evaluation.bootstrap import Bootstrap, compute_estimate
from agcn_core.evaluation.metrics import MetricCalculator
from agcn_core.evaluation.results import METRIC_TITLES
from agcn_core.graph.batches import Pairs
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.batch_scoring import score_pairs
from agcn_core.scorers.factory import HEURISTIC_NAMES, open_scorer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.tables.pairs_reader import open_pairs
from agcn_core.time_parsing import parse_time
from datasets import BENCHMARKS, write_config
from leave_one_out import compute_ndcg, split_reviews
from peak_memory import get_peak_memory_bytes, run_in_fresh_process

DEFAULT = "default"
LIGHTGBM = "lightgbm"
VARIANTS = tuple(variant for variant in get_args(Variant) if variant != DEFAULT)
ROWS = (*HEURISTIC_NAMES, *VARIANTS, LIGHTGBM, DEFAULT)
LEAVE_ONE_OUT_SETS = ("toys-u2i", "toys-tags-u2i")
HELD_OUT_USER_SHARE = 1 / 3  # As in the test split, validation pairs share no user with training pairs.

CellResult = dict[str, Any]


class Cell(NamedTuple):
    """One run of one scorer (a row of the table) on one benchmark (a column)."""

    benchmark: str
    row: str
    seed: int

    def __str__(self) -> str:
        return f"{self.benchmark}-{self.row}-seed{self.seed}"

    def is_measured(self) -> bool:
        """Exclude the ablations of `history` where it is not the default, and LightGBM on a whole catalogue."""
        default_variant = DEFAULT_VARIANTS[BENCHMARKS[self.benchmark].task]
        is_ablation = self.row != "history" and self.row in get_args(HistoryVariant)
        if is_ablation and default_variant != "history":
            return False
        return self.benchmark not in LEAVE_ONE_OUT_SETS or self.row != LIGHTGBM


class Split(NamedTuple):
    """A set with times trains on its edges before `until`, and one without on the `training` pairs."""

    until: int | None
    training: Path | None
    cases: Path


def build_split(data_directory: Path, name: str, split: str, temp_directory: Path) -> Split:
    benchmark = BENCHMARKS[name]
    cases, training = (
        data_directory / benchmark.dataset / f"{part}_{benchmark.task}.csv.gz" for part in (split, "train")
    )
    if until := benchmark.test_until if split == "test" else benchmark.valid_until:
        return Split(parse_time(until), None, cases)
    if split == "test":
        return Split(None, training, cases)
    pairs = pyarrow.csv.read_csv(training)
    endpoints = np.stack([pairs["source"].to_numpy(), pairs["target"].to_numpy()])
    users = np.unique(endpoints)
    is_held_out = np.isin(endpoints, users[np.random.default_rng(0).random(len(users)) < HELD_OUT_USER_SHARE])
    pyarrow.csv.write_csv(pairs.filter(~is_held_out.any(axis=0)), temp_directory / "training.csv")
    pyarrow.csv.write_csv(pairs.filter(is_held_out.all(axis=0)), temp_directory / "cases.csv")
    return Split(None, temp_directory / "training.csv", temp_directory / "cases.csv")


def read_pairs(config: Config, scenario: Scenario, path: Path) -> Pairs:
    with open_pairs(config, scenario, path) as table:
        return table.pairs


def train_model(config: Config, scenario: Scenario, split: Split, cell: Cell, model_directory: Path) -> CellResult:
    """Read the files, train and export, as `agcn train` does, and return the wall time and the peak memory."""
    from agcn_export.onnx_export import export_model
    from agcn_export.pipeline import train_scenario

    started = time.perf_counter()
    scenario = scenario.model_copy(update={"network": scenario.network.model_copy(update={"variant": cell.row})})
    pairs = split.training and read_pairs(config, scenario, split.training)
    result = train_scenario(config, scenario, read_graph(config, split.until), pairs, cell.seed)
    export_model(result.checkpoint, model_directory)
    return {"seconds": time.perf_counter() - started, "peak_bytes": get_peak_memory_bytes()}


def compute_metric_estimates(pairs: Pairs, scores: Scores) -> CellResult:
    calculator = MetricCalculator(pairs, np.random.default_rng(0))
    [metrics] = calculator.compute_metrics(scores, [np.ones(len(scores), np.bool_)])
    return {metric: compute_estimate(samples).model_dump() for metric, samples in metrics.items()}


def prepare_scorer(config: Config, split: Split, cell: Cell, options: argparse.Namespace, record: CellResult) -> Scorer:
    """Open the scorer of `cell`. If it is a network, train it first, and add the cost of that to `record`."""
    scenario = config.get_scenario(BENCHMARKS[cell.benchmark].task)
    if cell.row in HEURISTIC_NAMES:
        return open_scorer(config, scenario, cell.row)
    models_directory = options.results.absolute() / "models" if cell.row == DEFAULT else config.file.parent
    model_directory = models_directory / f"{cell.benchmark}-seed{cell.seed}"
    if cell.row != DEFAULT:
        training = scenario.training.model_copy(update={"samples": options.variant_samples})
        scenario = scenario.model_copy(update={"training": training})
    record["training"] = train_model(config, scenario, split, cell, model_directory)
    return open_scorer(config, scenario, str(model_directory))


def run_leave_one_out(config: Config, cell: Cell, options: argparse.Namespace, record: CellResult) -> CellResult:
    [(name, table)] = config.edges.items()
    training_file, graph_file = (config.resolve_path(f"{part}.csv") for part in ("training", "graph"))
    cases = split_reviews(Path(table.file), options.split, training_file, graph_file)
    training_config, graph_config = (
        config.model_copy(update={"edges": {name: table.model_copy(update={"file": str(file)})}})
        for file in (training_file, graph_file)
    )
    scorer = prepare_scorer(training_config, Split(None, None, graph_file), cell, options, record)
    rng = np.random.default_rng(0)
    indices = rng.permutation(len(cases.users))[: options.catalogue_cases]
    gains = compute_ndcg(scorer, read_graph(graph_config), cases, indices)
    samples = Bootstrap(cases.users, rng).compute_mean(indices, gains)
    return record | {"metrics": {"ndcg": compute_estimate(samples).model_dump()}}


def run_cell(cell: Cell, options: argparse.Namespace) -> CellResult:
    benchmark = BENCHMARKS[cell.benchmark]
    record: CellResult = {"split": options.split}
    with tempfile.TemporaryDirectory() as temp_directory:
        config = load_config(write_config(options.data, benchmark.dataset, Path(temp_directory)))
        if cell.benchmark in LEAVE_ONE_OUT_SETS:
            return run_leave_one_out(config, cell, options, record)
        scenario = config.get_scenario(benchmark.task)
        split = build_split(options.data, cell.benchmark, options.split, Path(temp_directory))
        cases = read_pairs(config, scenario, split.cases)
        if cell.row == LIGHTGBM:
            from lightgbm_peer import predict_scores

            if not np.array_equal(pyarrow.csv.read_csv(split.cases)["label"], cases.label):
                raise ValueError(f"LightGBM scores {split.cases} in file order, but open_pairs reordered its rows.")
            # Report the better of its two objectives on the evaluated cases, which favours LightGBM.
            objective_metrics = [
                compute_metric_estimates(cases, scores) for scores in predict_scores(options.data, benchmark, *split)
            ]
            return record | {"metrics": max(objective_metrics, key=lambda metrics: metrics[benchmark.metric]["value"])}
        scorer = prepare_scorer(config, split, cell, options, record)
        return record | {"metrics": compute_metric_estimates(cases, score_pairs(scorer, read_graph(config), cases))}


def load_or_run_cell(cell: Cell, options: argparse.Namespace) -> CellResult | None:
    """Return the stored result, after running the cell in a fresh process if there is none. None means it failed."""
    path = options.results / f"{cell}.json"
    if not path.exists():
        try:
            record = run_in_fresh_process(run_cell, cell, options)
        except Exception as error:  # One failure must not abort the other cells, which can take hours.
            print(f"{cell} failed: {error!r}", file=sys.stderr)
            return None
        path.with_suffix(".tmp").write_text(json.dumps(record, indent=1))
        path.with_suffix(".tmp").replace(path)
        print(f"{cell}: {get_headline_metric(cell.benchmark, record):.4f}", file=sys.stderr)
    return json.loads(path.read_text())


def get_headline_metric(name: str, record: CellResult) -> float:
    return record["metrics"][BENCHMARKS[name].metric]["value"]


def format_quality(name: str, records: list[CellResult]) -> str:
    values = [get_headline_metric(name, record) for record in records]
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def format_training_cost(name: str, records: list[CellResult]) -> str:
    seconds = statistics.mean(record["training"]["seconds"] for record in records)
    return f"{seconds:.0f} s, {max(record['training']['peak_bytes'] for record in records) / 1e9:.1f} GB"


def format_markdown_table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def format_tables(results: dict[Cell, CellResult | None], options: argparse.Namespace) -> str:
    def format_row(row: str, format_cell: Callable[[str, list[CellResult]], str]) -> list[str]:
        texts = [row]
        for name in options.sets:
            records = [record for cell, record in results.items() if (cell.benchmark, cell.row) == (name, row)]
            successes = [record for record in records if record is not None]
            is_failed = len(successes) < len(records)
            texts.append("failed" if is_failed else format_cell(name, successes) if records else "")
        return texts

    titles = [f"{name}, {METRIC_TITLES[BENCHMARKS[name].metric]}" for name in options.sets]
    quality_rows = [format_row(row, format_quality) for row in options.rows]
    parts = [
        format_markdown_table([[f"Scorer ({options.split} split)", *titles], *quality_rows]),
        f"Seeds: {options.seeds} for the default model and {options.variant_seeds} for each variant. "
        "Where there are several, a cell is their mean ± their standard deviation.",
    ]
    if cost_rows := [format_row(row, format_training_cost) for row in options.rows if row in (DEFAULT, *VARIANTS)]:
        parts.append(format_markdown_table([["Training: wall time, peak memory", *options.sets], *cost_rows]))
    return "\n\n".join(parts)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds globo/, retail/, epinions/ and toys/")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--sets", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--seeds", type=int, default=3, help="of the default model")
    parser.add_argument("--variant-seeds", type=int, default=1, help="of each other variant")
    parser.add_argument("--variant-samples", type=int, help="fewer save time")
    parser.add_argument("--catalogue-cases", type=int, help="the users that are tested on Toys (all)")
    parser.add_argument("--jobs", type=int, default=1, help="cells that run at once")
    parser.add_argument("--results", type=Path, help="keeps finished cells and default models (.agcn/quality-SPLIT)")
    options = parser.parse_args()
    options.results = options.results or Path(".agcn", f"quality-{options.split}")
    if min(options.seeds, options.variant_seeds, options.jobs) < 1:
        parser.error("--seeds, --variant-seeds and --jobs must be at least 1")
    if any(json.loads(path.read_text())["split"] != options.split for path in options.results.glob("*-seed*.json")):
        parser.error(f"{options.results} holds results of the other split")
    return options


def main() -> None:
    options = parse_options()
    options.results.mkdir(parents=True, exist_ok=True)
    seeds = dict.fromkeys(VARIANTS, options.variant_seeds) | {DEFAULT: options.seeds}
    # The default model runs first, because it is the most useful result of an interrupted run.
    rows = sorted(options.rows, key=lambda row: row != DEFAULT)
    cells = [Cell(name, row, seed) for row in rows for seed in range(seeds.get(row, 1)) for name in options.sets]
    cells = list(filter(Cell.is_measured, cells))
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(cells, pool.map(lambda cell: load_or_run_cell(cell, options), cells), strict=True))
    print(format_tables(results, options))
    sys.exit(int(None in results.values()))


if __name__ == "__main__":
    main()
