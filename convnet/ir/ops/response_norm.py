"""Defines local response normalization across channels."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from cudamat.ops import norm
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class ResponseNorm(Op):
    settings: norm.ResponseNorm

    def describe(self) -> str:
        return f"response norm {self.settings.size}"

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        tape.emit([x], y, lambda out, epilogue: norm.forward(x, out, self.settings, epilogue))
        return lambda dy: tape.emit(
            [x, dy], tape.temporary(x.shape), lambda out, epilogue: norm.backward(x, dy, out, self.settings, epilogue)
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Uses LRN where it fits. LRN has no blocks, centers even windows otherwise, and needs positive constants."""
        x, (size, scale, power, is_blocked) = onnx.image(x, self.x.shape), self.settings
        if size % 2 and not is_blocked and min(scale, power) > 0:
            return onnx.add("LRN", x, size=size, alpha=scale * size, beta=power, bias=1.0)
        channels = np.arange(self.x.shape.channels)
        starts = (channels // size * size if is_blocked else channels - size // 2)[:, None]
        neighbors = (starts <= channels) & (channels < starts + size)
        base = onnx.add("Conv", onnx.add("Mul", x, x), scale * neighbors[..., None, None], np.ones(len(channels)))
        return onnx.add("Mul", x, onnx.add("Pow", base, -power))
