"""Implements response and contrast norm in Toronto ConvNet's layout, reading through textures where it can.

See `kernels/norm/local_norm.h` for the arithmetic. `m` is `x` itself for response norm. Any buffers may overlap.
"""

from libc.string cimport memset

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport LocalNorm, Source, i64
from cudamat.ops.matrices cimport copy_if_overlapping, ceil_div
from cudamat.runtime.memory cimport Buffer, Device
from cudamat.runtime.work cimport Grid, submit

import functools
import itertools
import sys
from collections import namedtuple

from cudamat.cpu import loops
from cudamat.runtime.kernel import specialize
from cudamat.runtime.work import keep_alive

Layout = namedtuple("Layout", "maps height width run")
Settings = namedtuple("Settings", "size add_scale power min_div blocked")
Tile = namedtuple("Tile", "WINDOW CHUNK LANES REGISTERS")  # The constants of norm_across.cu.

CHUNK_SIZES, MAX_THREADS = (3, 9, 17), 512  # Channels per thread, and the block size limit, of norm_across.cu.
DOWN = 8  # Pixels per thread in norm_window.cu.
SHORT, LONG, BLOCKED = range(3)

texture_limit = sys.maxsize  # In bytes. Each GPU has its own limit as well.


def kernel(int kind, bint textured, bint contrast=False, tile=None):
    if kind > k.ACROSS_BACKWARD:
        return specialize("norm_window", PASS=kind, TEXTURED=textured, DOWN=DOWN)
    return specialize("norm_across", PASS=kind, TEXTURED=textured, CONTRAST=contrast, **tile._asdict())


def sample_kernels():
    """Returns kernels for every pass, with and without textures, and for every kind of window."""
    kernels, windows = set(), [(5, False), (50, False), (5, True)]
    for kind, textured, window in itertools.product(range(k.PASS_COUNT), (False, True), windows):
        contrast = not textured
        kernels.add(kernel(kind, textured, contrast, tile_for(kind, contrast, 96, *window)))
    return kernels


@functools.lru_cache
def tile_for(kind, contrast, channels, size, blocked):
    """Returns the tile.

    Wide blocks read whole lines, but several must fit a multiprocessor to overlap loads and sums.
    """
    chunk = min([chunk for chunk in CHUNK_SIZES if chunk >= channels], default=CHUNK_SIZES[-1])
    chunks, lanes = ceil_div(channels, chunk), 1
    for max_lanes, max_threads in ((8 if kind == k.ACROSS_BACKWARD else 32, MAX_THREADS), (128, MAX_THREADS // 2)):
        while lanes < max_lanes and 2 * lanes * chunks <= max_threads:
            lanes *= 2
    window = BLOCKED if blocked else SHORT if size < chunk else LONG
    registers = 64
    if kind == k.ACROSS_BACKWARD:  # With 64 it would spill, which costs more than lower occupancy does.
        registers = 128 if contrast else 80 if window == SHORT or lanes * chunks <= MAX_THREADS // 2 else 64
    return Tile(window, chunk, lanes, registers)


def within_map(x, m, denominators, y, layout, settings):
    run_pass(k.FORWARD, layout, settings.size, settings, (x, m, None, None), y, denominators)


def within_map_gradient(g, denominators, m, y, dx, layout, settings):
    """Writes the gradient to `dx`, and overwrites `y` with an intermediate term, as Toronto ConvNet does."""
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
    return not x.device.is_gpu or (channels <= CHUNK_SIZES[-1] * MAX_THREADS and x.length < channels << 31)


cdef gradient_in_two_passes(g, denominators, m, y, dx, layout, size_y, settings):
    g, denominators, m = [copy_if_overlapping(buffer, [y]) for buffer in (g, denominators, m)]
    run_pass(k.WINDOW_TERMS, layout, size_y, settings, (y, None, g, denominators), y)
    run_pass(k.BACKWARD, layout, size_y, settings, (y, m, g, denominators), dx)


cdef run_pass(int kind, layout, size_y, settings, tuple inputs, Buffer out, Buffer denominators=None):
    """Submits one pass. `inputs` are x, m, g and the known denominators, each of which may be None."""
    cdef Device device = out.device
    cdef LocalNorm op
    cdef Source* sources[4]
    if not out.length:
        return
    memset(&op, 0, sizeof(op))
    sources[:] = [&op.x, &op.m, &op.g, &op.known_denominators]
    outputs = [] if kind == k.WINDOW_TERMS else [out] if denominators is None else [out, denominators]
    safe = {buffer: copy_if_overlapping(buffer, outputs) for buffer in inputs if buffer is not None}
    textures = device.textures.over(list(safe.values()), texture_limit) if device.is_gpu else None
    for i, buffer in enumerate(inputs):
        if buffer is not None:
            sources[i].data = <float*>(<Buffer>safe[buffer]).pointer()
            sources[i].texture = textures[list(safe).index(buffer)].handle if textures else 0
    for texture in textures or ():
        keep_alive(device, texture)
    out.refresh()
    op.out = <float*>out.pointer()
    if denominators is not None:
        denominators.refresh()
        op.denominators = <float*>denominators.pointer()
    op.maps, op.height, op.width, op.run = layout
    # A larger window changes nothing.
    op.size_y, op.size_x = min(size_y, 2 * op.height), min(settings.size, 2 * op.width)
    op.add_scale, op.power, op.min_div = settings.add_scale, settings.power, settings.min_div
    if kind <= k.ACROSS_BACKWARD and op.power == 0:  # D^0 is 1, but the kernel would compute 0 * log(0).
        op.add_scale, op.min_div = 0, 1
    op.kind, op.blocked = kind, bool(settings.blocked)

    cdef Grid grid = Grid(ceil_div(op.maps * ceil_div(op.height, DOWN) * op.width * op.run, 256), 1, 256, 0)
    key = kind, bool(textures)
    if kind <= k.ACROSS_BACKWARD:
        contrast = inputs[1] is not inputs[0]
        _, chunk, lanes, _ = tile = tile_for(kind, contrast, op.width, op.size_x, op.blocked)
        grid.blocks_x, grid.threads = ceil_div(op.run, lanes), lanes * ceil_div(op.width, chunk)
        grid.shared_bytes = (grid.threads * (chunk + 1) + 2 * chunk * lanes) * sizeof(float)
        key += contrast, tile
    if key not in device.matrix_kernels:
        device.matrix_kernels[key] = device.function(kernel(*key)) if device.is_gpu else loops.LocalNormLoop()
    submit(device, device.matrix_kernels[key], &op, sizeof(op), grid)
    out.write_back()
    if denominators is not None:
        denominators.write_back()
