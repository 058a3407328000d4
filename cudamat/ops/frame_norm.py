"""Implements the norms whose statistics span a frame's pixels: group norm and global response norm.

Each pass sums every channel of every frame, turns those sums into a table of coefficients, and applies the table. So
only the table's small kernel knows the kind of norm and its groups. The formulas are in `kernels/norm/frame_norm.h`.
"""

from enum import IntEnum

from cudamat.ops.conv import bias_gradient
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, block_shape, ceil_div, check_images, images, vector_width
from cudamat.ops.launching import Rows, image_launch
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

TABLE_ROWS = 4
PIXELS_PER_THREAD = 4  # A thread that applies the table uses its coefficients for this many pixels.
# A thread sums this many pixels: enough to repay the reduction after it, and few enough for the accuracy of float32.
MIN_SUMMED_PIXELS, MAX_SUMMED_PIXELS = 8, 256
ENOUGH_BLOCKS = 1024  # Frames are split until their sums have this many blocks, which fill a GPU.


class Kind(IntEnum):
    GROUP_NORM = 0
    GLOBAL_RESPONSE_NORM = 1


class Passes:
    """Makes the launches of one norm, and holds the temporaries that pass between them."""

    def __init__(self, kind: Kind, x: Buffer, groups: int, epsilon: float, scale: Buffer, shift: Buffer) -> None:
        check_images("frame norm", x)
        self.kind, self.x, self.groups, self.epsilon, self.scale, self.shift = kind, x, groups, epsilon, scale, shift
        self.frames, self.pixels = x.shape[0], x.shape[1] * x.shape[2]
        self.sums, self.gradient_table = self._new_sums(), self._new_table(TABLE_ROWS)
        self.parts = [self._new_table(1), self._new_table(1)]  # Each frame's gradients of the scale and the shift.

    def measure(self) -> list[Launch]:
        """Overwrites `sums`, which both passes read."""
        return self._sum(None, self.sums)

    def forward(self, y: Buffer, epilogue: Epilogue) -> list[Launch]:
        table = self._new_table(TABLE_ROWS)
        return [self._tabulate(None, table), self._apply(None, table, y, epilogue)]

    def measure_gradient(self, dy: Buffer) -> list[Launch]:
        """Overwrites `gradient_table` and `parts`."""
        gradient_sums = self._new_sums()
        return [*self._sum(dy, gradient_sums), self._tabulate(gradient_sums, self.gradient_table)]

    def input_gradient(self, dy: Buffer, dx: Buffer, epilogue: Epilogue) -> list[Launch]:
        return [self._apply(dy, self.gradient_table, dx, epilogue)]

    def parameter_gradients(self, dscale: Buffer, dshift: Buffer, factor: float) -> list[Launch]:
        """Overwrites `dscale` and `dshift` with `factor` times the gradients' sums over all frames."""
        (scale_parts, shift_parts), scaled = self.parts, Epilogue(scale=factor)
        return [*bias_gradient(scale_parts, dscale, scaled), *bias_gradient(shift_parts, dshift, scaled)]

    def _new_sums(self, splits: int = 1) -> Buffer:
        return images(self.x.device, (splits, self.frames, 1, 2 * self.x.pitch), FLOAT32)

    def _new_table(self, rows: int) -> Buffer:
        return images(self.x.device, (self.frames, rows, 1, self.x.shape[3]), FLOAT32)

    def _constants(self, backward: bool) -> dict[str, Constant]:
        return {"FRAMES": self.frames, "FRAME_PIXELS": self.pixels, "BACKWARD": backward}

    def _sum(self, dy: Buffer | None, sums: Buffer) -> list[Launch]:
        """Sums parts of each frame, so that a small batch has enough parallelism, and then adds the parts in order."""
        x, vector = self.x, vector_width(self.x, dy or self.x)
        constants = {"KIND": self.kind, **self._constants(dy is not None)}
        launch: Launch
        if x.device.is_gpu:
            max_down = min(ceil_div(self.pixels, MIN_SUMMED_PIXELS), 16)  # A small frame gets wide blocks.
            across, down, columns = block_shape(x.pitch // vector, THREADS // max_down)
            fewest, most = (ceil_div(self.pixels, down * each) for each in (MAX_SUMMED_PIXELS, MIN_SUMMED_PIXELS))
            splits = min(max(ceil_div(ENOUGH_BLOCKS, self.frames * columns), fewest), most)
            parts = self._new_sums(splits) if splits > 1 else sums
            constants |= {"SPLITS": splits, "ACROSS": across, "DOWN": down, "V": vector, "PITCH": x.pitch}
            kernel = specialize("frame_norm_sums", In=x.dtype, Gradient=(dy or x).dtype, **constants)
            launch = KernelLaunch(kernel, (splits * self.frames, columns), across * down, (x, dy, parts), [parts])
        else:
            splits = ceil_div(self.pixels, MAX_SUMMED_PIXELS)
            parts = self._new_sums(splits) if splits > 1 else sums
            launch = image_launch("frame_norm_sums", [x, dy], parts, PLAIN, constants)
        return [launch, *(bias_gradient(parts, sums) if splits > 1 else [])]

    def _tabulate(self, gradient_sums: Buffer | None, table: Buffer) -> Launch:
        parts = self.parts if gradient_sums else [None, None]
        buffers = [self.x, self.sums, gradient_sums, self.scale, self.shift, *parts]
        constants = self._constants(gradient_sums is not None)
        constants |= {"KIND": self.kind, "GROUPS": self.groups, "EPSILON": float(self.epsilon)}
        rows = Rows(self.frames * self.groups, self.x.shape[3] // self.groups)
        return image_launch("frame_norm_table", buffers, table, PLAIN, constants, rows, parts)

    def _apply(self, dy: Buffer | None, table: Buffer, out: Buffer, epilogue: Epilogue) -> Launch:
        x, slots = self.x, ceil_div(self.pixels, PIXELS_PER_THREAD)
        constants = {"SLOTS": slots, "Gradient": (dy or x).dtype, **self._constants(dy is not None)}
        threads = Rows(self.frames * slots * x.pitch // vector_width(out, x), 1)
        return image_launch("frame_norm", [x, dy, table], out, epilogue, constants, threads)
