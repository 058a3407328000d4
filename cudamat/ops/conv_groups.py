"""Convolution in groups on the GPU, in one of two ways.

Wide groups are gathered into a few bundles, each a dense product whose filters are zero between different groups.
Where most of that work would be wasted, as in a depthwise convolution, `narrow_groups.cuh` multiplies directly.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from cudamat.ops import conv_choice
from cudamat.ops.conv_gemm import Mode, Patches, Product, Taps
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import MOST_PIXELS, THREADS, blocks_for, ceil_div, images, pixels_of, vector_width
from cudamat.ops.sums import sum_parts
from cudamat.ops.target import Scatter, Target
from cudamat.runtime.chips import Tier
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MOST_BUNDLES = 4  # each is a kernel to compile, and multiplies the stride, which the copy engine limits to 8
NARROWEST_BUNDLE = 64  # with fewer channels and filters, a tile is mostly padding
# Estimates of how many times faster a dense product multiplies than the direct kernels do.
TENSOR_CORE_LEAD, FMA_LEAD = 12, 1.5
STRIP = 4  # points per thread
TALLEST_WITH_WIDE_SUMS = 4  # a weight gradient's thread keeps sums for a column of the window, in registers
FEWEST_STRIPS = 4  # in a share of a weight gradient
THREADS_PER_MULTIPROCESSOR = 1024  # that a weight gradient is shared among


class Order(IntEnum):
    """What `regroup.cu` makes."""

    WIDEN = 0  # filters with all the channels of their bundle
    NARROW = 1  # the reverse
    PACK = 2  # filters as (height, width, channel within its group, filter)
    PACK_TRANSPOSED = 3  # filters as (height, width, filter within its group, channel)
    UNPACK = 4  # the reverse of PACK
    SPLIT = 5  # an image for each bundle of channels, one after another


class Groups(NamedTuple):
    """`number` groups, each of so many `filters`, with so many `taps` on so many `channels`."""

    number: int
    filters: int
    taps: int
    channels: int

    @classmethod
    def of(cls, x: Buffer, filters: Buffer) -> "Groups":
        count, height, width, channels = filters.shape
        number = x.shape[3] // channels
        return cls(number, count // number, height * width, channels)


def multiply(products: Sequence[Product], groups: Groups, tf32: bool) -> list[Launch]:
    """`products` are one op's, described as if the convolution were dense. Their `ChannelSums` are left unfilled."""
    products = [_without_sums(product) for product in products]
    first = products[0]
    bundles = _count_bundles(first, groups, tf32)
    if first.mode is Mode.WEIGHT_GRADIENT:
        return _bundled_weights(first, groups, bundles, tf32) if bundles else _direct_weights(first, groups)
    return _bundled(products, groups, bundles, tf32) if bundles else _direct(products, groups)


def _without_sums(product: Product) -> Product:
    return product._replace(target=product.target._replace(epilogue=product.target.epilogue._replace(sums=None)))


def _count_bundles(product: Product, groups: Groups, tf32: bool) -> int:
    """How many to use; 0 if the direct kernels are faster."""
    image, gpu = product.patches.image, product.other.device
    assert isinstance(gpu, Gpu)
    pixels = max(map(pixels_of, (image, product.other, product.target.out)))

    def suits(bundles: int) -> bool:
        widths = [groups.number // bundles * width for width in (groups.channels, groups.filters)]
        is_even = groups.number % bundles == 0 and all(width % 8 == 0 for width in widths)
        return is_even and max(widths) >= NARROWEST_BUNDLE and pixels * bundles <= MOST_PIXELS

    bundles = max(filter(suits, range(2, MOST_BUNDLES + 1)), default=1)
    has_tensor_cores = (image.dtype.itemsize == 2 or tf32) and Tier.MMA in gpu.allowed_tiers
    lead = TENSOR_CORE_LEAD if has_tensor_cores else FMA_LEAD
    return 0 if groups.channels == 1 or groups.number // bundles > lead else bundles


def _regroup(order: Order, groups: Groups, source: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> Launch:
    vector = vector_width(out)
    kernel = specialise(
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


def _bundled(products: Sequence[Product], groups: Groups, bundles: int, tf32: bool) -> list[Launch]:
    filters, launches = products[0].other, []
    if bundles < groups.number:
        filters = _widened(filters, groups, bundles)
        launches.append(_regroup(Order.WIDEN, groups, products[0].other, filters))
    for product in products:
        for bundle in range(bundles):
            own = product._replace(
                patches=_bundle_patches(product.patches, bundle, bundles),
                other=_part(filters, bundle, bundles),
                target=_bundle_target(product, bundle, bundles),
            )
            launches += conv_choice.multiply(own, tf32)
    return launches


def _bundled_weights(product: Product, groups: Groups, bundles: int, tf32: bool) -> list[Launch]:
    dy, dw, launches = product.other, product.target.out, []
    if bundles > 1:
        dy = images(dy.device, (bundles * dy.shape[0], *dy.shape[1:3], dy.shape[3] // bundles), dy.dtype)
        launches.append(_regroup(Order.SPLIT, groups, product.other, dy))
    wide = _widened(dw, groups, bundles)
    for bundle in range(bundles):
        patches, out = _bundle_patches(product.patches, bundle, bundles), _part(wide, bundle, bundles)
        target = Target(out, out.shape[0], out.length // out.shape[0])
        launches += conv_choice.multiply(Product(product.mode, patches, _part(dy, bundle, bundles), target), tf32)
    return [*launches, _regroup(Order.NARROW, groups, wide, dw, product.target.epilogue)]


def _widened(filters: Buffer, groups: Groups, bundles: int) -> Buffer:
    return images(filters.device, (*filters.shape[:3], groups.number // bundles * groups.channels), filters.dtype)


def _part(whole: Buffer, index: int, count: int) -> Buffer:
    """One of `count` equal runs of its first axis."""
    return whole.view((whole.shape[0] // count, *whole.shape[1:]), whole.pitch, index * whole.length // count)


def _side_by_side(image: Buffer, bundles: int) -> Buffer:
    """The same memory with each pixel's bundles as neighbouring pixels, so that a stride picks out one bundle."""
    cases, height, width, channels = image.shape
    return image.view((cases, height, width * bundles, channels // bundles), image.pitch // bundles)


def _bundle_patches(patches: Patches, bundle: int, bundles: int) -> Patches:
    return patches._replace(
        image=_side_by_side(patches.image, bundles),
        stride=(patches.stride[0], patches.stride[1] * bundles),
        origin=(patches.origin[0], patches.origin[1] * bundles + bundle),
        dilation=(patches.dilation[0], patches.dilation[1] * bundles),
    )


def _bundle_target(product: Product, bundle: int, bundles: int) -> Target:
    target, epilogue = product.target, product.target.epilogue
    if bundles == 1:
        return target
    grid, first, step = target.scatter or Scatter(product.patches.grid, (0, 0), (1, 1))
    scatter = Scatter(grid, (first[0], first[1] * bundles + bundle), (step[0], step[1] * bundles))
    # The epilogue's other operands, and dropout's random numbers, depend only on an element's offset.
    epilogue = epilogue._replace(bias=epilogue.bias and _side_by_side(epilogue.bias, bundles))
    return Target(_side_by_side(target.out, bundles), target.rows, target.columns // bundles, epilogue, scatter)


def _direct(products: Sequence[Product], groups: Groups) -> list[Launch]:
    filters, out, is_forward = products[0].other, products[0].target.out, products[0].mode is Mode.FORWARD
    inputs = groups.channels if is_forward else groups.filters
    packed = images(out.device, (*filters.shape[1:3], inputs, out.shape[3]), filters.dtype)
    launches = [_regroup(Order.PACK if is_forward else Order.PACK_TRANSPOSED, groups, filters, packed)]
    for product in products:
        if is_forward:
            product = product._replace(filter_taps=Taps(groups.taps, 0, product.patches.size[1], 1))
        sizes = _direct_sizes(product, groups)
        kernel = specialise("narrow_groups", **sizes, **product.constants())
        blocks = ceil_div(_count_strips(product.patches) * out.pitch // sizes["V"], THREADS)
        arguments = product.patches.image, packed, product.target.argument()
        launches.append(KernelLaunch(kernel, blocks, THREADS, arguments, [out]))
        launches[-1].flops = product.flops // groups.number
    return launches


def _direct_weights(product: Product, groups: Groups) -> list[Launch]:
    patches, dy, gpu = product.patches, product.other, product.other.device
    assert isinstance(gpu, Gpu)
    sizes = _direct_sizes(product, groups)
    threads = dy.pitch // sizes["V"] * patches.size[1] * groups.channels // sizes["RUN"]
    filling = THREADS_PER_MULTIPROCESSOR * gpu.chip.multiprocessors // threads
    shares = max(min(filling, _count_strips(patches) // FEWEST_STRIPS), 1)
    packed = images(gpu, (*patches.size, groups.channels, dy.shape[3]), FLOAT32)
    total = Target(packed, pixels_of(packed), packed.pitch)
    parts = total.in_parts(shares)
    kernel = specialise("narrow_groups_weights", SHARES=shares, **sizes, **product._replace(target=parts).constants())
    arguments = patches.image, dy, parts.argument()
    launch = KernelLaunch(kernel, ceil_div(shares * threads, THREADS), THREADS, arguments, [parts.out])
    launch.flops = product.flops
    return [
        launch,
        *sum_parts(parts.out, shares, total),
        _regroup(Order.UNPACK, groups, packed, product.target.out, product.target.epilogue),
    ]


def _direct_sizes(product: Product, groups: Groups) -> dict[str, int]:
    """For `narrow_groups.cuh`."""
    is_transposed = product.mode is Mode.INPUT_GRADIENT
    inputs, results = (groups.filters, groups.channels) if is_transposed else (groups.channels, groups.filters)
    has_room = product.mode is not Mode.WEIGHT_GRADIENT or product.patches.size[0] <= TALLEST_WITH_WIDE_SUMS
    return {
        "GROUPS": groups.number,
        "IN_GROUP": inputs,
        "OUT_GROUP": results,
        "V": vector_width(product.patches.image) if has_room and inputs == results == 1 else 4,
        "RUN": 4 if has_room and inputs % 4 == results % 4 == 0 else 1,
        "STRIP": STRIP,
        "THREADS": THREADS,
    }


def _count_strips(patches: Patches) -> int:
    return patches.image.shape[0] * ceil_div(patches.grid[0], STRIP) * patches.grid[1]
