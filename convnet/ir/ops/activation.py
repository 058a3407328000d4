"""Defines the elementwise activations, with the dropout that may follow them."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.ops.epilogue import PLAIN, Activation, ActivationBackward, Dropout, Epilogue
from cudamat.runtime.memory import Buffer

FLAT_AT_ZERO = (Activation.LOGISTIC, Activation.RELU)  # Their slope is 0 where their output is 0.
GELU_OPSET = 20
STEP_FUNCTIONS = (Activation.FLOOR, Activation.CEIL, Activation.ROUND, Activation.SIGN)
NON_FINITE = {
    Activation.LINEAR: NonFinite.KEEPS_SIGN,
    Activation.RELU: NonFinite.RECTIFIES,
    **dict.fromkeys(
        (Activation.LOGISTIC, Activation.RELU6, Activation.TANH, Activation.HARD_TANH, Activation.HARD_SIGMOID),
        NonFinite.SATURATES,
    ),
    # Both back ends compute each of these as a multiple of x, and -inf times 0 is NaN.
    **dict.fromkeys((Activation.GELU, Activation.GELU_TANH, Activation.QUICK_GELU), NonFinite.KEEPS),
    **dict.fromkeys((Activation.LEAKY_RELU, Activation.SILU, Activation.HARD_SWISH, Activation.MISH), NonFinite.KEEPS),
}


@dataclass(eq=False, kw_only=True)
class Activate(Op):
    """Applies a function and then, in training, dropout. They are one op because their backward passes merge."""

    function: Activation
    slope: float = 0.0  # Only LEAKY_RELU has one.
    dropout: float = 0.0

    @property
    def is_sum_at_inference(self) -> bool:
        return self.function is Activation.LINEAR

    @property
    def non_finite(self) -> NonFinite:
        return NON_FINITE.get(self.function, NonFinite.HIDES)

    @property
    def is_continuous(self) -> bool:
        return self.function not in STEP_FUNCTIONS

    def describe(self) -> str:
        return self.function.name.lower().replace("_", " ") + f", dropout {self.dropout:g}" * (self.dropout > 0)

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        dropout = tape.dropout(self.dropout, self.name) if tape.training and self.dropout else None
        return [activate(tape, inputs[0], self.function, self.slope, dropout)]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        add = onnx.add
        match self.function:
            case Activation.LINEAR:
                return x
            case Activation.LEAKY_RELU:
                return add("LeakyRelu", x, alpha=self.slope)
            case Activation.RELU6:
                return add("Clip", x, 0, 6)
            case Activation.HARD_TANH:
                return add("Clip", x, -1, 1)
            case Activation.GELU:
                onnx.opset = GELU_OPSET
                return add("Gelu", x)
            case Activation.GELU_TANH:
                onnx.opset = GELU_OPSET
                return add("Gelu", x, approximate="tanh")
            case Activation.QUICK_GELU:
                return add("Mul", x, add("Sigmoid", add("Mul", x, 1.702)))
            case Activation.LOGISTIC:
                return add("Sigmoid", x)
            case Activation.HARD_SIGMOID:
                return add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case Activation.MISH:
                return add("Mul", x, add("Tanh", add("Softplus", x)))
            case Activation.SQUARE:
                return add("Mul", x, x)
            case Activation.SILU:
                return add("Mul", x, add("Sigmoid", x))
            case Activation.RAMP:
                return add("Mul", add("LeakyRelu", x, alpha=0.1 / 1.1), 1.1)
            case Activation.LOGGY:
                return add("Tanh", add("Mul", x, 0.5))
            case Activation.LHTAN:  # Here and below, the bounds are those of activations that importers know.
                inside = add("Mul", add("Clip", add("Mul", x, 6), 0, 6), (1 - 0.001) / 6)
                return add("Add", inside, add("Mul", x, 0.001))
            case Activation.PLSE:
                inside = add("Mul", add("Clip", add("Mul", x, 1 / 4), -1, 1), (1 / 8 - 0.01) * 4)
                return add("Add", add("Add", inside, add("Mul", x, 0.01)), 0.5)
            case Activation.STAIR:
                whole, half = add("Floor", x), add("Floor", add("Mul", x, 0.5))
                is_odd = add("Sub", whole, add("Mul", half, 2))
                return add("Add", half, add("Mul", add("Sub", x, whole), is_odd))
        return add(self.function.name.title().replace("_", ""), x)  # The others have ONNX's names.


def activate(tape: Tape, x: Buffer, function: Activation, slope: float, dropout: Dropout | None) -> Buffer:
    """Adds the nodes of an activation and its dropout, and records their backward pass."""
    forward = Epilogue(activation=function, slope=slope, dropout=dropout)
    if forward == PLAIN:
        return x
    if function is Activation.LINEAR:
        y, backward = tape.pointwise(x, forward), forward
    elif function in FLAT_AT_ZERO:
        y = tape.pointwise(x, forward)
        backward = Epilogue(backward=ActivationBackward(function, y, 1 - dropout.probability if dropout else 1))
    else:
        active = tape.pointwise(x, forward._replace(dropout=None))
        y = tape.pointwise(active, Epilogue(dropout=dropout)) if dropout else active
        backward = Epilogue(
            dropout=dropout, backward=ActivationBackward(function, x if function.needs_input else active, slope=slope)
        )

    def input_gradient(dy: Buffer) -> Buffer:
        dx, dtype = tape.pointwise(dy, backward), tape.precision.dtype
        return dx if dx.dtype is dtype else tape.pointwise(dx, dtype=dtype)  # A loss's gradient may be float32.

    tape.record(x, y, input_gradient)
    return y
