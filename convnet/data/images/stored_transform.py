"""Prepares an image in the two steps by which a data stream made the rows that a network was trained on."""

from typing import NamedTuple

import numpy as np

from convnet.data.images.bilinear import covering, resized
from convnet.data.images.decoding import Size, read_whole
from convnet.data.images.formats.loading import Source
from convnet.data.images.transform import Cut


class StoredCut(NamedTuple):
    """Resizes as `cut` says, takes the `stored` size from the centre, and takes the layer's size from that.

    Both offsets are rounded down, as a stream's are. `Cut` has torchvision's rounding, which can differ by a pixel.
    """

    cut: Cut
    stored: Size

    @property
    def views(self) -> int:
        return self.cut.views

    @property
    def view_bytes(self) -> int:
        return self.cut.view_bytes

    def pixels(self, source: Source, seed: int) -> bytes:
        cut, (width, height) = self.cut, self.cut.size
        if cut.interpolation == "HALF_PIXEL_BILINEAR":
            image = np.atleast_3d(np.asarray(read_whole(source, cut.bands == "L", cut.bit_depth)))
            whole = covering((image.shape[1], image.shape[0]), cut.box) if cut.fit == "CROP" else cut.box
            bands = ["RGB".index(band) if image.shape[2] > 1 else 0 for band in cut.bands]
            views = [resized(image, whole, at, cut.size).transpose(2, 0, 1)[bands] for at in self._corners(whole)]
        else:
            planes = np.frombuffer(cut._replace(size=cut.box, ten_crop=False).pixels(source, seed), np.uint8)
            planes = planes.reshape(-1, cut.box[1], cut.box[0])
            views = [planes[:, top : top + height, left : left + width] for left, top in self._corners(cut.box)]
        return b"".join(view.tobytes() for view in views + [view[..., ::-1] for view in views if cut.ten_crop])

    def _corners(self, whole: Size) -> list[Size]:
        """Returns the top left corner of the centre crop and, for ten crops, those of the four outer ones."""
        frame = whole if self.stored == self.cut.size else self.stored
        left, top = ((whole[axis] - frame[axis]) // 2 for axis in (0, 1))
        right, bottom = (frame[axis] - self.cut.size[axis] for axis in (0, 1))
        outer = [(x, y) for y in (0, bottom) for x in (0, right) if self.cut.ten_crop]
        return [(left + x, top + y) for x, y in [(right // 2, bottom // 2), *outer]]
