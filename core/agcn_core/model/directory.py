"""The model directory. It holds data only (JSON, ONNX and arrays), so loading it runs no code."""

import hashlib
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import ValidationError

from agcn_core.config.base import ConfigSection
from agcn_core.config.model import NetworkSettings
from agcn_core.errors import AgcnError
from agcn_core.model.time_grid import TimeGrid
from agcn_core.sampler.spec import SamplerSpec

MODEL_FORMAT = 2
MANIFEST_FILE = "model.json"
NETWORK_FILE = "model.onnx"
VOCABULARY_FILE = "vocabulary.npz"
TRAINED_PAIRS_FILE = "trained_pairs.npy"
CHECKPOINT_FILE = "checkpoint.safetensors"
REPORT_FILE = "report.json"  # The gate's result. Only a version that a training wrote has it.


class ValidationRecord(ConfigSection):
    samples: int
    training_loss: float
    validation_loss: float


class ModelMetadata(ConfigSection):
    """The settings with which a model was trained, and its validation curve."""

    format: int = MODEL_FORMAT
    sampler: SamplerSpec
    network: NetworkSettings
    seed: int
    trained_until: int | None  # The time of the newest label that training saw.
    curve: tuple[ValidationRecord, ...] = ()
    # A model of format 1 has none of the following.
    trained_at: int | None = None
    link_count: int = 0  # The positives that training could draw on.
    is_trained_on_pairs: bool = False
    time_grid: TimeGrid | None = None  # Set if the labels have only dates, hours or minutes.


class Manifest(ModelMetadata):
    digests: dict[str, str]  # The SHA-256 of the files that scoring reads.

    @property
    def version(self) -> str:
        """A short identifier of the model, derived from `digests`."""
        return compute_digest("".join(sorted(self.digests.values())).encode())[:6]


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


MetadataT = TypeVar("MetadataT", bound=ModelMetadata)


def parse_metadata(metadata_class: type[MetadataT], text: str | bytes, origin: Path) -> MetadataT:
    """Parse the JSON description of a model.

    Args:
        metadata_class: `ModelMetadata` or `Manifest`.
        text: The JSON document.
        origin: The file that holds `text`, for error messages.

    Returns:
        An instance of `metadata_class`.

    Raises:
        AgcnError: If `text` is invalid, or its format is later than MODEL_FORMAT.
    """
    try:
        data = orjson.loads(text)
        if data["format"] == 1:
            _migrate_from_format_1(data)
        if data["format"] != MODEL_FORMAT:
            raise AgcnError(f"{origin} has format {data['format']}; this release reads formats 1 to {MODEL_FORMAT}.")
        return metadata_class.model_validate(data)
    except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
        raise AgcnError(f"{origin} is damaged: it does not describe a model.") from None


def _migrate_from_format_1(data: dict[str, Any]) -> None:
    """Rewrite parsed metadata in place as format 2, in which "default" is never a stored variant."""
    data["format"] = 2
    data["sampler"]["has_format_1_masking"] = True
    if data["network"]["variant"] == "default":
        data["network"]["variant"] = "pooled"


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of a model.

    Args:
        directory: The model directory.

    Returns:
        The parsed `model.json`.

    Raises:
        AgcnError: If the file is missing or invalid, or has an unsupported format.
    """
    if not (directory / MANIFEST_FILE).is_file():
        raise AgcnError(f"{directory} holds no model; make one with `agcn train`.")
    return parse_metadata(Manifest, (directory / MANIFEST_FILE).read_bytes(), directory / MANIFEST_FILE)


def read_verified_file(directory: Path, manifest: Manifest, name: str) -> bytes:
    """Read a model file and verify its digest.

    Args:
        directory: The model directory.
        manifest: Holds the expected digest.
        name: The file name.

    Returns:
        The content of the file.

    Raises:
        AgcnError: If the file is missing or its digest differs.
    """
    content = (directory / name).read_bytes() if (directory / name).is_file() else b""
    if compute_digest(content) != manifest.digests.get(name):
        raise AgcnError(f"{directory / name} is missing or damaged: its digest differs from that in {MANIFEST_FILE}.")
    return content
