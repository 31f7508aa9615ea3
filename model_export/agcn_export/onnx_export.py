"""Exports a checkpoint as the files of a model, which are written only if ONNX Runtime agrees with torch."""

import logging
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import torch

from agcn_core.errors import AgcnError
from agcn_core.model import directory
from agcn_core.model.directory import Manifest, compute_digest
from agcn_core.model.onnx_session import OUTPUT_NAME, OnnxSession
from agcn_core.sampler.types import NetworkInputs
from agcn_export.checkpoint import Checkpoint
from agcn_export.examples import get_variable_axes, resample_inputs

OPSET = 18
TOLERANCE = 1e-4
# Rounding errors grow with the logits. Larger ones come from a broken training, which is the gate's to report.
_MAX_USUAL_LOGIT = 30
# Sizes are distinct and above 1, or the exporter would fix an axis or equate two.
_TRACED_SIZES = {"pairs": 7, "queries": 7, "targets": 5, "nodes": 3}
_VERIFIED_SIZES = (
    {"pairs": 1, "queries": 1, "targets": 1, "nodes": 1},
    {"pairs": 100, "queries": 1, "targets": 100},
    {"pairs": 4096, "queries": 64, "targets": 64, "nodes": 9},
)
_VERIFIED_THREAD_COUNTS = (1, 4)


def export_model(checkpoint: Checkpoint, output_directory: Path) -> Manifest:
    """Convert a checkpoint to ONNX, verify it, and write the model directory.

    Args:
        checkpoint: The trained model.
        output_directory: The directory for the files. `ModelVersions` publishes them from there.

    Returns:
        The manifest that was written.

    Raises:
        AgcnError: If ONNX Runtime differs from torch by more than TOLERANCE.
    """
    network = convert_to_onnx(checkpoint)
    verify_onnx(network, checkpoint)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / directory.NETWORK_FILE).write_bytes(network)
    checkpoint.vocabulary.save(output_directory / directory.VOCABULARY_FILE)
    checkpoint.save(output_directory / directory.CHECKPOINT_FILE)
    np.save(output_directory / directory.TRAINED_PAIRS_FILE, checkpoint.trained_pairs)
    scoring_files = (directory.NETWORK_FILE, directory.VOCABULARY_FILE)
    digests = {name: compute_digest((output_directory / name).read_bytes()) for name in scoring_files}
    manifest = Manifest(**dict(checkpoint.metadata), digests=digests)
    (output_directory / directory.MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1))
    return manifest


def convert_to_onnx(checkpoint: Checkpoint) -> bytes:
    """Return the serialised ONNX model, without unused inputs or debugging metadata."""
    examples = resample_inputs(checkpoint.examples, _TRACED_SIZES, np.random.default_rng(0))
    dimensions = {name: torch.export.Dim(name, min=1) for name in _TRACED_SIZES}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
        program = torch.onnx.export(
            checkpoint.network,
            tuple(map(torch.from_numpy, examples)),
            input_names=examples._fields,
            output_names=[OUTPUT_NAME],
            dynamic_shapes=[dict(enumerate(dimensions[name] for name in axes)) for axes in get_variable_axes(examples)],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    used_names = {name for node in model.graph.node for name in node.input}
    unused_inputs = [graph_input for graph_input in model.graph.input if graph_input.name not in used_names]
    for graph_input in unused_inputs:
        model.graph.input.remove(graph_input)
    for element in (
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.value_info,
        *model.graph.initializer,
    ):
        element.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    content: bytes = model.SerializeToString()
    return content


def verify_onnx(network: bytes, checkpoint: Checkpoint) -> None:
    """Raise AgcnError unless ONNX Runtime's logits match torch's. Most scores are too close to 0 to reveal an error."""
    rng = np.random.default_rng(0)
    for sizes, thread_count in product(_VERIFIED_SIZES, _VERIFIED_THREAD_COUNTS):
        inputs = resample_inputs(checkpoint.examples, sizes, rng)
        with torch.no_grad():
            expected = checkpoint.network(*map(torch.from_numpy, inputs)).numpy()
        tolerance = TOLERANCE * max(1, np.abs(expected).max() / _MAX_USUAL_LOGIT)
        for batch_sizes in ((), (sizes["pairs"],)) if isinstance(inputs, NetworkInputs) else ((),):
            actual = OnnxSession(network, inputs, "cpu", batch_sizes, thread_count).compute_logits(inputs)
            difference = np.max(np.abs(actual - expected))
            if not difference <= tolerance:
                raise AgcnError(
                    f"The model was not published: on {expected.size} pairs and {thread_count} threads, "
                    f"ONNX Runtime differs from torch by {difference:.2g}, which is over {tolerance:.2g}."
                )
