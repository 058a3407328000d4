"""Loads an image from a file of any supported format, or from Pillow. NumPy is imported only where it is needed."""

import contextlib
import io
import os
import re
import stat
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

from PIL import ExifTags, Image

from convnet.data.images.formats import jpeg, png
from convnet.data.images.formats.refusals import (
    Refused,
    camera_raw,
    check_density,
    check_size,
    incomplete,
    unknown_range,
    unsupported,
)
from convnet.data.images.formats.signatures import CAMERA_RAW, HEADER_BYTES, SUPPORTED, identify

if TYPE_CHECKING:
    from convnet.data.images.formats.samples import Samples

Source: TypeAlias = str | Image.Image  # a path, or an image of the caller's, which is never changed

READ_BYTES = 256 << 10  # Most images then take one system call.
# These RAW formats are TIFF files, and not all of them say in a standard tag what they are.
RAW_EXTENSION = re.compile(r"\.(3fr|arw|cr2|dcr|dng|erf|fff|iiq|kdc|mef|mos|nef|nrw|pef|sr2|srf|srw)$", re.IGNORECASE)
REREAD_FORMATS = ("JPEG", "MPO", "PNG", "PPM", "TIFF")  # For these formats, we do more than Pillow does.
_pillow_lock = threading.Lock()  # Several threads may be given the same image, and so the same open file.


def _renew_lock() -> None:
    """Replaces the lock in a forked child, which lacks the thread that may hold it."""
    global _pillow_lock
    _pillow_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Loaded(NamedTuple):
    """Holds an image as it is stored. For a JPEG decoded at a reduced size, `size` is its exact extent in pixels."""

    pixels: "Image.Image | Samples"
    orientation: int = 1
    size: tuple[float, float] | None = None


def load(source: Source, min_side: int = 0) -> Loaded:
    """Loads an image. With a `min_side`, a JPEG is decoded at the smallest scale that keeps both sides that long."""
    if isinstance(source, Image.Image):
        with _pillow_lock:
            data = _unread_file(source)
            if data is None:
                return _from_pillow(source)
        return _load_file(io.BytesIO(data), identify(data[:HEADER_BYTES]), min_side)
    with _opened(source) as (file, name):
        return _load_file(file, name, min_side)


def jpeg_header(path: str) -> tuple[tuple[int, int], int] | None:
    """Returns the size and the orientation if the file is a JPEG. Other formats may tell them only once decoded."""
    with _opened(path) as (file, name):
        return ((image := jpeg.open_jpeg(file)).size, _orientation(image)) if name == "JPEG" else None


def is_image(path: str) -> bool:
    """Returns whether the file starts as an image of a supported format does, or as a camera RAW file."""
    with _opened(path) as (file, name):
        if name == "PPM":  # A text file may start with this signature.
            Image.open(file, formats=[name])
        return name in SUPPORTED or name == CAMERA_RAW


def may_have_16_bits(source: Source) -> bool:
    """Returns False if the header rules out 16-bit samples."""
    if not isinstance(source, Image.Image):
        with _opened(source, HEADER_BYTES) as (file, name):
            return _has_16_bits(file, name)
    with _pillow_lock:
        data = _unread_file(source) if source.format in ("PNG", "PPM", "TIFF") else None
    return _has_16_bits(io.BytesIO(data), source.format) if data else source.mode.startswith("I")


def _has_16_bits(file: IO[bytes], name: str | None) -> bool:
    if name == "TIFF":
        from convnet.data.images.formats import tiff

        return tiff.has_16_bits(file)
    if name in ("PPM", "JPEG2000"):
        image = Image.open(file, formats=[name])
        return image.mode.startswith("I") or _ppm_maximum(image) > 255
    return name == "PNG" and png.has_16_bits(file.read(HEADER_BYTES))


def without_waiting(name: str, flags: int) -> int:
    """Opens a file for `open`, which would otherwise wait for the writer of a pipe."""
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


@contextlib.contextmanager
def _opened(path: str, buffer_bytes: int = READ_BYTES) -> Iterator[tuple[IO[bytes], str | None]]:
    """Yields the file, and the name of its format."""
    with open(path, "rb", buffer_bytes, opener=without_waiting) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            raise Refused("it is empty" if stat.S_ISREG(status.st_mode) else "it is not a plain file")
        name = identify(file.read(HEADER_BYTES))
        file.seek(0)
        yield file, CAMERA_RAW if name == "TIFF" and RAW_EXTENSION.search(str(path)) else name


def _load_file(file: IO[bytes], name: str | None, min_side: int) -> Loaded:
    if name == "JPEG":
        image = jpeg.open_jpeg(file)
        check_size(*image.size)
        # A lossless JPEG has no quantization tables, and libjpeg cannot scale it.
        can_scale = bool(image.quantization)
        draft = image.draft(None, (min_side, min_side)) if min_side and can_scale else None
        file.seek(0)
        return Loaded(jpeg.load_jpeg(image, file.read()), _orientation(image), draft[1][2:] if draft else None)
    if name == "PNG":
        image, samples = png.load_png(file.read())
        return Loaded(samples, _orientation(image)) if samples else _from_pillow(image)
    if name == "TIFF":
        from convnet.data.images.formats import tiff

        return Loaded(*tiff.load_tiff(file))
    file_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    image = _open_with_pillow(file, name)
    check_density(image.width, image.height, file_bytes)
    if (maximum := _ppm_maximum(image)) > 255:
        return Loaded(_ppm_samples(image, file, maximum))
    if name == "BMP" and image.mode == "RGBA" and image.getextrema()[3] == (0, 0):  # The fourth byte is unused.
        image = image.convert("RGB")
    return _from_pillow(image)


def _open_with_pillow(file: IO[bytes], name: str | None) -> Image.Image:
    if name == CAMERA_RAW:
        raise camera_raw()
    if name is None:
        raise Refused(f"it is not an image, or its format is not supported; the formats are {', '.join(SUPPORTED)}")
    if name == "HTML":
        raise Refused("it is a web page, not an image; download it again")
    if name not in SUPPORTED:
        raise unsupported(f"in the format {name}")
    if name == "HEIC":
        return _open_heic(file)
    if name not in Image.OPEN:
        Image.init()
    if name not in Image.OPEN:
        raise unsupported(f"in the format {name}", "upgrade Pillow, as this version of it lacks that format")
    return Image.open(file, formats=[name])


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        from cudamat.runtime.extras import how_to_install

        raise Refused(f"it is a HEIC file, which needs the package pillow-heif; {how_to_install('heic')}") from None
    return HeifImageFile(file)


def _ppm_maximum(image: Image.Image) -> int:
    """Returns the sample that stands for white in a binary PGM or PPM file, and 0 for any other file."""
    if image.format != "PPM":
        return 0
    decoder, _, _, arguments = image.tile[0]
    return arguments[-1] if decoder == "ppm" else 65535 * (decoder == "raw" and image.mode == "I")


def _ppm_samples(image: Image.Image, file: IO[bytes], maximum: int) -> "Samples":
    import numpy as np

    from convnet.data.images.formats.samples import Samples

    mode = "RGB" if image.mode == "RGB" else "L"
    file.seek(image.tile[0][2])
    data, count = file.read(), image.height * image.width * len(mode)
    if len(data) < 2 * count:
        raise incomplete()
    values = np.frombuffer(data, ">u2", count)
    return Samples(values.reshape(image.height, image.width, -1), mode, maximum)


def _unread_file(image: Image.Image) -> bytes | None:
    """Returns the file of an image that has only been opened, so that the image is read exactly as its path is."""
    if not getattr(image, "tile", None):
        return None
    if image.fp is None or getattr(image.fp, "closed", False):
        raise Refused("its file was closed before its pixels were loaded; call its `load` method first")
    # `tell` and `decoderconfig` show that the caller has used `seek` or `draft`.
    if image.format not in REREAD_FORMATS or image.tell() or image.decoderconfig:
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read()
    image.fp.seek(position)
    return data


def _from_pillow(image: Image.Image) -> Loaded:
    check_size(*image.size)
    if not (image.width and image.height):
        raise Refused("it has no pixels")
    if image.mode == "F":
        raise unknown_range("floats")
    image.load()
    if not image.mode.startswith("I"):
        return Loaded(image, _orientation(image))
    from convnet.data.images.formats.samples import from_pillow

    return Loaded(from_pillow(image), _orientation(image))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image with damaged metadata as it is stored.
        return 1
