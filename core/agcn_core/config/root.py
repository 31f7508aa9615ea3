"""The contents of `agcn.yaml`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, SecretStr, model_validator

from agcn_core.config.base import MAX_ATTRIBUTES, ConfigSection, Name
from agcn_core.config.experiments import Experiment, validate_experiments
from agcn_core.config.model import TASK_TYPES, NetworkSettings, SamplerSettings, Task, TrainingSettings
from agcn_core.config.rules import Rules
from agcn_core.config.tables import EdgeTable, NodeTable
from agcn_core.errors import AgcnError

MAX_CAP = 4096  # The upper bound of `store.cap`. It is a power of two.


INPUT_RANK = "input_rank"  # The candidate feature that is the caller's order, from 1.
# The columns of a pairs file, and of the export that writes one.
PAIR_COLUMNS = ("source", "target", "at", "label", "case", "position", "experiment", "bucket", "model", "degraded")


class Scenario(ConfigSection):
    task: Task
    model: str
    edge: str | None = None
    edge_weights: dict[str, Annotated[float, Field(gt=0, le=1e6)]] = {}
    budget_ms: float = Field(default=50, gt=0, le=60_000)
    context: tuple[str, ...] = ()
    candidate_features: tuple[Name, ...] = Field(default=(), max_length=MAX_ATTRIBUTES)
    exclude_seen: bool | tuple[str, ...] | None = None
    rules: Rules = Rules()
    sampler: SamplerSettings = SamplerSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()

    def resolve_seen_edge_types(
        self, edge_types: Sequence[str], override: bool | Sequence[str] | None = None, default: bool = False
    ) -> Sequence[str]:
        """Resolve `exclude_seen` to the edge types whose targets count as seen.

        Args:
            edge_types: The names of all edge types, which `exclude_seen: true` selects.
            override: A request's `exclude_seen`. Unless it is None, it takes precedence over the scenario's.
            default: The value to use if neither the request nor the scenario sets `exclude_seen`.

        Returns:
            Edge type names. Those from `override` are not validated.
        """
        exclude_seen = self.exclude_seen if override is None else override
        if exclude_seen is None:
            exclude_seen = default
        if isinstance(exclude_seen, bool):
            return edge_types if exclude_seen else ()
        return exclude_seen


class StoreSettings(ConfigSection):
    url: SecretStr | None = None
    prefix: Name = "agcn"
    cap: int = Field(default=1024, ge=2, le=MAX_CAP, description="The newest edges of a node that are kept and read.")
    partitions: int = Field(
        default=16, ge=1, le=4096, description="Hash tags, which a cluster spreads over its shards."
    )
    cache_mb: int = Field(default=128, ge=16, description="The maximum size of one worker's record cache.")
    log_days: float = Field(default=14, gt=0, description="The age at which events and impressions leave their logs.")
    log_entries: int = Field(default=5_000_000, ge=1, description="The maximum entry count of each of the two logs.")
    replicas: int = Field(default=0, ge=0, description="Replicas that must hold a write before it is acknowledged.")
    durable: bool = Field(default=True, description="Reject writes that a restart of the server would lose.")
    impression_log_mb: int = Field(default=1024, ge=1, description="The maximum size of the impression log.")
    archive: str = Field(default="event-archive", min_length=1, description="The directory of archived events.")
    match_tolerance_seconds: float = Field(
        default=60, ge=0, le=86_400, description="The maximum time between an event without an id and its file row."
    )


class TriangleSettings(ConfigSection):
    window: int = Field(default=3, ge=2, le=64, description="Items of one sequence that count as co-occurring.")
    orders: int = Field(default=3, ge=1, le=5, description="K: triangles of orders 0 to K-1 are kept.")
    keep: int = Field(default=10, ge=1, le=4000, description="Triangles kept for each item and order.")
    neighbours: int = Field(
        default=20, ge=2, le=1000, description="Each item's strongest co-occurrence edges that are kept."
    )
    min_weight: float = Field(
        default=0.0, ge=0, description="Lighter co-occurrence edges are dropped, which saves memory."
    )


class EngineSettings(ConfigSection):
    memory_mb: int = Field(default=2048, ge=256, description="Device memory: half for records, and half for models.")
    backend: Literal["cuda", "cpu"] = Field(default="cuda", description="With cpu, the CPU stands in for the GPU.")

    @property
    def half_memory_bytes(self) -> int:
        """The device memory for records, and also that for models."""
        return (self.memory_mb << 20) // 2


class Stream(ConfigSection):
    kafka: dict[str, str | int | float | bool] = Field(description="librdkafka's settings.", repr=False)
    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")
    rejected: str | None = Field(default=None, description="The file for bad records. Default: rejected/NAME.jsonl.")

    @model_validator(mode="after")
    def _validate_brokers(self) -> Self:
        if not self.kafka.get("bootstrap.servers"):
            raise ValueError('kafka needs "bootstrap.servers", such as localhost:9092')
        return self


class Config(ConfigSection):
    edges: dict[Name, EdgeTable] = Field(min_length=1, max_length=64)
    nodes: dict[Name, NodeTable] = {}
    scenarios: dict[Name, Scenario] = {}
    experiments: dict[Name, Experiment] = {}
    streams: dict[Name, Stream] = {}
    store: StoreSettings = StoreSettings()
    triangles: TriangleSettings = TriangleSettings()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    engine: EngineSettings = EngineSettings()

    _file: Path = PrivateAttr(default_factory=lambda: Path("agcn.yaml").absolute())

    @property
    def file(self) -> Path:
        return self._file

    def with_file(self, file: Path) -> Self:
        """Return a copy of the configuration whose paths are relative to the directory of `file`."""
        config = self.model_copy()
        config._file = file.absolute()
        return config

    def resolve_path(self, name: str) -> Path:
        """Return the absolute path of `name`, which may be relative to the configuration file or start with `~`."""
        return self._file.parent / Path(name).expanduser()

    def get_scenario(self, name: str) -> Scenario:
        """Look up a scenario.

        Args:
            name: A key of `scenarios`.

        Returns:
            The scenario's settings.

        Raises:
            AgcnError: If there is no scenario with this name.
        """
        if name not in self.scenarios:
            raise AgcnError(f'There is no scenario "{name}"; there is {", ".join(sorted(self.scenarios)) or "none"}.')
        return self.scenarios[name]

    def get_renames(self) -> dict[str, str]:
        """Return the current name of each renamed edge type, by its earlier name."""
        return {old_name: name for name, edge in self.edges.items() for old_name in edge.renamed_from}

    def find_compatible_edge_types(self, task: Task) -> list[str]:
        """Return the sorted names of the edge types that can supply positives for `task`.

        User-item edges also qualify for i2i, because one user's edges to two items link those items.
        """
        endpoint_types = [TASK_TYPES[task], ("user", "item")] if task == "i2i" else [TASK_TYPES[task]]
        return sorted(
            name for name, edge in self.edges.items() if (edge.source.type, edge.target.type) in endpoint_types
        )

    def get_predicted_edge_type(self, scenario: Scenario) -> str | None:
        """Return the edge type that `scenario` predicts, or None if only labelled pairs can define its links.

        Of several, it is the one with the lowest weight, which is usually the most frequent.
        """
        if scenario.edge_weights:
            return min(sorted(scenario.edge_weights), key=scenario.edge_weights.__getitem__)
        return scenario.edge or next(iter(self.find_compatible_edge_types(scenario.task)), None)

    def get_goal_edge_type(self, scenario: str, experiment: str = "") -> str:
        """Return the edge type that counts as a click. A reload may have removed `scenario` or `experiment`."""
        if (experiment_settings := self.experiments.get(experiment)) and experiment_settings.goal:
            return experiment_settings.goal
        settings = self.scenarios.get(scenario)
        predicted_edge_type = self.get_predicted_edge_type(settings) if settings else None
        return predicted_edge_type or min(self.edges)

    def list_models(self) -> list[tuple[str, str]]:
        """Return the scenario name and the `model` setting of each scenario and bucket."""
        models = [(name, scenario.model) for name, scenario in self.scenarios.items()]
        for experiment in self.experiments.values():
            models += [(experiment.scenario, bucket.model) for bucket in experiment.buckets.values()]
        return models

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        node_types = {endpoint.type for edge in self.edges.values() for endpoint in (edge.source, edge.target)}
        for name in self.nodes.keys() - node_types:
            known_types = ", ".join(sorted(node_types))
            raise ValueError(f"nodes.{name}: no edge has an endpoint of this type; the types are {known_types}")
        for name, edge in self.edges.items():
            for old_name in edge.renamed_from:
                if old_name in self.edges or self.get_renames()[old_name] != name:
                    raise ValueError(f'edges.{name}.renamed_from: "{old_name}" belongs to another edge type')
        for section, tables in (("edges", self.edges), ("nodes", self.nodes)):
            _validate_attributes(section, [*tables.values()])
        for name, scenario in self.scenarios.items():
            self._validate_scenario(f"scenarios.{name}", scenario, node_types)
        validate_experiments(self.experiments, self.scenarios, self.edges)
        for name, experiment in self.experiments.items():
            goal = self.get_goal_edge_type(experiment.scenario, name)
            if experiment.value is not None and self.edges[goal].attributes.get(experiment.value) != "number":
                raise ValueError(f'experiments.{name}.value: {goal} edges have no number "{experiment.value}"')
        return self

    def _validate_scenario(self, path: str, scenario: Scenario, node_types: set[str]) -> None:
        for missing in sorted(set(TASK_TYPES[scenario.task]) - node_types):
            raise ValueError(f'{path}.task: {scenario.task} needs an edge with an endpoint of type "{missing}"')
        self._validate_predicted_edges(path, scenario)
        attributes = {name for edge in self.edges.values() for name in edge.attributes}
        for name in sorted(set(scenario.context) - attributes):
            raise ValueError(f'{path}.context: no edge has the attribute "{name}"')
        for index, name in enumerate(scenario.candidate_features):
            if name in (*PAIR_COLUMNS, *scenario.context, *scenario.candidate_features[:index]):
                raise ValueError(f'{path}.candidate_features: "{name}" is already a column of a pairs file; rename it')
        if isinstance(scenario.exclude_seen, tuple):
            for name in sorted(set(scenario.exclude_seen) - self.edges.keys()):
                raise ValueError(f'{path}.exclude_seen: there is no edge type "{name}"')

    def _validate_predicted_edges(self, path: str, scenario: Scenario) -> None:
        compatible = self.find_compatible_edge_types(scenario.task)
        if scenario.edge is not None and scenario.edge_weights:
            raise ValueError(f'{path}: set either "edge" or "edge_weights"')
        setting, names = (
            ("edge_weights", [*scenario.edge_weights]) if scenario.edge is None else ("edge", [scenario.edge])
        )
        if not names and len(compatible) > 1:
            raise ValueError(f'{path}: set "edge" to the edge type to predict, one of {", ".join(compatible)}')
        for name in sorted(set(names) - set(compatible)):
            raise ValueError(
                f'{path}.{setting}: "{name}" does not fit {scenario.task}; '
                f"compatible edge types: {', '.join(compatible) or 'none'}"
            )
        if len({(self.edges[name].source.type, self.edges[name].time is None) for name in names}) > 1:
            raise ValueError(f"{path}.edge_weights: the edge types need one source type, and all or none have times")


def _validate_attributes(section: str, tables: list[EdgeTable | NodeTable]) -> None:
    # Tables share an attribute by its name, so that a click's query can match a purchase's.
    attribute_types: dict[str, str] = {}
    for table in tables:
        for name, attribute_type in table.attributes.items():
            if attribute_types.setdefault(name, attribute_type) != attribute_type:
                first, second = sorted([attribute_types[name], attribute_type])
                raise ValueError(f'{section}: the attribute "{name}" is both a {first} and a {second}')
    if len(attribute_types) > MAX_ATTRIBUTES:
        raise ValueError(f"{section}: {len(attribute_types)} attributes are more than the limit of {MAX_ATTRIBUTES}")
