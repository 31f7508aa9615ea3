"""The exported network in ONNX Runtime, on the CPU or a CUDA device."""

import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int64Array
from agcn_core.errors import AgcnError, get_first_line, require_extra
from agcn_core.sampler.types import AnyInputs

OUTPUT_NAME = "logit"
GPU_BATCH_SIZES = (32, 128, 512, 2048)  # CUDA plans and allocates for each new shape, so batches are padded to these.
_CPU_BATCH_SIZE = 256  # Larger batches exceed the CPU cache, and take longer per row.
_CUDA_PROVIDER = "CUDAExecutionProvider"

logger = logging.getLogger("agcn")


def _import_onnxruntime() -> Any:
    require_extra("cpu", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
    import onnxruntime

    return onnxruntime


def has_cuda_provider() -> bool:
    """Return whether the installed ONNX Runtime, if there is one, was built with the CUDA provider."""
    return find_spec("onnxruntime") is not None and _CUDA_PROVIDER in _import_onnxruntime().get_available_providers()


def _create_session(network: bytes, device: str, thread_count: int, cuda_options: dict[str, str]) -> Any:
    runtime = _import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    # Idle threads that spin starve Redis and the event loop.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if device == "cpu":
        return runtime.InferenceSession(network, options, providers=["CPUExecutionProvider"], enable_fallback=0)
    if not has_cuda_provider():
        raise AgcnError('this ONNX Runtime has no CUDA provider; replace the "cpu" extra with "gpu"')
    runtime.set_default_logger_severity(4)
    with redirect_stdout(io.StringIO()) as output:  # It prints the libraries that it cannot load.
        runtime.preload_dlls()
    providers = [(_CUDA_PROVIDER, cuda_options | {"use_tf32": "0"})]  # TF32 would move scores by more than 1e-4.
    session = runtime.InferenceSession(network, options, providers=providers, enable_fallback=0)
    if _CUDA_PROVIDER not in session.get_providers():
        cause = output.getvalue().partition("\n")[0] or "check the GPU and its driver"
        raise AgcnError(f"the CUDA provider did not start: {cause}")
    return session


class BoundSession:
    """A session that reads and writes the caller's memory on `device`, with these `provider_options` on a GPU."""

    def __init__(self, network: bytes, device: str, provider_options: dict[str, str]) -> None:
        self._session = _create_session(network, device, 1, provider_options)
        self._device = device
        self._binding_count = 0

    def bind(self, inputs: AnyInputs, logits: Any, get_address: Callable[[Any], int]) -> Callable[[], None]:
        """Run the network once, which on a GPU captures a CUDA graph.

        Args:
            inputs: Arrays on the device, which the caller keeps alive.
            logits: The array on the device that receives the output.
            get_address: Returns the address of such an array.

        Returns:
            A function that runs the network again on the same arrays. Call it from this thread only.
        """
        binding, run_options = self._session.io_binding(), _import_onnxruntime().RunOptions()
        for graph_input in self._session.get_inputs():
            array = getattr(inputs, graph_input.name)
            binding.bind_input(graph_input.name, self._device, 0, array.dtype.type, array.shape, get_address(array))
        binding.bind_output(OUTPUT_NAME, self._device, 0, np.float32, logits.shape, get_address(logits))
        self._binding_count += 1
        run_options.add_run_config_entry("gpu_graph_id", str(self._binding_count))
        run = partial(self._session.run_with_iobinding, binding, run_options)
        run()
        return run


def _select_rows(inputs: AnyInputs, rows: slice | Int64Array) -> AnyInputs:
    arrays: list[Any] = [array[rows] for array in inputs]
    return type(inputs)(*arrays)


class _InputBuffer(NamedTuple):
    field_index: int  # In the tuple of inputs.
    host_array: NDArray[Any]
    device_value: Any  # The bound OrtValue.


class OnnxSession:
    """One ONNX Runtime inference session.

    Args:
        network: The serialised ONNX model.
        example_inputs: At least one row of inputs, for the shapes, the dtypes and a warm-up run.
        device: "cpu" or "cuda".
        batch_sizes: If not empty, each batch is padded to one of these sizes and runs on buffers that are bound once.
        thread_count: The number of intra-op threads.

    Raises:
        AgcnError: If ONNX Runtime is not installed, or `device` is "cuda" and its provider is unavailable.
    """

    def __init__(
        self,
        network: bytes,
        example_inputs: AnyInputs,
        device: str,
        batch_sizes: Sequence[int] = (),
        thread_count: int = 1,
    ) -> None:
        runtime = _import_onnxruntime()
        self._session = _create_session(network, device, thread_count, {})
        self.device = device
        # The exporter leaves out the inputs that a variant does not read.
        input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        self._inputs = [(name, example_inputs._fields.index(name)) for name in input_names]
        self._bindings = {size: self._bind_buffers(runtime, example_inputs, size) for size in sorted(batch_sizes)}
        self._max_batch_size = max(batch_sizes, default=_CPU_BATCH_SIZE)
        for size in batch_sizes or [1]:
            self.compute_logits(_select_rows(example_inputs, np.zeros(size, np.int64)))

    def _bind_buffers(self, runtime: Any, example_inputs: AnyInputs, size: int) -> tuple[Any, list[_InputBuffer]]:
        binding = self._session.io_binding()
        buffers = []
        for name, field_index in self._inputs:
            host_array = np.zeros((size, *example_inputs[field_index].shape[1:]), example_inputs[field_index].dtype)
            device_value = runtime.OrtValue.ortvalue_from_shape_and_type(
                host_array.shape, host_array.dtype.type, self.device
            )
            binding.bind_ortvalue_input(name, device_value)
            buffers.append(_InputBuffer(field_index, host_array, device_value))
        binding.bind_output(OUTPUT_NAME, self.device)
        return binding, buffers

    def compute_logits(self, inputs: AnyInputs) -> Float32Array:
        """Return the logits of each row of `inputs`, splitting batches that exceed the maximum batch size."""
        row_count = len(inputs[0])
        if row_count > self._max_batch_size:
            batches = (
                _select_rows(inputs, slice(start, start + self._max_batch_size))
                for start in range(0, row_count, self._max_batch_size)
            )
            return np.concatenate([self.compute_logits(batch) for batch in batches])
        if row_count == 0:
            return np.empty(0, np.float32)
        if not self._bindings:
            feed = {name: inputs[field_index] for name, field_index in self._inputs}
            logits: Float32Array = self._session.run([OUTPUT_NAME], feed)[0]
            return logits
        binding, buffers = self._bindings[next(size for size in self._bindings if size >= row_count)]
        for field_index, host_array, device_value in buffers:
            # Rows are independent, so padding rows left by earlier batches do not affect the result.
            host_array[:row_count] = inputs[field_index]
            device_value.update_inplace(host_array)
        self._session.run_with_iobinding(binding)
        return np.array(binding.copy_outputs_to_cpu()[0][:row_count])


class OnnxRuntime:
    """The session of one device, with a CPU session as the fallback if the GPU fails.

    Args:
        network: The serialised ONNX model.
        example_inputs: At least one row of inputs, for the shapes, the dtypes and a warm-up run.
        device: "cpu", or "cuda" for a subgraph network.

    Raises:
        AgcnError: If `device` is "cuda" and the CUDA session cannot be created.
    """

    def __init__(self, network: bytes, example_inputs: AnyInputs, device: str) -> None:
        self._cpu_session = self.session = OnnxSession(network, example_inputs, "cpu")
        if device == "cuda":
            try:
                self.session = OnnxSession(network, example_inputs, "cuda", GPU_BATCH_SIZES)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                raise AgcnError(f"device is cuda, but {get_first_line(error)}") from None

    @property
    def device(self) -> str:
        return self.session.device

    def compute_logits(self, inputs: AnyInputs) -> Float32Array:
        """Return the logits of each row of `inputs`. After a GPU error, this and all later calls run on the CPU."""
        try:
            return self.session.compute_logits(inputs)
        except Exception as error:
            if self.session is self._cpu_session:
                raise
            # Most CUDA errors leave the context unusable, so this model stays on the CPU until it is loaded again.
            logger.error("The GPU failed, so this model now scores on the CPU: %s", get_first_line(error))
            self.session = self._cpu_session
            return self._cpu_session.compute_logits(inputs)
