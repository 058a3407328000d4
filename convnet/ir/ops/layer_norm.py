"""Defines layer normalization over the channels of each pixel, as in ConvNeXt and the vision transformer."""

import functools
import math
from dataclasses import dataclass
from enum import IntEnum

from convnet.ir.nodes import ImageNode
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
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
class LayerNorm(Op):
    """Gives each pixel's channels zero mean and unit variance, then multiplies by a weight and adds a bias."""

    epsilon: float
    rms: bool = False

    def describe(self) -> str:
        return "layer norm"

    def output_shape(self) -> Shape:
        if not 0 < self.epsilon < math.inf:
            raise ConvnetError(f"the epsilon of layer_norm is {self.epsilon:g}; it must be positive and finite.")
        return self.x.shape

    def declare_parameters(self) -> list[Parameter]:
        shape, ones = (1, 1, 1, self.x.shape.channels), Draw(is_normal=False, spread=0, center=1)
        return [Parameter("weight", shape, is_scale=True, is_float32=True, default_draw=ones), Parameter("bias", shape)]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        scale, shift = map(tape.store.value, self.parameters.values())
        statistics = tape.temporary((*x.shape[:3], STATISTICS), FLOAT32) if tape.training else None
        passes = Passes(x, scale, shift, statistics, self.epsilon)
        tape.add(node := ImageNode([x], y, passes.forward))
        node.outputs += [statistics] if statistics else []

        def backward(dy: Buffer) -> Buffer:
            dscale, dshift = map(tape.gradient_of, self.parameters.values())
            inputs, factor = [x, dy, statistics], self.gradient_scale / tape.batch_size
            tape.call(inputs, [dscale, dshift], lambda: passes.parameter_gradients(dy, dscale, dshift, factor))
            return tape.emit(inputs, tape.temporary(x.shape), functools.partial(passes.input_gradient, dy))

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Moves the channels last and back, because ONNX normalizes the trailing axes."""
        scale, shift = (onnx.shared(p, onnx.array(p).ravel()) for p in self.parameters.values())
        channels_last = onnx.add("Transpose", onnx.image(x, self.x.shape), perm=[0, 2, 3, 1])
        y = onnx.add("LayerNormalization", channels_last, scale, shift, axis=-1, epsilon=self.epsilon)
        return onnx.add("Transpose", y, perm=[0, 3, 1, 2])


class Pass(IntEnum):
    """Selects what the kernel or the loop computes."""

    FORWARD = 0
    INPUT_GRADIENT = 1
    PARAMETER_GRADIENTS = 2


@dataclass
class Passes:
    """Makes the launches of one layer norm. The forward pass fills `statistics`, if given, for the backward pass."""

    x: Buffer
    scale: Buffer
    shift: Buffer
    statistics: Buffer | None
    epsilon: float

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
        self, kind: Pass, dy: Buffer | None, out: Buffer, epilogue: Epilogue, shift_parts: Buffer | None = None
    ) -> Launch:
        x, pixels = self.x, pixels_of(self.x)
        buffers = [x, dy, self.scale, self.shift, self.statistics, shift_parts]
        constants: dict[str, Constant] = {"PASS": kind, "EPSILON": float(self.epsilon), "INPUT_PIXELS": pixels}
        constants["Gradient"] = (dy or x).dtype
        rows = None if kind is Pass.PARAMETER_GRADIENTS else Rows(pixels, x.pitch // vector_width(out, x))
        also_writes = [self.statistics if kind is Pass.FORWARD else shift_parts]
        return image_launch("layer_norm", buffers, out, epilogue, constants, rows, also_writes)
