"""Reads and writes the elements that an index selects."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cudamat.matrix import float_indices
from cudamat.matrix.array_like.conversion import (
    MATRICES,
    Value,
    aligned,
    as_values,
    broadcast_shape,
    downloaded,
    expanded,
    is_vector,
    marked,
    oriented,
    stored,
)
from cudamat.matrix.operands import Shape, blank, buffer_of, count_of, run, view_of
from cudamat.matrix.slices import Slice, slice_of
from cudamat.matrix.storage import Storage
from cudamat.runtime.dtypes import INT64
from cudamat.runtime.memory import Buffer
from cudamat.runtime.work import refuse_while_recording

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Index = int | slice | np.ndarray
MASK_RUN = 32  # One thread takes this many elements of a mask.


class _Taken(threading.local):
    rows: tuple[Any, Any] = None, None  # These refer weakly to the last two views that a lone integer selected.
    swap: tuple[Any, Any] = None, None  # Halfway through a swap: the last row's destination, and its old values.


_taken = _Taken()


class _FloatIndices(np.ndarray):
    """Holds the whole numbers of a matrix that serves as an index."""


class _Listed(NamedTuple):
    """Locates elements of `source` as a `Slice` does, except that a list replaces the positions along its axis.

    The routines run over `cells`. That is the shape, or a column if two lists are paired.
    """

    source: Buffer
    shape: Shape
    cells: Shape
    strides: tuple[int, int, int]
    lists: tuple[np.ndarray | None, ...]

    @classmethod
    def of(cls, whole: Slice, rows: Index, columns: Index) -> _Listed:
        refuse_while_recording(whole.source.device, "index with a list")
        if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
            first, down, across = whole.strides
            cells = np.atleast_2d(first + rows * down + columns * across)
            return cls(whole.source, cells.shape, (cells.size, 1), (0, 1, 0), (cells.ravel("F"), None))
        part = _basic_part(whole, *(slice(None) if isinstance(own, np.ndarray) else own for own in (rows, columns)))
        lists = tuple(own if isinstance(own, np.ndarray) else None for own in (rows, columns))
        height, width = (size if own is None else len(own) for own, size in zip(lists, part.shape, strict=True))
        return cls(whole.source, (height, width), (height, width), part.strides, lists)

    def read(self, like: CUDAMatrix) -> CUDAMatrix:
        out = blank(like, self.shape)
        run("gather_strided", self.cells, self.source, out, self.strides, *map(self._uploaded, self.lists))
        return out

    def write(self, value: Value) -> None:
        """Assigns a number, or a matrix of the shape. Of an index that is repeated, the last counts."""
        values = (None, value) if isinstance(value, float) else (value, 0)
        lists = [None if own is None else self._uploaded(_without_repeats(own)) for own in self.lists]
        run("scatter_strided", self.cells, *values, self.source, self.strides, *lists)

    def _uploaded(self, indices: np.ndarray | None) -> Buffer | None:
        return None if indices is None else self.source.device.array(indices, INT64)


def get_item(x: Any, key: Any) -> CUDAMatrix | float:
    if is_vector(x) and (axis := _new_axis(key)) is not None:
        return slice_of(x if x.shape[axis] == 1 else x.T).part(slice(None), slice(None)).view(stored(x))
    if _is_whole_mask(key, x) and (x._is_vector or not (key._is_vector or x.shape[1] == 1)):  # Others select rows.
        return marked(_masked(x, key), True, x._is_mask)
    rows, columns = indices = _indices(key, x)
    axes = [index.ndim if isinstance(index, np.ndarray) else int(isinstance(index, slice)) for index in indices]
    if isinstance(rows, np.ndarray) or isinstance(columns, np.ndarray):
        is_paired = isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray)
        result = _Listed.of(slice_of(x), rows, columns).read(stored(x))
        return marked(result, (max(axes) if is_paired else sum(axes)) == 1, stored(x)._is_mask)
    is_row = isinstance(key, Integral) and any(axes)
    result = _basic_part(slice_of(x), rows, columns).view(stored(x), is_row)
    if is_row:
        _taken.rows, _taken.swap = (_taken.rows[1], weakref.ref(result)), (None, None)
    return marked(result, sum(axes) == 1, result._is_mask) if any(axes) else np.float64(result.read_value(0, 0))


def set_item(x: Any, key: Any, operand: Any) -> None:
    _, value = as_values(stored(x), operand)
    if _is_whole_mask(key, x) and isinstance(value, float):  # This case needs no download.
        run("choose", x.shape, key, expanded(value, x.shape, key), x, x)
        return
    rows, columns = _indices(key, x)
    if isinstance(rows, np.ndarray) or isinstance(columns, np.ndarray):
        listed = _Listed.of(slice_of(x), rows, columns)
        listed.write(_fitted(value, listed.shape))
        return
    part = _basic_part(slice_of(x), rows, columns)
    if isinstance(key, Integral):
        value = _value_for_row(part, value)
    part.assign(_fitted(value, part.shape))


def _value_for_row(part: Slice, value: Value) -> Value:
    """Returns what to assign to a row, so that `x[i], x[j] = x[j], x[i]` exchanges two, as `np.random.shuffle` needs.

    The first assignment saves the row that it overwrites, and the second uses the saved values. Both rows stay views.
    """
    earlier, last = (reference and reference() for reference in _taken.rows)
    (destination, saved), _taken.swap = _taken.swap, (None, None)
    if value is last and destination == _location(part):
        return saved
    if isinstance(value, Storage) and value is earlier and part.coincides(last) and not part.coincides(value):
        _taken.swap = _location(slice_of(value)), last.copy()
    return value


def _location(part: Slice) -> tuple[Any, ...]:
    return part.source.address, part.shape, part.strides


def _basic_part(whole: Slice, *indices: int | slice) -> Slice:
    return whole.part(*(slice(own, own + 1) if isinstance(own, int) else own for own in indices))


def _fitted(value: Value, shape: Shape) -> Value:
    """Broadcasts a matrix to the shape."""
    if isinstance(value, float):
        return value
    if 1 in shape and value.shape == shape[::-1]:
        return view_of(value, shape)  # NumPy's vectors have no orientation.
    (turned,) = aligned([value], shape)
    return expanded(turned, broadcast_shape(turned, out=shape), value)


def _is_whole_mask(key: Any, x: Any) -> bool:
    is_plain = isinstance(key, Storage) and isinstance(x, Storage) and not (key._transposed or x._transposed)
    return is_plain and key._is_mask and key.shape == x.shape


def _masked(x: CUDAMatrix, mask: CUDAMatrix) -> CUDAMatrix:
    """Returns a row of the elements where the mask holds, row by row. The host sees only counts of them."""
    device = buffer_of(x).device
    refuse_while_recording(device, "read through a mask")
    rows, columns = (1, count_of(x)) if 1 in x.shape else x.shape
    cells, runs = (rows, -(-columns // MASK_RUN)), (rows, columns, MASK_RUN)
    run("count_masked", cells, mask, counts := blank(x, cells), runs, cost=MASK_RUN)
    bounds = np.zeros(count_of(counts) + 1, np.int64)
    np.cumsum(buffer_of(counts).download().astype(np.int64), out=bounds[1:])
    out = blank(x, (1, int(bounds[-1])))
    run("gather_masked", cells, mask, x, device.array(bounds, INT64), out, runs, cost=MASK_RUN)
    return oriented(out, x.shape[1] == 1)


def _new_axis(key: Any) -> int | None:
    """Returns where the key adds an axis to a vector, as `[:, None]` does."""
    parts = key if isinstance(key, tuple) else (key,)
    kinds = [
        None if part is None else part is Ellipsis or (isinstance(part, slice) and part == slice(None))
        for part in parts
    ]
    return kinds.index(None) if kinds in ([None], [None, True], [True, None]) else None


def _indices(key: Any, x: Any) -> tuple[Index, Index]:
    """Returns an index for each axis, which is checked and has no negative values."""
    parts, shape = [_on_host(part) for part in (key if isinstance(key, tuple) else (key,))], x.shape
    if is_vector(x) and len(own := [part for part in parts if part is not Ellipsis] or [slice(None)]) == 1:
        index = _index(own[0], math.prod(shape), 0)
        if isinstance(index, np.ndarray) and index.ndim > 1:
            return (index, 0 * index) if shape[1] == 1 else (0 * index, index)
        return (index, 0) if shape[1] == 1 else (0, index)
    if isinstance(mask := parts[0] if len(parts) == 1 else None, np.ndarray) and mask.dtype == bool and mask.ndim == 2:
        if mask.shape == (shape[0], 1):
            return np.flatnonzero(mask), slice(None)
        if mask.shape != shape:
            raise IndexError(f"A mask of shape {mask.shape} does not fit a matrix of shape {shape}.")
        return tuple(np.nonzero(mask))  # type: ignore[return-value]
    at = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    given = [*parts[:at], *parts[at + 1 :]]
    if len(given) > 2 or any(part is None or part is Ellipsis for part in given):
        raise IndexError("A CUDAMatrix always has two axes, so it takes at most two indices, and None is not one.")
    rows, columns = map(_index, [*given[:at], *[slice(None)] * (2 - len(given)), *given[at:]], shape, range(2))
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        try:
            np.broadcast_shapes(rows.shape, columns.shape)
        except ValueError:
            raise IndexError(f"Lists of shapes {rows.shape} and {columns.shape} cannot be paired.") from None
        return rows, columns
    return _flat(rows), _flat(columns)


def _flat(index: Index) -> Index:
    if not isinstance(index, np.ndarray):
        return index
    if max(index.shape) != index.size:
        raise IndexError("A list of indices must be a row or a column, unless the other index is a list too.")
    return index.ravel()


def _on_host(part: Any) -> Any:
    """Turns a list or a matrix into an array. A matrix is a mask, or holds whole numbers."""
    if isinstance(part, list | tuple | range):
        return np.asarray(part) if len(part) else np.empty(0, np.int64)
    if not isinstance(part, MATRICES):
        return part
    if (values := downloaded(part)).dtype == bool:
        return values
    if not ((np.abs(values) < float_indices.MAX_EXACT) & (values == np.floor(values))).all():
        raise IndexError("A matrix that indexes must be a comparison's result, or hold whole numbers below 2^24.")
    return values.view(_FloatIndices)


def _index(part: Any, size: int, axis: int) -> Index:
    if isinstance(part, slice):
        return part
    indices = np.asarray(part)
    if isinstance(part, _FloatIndices):
        if indices.size == size > 1 and (indices == (indices != 0)).all():
            raise IndexError("A matrix of 0 and 1 may be a mask or indices. Write k > 0 for a mask, or give integers.")
        indices = indices.astype(np.int64)
    if indices.dtype == bool and indices.ndim:
        if indices.size != size or max(indices.shape) < size:
            raise IndexError(f"A mask of shape {indices.shape} does not fit axis {axis}, which has size {size}.")
        return np.flatnonzero(indices)
    if indices.dtype.kind not in "iu" or indices.ndim > 2:
        raise IndexError(f"An index must be an integer, a slice, or a list of integers or booleans, not {part!r:.60}.")
    if (is_outside := (indices < -size) | (indices >= size)).any():
        raise IndexError(f"The index {indices[is_outside][0]} is out of range for axis {axis}, which has size {size}.")
    indices = indices.astype(np.int64) % max(size, 1)
    return indices if indices.ndim else operator.index(indices)


def _without_repeats(indices: np.ndarray) -> np.ndarray:
    """Replaces all but the last of equal indices with -1, which the routine skips."""
    last = len(indices) - 1 - np.unique(indices[::-1], return_index=True)[1]
    result = np.full_like(indices, -1)
    result[last] = indices[last]
    return result
