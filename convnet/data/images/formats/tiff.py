"""Decodes a TIFF file as its tags declare: the bit depth, the sign, the meaning of the samples and their layout."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT, TiffFile, TiffPage

from convnet.data.images.formats.refusals import (
    camera_raw,
    check_density,
    check_size,
    incomplete,
    unknown_range,
    unsupported,
)
from convnet.data.images.formats.samples import Samples, from_integers
from convnet.data.images.formats.tiff_segments import BYTE_CODECS, read_samples

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # A bad file gets only our own message.

PHOTOMETRIC_TAG, ORIENTATION_TAG, STRIP_BYTE_COUNTS_TAG, DNG_VERSION_TAG = 262, 274, 279, 50706
MODES = {  # Pillow's mode, and the number of bands
    PHOTOMETRIC.MINISWHITE: ("L", 1),
    PHOTOMETRIC.MINISBLACK: ("L", 1),
    PHOTOMETRIC.PALETTE: ("P", 1),
    PHOTOMETRIC.RGB: ("RGB", 3),
    PHOTOMETRIC.SEPARATED: ("CMYK", 4),
    PHOTOMETRIC.YCBCR: ("YCbCr", 3),
}
# No valid file has more bytes of pixels for each byte that it stores.
MAX_RATIOS = {
    COMPRESSION.NONE: 1,
    COMPRESSION.PACKBITS: 64,
    COMPRESSION.DEFLATE: 1032,
    COMPRESSION.ADOBE_DEFLATE: 1032,
    COMPRESSION.JPEG: 2048,
    COMPRESSION.LZW: 4096,
    COMPRESSION.LZMA: 8192,
    COMPRESSION.ZSTD: 32768,
}
MAX_SAMPLES_PER_PIXEL = 8
PLAIN_LAYOUTS = (PHOTOMETRIC.MINISBLACK, 1, 8, PLANARCONFIG.CONTIG), (PHOTOMETRIC.RGB, 3, 8, PLANARCONFIG.CONTIG)
# The first three are CCITT's, whose names differ between versions of tifffile.
IMAGE_CODECS = 2, 3, 4, COMPRESSION.OJPEG, COMPRESSION.JPEG
CHANNEL_COUNT = re.compile(r'(?:\nchannels=|\bSizeC=")(\d{1,9})')


def has_16_bits(file: IO[bytes]) -> bool:
    with _main_page(file) as page:
        return page.bitspersample >= 16


def load_tiff(file: IO[bytes]) -> tuple[Image.Image | Samples, int]:
    """Returns the pixels, and the EXIF orientation that is still to be applied to them."""
    with _main_page(file) as page:
        if page.compression == COMPRESSION.NONE:
            _ignore_stale_tags(page)
        _check(page)
        if _needs_samples(page):
            return _samples(page), int(page.tags.valueof(ORIENTATION_TAG, 1))
        file.seek(0)
        try:
            image = TiffImagePlugin.TiffImageFile(file)
        except SyntaxError:
            raise unsupported(_describe(page)) from None
        image.seek(page.index)
        image.load()  # This also turns the image upright.
        return image, 1


@contextlib.contextmanager
def _main_page(file: IO[bytes]) -> Iterator[TiffPage]:
    """Yields the first image that is not a thumbnail."""
    file.seek(0)
    with TiffFile(file, name="image.tif", is_lsm=False, is_ndpi=False, is_scanimage=False) as tiff:
        if not tiff.pages:
            raise incomplete()
        first = tiff.pages.first
        if DNG_VERSION_TAG in first.tags or (first.is_reduced and first.subifds):
            raise camera_raw()
        page = next((page for page in tiff.pages if not page.is_reduced), first)
        if any(each.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) for each in [page, *(page.pages or ())]):
            raise camera_raw()
        yield page


def _ignore_stale_tags(page: TiffPage) -> None:
    """Ignores, as viewers do, a predictor in an uncompressed file, and strip sizes that are missing or too large."""
    page.predictor = PREDICTOR.NONE
    if page.is_tiled or page.is_subsampled or not (page.rowsperstrip and isinstance(page.bitspersample, int)):
        return
    row_bytes, step = math.ceil(page.imagewidth * page.shaped[-1] * page.bitspersample / 8), page.rowsperstrip
    tops = itertools.cycle(range(0, page.imagelength, step))  # Each plane starts again at the top.
    sizes = [row_bytes * min(step, page.imagelength - top) for _, top in zip(page.dataoffsets, tops, strict=False)]
    stated = page.databytecounts if STRIP_BYTE_COUNTS_TAG in page.tags else sizes
    page.databytecounts = tuple(min(size, count or size) for size, count in zip(sizes, stated, strict=False))


def _check(page: TiffPage) -> None:
    """Refuses what cannot be read, before any memory is allocated for it."""
    check_size(page.imagewidth, page.imagelength * page.imagedepth)
    check_size(page.tilewidth, page.tilelength)
    if page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.INT, SAMPLEFORMAT.VOID):
        raise unknown_range("floats")
    if not isinstance(page.bitspersample, int) or page.samplesperpixel > MAX_SAMPLES_PER_PIXEL:
        raise unsupported(_describe(page))
    if page.samplesperpixel > 1 and page.planarconfig not in (PLANARCONFIG.CONTIG, PLANARCONFIG.SEPARATE):
        raise unsupported(f"a TIFF file with the planar configuration {page.planarconfig}")
    if _has_channels_in_pages(page):
        raise unsupported("a stack of several channels", "save one channel, or three as RGB")
    if not (page.imagewidth and page.imagelength):
        raise incomplete()
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))[: math.prod(page.chunked)]
    file_size = page.parent.filehandle.size
    if len(segments) < math.prod(page.chunked) or not all(at and 0 < size <= file_size - at for at, size in segments):
        raise incomplete()
    if page.compression in IMAGE_CODECS:
        check_density(page.imagewidth, page.imagelength, file_size)
    bands = 1 if page.is_subsampled else page.samplesperpixel
    needed = page.imagewidth * page.imagelength * bands * page.bitspersample // 8
    if needed > MAX_RATIOS.get(page.compression, math.inf) * min(sum(size for _, size in segments), file_size):
        raise incomplete()


def _needs_samples(page: TiffPage) -> bool:
    """Returns False if Pillow is to decode the image. It alone has the image codecs, and is quickest for plain LZW."""
    is_bytes = page.bitspersample <= 8 and page.sampleformat != SAMPLEFORMAT.INT
    if page.compression in BYTE_CODECS and page.photometric in MODES and not page.is_subsampled:
        layout = page.photometric, page.samplesperpixel, page.bitspersample, page.planarconfig
        is_plain = is_bytes and layout in PLAIN_LAYOUTS and not page.parent.is_bigtiff
        return not (is_plain and page.compression == COMPRESSION.LZW)
    is_raw_ycbcr = page.is_subsampled and page.compression == COMPRESSION.NONE
    has_extra_planes = page.extrasamples and page.planarconfig == PLANARCONFIG.SEPARATE
    if not is_bytes or is_raw_ycbcr or has_extra_planes or page.compression not in (*BYTE_CODECS, *IMAGE_CODECS):
        raise unsupported(_describe(page))
    return False


def _has_channels_in_pages(page: TiffPage) -> bool:
    """Returns whether each channel is a page, as in ImageJ and OME-TIFF. The first page is then not a whole image."""
    channels = CHANNEL_COUNT.search(page.description)
    return bool(channels and int(channels[1]) > page.samplesperpixel and page.parent.pages.is_multipage)


def _samples(page: TiffPage) -> Samples:
    mode, bands = MODES[page.photometric]
    extras = [*page.extrasamples] or [EXTRASAMPLE.UNASSALPHA] * (page.samplesperpixel == bands + 1)
    has_alpha = page.samplesperpixel > bands and bool(extras) and extras[0] != EXTRASAMPLE.UNSPECIFIED
    if page.samplesperpixel < bands or (bands == 1 and page.samplesperpixel > 1 + has_alpha):
        raise unsupported(_describe(page), "save one channel, or three as RGB")
    if page.bitspersample > 16 and page.bitspersample not in (32, 64):
        raise unknown_range(f"integers of {page.bitspersample} bits")
    values, maximum = read_samples(page), 2 ** min(page.bitspersample, 16) - 1
    if page.bitspersample > 16:
        values = from_integers(values)
    alpha = values[..., bands] if has_alpha else None
    if mode == "P":
        palette = page.colormap.T  # It has 16 bits, though some programs store bytes in it.
        colors = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[values[..., 0]]
        return Samples(colors, "RGB", 255, None if alpha is None else (alpha * (255 / maximum)).astype(np.uint8))
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and PHOTOMETRIC_TAG in page.tags
    is_premultiplied = has_alpha and extras[0] == EXTRASAMPLE.ASSOCALPHA
    return Samples(values[..., :bands], mode, maximum, alpha, is_premultiplied, is_inverted)


def _describe(page: TiffPage) -> str:
    photometric, compression = (getattr(value, "name", value) for value in (page.photometric, page.compression))
    return (
        f"a TIFF file with {page.samplesperpixel} channels of {page.bitspersample} bits "
        f"(photometric interpretation {photometric}, compression {compression})"
    )
