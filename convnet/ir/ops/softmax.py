"""Defines the softmax."""

from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.support.errors import ConvnetError
from cudamat.ops import losses
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Softmax(Op):
    """Normalizes over all channels and pixels of each frame."""

    axis: str = "ALL"

    def describe(self) -> str:
        return "softmax"

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        def refuse() -> list[Launch]:
            raise ConvnetError("a softmax cannot be trained through; set block_backprop on the edges that leave it.")

        tape.call([x], [y], lambda: losses.softmax(x, y))
        return lambda dy: tape.call([dy], [tape.temporary(dy.shape)], refuse)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        y = onnx.add("Softmax", onnx.flat(x), axis=1)
        return y if self.y.shape[:2] == (1, 1) else onnx.image(y, self.y.shape)
