"""Defines AdderNet's op: minus the L1 distance of each window from each filter."""

import math
from dataclasses import dataclass

from convnet.ir.op import Backward, Op
from convnet.ir.ops.conv import Conv
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from cudamat.ops import adder, conv
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Adder(Conv):
    needs_float32 = True  # Its results lie far from 0, where 16 bits would blur them before their mean is removed.
    is_linear = False
    to_onnx = Op.to_onnx

    gradient_rms: float  # The weights' gradient is scaled to this root mean square, unless it is 0.

    def describe(self) -> str:
        return f"adder {self.describe_window()}"

    def declare_parameters(self) -> list[Parameter]:
        weight, *biases = parameters = super().declare_parameters()
        weight.default_draw, weight.is_float32 = Draw(is_normal=True), True
        weight.gradient_norm = self.gradient_rms * math.sqrt(weight.size)
        for bias in biases:
            bias.default_draw = Draw(is_normal=False, spread=0.5, center=0.5)
        return parameters

    def with_true_gradient(self) -> None:
        """Returns None, because AdderNet trains with surrogate gradients."""

    def convolve(self, tape: Tape, x: Buffer, y: Buffer, window: Window) -> Backward:
        weight, bias = self.parameters["weight"], self.parameters.get("bias")
        filters, biased = tape.store.value(weight), Epilogue(bias=tape.store.value(bias) if bias else None)
        tape.emit([x], y, lambda out, epilogue: adder.forward(x, filters, out, window, epilogue), biased)

        def backward(dy: Buffer) -> Buffer:
            dx, dw, scale = tape.temporary(x.shape), tape.gradient_of(weight), self.gradient_scale / tape.batch_size
            tape.call([x, dy], [dw], lambda: adder.weight_gradient(x, dy, filters, dw, window, scale))
            if bias:
                db = tape.gradient_of(bias)
                tape.call([dy], [db], lambda: conv.bias_gradient(dy, db, Epilogue(scale=scale)))
            return tape.emit(
                [x, dy], dx, lambda out, epilogue: adder.input_gradient(x, dy, filters, out, window, epilogue)
            )

        return backward
