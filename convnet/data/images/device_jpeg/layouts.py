"""Translates an `ImageTransform` into what the device's stages need to know."""

import functools

from convnet.data.images import resampling
from convnet.data.images.decoding import upright_extent
from convnet.data.images.device_jpeg.native import Layout
from convnet.data.images.formats.refusals import MAX_PIXELS
from convnet.data.images.transform import LETTERBOX_GRAY, ImageTransform

MAX_REMEMBERED_SIZES = 4096
REDUCTIONS = 8, 4, 2  # Pillow's `draft` takes the first that leaves the image large enough.


class Layouts:
    def __init__(self, transform: ImageTransform) -> None:
        self._transform, self.min_side = transform, transform.min_side
        self._radius = resampling.REACHES[transform.interpolation]
        self._remembered = functools.lru_cache(MAX_REMEMBERED_SIZES)(self._compute)
        self.format = {
            "width": transform.size[0],
            "height": transform.size[1],
            "bands": len(transform.bands),
            "filter": self._radius,
            "background": LETTERBOX_GRAY,
            "is_bgr": transform.bands == "BGR",
        }

    def of(self, shape: tuple[int, int, int], seed: int) -> Layout | None:
        """Returns the layout for a scan's width, height and orientation, or None if the image is over the limit."""
        return self._compute(shape, seed) if self._transform.min_area else self._remembered(shape)

    def _compute(self, shape: tuple[int, int, int], seed: int = 0) -> Layout | None:
        width, height, orientation = shape
        if width * height > MAX_PIXELS:
            return None
        most = min(width, height) // self.min_side
        reduction = next((own for own in REDUCTIONS if own <= most), 1)
        size = -(-width // reduction), -(-height // reduction)
        extent = upright_extent(size, (width / reduction, height / reduction), orientation)
        crops = [
            (*region.reach(extent.size, self._radius), region.offset, region.size, region.is_mirrored)
            for region in self._transform.regions(extent, seed)
        ]
        return Layout(reduction, crops)
