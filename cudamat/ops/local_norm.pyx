"""Response and contrast norm in the original's layout, and the choice between their texture and plain kernels.

See kernels/norm/local_norm.h for the arithmetic. `m` is `x` itself for response norm. Any buffers may overlap.
"""

from libc.string cimport memset

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport LocalNorm, Source, i64
from cudamat.ops.matrices cimport apart_from, ceil_div
from cudamat.runtime.memory cimport Buffer, Device
from cudamat.runtime.work cimport Grid, submit

import functools
import itertools
import sys
from collections import namedtuple

from cudamat.cpu import loops
from cudamat.runtime.kernel import specialise
from cudamat.runtime.work import keep_alive

Layout = namedtuple("Layout", "maps height width run")
Settings = namedtuple("Settings", "size add_scale power min_div blocked")
Tile = namedtuple("Tile", "WINDOW STRETCH LANES REGISTERS")  # constants of norm_across.cu

STRETCHES, MOST_THREADS = (3, 9, 17), 512  # of norm_across.cu
DOWN = 8  # pixels for each thread of norm_window.cu
SHORT, LONG, BLOCKED = range(3)

texture_limit = sys.maxsize  # in bytes; each GPU has its own limit as well


def kernel(int kind, bint textured, bint contrast=False, tile=None):
    if kind > k.ACROSS_BACKWARD:
        return specialise("norm_window", PASS=kind, TEXTURED=textured, DOWN=DOWN)
    return specialise("norm_across", PASS=kind, TEXTURED=textured, CONTRAST=contrast, **tile._asdict())


def sample_kernels():
    """Every pass in both variants, and every kind of window."""
    kernels, windows = set(), [(5, False), (50, False), (5, True)]
    for kind, textured, window in itertools.product(range(k.PASS_COUNT), (False, True), windows):
        contrast = not textured
        kernels.add(kernel(kind, textured, contrast, tile_for(kind, contrast, 96, *window)))
    return kernels


@functools.lru_cache
def tile_for(kind, contrast, channels, size, blocked):
    """Wide blocks read whole lines, but several must fit a multiprocessor, so that some load while others add."""
    stretch = min([stretch for stretch in STRETCHES if stretch >= channels], default=STRETCHES[-1])
    stretches, lanes = ceil_div(channels, stretch), 1
    for most_lanes, most_threads in ((8 if kind == k.ACROSS_BACKWARD else 32, MOST_THREADS), (128, MOST_THREADS // 2)):
        while lanes < most_lanes and 2 * lanes * stretches <= most_threads:
            lanes *= 2
    window = BLOCKED if blocked else SHORT if size < stretch else LONG
    registers = 64
    if kind == k.ACROSS_BACKWARD:  # it would spill, which costs more than fewer blocks do
        registers = 128 if contrast else 80 if window == SHORT or lanes * stretches <= MOST_THREADS // 2 else 64
    return Tile(window, stretch, lanes, registers)


def within_map(x, m, denominators, y, layout, settings):
    run_pass(k.FORWARD, layout, settings.size, settings, (x, m, None, None), y, denominators)


def within_map_gradient(g, denominators, m, y, dx, layout, settings):
    """Leaves the shares in `y`, as the original did."""
    gradient_in_two_passes(g, denominators, m, y, dx, layout, settings.size, settings)


def across_maps(x, m, y, channels, settings):
    layout = Layout(1, 1, channels, x.length // channels)
    run_pass(k.ACROSS_FORWARD if fits_a_block(x, channels) else k.FORWARD, layout, 1, settings, (x, m, None, None), y)


def across_maps_gradient(g, x, m, dx, channels, settings):
    layout = Layout(1, 1, channels, x.length // channels)
    if fits_a_block(x, channels):
        return run_pass(k.ACROSS_BACKWARD, layout, 1, settings, (x, m, g, None), dx)
    y, denominators = x.device.empty(x.shape, x.dtype), x.device.empty(x.shape, x.dtype)
    run_pass(k.FORWARD, layout, 1, settings, (x, m, None, None), y, denominators)
    gradient_in_two_passes(g, denominators, m, y, dx, layout, 1, settings)


cdef fits_a_block(x, channels):
    return not x.device.is_gpu or (channels <= STRETCHES[-1] * MOST_THREADS and x.length < channels << 31)


cdef gradient_in_two_passes(g, denominators, m, y, dx, layout, size_y, settings):
    g, denominators, m = [apart_from(buffer, [y]) for buffer in (g, denominators, m)]
    run_pass(k.SHARES, layout, size_y, settings, (y, None, g, denominators), y)
    run_pass(k.BACKWARD, layout, size_y, settings, (y, m, g, denominators), dx)


cdef run_pass(int kind, layout, size_y, settings, tuple inputs, Buffer out, Buffer denominators=None):
    """`inputs` are x, m, g and the known denominators, or None."""
    cdef Device device = out.device
    cdef LocalNorm op
    cdef Source* sources[4]
    if not out.length:
        return
    memset(&op, 0, sizeof(op))
    sources[:] = [&op.x, &op.m, &op.g, &op.known_denominators]
    outputs = [] if kind == k.SHARES else [out] if denominators is None else [out, denominators]
    safe = {buffer: apart_from(buffer, outputs) for buffer in inputs if buffer is not None}
    textures = device.textures.over(list(safe.values()), texture_limit) if device.is_gpu else None
    for i, buffer in enumerate(inputs):
        if buffer is not None:
            sources[i].data = <float*>(<Buffer>safe[buffer]).pointer()
            sources[i].texture = textures[list(safe).index(buffer)].handle if textures else 0
    for texture in textures or ():
        keep_alive(device, texture)
    op.out = <float*>out.pointer()
    if denominators is not None:
        op.denominators = <float*>denominators.pointer()
    op.maps, op.height, op.width, op.run = layout
    op.size_y, op.size_x = min(size_y, 2 * op.height), min(settings.size, 2 * op.width)  # more changes nothing
    op.add_scale, op.power, op.min_div = settings.add_scale, settings.power, settings.min_div
    if kind <= k.ACROSS_BACKWARD and op.power == 0:  # D^0 is 1, though the kernel would find 0 * log(0)
        op.add_scale, op.min_div = 0, 1
    op.kind, op.blocked = kind, bool(settings.blocked)

    cdef Grid grid = Grid(ceil_div(op.maps * ceil_div(op.height, DOWN) * op.width * op.run, 256), 1, 256, 0)
    key = kind, bool(textures)
    if kind <= k.ACROSS_BACKWARD:
        contrast = inputs[1] is not inputs[0]
        _, stretch, lanes, _ = tile = tile_for(kind, contrast, op.width, op.size_x, op.blocked)
        grid.blocks_x, grid.threads = ceil_div(op.run, lanes), lanes * ceil_div(op.width, stretch)
        grid.shared_bytes = (grid.threads * (stretch + 1) + 2 * stretch * lanes) * sizeof(float)
        key += contrast, tile
    if key not in device.matrix_kernels:
        device.matrix_kernels[key] = device.function(kernel(*key)) if device.is_gpu else loops.LocalNormLoop()
    submit(device, device.matrix_kernels[key], &op, sizeof(op), grid)
