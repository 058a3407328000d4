"""Prepares an image in the two steps by which a data stream made the rows that a network was trained on."""

import numpy as np

from convnet.data.images.bilinear import covering, resized
from convnet.data.images.decoding import read_whole
from convnet.data.images.formats.loading import Source
from convnet.data.images.transform import ImageTransform
from convnet.data.images.views import Size, views_of


class StoredTransform(ImageTransform):
    """Resizes an image, crops `stored_size` from its center, and takes the views from that crop.

    Both offsets are rounded down, as a stream's are. The base class rounds as torchvision does, which can differ by a
    pixel. Without a `stored_size`, the views are taken from the whole resized image.
    """

    def pixels(self, source: Source, seed: int) -> bytes:
        if self.interpolation == "HALF_PIXEL_BILINEAR":
            image = np.atleast_3d(np.asarray(read_whole(source, self.bands == "L", self.bit_depth)))
            whole = covering((image.shape[1], image.shape[0]), self.box) if self.fit == "CROP" else self.box
            bands = ["RGB".index(band) if image.shape[2] > 1 else 0 for band in self.bands]
        else:
            whole, planes = self.box, ImageTransform.pixels(self._replace(size=self.box, ten_crop=False), source, seed)
            image = np.frombuffer(planes, np.uint8).reshape(-1, whole[1], whole[0])
        stored = self.stored_size or whole

        def crop_at(offset: Size) -> np.ndarray:
            left, top = ((whole[axis] - stored[axis]) // 2 + offset[axis] for axis in (0, 1))
            if self.interpolation == "HALF_PIXEL_BILINEAR":  # Only the pixels of the crop are resized.
                return resized(image, whole, (left, top), self.size).transpose(2, 0, 1)[bands]
            return image[:, top : top + self.size[1], left : left + self.size[0]]

        views = views_of(stored, self.size, self.ten_crop)
        crops = {offset: crop_at(offset) for offset in {view.offset for view in views}}
        return b"".join(crops[offset][..., :: -1 if is_mirrored else 1].tobytes() for offset, is_mirrored in views)
