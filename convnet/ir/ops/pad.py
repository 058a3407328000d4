"""Defines the op that adds elements around and between channels, rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.ops.gather import Gather, per_axis, shape_from
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField


@dataclass(eq=False, kw_only=True)
class Pad(Gather):
    """Puts `interior` copies of `value` between neighbors, and then pads both ends as NumPy's pad does in `mode`."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()
    interior: Sequence[int] = ()
    mode: str = "CONSTANT"
    value: float = 0.0

    def describe(self) -> str:
        return f"pad {self.mode.lower()}"

    def _axes(self) -> list[tuple[int, ...]]:
        """Returns the extent of each axis, and its padding before, after and between."""
        widths = (per_axis(name, getattr(self, name), (0, 0, 0)) for name in ("before", "after", "interior"))
        return list(zip(self.x.shape.channels_first, *widths, strict=True))

    def output_shape(self) -> Shape:
        if np.min(self._axes()) < 0:
            raise ConvnetError("before, after and interior must be 0 or more; use a slice to remove elements.")
        return shape_from(*(before + size + (size - 1) * gap + after for size, before, after, gap in self._axes()))

    def indices(self) -> list[np.ndarray]:
        indices, mode = [], dict[str, Any](mode=self.mode.lower())
        for size, before, after, gap in self._axes():
            from_one = np.zeros(size + (size - 1) * gap, int)  # Counted from 1, so that np.pad's zeros become -1.
            from_one[:: gap + 1] = np.arange(1, size + 1)
            indices.append(np.pad(from_one, (before, after), **mode) - 1)
        return indices

    def fill(self) -> float:
        return self.value

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(-before / (gap + 1), 1 / (gap + 1), 1) for _, before, _, gap in self._axes()[1:]]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        sizes, before, after, gaps = np.array(self._axes()).T
        reflects_twice = self.mode == "REFLECT" and (np.maximum(before, after) >= sizes).any()
        if gaps.any() or reflects_twice or self.mode == "WRAP":  # The Pad of our opset cannot do these.
            return super().to_onnx(onnx, x)
        widths = np.array([0, *before, 0, *after])
        return onnx.add("Pad", onnx.image(x, self.x.shape), widths, self.value, mode=self.mode.lower())
