"""Defines the elementwise functions of two operands, with broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.broadcasting import elementwise_weight, emit_terms, emit_weight_gradient, shape_of_weight
from convnet.ir.nodes import Pointwise
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.broadcast import Term
from cudamat.ops.epilogue import Epilogue
from cudamat.runtime.memory import Buffer

INITIAL_WEIGHTS = {"MULTIPLY": 1.0, "DIVIDE": 1.0, "POWER": 1.0, "PRELU": 0.25}
ONNX_OPERATORS = {"PRELU": "PRelu"} | {
    name: name[:3].title() for name in ("MULTIPLY", "ADD", "SUBTRACT", "DIVIDE", "POWER", "MAXIMUM", "MINIMUM")
}
Gradient = tuple[Term, list[Buffer], float]  # The sum of this term of these operands, times the factor.


@dataclass(eq=False, kw_only=True)
class Binary(Op):
    """Computes function(a, b), where a is the source and b is an operand or the weight, or the `reversed`."""

    operand_counts = (0, 1)

    function: str = "MULTIPLY"
    weight_shape: Sequence[int] = ()
    reversed: bool = False
    is_constant: bool = False

    @property
    def has_parameters(self) -> bool:
        return bool(self.weight_shape)

    @property
    def is_trainable(self) -> bool:
        return self.has_parameters and not self.is_constant

    @property
    def other_shape(self) -> Shape:
        if self.has_parameters:
            return shape_of_weight("weight_shape", self.weight_shape, self.x.shape)
        return self.inputs[1].shape

    @property
    def non_finite(self) -> NonFinite:
        kinds = {"ADD": NonFinite.KEEPS_SIGN, "SUBTRACT": NonFinite.KEEPS, "MULTIPLY": NonFinite.KEEPS}
        return kinds.get(self.function, NonFinite.HIDES)

    def describe(self) -> str:
        return self.function.lower() + ", reversed" * self.reversed

    def output_shape(self) -> Shape:
        if self.has_parameters and self.inputs[1:]:
            raise ConvnetError("binary has both a weight_shape and an OPERAND edge; remove one.")
        if not self.has_parameters and not self.inputs[1:]:
            raise ConvnetError("binary needs a second operand; give it a weight_shape, or its layer an OPERAND edge.")
        pairs = list(zip(self.x.shape, self.other_shape, strict=True))
        if any(own != other and min(own, other) > 1 for own, other in pairs):
            raise ConvnetError(
                f"its source is {self.x.shape}, but its {'weight' if self.has_parameters else 'operand'} is "
                f"{self.other_shape}; along each axis, make their sizes equal, or one of them 1."
            )
        return Shape(*map(max, pairs))

    def declare_parameters(self) -> list[Parameter]:
        start = INITIAL_WEIGHTS.get(self.function, 0.0)
        return [elementwise_weight(self.other_shape, start, self.is_constant)] if self.has_parameters else []

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, int(self.x.shape[axis] == self.y.shape[axis]), 1) for axis in (0, 1)]

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        weight, y = self.parameters.get("weight"), tape.buffer_for(self.y)
        x, other = inputs[0], tape.store.value(weight) if weight else inputs[1]
        operands = [other, x] if self.reversed else [x, other]
        if epilogue := self._as_epilogue(x, other, y):
            tape.add(Pointwise(x, y, epilogue))
        else:
            emit_terms(tape, Term[self.function], operands, y)

        def backward(dy: Buffer) -> None:
            gradients = self._gradients(operands[0], operands[1], dy)[:: -1 if self.reversed else 1]
            if weight:
                term, terms, factor = gradients.pop()
                emit_weight_gradient(tape, weight, term, terms, factor * self.gradient_scale)
            for source, (term, terms, factor) in zip(inputs, gradients, strict=True):
                if term is Term.COPY and source.shape == dy.shape:
                    gradient = dy if factor == 1 else tape.pointwise(dy, Epilogue(factor))
                else:
                    gradient = emit_terms(tape, term, terms, tape.temporary(source.shape), Epilogue(factor))
                tape.add_gradient(source, gradient)

        tape.on_gradients([y], backward)
        return [y]

    def _as_epilogue(self, x: Buffer, other: Buffer, y: Buffer) -> Epilogue | None:
        """Returns an epilogue that turns `x` into `y`, if there is one. It can fuse into the op that writes `x`."""
        if self.function != "ADD" or x.shape != y.shape:
            return None
        if self.has_parameters:
            return Epilogue(bias=other) if other.shape[1:] in ((1, 1, y.shape[3]), y.shape[1:]) else None
        return Epilogue(addend=other) if (other.shape, other.dtype) == (y.shape, y.dtype) else None

    def _gradients(self, a: Buffer, b: Buffer, dy: Buffer) -> list[Gradient]:
        """Returns the gradients of a and of b."""
        both = [a, b, dy]
        by_function: dict[str, list[Gradient]] = {
            "MULTIPLY": [(Term.MULTIPLY, [dy, b], 1), (Term.MULTIPLY, [dy, a], 1)],
            "ADD": [(Term.COPY, [dy], 1), (Term.COPY, [dy], 1)],
            "SUBTRACT": [(Term.COPY, [dy], 1), (Term.COPY, [dy], -1)],
            "DIVIDE": [(Term.DIVIDE, [dy, b], 1), (Term.DIVISOR_GRADIENT, both, 1)],
            "POWER": [(Term.BASE_GRADIENT, both, 1), (Term.EXPONENT_GRADIENT, both, 1)],
            "MAXIMUM": [(Term.LARGER_GRADIENT, both, 1), (Term.LARGER_GRADIENT, [b, a, dy], 1)],
            "MINIMUM": [(Term.LARGER_GRADIENT, [b, a, dy], 1), (Term.LARGER_GRADIENT, both, 1)],
            "PRELU": [(Term.PRELU_GRADIENT, both, 1), (Term.SLOPE_GRADIENT, both, 1)],
        }
        return by_function[self.function]

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        operands = [onnx.image(x, value.shape) for x, value in zip(inputs, self.inputs, strict=True)]
        if weight := self.parameters.get("weight"):
            operands.append(onnx.shared(weight, onnx.array(weight)))
        a, b = operands[::-1] if self.reversed else operands
        is_whole = not (self.reversed and weight) and self.inputs[self.reversed].shape == self.y.shape
        if self.function == "PRELU" and not is_whole:  # ONNX's PRelu broadcasts only its slope.
            return [onnx.add("Add", onnx.add("Relu", a), onnx.add("Mul", onnx.add("Min", a, 0), b))]
        return [onnx.add(ONNX_OPERATORS[self.function], a, b)]
