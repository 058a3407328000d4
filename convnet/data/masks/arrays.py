"""Presents the masks among a program's arrays as images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from convnet.data.arrays import Arrays
from convnet.data.images.formats.loading import Source
from convnet.data.images.formats.samples import MAX_16_BITS
from convnet.data.masks.reading import read_mask
from convnet.data.masks.survey import names_of
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import FLOAT32


def mask_sources(arrays: Arrays) -> list[Source]:
    """Returns each target as a path or a Pillow image. An array is (H, W), (1, H, W), (H, W, 1) or RGB bytes."""
    return [_as_source(mask, f"mask {at} (from 0) of {arrays.name}") for at, mask in enumerate(arrays.targets)]


class MaskArray:
    """Gives the masks of images that are not resized, and so must have the layer's size."""

    dtype = FLOAT32

    def __init__(self, origin: str, masks: Sequence[Source], layer: Layer) -> None:
        self._masks, self._names, self.row_shape = masks, names_of(origin, masks), list(layer.shape[:2])
        self.name, self.count, self.width = f"the masks of {origin}", len(masks), layer.row.size

    def read(self, rows: np.ndarray) -> np.ndarray:
        masks = [read_mask(self._masks[row], self._names[row]).codes for row in rows]
        for row, mask in zip(rows, masks, strict=True):
            if list(mask.shape) != self.row_shape:
                raise ConvnetError(
                    f"{self._names[row]} has the shape {mask.shape}, but the network gives {tuple(self.row_shape)}; "
                    "resize it by the nearest pixel."
                )
        return np.stack(masks).reshape(len(rows), -1)


def _as_source(mask: Any, name: str) -> Source:
    if isinstance(mask, str | os.PathLike):
        return os.path.expanduser(os.fspath(mask))
    if isinstance(mask, Image.Image):
        return mask
    values = np.asarray(mask)
    if values.ndim == 3 and values.shape[2] == 3 and values.shape[0] > 1 and values.dtype == np.uint8:
        return Image.fromarray(values)
    if values.ndim == 3 and 1 in values.shape[::2]:
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ConvnetError(
            f"{name} is {values.dtype} of the shape {values.shape}; give (H, W) class indices, and not one-hot vectors."
        )
    is_whole = values == np.floor(values) if values.dtype.kind == "f" else True
    if (is_bad := ~((values >= 0) & (values <= np.int32(MAX_16_BITS)) & is_whole)).any():
        raise ConvnetError(
            f"{name} holds {values[is_bad][0]:g}; give each pixel its class index, or 255 if it is to be ignored."
        )
    return Image.fromarray(values.astype(np.uint8 if values.max() <= 255 else np.uint16, copy=False))
