"""Computes a convolution and its gradients as GEMMs on im2col patches, gathered for a band of windows at a time.

In Toronto ConvNet's layout the GEMMs need no transposes. Sizes are run-time arguments, so a new shape needs no compile.
Large convolutions on Hopper go to `nhwc.py` instead.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cudamat.images import nhwc
from cudamat.images.descriptions import ConvDesc, input_channels, output_channels
from cudamat.images.geometry import expect_shape4d, geometry_of
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import blank, buffer_of, buffers_of, run
from cudamat.ops import routines
from cudamat.ops.conv_gemm import Mode
from cudamat.ops.images import ceil_div
from cudamat.ops.matrices import Submatrix, batched_gemm, copy_if_overlapping
from cudamat.runtime.memory import Buffer

GPU_PATCH_VALUES, CPU_PATCH_VALUES = 1 << 26, 1 << 21  # The limit per band, unless one row of windows has more.


class Band(NamedTuple):
    frame: int
    first_row: int
    rows: int
    first_channel: int
    channels: int


class Convolution:
    """Runs the passes of a convolution, after checking its operands. `local` gives each window its own filters."""

    def __init__(
        self, images: CUDAMatrix, outputs: CUDAMatrix, desc: ConvDesc, has_time: bool = False, local: bool = False
    ) -> None:
        if desc.num_groups > 1:
            error = errors.generate_exception(errors.UNSUPPORTED)
            error.add_note("For groups, make a call for each, with its ranges of input and output channels.")
            raise error
        self.images, self.outputs, self.local = images, outputs, local
        self.geometry = g = geometry_of(images, outputs, desc, desc.num_output_channels, has_time)
        self.inputs, self.filters, self.maps = (
            input_channels(desc),
            output_channels(desc),
            int(desc.num_output_channels),
        )
        for chosen, count in ((self.inputs, g.channels), (self.filters, self.maps)):
            if not 0 <= chosen.start < chosen.stop <= count:
                raise errors.dimension_error(f"Channels [{chosen.start}, {chosen.stop}) are not among {count}.")
        self.taps = g.x.kernel * g.y.kernel * g.t.kernel * len(self.inputs)
        self.windows, self.filter_values = g.x.count * g.y.count, len(self.filters) * self.taps
        if self.taps * g.x.count >> 31:
            raise errors.dimension_error(f"One row of windows may have 2^31 taps, and has {self.taps * g.x.count:,}.")

    def tile_count(self, tile: tuple[int, int]) -> int:
        """Returns the number of tiles of (across, down) windows, counting partial tiles at the edges."""
        return ceil_div(self.geometry.x.count, tile[0]) * ceil_div(self.geometry.y.count, tile[1])

    def expect_filters(self, filters: CUDAMatrix, sets: int | None = None) -> None:
        g, sets = self.geometry, sets or (self.windows if self.local else 1)
        depth = len(self.inputs) * g.t.kernel * sets
        expect_shape4d("filters", filters, (len(self.filters), g.x.kernel, g.y.kernel, depth))

    def forward(self, filters: CUDAMatrix, beta: float) -> None:
        self.expect_filters(filters)
        out, images, weights = _separated(self.outputs, self.images, filters)
        if self._try_tensor_cores(Mode.FORWARD, images, weights, out, beta):
            return
        for band, patches in self._bands(images):
            rows, count = self._split(band)
            left, right = self._patches(patches, band), self._filters(weights, band)._replace(transposed=True)
            batched_gemm(left, right, self._outputs(out, band), (rows, len(self.filters), self.taps), 1, beta, count)

    def input_gradient(self, filters: CUDAMatrix, beta: float) -> None:
        self.expect_filters(filters)
        g = self.geometry
        out, gradients, weights = _separated(self.images, self.outputs, filters)
        if self._try_tensor_cores(Mode.INPUT_GRADIENT, out, weights, gradients, beta):
            return
        scale(self.images, beta)
        for band, patches in self._bands(None):
            rows, count = self._split(band)
            left, right = self._outputs(gradients, band), self._filters(weights, band)
            batched_gemm(left, right, self._patches(patches, band), (rows, self.taps, len(self.filters)), 1, 0, count)
            start = band.first_row * g.y.stride - g.y.padding
            top, bottom = max(start, 0), min(start + (band.rows - 1) * g.y.stride + g.y.kernel, g.y.size)
            shape = g.samples, g.x.size * max(bottom - top, 0) * band.channels * g.t.kernel
            routines.run("col2im", shape, patches, out, g.words, band, top, bottom - top, cost=g.x.kernel)

    def filter_gradient(
        self, target: CUDAMatrix, beta: float, alpha: float = 1.0, tile: tuple[int, int] | None = None
    ) -> None:
        """Writes the filters' gradient: one per `tile` of (across, down) windows if given, or per window if local."""
        g, tile = self.geometry, (1, 1) if self.local else tile
        self.expect_filters(target, tile and self.tile_count(tile))
        out, images, gradients = _separated(target, self.images, self.outputs)
        if not tile and self._try_tensor_cores(Mode.WEIGHT_GRADIENT, images, out, gradients, beta, alpha):
            return
        if not g.samples:
            return scale(target, beta)
        for band, patches in self._bands(images):
            left = self._outputs(gradients, band)._replace(transposed=True)
            right = self._patches(patches, band)
            for first, windows, count, destination, is_first in self._pieces(band, tile):
                offset, step = first * g.samples, windows * g.samples
                a, b = (part._replace(start=part.start + offset, step=step) for part in (left, right))
                result = Submatrix(out, destination * self.filter_values, len(self.filters), self.filter_values)
                sizes = len(self.filters), self.taps, step
                batched_gemm(a, b, result, sizes, alpha, beta if is_first else 1, count)

    def tap_products(self) -> CUDAMatrix:
        """Returns a column per tap, which sums to the dot product of its pixels and the same channel's outputs."""
        g = self.geometry
        if len(self.inputs) != len(self.filters):
            raise errors.dimension_error(f"{len(self.inputs)} input channels cannot pair with {len(self.filters)}.")
        parts = blank(self.images, (g.y.count * len(self.inputs), g.x.kernel * g.y.kernel))
        start, gradients = self.filters.start * self.windows * g.samples, buffer_of(self.outputs)
        hidden, band = gradients.view((gradients.length - start,), None, start), self._band(0, 0, g.y.count)
        run(
            "tap_products",
            (g.samples, math.prod(parts.shape)),
            self.images,
            hidden,
            parts,
            g.words,
            band,
            cost=g.x.count,
        )
        return parts

    def _try_tensor_cores(
        self, mode: Mode, images: Buffer, filters: Buffer, outputs: Buffer, beta: float, alpha: float = 1.0
    ) -> bool:
        """Runs a pass on tensor cores and returns True, if that is faster."""
        g = self.geometry
        if self.local or not nhwc.is_worth_copying(images.device, g, g.samples * self.windows * self.filter_values):
            return False
        job = nhwc.NhwcConvolution.of(mode, g, len(self.inputs), len(self.filters))
        if not job.fits(images.device):
            return False
        if mode is Mode.INPUT_GRADIENT and (len(self.inputs) < g.channels or not job.operands[0].is_copied_whole):
            scale(self.images, beta)  # The scale applies to the values that no window reads too.
            beta = 1
        pixels, windows = g.samples * g.x.size * g.y.size, g.samples * self.windows
        images = images.view((len(self.inputs) * pixels,), None, self.inputs.start * pixels)
        outputs = outputs.view((len(self.filters) * windows,), None, self.filters.start * windows)
        job.run((images, filters, outputs), alpha, beta)
        return True

    def _band(self, frame: int, first_row: int, rows: int) -> Band:
        return Band(frame, first_row, rows, self.inputs.start, len(self.inputs))

    def _bands(self, images: Buffer | None) -> Iterator[tuple[Band, Buffer]]:
        """Yields each band and the buffer for its patches, which are gathered if `images` are given."""
        g, is_gpu = self.geometry, buffer_of(self.images).device.is_gpu
        row_values = max(g.samples, 1) * g.x.count * self.taps
        max_rows = max((GPU_PATCH_VALUES if is_gpu else CPU_PATCH_VALUES) // row_values, 1)
        rows = ceil_div(g.y.count, ceil_div(g.y.count, max_rows))
        patches = buffer_of(blank(self.images, (row_values, rows)))
        for frame in range(g.t.count):
            for first_row in range(0, g.y.count, rows):
                band = self._band(frame, first_row, min(rows, g.y.count - first_row))
                if images is not None:
                    shape = g.samples, g.x.count * band.rows * self.taps
                    routines.run("im2col", shape, images, patches, g.words, band, cost=1)
                yield band, patches

    def _split(self, band: Band) -> tuple[int, int]:
        """Returns the rows in each of a band's GEMMs, and the number of GEMMs."""
        windows, samples = band.rows * self.geometry.x.count, self.geometry.samples
        return (samples, windows) if self.local else (samples * windows, 1)

    def _pieces(self, band: Band, tile: tuple[int, int] | None) -> Iterator[tuple[int, int, int, int, bool]]:
        """Yields batches of equally long runs of a band's windows. Consecutive runs belong to consecutive tiles.

        Each item is the first window, the windows per run, the number of runs, the first tile, and whether the runs are
        the first of their tiles.
        """
        width = self.geometry.x.count
        if tile is None:
            yield 0, band.rows * width, 1, 0, band.frame == band.first_row == 0
        elif tile == (1, 1):
            yield 0, 1, band.rows * width, band.first_row * width, True
        else:
            whole, rest = divmod(width, tile[0])
            for row in range(band.rows):
                tile_row, within = divmod(band.first_row + row, tile[1])
                first_tile = tile_row * (whole + bool(rest))
                yield row * width, tile[0], whole, first_tile, within == 0
                yield row * width + whole * tile[0], rest, 1, first_tile + whole, within == 0

    def _patches(self, buffer: Buffer, band: Band) -> Submatrix:
        g = self.geometry
        return Submatrix(buffer, 0, g.samples * g.x.count * band.rows, g.samples)

    def _outputs(self, buffer: Buffer, band: Band) -> Submatrix:
        g, first_map = self.geometry, band.frame * self.maps + self.filters.start
        start = g.samples * (first_map * self.windows + band.first_row * g.x.count)
        return Submatrix(buffer, start, g.samples * self.windows, g.samples)

    def _filters(self, buffer: Buffer, band: Band) -> Submatrix:
        first_window = band.first_row * self.geometry.x.count if self.local else 0
        return Submatrix(buffer, first_window * self.filter_values, len(self.filters), self.filter_values)


def scale(matrix: CUDAMatrix, beta: float) -> None:
    if beta == 0:
        matrix.assign(0)
    elif beta != 1:
        matrix.mult(beta)


def _separated(target: CUDAMatrix, *inputs: CUDAMatrix) -> list[Buffer]:
    out, *buffers = buffers_of(target, *inputs)
    return [out, *(copy_if_overlapping(buffer, [out]) for buffer in buffers)]
