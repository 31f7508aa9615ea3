"""Run CUDA kernels in numba's simulator: `python cuda_simulator.py FILE`, with NUMBA_ENABLE_CUDASIM=1.

FILE holds a pickled list of (graph, params, plan, inputs, scatter), and receives the list with the kernels' results.
The row functions run as plain Python, so an index that is out of bounds raises an error.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from agcn_core.jit import decorators

THREAD_COUNT = 4  # The simulator starts a Python thread for each CUDA thread.


class Record:
    """A record with numba's attribute access. NumPy's own has attributes, such as `size`, that hide fields."""

    def __init__(self, record):
        vars(self)["record"] = record

    def __getattr__(self, name):
        return int(self.record[name])

    def __setattr__(self, name, value):
        self.record[name] = value


class RecordArray(np.ndarray):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return Record(item) if isinstance(item, np.void) else item


def wrap_records(arrays):
    return arrays._make(array.view(RecordArray) if array.dtype.names else array for array in arrays)


def main():
    decorators.inline = decorators.kernel = lambda function: function
    from agcn_core.jit import intrinsics

    intrinsics.to_int64 = intrinsics.to_unsigned = int
    from agcn_core.sampler.history import cuda_driver

    cuda_driver.BLOCK_SIZE = THREAD_COUNT
    from agcn_core.device.cuda_scatter import list_scatter_launches

    path = Path(sys.argv[1])
    cases = pickle.loads(path.read_bytes())
    for graph, params, plan, inputs, scatter in cases:
        buffers = wrap_records(cuda_driver.allocate_cuda_buffers(params, inputs, np.zeros))
        launches = cuda_driver.list_launches(graph, params, wrap_records(plan), buffers, inputs)
        for kernel, grid, arguments in launches + list_scatter_launches(scatter):
            kernel[grid, THREAD_COUNT](*arguments)
    path.write_bytes(pickle.dumps(cases))


if __name__ == "__main__":
    main()
