"""Defines stochastic depth (Huang et al., 2016), which drops a residual branch for whole samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.broadcasting import emit_terms
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.ops.identity import cast
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.broadcast import Term, broadcast
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class StochasticDepth(Op):
    """In training, multiplies each sample by a factor: the result of dropout on a single 1."""

    is_sum_at_inference = True

    probability: float = 0.0

    def describe(self) -> str:
        return f"stochastic depth {self.probability:g}"

    def output_shape(self) -> Shape:
        if not 0 <= self.probability < 1:
            raise ConvnetError(
                f"the probability of stochastic_depth is {self.probability:g}; it must be at least 0, and below 1."
            )
        return self.x.shape

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        (x,), dtype = inputs, tape.dtype_of(self.y)
        if not (tape.training and self.probability):  # Only a copy can stop the gradient.
            return [tape.pointwise(x, dtype=dtype) if self.frozen and tape.training else cast(tape, x, dtype)]
        factors = self._draw_factors(tape)
        y = emit_terms(tape, Term.MULTIPLY, [x, factors], tape.buffer_for(self.y))
        tape.record(x, y, lambda dy: emit_terms(tape, Term.MULTIPLY, [dy, factors], tape.temporary(x.shape)))
        return [y]

    def _draw_factors(self, tape: Tape) -> Buffer:
        """Returns a factor for each frame. Those of one sample are equal."""
        device, samples, frames = tape.store.device, tape.batch_size, self.x.frames
        ones = device.array(np.ones((samples, 1, 1, 1)), FLOAT32, pitch_of(device, 1))
        dropout = tape.dropout(self.probability, "stochastic depth", self.name)
        drawn = tape.pointwise(ones, Epilogue(dropout=dropout))
        if frames == 1:
            return drawn
        factors = tape.temporary((samples * frames, 1, 1, 1), FLOAT32)
        by_sample = factors.view((samples, frames, 1, 1), factors.pitch)
        return tape.call([drawn], [factors], lambda: broadcast(Term.COPY, [drawn], by_sample))

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return x
