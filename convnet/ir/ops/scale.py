"""Defines the op that multiplies by constants and adds constants."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.nodes import Pointwise
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import pitch_of
from cudamat.ops.rearrange import multiply
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Scale(Op):
    """Computes x * scale + shift. With `per_element`, the two are constant parameters of the shape of a frame."""

    is_trainable = False
    non_finite = NonFinite.KEEPS

    scale: Sequence[float] = ()
    shift: Sequence[float] = ()
    per_element: bool = False

    def describe(self) -> str:
        return "scale"

    def output_shape(self) -> Shape:
        if self.per_element and (self.scale or self.shift):
            raise ConvnetError("per_element takes its constants from the checkpoint; remove scale and shift.")
        if not {len(self.scale), len(self.shift)} <= {0, 1, channels := self.x.shape.channels}:
            raise ConvnetError(f"give scale and shift one value each, or one for each of the {channels} channels.")
        return self.x.shape

    @property
    def has_parameters(self) -> bool:
        return self.per_element

    def declare_parameters(self) -> list[Parameter]:
        shape, ones = (1, *self.x.shape), Draw(False, spread=0, center=1)
        weight = Parameter("weight", shape, is_constant=True, is_float32=True, default_draw=ones)
        return [weight, Parameter("bias", shape, is_constant=True)] if self.per_element else []

    def _buffer(self, tape: Tape, role: str, values: Sequence[float]) -> Buffer | None:
        if self.per_element:
            return tape.store.value(self.parameters[role])
        device, channels = tape.store.device, self.x.shape.channels
        return (
            device.array(np.full((1, 1, 1, channels), values), FLOAT32, pitch_of(device, channels)) if values else None
        )

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        factors = self._buffer(tape, "weight", self.scale if self.scale[1:] else ())

        def scaled(source: Buffer, result: Buffer, bias: Buffer | None = None) -> Buffer:
            if not factors:  # An epilogue can apply a single factor, perhaps within the op before.
                return tape.add(Pointwise(source, result, Epilogue(self.scale[0] if self.scale else 1.0, bias)))
            return tape.emit(
                [source], result, lambda out, epilogue: multiply(source, factors, out, epilogue), Epilogue(bias=bias)
            )

        scaled(x, y, self._buffer(tape, "bias", self.shift))
        return lambda dy: scaled(dy, tape.temporary(x.shape))

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.image(x, self.x.shape)
        for operator, role, values in (("Mul", "weight", self.scale), ("Add", "bias", self.shift)):
            constant = onnx.array(self.parameters[role]) if self.per_element else np.reshape(values, (-1, 1, 1))
            x = onnx.add(operator, x, constant.astype(float)) if constant.size else x
        return x
