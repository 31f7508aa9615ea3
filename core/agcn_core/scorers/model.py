"""A trained model as a scorer."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agcn_core.arrays import Float32Array, Int64Array, Scores
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.graph.adjacency import Graph
from agcn_core.model.directory import NETWORK_FILE, VOCABULARY_FILE, read_manifest, read_verified_file
from agcn_core.model.onnx_session import OnnxRuntime
from agcn_core.model.versions import ModelVersions, format_model_name
from agcn_core.sampler.factory import build_sampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries, get_logit_order
from agcn_core.sampler.vocabulary import Vocabulary


class ModelScorer:
    """Scores pairs with the sampler and the ONNX network of a model directory.

    A history network is scored on the CPU here; the engine and `DeviceScorer` put it on a GPU. A subgraph network runs
    on a GPU only with `device: cuda`, since the CPU samples for it and is as fast at the network of one request.

    Args:
        directory: The model directory, whose live version is loaded, or one of its versions.
        config: The configuration, for its `device` and `engine`.
        configured_spec: The scenario's sampler spec, if there is one. It is only checked: the model has its own.

    Raises:
        AgcnError: If the model cannot be loaded, or is incompatible with `configured_spec`.
    """

    def __init__(self, directory: Path, config: Config, configured_spec: SamplerSpec | None) -> None:
        self.directory, self.config = ModelVersions(directory).resolve_live_path(), config
        self.manifest = read_manifest(self.directory)
        self.name = format_model_name(directory, self.manifest)
        if incompatibility := configured_spec and _find_incompatibility(self.manifest.sampler, configured_spec):
            raise AgcnError(f"The model in {directory} does not fit the configuration: {incompatibility}.")
        trained_features = self.manifest.sampler.candidate_features
        configured_features = configured_spec.candidate_features if configured_spec else trained_features
        self._feature_columns = None
        if configured_features != trained_features:
            self._feature_columns = [*map(configured_features.index, trained_features)]
        self.network = read_verified_file(self.directory, self.manifest, NETWORK_FILE)
        vocabulary_content = read_verified_file(self.directory, self.manifest, VOCABULARY_FILE)
        try:
            vocabulary = Vocabulary.load(vocabulary_content)
            self.sampler = build_sampler(self.manifest.sampler, self.manifest.network, vocabulary)
            uses_gpu = config.device == config.engine.backend == "cuda" and not self.is_history_network
            self.runtime = OnnxRuntime(self.network, self.sampler.allocate_inputs(1), "cuda" if uses_gpu else "cpu")
        except AgcnError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise AgcnError(f"The model in {directory} cannot be loaded: {get_first_line(error)}") from None

    @property
    def is_history_network(self) -> bool:
        return self.manifest.network.uses_history_sampler

    @property
    def device(self) -> str:
        return self.runtime.device

    def sample(self, graph: Graph, queries: Queries) -> Any:
        return self.sampler.sample(graph, self.adapt_queries(queries))

    def adapt_queries(self, queries: Queries) -> Queries:
        """Return `queries` with the model's time resolution, and with only its own candidate features, if any."""
        if grid := self.manifest.time_grid:
            headers = queries.headers.copy()
            headers["now"] = [grid.align_time(now) for now in headers["now"].tolist()]
            queries = queries._replace(headers=headers)
        if self._feature_columns is None or not queries.features.shape[1]:
            return queries
        features, listed_features = (
            array.take(self._feature_columns, 1) for array in (queries.features, queries.listed_features)
        )
        return queries._replace(features=features, listed_features=listed_features)

    def get_missing_keys(self) -> Int64Array:
        return self.sampler.get_missing_keys()

    def compute_logits(self, samples: Sequence[Any]) -> Float32Array:
        """Return the logit of each pair of `samples`."""
        blocks = self.sampler.build_blocks(samples)
        if not blocks:
            return np.empty(0, np.float32)
        logits = [self.runtime.compute_logits(block.inputs).ravel() for block in blocks]
        return np.concatenate(logits)[get_logit_order(blocks)]

    def predict(self, samples: Sequence[Any]) -> Scores:
        return convert_logits(self.compute_logits(samples))

    def clone(self) -> "ModelScorer":
        scorer = copy.copy(self)
        scorer.sampler = build_sampler(self.sampler.spec, self.manifest.network, self.sampler.vocabulary)
        return scorer


def convert_logits(logits: Float32Array) -> Scores:
    """Apply the sigmoid in float64, which preserves the order of very low and very high logits."""
    scores: Scores = 1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700)))
    return scores


def _find_incompatibility(trained: SamplerSpec, configured: SamplerSpec) -> str | None:
    if trained.task != configured.task:
        return f"it was trained for {trained.task}, and the scenario's task is {configured.task}"
    if trained.cap > configured.cap:
        return f"it reads {trained.cap} edges of a node, and store.cap keeps {configured.cap}"
    for name in sorted(set(trained.context) - set(configured.context)):
        return f'it was trained with the context "{name}", which the scenario does not list'
    for name in sorted(set(trained.candidate_features) - set(configured.candidate_features)):
        return f'it was trained with the candidate feature "{name}", which the scenario does not list'
    return trained.graph.describe_difference(configured.graph)
