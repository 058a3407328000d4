"""Response and contrast norm in the original's layout, and the choice between their texture and plain kernels.

See kernels/normalisation.h for the arithmetic. `m` is `x` itself for response norm. Any buffers may overlap.
"""

from libc.string cimport memset

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport LocalNorm, Source, i64
from cudamat.ops.matrices cimport apart_from, ceil_div
from cudamat.runtime.memory cimport Buffer, Device
from cudamat.runtime.work cimport Grid, submit

import itertools
import sys
from collections import namedtuple

from cudamat.cpu import loops
from cudamat.runtime.kernel import specialise
from cudamat.runtime.work import keep_alive

Layout = namedtuple("Layout", "maps height width run")
Settings = namedtuple("Settings", "size add_scale power min_div blocked", defaults=(1.0, False))

STRETCH = 9  # channels for each thread of norm_across.cu
FEWEST_THREADS, USUAL_THREADS, MOST_THREADS, FEWEST_LANES = 256, 512, 1024, 16
SHORT, LONG, BLOCKED = range(3)

texture_limit = sys.maxsize  # in bytes; each GPU has its own limit as well


def kernel(int kind, bint textured, bint contrast=False, window=None, tile=None):
    if kind > k.ACROSS_BACKWARD:
        return specialise("norm_window", PASS=kind, TEXTURED=textured)
    sizes = dict(zip(("STRETCH", "LANES", "REGISTERS"), tile))
    return specialise("norm_across", PASS=kind, TEXTURED=textured, CONTRAST=contrast, WINDOW=window, **sizes)


def sample_kernels():
    """Every pass in both variants, and every kind of window."""
    choices = itertools.product(range(k.PASS_COUNT), (False, True), (SHORT, LONG, BLOCKED))
    return {kernel(kind, textured, window == LONG, window, tile_for(kind, 96)) for kind, textured, window in choices}


def tile_for(kind, channels):
    """For norm_across.cu: channels for each thread, positions for each block, and the most registers."""
    stretches, lanes = ceil_div(channels, STRETCH), 1
    for most_lanes, most_threads in ((FEWEST_LANES, MOST_THREADS), (32, USUAL_THREADS), (256, FEWEST_THREADS)):
        while lanes < most_lanes and 2 * lanes * stretches <= most_threads:
            lanes *= 2
    return STRETCH, lanes, 64


def within_map(x, m, denominators, y, layout, settings):
    run_pass(k.FORWARD, layout, settings.size, settings, (x, m, None, None), y, denominators)


def within_map_gradient(g, denominators, m, y, dx, layout, settings):
    """Leaves the shares in `y`, as the original did."""
    gradient_in_two_passes(g, denominators, m, y, dx, layout, settings.size, settings)


def across_maps(x, m, y, channels, settings):
    layout = Layout(1, 1, channels, x.length // max(channels, 1))
    run_pass(k.ACROSS_FORWARD if fits_a_block(x, channels) else k.FORWARD, layout, 1, settings, (x, m, None, None), y)


def across_maps_gradient(g, x, m, dx, channels, settings):
    layout = Layout(1, 1, channels, x.length // max(channels, 1))
    if fits_a_block(x, channels):
        return run_pass(k.ACROSS_BACKWARD, layout, 1, settings, (x, m, g, None), dx)
    y, denominators = x.device.empty(x.shape, x.dtype), x.device.empty(x.shape, x.dtype)
    run_pass(k.FORWARD, layout, 1, settings, (x, m, None, None), y, denominators)
    gradient_in_two_passes(g, denominators, m, y, dx, layout, 1, settings)


cdef fits_a_block(x, channels):
    return not x.device.is_gpu or channels <= STRETCH * MOST_THREADS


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
    op.kind, op.blocked = kind, bool(settings.blocked)

    cdef Grid grid = Grid(ceil_div(out.length, 256), 1, 256, 0)
    key = kind, bool(textures)
    if kind <= k.ACROSS_BACKWARD:
        stretch, lanes, _ = tile = tile_for(kind, op.width)
        grid.blocks_x, grid.threads = ceil_div(op.run, lanes), lanes * ceil_div(op.width, stretch)
        grid.shared_bytes = grid.threads * (stretch + 1) * sizeof(float)
        key += inputs[1] is not inputs[0], BLOCKED if op.blocked else SHORT if op.size_x < stretch else LONG, tile
    if key not in device.matrix_kernels:
        device.matrix_kernels[key] = device.function(kernel(*key)) if device.is_gpu else loops.LocalNormLoop()
    submit(device, device.matrix_kernels[key], &op, sizeof(op), grid)
