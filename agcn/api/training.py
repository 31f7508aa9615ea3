"""Training a version of a model, and publishing it if it passes the gate."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from agcn.api.versions import list_served_paths
from agcn.inputs import (
    Table,
    Time,
    parse_until,
    read_input_graph,
    read_store_changes,
    read_training_pairs,
)
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.config.model import Variant
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError, require_extra
from agcn_core.evaluation.text_report import build_metric_table, format_table
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.lifecycle.gate import run_gate
from agcn_core.lifecycle.gate_report import GateReport
from agcn_core.model import directory
from agcn_core.model.versions import ModelVersions
from agcn_core.scorers.factory import BUILT_IN_SCORERS, build_sampler_spec
from agcn_core.scorers.model import ModelScorer

logger = logging.getLogger("agcn")


class TrainedVersion(NamedTuple):
    directory: Path
    number: int
    report: GateReport
    is_live: bool

    def describe(self) -> str:
        """Return the figures, the gate's findings and the outcome, as text."""
        lines = []
        if comparison := self.report.comparison:
            title = f"{comparison.positives:,} held-out links of {comparison.sources:,} sources (± is a 95% interval)"
            lines.append(format_table(build_metric_table(comparison, title)))
        prefix = "Warning: " if self.is_live else ""
        lines += [prefix + note for note in self.report.notes]
        if self.is_live:
            return "\n".join([*lines, f"Wrote the model to {self.directory}. Version {self.number} is live."])
        outcome = f"Version {self.number} in {self.directory} failed the gate, so it is kept but not served."
        return "\n".join([outcome, *lines, "To serve it anyway, use agcn promote."])


def train(
    scenario: str,
    *,
    config: ConfigSource = "agcn.yaml",
    edges: Mapping[str, Table] | None = None,
    until: Time | None = None,
    pairs: Table | None = None,
    seed: int = 0,
    variant: Variant | None = None,
    output: str | Path | None = None,
    ignore_deletions: bool = False,
    force: bool = False,
) -> Path:
    """Train a new version of a scenario's model, on the edges or on labelled pairs, and make it live.

    If there is a store, the rows and pairs of its deleted nodes are excluded, and its node updates apply.

    Args:
        scenario: The name of the scenario.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        edges: Tables to use in place of the configured files, by edge type.
        until: Use only the edges and pairs strictly before this time: ISO 8601, a Unix time or a datetime.
        pairs: Labelled pairs, such as an impression log. By default, pairs are sampled from the edges.
        seed: The random seed.
        variant: The network variant, in place of the scenario's.
        output: The model directory. The default is the scenario's `model`.
        ignore_deletions: Do not read the store.
        force: Make the version live even if it fails the gate.

    Returns:
        The model directory. `list_models` has the version's figures.

    Raises:
        AgcnError: If the version fails the gate in a directory that the configuration serves, the `train` extra is
            missing, the configuration or a table is invalid, `output` holds other files, or the store cannot be read.
    """
    version = train_from_inputs(scenario, config, edges, until, pairs, seed, variant, output, ignore_deletions, force)
    logger.log(logging.WARNING if version.report.notes else logging.INFO, "%s", version.describe())
    return version.directory


def train_from_inputs(
    scenario: str,
    config: ConfigSource,
    edges: Mapping[str, Table] | None,
    until: Time | None,
    pairs: Table | None,
    seed: int,
    variant: Variant | None,
    output: str | Path | None,
    ignore_deletions: bool,
    force: bool,
) -> TrainedVersion:
    """Do the work of `train`, whose arguments and errors it has."""
    require_training_extras()
    loaded_config = resolve_config(config)
    scenario_config = loaded_config.get_scenario(scenario)
    until_ms = parse_until(loaded_config, until)
    if output is None and scenario_config.model in BUILT_IN_SCORERS:
        raise AgcnError(
            f"{scenario} uses the built-in scorer {scenario_config.model}, so name a model directory with -o."
        )
    versions = ModelVersions(loaded_config.resolve_path(scenario_config.model) if output is None else Path(output))
    versions.validate_writable()
    tombstones, updates = (None, None) if ignore_deletions else read_store_changes(loaded_config)
    labelled_pairs = (
        None if pairs is None else read_training_pairs(loaded_config, scenario_config, pairs, until_ms, tombstones)
    )
    graph = read_input_graph(loaded_config, edges, until_ms, tombstones, updates)
    scenario_config = override_variant(scenario_config, variant)
    version = train_version(loaded_config, scenario_config, graph, labelled_pairs, seed, versions, force)
    if not version.is_live:
        raise AgcnError(version.describe())
    return version


def train_version(
    config: Config,
    scenario: Scenario,
    graph: Graph,
    pairs: Pairs | None,
    seed: int,
    versions: ModelVersions,
    force: bool = False,
) -> TrainedVersion:
    """Train, gate and store a version. It goes live unless it fails the gate in a directory that `config` serves."""
    from agcn_export.onnx_export import export_model
    from agcn_export.pipeline import train_scenario

    checkpoint, held_out = train_scenario(config, scenario, graph, pairs, seed)
    spec = build_sampler_spec(config, scenario)
    with tempfile.TemporaryDirectory() as temp_directory:
        staging_path = Path(temp_directory, versions.path.absolute().name)
        export_model(checkpoint, staging_path)
        model, live_model = ModelScorer(staging_path, config, spec), None
        try:
            if not versions.awaits_first_model:
                live_model = ModelScorer(versions.path, config, spec)
        except AgcnError as error:
            logger.info("There is no live model to compare with. %s", error)
        report = run_gate(config, scenario, graph, pairs, held_out, model, live_model)
        (staging_path / directory.REPORT_FILE).write_text(report.model_dump_json())
        served_paths = list_served_paths(config)
        is_live = force or report.status != "failed" or versions.path.resolve() not in served_paths
        with versions.lock():
            number = versions.add_version(staging_path)
            if is_live:
                versions.promote(number)
            versions.prune(scenario.training.keep_versions, served_paths)
    return TrainedVersion(versions.path, number, report, is_live)


def export(checkpoint: str | Path, output: str | Path) -> Path:
    """Add a version to a model directory from a checkpoint, and make it live. It is not gated.

    Args:
        checkpoint: A checkpoint file, or a model directory that contains one.
        output: The model directory.

    Returns:
        `output`, as a path.

    Raises:
        AgcnError: If the `train` extra is missing, the checkpoint is invalid, or `output` holds other files.
    """
    require_training_extras()
    from agcn_export.checkpoint import Checkpoint
    from agcn_export.onnx_export import export_model

    file, versions = Path(checkpoint), ModelVersions(Path(output))
    if file.is_dir():
        file = ModelVersions(file).resolve_live_path() / directory.CHECKPOINT_FILE
    versions.validate_writable()
    with tempfile.TemporaryDirectory() as temp_directory:
        export_model(Checkpoint.load(file), Path(temp_directory))
        with versions.lock():
            versions.promote(versions.add_version(Path(temp_directory)))
    return versions.path


def override_variant(scenario: Scenario, variant: Variant | None) -> Scenario:
    """Return `scenario` with `variant` as its network, unless that is None."""
    if variant is None:
        return scenario
    return scenario.model_copy(update={"network": scenario.network.model_copy(update={"variant": variant})})


def require_training_extras() -> None:
    """Raise AgcnError unless the packages that training needs are installed."""
    require_extra("train", "torch", "onnxscript", "safetensors", "sklearn")
    require_extra("cpu", "onnxruntime")
