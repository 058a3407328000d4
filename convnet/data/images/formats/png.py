"""Decodes a PNG file: with all of its 16 bits, with metadata of any size, and only if its data is whole."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from PIL import Image, PngImagePlugin

from convnet.data.images.formats.refusals import check_size, incomplete

if TYPE_CHECKING:
    from convnet.data.images.formats.samples import Samples

SIGNATURE_BYTES, DEPTH_OFFSET = 8, 24
BANDS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by color type
NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"IEND")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
ORIENTATION_KEYS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
# The left, the top and the two steps of each pass.
ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
MAX_DEFLATE_RATIO = 1032


def has_16_bits(header: bytes) -> bool:
    return header[DEPTH_OFFSET] == 16


def load_png(data: bytes) -> tuple[Image.Image, "Samples | None"]:
    """Returns Pillow's image and, if Pillow drops half of its bits, its samples."""
    chunks = list(_chunks(data))
    width, height, depth, color_type, _, _, is_interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    check_size(width, height)
    compressed = [chunk[8:-4] for kind, chunk in chunks if kind == b"IDAT"]
    size = _filtered_size(width, height, depth * BANDS[color_type], is_interlaced)
    if size > MAX_DEFLATE_RATIO * sum(map(len, compressed)):
        raise incomplete()
    needed = data[:SIGNATURE_BYTES] + b"".join(chunk for kind, chunk in chunks if _is_needed(kind, chunk))
    image = _decode(needed)
    # Pillow says nothing if the compressed data ends early. Inflating it again is slow, and seldom needed.
    may_end_early = is_interlaced or image.getpixel((0, height - 1)) == _sentinel(image.mode)
    if may_end_early and _inflated_size(b"".join(compressed), size) < size:
        raise incomplete()
    if color_type == 0 and depth in (2, 4) and "transparency" in image.info:  # Pillow scales all but this value.
        image.info["transparency"] *= 255 // (2**depth - 1)
    return image, _color_samples(image, needed, color_type) if depth == 16 and color_type else None


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields each chunk's type, and the chunk with its length, type and checksum."""
    position, kind = SIGNATURE_BYTES, b""
    while kind != b"IEND" and position + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunk = memoryview(data)[position : (position := position + length + 12)]
        if kind == b"IDAT" and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise incomplete()
        yield kind, chunk


def _is_needed(kind: bytes, chunk: memoryview) -> bool:
    """Returns whether a chunk affects the pixels. Pillow refuses a file with much text or a large color profile."""
    if kind not in TEXT_CHUNKS:
        return kind in NEEDED_CHUNKS
    text = bytes(chunk[8:-4])
    if len(text) > PngImagePlugin.MAX_TEXT_MEMORY // 2 or not text.startswith(ORIENTATION_KEYS):
        return False
    text, limit = text.partition(b"\0")[2], PngImagePlugin.MAX_TEXT_CHUNK
    if kind == b"tEXt" or (kind == b"iTXt" and text[:1] == b"\0"):
        return True
    try:
        return _inflated_size(text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1], limit) < limit
    except zlib.error:
        return False


def _filtered_size(width: int, height: int, bits: int, is_interlaced: bool) -> int:
    """Returns how many bytes the image's data inflates to."""
    passes = ADAM7 if is_interlaced else [(0, 0, 1, 1)]
    sizes = [(len(range(left, width, x)), len(range(top, height, y))) for left, top, x, y in passes]
    return sum(rows * (1 + -(-columns * bits // 8)) for columns, rows in sizes if columns)


def _inflated_size(compressed: bytes, limit: int) -> int:
    return len(zlib.decompressobj().decompress(compressed, limit))


def _decode(data: bytes, raw_mode: str | None = None) -> Image.Image:
    image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    if raw_mode:
        tile = image.tile[0]  # This is a plain tuple before Pillow 11.
        image.tile = [tile._replace(args=raw_mode) if hasattr(tile, "_replace") else (*tile[:3], raw_mode)]
    pixels = Image.new(image.mode, image.size, None)
    pixels.putpixel((0, image.height - 1), _sentinel(image.mode))
    image.im = pixels.im
    image.load()
    return image


def _sentinel(mode: str) -> int | tuple[int, ...]:
    """Returns an uncommon color. It is put into the last row, where it stays if that row is never decoded."""
    bands = Image.getmodebands(mode)
    return (173, 59, 211, 97)[:bands] if bands > 1 else 173


def _color_samples(image: Image.Image, data: bytes, color_type: int) -> "Samples":
    """Decodes the file again for the low bytes: they are the ones that Pillow keeps of little-endian samples."""
    import numpy as np

    from convnet.data.images.formats.samples import Samples, with_color_key

    if BANDS[color_type] == 2:
        values = np.asarray(_decode(data, "RGBA")).view(">u2")
        return Samples(values[..., :1], "L", alpha=values[..., 1])
    values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(_decode(data, f"{image.mode};16L"))
    alpha = values[..., 3] if image.mode == "RGBA" else None
    return with_color_key(Samples(values[..., :3], "RGB", alpha=alpha), image)
