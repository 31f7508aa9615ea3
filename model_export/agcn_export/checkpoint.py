"""Trained weights and everything else that export needs, as one safetensors file. Loading it runs no code."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from agcn_core.arrays import Int64Array
from agcn_core.errors import AgcnError
from agcn_core.model.directory import ModelMetadata, parse_metadata
from agcn_core.sampler.features.layout import FeatureLayout
from agcn_core.sampler.history.layout import HistoryLayout
from agcn_core.sampler.types import AnyInputs, HistoryInputs, NetworkInputs
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_export.history_network import HistoryNetwork
from agcn_export.network import Network

_METADATA_KEY = "recipe"  # Stored in checkpoints.

AnyNetwork = Network | HistoryNetwork


def build_network(metadata: ModelMetadata, vocabulary: Vocabulary) -> AnyNetwork:
    """Construct the untrained network that `metadata` describes."""
    schema, context, token_count = metadata.sampler.graph, metadata.sampler.context, len(vocabulary.values)
    if metadata.network.uses_history_sampler:
        layout = HistoryLayout(schema, context, vocabulary, metadata.sampler.candidate_features)
        return HistoryNetwork(layout, token_count, metadata.network)
    return Network(FeatureLayout(schema, context, vocabulary), token_count, metadata.network)


class Checkpoint(NamedTuple):
    metadata: ModelMetadata
    network: AnyNetwork
    vocabulary: Vocabulary
    examples: AnyInputs  # Real inputs, on which export compares ONNX Runtime with torch.
    trained_pairs: Int64Array

    def save(self, file: Path) -> None:
        """Write the checkpoint to `file` in safetensors format."""
        arrays = {f"network.{name}": tensor.numpy() for name, tensor in self.network.state_dict().items()}
        arrays |= {f"vocabulary.{name}": array for name, array in self.vocabulary._asdict().items()}
        arrays |= {f"examples.{name}": array for name, array in self.examples._asdict().items()}
        arrays["trained_pairs"] = self.trained_pairs
        file.write_bytes(save(arrays, metadata={_METADATA_KEY: self.metadata.model_dump_json()}))

    @classmethod
    def load(cls, file: Path) -> "Checkpoint":
        """Read a checkpoint that `save` wrote.

        Args:
            file: The safetensors file.

        Returns:
            The checkpoint, with its network in evaluation mode.

        Raises:
            AgcnError: If `file` is not a valid checkpoint, or has an unsupported format.
        """
        try:
            with safe_open(file, "numpy") as reader:
                metadata = parse_metadata(ModelMetadata, (reader.metadata() or {})[_METADATA_KEY], file)
                names = [name for name in Vocabulary._fields if f"vocabulary.{name}" in set(reader.keys())]
                vocabulary = Vocabulary.from_arrays({name: reader.get_tensor(f"vocabulary.{name}") for name in names})
                network = build_network(metadata, vocabulary)
                state = {name: torch.tensor(reader.get_tensor(f"network.{name}")) for name in network.state_dict()}
                network.load_state_dict(state)
                inputs_class = HistoryInputs if metadata.network.uses_history_sampler else NetworkInputs
                examples = inputs_class._make(reader.get_tensor(f"examples.{name}") for name in inputs_class._fields)
                return cls(metadata, network.eval(), vocabulary, examples, reader.get_tensor("trained_pairs"))
        except (SafetensorError, KeyError, ValueError, RuntimeError):
            raise AgcnError(f"{file} is not a checkpoint that `agcn train` wrote, or it is damaged.") from None
