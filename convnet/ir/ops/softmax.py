"""Defines the softmax and its logarithm."""

import functools
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from cudamat.ops import losses
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import pixels_of, vector_width
from cudamat.ops.launching import Rows, image_launch
from cudamat.runtime.kernel import Constant
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

ONNX_AXES = {"CHANNELS": 1, "HEIGHT": 2, "WIDTH": 3}
MAX_FLOAT = float(np.finfo(np.float32).max)


@dataclass(eq=False, kw_only=True)
class Softmax(Op):
    """Normalizes each frame along one of `ONNX_AXES`, or over "ALL" of its values.

    Without an `axis` it is a layer's activation. That spans all values too, but is computed by the loss's kernel, so
    that it gives the very probabilities that the loss scores.
    """

    axis: str | None = None
    log: bool = False

    def describe(self) -> str:
        name = "log softmax" if self.log else "softmax"
        return f"{name} over {self.axis.lower()}" if self.axis in ONNX_AXES else name

    def receptive_field(self) -> list[ReceptiveField]:
        return [
            ReceptiveField(0, 0, extent) if self.axis in (axis, "ALL", None) else ReceptiveField()
            for axis, extent in zip(("HEIGHT", "WIDTH"), self.x.shape[:2], strict=True)
        ]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        if self.axis:
            tape.emit([x], y, functools.partial(self.launches, x, None))
        else:
            tape.call([x], [y], lambda: losses.softmax(x, y))
        saved = x if self.log else y
        return lambda dy: tape.emit([saved, dy], tape.temporary(x.shape), functools.partial(self.launches, saved, dy))

    def launches(self, x: Buffer, dy: Buffer | None, out: Buffer, epilogue: Epilogue) -> list[Launch]:
        """Returns the launches of the forward pass or, given `dy`, of the backward pass.

        The backward pass takes the softmax as `x` or, with `log`, the input.
        """
        _, height, width, _ = x.shape
        lines = {"CHANNELS": (1, 1), "HEIGHT": (height, width), "WIDTH": (width, 1)}
        length, stride = lines.get(self.axis or "ALL", (height * width, 1))  # Both count pixels.
        across_channels = self.axis not in ("HEIGHT", "WIDTH")
        count, vectors = pixels_of(x) // length, x.pitch // vector_width(out, x)
        rows = Rows(count, length * vectors) if across_channels else Rows(count * vectors, length)
        constants: dict[str, Constant] = {"LENGTH": length, "STRIDE": stride, "ACROSS_CHANNELS": across_channels}
        constants |= {"BACKWARD": dy is not None, "IS_LOG": self.log, "Gradient": (dy or x).dtype}
        return [image_launch("softmax", [x, dy], out, epilogue, constants, rows)]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        operator = "LogSoftmax" if self.log else "Softmax"
        if self.axis:  # The kernel takes an infinity as the largest float, where ONNX's Softmax gives NaN.
            x = onnx.add("Clip", x, -MAX_FLOAT, MAX_FLOAT)
        if self.axis in ONNX_AXES:
            return onnx.add(operator, onnx.image(x, self.x.shape), axis=ONNX_AXES[self.axis])
        y = onnx.add(operator, onnx.flat(x), axis=1)
        return y if self.y.shape[:2] == (1, 1) else onnx.image(y, self.y.shape)
