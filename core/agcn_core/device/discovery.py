"""Finding the CUDA devices, without importing a CUDA library where there are none."""

import logging
from importlib.util import find_spec

from agcn_core.config.root import Config
from agcn_core.device.backend import Backend, CpuBackend
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.model.onnx_session import has_cuda_provider

_MIN_DRIVER_VERSION = 13_000  # CUDA 13.0, which is driver 580.

logger = logging.getLogger("agcn")


def _count_usable_gpus(needs_provider: bool) -> int:
    """Return the number of visible GPUs, or raise AgcnError with the reason why none is usable."""
    if find_spec("numba_cuda") is None:
        raise AgcnError('numba-cuda is not installed; replace the "cpu" extra with "gpu"')
    from cuda.bindings import driver

    try:
        [status] = driver.cuInit(0)
    except Exception as error:  # Its type depends on the version of cuda-bindings.
        raise AgcnError(f"the NVIDIA driver cannot be loaded: {get_first_line(error)}") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise AgcnError(f"the NVIDIA driver reports {status.name}")
    if (version := driver.cuDriverGetVersion()[1]) < _MIN_DRIVER_VERSION:
        raise AgcnError(f"the NVIDIA driver supports CUDA {version // 1000}, and CUDA 13 needs driver 580 or later")
    if needs_provider and not has_cuda_provider():
        raise AgcnError('this ONNX Runtime has no CUDA provider; replace the "cpu" extra with "gpu"')
    return int(driver.cuDeviceGetCount()[1])


def count_devices(config: Config, needs_provider: bool = True) -> int:
    """Count the devices of `engine.backend` that `device` may use. With "auto", the reason for using none is logged.

    Args:
        config: The project's configuration.
        needs_provider: Whether ONNX Runtime must run on them too. It is False where torch runs the network.

    Raises:
        AgcnError: If `device` is "cuda" and no GPU is usable.
    """
    if config.device == "cpu" or config.engine.backend == "cpu":
        return int(config.device != "cpu")
    try:
        return _count_usable_gpus(needs_provider)
    except AgcnError as error:
        if config.device == "cuda":
            raise AgcnError(f"device is cuda, but {error}.") from None
        # torch has found a GPU, or the extra "gpu" is installed.
        is_expected = not needs_provider or has_cuda_provider()
        logger.log(logging.WARNING if is_expected else logging.DEBUG, "Sampling runs on the CPU, since %s.", error)
        return 0


def create_backend(name: str, uses_default_stream: bool = False) -> Backend:
    """Create the backend "cpu", or "cuda" if `count_devices` found a GPU."""
    if name == "cpu":
        return CpuBackend()
    from agcn_core.device.cuda_backend import CudaBackend

    return CudaBackend(uses_default_stream)
