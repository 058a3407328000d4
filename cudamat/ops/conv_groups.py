"""Lowers grouped convolutions on the GPU in one of two ways, where `conv_group_tiles` does not suit them.

Wide groups are merged into a few bundles. Each bundle is a dense GEMM with block-diagonal filters. Where most of that
work would be wasted, as in a depthwise convolution, the direct kernels of `narrow_groups.cuh` run instead.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from cudamat.ops import conv_choice
from cudamat.ops.conv_gemm import Gemm, Im2col, Mode, Taps
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import MAX_PIXELS, THREADS, blocks_for, ceil_div, images, pixels_of, vector_width
from cudamat.ops.sums import reduce_partials
from cudamat.ops.target import Scatter, Target
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MAX_BUNDLES = 4  # Each bundle is a kernel to compile, and multiplies the stride, which TMA limits to 8.
MIN_BUNDLE_WIDTH = 64  # With fewer channels and filters, a tile is mostly padding.
# Estimates of how many times faster a dense GEMM multiplies than the direct kernels do.
TENSOR_CORE_SPEEDUP, FMA_SPEEDUP = 12, 1.5
STRIP = 4  # Output pixels per thread.
MAX_HEIGHT_FOR_WIDE_SUMS = 4  # A weight gradient's thread keeps the sums for a column of the window in registers.
MIN_STRIPS = 4  # Per split of a weight gradient.
THREADS_PER_MULTIPROCESSOR = 1024  # A weight gradient is split until it has this many.


class Order(IntEnum):
    """Lists the layouts that `regroup.cu` produces."""

    WIDEN = 0  # Filters with all the channels of their bundle.
    NARROW = 1  # The inverse of WIDEN.
    PACK = 2  # Filters as (height, width, channel within its group, filter).
    PACK_TRANSPOSED = 3  # Filters as (height, width, filter within its group, channel).
    UNPACK = 4  # The inverse of PACK.
    SPLIT = 5  # An image for each bundle of channels, one after another.


class Groups(NamedTuple):
    """Describes `number` groups, each with `filters` filters of `taps` taps on `channels` channels."""

    number: int
    filters: int
    taps: int
    channels: int

    @classmethod
    def of(cls, x: Buffer, filters: Buffer) -> "Groups":
        count, height, width, channels = filters.shape
        number = x.shape[3] // channels
        return cls(number, count // number, height * width, channels)


def lower_gemms(gemms: Sequence[Gemm], groups: Groups, tf32: bool) -> list[Launch]:
    """Returns the launches for one op's GEMMs, which describe it as if dense. `ChannelSums` are left unfilled."""
    gemms = [_without_sums(gemm) for gemm in gemms]
    first = gemms[0]
    bundles = _count_bundles(first, groups, tf32)
    if first.mode is Mode.WEIGHT_GRADIENT:
        return _bundled_weights(first, groups, bundles, tf32) if bundles else _direct_weights(first, groups)
    return _bundled(gemms, groups, bundles, tf32) if bundles else _direct(gemms, groups)


def _without_sums(gemm: Gemm) -> Gemm:
    return gemm._replace(target=gemm.target._replace(epilogue=gemm.target.epilogue.without_sums()))


def _count_bundles(gemm: Gemm, groups: Groups, tf32: bool) -> int:
    """Returns how many bundles to use, or 0 if the direct kernels are faster."""
    image, gpu = gemm.im2col.image, gemm.other.device
    assert isinstance(gpu, Gpu)
    pixels = max(map(pixels_of, (image, gemm.other, gemm.target.out)))

    def is_usable(bundles: int) -> bool:
        widths = [groups.number // bundles * width for width in (groups.channels, groups.filters)]
        is_even = groups.number % bundles == 0 and all(width % 8 == 0 for width in widths)
        return is_even and max(widths) >= MIN_BUNDLE_WIDTH and pixels * bundles <= MAX_PIXELS

    bundles = max(filter(is_usable, range(2, MAX_BUNDLES + 1)), default=1)
    uses_tensor_cores = (image.dtype.itemsize == 2 or tf32) and has_tensor_cores(gpu, image.dtype)
    speedup = TENSOR_CORE_SPEEDUP if uses_tensor_cores else FMA_SPEEDUP
    return 0 if groups.channels == 1 or groups.number // bundles > speedup else bundles


def _regroup(order: Order, groups: Groups, source: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> Launch:
    vector = vector_width(out)
    kernel = specialize(
        "regroup",
        ORDER=order,
        In=source.dtype,
        IN_PITCH=source.pitch,
        IN_CHANNELS=source.shape[3],
        IN_PIXELS=pixels_of(source),
        PIXELS=pixels_of(out),
        V=vector,
        TAPS=groups.taps,
        GROUP_FILTERS=groups.filters,
        GROUP_CHANNELS=groups.channels,
        **epilogue.constants(out),
    )
    return KernelLaunch(kernel, blocks_for(out, vector), THREADS, (source, epilogue.argument(out)), [out])


def _bundled(gemms: Sequence[Gemm], groups: Groups, bundles: int, tf32: bool) -> list[Launch]:
    filters, launches = gemms[0].other, []
    if bundles < groups.number:
        filters = _widened(filters, groups, bundles)
        launches.append(_regroup(Order.WIDEN, groups, gemms[0].other, filters))
    for gemm in gemms:
        for bundle in range(bundles):
            own = gemm._replace(
                im2col=_bundle_im2col(gemm.im2col, bundle, bundles),
                other=_part(filters, bundle, bundles),
                target=_bundle_target(gemm, bundle, bundles),
            )
            launches += conv_choice.lower_gemm(own, tf32)
    return launches


def _bundled_weights(gemm: Gemm, groups: Groups, bundles: int, tf32: bool) -> list[Launch]:
    dy, dw, launches = gemm.other, gemm.target.out, []
    if bundles > 1:
        dy = images(dy.device, (bundles * dy.shape[0], *dy.shape[1:3], dy.shape[3] // bundles), dy.dtype)
        launches.append(_regroup(Order.SPLIT, groups, gemm.other, dy))
    wide = _widened(dw, groups, bundles)
    for bundle in range(bundles):
        im2col, out = _bundle_im2col(gemm.im2col, bundle, bundles), _part(wide, bundle, bundles)
        target = Target(out, out.shape[0], out.length // out.shape[0])
        launches += conv_choice.lower_gemm(Gemm(gemm.mode, im2col, _part(dy, bundle, bundles), target), tf32)
    return [*launches, _regroup(Order.NARROW, groups, wide, dw, gemm.target.epilogue)]


def _widened(filters: Buffer, groups: Groups, bundles: int) -> Buffer:
    return images(filters.device, (*filters.shape[:3], groups.number // bundles * groups.channels), filters.dtype)


def _part(whole: Buffer, index: int, count: int) -> Buffer:
    """Returns one of `count` equal slices along the first axis."""
    return whole.view((whole.shape[0] // count, *whole.shape[1:]), whole.pitch, index * whole.length // count)


def _bundles_as_pixels(image: Buffer, bundles: int) -> Buffer:
    """Returns a view with each pixel's bundles as adjacent pixels, so that a stride picks out one bundle."""
    samples, height, width, channels = image.shape
    return image.view((samples, height, width * bundles, channels // bundles), image.pitch // bundles)


def _bundle_im2col(im2col: Im2col, bundle: int, bundles: int) -> Im2col:
    return im2col._replace(
        image=_bundles_as_pixels(im2col.image, bundles),
        stride=(im2col.stride[0], im2col.stride[1] * bundles),
        origin=(im2col.origin[0], im2col.origin[1] * bundles + bundle),
        dilation=(im2col.dilation[0], im2col.dilation[1] * bundles),
    )


def _bundle_target(gemm: Gemm, bundle: int, bundles: int) -> Target:
    target, epilogue = gemm.target, gemm.target.epilogue
    if bundles == 1:
        return target
    grid, first, step = target.scatter or Scatter(gemm.im2col.grid, (0, 0), (1, 1))
    scatter = Scatter(grid, (first[0], first[1] * bundles + bundle), (step[0], step[1] * bundles))
    # The epilogue's other operands, and dropout's random numbers, depend only on an element's offset.
    epilogue = epilogue._replace(bias=epilogue.bias and _bundles_as_pixels(epilogue.bias, bundles))
    return Target(_bundles_as_pixels(target.out, bundles), target.rows, target.columns // bundles, epilogue, scatter)


def _direct(gemms: Sequence[Gemm], groups: Groups) -> list[Launch]:
    filters, out, is_forward = gemms[0].other, gemms[0].target.out, gemms[0].mode is Mode.FORWARD
    inputs = groups.channels if is_forward else groups.filters
    packed = images(out.device, (*filters.shape[1:3], inputs, out.shape[3]), filters.dtype)
    launches = [_regroup(Order.PACK if is_forward else Order.PACK_TRANSPOSED, groups, filters, packed)]
    for gemm in gemms:
        if is_forward:
            gemm = gemm._replace(filter_taps=Taps(groups.taps, 0, gemm.im2col.size[1], 1))
        sizes = _direct_sizes(gemm, groups)
        kernel = specialize("narrow_groups", **sizes, **gemm.constants())
        blocks = ceil_div(_count_strips(gemm.im2col) * out.pitch // sizes["V"], THREADS)
        arguments = gemm.im2col.image, packed, gemm.target.argument()
        launches.append(KernelLaunch(kernel, blocks, THREADS, arguments, [out]))
        launches[-1].flops = gemm.flops // groups.number
    return launches


def _direct_weights(gemm: Gemm, groups: Groups) -> list[Launch]:
    im2col, dy, gpu = gemm.im2col, gemm.other, gemm.other.device
    assert isinstance(gpu, Gpu)
    sizes = _direct_sizes(gemm, groups)
    threads = dy.pitch // sizes["V"] * im2col.size[1] * groups.channels // sizes["RUN"]
    saturating = THREADS_PER_MULTIPROCESSOR * gpu.chip.multiprocessors // threads
    splits = max(min(saturating, _count_strips(im2col) // MIN_STRIPS), 1)
    parts = Target(dy, groups.taps * groups.channels, dy.pitch).in_parts(splits)
    kernel = specialize(
        "narrow_groups_weights", STRIP_SPLITS=splits, **sizes, **gemm._replace(target=parts).constants()
    )
    arguments = im2col.image, dy, parts.argument()
    launch = KernelLaunch(kernel, ceil_div(splits * threads, THREADS), THREADS, arguments, [parts.out])
    launch.flops = gemm.flops
    return [launch, *sum_packed_filters(parts.out, splits, groups, gemm.target.out, gemm.target.epilogue)]


def sum_packed_filters(parts: Buffer, count: int, groups: Groups, dw: Buffer, epilogue: Epilogue) -> list[Launch]:
    """Writes to `dw` the sum of `count` partial weight gradients, each in the order PACK."""
    packed = images(dw.device, (*dw.shape[1:], dw.shape[0]), FLOAT32)
    total = Target(packed, pixels_of(packed), packed.pitch)
    return [*reduce_partials(parts, count, total), _regroup(Order.UNPACK, groups, packed, dw, epilogue)]


def _direct_sizes(gemm: Gemm, groups: Groups) -> dict[str, int]:
    """Returns the constants of `narrow_groups.cuh`."""
    is_transposed = gemm.mode is Mode.INPUT_GRADIENT
    inputs, results = (groups.filters, groups.channels) if is_transposed else (groups.channels, groups.filters)
    has_room = gemm.mode is not Mode.WEIGHT_GRADIENT or gemm.im2col.size[0] <= MAX_HEIGHT_FOR_WIDE_SUMS
    return {
        "GROUPS": groups.number,
        "IN_GROUP": inputs,
        "OUT_GROUP": results,
        "V": vector_width(gemm.im2col.image) if has_room and inputs == results == 1 else 4,
        "RUN": 4 if has_room and inputs % 4 == results % 4 == 0 else 1,
        "STRIP": STRIP,
        "THREADS": THREADS,
    }


def _count_strips(im2col: Im2col) -> int:
    return im2col.image.shape[0] * ceil_div(im2col.grid[0], STRIP) * im2col.grid[1]
