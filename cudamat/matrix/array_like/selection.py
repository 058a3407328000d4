"""Reads and writes the elements that an index selects."""

from __future__ import annotations

import math
import operator
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cudamat.matrix import float_indices
from cudamat.matrix.array_like.conversion import (
    MATRICES,
    Value,
    aligned,
    apply_formula,
    as_values,
    broadcast_shape,
    downloaded,
    expanded,
    is_vector,
    marked,
    stored,
)
from cudamat.matrix.operands import Shape, blank, buffer_of, refuse_transposed, run, view_of
from cudamat.matrix.storage import Storage, Transposition
from cudamat.runtime.dtypes import INT64
from cudamat.runtime.work import refuse_while_recording

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Index = int | range | np.ndarray


class _FloatIndices(np.ndarray):
    """Holds the whole numbers of a matrix that serves as an index."""


class Selection(NamedTuple):
    """Locates elements of a matrix. Cell (i, j) is its element `first + i * down + j * across`, in Fortran order.

    A list of `rows` or `columns` replaces i or j. With `is_paired`, the rows list every cell's element.
    """

    matrix: CUDAMatrix
    shape: Shape
    first: int
    down: int
    across: int
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    is_paired: bool = False

    @property
    def is_basic(self) -> bool:
        """Returns whether NumPy would give a view."""
        return self.rows is None and self.columns is None

    def transposed(self) -> Selection:
        return Selection(self.matrix, self.shape[::-1], self.first, self.across, self.down)

    def part(self, rows: Index, columns: Index) -> Selection:
        """Returns a part of a basic selection."""
        if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
            cells = np.atleast_2d(self.first + rows * self.down + columns * self.across)
            return Selection(self.matrix, cells.shape, 0, 1, 0, cells.ravel("F"), is_paired=True)
        axes = [range(own, own + 1) if isinstance(own, int) else own for own in (rows, columns)]
        (top, step_down), (left, step_across) = (
            (own.start, own.step) if isinstance(own, range) else (0, 1) for own in axes
        )
        lists = [own if isinstance(own, np.ndarray) else None for own in axes]
        shape = len(axes[0]), len(axes[1])
        first = self.first + top * self.down + left * self.across if all(shape) else 0
        return Selection(self.matrix, shape, first, self.down * step_down, self.across * step_across, *lists)  # type: ignore[arg-type]

    @property
    def is_contiguous(self) -> bool:
        rows, columns = self.shape
        return self.is_basic and (rows < 2 or self.down == 1) and (columns < 2 or self.across == rows)

    def read(self) -> CUDAMatrix:
        """Returns a view if the elements are contiguous, and otherwise a copy."""
        if self.is_contiguous:
            return view_of(self.matrix, self.shape, self.first)
        out = blank(self.matrix, self.shape)
        run("gather_strided", self._cells, self.matrix, out, *self._location(self.rows, self.columns))
        return out

    def write(self, value: Value) -> None:
        """Assigns a value that broadcasts to the shape. Of an index that is repeated, the last counts."""
        if not isinstance(value, float) and 1 in self.shape and value.shape == self.shape[::-1]:
            value = view_of(value, self.shape)  # NumPy's vectors have no orientation.
        (value,) = aligned([value], self.shape)
        broadcast_shape(value, out=self.shape)
        if self.is_contiguous:
            apply_formula("assign", view := self.read(), value, view)
            return
        values = (None, value) if isinstance(value, float) else (expanded(value, self.shape, self.matrix), 0)
        lists = [None if own is None else _without_repeats(own) for own in (self.rows, self.columns)]
        run("scatter_strided", self._cells, *values, self.matrix, *self._location(*lists))

    @property
    def _cells(self) -> Shape:
        return (math.prod(self.shape), 1) if self.is_paired else self.shape

    def _location(self, *lists: np.ndarray | None) -> list[Any]:
        device = buffer_of(self.matrix).device
        if not self.is_basic:
            refuse_while_recording(device, "index with a list")
        uploaded = [None if own is None else device.array(own, INT64) for own in lists]
        return [(self.first, self.down, self.across), *uploaded]


def selections_of(x: Any) -> list[Selection]:
    """Returns where a write to a matrix or its `T` goes: to its own elements, then to any that they are a slice of."""
    if isinstance(x, Transposition):
        return [own.transposed() for own in selections_of(x.T)]
    refuse_transposed(x)
    whole = Selection(view_of(x, x.shape), x.shape, 0, 1, x.shape[0])
    return [whole, x._origin] if x._origin and x._origin.shape == x.shape else [whole]


def get_item(x: Any, key: Any) -> CUDAMatrix | float:
    if is_vector(x) and (axis := _new_axis(key)) is not None:
        whole = get_item(x if x.shape[axis] == 1 else x.T, np.s_[:, :])
        assert not isinstance(whole, float)
        return whole
    indices = _indices(key, x)
    own, *origins = (whole.part(*indices) for whole in selections_of(x))
    result = own.read()
    axes = [index.ndim if isinstance(index, np.ndarray) else int(isinstance(index, range)) for index in indices]
    if not any(axes):
        return np.float64(result.read_value(0, 0))
    if is_view := own.is_contiguous and not isinstance(key, Integral):
        result.sliceof = getattr(stored(x), "sliceof", stored(x))
    elif own.is_contiguous:  # A shuffle exchanges x[i] and x[j], which must not be views then.
        result = result.copy()
    if own.is_basic:
        result._origin = origins[0] if origins else None if is_view else own
    return marked(result, (max(axes) if own.is_paired else sum(axes)) == 1, stored(x)._is_mask)


def set_item(x: Any, key: Any, operand: Any) -> None:
    wholes = selections_of(x)
    _, value = as_values(wholes[0].matrix, operand)
    is_whole_mask = isinstance(key, Storage) and key._is_mask and not key._transposed and key.shape == x.shape
    # This case needs no download.
    if is_whole_mask and isinstance(value, float) and isinstance(x, Storage) and not wholes[1:]:
        run("choose", x.shape, key, expanded(value, x.shape, key), x, x)
        return
    indices = _indices(key, x)
    value = value.copy() if wholes[1:] and not isinstance(value, float) else value  # The first write may change it.
    for whole in wholes:
        whole.part(*indices).write(value)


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
            return np.flatnonzero(mask), range(shape[1])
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
        return range(*part.indices(size))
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
