"""Defines the ops that move frames between the batch, where ops have them, and the channels, where files do."""

from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape, describe_size
from convnet.support.errors import ConvnetError
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.rearrange import Stacking, stack_frames, unstack_frames
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Reframe(Op):
    """Gives each sample a new number of `frames`: either its one frame is split by channels, or all are joined."""

    frames: int = 1

    @property
    def is_per_frame(self) -> bool:
        return False

    def describe(self) -> str:
        return "frames to channels" if self.frames == 1 else "channels to frames"

    def output_shape(self) -> Shape:
        if self.frames != 1 and (self.frames < 1 or self.x.frames > 1 or self.x.shape.channels % self.frames):
            raise ConvnetError(
                f"frames is {self.frames}, but its source is {describe_size(self.x.shape, self.x.frames)}; give 1, or "
                "split a source of one frame by a divisor of its channels."
            )
        return self.x.shape._replace(channels=self.x.shape.channels * self.x.frames // self.frames)

    def output_frames(self) -> int:
        return self.frames

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        whole = Stacking(count := max(self.frames, self.x.frames), count)
        move, move_back = (stack_frames, unstacked) if self.frames == 1 else (unstack_frames, stacked)
        tape.emit([x], y, lambda out, epilogue: move(x, out, whole, epilogue))
        return lambda dy: move_back(tape, dy, whole)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return onnx.reshape(x, *self.y.shape.channels_first)


def stacked(tape: Tape, x: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> Buffer:
    """Returns an image for each window of frames, which has their channels side by side."""
    if stacking.is_identity and epilogue == PLAIN:
        return x
    y = tape.temporary(stacking.stacked(x.shape), x.dtype)
    return tape.emit([x], y, lambda out, epilogue: stack_frames(x, out, stacking, epilogue), epilogue)


def unstacked(tape: Tape, x: Buffer, stacking: Stacking, y: Buffer | None = None) -> Buffer:
    """Returns the gradient of `stacked`, which is also its inverse if no frame is in two windows."""
    if stacking.is_identity and not y:
        return x
    y = y or tape.temporary(stacking.unstacked(x.shape), x.dtype)
    return tape.emit([x], y, lambda out, epilogue: unstack_frames(x, out, stacking, epilogue))
