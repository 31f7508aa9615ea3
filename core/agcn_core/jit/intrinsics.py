"""LLVM intrinsics that numba does not expose, which exist on every architecture, and integer casts for kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from agcn_core.jit.decorators import inline


@intrinsic  # type: ignore[untyped-decorator]
def _emit_popcount(_typing: Any, bits: Any) -> Any:
    return bits(bits), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


@intrinsic  # type: ignore[untyped-decorator]
def _emit_prefetch(_typing: Any, address: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, flag = cgutils.voidptr_t, cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The flags select a read, the highest temporal locality, and the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return types.void(address), generate_code


@inline
def to_int64(number: int) -> int:
    """Widen an integer, so that a narrow field does not make numba compile a second specialisation of a callee."""
    return types.int64(number)  # type: ignore[no-any-return]


@inline
def to_unsigned(index: int) -> int:
    """Cast a non-negative index, which removes numba's wraparound check for negative indices."""
    return types.uint64(index)  # type: ignore[no-any-return]


@inline
def count_bits(bits: int) -> int:
    """Return the number of set bits."""
    return int(_emit_popcount(bits))


@inline
def find_lowest_bit(bits: int) -> int:
    """Return the index of the lowest set bit."""
    return int(trailing_zeros(bits))


@inline
def prefetch(array: NDArray[Any], row: int) -> None:
    """Start loading `array[row]` into the CPU cache, so that the cache misses of scattered reads overlap."""
    _emit_prefetch(types.int64(array.ctypes.data) + row * array.strides[0])
