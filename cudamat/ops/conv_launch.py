"""Turns a convolution's GEMM and its tiling into launches of one tier's kernel."""

from cudamat.ops.conv_gemm import Gemm, Im2col, Lowered, Mode
from cudamat.ops.conv_patches import Patch
from cudamat.ops.conv_tiling import MMA_TILES, SLAB, Tiling
from cudamat.ops.sums import reduce_partials, reduce_partials_with_sums
from cudamat.ops.target import Summing
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.tensor_map import TensorMap


def lower(gpu: Gpu, gemm: Gemm, tiling: Tiling) -> Lowered:
    target = gemm.target
    if tiling.splits > 1:
        parts = target.in_parts(tiling.splits)
        launch = _launch(gpu, gemm._replace(target=parts), tiling, Summing())
        if tiling.fuses_sums(gpu, gemm):
            summing, channel_parts = reduce_partials_with_sums(parts.out, tiling.splits, target)
            return Lowered([launch, *summing], channel_parts)
        return Lowered([launch, *reduce_partials(parts.out, tiling.splits, target)])
    count = tiling.blocks(gpu, gemm) // tiling.across(gemm)
    sums = target.summing(count) if tiling.fuses_sums(gpu, gemm) else Summing()
    return Lowered([_launch(gpu, gemm, tiling, sums)], sums.parts)


def _launch(gpu: Gpu, gemm: Gemm, tiling: Tiling, sums: Summing) -> Launch:
    constants: dict[str, Constant] = {
        "BM": tiling.rows,
        "BN": tiling.columns,
        "STAGES": tiling.stages,
        "SPLITS": tiling.splits,
        "THREADS": tiling.threads,
        "SUMMED": sums.summed,
    }
    arguments: tuple[object, ...]
    if tiling.tier is Tier.WGMMA:
        constants |= {
            "GROUPS": tiling.groups,
            "TILE_WIDTH": tiling.width(gemm),
            "EPILOGUE_WARPS": tiling.epilogue_warps,
            "RESIDENT_BLOCKS": tiling.resident,
        }
        constants |= {"POINTWISE": gemm.im2col.is_pointwise, "KEEPS_FILTERS": tiling.kept_bytes > 0}
        maps, narrow_filters = tensor_maps(gemm, tiling.rows, tiling.columns), None
        if tiling.has_patches and (patch := Patch.of(gemm)):
            gemm = gemm._replace(target=gemm.target._replace(patched_width=gemm.im2col.grid[1]))
            narrow_filters = gemm.other if patch.is_narrow else None
            maps = (patch.image, patch.image if narrow_filters else maps[1]) * 2
        arguments = maps, gemm.gate, narrow_filters, gemm.target.argument(), sums.argument()
    else:
        arguments, constants["BK"] = (gemm.operands, gemm.target.argument()), tiling.depth
        if tiling.tier is Tier.MMA:
            constants["WARPS_ACROSS"] = MMA_TILES[tiling.rows, tiling.columns]
            arguments += (sums.argument(),)
    kernel = specialize(f"conv_{tiling.tier.value}", tiling.shared_bytes, **constants, **gemm.constants())
    blocks = tiling.blocks(gpu, gemm)
    return KernelLaunch(kernel, blocks, tiling.threads, arguments, [gemm.target.out, sums.parts])


def tensor_maps(gemm: Gemm, rows: int, columns: int) -> tuple[TensorMap, ...]:
    """Returns `Maps` of `tma_pipeline.cuh`, for tiles of this size."""
    second = gemm
    if gemm.shortcut:
        second = gemm._replace(im2col=Im2col(gemm.shortcut.x, gemm.im2col.grid, (1, 1)), other=gemm.shortcut.filters)
    return _image_map(gemm, rows), _other_map(gemm, columns), _image_map(second, rows), _other_map(second, columns)


def _image_map(gemm: Gemm, rows: int) -> TensorMap:
    im2col, image = gemm.im2col, gemm.im2col.image
    box = SLAB, SLAB if gemm.mode is Mode.WEIGHT_GRADIENT else rows
    if im2col.is_pointwise:
        return TensorMap(image, (image.pitch, im2col.points), box)
    return TensorMap(image, (image.pitch, *image.shape[2::-1]), box, im2col.traversal)


def _other_map(gemm: Gemm, columns: int) -> TensorMap:
    im2col, other = gemm.im2col, gemm.other
    if gemm.mode is Mode.WEIGHT_GRADIENT:
        return TensorMap(other, (other.pitch, im2col.points), (SLAB, SLAB))
    if gemm.mode is Mode.FORWARD:
        return TensorMap(other, (im2col.image.pitch, im2col.taps, other.shape[0]), (SLAB, 1, columns))
    return TensorMap(other, (gemm.target.columns, gemm.filter_taps.total, other.shape[0]), (SLAB, 1, SLAB))
