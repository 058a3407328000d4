"""Holds what convolutions and pools share: a window that slides over the pixels and the frames."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.op import Op
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.images import Window
from cudamat.ops.rearrange import Stacking


@dataclass(eq=False, kw_only=True)
class Windowed(Op):
    window: Window
    stacking: Stacking  # It is the window over frames.

    @property
    def is_per_frame(self) -> bool:
        return self.stacking.is_identity and self.y.frames == self.x.frames

    @property
    def reads_every_element(self) -> bool:
        """Returns whether each pixel is sure to lie under some window. A stride may skip pixels, or stop short."""
        size, stride, padding, _, dilation, _ = self.window

        def covers(axis: int) -> bool:
            starts = np.arange(self.y.shape[axis]) * stride[axis] - padding[axis]
            read = starts[:, None] + np.arange(size[axis]) * dilation[axis]
            return set(range(self.x.shape[axis])) <= set(read.ravel().tolist())

        return self.is_per_frame and covers(0) and covers(1)

    def receptive_field(self) -> list[ReceptiveField]:
        size, stride, padding, _, dilation, _ = self.window
        return [ReceptiveField(-padding[axis], stride[axis], dilation[axis] * (size[axis] - 1) + 1) for axis in (0, 1)]

    def describe_window(self) -> str:
        _, frames, frame_stride, frame_padding = self.stacking
        words = [
            describe_window(self.window),
            f"over {frames} frames" * (not self.stacking.is_identity),
            f"/{frame_stride}" * (frame_stride > 1 and not self.stacking.is_identity),
            f"pad {frame_padding}" * (frame_padding > 0),
        ]
        return " ".join(filter(None, words))


def describe_window(window: Window) -> str:
    (height, width), stride, padding, end_padding, dilation, ceil = window
    words = [
        f"{height}x{width}",
        f"/{_pair(stride)}" * (stride != (1, 1)),
        f"pad {_pair(padding)}+{_pair(end_padding)}" if end_padding else f"pad {_pair(padding)}" * any(padding),
        f"dilation {_pair(dilation)}" * (dilation != (1, 1)),
        "ceil" * ceil,
    ]
    return " ".join(filter(None, words))


def _pair(values: tuple[int, int]) -> str:
    return str(values[0]) if values[0] == values[1] else f"{values[0]}x{values[1]}"
