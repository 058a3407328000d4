"""Defines the reductions of a frame along any of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.broadcasting import emit_terms, sum_over_pixels
from convnet.ir.nodes import Pointwise
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.broadcast import Combine, Term
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer

ONNX_OPERATORS = {"MEAN": "ReduceMean", "MAXIMUM": "ReduceMax", "MINIMUM": "ReduceMin", "L2_NORM": "ReduceL2"}


@dataclass(eq=False, kw_only=True)
class Reduce(Op):
    """Leaves one element along each axis that is set. Where L2_NORM or STD is 0, so is its gradient."""

    function: str = "MEAN"
    over_channels: bool = False
    over_height: bool = False
    over_width: bool = False

    @property
    def axes(self) -> dict[str, int]:
        """Returns ONNX's number for each reduced axis, by its name."""
        names = enumerate(("channels", "height", "width"), 1)
        return {name: number for number, name in names if getattr(self, f"over_{name}")}

    @property
    def non_finite(self) -> NonFinite:
        return NonFinite.KEEPS_SIGN if self.function in ("MEAN", "SUM") else NonFinite.HIDES

    def describe(self) -> str:
        return f"{self.function.lower().replace('_', ' ')} over {', '.join(self.axes)}"

    def output_shape(self) -> Shape:
        if not self.axes:
            raise ConvnetError("reduce has no axis; set any of over_channels, over_height and over_width.")
        return self.x.shape._replace(**dict.fromkeys(self.axes, 1))

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 1, self.x.shape[axis] // self.y.shape[axis]) for axis in (0, 1)]

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        if self.function not in ("MEAN", "SUM") or list(self.axes) != ["height", "width"]:
            return super().lower(tape, inputs)
        scale = self.y.shape.size / self.x.shape.size if self.function == "MEAN" else 1.0
        sum_over_pixels(tape, inputs[0], y := tape.buffer_for(self.y), scale)
        return [y]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        is_mean = self.function in ("MEAN", "STD")
        scaling = Epilogue(self.y.shape.size / self.x.shape.size) if is_mean else PLAIN

        def small(term: Term, *operands: Buffer, epilogue: Epilogue = PLAIN) -> Buffer:
            return emit_terms(tape, term, operands, tape.temporary(y.shape, FLOAT32), epilogue)

        def spread(term: Term, *operands: Buffer) -> Buffer:
            return emit_terms(tape, term, operands, tape.temporary(x.shape), scaling)

        if self.function in ("MEAN", "SUM"):
            emit_terms(tape, Term.COPY, [x], y, scaling)
            return lambda dy: spread(Term.COPY, dy)

        # The backward pass needs the result before it is rounded to 16 bits.
        result = tape.temporary(y.shape, FLOAT32) if tape.training and y.dtype is not FLOAT32 else y
        root = scaling._replace(activation=Activation.SQRT)
        if self.function == "STD":  # The offset corrects the mean's rounding, so that a large mean costs no accuracy.
            mean = small(Term.COPY, x, epilogue=scaling)
            offset = small(Term.SUBTRACT, x, mean, epilogue=scaling)
            emit_terms(tape, Term.SQUARED_DEVIATION, [x, mean, offset], result, root)
        elif self.function == "L2_NORM":
            emit_terms(tape, Term.MULTIPLY, [x, x], result, root)
        else:
            emit_terms(tape, Term.COPY, [x], result, combine=Combine[self.function])
        if result is not y:
            tape.add(Pointwise(result, y, PLAIN))

        def backward(dy: Buffer) -> Buffer:
            if self.function == "STD":
                return spread(Term.SCALED_DEVIATION, x, mean, offset, small(Term.DIVIDE_OR_ZERO, dy, result))
            if self.function == "L2_NORM":
                return spread(Term.MULTIPLY, x, small(Term.DIVIDE_OR_ZERO, dy, result))
            return spread(Term.WHERE_EQUAL, x, result, small(Term.DIVIDE, dy, small(Term.EQUAL, x, result)))

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x, axes = onnx.image(x, self.x.shape), list(self.axes.values())
        if self.function == "SUM":
            return onnx.add("ReduceSum", x, np.array(axes))
        if self.function == "STD":
            deviation = onnx.add("Sub", x, onnx.add("ReduceMean", x, axes=axes))
            return onnx.add("Sqrt", onnx.add("ReduceMean", onnx.add("Mul", deviation, deviation), axes=axes))
        return onnx.add(ONNX_OPERATORS[self.function], x, axes=axes)
