"""Compares cudamat's CPU back end with NumPy, on one thread and in float32.

Usage: python benchmarks/cudamat_cpu.py [ROWSxCOLUMNS ...]

Prints cudamat's time as a multiple of NumPy's for each shape. Each time is the minimum process time of several samples.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.update(CUDAMAT_DEVICE="cpu", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np

import cudamat as cm
from cudamat.matrix.functions import apply_formula, extremes

Call = Callable[[], object]

SHAPES = "256x256", "2048x512", "4096x4096"
SAMPLES = 9
ELEMENTS_PER_SAMPLE = 1 << 21

OF_ANY_NUMBER = "absolute sign reciprocal floor ceil rint trunc exp expm1 tanh sinh cosh sin cos tan"
OF_FRACTIONS = "sqrt log log2 log10 log1p arcsin arccos"
OF_TWO_MATRICES = "add multiply divide less equal maximum fmax hypot arctan2 remainder floor_divide"


def softmax(x: np.ndarray, axis: int, out: np.ndarray) -> None:
    np.exp(np.subtract(x, x.max(axis, keepdims=True), out=out), out=out)
    out /= out.sum(axis, keepdims=True)


def operations(rows: int, columns: int) -> dict[str, tuple[Call, Call]]:
    """Returns cudamat's call and NumPy's for each operation. Both use the same column-major values."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((columns, rows), np.float32).T for _ in range(2))
    fractions = rng.uniform(0.001, 1, (columns, rows)).astype(np.float32).T
    row, column, out, flipped = x[:1].copy(), x[:, :1].copy(), x.copy("F"), x.T.copy("F")
    m, n, f, r, c, target, flipped_target = map(cm.CUDAMatrix, (x, y, fractions, row, column, out, flipped))
    flat = x.ravel("F")

    calls: dict[str, tuple[Call, Call]] = {}
    for names, ours, theirs in (
        (OF_TWO_MATRICES, (m, n), (x, y)),
        (OF_ANY_NUMBER, (m, 0), (x,)),
        (OF_FRACTIONS, (f, 0), (fractions,)),
    ):
        for name in names.split():
            calls[name] = (
                partial(apply_formula, name, ours[0], ours[1], target),
                partial(getattr(np, name), *theirs, out=out),
            )
    for power in 2, 0.5, -1, 1, 3, 1.7:
        calls[f"pow {power}"] = partial(cm.pow, f, power, target), partial(np.power, fractions, power, out=out)
    for axis in 0, 1:
        for name in "sum", "mean", "max", "min", "argmax", "argmin":
            calls[f"{name}, axis {axis}"] = partial(getattr(m, name), axis), partial(getattr(x, name), axis)
        calls[f"max with NaN, axis {axis}"] = partial(extremes, m, axis, True, False), partial(x.max, axis)
        calls[f"argmax with NaN, axis {axis}"] = partial(extremes, m, axis, True, True), partial(x.argmax, axis)
        calls[f"sqsum, axis {axis}"] = partial(m.sqsum, axis), partial(np.einsum, "ij,ij->" + "ji"[axis], x, x)
    mask, ours_mask, half = x > 0, m > 0, rows // 2
    in_two_rows, two_rows = flat.reshape((2, -1), order="F"), cm.CUDAMatrix(flat.reshape((2, -1), order="F"))

    def increment(own: Any, key: object) -> None:
        own[key] += 1

    for name, call in {
        "m[:k] += 1": lambda own, _: increment(own, np.s_[:half]),
        "m[:, :k] += 1": lambda own, _: increment(own, np.s_[:, : columns // 2]),
        "m[:k] = 1": lambda own, _: own.__setitem__(np.s_[:half], 1),
        "m[:k] * 2": lambda own, _: own[:half] * 2,
        "m[mask]": lambda own, chosen: own[chosen],
        "m[mask] = 1": lambda own, chosen: own.__setitem__(chosen, 1),
        "m[mask of rows]": lambda own, chosen: own[chosen[:, 0]],
    }.items():
        calls[name] = partial(call, target, ours_mask), partial(call, out, mask)
    return calls | {
        "argmax of two rows": (lambda: two_rows.argmax(0), lambda: in_two_rows.argmax(0)),
        "pow matrix": (lambda: cm.pow(f, n, target), lambda: np.power(fractions, y, out=out)),
        "sigmoid": (lambda: cm.sigmoid(m, target), lambda: np.divide(1, 1 + np.exp(-x), out=out)),
        "softplus": (lambda: cm.log_1_plus_exp(m, target), lambda: np.log1p(np.exp(x, out=out), out=out)),
        "mult scalar": (lambda: m.mult(3, target), lambda: np.multiply(x, 3, out=out)),
        "add_row_vec": (lambda: m.add_row_vec(r, target), lambda: np.add(x, row, out=out)),
        "add_col_vec": (lambda: m.add_col_vec(c, target), lambda: np.add(x, column, out=out)),
        "assign": (lambda: target.assign(m), lambda: np.copyto(out, x)),
        "assign scalar": (lambda: target.assign(3), lambda: out.fill(3)),
        "transpose": (lambda: m.transpose(flipped_target), lambda: np.copyto(flipped, x.T)),
        "softmax, axis 0": (lambda: cm.softmax(m, target), lambda: softmax(x, 0, out)),
        "softmax, axis 1": (lambda: m.apply_softmax_row_major(target), lambda: softmax(x, 1, out)),
        "sum of all": (m.sum, flat.sum),
        "max of all": (lambda: extremes(m, None, True, True), flat.max),
        "argmax of all": (lambda: extremes(m, None, True, True), flat.argmax),
        "euclid_norm": (m.euclid_norm, lambda: np.linalg.norm(flat)),
        "manhattan_norm": (m.manhattan_norm, lambda: np.linalg.norm(flat, 1)),
        "vdot": (lambda: cm.vdot(m, n), lambda: np.vdot(flat, y.ravel("F"))),
    }


def seconds(call: Call, repeats: int) -> float:
    samples = []
    for _ in range(SAMPLES):
        start = time.process_time()
        for _ in range(repeats):
            call()
        samples.append(time.process_time() - start)
    return min(samples) / repeats


def main() -> None:
    np.seterr(all="ignore")  # A large random matrix has a few zeros to divide by.
    shapes = sys.argv[1:] or SHAPES
    table: dict[str, str] = {}
    for shape in shapes:
        rows, columns = map(int, shape.split("x"))
        for name, calls in operations(rows, columns).items():
            ours, theirs = (seconds(call, max(1, ELEMENTS_PER_SAMPLE // (rows * columns))) for call in calls)
            table[name] = table.get(name, "") + f"{ours / theirs:8.2f}x of {theirs * 1e3:7.3f} ms"
    print(" " * 24 + "".join(f"{shape:>23}" for shape in shapes))
    for name, cells in table.items():
        print(f"{name:24}{cells}")


if __name__ == "__main__":
    main()
