"""Decodes an image as upright, opaque pixels. This module imports little, so that a worker starts quickly."""

from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from convnet.data.images.formats.loading import Source, is_image, jpeg_header, load
from convnet.data.images.formats.refusals import Refused, too_large, unsupported
from convnet.data.images.views import Size

# By EXIF orientation: the transpose, and whether it moves the stored right or bottom edge to the left, and to the top.
EXIF_TRANSPOSES = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, True, False),
    3: (Image.Transpose.ROTATE_180, True, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, False, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, False, True),
}

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Extent(NamedTuple):
    """Holds the `size` of an upright image's pixels, and the exact extent of the image within them.

    A JPEG that was decoded at a fraction of its size may start or end within a pixel.
    """

    size: Size
    width: float
    height: float
    left: float = 0.0
    top: float = 0.0


class Upright(NamedTuple):
    """Holds upright `pixels` of mode L or RGB."""

    pixels: Image.Image
    extent: Extent


def upright_extent(size: Size, exact_size: tuple[float, float], orientation: int) -> Extent:
    """Returns the extent that stored pixels have once they are turned upright."""
    _, ends_left, ends_on_top = EXIF_TRANSPOSES.get(orientation, (None, False, False))
    (columns, rows), (width, height) = (size[::-1], exact_size[::-1]) if 5 <= orientation <= 8 else (size, exact_size)
    return Extent((columns, rows), width, height, ends_left * (columns - width), ends_on_top * (rows - height))


def read_whole(source: Source, is_gray: bool, bit_depth: int = 0) -> Image.Image:
    """Returns the image upright and opaque, with the mode L or RGB."""
    return read_upright(source, is_gray, bit_depth).pixels


def upright_size(path: str) -> Size:
    if header := jpeg_header(path):
        (width, height), orientation = header
        return (height, width) if 5 <= orientation <= 8 else (width, height)
    return read_whole(path, is_gray=False).size


def looks_like_image(path: str) -> bool:
    """Returns whether the file is an image, judging by its header."""
    try:
        return is_image(path)
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def explain(error: Exception) -> str:
    """Returns the reason why an image cannot be read, given what reading it raised."""
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, Refused):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return str(too_large())
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged (its header is invalid)"
    if "unsupported" in detail.lower() or "not supported" in detail:
        return str(unsupported(f"a rare variant of its format ({detail})"))
    return f"it is damaged ({detail})"


def read_upright(source: Source, is_gray: bool, bit_depth: int, min_side: int = 0) -> Upright:
    """Decodes an image. With a `min_side`, a JPEG may be decoded at a reduced size whose sides are at least that."""
    stored, orientation, size = load(source, min_side)
    pixels = _opaque(stored if isinstance(stored, Image.Image) else stored.to_image(bit_depth), is_gray)
    extent = upright_extent(pixels.size, size or pixels.size, orientation)
    return Upright(
        pixels.transpose(EXIF_TRANSPOSES[orientation][0]) if orientation in EXIF_TRANSPOSES else pixels, extent
    )


def _opaque(image: Image.Image, is_gray: bool) -> Image.Image:
    """Returns the image with the mode L or RGB, composited on white."""
    mode = "L" if is_gray or image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        drawing = image.convert("LA" if image.mode == "La" else "RGBA")
        image = Image.new(drawing.mode[:-1], image.size, "white")
        image.paste(drawing, mask=drawing)
    elif image.mode == "LAB":  # Pillow converts LAB only to RGB.
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
