"""Defines the sum of two values of the same shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.ops.epilogue import Epilogue
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Add(Op):
    is_sum_at_inference = True

    def describe(self) -> str:
        return "add"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        def backward(dy: Buffer) -> None:
            for x in inputs:
                tape.add_gradient(x, dy)

        y = tape.pointwise(inputs[1], Epilogue(addend=inputs[0]))
        tape.on_gradients([y], backward)
        return [y]

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not all(x.is_flat for x in inputs):
            inputs = [onnx.image(x, self.y.shape) for x in inputs]
        return [onnx.add("Add", *inputs)]
