"""Resizes and crops an image into bytes ordered [channel][y][x]. It imports little, so that a worker starts quickly."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from PIL import Image

from convnet.data.images import regions, resampling
from convnet.data.images.decoding import Extent, Upright, explain, read_upright
from convnet.data.images.formats.loading import Source
from convnet.data.images.regions import Region
from convnet.data.images.views import Size, view_count

DRAFT_MARGIN = 4  # A JPEG is decoded at a reduced size only if that is still this many times the size needed.
LETTERBOX_GRAY = 128
Planes = Sequence[bytes | memoryview]  # a gray plane, or a red, a green and a blue one


class Transform(Protocol):
    """Turns images into rows of bytes. A transform is pickled and sent to the workers."""

    @property
    def views(self) -> int: ...

    @property
    def view_bytes(self) -> int: ...

    def pixels(self, source: Any, choice: Any, /) -> bytes:
        """Returns all views of an image. `choice` holds whatever else differs from row to row."""


class ImageTransform(NamedTuple):
    """Resizes an image to fit `box`, and crops `size` from it.

    `fit` and `interpolation` are names from the schema's Preprocessing, and `bands` is "RGB", "BGR" or "L". With a
    `min_area`, it takes a random resized crop instead. With `ten_crop`, it gives ten views. A nonzero `bit_depth` says
    how many bits 16-bit samples use.
    """

    size: Size
    box: Size
    fit: str = "CROP"
    interpolation: str = "BILINEAR"
    bands: str = "RGB"
    min_area: float = 0.0
    ten_crop: bool = False
    bit_depth: int = 0
    stored_size: Size | None = None  # used only by `StoredTransform`
    crop_rounds_down: bool = False

    @property
    def views(self) -> int:
        return view_count(self.ten_crop)

    @property
    def view_bytes(self) -> int:
        return len(self.bands) * self.size[0] * self.size[1]

    @property
    def min_side(self) -> int:
        """Returns the shortest side to which a JPEG may be reduced while it is decoded, or 0 if it may not."""
        if self.interpolation in ("NEAREST", "CORNER_BILINEAR"):
            return 0
        return math.ceil(max(self.box) * (self.min_area**-0.5 if self.min_area else DRAFT_MARGIN))

    def regions(self, image: Extent, seed: int) -> list[Region]:
        """Returns the region of each view. `seed` picks any random crop."""
        if self.min_area:
            return [regions.random_crop(image, self.size, self.min_area, seed)]
        if self.fit == "LETTERBOX":
            return regions.letterboxes(image, self.size, self.ten_crop)
        return regions.crops(image, self.size, self.box, self.fit == "CROP", self.ten_crop, self.crop_rounds_down)

    def pixels(self, source: Source, seed: int) -> bytes:
        """Returns all views of a file or a Pillow image."""
        image = _read(source, self)
        wanted = self.regions(image.extent, seed)
        distinct = {region.box: region for region in wanted}
        by_box = {box: _placed(image.pixels, region, self) for box, region in distinct.items()}
        views = (_mirrored(by_box[box], self.size) if is_mirrored else by_box[box] for box, *_, is_mirrored in wanted)
        return b"".join(view["RGB".index(band) if view[1:] else 0] for view in views for band in self.bands)


def decode(transform: Transform, source: Source, choice: Any) -> tuple[bytes, str | None]:
    """Returns the bytes of an image's views; or as many zeros, and the reason why it cannot be read."""
    try:
        return transform.pixels(source, choice), None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        return bytes(transform.views * transform.view_bytes), explain(error)


def _read(source: Source, transform: ImageTransform) -> Upright:
    return read_upright(source, transform.bands == "L", transform.bit_depth, transform.min_side)


def _placed(image: Image.Image, region: Region, transform: ImageTransform) -> Planes:
    """Returns the resized region, on gray if it is smaller than a view."""
    planes = _resized(image, region, transform.interpolation)
    if region.size == transform.size:
        return planes
    canvases = [Image.new("L", transform.size, LETTERBOX_GRAY) for _ in planes]
    for canvas, plane in zip(canvases, planes, strict=True):
        canvas.paste(_as_image(plane, region.size), region.offset)
    return [canvas.tobytes() for canvas in canvases]


def _resized(image: Image.Image, region: Region, interpolation: str) -> Planes:
    if interpolation in resampling.REACHES:
        return _filtered(image, region, interpolation)
    if interpolation == "NEAREST":
        return _planes(image.resize(region.size, Image.Resampling.NEAREST, region.box))
    (left, top, right, bottom), size = region.box, region.size
    x, y = max(right - left - 1, 0) / max(size[0] - 1, 1), max(bottom - top - 1, 0) / max(size[1] - 1, 1)
    mapping = x, 0, left + (1 - x) / 2, 0, y, top + (1 - y) / 2
    return _planes(image.transform(size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR))


def _filtered(image: Image.Image, region: Region, interpolation: str) -> Planes:
    """Resizes a region with an antialiasing filter. Only the pixels that the filter reaches are copied from Pillow."""
    reach, within = region.reach(image.size, resampling.REACHES[interpolation])
    near = image if reach == (0, 0, *image.size) else image.crop(reach)
    pixels = near.tobytes("raw", "L" if near.mode == "L" else "RGBX")
    planes = memoryview(resampling.scale(pixels, near.size, within, region.size, interpolation))
    area = region.size[0] * region.size[1]
    return [planes[at : at + area] for at in range(0, len(planes), area)]


def _mirrored(view: Planes, size: Size) -> Planes:
    return [_as_image(plane, size).transpose(Image.Transpose.FLIP_LEFT_RIGHT).tobytes() for plane in view]


def _planes(image: Image.Image) -> Planes:
    return [plane.tobytes() for plane in image.split()]


def _as_image(plane: bytes | memoryview, size: Size) -> Image.Image:
    return Image.frombuffer("L", size, plane, "raw", "L", 0, 1)
