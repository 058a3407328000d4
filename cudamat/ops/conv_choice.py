"""Chooses how to compute a convolution's product: by its estimated time, or by timing the best few estimates."""

from cudamat.ops import conv_launch
from cudamat.ops.conv_cluster_split_k import Burst, bursts
from cudamat.ops.conv_gemm import Lowered, Product
from cudamat.ops.conv_halo import Banding, bandings
from cudamat.ops.conv_tiling import Tiling, tilings
from cudamat.ops.sums import sums_apart
from cudamat.runtime import tuning
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.launch import Launch

Plan = Tiling | Banding | Burst
MOST_TIMED, SLOWEST_TIMED = 3, 1.5  # the second is relative to the best estimate

_shortlists: dict[object, list[Plan]] = {}


def multiply(product: Product, tf32: bool) -> list[Launch]:
    gpu, sums = product.other.device, product.target.epilogue.sums
    assert isinstance(gpu, Gpu)
    job = (
        gpu.chip,
        gpu.forced_tier,
        tf32,
        product.target.summed,
        product.has_fixed_filters,
        *product.constants().items(),
    )
    plans = _shortlists.get(job) or _shortlists.setdefault(job, shortlist(gpu, product, tf32))
    chosen = tuning.choose((job, plans), len(plans), lambda number: with_sums(gpu, product, plans[number]))
    launches, parts = lower(gpu, product, plans[chosen])
    launches[0].flops = product.flops
    if sums:
        sums.parts = parts
    return launches


def all_plans(gpu: Gpu, product: Product, tf32: bool) -> list[Plan]:
    """A product that is small enough for a burst is fastest as one."""
    return [*bursts(gpu, product)] or [*tilings(gpu, product, tf32), *bandings(gpu, product)]


def shortlist(gpu: Gpu, product: Product, tf32: bool) -> list[Plan]:
    """Best first. Estimates err alike within a family, so each has one place."""
    cycles = {plan: plan.cycles(gpu, product) for plan in all_plans(gpu, product, tf32)}
    best: dict[object, Plan] = {}
    for plan in sorted(cycles, key=cycles.__getitem__):
        best.setdefault(plan.family, plan)
    limit = SLOWEST_TIMED * min(cycles.values())
    return [plan for plan in best.values() if cycles[plan] <= limit][:MOST_TIMED]


def lower(gpu: Gpu, product: Product, plan: Plan) -> Lowered:
    return conv_launch.lower(gpu, product, plan) if isinstance(plan, Tiling) else plan.lower(gpu, product)


def with_sums(gpu: Gpu, product: Product, plan: Plan) -> list[Launch]:
    """For timing: a plan that leaves the channel sums to a later kernel is charged for that."""
    (launches, parts), target = lower(gpu, product, plan), product.target
    if parts or not (target.summed and target.epilogue.sums):
        return launches
    return [*launches, sums_apart(target.out, target.epilogue.sums)]
