"""Trains a scenario's model on a graph and optional labelled pairs."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.config.model import DEFAULT_FANOUT, DEFAULT_VARIANTS, MAX_INDEXED_HISTORY, SEAL_FANOUT, NetworkSettings
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.link_sampling import LinkSampler
from agcn_core.model.directory import ModelMetadata
from agcn_core.sampler.history.length import choose_history_length
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.scorers.batch_scoring import get_graph_time
from agcn_core.scorers.factory import build_sampler_spec
from agcn_core.timestamps import get_wall_time
from agcn_export.checkpoint import Checkpoint
from agcn_export.datasets import DEFAULT_SAMPLES, Dataset, LogDataset, PairDataset, SamplingLimits
from agcn_export.trainer import choose_device, fit_network, logger

_HISTORY_LIMITS = SamplingLimits(
    max_rows=4096, max_case_positives=4, max_single_pass_samples=1_600_000, scatters_validation=True
)
_SUBGRAPH_LIMITS = SamplingLimits(
    max_rows=1024, max_case_positives=1, max_single_pass_samples=DEFAULT_SAMPLES, scatters_validation=False
)
_WALK_SHARE = 0.3  # Of the history network's negatives.


class TrainingResult(NamedTuple):
    checkpoint: Checkpoint  # It has about the lowest validation loss.
    held_out: Int64Array  # The events of a `LinkSampler`, or the rows of the pairs, that no weight was fitted on.


def train_scenario(config: Config, scenario: Scenario, graph: Graph, pairs: Pairs | None, seed: int) -> TrainingResult:
    """Train the model of one scenario.

    Args:
        config: The configuration from which `graph` was read.
        scenario: The task and the sampler, network and training settings.
        graph: The full graph.
        pairs: Labelled pairs from `select_training_pairs`, or None to sample cases from the edges of `graph`.
        seed: Seeds sampling and weight initialisation.

    Raises:
        AgcnError: If there is too little data, the configured device is unavailable, or training diverges.
    """
    rng = np.random.default_rng(seed)
    scenario, pairs = _select_provided_features(scenario, pairs)
    network = scenario.network
    if network.variant == "default":
        variant = "history" if scenario.candidate_features else DEFAULT_VARIANTS[scenario.task]
        network = network.model_copy(update={"variant": variant})
    if scenario.candidate_features and not network.uses_history_sampler:
        raise AgcnError(f"The variant {network.variant} cannot read candidate_features; use history.")
    if scenario.edge_weights and pairs is not None:
        logger.warning("edge_weights applies to training on the edges; labelled pairs all have the same weight.")
    device = choose_device(config, network.uses_history_sampler)
    limits = _HISTORY_LIMITS if network.uses_history_sampler else _SUBGRAPH_LIMITS
    dataset: Dataset
    if pairs is None:
        link_sampler = LinkSampler(config, scenario, graph, rng, _WALK_SHARE * network.uses_history_sampler)
        if network.uses_history_sampler:
            link_sampler.add_unknown_targets()
        dataset = LogDataset(link_sampler, scenario.training, limits, rng)
    else:
        dataset = PairDataset(pairs, get_graph_time(graph), scenario.training, limits, rng)
    spec = _resolve_sampler_spec(build_sampler_spec(config, scenario), network, graph, dataset)
    metadata = ModelMetadata(
        sampler=spec,
        network=network,
        seed=seed,
        trained_until=dataset.trained_until,
        trained_at=get_wall_time(),
        link_count=dataset.link_count,
        is_trained_on_pairs=pairs is not None,
        time_grid=dataset.time_grid,
    )
    return TrainingResult(fit_network(graph, dataset, metadata, scenario.training, device), dataset.held_out)


def _select_provided_features(scenario: Scenario, pairs: Pairs | None) -> tuple[Scenario, Pairs | None]:
    """Leave out the candidate features that have no value, so that a first model can serve while they are logged."""
    names = sorted(scenario.candidate_features)
    columns = []
    if pairs is not None and pairs.features is not None:
        columns = np.flatnonzero(~np.isnan(pairs.features).all(axis=0)).tolist()
        pairs = pairs._replace(features=pairs.features.take(columns, 1))
    provided = tuple(names[column] for column in columns)
    if absent := [name for name in names if name not in provided]:
        cause = "they come from --pairs" if pairs is None else "the pairs have no value for them"
        logger.warning("The model will not read the candidate features %s: %s.", ", ".join(absent), cause)
    return scenario.model_copy(update={"candidate_features": provided}), pairs


def _resolve_sampler_spec(spec: SamplerSpec, network: NetworkSettings, graph: Graph, dataset: Dataset) -> SamplerSpec:
    """Fill the settings that the scenario leaves open, so that the model does not depend on later defaults."""
    history, fanout = spec.settings.history, spec.settings.fanout
    if not network.uses_history_sampler:
        if history is not None and history > MAX_INDEXED_HISTORY:
            raise AgcnError(f"sampler.history is {history}, and {network.variant} reads at most {MAX_INDEXED_HISTORY}.")
        history = spec.indexed_history
    elif history is None:
        # The validation cases are the newest, so their histories are the most like those of requests.
        history = choose_history_length(spec, graph, [batch.queries for batch in dataset.iterate_validation_batches()])
    if fanout is None:
        fanout = SEAL_FANOUT if network.variant == "seal" and spec.settings.hops == 1 else DEFAULT_FANOUT
    return spec.model_copy(update={"settings": spec.settings.model_copy(update={"history": history, "fanout": fanout})})
