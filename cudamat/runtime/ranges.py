"""Provides a slice of an image's channels that a GPU op can write to."""

from collections.abc import Sequence

from cudamat.runtime.memory import Buffer


class ChannelRange(Buffer):
    """Views some of an image's channels, only as an epilogue's output. `pitch` and `nbytes` count those alone."""

    def __init__(self, image: Buffer, first: int, channels: int) -> None:
        self.whole: Buffer = image.whole if isinstance(image, ChannelRange) else image
        self.first: int = first + (image.first if isinstance(image, ChannelRange) else 0)
        offset = self.whole.offset + self.first * image.dtype.itemsize
        super().__init__(image.device, (*image.shape[:3], channels), image.dtype, None, image.memory, offset)

    def view(self, shape: Sequence[int], pitch: int | None = None, start: int = 0) -> Buffer:
        raise TypeError("A range of channels has no views.")
