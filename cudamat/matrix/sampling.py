"""Implements rejection samplers. Like the other samplers, they return x even when they write to a target."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudamat.matrix.operands import in_place, run

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def sample_poisson(x: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Draws Poisson numbers with x as the means. A negative mean gives NaN."""
    run("draw_poisson", x.shape, x, in_place(x, target), cost=128)
    return x


def sample_vmf(x: CUDAMatrix, num_dims: int, target: CUDAMatrix | None = None, tiny: float = 1e-10) -> CUDAMatrix:
    """Draws the cosine between a von Mises-Fisher sample and its mean direction, with x as the concentrations."""
    if not num_dims >= 2:
        raise ValueError(f"num_dims must be 2 or more, not {num_dims}.")
    run("draw_vmf", x.shape, x, in_place(x, target), num_dims, tiny, cost=256)
    return x
