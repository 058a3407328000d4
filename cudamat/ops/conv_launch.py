"""Turns a convolution's product into launches of one tier's kernel."""

from cudamat.ops.conv_product import Mode, Product
from cudamat.ops.conv_tiling import MMA_TILES, SLAB, Tiling, choose_tiling
from cudamat.ops.sums import sum_parts
from cudamat.runtime.gpu import Gpu, Tier
from cudamat.runtime.kernel import Constant, specialise
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.tensor_map import TensorMap


def multiply(product: Product, tf32: bool) -> list[Launch]:
    gpu = product.other.device
    assert isinstance(gpu, Gpu)
    tiling = choose_tiling(gpu, product, tf32)
    if tiling.splits == 1:
        return [_launch(gpu, product, tiling)]
    parts = product.target.in_parts(tiling.splits)
    return [_launch(gpu, product._replace(target=parts), tiling), *sum_parts(parts.out, tiling.splits, product.target)]


def _launch(gpu: Gpu, product: Product, tiling: Tiling) -> Launch:
    blocks = tiling.extent(product)[0] * tiling.splits
    constants: dict[str, Constant] = {
        "BM": tiling.rows,
        "BN": tiling.columns,
        "STAGES": tiling.stages,
        "SPLITS": tiling.splits,
    }
    operands: tuple[object, object] = product.patches.image, product.other
    if tiling.tier is Tier.WGMMA:
        groups = min(tiling.rows // 64, 2)
        threads, blocks = 128 * groups + 32, min(blocks, tiling.resident * gpu.chip.multiprocessors)
        constants |= {"GROUPS": groups, "RESIDENT_BLOCKS": tiling.resident, "POINTWISE": product.patches.is_pointwise}
        operands = _image_map(product, tiling), _other_map(product, tiling)
    else:
        threads = 128 if tiling.tier is Tier.MMA else 256
        constants |= {"BK": tiling.depth, "THREADS": threads}
        if tiling.tier is Tier.MMA:
            constants["WARPS_ACROSS"] = MMA_TILES[tiling.rows, tiling.columns]
    kernel = specialise(
        f"conv_{tiling.tier.value}", tiling.stages * tiling.stage_bytes, **constants, **product.constants()
    )
    return KernelLaunch(kernel, blocks, threads, (*operands, product.target.argument()), [product.target.out])


def _image_map(product: Product, tiling: Tiling) -> TensorMap:
    patches, image = product.patches, product.patches.image
    box = SLAB, SLAB if product.mode is Mode.WEIGHT_GRADIENT else tiling.rows
    if patches.is_pointwise:
        return TensorMap(image, (image.pitch, patches.points), box)
    return TensorMap(image, (image.pitch, *image.shape[2::-1]), box, patches.traversal)


def _other_map(product: Product, tiling: Tiling) -> TensorMap:
    patches, other = product.patches, product.other
    if product.mode is Mode.WEIGHT_GRADIENT:
        return TensorMap(other, (other.pitch, patches.points), (SLAB, SLAB))
    if product.mode is Mode.FORWARD:
        return TensorMap(other, (patches.image.pitch, patches.taps, other.shape[0]), (SLAB, 1, tiling.columns))
    return TensorMap(other, (product.target.columns, product.filter_taps.total, other.shape[0]), (SLAB, 1, SLAB))
