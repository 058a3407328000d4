"""Chooses a plan for a convolution's GEMM: by the cost model, or by timing the plans with the best estimates."""

from cudamat.ops import conv_launch
from cudamat.ops.conv_bf16x6 import Bf16x6, bf16x6_plans
from cudamat.ops.conv_cluster_split_k import ClusterSplitK, cluster_plans
from cudamat.ops.conv_gemm import Gemm, Lowered
from cudamat.ops.conv_halo import Banding, bandings
from cudamat.ops.conv_tiling import Tiling, tilings
from cudamat.ops.sums import unfused_sums
from cudamat.runtime import tuning
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.launch import Launch

Plan = Tiling | Banding | ClusterSplitK | Bf16x6
MAX_TIMED, MAX_ESTIMATE_RATIO = 3, 1.5  # The ratio is to the best estimate.

_shortlists: dict[object, list[Plan]] = {}


def lower_gemm(gemm: Gemm, tf32: bool) -> list[Launch]:
    """Returns the launches of the chosen plan, and fills the epilogue's `ChannelSums` if that plan computes them."""
    gpu, sums = gemm.other.device, gemm.target.epilogue.sums
    assert isinstance(gpu, Gpu)
    job = (
        gpu.chip,
        gpu.forced_tier,
        tf32,
        gemm.target.summed,
        gemm.has_fixed_filters,
        *gemm.constants().items(),
    )
    plans = _shortlists.get(job) or _shortlists.setdefault(job, shortlist(gpu, gemm, tf32))
    chosen = tuning.choose((job, plans), len(plans), lambda number: with_sums(gpu, gemm, plans[number]))
    launches, parts = lower(gpu, gemm, plans[chosen])
    next(launch for launch in launches if gemm.im2col.image in launch.reads).flops = gemm.flops
    if sums:
        sums.parts = parts
    return launches


def all_plans(gpu: Gpu, gemm: Gemm, tf32: bool) -> list[Plan]:
    """Returns every feasible plan. A GEMM that is small enough for cluster split-K is always fastest that way."""
    on_tensor_cores = [] if tf32 else [*bf16x6_plans(gpu, gemm)]
    tiled: list[Plan] = [] if on_tensor_cores and gpu.forced_tier else [*tilings(gpu, gemm, tf32), *bandings(gpu, gemm)]
    return [*cluster_plans(gpu, gemm)] or [*tiled, *on_tensor_cores]


def shortlist(gpu: Gpu, gemm: Gemm, tf32: bool) -> list[Plan]:
    """Returns the plans worth timing, best first.

    Estimates err alike within a family, so each family gets one entry.
    """
    cycles = {plan: plan.cycles(gpu, gemm) for plan in all_plans(gpu, gemm, tf32)}
    best: dict[object, Plan] = {}
    for plan in sorted(cycles, key=cycles.__getitem__):
        best.setdefault(plan.family, plan)
    limit = MAX_ESTIMATE_RATIO * min(cycles.values())
    return [plan for plan in best.values() if cycles[plan] <= limit][:MAX_TIMED]


def lower(gpu: Gpu, gemm: Gemm, plan: Plan) -> Lowered:
    return conv_launch.lower(gpu, gemm, plan) if isinstance(plan, Tiling) else plan.lower(gpu, gemm)


def with_sums(gpu: Gpu, gemm: Gemm, plan: Plan) -> list[Launch]:
    """Returns a plan's launches for timing. A plan that leaves the channel sums to a later kernel is charged for it."""
    (launches, parts), target = lower(gpu, gemm, plan), gemm.target
    if parts or not (target.summed and target.epilogue.sums):
        return launches
    return [*launches, unfused_sums(target.out, target.epilogue.sums)]
