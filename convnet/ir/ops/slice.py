"""Defines the op that takes evenly spaced channels, rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.ops.concat import take_channels
from convnet.ir.ops.gather import Gather, per_axis
from convnet.ir.tape import Tape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Slice(Gather):
    """Takes `size` elements of each axis from `start` on, `step` apart. A size of 0 takes as many as there are."""

    start: Sequence[int] = ()
    size: Sequence[int] = ()
    step: Sequence[int] = ()

    def describe(self) -> str:
        return "slice " + ", ".join(
            f"{own[0]} to {own[-1]}" + f" by {own.step}" * (own.step != 1) for own in self.indices()
        )

    def indices(self) -> list[range]:
        starts, sizes = per_axis("start", self.start, (0, 0, 0)), per_axis("size", self.size, (0, 0, 0))
        steps, ranges = per_axis("step", self.step, (1, 1, 1)), []
        for start, size, step, extent in zip(starts, sizes, steps, self.x.shape.channels_first, strict=True):
            if not step or not 0 <= start < extent or not 0 <= size <= len(rest := range(extent)[start::step]):
                raise ConvnetError(
                    f"start {start}, size {size} and step {step} do not fit an axis of {extent} in its "
                    f"{self.x.shape} source; correct them."
                )
            ranges.append(rest[: size or None])
        return ranges

    @property
    def picks_fixed_pixels(self) -> bool:
        """Returns False only for subsampling, which keeps one phase of a step from end to end."""
        return any(self.size[1:]) or any(own.start >= own.step for own in self.indices()[1:])

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(own.start, own.step, 1) for own in self.indices()[1:]]

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        channels, *pixels = self.indices()
        if channels.step == 1 and pixels == [*map(range, self.x.shape[:2])] and self.x.dtype is self.y.dtype:
            return [take_channels(tape, inputs[0], channels)]  # It needs no table of indices.
        return super().lower(tape, inputs)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        # ONNX counts a negative end from the back, so a backward slice through element 0 must end far below it.
        bounds = [(own.start, own.stop if own.stop >= 0 else -(2**62), own.step) for own in self.indices()]
        starts, ends, steps = np.array(bounds).T
        return onnx.add("Slice", onnx.image(x, self.x.shape), starts, ends, np.array([1, 2, 3]), steps)
