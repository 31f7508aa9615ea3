"""A quick ONNX export, for tests of what a model learns. The product's exporter takes about six seconds for each."""

import io
import warnings

import numpy as np
import torch

from agcn_core.model.onnx_session import OUTPUT_NAME
from agcn_export.examples import get_variable_axes, resample_inputs
from agcn_export.onnx_export import _TRACED_SIZES, OPSET


def convert_by_tracing(checkpoint):
    """Replaces `convert_to_onnx` with torch's deprecated exporter. `export_model` still verifies the result."""
    examples, file = resample_inputs(checkpoint.examples, _TRACED_SIZES, np.random.default_rng(0)), io.BytesIO()
    axes = {
        name: dict(enumerate(names)) for name, names in zip(examples._fields, get_variable_axes(examples), strict=True)
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            checkpoint.network,
            tuple(map(torch.from_numpy, examples)),
            file,
            input_names=[*examples._fields],
            output_names=[OUTPUT_NAME],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()
