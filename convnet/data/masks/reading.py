"""Reads a mask file as an integer for each pixel: its gray level, its palette index, or the code of its color."""

import contextlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from convnet.data.images.decoding import EXIF_TRANSPOSES, explain
from convnet.data.images.formats.loading import Source, jpeg_header, load
from convnet.data.images.formats.refusals import Refused
from convnet.data.images.formats.samples import Samples
from convnet.support.errors import ConvnetError

COLOR = 1 << 24  # A color's code is this plus 0xRRGGBB. A gray color's code is its level.
WHITE = 255
JPEG_BLOCK, MAX_JPEG_NOISE, MAX_JPEG_FAULTS = 8, 64, 0.1
# Smooth resizing leaves at least this many values that form no area, on at most this fraction of the pixels.
MIN_BLENDS, MIN_BLENDS_OF_BINARY, MAX_BLENDED_FRACTION = 16, 2, 0.25


class Mask(NamedTuple):
    """Holds the pixels' `codes` as they are stored, the distinct `values` among them, and any `palette`."""

    codes: np.ndarray
    values: np.ndarray
    orientation: int
    is_thresholded: bool
    palette: bytes


def read_mask(source: Source, name: str) -> Mask:
    """Reads a mask. One of black and white that JPEG or smooth resizing has blurred is made binary again."""
    try:
        stored, orientation, _ = load(source)
        if isinstance(stored, Samples) and (indices := _palette_indices(source, stored)) is not None:
            codes, orientation = indices, 1
        elif isinstance(stored, Samples):
            is_wide = stored.maximum > WHITE or stored.colors.dtype.kind == "i"
            codes = _of_samples(stored.colors) if is_wide else _of_image(stored.to_image(0))
        elif jpeg_header(source) if isinstance(source, str) else source.format == "JPEG":
            codes = _of_jpeg(np.asarray(stored.convert("RGB")))
        else:
            codes = _of_image(stored)
        if is_thresholded := _is_blurred_binary(codes, values := distinct(codes)):
            values = distinct(codes := _binary(codes))
        palette = bytes(stored.getpalette() or ()) if isinstance(stored, Image.Image) and stored.mode == "P" else b""
        return Mask(codes, values, orientation, is_thresholded, palette)
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise ConvnetError(f"cannot read the mask {name}: {explain(error)}.") from None


def code_of(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Returns the code of each color."""
    if (is_gray := (red == green) & (green == blue)).all():
        return red
    return np.where(is_gray, red, COLOR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue)


def upright(pixels: Image.Image, orientation: int) -> Image.Image:
    return pixels.transpose(EXIF_TRANSPOSES[orientation][0]) if orientation in EXIF_TRANSPOSES else pixels


def distinct(codes: np.ndarray) -> np.ndarray:
    """Returns the sorted values. It sorts only one pixel of each run."""
    flat = codes.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _palette_indices(source: Source, samples: Samples) -> np.ndarray | None:
    """Returns the upright indices of a TIFF file with a palette, which `load` has replaced by their colors."""
    if (samples.mode, samples.maximum) != ("RGB", WHITE) or not isinstance(source, str):
        return None
    with contextlib.suppress(OSError), Image.open(source, formats=["TIFF"]) as image:
        return np.asarray(image) if image.mode == "P" else None
    return None


def _of_samples(colors: np.ndarray) -> np.ndarray:
    if colors.min() < 0:
        raise Refused(f"it holds {colors.min()}, but classes count from 0; mark ignored pixels with 255")
    if (colors == colors[..., :1]).all():
        return colors[..., 0].astype(np.int32)
    if colors.shape[2] != 3 or colors.max() > WHITE:
        raise Refused("it has 16-bit colors; save it as a gray PNG of class indices")
    return code_of(*np.moveaxis(colors, 2, 0))


def _of_image(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", "P", "1"):
        return np.asarray(image.convert("L") if image.mode == "1" else image)
    *colors, alpha = map(np.asarray, image.convert("RGBA").split())
    codes = code_of(*colors)
    if alpha.min() == alpha.max():
        return codes * bool(alpha.max() or distinct(codes)[1:].size)
    return alpha if codes.min() == codes.max() else np.where(alpha > 0, codes, 0)


def _of_jpeg(colors: np.ndarray) -> np.ndarray:
    """Returns a JPEG's black and white. Its blocks without an edge are flat, which those of class indices are not."""
    gray = colors[..., 1]
    rows, columns = (side // JPEG_BLOCK for side in gray.shape)
    blocks = gray[: rows * JPEG_BLOCK, : columns * JPEG_BLOCK].reshape(rows, JPEG_BLOCK, columns, JPEG_BLOCK)
    low, high = blocks.min(axis=(1, 3)), blocks.max(axis=(1, 3))
    dark = high[high < MAX_JPEG_NOISE]
    is_gray = (low >= MAX_JPEG_NOISE) & (high <= WHITE - MAX_JPEG_NOISE)
    is_flat = not dark.size or (dark != dark.min()).mean() <= (MAX_JPEG_FAULTS if gray.max() > WHITE // 2 else 0)
    is_colored = np.abs(colors[..., ::2].astype(np.int16) - gray[..., None]).max() > MAX_JPEG_NOISE
    if is_colored or is_gray.any() or not is_flat or (dark.size and dark.min() > JPEG_BLOCK):
        raise Refused(
            "it is a JPEG, whose lossy compression has changed its classes; only black and white survive that. Save "
            "the original masks as PNG"
        )
    return _binary(gray)


def _binary(gray: np.ndarray) -> np.ndarray:
    return (gray > WHITE // 2) * np.uint8(WHITE)


def _is_blurred_binary(codes: np.ndarray, values: np.ndarray) -> bool:
    """Returns whether the mask is black and white with gray edges. It refuses any other whose edges are blended."""
    if len(values) < 2 + MIN_BLENDS_OF_BINARY or values[values != WHITE].max() <= WHITE // 2:
        return False
    center = codes[1:-1, 1:-1]
    neighbors = codes[:-2, 1:-1], codes[2:, 1:-1], codes[1:-1, :-2], codes[1:-1, 2:]
    solid = np.unique(center[np.logical_and.reduce([center == neighbor for neighbor in neighbors])])
    blends = np.setdiff1d(values, solid)
    if np.isin(codes, blends).mean() > MAX_BLENDED_FRACTION and len(values) <= WHITE:
        return False
    if values[-1] <= WHITE and {*solid.tolist()} <= {0, WHITE}:
        return True
    if len(blends) >= max(MIN_BLENDS, len(solid)):
        raise Refused(
            f"it has {len(values):,} values, most of them blends at the edges between classes, as lossy compression or "
            "smooth resizing leaves. Save the original masks as PNG, and resize them only by the nearest pixel"
        )
    return False
