"""Defines the op that permutes the axes of a frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward
from convnet.ir.ops.reshape import Reshape
from convnet.ir.tape import Tape
from convnet.support.errors import ConvnetError
from cudamat.ops.rearrange import permute
from cudamat.runtime.memory import Buffer

MAX_AXES = 31  # NumPy 1 allows 32, and a frame is too small to have more that are longer than 1.


@dataclass(eq=False, kw_only=True)
class Transpose(Reshape):
    """Reshapes a frame to `source_shape`, permutes those axes, and reshapes the result to `shape`, in one pass."""

    perm: Sequence[int]
    source_shape: Sequence[int] = ()

    def describe(self) -> str:
        return f"transpose {','.join(map(str, self.perm))}"

    @property
    def _sizes(self) -> Sequence[int]:
        return self.source_shape or self.x.shape.channels_first

    def default_shape(self) -> Sequence[int]:
        sizes = self._sizes
        if min(sizes) < 1 or len(sizes) > MAX_AXES or math.prod(sizes) != self.x.shape.size:
            raise ConvnetError(f"source_shape {list(sizes)} does not fit its {self.x.shape} source; correct it.")
        if sorted(self.perm) != list(range(len(sizes))):
            raise ConvnetError(f"perm is {list(self.perm)}; it must list each axis from 0 to {len(sizes) - 1} once.")
        return [sizes[axis] for axis in self.perm] if len(sizes) == 3 else self.x.shape.channels_first

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        permuted, inverse = [self._sizes[axis] for axis in self.perm], np.argsort(self.perm).tolist()
        tape.emit([x], y, lambda out, epilogue: permute(x, out, self._sizes, self.perm, epilogue))
        return lambda dy: tape.emit(
            [dy], tape.temporary(x.shape), lambda out, epilogue: permute(dy, out, permuted, inverse, epilogue)
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.add("Transpose", onnx.reshape(x, *self._sizes), perm=[0, *(axis + 1 for axis in self.perm)])
        return super().to_onnx(onnx, x)
