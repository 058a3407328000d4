"""Answers NumPy's functions and ufuncs: on the device if it has them, and otherwise on downloaded copies."""

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cudamat.matrix.array_like import creation, reductions, shapes, ufuncs
from cudamat.matrix.array_like.conversion import MATRICES, UnsupportedError, downloaded, is_vector

_BY_MODULE = {
    reductions: "sum mean var std max min argmax argmin count_nonzero any all cumsum",
    creation: "full_like zeros_like ones_like",
    shapes: "outer transpose reshape ravel concatenate vstack hstack",
    ufuncs: "where clip",
}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, name): getattr(module, name) for module, names in _BY_MODULE.items() for name in names.split()},
    np.amax: reductions.max,
    np.amin: reductions.min,
    np.linalg.norm: reductions.norm,
    np.dot: shapes.matmul,
    np.copy: lambda a: creation.array(a),
    np.empty_like: lambda prototype, dtype=None: creation.zeros_like(prototype, dtype),
    np.round: lambda a: ufuncs.compute("rint", a),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: 2,
    np.size: lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
}
UFUNC_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": reductions.sum,
    "maximum": reductions.max,
    "minimum": reductions.min,
}


def array_function(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    out = keywords.get("out")
    if function in FUNCTIONS and not isinstance(out, np.ndarray) and _takes(FUNCTIONS[function], arguments, keywords):
        try:
            return FUNCTIONS[function](*arguments, **keywords)
        except UnsupportedError:
            pass
    if not isinstance(out, MATRICES):
        return _on_host(function, arguments, keywords)
    out[...] = _on_host(function, arguments, {**keywords, "out": None})  # type: ignore[index]
    return out


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    outs = keywords.get("out", ())
    if not any(isinstance(out, np.ndarray) for out in outs):
        options = {name: value for name, value in keywords.items() if name != "out"}
        try:
            return _ufunc_on_device(ufunc, method, inputs, outs[0] if outs else None, options)
        except UnsupportedError:
            pass
    if method == "at" and isinstance(inputs[0], MATRICES):
        target, indices, *operands = _downloaded(set(), tuple(inputs))
        ufunc.at(values := np.array(target, np.float32), _as_integers(indices), *operands)
        inputs[0][...] = values  # type: ignore[index]
        return None
    copies = tuple(downloaded(out).astype(np.float32) if isinstance(out, MATRICES) else out for out in outs)
    result = _on_host(getattr(ufunc, method), inputs, {**keywords, "out": copies} if outs else keywords)
    for out, copy in zip(outs, copies, strict=True):
        if out is not copy:
            out[...] = copy
    results = [own if out is None else out for out, own in zip(outs, result if outs[1:] else [result], strict=False)]
    return tuple(results) if outs[1:] else results[0] if outs else result


def _ufunc_on_device(ufunc: np.ufunc, method: str, inputs: Sequence[Any], out: Any, options: dict[str, Any]) -> Any:
    name = ufunc.__name__ if getattr(np, ufunc.__name__, None) is ufunc else ""
    reductions.require_float32(options.pop("dtype", None))
    if method == "reduce" and name in UFUNC_REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
        return UFUNC_REDUCTIONS[name](*inputs, **{"axis": 0} | options, out=out)
    if method == "__call__" and name in ufuncs.NAMES and not options:
        return ufuncs.compute(name, *inputs, out=out)
    if method == "__call__" and name == "matmul" and not options:
        return shapes.matmul(*inputs) if out is None else ufuncs.compute("positive", shapes.matmul(*inputs), out=out)
    raise UnsupportedError


def _as_integers(index: Any) -> Any:
    """Converts the indices that were matrices, such as those from `argmax`."""
    if isinstance(index, tuple):
        return tuple(map(_as_integers, index))
    is_whole = isinstance(index, np.ndarray) and index.dtype == np.float32 and (index == np.floor(index)).all()
    return index.astype(np.int64) if is_whole else index


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _takes(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    try:
        _signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _on_host(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    given = [*arguments, *keywords.values()]
    download = functools.partial(
        _downloaded, {own.shape for own in given if hasattr(own, "shape") and not is_vector(own)}
    )
    return function(*download(arguments), **{name: download(value) for name, value in keywords.items()})


def _downloaded(shapes_beside: set[tuple[int, ...]], value: Any) -> Any:
    """Replaces matrices with copies. They are read-only, so a function that writes fails, and loses no write.

    A vector gets one axis, unless an argument that is not a vector has its very shape.
    """
    if isinstance(value, list | tuple | deque) and not hasattr(value, "_fields"):
        return (tuple if isinstance(value, tuple) else list)(_downloaded(shapes_beside, own) for own in value)
    if not isinstance(value, MATRICES):
        return value
    array = downloaded(value, keeps_axes=value.shape in shapes_beside)
    array.flags.writeable = False
    return array
