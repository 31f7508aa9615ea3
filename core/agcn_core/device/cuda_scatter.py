"""The CUDA kernel that copies changed rows into the graph on the device. It needs numba-cuda."""

import math

from numba import cuda

from agcn_core.device.backend import RowScatter
from agcn_core.sampler.history.cuda_driver import BLOCK_SIZE, KernelLaunch


@cuda.jit  # type: ignore[untyped-decorator]
def _scatter_rows(scatter: RowScatter) -> None:
    index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if index < scatter.indices[0]:
        for column in range(scatter.rows.shape[1]):
            scatter.destination[scatter.indices[1 + index], column] = scatter.rows[index, column]


def list_scatter_launches(scatter: RowScatter) -> list[KernelLaunch]:
    """Return the launch that applies `scatter`, with a thread for each row of its capacity."""
    return [KernelLaunch(_scatter_rows, (math.ceil(scatter.rows.shape[0] / BLOCK_SIZE), 1), (scatter,))]
