"""Turns the operands of an expression into numbers and matrices, and broadcasts them."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cudamat.matrix import errors, functions, storage
from cudamat.matrix.operands import Shape, blank, buffer_of, count_of, refuse_transposed, view_of
from cudamat.matrix.storage import Storage, Transposition
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.memory import Device
from cudamat.runtime.work import refuse_while_recording

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Value: TypeAlias = "CUDAMatrix | float"
MATRICES = Storage, Transposition


class UnsupportedError(TypeError):
    """Reports an operand or an option for which no float32 matrix can stand."""


def device_of(values: Any) -> Device:
    """Returns the device of the first matrix among the values, or else that of new matrices."""
    devices = (buffer_of(stored(own)).device for own in values if isinstance(own, MATRICES))
    return next(devices, None) or storage.use_device()


def stored(matrix: Any) -> CUDAMatrix:
    """Returns a matrix itself, or the matrix behind a `T`."""
    return matrix.T if isinstance(matrix, Transposition) else matrix


def is_vector(value: Any) -> bool:
    """Returns whether this is a row or a column that would have one axis in NumPy."""
    return isinstance(value, MATRICES) and stored(value)._is_vector


def marked(matrix: CUDAMatrix, is_vector: bool, is_mask: bool = False) -> CUDAMatrix:
    matrix._is_vector, matrix._is_mask = is_vector, is_mask
    return matrix


def as_values(*operands: Any) -> list[Value]:
    """Converts operands. It uploads arrays and lists to the matrices' device, and one with a single axis is a row."""
    device = device_of(operands)
    return [_as_value(operand, device) for operand in operands]


def as_matrices(*operands: Any) -> list[CUDAMatrix]:
    """Works like `as_values`, and turns a number into a 1x1 matrix."""
    device = device_of(operands)
    return [uploaded(own, device) if isinstance(own, float) else own for own in as_values(*operands)]


def uploaded(values: Any, device: Device) -> CUDAMatrix:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim > 2 or hasattr(values, "mask"):
        raise UnsupportedError(
            f"A CUDAMatrix holds real numbers on two axes, not {array.dtype} of shape {array.shape}."
        )
    refuse_while_recording(device, "upload an array")
    matrix = storage.matrix_on(device.array(array.ravel("F"), FLOAT32), np.atleast_2d(array).shape)
    return marked(matrix, array.ndim < 2, array.dtype == bool)


def downloaded(matrix: Any, keeps_axes: bool = False) -> np.ndarray:
    """Returns a copy as NumPy would hold it: a vector has one axis, and a comparison's result is boolean."""
    array = np.asarray(matrix).ravel() if is_vector(matrix) and not keeps_axes else np.asarray(matrix)
    is_boolean = stored(matrix)._is_mask and (array == (array != 0)).all()  # A method may have changed it since.
    return array != 0 if is_boolean else array


def transposed(x: CUDAMatrix) -> CUDAMatrix:
    """Returns the transpose, which for a row or a column shares its memory."""
    return marked(view_of(x, x.shape[::-1]) if 1 in x.shape else x.transpose(), x._is_vector, x._is_mask)


def oriented(vector: CUDAMatrix, as_column: bool) -> CUDAMatrix:
    return vector if vector.shape[as_column] == 1 else transposed(vector)


def aligned(values: list[Value], out: CUDAMatrix | Shape | None = None) -> list[Value]:
    """Turns vectors so that they broadcast as in NumPy, except that a column stays one beside a matrix as tall."""
    matrices = [own for own in (out, *values) if isinstance(own, Storage)]
    others = [own.shape for own in matrices if not own._is_vector] + ([out] if isinstance(out, tuple) else [])

    def turned(vector: CUDAMatrix) -> CUDAMatrix:
        if not others:
            first = next(own for own in matrices if count_of(own) == count_of(vector))
            return oriented(vector, first.shape[1] == 1)
        length = vector.shape[0]
        is_row = any(rows != 1 or columns == length for rows, columns in others)
        return oriented(vector, False) if is_row and all(rows != length for rows, _ in others) else vector

    return [value if isinstance(value, float) or not value._is_vector else turned(value) for value in values]


def broadcast_shape(*values: Value, out: Shape | None = None) -> Shape:
    """Returns the shape of an elementwise result. With `out`, that must be the shape."""
    shapes = [value.shape for value in values if not isinstance(value, float)]
    rows, columns = out or (next((shape[axis] for shape in shapes if shape[axis] != 1), 1) for axis in range(2))
    if any(shape[0] not in (1, rows) or shape[1] not in (1, columns) for shape in shapes):
        listed = " and ".join(map(str, shapes))
        raise shape_error(f"Cannot broadcast {listed}{f' to {out}' if out else ''}.")
    return rows, columns


def shape_error(reason: str) -> ShapeError:
    return ShapeError(f"{errors.dimension_error(reason)} {reason}")


def apply_formula(name: str, x: CUDAMatrix, value: Value, out: CUDAMatrix) -> CUDAMatrix:
    """Applies one of `functions.FORMULAS`. The value must broadcast to the shape of x, which is that of `out`."""
    if not isinstance(value, float) and value.shape == (1, 1):
        flat = math.prod(x.shape), 1
        functions.apply_formula(name, view_of(x, flat), value, view_of(out, flat))
    else:
        functions.apply_formula(name, x, value, out)
    return out


def expanded(value: Value, shape: Shape, like: CUDAMatrix) -> CUDAMatrix:
    """Returns the value itself if it has the shape, and otherwise a new matrix on the device of `like`."""
    if not isinstance(value, float) and value.shape == shape:
        return value
    return apply_formula("assign", out := blank(like, shape), value, out)


def _as_value(operand: Any, device: Device) -> Value:
    if isinstance(operand, Storage):
        refuse_transposed(operand)
        return operand  # type: ignore[return-value]
    if isinstance(operand, Transposition):
        refuse_transposed(operand.T)
        return transposed(operand.T)
    if isinstance(operand, np.ndarray) and not operand.ndim:
        operand = operand[()]
    if isinstance(operand, Real | np.bool_):
        return float(operand)
    if not isinstance(operand, np.ndarray | list | tuple | range):
        raise UnsupportedError(f"Expected a matrix, an array or a real number, not {type(operand).__name__}.")
    return uploaded(operand, device)
