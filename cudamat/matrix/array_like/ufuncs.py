"""Computes NumPy's elementwise functions, by their names, with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cudamat.matrix.array_like.conversion import (
    Value,
    aligned,
    apply_formula,
    as_values,
    broadcast_shape,
    expanded,
    is_vector,
    marked,
    stored,
)
from cudamat.matrix.functions import FORMULAS
from cudamat.matrix.operands import blank, buffer_of, run
from cudamat.matrix.slices import slice_of
from cudamat.matrix.storage import Storage

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

# These formulas give the same result with the operands exchanged.
MIRRORED = {name: name for name in ("add", "multiply", "equal", "not_equal", "minimum", "maximum")} | {
    **{"subtract": "subtract_from", "divide": "divide_into", "less": "greater", "greater": "less"},
    **{"less_equal": "greater_equal", "greater_equal": "less_equal"},
}
# Each of these is the last formula of a function, with its operands.
REWRITES: dict[str, Callable[..., tuple[str, Value, Value]]] = {
    "negative": lambda x: ("multiply", x, -1.0),
    "positive": lambda x: ("assign", x, x),
    "square": lambda x: ("multiply", x, x),
    "exp2": lambda x: ("power", 2.0, x),
    "arctan": lambda x: ("arctan2", x, 1.0),
    "isnan": lambda x: ("not_equal", x, x),
    "isinf": lambda x: ("equal", compute("absolute", x), math.inf),
    "isfinite": lambda x: ("less", compute("absolute", x), math.inf),
    "logical_not": lambda x: ("equal", x, 0.0),
    "logical_and": lambda x, y: ("greater", _truth(x), _falsity(y)),
    "logical_or": lambda x, y: ("greater_equal", _truth(x), _falsity(y)),
    "logical_xor": lambda x, y: ("not_equal", _truth(x), _truth(y)),
}
REWRITES |= {f"bitwise_{name}": REWRITES[f"logical_{name}"] for name in ("and", "or", "xor")}
REWRITES["invert"] = REWRITES["logical_not"]
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
NAMES = {*FORMULAS, *REWRITES}


def compute(name: str, *operands: Any, out: Any = None) -> CUDAMatrix:
    """Returns one of `NAMES` of the operands, in a new matrix or in `out`, which is a matrix or its `T`."""
    values = as_values(*operands) if out is None else as_values(stored(out), *operands)[1:]
    if out is None or isinstance(out, Storage):
        return _formula(name, values, out)  # type: ignore[arg-type]
    slice_of(out).assign(_formula(name, values, marked(blank(out.T, out.shape), is_vector(out))))
    return out


def where(condition: Any, x: Any, y: Any, /) -> CUDAMatrix:
    values = aligned(as_values(condition, x, y))
    like, shape = _first_matrix(values), broadcast_shape(*values)
    if buffer_of(like).device.is_gpu:  # Unlike the routine, these formulas join a fused chain.
        chosen = expanded(values[0], shape, like)
        out = apply_formula("if_true", chosen, values[1], blank(like, shape))
        out.add(apply_formula("if_false", chosen, values[2], blank(like, shape)))
    else:
        run("choose", shape, *(expanded(value, shape, like) for value in values), out := blank(like, shape))
    return marked(out, _are_vectors(values))


def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """Limits the elements to a range, in a new matrix or in `out`."""
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    raised = a if low is None else compute("maximum", a, low)
    return compute("minimum", raised, math.inf if high is None else high, out=out)


def _formula(name: str, values: list[Value], out: CUDAMatrix | None) -> CUDAMatrix:
    values = aligned(values, out)
    like = _first_matrix(values) if out is None else out
    name, x, y = REWRITES[name](*values) if name in REWRITES else (name, values[0], (*values, 0.0)[1])
    shape = broadcast_shape(x, y, out=None if out is None else out.shape)
    if name in MIRRORED and getattr(x, "shape", None) != shape:
        name, x, y = MIRRORED[name], y, x
    result = apply_formula(name, expanded(x, shape, like), y, blank(like, shape) if out is None else out)
    return marked(result, _are_vectors(values) if out is None else out._is_vector, name in COMPARISONS)


def _are_vectors(values: list[Value]) -> bool:
    """Returns whether the result is a vector, because the operands are vectors that lie the same way."""
    return all(isinstance(own, float) or own._is_vector for own in values) and 1 in broadcast_shape(*values)


def _first_matrix(values: list[Value]) -> CUDAMatrix:
    return next(value for value in values if not isinstance(value, float))


def _truth(x: Value) -> Value:
    return float(x != 0) if isinstance(x, float) else compute("not_equal", x, 0)


def _falsity(x: Value) -> Value:
    return float(x == 0) if isinstance(x, float) else compute("equal", x, 0)
