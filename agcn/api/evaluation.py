"""The evidence on a model: offline evaluation, and the results of experiments."""

import asyncio
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from agcn.api.training import override_variant, require_training_extras
from agcn.inputs import (
    Table,
    override_edge_files,
    read_training_pairs,
    resolve_model_name,
)
from agcn_core.background import run_outside_event_loop
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.config.model import Variant
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.factory import open_scorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.tables.pairs_reader import open_pairs

if TYPE_CHECKING:
    from agcn_core.evaluation.results import Evaluation
    from agcn_service.experiments.report import ExperimentReport


def evaluate(
    scenario: str,
    pairs: Table | None = None,
    *,
    config: ConfigSource = "agcn.yaml",
    edges: Mapping[str, Table] | None = None,
    model: str | Path | Sequence[str | Path] | None = None,
    baseline: str | None = None,
    variants: Sequence[Variant] = (),
    training_pairs: Table | None = None,
    recommend: bool = False,
    report: str | Path | None = None,
) -> "Evaluation":
    """Compare a model with the built-in scorers, and optionally with a baseline and with network variants.

    Args:
        scenario: The name of the scenario.
        pairs: Labelled test pairs. By default, cases are sampled from the events that the model was not trained on.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        edges: Tables to use in place of the configured files, by edge type.
        model: A built-in scorer or a model directory, in place of the scenario's. Of several, the first is compared
            with the others.
        baseline: The column of `pairs` that holds the scores of the user's own ranker.
        variants: Network variants to train for the comparison, on the edges that the model was trained on.
        training_pairs: Labelled pairs to train `variants` on.
        recommend: Test whole lists, retrieval included, in place of given candidates.
        report: The path of an HTML report to write.

    Returns:
        The metrics of every scorer, with confidence intervals.

    Raises:
        AgcnError: If the configuration, a table or the model is invalid, there are too few held-out pairs,
            `baseline` is given without `pairs`, `recommend` is given with them, or `variants`
            are given for a built-in scorer.
    """
    from agcn_core.evaluation import evaluator, html_report

    loaded_config = resolve_config(config)
    scenario_config = loaded_config.get_scenario(scenario)
    test_pairs = None
    if pairs is not None and recommend:
        raise AgcnError("--recommend makes its own lists from the log, so it takes no --pairs.")
    if pairs is not None:
        with open_pairs(loaded_config, scenario_config, pairs, baseline) as table:
            test_pairs = table.pairs
    elif baseline is not None:
        raise AgcnError("A baseline is a column of the pairs, so pass --pairs too.")
    scorers = _open_scorers(loaded_config, scenario_config, [model] if isinstance(model, str | Path) else model)
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        override_edge_files(loaded_config, edges or {}) as loaded_config,
    ):
        if variants:
            subject = next(iter(scorers.values()))
            scorers |= _train_variants(
                loaded_config, scenario_config, subject, variants, training_pairs, Path(temp_directory)
            )
        if recommend:
            from agcn_service.jobs.list_evaluation import evaluate_lists

            result = run_outside_event_loop(lambda: evaluate_lists(loaded_config, scenario, scorers))
        else:
            result = evaluator.evaluate(loaded_config, scenario, read_graph(loaded_config), scorers, test_pairs)
    if report is not None:
        html_report.write_report(result, Path(report))
    return result


def _open_scorers(config: Config, scenario: Scenario, models: Sequence[str | Path] | None) -> dict[str, Scorer]:
    """Return the scorers of `models`, or else the scenario's own, by name. Equal models count once."""
    names = [*map(resolve_model_name, models or ())] or [None]
    return {scorer.name: scorer for scorer in (open_scorer(config, scenario, name) for name in names)}


def _train_variants(
    config: Config,
    scenario: Scenario,
    subject: Scorer,
    variants: Sequence[Variant],
    pairs: Table | None,
    output_directory: Path,
) -> dict[str, Scorer]:
    """Train each of `variants` with the seed and the time range of `subject`, and return their scorers by name."""
    require_training_extras()
    from agcn_export.onnx_export import export_model
    from agcn_export.pipeline import train_scenario

    if not isinstance(subject, ModelScorer):
        raise AgcnError("Variants are compared with a trained model, and this is a built-in scorer.")
    trained_until = subject.manifest.trained_until
    until_ms = None if trained_until is None else trained_until + 1
    labelled_pairs = None if pairs is None else read_training_pairs(config, scenario, pairs, until_ms)
    graph = read_graph(config, until_ms)
    scorers: dict[str, Scorer] = {}
    for variant in variants:
        model_directory = output_directory / variant
        result = train_scenario(
            config, override_variant(scenario, variant), graph, labelled_pairs, subject.manifest.seed
        )
        export_model(result.checkpoint, model_directory)
        scorers[variant] = open_scorer(config, scenario, str(model_directory))
    return scorers


def get_experiment_report(name: str, *, config: ConfigSource = "agcn.yaml") -> "ExperimentReport":
    """Read an experiment's report from the store. It needs no running service.

    Args:
        name: The experiment's name.
        config: The path of an `agcn.yaml`, or its contents as a dict.

    Returns:
        The report, after the logs' new entries are counted.

    Raises:
        AgcnError: If the configuration is invalid or has no experiment `name`, or the store cannot be read.
    """
    from agcn_service.experiments.reporter import read_report
    from agcn_service.store.embedded.launcher import open_server

    loaded_config = resolve_config(config)
    if name not in loaded_config.experiments:
        names = ", ".join(sorted(loaded_config.experiments)) or "none"
        raise AgcnError(f'There is no experiment "{name}"; there is {names}.')
    with open_server(loaded_config) as url:
        return run_outside_event_loop(lambda: asyncio.run(read_report(loaded_config, url, name)))
