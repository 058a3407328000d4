"""Turns a convolution's product and its tiling into launches of one tier's kernel."""

from cudamat.ops.conv_gemm import Lowered, Mode, Product
from cudamat.ops.conv_tiling import MMA_TILES, SLAB, Tiling
from cudamat.ops.sums import sum_parts, sum_parts_measuring
from cudamat.ops.target import Summing
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialise
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.tensor_map import TensorMap


def lower(gpu: Gpu, product: Product, tiling: Tiling) -> Lowered:
    target = product.target
    if tiling.splits > 1:
        parts = target.in_parts(tiling.splits)
        launch = _launch(gpu, product._replace(target=parts), tiling, Summing())
        if tiling.takes_sums(gpu, product):
            summing, channel_parts = sum_parts_measuring(parts.out, tiling.splits, target)
            return Lowered([launch, *summing], channel_parts)
        return Lowered([launch, *sum_parts(parts.out, tiling.splits, target)])
    count = tiling.blocks(gpu, product) // tiling.across(product)
    sums = target.summing(count) if tiling.takes_sums(gpu, product) else Summing()
    return Lowered([_launch(gpu, product, tiling, sums)], sums.parts)


def _launch(gpu: Gpu, product: Product, tiling: Tiling, sums: Summing) -> Launch:
    constants: dict[str, Constant] = {
        "BM": tiling.rows,
        "BN": tiling.columns,
        "STAGES": tiling.stages,
        "SPLITS": tiling.splits,
        "THREADS": tiling.threads,
    }
    arguments: tuple[object, ...] = product.patches.image, product.other, product.target.argument()
    if tiling.tier is Tier.WGMMA:
        constants |= {"GROUPS": tiling.groups, "WRITERS": tiling.writers, "RESIDENT_BLOCKS": tiling.resident}
        constants |= {"POINTWISE": product.patches.is_pointwise, "SUMMED": sums.summed}
        arguments = *tensor_maps(product, tiling.rows, tiling.columns), arguments[2], sums.argument()
    else:
        constants["BK"] = tiling.depth
        if tiling.tier is Tier.MMA:
            constants["WARPS_ACROSS"] = MMA_TILES[tiling.rows, tiling.columns]
    kernel = specialise(f"conv_{tiling.tier.value}", tiling.shared_bytes, **constants, **product.constants())
    blocks = tiling.blocks(gpu, product)
    return KernelLaunch(kernel, blocks, tiling.threads, arguments, [product.target.out, sums.parts])


def tensor_maps(product: Product, rows: int, columns: int) -> tuple[TensorMap, TensorMap]:
    """Of the image and the other operand, for tiles of that size."""
    return _image_map(product, rows), _other_map(product, columns)


def _image_map(product: Product, rows: int) -> TensorMap:
    patches, image = product.patches, product.patches.image
    box = SLAB, SLAB if product.mode is Mode.WEIGHT_GRADIENT else rows
    if patches.is_pointwise:
        return TensorMap(image, (image.pitch, patches.points), box)
    return TensorMap(image, (image.pitch, *image.shape[2::-1]), box, patches.traversal)


def _other_map(product: Product, columns: int) -> TensorMap:
    patches, other = product.patches, product.other
    if product.mode is Mode.WEIGHT_GRADIENT:
        return TensorMap(other, (other.pitch, patches.points), (SLAB, SLAB))
    if product.mode is Mode.FORWARD:
        return TensorMap(other, (patches.image.pitch, patches.taps, other.shape[0]), (SLAB, 1, columns))
    return TensorMap(other, (product.target.columns, product.filter_taps.total, other.shape[0]), (SLAB, 1, SLAB))
