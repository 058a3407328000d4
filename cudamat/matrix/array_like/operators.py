"""Defines the operators and the methods that a matrix and its `T` share with NumPy's arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import storage
from cudamat.matrix.array_like import creation, protocols, reductions, selection, shapes, ufuncs
from cudamat.matrix.array_like.conversion import UnsupportedError, is_vector, stored
from cudamat.matrix.storage import Transposition

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Operator = Callable[[Any, Any], "CUDAMatrix"]


def _operator(function: Operator) -> Operator:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, list | tuple) and not other:  # Programs write `m != []`.
            return NotImplemented
        try:
            return function(self, other)
        except UnsupportedError:
            if isinstance(other, np.ndarray):  # If left to NumPy, the operator would silently download the matrix.
                raise
            return NotImplemented

    return method


def _binary(name: str) -> Operator:
    return _operator(lambda x, y: ufuncs.compute(name, x, y))


def _all_forms(name: str) -> tuple[Operator, Operator, Operator]:
    """Returns an operator, its reflected form and its in-place form."""
    reflected = _operator(lambda x, y: ufuncs.compute(name, y, x))
    return _binary(name), reflected, _operator(lambda x, y: ufuncs.compute(name, x, y, out=x))


def _unary(name: str) -> Callable[[Any], CUDAMatrix]:
    return lambda self: ufuncs.compute(name, self)


class ArrayLike:
    __slots__ = ()
    ndim, dtype = 2, np.dtype(np.float32)

    __add__, __radd__, __iadd__ = _all_forms("add")
    __sub__, __rsub__, __isub__ = _all_forms("subtract")
    __mul__, __rmul__, __imul__ = _all_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _all_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _all_forms("remainder")
    __pow__, __rpow__, __ipow__ = _all_forms("power")
    __and__, __rand__, __iand__ = _all_forms("logical_and")
    __or__, __ror__, __ior__ = _all_forms("logical_or")
    __xor__, __rxor__, __ixor__ = _all_forms("logical_xor")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "absolute", "logical_not"))
    __matmul__, __rmatmul__ = _operator(shapes.operator_matmul), _operator(lambda x, y: shapes.matmul(y, x))
    __imatmul__ = _operator(lambda x, y: ufuncs.compute("positive", x @ y, out=x))
    __getitem__: Callable[[Any, Any], Any] = selection.get_item
    __setitem__ = selection.set_item
    __hash__ = object.__hash__

    var, std, any, all = reductions.var, reductions.std, reductions.any, reductions.all
    ravel = flatten = shapes.ravel
    clip = ufuncs.clip

    def __len__(self: Any) -> int:
        return math.prod(self.shape) if is_vector(self) else self.shape[0]

    def __iter__(self: Any) -> Iterator[Any]:
        return (
            iter(np.asarray(self, np.float64).ravel()) if is_vector(self) else (self[row] for row in range(len(self)))
        )

    def __contains__(self: Any, value: float) -> bool:
        return reductions.any(ufuncs.compute("equal", self, value))

    def __bool__(self: Any) -> bool:
        """Returns True, as programs for upstream cudamat expect, unless this is the result of a comparison."""
        if not stored(self)._is_mask:
            return True
        if self.shape != (1, 1):
            raise ValueError(
                "The truth value of an elementwise comparison is ambiguous. Use .any() or .all(), or use `is` to ask "
                "whether two matrices are the same object."
            )
        return bool(self.item())

    def item(self: Any) -> float:
        """Returns the only element, as a number."""
        if self.shape != (1, 1):
            raise ValueError(f"Only a matrix of shape (1, 1) is a number, and this has shape {self.shape}.")
        return float(self[0, 0])

    def __float__(self: Any) -> float:
        if self.shape != (1, 1):
            raise TypeError(f"Only a matrix of shape (1, 1) is a number, and this has shape {self.shape}.")
        return self.item()

    def __int__(self) -> int:
        return int(float(self))

    def tolist(self: Any) -> list[Any]:
        """Returns the elements as a list of rows or, for a vector, as one list."""
        return (np.asarray(self).ravel() if is_vector(self) else np.asarray(self)).tolist()

    def astype(self, dtype: Any) -> CUDAMatrix:
        """Returns a copy, which is float32 whichever type of float is asked for. `bool` gives a comparison's result."""
        if np.dtype(dtype).kind != "b" and (np.dtype(dtype).kind != "f" or np.dtype(dtype).itemsize < 4):
            raise TypeError(f"A CUDAMatrix holds float32; for {np.dtype(dtype)}, convert np.asarray(m).")
        return ufuncs.compute("not_equal", self, 0) if np.dtype(dtype) == bool else ufuncs.compute("positive", self)

    def fill(self, value: float) -> None:
        """Sets every element to the value."""
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return protocols.array_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return protocols.array_function(function, arguments, keywords)


class TransposedCUDAMatrix(Transposition, ArrayLike):
    """Represents `matrix.T`. It shares its matrix's elements, and keeps that matrix alive."""

    __slots__ = ()
    sum, mean, max, min = reductions.sum, reductions.mean, reductions.max, reductions.min
    argmax, argmin, dot = reductions.argmax, reductions.argmin, shapes.operator_matmul

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.T.__array__(dtype, copy).T

    def __repr__(self) -> str:
        return f"{self.T!r}.T"

    def asarray(self) -> np.ndarray:
        """Returns a new NumPy array of the elements."""
        return np.asarray(self)

    def copy(self) -> CUDAMatrix:
        """Returns the transpose in a new matrix."""
        return creation.array(self)


storage.transposed_class = TransposedCUDAMatrix
