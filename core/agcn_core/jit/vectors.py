"""Operations on short int32 arrays, in LLVM's portable vector instructions. numba's own loops leave them scalar."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import to_int64

LANE_COUNT = 8
_UNROLLED_ROWS = 8
_INT32 = ir.IntType(32)
_VECTOR, _MASK = ir.VectorType(_INT32, LANE_COUNT), ir.VectorType(ir.IntType(1), LANE_COUNT)


def _build_mask(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANE_COUNT)), _MASK)


def _call_masked(builder: Any, operation: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    name = f"llvm.masked.{operation}.v{LANE_COUNT}i32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _load_lanes(builder: Any, address: Any, mask: Any) -> Any:
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    return _call_masked(builder, "load", _VECTOR, pointer, _INT32(4), mask, _VECTOR(None))


@intrinsic  # type: ignore[untyped-decorator]
def _emit_compare(_typing: Any, address: Any, other_address: Any, lane_bits: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        mask = _build_mask(builder, arguments[2])
        is_equal = builder.icmp_signed("==", *(_load_lanes(builder, argument, mask) for argument in arguments[:2]))
        return builder.zext(builder.bitcast(builder.and_(is_equal, mask), ir.IntType(LANE_COUNT)), ir.IntType(64))

    return types.int64(address, other_address, lane_bits), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _emit_count(
    _typing: Any, start: Any, end: Any, step: Any, values: Any, counts: Any, lane_bits: Any, remainder: Any
) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        mask = _build_mask(builder, arguments[5])
        expected = _load_lanes(builder, arguments[3], mask)
        total = cgutils.alloca_once_value(builder, _load_lanes(builder, arguments[4], mask))
        start, end, step = arguments[:3]

        def count_rows(start: Any, end: Any, rows_per_iteration: int) -> None:
            offsets = [builder.mul(step, step.type(index)) for index in range(rows_per_iteration + 1)]
            with cgutils.for_range_slice(builder, start, end, offsets.pop()) as (address, _):
                for offset in offsets:
                    is_equal = builder.icmp_signed(
                        "==", _load_lanes(builder, builder.add(address, offset), mask), expected
                    )
                    builder.store(builder.add(builder.load(total), builder.zext(is_equal, _VECTOR)), total)

        unrolled_end = builder.sub(end, builder.mul(step, arguments[6]))
        count_rows(start, unrolled_end, _UNROLLED_ROWS)
        count_rows(unrolled_end, end, 1)
        pointer = builder.inttoptr(arguments[4], _VECTOR.as_pointer())
        _call_masked(builder, "store", ir.VoidType(), builder.load(total), pointer, _INT32(4), mask)

    return types.void(start, end, step, values, counts, lane_bits, remainder), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _emit_increment(_typing: Any, address: Any, lane_bits: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _VECTOR.as_pointer())
        increments = builder.zext(_build_mask(builder, arguments[1]), _VECTOR)
        builder.store(builder.add(builder.load(pointer, align=4), increments), pointer, align=4)

    return types.void(address, lane_bits), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _emit_sequence(_typing: Any, address: Any, first_value: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        first_lane = builder.insert_element(_VECTOR(None), builder.trunc(arguments[1], _INT32), _INT32(0))
        values = builder.add(
            builder.shuffle_vector(first_lane, first_lane, _VECTOR(None)), _VECTOR([*range(LANE_COUNT)])
        )
        builder.store(values, builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=4)

    return types.void(address, first_value), generate_code


@inline
def write_sequence(array: NDArray[np.uint32], start: int, first_value: int, count: int) -> None:
    """Write `count` consecutive values from `array[start]` on. Up to LANE_COUNT elements after them are overwritten."""
    address, offset = to_int64(array.ctypes.data) + 4 * start, LANE_COUNT
    _emit_sequence(address, first_value)
    while offset < count:
        _emit_sequence(address + 4 * offset, first_value + offset)
        offset += LANE_COUNT


@inline
def find_equal_elements(values: Int32Array, other_values: Int32Array) -> int:
    """Return a bit for each index at which two contiguous arrays, of one length below 64, are equal."""
    address, other_address = to_int64(values.ctypes.data), to_int64(other_values.ctypes.data)
    start, lane_bits = 0, (1 << len(values)) - 1
    bits: int = _emit_compare(address, other_address, lane_bits)
    while lane_bits >> LANE_COUNT:
        start += LANE_COUNT
        lane_bits >>= LANE_COUNT
        bits |= _emit_compare(address + 4 * start, other_address + 4 * start, lane_bits) << start
    return bits


@inline
def add_equal_counts(matrix: Int32Array, start: int, end: int, values: Int32Array, counts: Int32Array) -> None:
    """Add to `counts`, by column, the number of the rows `start:end` of a contiguous `matrix` that hold `values`."""
    address, row_bytes = to_int64(matrix.ctypes.data), 4 * len(values)
    offset, lane_bits = 0, (1 << len(values)) - 1
    while lane_bits:
        _emit_count(
            address + start * row_bytes + offset,
            address + end * row_bytes + offset,
            row_bytes,
            to_int64(values.ctypes.data) + offset,
            to_int64(counts.ctypes.data) + offset,
            lane_bits,
            max(end - start, 0) % _UNROLLED_ROWS,
        )
        offset, lane_bits = offset + 4 * LANE_COUNT, lane_bits >> LANE_COUNT


@inline
def increment_elements(array: Int32Array, start: int, bits: int) -> None:
    """Add each of `bits` to the element that many after `start`. LANE_COUNT elements past the last must be writable."""
    address = to_int64(array.ctypes.data) + 4 * start
    _emit_increment(address, bits)
    while bits >> LANE_COUNT:
        address, bits = address + 4 * LANE_COUNT, bits >> LANE_COUNT
        _emit_increment(address, bits)
