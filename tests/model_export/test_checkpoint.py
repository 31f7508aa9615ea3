"""Checkpoints that released versions wrote. Every later version must be able to export them."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import agcn
from agcn_core.model.directory import CHECKPOINT_FILE, MANIFEST_FILE, NETWORK_FILE
from agcn_core.model.onnx_session import OnnxSession
from agcn_export.checkpoint import Checkpoint
from agcn_export.onnx_export import TOLERANCE

ARCHIVES = sorted((Path(__file__).parents[1] / "agcn/released").glob("format-*.tar.gz"))


def read_stored_metadata(model_directory):
    """Return `model.json` without the values of its digests, and the safetensors metadata of the checkpoint."""
    manifest = json.loads((model_directory / MANIFEST_FILE).read_text())
    manifest["digests"] = sorted(manifest["digests"])  # The ONNX bytes depend on the version of torch.
    with safe_open(model_directory / CHECKPOINT_FILE, "numpy") as reader:
        return manifest, {key: json.loads(value) for key, value in reader.metadata().items()}


@pytest.mark.parametrize("archive_path", ARCHIVES, ids=lambda path: path.name)
def test_export_of_released_checkpoint_preserves_stored_names_and_logits(archive_path, tmp_path):
    with tarfile.open(archive_path) as archive:
        archive.extractall(tmp_path, filter="data")
    released = tmp_path / "models/feed"

    exported = agcn.export(released / CHECKPOINT_FILE, tmp_path / "exported")

    manifest, checkpoint_metadata = read_stored_metadata(released)
    for metadata in (manifest, checkpoint_metadata["recipe"]):
        if metadata["format"] == 1:
            metadata["format"] = 2
            metadata["network"]["variant"] = "pooled"
            metadata["sampler"] |= {"has_format_1_masking": True, "candidate_features": []}
            metadata |= {"trained_at": None, "link_count": 0, "is_trained_on_pairs": False, "time_grid": None}
    assert read_stored_metadata(exported) == (manifest, checkpoint_metadata)
    exported_tensors, released_tensors = (load_file(directory / CHECKPOINT_FILE) for directory in (exported, released))
    np.testing.assert_equal({name: exported_tensors[name] for name in released_tensors}, released_tensors)
    examples = Checkpoint.load(released / CHECKPOINT_FILE).examples
    actual, expected = (
        OnnxSession((directory / NETWORK_FILE).read_bytes(), examples, "cpu").compute_logits(examples)
        for directory in (exported, released)
    )
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
