"""From a photo's file to bytes ordered [channel][y][x]. It imports Pillow alone, so that a worker starts quickly."""

import math
import os
import random
from collections.abc import Sequence
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

MOST_PIXELS = 160_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")  # not EPS, which runs a program
DRAFT_MARGIN = 4  # a JPEG is decoded at a fraction of its size only while it stays so many times the size needed
WIDEST_CROP, CROP_TRIES = 4 / 3, 10
GREY = 128
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]  # width first, as in Pillow
Box = tuple[float, float, float, float]  # left, top, right, bottom


class Cut(NamedTuple):
    """`fit` and `interpolation` are names from the schema's Preprocessing; `bands` is "RGB", "BGR" or "L".

    With a `least_area`, a random part of the photo is taken. With `ten_crop`, it gives ten views.
    """

    size: Size
    box: Size
    fit: str = "CROP"
    interpolation: str = "BILINEAR"
    bands: str = "RGB"
    least_area: float = 0.0
    ten_crop: bool = False

    @property
    def views(self) -> int:
        return 10 if self.ten_crop else 1

    @property
    def view_bytes(self) -> int:
        return len(self.bands) * self.size[0] * self.size[1]


class _Refused(Exception):
    """Its message says why."""


def decode_all(cut: Cut, photos: Sequence[tuple[str, int]]) -> tuple[bytes, dict[int, str]]:
    """Takes paths, each with the seed of its crop. Returns their bytes, and by position why any are zeros instead."""
    planes, problems = [], {}
    for position, (path, seed) in enumerate(photos):
        try:
            views = _views(path, cut, seed)
            planes += [view.tobytes("raw", band) for view in views for band in cut.bands]
        except Exception as error:  # a damaged file can make a decoder raise anything
            problems[position] = _explain(error)
            planes.append(bytes(cut.views * cut.view_bytes))
    return b"".join(planes), problems


def looks_like_photo(path: str) -> bool:
    """By its header."""
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False


def _explain(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more pixels than the limit of {MOST_PIXELS:,}; scale it down"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) if isinstance(error, _Refused) else f"it is damaged ({str(error) or type(error).__name__})"


def _views(path: str, cut: Cut, seed: int) -> list[Image.Image]:
    photo, extent = _open(path, cut)
    if cut.least_area:
        return [_scale(photo, cut.size, _random_part(extent, cut.least_area, seed), cut.interpolation)]
    if cut.fit == "LETTERBOX":
        view = _letterbox(photo, extent, cut)
        return [view] * 5 + [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)] * 5 if cut.ten_crop else [view]
    (width, height), (across, down) = cut.size, cut.box
    if cut.fit == "CROP":  # the rounding here and below is torchvision's
        across, down = max(across, int(down * extent[0] / extent[1])), max(down, int(across * extent[1] / extent[0]))
    right, bottom = across - width, down - height

    def part(left: int, top: int) -> Image.Image:
        x, y = extent[0] / across, extent[1] / down
        box = left * x, top * y, min((left + width) * x, extent[0]), min((top + height) * y, extent[1])
        return _scale(photo, cut.size, box, cut.interpolation)

    views = [part(round(right / 2), round(bottom / 2))]
    if cut.ten_crop:
        views += [part(left, top) for top in (0, bottom) for left in (0, right)]
        views += [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for view in views]
    return views


def _open(path: str, cut: Cut) -> tuple[Image.Image, tuple[float, float]]:
    """The upright photo and its size, which need not be whole if a JPEG was decoded at a fraction of it."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise _Refused("it is not a plain file")
    with open(path, "rb") as file:
        photo: Image.Image = Image.open(file, formats=FORMATS)
        if photo.width * photo.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        enough = math.ceil(max(cut.box) * (max(cut.least_area**-0.5, 1) if cut.least_area else DRAFT_MARGIN))
        draft = photo.draft(None, (enough, enough)) if cut.interpolation not in ("NEAREST", "CORNER_BILINEAR") else None
        photo.load()
        extent = draft[1][2:] if draft else photo.size
        turn = TURNS.get(_orientation(photo))
    photo = _in_bytes(photo, "L" if cut.bands == "L" else "RGB")
    if turn is None:
        return photo, extent
    photo = photo.transpose(turn)
    return photo, photo.size


def _orientation(photo: Image.Image) -> int:
    try:
        return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show such a photo as it is stored
        return 1


def _in_bytes(photo: Image.Image, mode: str) -> Image.Image:
    if photo.mode == "F":
        raise _Refused("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    if photo.mode.startswith("I"):  # converting would clip it
        photo = photo.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    photo.info.pop("transparency", None)
    return photo if photo.mode == mode else photo.convert(mode)


def _scale(photo: Image.Image, size: Size, box: Box, interpolation: str) -> Image.Image:
    if interpolation != "CORNER_BILINEAR":
        return photo.resize(size, Image.Resampling[interpolation], box)
    x, y = (max(box[2 + axis] - box[axis] - 1, 0) / max(size[axis] - 1, 1) for axis in (0, 1))
    mapping = x, 0, box[0] + (1 - x) / 2, 0, y, box[1] + (1 - y) / 2
    return photo.transform(size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR)


def _letterbox(photo: Image.Image, extent: tuple[float, float], cut: Cut) -> Image.Image:
    (width, height), canvas = cut.size, Image.new(photo.mode, cut.size, (GREY,) * len(cut.bands))
    across = max(min(width, int(height * extent[0] / extent[1])), 1)
    down = max(min(height, int(width * extent[1] / extent[0])), 1)
    fitted = _scale(photo, (across, down), (0, 0, *extent), cut.interpolation)
    canvas.paste(fitted, ((width - across) // 2, (height - down) // 2))
    return canvas


def _random_part(extent: tuple[float, float], least_area: float, seed: int) -> Box:
    """As in Szegedy et al.'s Inception: if no draw fits, the centre, cut to the nearest shape allowed."""
    (width, height), draw = extent, random.Random(seed).uniform
    for _ in range(CROP_TRIES):
        area, ratio = width * height * draw(least_area, 1), WIDEST_CROP ** draw(-1, 1)
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            left, top = draw(0, width - across), draw(0, height - down)
            return left, top, min(left + across, width), min(top + down, height)
    across, down = min(width, height * WIDEST_CROP), min(height, width * WIDEST_CROP)
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2
