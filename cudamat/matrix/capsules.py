"""Implements capsules: columns whose length is squashed by the ratio of Bessel functions I1 / I0."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudamat.matrix.operands import expect, expect_count, in_place, run

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def apply_bessel_ratio_activation(x: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Computes I1(x) / I0(x)."""
    out = in_place(x, target)
    run("bessel_ratio", x.shape, x, out, cost=128)
    return out


def apply_bessel_ratio_activation_continued_fraction(
    x: CUDAMatrix, v: float, num_steps: int, target: CUDAMatrix | None = None
) -> CUDAMatrix:
    """Computes the ratio of Bessel functions of orders v + 1 and v, from `num_steps` terms of a continued fraction."""
    out = in_place(x, target)
    run("bessel_fraction", x.shape, x, out, v, num_steps, cost=128)
    return out


def apply_capsule_activation(
    x: CUDAMatrix, length: CUDAMatrix, bessel_ratio: CUDAMatrix, target: CUDAMatrix | None = None
) -> CUDAMatrix:
    """Scales each column from its `length` to that length's `bessel_ratio`, and writes both. Returns x."""
    for vector in (length, bessel_ratio):
        expect_count(vector, x.shape[1])
    run("squash_capsules", x.shape, x, in_place(x, target), length, bessel_ratio, x.shape[0], cost=16)
    return x


def apply_capsule_derivative_of_activation(
    x: CUDAMatrix, h_out: CUDAMatrix, length: CUDAMatrix, bessel_ratio: CUDAMatrix, sparsity_cost: float = 0.0,
    sparsity_scale: float = 1.0, target: CUDAMatrix | None = None,
) -> CUDAMatrix:  # fmt: skip
    """Backpropagates x, the gradient of the squashed capsules `h_out`. Returns x, even when given a target.

    It adds the gradient of the penalty sparsity_cost / 2 * ln(sparsity_scale^2 + length^2).
    """
    for vector in (length, bessel_ratio):
        expect_count(vector, x.shape[1])
    operands = x, expect(h_out, x.shape), length, bessel_ratio, in_place(x, target)
    run("capsules_gradient", x.shape, *operands, x.shape[0], sparsity_cost, sparsity_scale)
    return x
