"""One round of retraining: archive the events, train and gate each model, and load the graph."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from agcn.api.project import load
from agcn.api.training import require_training_extras, train_version
from agcn.inputs import (
    read_store_changes,
    read_training_pairs,
)
from agcn.store_access import open_loaded_store
from agcn_core.background import run_outside_event_loop
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.graph.batches import Pairs
from agcn_core.graph.tombstones import Tombstones
from agcn_core.lifecycle.gate import MIN_AMPLE_LINKS
from agcn_core.model import directory
from agcn_core.model.versions import ModelVersions, is_version_directory
from agcn_core.scorers.factory import BUILT_IN_SCORERS
from agcn_core.tables.graph_reader import read_graph
from agcn_service.experiments.export import export_pairs
from agcn_service.store.archive import EventArchiver
from agcn_service.store.blocking import connect_blocking

logger = logging.getLogger("agcn")


def retrain(*scenarios: str, config: ConfigSource = "agcn.yaml") -> None:
    """Archive the received events, train on them and the files, promote what passes the gate, and load the graph.

    Args:
        *scenarios: The scenarios to train. The default is each one whose `model` is a model directory.
        config: The path of an `agcn.yaml`, or its contents as a dict.

    Raises:
        AgcnError: If the store or the archive fails. Also, after all other steps, if a scenario got no new model.
    """
    run_outside_event_loop(lambda: run_retraining(resolve_config(config), scenarios, logger.info))


def select_scenarios(config: Config, names: Sequence[str]) -> dict[str, Scenario]:
    """Return the scenarios to train, one for each model directory. Raises AgcnError if one of `names` has none."""
    scenarios: dict[Path, tuple[str, Scenario]] = {}
    for name in names or config.scenarios:
        scenario = config.get_scenario(name)
        path = config.resolve_path(scenario.model)
        if scenario.model not in BUILT_IN_SCORERS and not is_version_directory(path):
            ModelVersions(path).validate_writable()
            scenarios.setdefault(path.resolve(), (name, scenario))
        elif names:
            raise AgcnError(f"{name} cannot be retrained: its model, {scenario.model}, is not a model directory.")
    if scenarios:
        require_training_extras()
    return dict(scenarios.values())


def run_retraining(config: Config, names: Sequence[str], report_progress: Callable[[str], object]) -> None:
    """Do the work of `retrain`, and pass the outcome of each step to `report_progress`."""
    scenarios = select_scenarios(config, names)
    with open_loaded_store(config) as (_, url):
        with connect_blocking(url, config.store) as (portal, logs):
            archiver = EventArchiver(config, portal, logs)
            report_progress(f"Archived {archiver.archive_new_events():,} events.")
            archiver.remove_deleted_nodes()
        errors = _train_scenarios(config, url, scenarios, report_progress) if scenarios else []
        try:
            with connect_blocking(url, config.store) as (portal, logs):
                # The events that arrived during the training may have left the log before the load begins.
                EventArchiver(config, portal, logs).archive_new_events()
            report = load(config=config)
            report_progress(f"Refreshed the graph and its item index: {report.edges + report.replayed:,} edges.")
        except AgcnError as error:
            errors.append(str(error))
    if errors:
        raise AgcnError("\n".join(errors))


def _train_scenarios(
    config: Config, url: str, scenarios: Mapping[str, Scenario], report_progress: Callable[[str], object]
) -> list[str]:
    """Return the error of each scenario that got no new live model."""
    tombstones, updates = read_store_changes(config)
    graph, errors = read_graph(config, None, tombstones, updates), []
    for name, scenario in scenarios.items():
        versions = ModelVersions(config.resolve_path(scenario.model))
        try:
            pairs = _read_logged_pairs(config, url, name, versions, tombstones)
            version = train_version(config, scenario, graph, pairs, 0, versions)
        except AgcnError as error:
            errors.append(f"{name}: {error}")
        else:
            (report_progress if version.is_live else errors.append)(f"{name}: {version.describe()}")
    return errors


def _read_logged_pairs(
    config: Config, url: str, name: str, versions: ModelVersions, tombstones: Tombstones | None
) -> Pairs | None:
    """Return the impression log as pairs if the live model was trained on pairs, and otherwise None."""
    scenario, live = config.get_scenario(name), None
    with suppress(AgcnError):
        live = directory.read_manifest(versions.path)
    if not (live and live.is_trained_on_pairs) and config.get_predicted_edge_type(scenario):
        return None
    with tempfile.TemporaryDirectory() as temp_directory:
        file = Path(temp_directory, "impressions.parquet")
        has_rows = export_pairs(config, url, name, file)
        pairs = read_training_pairs(config, scenario, file, None, tombstones) if has_rows else None
    link_count = 0 if pairs is None or pairs.label is None else int(pairs.label.sum())
    # The gate cannot see that a model from a few impressions is worse, since it then has few cases too.
    if link_count < (min_count := max(1, min(live.link_count // 2, MIN_AMPLE_LINKS) if live else 0)):
        raise AgcnError(
            f"Its model learns from labelled pairs. The impression log has {link_count:,} clicks, and retraining "
            f"needs {min_count:,}. Until then, use agcn train --pairs."
        )
    return pairs
