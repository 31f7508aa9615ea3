"""The choice between the two samplers, and their common interface."""

from collections.abc import Sequence
from typing import Any, Protocol

from agcn_core.arrays import Int64Array
from agcn_core.config.model import NetworkSettings
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.sampler import Sampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import AnyInputs, InputBlock, Queries
from agcn_core.sampler.vocabulary import Vocabulary


class NetworkSampler(Protocol):
    spec: SamplerSpec
    vocabulary: Vocabulary

    def allocate_inputs(self, row_count: int, /) -> AnyInputs:
        """Return zero-filled inputs with `row_count` elements on their first axis."""

    def sample(self, graph: Graph, queries: Queries) -> Any:
        """Return a sample of the pairs of `queries`. It is incomplete unless `get_missing_keys` is empty."""

    def build_blocks(self, samples: Sequence[Any]) -> list[InputBlock]:
        """Arrange samples into runs of the network. Pairs are numbered in the order of `samples`."""

    def get_missing_keys(self) -> Int64Array:
        """Return the keys of the records that were absent or stale in the last call of `sample`."""


def build_sampler(spec: SamplerSpec, network: NetworkSettings, vocabulary: Vocabulary) -> NetworkSampler:
    """Construct the sampler whose inputs `network.variant` reads."""
    return HistorySampler(spec, vocabulary) if network.uses_history_sampler else Sampler(spec, vocabulary)
