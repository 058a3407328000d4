"""Checks the operands of the operations that are written in Python, and passes them to `kernels/routines`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from cudamat.matrix import errors, storage
from cudamat.matrix.storage import Storage
from cudamat.ops import routines
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Shape = tuple[int, int]
MAX_FLOAT_TERMS = 1024  # A longer float32 sum drifts.


def buffer_of(matrix: Storage) -> Buffer:
    """Returns the matrix's elements as a flat buffer."""
    count, buffer = count_of(matrix), matrix._buffer
    if buffer is None:
        raise errors.generate_exception(errors.NOT_ON_DEVICE)
    return buffer if buffer.length == count else buffer.view((count,))


def buffers_of(*matrices: Storage) -> list[Buffer]:
    buffers = [buffer_of(matrix) for matrix in matrices]
    _expect_one_device(buffers)
    return buffers


def shape_of(matrix: Storage) -> Shape:
    if not isinstance(matrix, Storage):
        raise TypeError(f"Expected a CUDAMatrix, but got {type(matrix).__name__}.")
    return matrix.shape


def count_of(matrix: Storage) -> int:
    return math.prod(shape_of(matrix))


def view_of(matrix: Storage, shape: Shape, start: int = 0) -> CUDAMatrix:
    """Returns a view of the same memory with another shape, from element `start` on."""
    return storage.matrix_on(buffer_of(matrix).view((math.prod(shape),), None, start), shape)


def blank(like: Storage, shape: Shape) -> CUDAMatrix:
    """Returns an uninitialized matrix on the same device as `like`."""
    return storage.matrix_on(buffer_of(like).device.empty((math.prod(shape),), FLOAT32), shape)


def expect(matrix: CUDAMatrix, shape: Shape) -> CUDAMatrix:
    if shape_of(matrix) != shape:
        raise errors.dimension_error(f"Expected shape {shape}, but got {matrix.shape}.")
    return matrix


def expect_count(matrix: Storage, count: int) -> None:
    if count_of(matrix) != count:
        raise errors.dimension_error(f"Expected {count} elements, but got shape {matrix.shape}.")


def assert_shape(matrix: Storage, shape: Shape) -> None:
    """Raises AssertionError for a wrong shape, where upstream asserts. Unlike `assert`, it works under `python -O`."""
    if shape_of(matrix) != shape:
        raise AssertionError(f"Expected shape {shape}, but got {matrix.shape}.")


def in_place(x: CUDAMatrix, target: CUDAMatrix | None) -> CUDAMatrix:
    """Returns the output matrix of an operation that overwrites x by default."""
    return expect(x if target is None else target, shape_of(x))


def new_or(target: CUDAMatrix | None, like: Storage, shape: Shape) -> CUDAMatrix:
    return blank(like, shape) if target is None else expect(target, shape)


def refuse_transposed(matrix: Storage) -> None:
    shape_of(matrix)
    if matrix._transposed:
        raise errors.generate_exception(errors.TRANSPOSED)


def summing(routine: str, terms: int) -> str:
    """Returns the routine's name, or that of its float64 variant if a float32 sum of this many terms would drift."""
    return f"{routine}_in_float64" if terms > MAX_FLOAT_TERMS else routine


def run(routine: str, shape: Shape, *arguments: Any, cost: int = 4) -> None:
    """Calls `routines.run`, with matrices in place of buffers."""
    given = [buffer_of(value) if isinstance(value, Storage) else value for value in arguments]
    _expect_one_device([value for value in given if isinstance(value, Buffer)])
    routines.run(routine, shape, *given, cost=cost)


def _expect_one_device(buffers: list[Buffer]) -> None:
    for buffer in buffers:
        if buffer.device is not buffers[0].device:
            raise errors.CUDAMatException(f"One matrix is on {buffers[0].device} and another on {buffer.device}.")
