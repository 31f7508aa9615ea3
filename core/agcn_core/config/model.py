"""The settings of a model: subgraph sampling, network architecture and training."""

from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from agcn_core.config.base import ConfigSection

Task = Literal["u2i", "i2i", "u2u"]
HistoryVariant = Literal["history", "no-messages", "no-path-unit"]
SubgraphVariant = Literal["pooled", "published", "path-only", "concat", "seal"]
Variant = Literal["default", HistoryVariant, SubgraphVariant]
DEFAULT_VARIANTS: dict[Task, Variant] = {"u2i": "history", "i2i": "history", "u2u": "pooled"}
DEFAULT_FANOUT = 2
SEAL_FANOUT = 20  # `seal` has only the subgraph's structure, so it gets the size with which it is usually run.
MAX_2_HOP_FANOUT = 8
MAX_HISTORY = 128
DEFAULT_INDEXED_HISTORY = 32
MAX_INDEXED_HISTORY = 63  # The subgraph sampler and the built-in scorers keep one bit for each history node.
TASK_TYPES: dict[Task, tuple[str, str]] = {"u2i": ("user", "item"), "i2i": ("item", "item"), "u2u": ("user", "user")}


class SamplerSettings(ConfigSection):
    hops: int = Field(default=1, ge=1, le=2, description="Radius of the enclosing subgraph.")
    fanout: int | None = Field(default=None, ge=1, le=SEAL_FANOUT, description="Neighbours that each node adds.")
    history: int | None = Field(
        default=None, ge=1, le=MAX_HISTORY, description="The source's newest neighbours whose records are read."
    )
    paths: int = Field(default=8, ge=1, le=64, description="Paths that the learned path encoder reads.")
    walks: int = Field(default=32, ge=1, le=65536, description="Paths of length 3 whose attributes are compared.")

    @model_validator(mode="after")
    def _validate_subgraph_size(self) -> Self:
        if self.hops == 2 and (self.fanout or DEFAULT_FANOUT) > MAX_2_HOP_FANOUT:
            raise ValueError(f"fanout must be at most {MAX_2_HOP_FANOUT} when hops is 2")
        return self


class NetworkSettings(ConfigSection):
    variant: Variant = "default"
    layers: int = Field(default=2, ge=1, le=4, description="GCN layers.")
    width: int = Field(default=16, ge=2, le=256, description="Size of a node's state.")
    hidden: int = Field(default=96, ge=2, le=1024, description="Size of the classifier's first layer.")
    vectors: int = Field(default=32, ge=0, le=256, description="For u2u, the size of item vectors; 0 for none.")

    @property
    def uses_history_sampler(self) -> bool:
        """Whether `variant`, which must not be "default", is the history network or one of its ablations."""
        return self.variant in get_args(HistoryVariant)


class TrainingSettings(ConfigSection):
    samples: int | None = Field(default=None, ge=100, description="The maximum number of positives in one run.")
    negatives: int = Field(default=15, ge=1, le=255, description="Negatives for each positive.")
    epochs: int = Field(default=12, ge=1, description="The maximum number of passes over the data.")
    learning_rate: float = Field(default=0.004, gt=0, le=1)
    keep_versions: int = Field(default=10, ge=1, description="The newest versions that a model directory keeps.")
