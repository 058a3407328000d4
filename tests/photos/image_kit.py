"""Writes small image files, and reads them as a network does."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.data.images.transform import ImageTransform, decode

WHOLE = ImageTransform((40, 24), (40, 24))


def smooth(rng, height=24, width=40):
    coarse = Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8))
    return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))


def views(path, transform=WHOLE, seed=0):
    """Returns an image's views, each of the shape (height, width, bands)."""
    pixels, problem = decode(transform, path if isinstance(path, Image.Image) else str(path), seed)
    assert problem is None
    return (
        np.frombuffer(pixels, np.uint8)
        .reshape(transform.views, -1, *transform.size[::-1])
        .transpose(0, 2, 3, 1)
        .astype(int)
    )


def saved(pixels, name="photo.png", orientation=None, **options):
    if orientation is not None:
        options["exif"] = exif = Image.Exif()
        exif[274] = orientation
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.ascontiguousarray(pixels))).save(name, **options)
    return name


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_png(name, width, height, depth, color_type, data, chunks=b"", interlace=0):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, interlace)) + chunks
    Path(name).write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(data)) + png_chunk(b"IEND", b"")
    )


def problem_with(name):
    pixels, problem = decode(WHOLE, name, 0)
    assert pixels == bytes(WHOLE.view_bytes)
    return problem
