"""Defines the op that passes its input on, perhaps in another type."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.runtime.dtypes import DType
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Identity(Op):
    """Costs nothing, unless it changes the type or is frozen."""

    is_sum_at_inference = True

    def describe(self) -> str:
        return "identity"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        (x,), dtype = inputs, tape.dtype_of(self.y)
        return [tape.pointwise(x, dtype=dtype) if self.frozen else cast(tape, x, dtype)]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return x


def cast(tape: Tape, x: Buffer, dtype: DType) -> Buffer:
    if x.dtype is dtype:
        return x
    y = tape.pointwise(x, dtype=dtype)
    tape.record(x, y, lambda dy: dy)
    return y
