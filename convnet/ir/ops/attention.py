"""Defines multi-head attention. It has a forward pass only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.ops.matmul import pixels_per_group
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.matmul import Heads, attention
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Attention(Op):
    """Computes softmax(scale * Q K^T + bias) V. Its inputs are Q, K and V, or one value with the channels of all."""

    operand_counts = (0, 2)
    is_trainable = False

    heads: int = 1
    scale: float = 0.0
    groups: int = 1
    biases: int = 0

    def describe(self) -> str:
        return f"attention, {self.heads} head{'s' * (self.heads > 1)}" + f", {self.groups} groups" * (self.groups > 1)

    @property
    def flops(self) -> int:
        (*_, depth), _, (*_, v_depth) = self._parts()
        return 2 * self.x.frames * self.groups * self.heads * math.prod(self._tokens()) * (depth + v_depth)

    def _parts(self) -> list[tuple[int, int, int]]:
        """Returns, for each of Q, K and V, the index of its input, its first channel, and the channels of a head."""
        if self.inputs[1:]:
            return [(index, 0, x.shape.channels // self.heads) for index, x in enumerate(self.inputs)]
        width = self.x.shape.channels // 3
        return [(0, part * width, width // self.heads) for part in range(3)]

    def _tokens(self) -> tuple[int, int]:
        """Returns the numbers of queries and of keys in a sequence."""
        return pixels_per_group(self.x, self.groups), pixels_per_group(self.inputs[-1], self.groups)

    def _scale(self) -> float:
        return self.scale or self._parts()[0][2] ** -0.5

    def output_shape(self) -> Shape:
        shapes, parts = [x.shape for x in self.inputs], 1 if self.inputs[1:] else 3
        if self.heads < 1 or any(shape.channels % (parts * self.heads) for shape in shapes):
            raise ConvnetError(
                f"heads is {self.heads}; use a positive number that divides the channels of each of Q, K and V, "
                f"which come from {' and '.join(map(str, shapes))}."
            )
        q, k, v = (shapes[index] for index, *_ in self._parts())
        if q.channels != k.channels or k.height * k.width != v.height * v.width:
            raise ConvnetError(f"Q is {q}, K is {k} and V is {v}; give K the channels of Q, and the pixels of V.")
        self._tokens()
        if self.biases not in (0, 1, self.heads, self.groups * self.heads):
            raise ConvnetError(f"biases is {self.biases}; use 0, 1, the number of heads, or that times the groups.")
        if not math.isfinite(self.scale):
            raise ConvnetError(f"scale is {self.scale}; it must be finite.")
        return q._replace(channels=v.channels // parts)

    @property
    def has_parameters(self) -> bool:
        return self.biases != 0

    def declare_parameters(self) -> list[Parameter]:
        shape, zeros = (1, self.biases, *self._tokens()), Draw(is_normal=False, spread=0)
        return [Parameter("weight", shape, is_constant=True, is_float32=True, default_draw=zeros)] * self.has_parameters

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 0, extent) for extent in self.x.shape[:2]]

    def with_true_gradient(self) -> None:
        return None

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        qkv = [Heads(inputs[index], start, depth) for index, start, depth in self._parts()]
        bias = tape.store.value(self.parameters["weight"]) if self.biases else None
        sequences, scale, y = self.groups * inputs[0].shape[0], self._scale(), tape.buffer_for(self.y)
        tape.emit(inputs, y, lambda out, epilogue: attention(qkv, bias, out, sequences, scale, epilogue))

        def backward(dy: Buffer) -> None:
            for x in inputs:  # These nodes are pruned unless a parameter before them learns.
                tape.add_gradient(x, tape.call([dy], [tape.temporary(x.shape)], _refuse_to_train))

        tape.on_gradients([y], backward)
        return [y]

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        queries, keys = self._tokens()
        qkv: list[Tensor] = []
        for (index, start, depth), tokens in zip(self._parts(), (queries, keys, keys), strict=True):
            x = inputs[index]
            if not inputs[1:]:
                x = onnx.add("Slice", x, np.array([start]), np.array([start + self.heads * depth]), np.array([1]))
            order = [0, 3, 1, 2, 4] if len(qkv) == 1 else [0, 3, 1, 4, 2]  # K is transposed.
            qkv.append(onnx.add("Transpose", onnx.reshape(x, self.heads, depth, self.groups, tokens), perm=order))
        scores = onnx.add("Mul", onnx.add("MatMul", *qkv[:2]), self._scale())
        if self.biases:
            bias = onnx.array(self.parameters["weight"])[0].transpose(1, 2, 0)
            scores = onnx.add("Add", scores, bias.reshape(-1, min(self.biases, self.heads), queries, keys))
        y = onnx.add("MatMul", onnx.add("Softmax", scores, axis=-1), qkv[2])
        return [onnx.reshape(onnx.add("Transpose", y, perm=[0, 2, 4, 1, 3]), *self.y.shape.channels_first)]


def _refuse_to_train() -> NoReturn:
    raise ConvnetError(
        "attention has no backward pass, so the weights before it cannot be trained. Freeze them: import the model "
        "with --freeze, or set block_backprop on their edges."
    )
