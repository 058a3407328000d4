"""Defines layer normalization over the channels of each pixel, as in ConvNeXt and the vision transformer."""

import functools
from dataclasses import dataclass
from enum import IntEnum

from convnet.ir.nodes import ImageNode
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward
from convnet.ir.ops.affine_norm import AffineNorm
from convnet.ir.tape import Tape
from cudamat.ops.conv import bias_gradient
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import ceil_div, images, pixels_of, vector_width
from cudamat.ops.launching import Rows, image_launch
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.kernel import Constant
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

STATISTICS = 4  # The forward pass saves this many floats for each pixel.
# The parameters' gradients start as partial sums: enough to fill a GPU, and much smaller than the input.
MAX_PARTIAL_SUMS, MIN_PIXELS_PER_SUM = 1 << 19, 16


@dataclass(eq=False, kw_only=True)
class LayerNorm(AffineNorm):
    """Gives each pixel's channels zero mean and unit variance, then multiplies by a weight and adds a bias.

    With `rms`, it divides by their root mean square, and does not subtract the mean.
    """

    field_name = "layer_norm"

    rms: bool = False

    def describe(self) -> str:
        return "RMS norm" if self.rms else "layer norm"

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        scale, shift = map(tape.store.value, self.parameters.values())
        passes = Passes(Kind.RMS_NORM if self.rms else Kind.LAYER_NORM, x, self.epsilon, scale, shift)
        input_gradient = passes.add_to(tape, y)

        def backward(dy: Buffer) -> Buffer:
            dscale, dshift = map(tape.gradient_of, self.parameters.values())
            inputs, factor = [x, dy, passes.statistics], self.gradient_scale / tape.batch_size
            tape.call(inputs, [dscale, dshift], lambda: passes.parameter_gradients(dy, dscale, dshift, factor))
            return input_gradient(dy)

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.image(x, self.x.shape)
        if self.rms:
            mean_square = onnx.add("ReduceMean", onnx.add("Pow", x, 2.0), axes=[1])
            root = onnx.add("Sqrt", onnx.add("Add", mean_square, self.epsilon))
            return self.onnx_affine(onnx, onnx.add("Div", x, root))
        channels_last = onnx.add("Transpose", x, perm=[0, 2, 3, 1])  # ONNX normalizes the trailing axes.
        y = onnx.add("LayerNormalization", channels_last, *self.onnx_parameters(onnx), axis=-1, epsilon=self.epsilon)
        return onnx.add("Transpose", y, perm=[0, 3, 1, 2])


class Kind(IntEnum):
    """Selects what a pixel is divided by. The formulas are in `cudamat/kernels/norm/layer_norm.cu`."""

    LAYER_NORM = 0
    RMS_NORM = 1
    UNIT_NORM = 2


class Pass(IntEnum):
    """Selects what the kernel or the loop computes."""

    FORWARD = 0
    INPUT_GRADIENT = 1
    PARAMETER_GRADIENTS = 2


@dataclass
class Passes:
    """Makes the launches of one norm. The forward pass fills `statistics`, if given, for the backward pass."""

    kind: Kind
    x: Buffer
    epsilon: float
    scale: Buffer | None = None  # UNIT_NORM has no scale and no shift.
    shift: Buffer | None = None
    statistics: Buffer | None = None

    def add_to(self, tape: Tape, y: Buffer) -> Backward:
        """Adds the forward pass to the tape, and returns the backward pass of the input alone."""
        x = self.x
        tape.add(node := ImageNode([x], y, self.forward))
        if tape.training:
            self.statistics = tape.temporary((*x.shape[:3], STATISTICS), FLOAT32)
            node.outputs.append(self.statistics)
        return lambda dy: tape.emit(
            [x, dy, self.statistics], tape.temporary(x.shape), functools.partial(self.input_gradient, dy)
        )

    def forward(self, y: Buffer, epilogue: Epilogue) -> list[Launch]:
        return [self._launch(Pass.FORWARD, None, y, epilogue)]

    def input_gradient(self, dy: Buffer, dx: Buffer, epilogue: Epilogue) -> list[Launch]:
        return [self._launch(Pass.INPUT_GRADIENT, dy, dx, epilogue)]

    def parameter_gradients(self, dy: Buffer, dscale: Buffer, dshift: Buffer, factor: float) -> list[Launch]:
        """Overwrites `dscale` and `dshift` with `factor` times the gradients' sums over all pixels."""
        count = min(ceil_div(pixels_of(dy), MIN_PIXELS_PER_SUM), ceil_div(MAX_PARTIAL_SUMS, dy.pitch))
        scale_parts, shift_parts = (images(dy.device, (count, 1, 1, dy.shape[3]), FLOAT32) for _ in range(2))
        return [
            self._launch(Pass.PARAMETER_GRADIENTS, dy, scale_parts, PLAIN, shift_parts),
            *bias_gradient(scale_parts, dscale, Epilogue(scale=factor)),
            *bias_gradient(shift_parts, dshift, Epilogue(scale=factor)),
        ]

    def _launch(
        self, which: Pass, dy: Buffer | None, out: Buffer, epilogue: Epilogue, shift_parts: Buffer | None = None
    ) -> Launch:
        x, pixels = self.x, pixels_of(self.x)
        buffers = [x, dy, self.scale, self.shift, self.statistics, shift_parts]
        constants: dict[str, Constant] = {"PASS": which, "EPSILON": float(self.epsilon), "INPUT_PIXELS": pixels}
        constants |= {"KIND": self.kind, "Gradient": (dy or x).dtype}
        rows = None if which is Pass.PARAMETER_GRADIENTS else Rows(pixels, x.pitch // vector_width(out, x))
        also_writes = [self.statistics if which is Pass.FORWARD else shift_parts]
        return image_launch("layer_norm", buffers, out, epilogue, constants, rows, also_writes)
