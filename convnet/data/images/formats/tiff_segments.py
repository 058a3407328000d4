"""Reads the samples in a TIFF image's strips or tiles.

Without the large imagecodecs package, tifffile can neither decompress LZW nor unpack samples that are not whole bytes.
For those files Pillow's libtiff decompresses the bytes, and they are unpacked here.
"""

import io
import itertools
import math
import struct

import numpy as np
from PIL import Image, TiffImagePlugin
from tifffile import COMPRESSION, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT, TiffPage

TIFFFILE_CODECS = (COMPRESSION.NONE, COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE)
BYTE_CODECS = (*TIFFFILE_CODECS, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD)
WHOLE_BYTES = (8, 16, 32, 64)


def read_samples(page: TiffPage) -> np.ndarray:
    """Returns integers of the shape (height, width, samples)."""
    if page.compression in TIFFFILE_CODECS and page.bitspersample in WHOLE_BYTES:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    else:
        planes = [_read_plane(page, plane) for plane in range(page.shaped[0])]
    return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)


def _read_plane(page: TiffPage, plane: int) -> np.ndarray:
    """Reads one plane. A strip is treated as a tile of the image's width, and only the last may have fewer rows."""
    height, width = page.imagelength, page.imagewidth
    rows, columns = (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, height), width)
    down, across = math.ceil(height / rows), math.ceil(width / columns)
    bands = page.samplesperpixel if page.planarconfig == PLANARCONFIG.CONTIG else 1
    file, segments = page.parent.filehandle, []
    for index in range(plane * down * across, (plane + 1) * down * across):
        file.seek(page.dataoffsets[index])
        segments.append(file.read(page.databytecounts[index]))
    size = math.ceil(columns * bands * page.bitspersample / 8), down * across * rows if page.is_tiled else height
    values = _unpack(page, _decompress(page, segments, size, rows), columns * bands).reshape(-1, columns, bands)
    if page.predictor == PREDICTOR.HORIZONTAL:
        values = values.cumsum(axis=1, dtype=values.dtype)
    if page.is_tiled:
        values = values.reshape(down, across, rows, columns, bands).swapaxes(1, 2).reshape(down * rows, -1, bands)
    return values[:height, :width]


def _decompress(page: TiffPage, segments: list[bytes], size: tuple[int, int], rows: int) -> np.ndarray:
    """Returns the rows of bytes in the segments, by presenting them to libtiff as the strips of an 8-bit image."""
    sizes = [len(segment) for segment in segments]
    offsets = list(itertools.accumulate(sizes, initial=8))
    end, count = offsets.pop(), len(segments)
    lists = struct.pack(f"<{2 * count}I", *offsets, *sizes)
    tags = {
        256: (1, size[0]),  # ImageWidth
        257: (1, size[1]),  # ImageLength
        258: (1, 8),  # BitsPerSample
        259: (1, page.compression),
        262: (1, 1),  # PhotometricInterpretation
        266: (1, page.fillorder),
        273: (count, end if count > 1 else offsets[0]),  # StripOffsets
        278: (1, rows),  # RowsPerStrip
        279: (count, end + 4 * count if count > 1 else sizes[0]),  # StripByteCounts
    }
    entries = [struct.pack("<HHII", tag, 4, *entry) for tag, entry in tags.items()]
    directory = end + len(lists)
    data = b"".join(
        [b"II*\0", struct.pack("<I", directory), *segments, lists, bytes([len(tags), 0]), *entries, bytes(4)]
    )
    image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
    # If Pillow allocated the image, it would count each byte as a pixel against its limit.
    image.im = Image.new("L", size).im
    return np.asarray(image)


def _unpack(page: TiffPage, rows: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` samples of each row of bytes. Packed samples start at the highest bit."""
    bits, kind = page.bitspersample, "i" if page.sampleformat == SAMPLEFORMAT.INT else "u"
    if bits in WHOLE_BYTES:
        return rows.view(f"{page.parent.byteorder}{kind}{bits // 8}").astype(f"{kind}{bits // 8}", copy=False)
    first, skipped = np.divmod(np.arange(count, dtype=np.uint32) * np.uint32(bits), np.uint32(8))
    values = np.empty((len(rows), count), f"{kind}{1 if bits < 8 else 2}")
    for row, out in zip(np.pad(rows, ((0, 0), (0, 3))), values, strict=True):
        words = np.ndarray(len(row) - 3, ">u4", row, strides=1)  # A word starts at each byte.
        out[:] = (words[first] << skipped).view(f"{kind}4") >> (32 - bits)
    return values
