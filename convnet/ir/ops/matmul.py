"""Defines the product of two values. A product with weights is a 1x1 convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape, Value
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.matmul import matmul
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Matmul(Op):
    """Multiplies pairs of matrices. A frame holds `groups` of them, with a row for each pixel."""

    operand_counts = (1,)

    groups: int = 1
    transpose_a: bool = False
    transpose_b: bool = False

    def describe(self) -> str:
        return "matmul" + f" in {self.groups} groups" * (self.groups > 1)

    @property
    def flops(self) -> int:
        return 2 * self.x.frames * self.x.shape.size * self.y.shape.channels

    def output_shape(self) -> Shape:
        (rows, depth), (b_depth, columns) = (
            (pixels_per_group(x, self.groups), x.shape.channels)[:: -1 if is_transposed else 1]
            for x, is_transposed in zip(self.inputs, (self.transpose_a, self.transpose_b), strict=True)
        )
        if depth != b_depth:
            raise ConvnetError(
                f"it cannot multiply a {rows}x{depth} matrix by a {b_depth}x{columns} one. A row is a pixel, and a "
                "column a channel; set transpose_a or transpose_b, or change the layers."
            )
        return Shape(self.groups * rows, 1, columns) if self.transpose_a else self.x.shape._replace(channels=columns)

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 0, extent) for extent in self.x.shape[:2]]

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        def product(result: Buffer, left: tuple[Buffer, bool], right: tuple[Buffer, bool]) -> Buffer:
            """Takes each operand with whether it is transposed."""
            (a, b), transposes = (left[0], right[0]), (left[1], right[1])
            count = self.groups * a.shape[0]
            return tape.emit([a, b], result, lambda out, epilogue: matmul(a, b, out, count, transposes, epilogue))

        def backward(dy: Buffer) -> None:
            da, db, a_t, b_t = tape.temporary(a.shape), tape.temporary(b.shape), (a, not turns_a), (b, not turns_b)
            tape.add_gradient(a, product(da, (b, turns_b), (dy, True)) if turns_a else product(da, (dy, False), b_t))
            tape.add_gradient(b, product(db, (dy, True), (a, turns_a)) if turns_b else product(db, a_t, (dy, False)))

        (a, b), turns_a, turns_b = inputs, self.transpose_a, self.transpose_b
        y = product(tape.buffer_for(self.y), (a, turns_a), (b, turns_b))
        tape.on_gradients([y], backward)
        return [y]

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        matrices = []
        for x, value, is_transposed in zip(inputs, self.inputs, (self.transpose_a, self.transpose_b), strict=True):
            x = onnx.reshape(x, value.shape.channels, self.groups, pixels_per_group(value, self.groups))
            matrices.append(onnx.add("Transpose", x, perm=[0, 2, 1, 3] if is_transposed else [0, 2, 3, 1]))
        y = onnx.add("Transpose", onnx.add("MatMul", *matrices), perm=[0, 3, 1, 2])
        return [onnx.reshape(y, *self.y.shape.channels_first)]


def pixels_per_group(x: Value, groups: int) -> int:
    if groups < 1 or (pixels := x.shape.height * x.shape.width) % groups:
        raise ConvnetError(f"groups is {groups}; use a positive number that divides the pixels of its {x.shape} input.")
    return pixels // groups
