"""Listing the versions of a model, and switching between them."""

from pathlib import Path

from agcn.inputs import (
    resolve_model_name,
)
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_core.lifecycle.listing import ModelVersion, list_versions
from agcn_core.model.versions import ModelVersions
from agcn_core.scorers.factory import BUILT_IN_SCORERS, open_scorer


def list_models(
    scenario: str, *, config: ConfigSource = "agcn.yaml", model: str | Path | None = None
) -> list[ModelVersion]:
    """Return the versions of a scenario's model with their figures, the oldest first.

    Args:
        scenario: The name of the scenario.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        model: A model directory in place of the scenario's, such as a bucket's.

    Raises:
        AgcnError: If the configuration is invalid, or the scenario uses a built-in scorer.
    """
    return list_versions(_resolve_directory(resolve_config(config), scenario, model))


def promote(
    scenario: str, version: int | str, *, config: ConfigSource = "agcn.yaml", model: str | Path | None = None
) -> ModelVersion:
    """Make a version live. A running service follows within about a second.

    Args:
        scenario: The name of the scenario.
        version: The version's number, or its name, such as `feed@3fa2c1`.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        model: A model directory in place of the scenario's.

    Returns:
        The version.

    Raises:
        AgcnError: If there is no such version, or it is damaged or does not fit the configuration.
    """
    loaded_config = resolve_config(config)
    versions = _open_versions(loaded_config, scenario, model)
    with versions.lock():
        listed = list_versions(versions.path)
        matches = [entry.version for entry in listed if str(version) in (str(entry.version), entry.model)]
        if not matches:
            numbers = ", ".join(str(entry.version) for entry in listed)
            raise AgcnError(f'{versions.path} has no version "{version}"; it has {numbers}.')
        _validate_version(loaded_config, scenario, versions, matches[-1])
        versions.promote(matches[-1])
        return _get_live_version(versions)


def rollback(scenario: str, *, config: ConfigSource = "agcn.yaml", model: str | Path | None = None) -> ModelVersion:
    """Return to the version that was live before. Each further call goes back one more.

    Args:
        scenario: The name of the scenario.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        model: A model directory in place of the scenario's.

    Returns:
        The version that is now live.

    Raises:
        AgcnError: If there is no earlier version, or it is damaged or does not fit the configuration.
    """
    loaded_config = resolve_config(config)
    versions = _open_versions(loaded_config, scenario, model)
    with versions.lock():
        if (number := versions.find_previous_number()) is None:
            raise AgcnError(f"{versions.path} has no version that was live before; `agcn models` lists all of them.")
        _validate_version(loaded_config, scenario, versions, number)
        versions.roll_back(number)
        return _get_live_version(versions)


def list_served_paths(config: Config) -> set[Path]:
    """Return the model directories and the versions that a scenario or a bucket names."""
    return {config.resolve_path(model).resolve() for _, model in config.list_models() if model not in BUILT_IN_SCORERS}


def _resolve_directory(config: Config, scenario: str, model: str | Path | None) -> Path:
    name = resolve_model_name(model) or config.get_scenario(scenario).model
    if name in BUILT_IN_SCORERS:
        raise AgcnError(f"{name} is a built-in scorer, which has no versions; name a model directory with --model.")
    return config.resolve_path(name)


def _open_versions(config: Config, scenario: str, model: str | Path | None) -> ModelVersions:
    path = _resolve_directory(config, scenario, model)
    if not list_versions(path):
        raise AgcnError(f"{path} holds no model; make one with `agcn train`.")
    return ModelVersions(path)


def _validate_version(config: Config, scenario: str, versions: ModelVersions, number: int) -> None:
    """A worker would refuse a version that it cannot load, and would then fail at its next start."""
    cpu_config = config.model_copy(update={"device": "cpu"})
    open_scorer(cpu_config, config.get_scenario(scenario), str(versions.get_version_path(number)))


def _get_live_version(versions: ModelVersions) -> ModelVersion:
    return next(entry for entry in list_versions(versions.path) if entry.live)
