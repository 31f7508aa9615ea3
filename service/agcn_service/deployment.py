"""A configuration with its loaded and warm scorers. A reload builds a new one; requests in flight keep the old one."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from agcn_core.arrays import Scores
from agcn_core.config.model import TASK_TYPES
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError, FieldError
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.schema import Schema
from agcn_core.model import directory
from agcn_core.model.versions import ModelVersions, get_model_directory
from agcn_core.retrieval.rule_compiler import compile_rules
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.factory import BUILT_IN_SCORERS, build_sampler_spec, open_scorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.scorers.passthrough import PassthroughScorer
from agcn_core.warmup import warm_up_scorer
from agcn_service.cache.graph_cache import intern_schema
from agcn_service.errors import ScoringUnavailableError
from agcn_service.experiments.routing import BucketRouter
from agcn_service.store.layout import GenerationMetadata


class FileVersion(NamedTuple):
    inode: int
    modified_ns: int
    size: int


FileVersions = tuple[FileVersion | None, ...]  # None stands for a missing file.


class LoadedScorer(NamedTuple):
    scorer: Scorer
    file_versions: FileVersions


class ResolvedScenario(NamedTuple):
    """A scenario's settings, with the derived values that every request needs."""

    settings: Scenario
    spec: SamplerSpec
    source_type: str
    target_type: str
    edge_type: int | None  # The index of the predicted edge type, whose recent targets are the trending ones.
    fallback: Scorer


class UntrainedScorer(PassthroughScorer):
    """A placeholder for a model that has no live version yet, so that the other scenarios can be served."""

    name = "untrained"

    def sample(self, graph: Graph, queries: Queries) -> Scores:
        raise ScoringUnavailableError("model")


class Deployment:
    """Loads and warms up the scorers of every scenario and bucket.

    Args:
        config: The project's configuration.
        previous: The deployment that this one replaces. Its scorers are reused if their files are unchanged.

    Raises:
        AgcnError: If a model or a rule is invalid, or a reload names a new model directory that does not exist.
    """

    def __init__(self, config: Config, previous: "Deployment | None" = None) -> None:
        self.config = config
        self.schema = intern_schema(Schema.from_config(config))
        self.scorers: dict[tuple[str, SamplerSpec], LoadedScorer] = {}
        self._previous_scorers = previous.scorers if previous and previous.config.device == config.device else {}
        self.scenarios = {name: self._resolve_scenario(scenario) for name, scenario in config.scenarios.items()}
        _validate_rules(config, self.schema)
        self.router = BucketRouter(config, self._get_or_load_scorer)
        self.version_scorers: dict[tuple[str, int], Scorer] = {}  # By scenario and version, for previews.
        self._previous_scorers = {}  # Releases those that were not reused.

    def _resolve_scenario(self, scenario: Scenario) -> ResolvedScenario:
        source_type, target_type = TASK_TYPES[scenario.task]
        edge_name = self.config.get_predicted_edge_type(scenario)
        return ResolvedScenario(
            settings=scenario,
            spec=build_sampler_spec(self.config, scenario),
            source_type=source_type,
            target_type=target_type,
            edge_type=None if edge_name is None else self.schema.get_edge_type_index(edge_name),
            fallback=self._get_or_load_scorer(scenario, "popularity"),
        )

    def _get_or_load_scorer(self, scenario: Scenario, model: str) -> Scorer:
        key = (model, build_sampler_spec(self.config, scenario))
        if key not in self.scorers:
            file_versions = stat_files(_list_model_files(self.config, model))
            previous = self._previous_scorers.get(key)
            if previous and previous.file_versions == file_versions:
                self.scorers[key] = previous
            else:
                scorer = self._load_scorer(scenario, model, previous.scorer if previous else None)
                self.scorers[key] = LoadedScorer(scorer, file_versions)
        return self.scorers[key].scorer

    def _load_scorer(self, scenario: Scenario, model: str, previous_scorer: Scorer | None) -> Scorer:
        is_missing = model not in BUILT_IN_SCORERS and ModelVersions(self.config.resolve_path(model)).awaits_first_model
        if is_missing and not isinstance(previous_scorer, ModelScorer):
            if self._previous_scorers and previous_scorer is None and not self.config.resolve_path(model).exists():
                raise AgcnError(f"{self.config.resolve_path(model)} does not exist.")
            return UntrainedScorer()
        scorer = open_scorer(self.config, scenario, model)
        warm_up_scorer(scorer, self.schema)
        return scorer

    def load_version(self, scenario_name: str, number: int) -> None:
        """Add a version of a scenario's model to `version_scorers`. It may run in another thread.

        Raises:
            FieldError: If there is no such version, or it cannot be served.
        """
        if (scenario_name, number) in self.version_scorers or scenario_name not in self.scenarios:
            return
        scenario = self.scenarios[scenario_name].settings
        versions = ModelVersions(get_model_directory(self.config.resolve_path(scenario.model)))
        if number not in versions.list_numbers():
            raise FieldError("version", f"is not a version of the model of {scenario_name}; see /v1/models")
        try:
            scorer = open_scorer(self.config, scenario, str(versions.get_version_path(number)))
            warm_up_scorer(scorer, self.schema)
        except AgcnError as error:
            raise FieldError("version", str(error)) from None
        self.version_scorers[scenario_name, number] = scorer

    def list_scorers(self) -> set[tuple[str, Scorer]]:
        """Return each scenario's and bucket's scorer, with the name of the scenario."""
        return {
            (scenario_name, self.scorers[model, self.scenarios[scenario_name].spec].scorer)
            for scenario_name, model in self.config.list_models()
        }

    def list_active_models(
        self, get_device: Callable[[Scorer], str] = attrgetter("device")
    ) -> list[tuple[str, str, str]]:
        """Return the scenario name, model name and device of each scenario's and bucket's scorer, sorted."""
        return sorted((name, scorer.name, get_device(scorer)) for name, scorer in self.list_scorers())

    def validate_store_schema(self, metadata: GenerationMetadata | None) -> None:
        """Check that the store's graph matches the configuration.

        Args:
            metadata: The metadata of the store's current generation. None, for an empty store, passes.

        Raises:
            AgcnError: If the schemas differ, or the graph was loaded with a lower `store.cap`.
        """
        if metadata is None:
            return
        difference = metadata.graph_schema.describe_difference(self.schema)
        if metadata.cap < self.config.store.cap:
            difference = f"it keeps {metadata.cap} edges of a node, and store.cap is {self.config.store.cap}"
        if difference:
            raise AgcnError(f"The graph in the store does not fit the configuration: {difference}. Run: agcn load")


def _validate_rules(config: Config, schema: Schema) -> None:
    rules_by_path = {f"scenarios.{name}": scenario.rules for name, scenario in config.scenarios.items()}
    for name, experiment in config.experiments.items():
        rules_by_path |= {
            f"experiments.{name}.buckets.{key}": bucket.rules for key, bucket in experiment.buckets.items()
        }
    for path, rules in rules_by_path.items():
        try:
            compile_rules(schema, rules.boost, rules.max_per)
        except FieldError as error:
            raise AgcnError(f"{config.file}: {path}.rules.{error}") from None


def list_watched_files(config: Config) -> list[Path]:
    """Return the files whose change triggers a reload: the configuration file and the files of every model."""
    models = sorted({model for _, model in config.list_models()})
    return [config.file, *(path for model in models for path in _list_model_files(config, model))]


def stat_files(paths: Sequence[Path]) -> FileVersions:
    """Return the current version of each of `paths`."""
    return tuple(map(_stat_file, paths))


def _list_model_files(config: Config, model: str) -> list[Path]:
    if model in BUILT_IN_SCORERS:
        return []
    path = config.resolve_path(model)
    live_path = ModelVersions(path).resolve_live_path()
    return [path / directory.MANIFEST_FILE, live_path / directory.NETWORK_FILE, live_path / directory.VOCABULARY_FILE]


def _stat_file(path: Path) -> FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(status.st_ino, status.st_mtime_ns, status.st_size)
