"""Defines the op that picks channels, rows and columns by their indices. Slice and Pad are special forms of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.rearrange import gather, gather_backward
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Gather(Op):
    """Keeps the listed indices of each axis, or the whole axis if none are listed."""

    channels: Sequence[int] = ()
    rows: Sequence[int] = ()
    columns: Sequence[int] = ()

    def describe(self) -> str:
        return "gather"

    def indices(self) -> Sequence[Sequence[int] | np.ndarray]:
        """Returns the input's index for each channel, row and column of the output, or -1 where there is none."""
        listed = self.channels, self.rows, self.columns
        return [own or range(extent) for own, extent in zip(listed, self.x.shape.channels_first, strict=True)]

    @property
    def picks_fixed_pixels(self) -> bool:
        return bool(self.rows or self.columns)

    def fill(self) -> float:
        """Returns the value that the index -1 gives."""
        return 0.0

    def output_shape(self) -> Shape:
        for own, extent in zip((self.channels, self.rows, self.columns), self.x.shape.channels_first, strict=True):
            if outside := [index for index in own if not 0 <= index < extent]:
                raise ConvnetError(f"the index {outside[0]} lies outside its {self.x.shape} source; correct it.")
        return shape_from(*map(len, self.indices()))

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        indices = [np.asarray(own) for own in self.indices()]
        tape.emit([x], y, lambda out, epilogue: gather(x, out, indices, epilogue, self.fill()))
        return lambda dy: tape.emit(
            [dy], tape.temporary(x.shape), lambda out, epilogue: gather_backward(dy, out, indices, epilogue)
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.image(x, self.x.shape)
        for axis, (own, extent) in enumerate(zip(self.indices(), self.x.shape.channels_first, strict=True), 1):
            if np.min(own) < 0:  # In ONNX, -1 picks the last element, so the fill is appended.
                x = onnx.add("Pad", x, np.eye(8, dtype=int)[4 + axis], self.fill())
            if not np.array_equal(own, range(extent)):
                x = onnx.add("Gather", x, np.asarray(own), axis=axis)
        return x


def shape_from(channels: int, height: int, width: int) -> Shape:
    return Shape(height, width, channels)


def per_axis(name: str, values: Sequence[int], default: Sequence[int]) -> Sequence[int]:
    """Returns an attribute that has a number for each axis, or `default` if it is empty."""
    if len(values) not in (0, 3):
        raise ConvnetError(f"{name} is {list(values)}; give three numbers, for the channels, the height and the width.")
    return values or default
