"""Defines pooling to a given size, whose windows may differ in length and may overlap."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.graph import Graph
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.ops.gather import Gather
from convnet.ir.ops.pool import Pool
from convnet.ir.ops.resampled import Resampled
from convnet.ir.ops.sides import per_side
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.ops.rearrange import Stacking
from cudamat.ops.resize import Resampling
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class AdaptivePool(Resampled):
    """Takes the mean or the maximum of PyTorch's windows. The first of several tied maxima gets the gradient."""

    size: Sequence[int] = ()
    maximum: bool = False

    def describe(self) -> str:
        return f"adaptive {'max' if self.maximum else 'average'}"

    def output_shape(self) -> Shape:
        return self.shape_with(*per_side("size", self.size, (1, 1)))

    def resampling(self, axis: int) -> Resampling:
        extent, size = self.x.shape[axis], self.y.shape[axis]
        bounds = np.arange(size + 1) * extent
        starts = bounds[:-1] // size
        lengths = (-(-bounds[1:] // size) - starts)[:, None]
        return Resampling(starts, (np.arange(lengths.max()) < lengths) / lengths, extent)

    def receptive_field(self) -> list[ReceptiveField]:
        strides = (self.x.shape[axis] / self.y.shape[axis] for axis in (0, 1))
        return [ReceptiveField(0, stride, stride) for stride in strides]

    def _as_pool(self) -> list[Op]:
        """Returns ops that end in a plain pool, or none for a mean over uneven windows."""
        rows, columns = map(self.resampling, (0, 1))
        graph, x, size, stride = Graph(), self.x, (rows.taps, columns.taps), (_stride_of(rows), _stride_of(columns))
        if not all(stride):
            if not self.maximum:
                return []
            # The windows are laid side by side. A short one repeats its last pixel, which changes no maximum.
            gather = Gather(rows=rows.sources.ravel().tolist(), columns=columns.sources.ravel().tolist())
            x, stride = graph.add(gather, x), size
        kind = Kind.FIRST_MAXIMUM if self.maximum else Kind.AVERAGE
        graph.add(Pool(window=Window(size, stride), stacking=Stacking(x.frames, 1), kind=kind), x, dtype=self.y.dtype)
        return graph.ops

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        if not (ops := self._as_pool()):
            return super().lower(tape, inputs)
        return functools.reduce(lambda buffers, op: op.lower(tape, buffers), ops, inputs)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        if not (ops := self._as_pool()):
            return super().to_onnx(onnx, x)
        return functools.reduce(lambda tensor, op: op.to_onnx(onnx, tensor), ops, x)


def _stride_of(table: Resampling) -> int:
    """Returns the distance between the windows if they are equally long and evenly spaced, or else 0."""
    steps = np.unique(np.diff(table.starts)) if table.size > 1 else [table.taps]
    return int(steps[0]) if len(steps) == 1 and table.weights.all() else 0
