"""Interprets the uint8 arrays that a program passes in, which are pixels and so get the model's preprocessing."""

import numpy as np

from convnet.data.images.pixel_arrays import BANDS
from convnet.data.images.preprocessing import transform_for
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import statistics_for
from convnet.support.errors import ConvnetError


def as_batch(pixels: np.ndarray, layer: Layer) -> np.ndarray:
    """Returns an (N, H, W, bands) view of one image or a batch, of any size, with its channels first or last.

    Where the shape allows several readings, one that has the layer's own shape wins.
    """
    shape, own = pixels.shape, layer.shape.channels_first
    if shape[1:] in (own, (layer.shape.size,)) or (own[0] == 1 and shape[1:] == own[1:]):
        return np.moveaxis(pixels.reshape(len(pixels), *own), 1, 3)
    batch = pixels
    if pixels.ndim == 2:
        batch = pixels[None, ..., None]
    elif pixels.ndim == 3:
        is_one_image = shape[2] in BANDS or shape[0] == own[0]
        batch = pixels[None] if is_one_image else pixels[..., None]
    if batch.ndim == 4 and all(batch.shape[1:]):
        if batch.shape[3] in BANDS and batch.shape[1:] != own:
            return batch
        if batch.shape[1] in BANDS:
            return np.moveaxis(batch, 1, 3)
    raise ConvnetError(
        f"the uint8 input has the shape {shape}; give an image as (H, W) or (H, W, C), or a batch as (N, H, W, C) or "
        "(N, C, H, W), with up to 4 channels."
    )


def fits_as_it_is(batch: np.ndarray, layer: Layer) -> bool:
    """Returns whether the images have the layer's shape, and its preprocessing would neither resize nor crop them."""
    box = transform_for(layer, layer.config.preprocessing).box
    return batch.shape[1:] == tuple(layer.shape) and box == (layer.shape.width, layer.shape.height)


def in_layer_order(rows: np.ndarray, layer: Layer) -> np.ndarray:
    """Returns rows of red, green and blue planes with their colors in the order that the layer takes."""
    if not (layer.config.preprocessing.bgr and layer.frame.channels == 3):
        return rows
    return rows.reshape(len(rows), layer.frames, 3, layer.frame.size // 3)[:, :, ::-1].reshape(rows.shape)


def normalized(rows: np.ndarray, layer: Layer) -> np.ndarray:
    """Returns the floats that the layer gets for rows of bytes of its own size."""
    mean, std = statistics_for(layer, layer.config.preprocessing)
    planes = in_layer_order(rows, layer).reshape(len(rows), len(mean), -1).astype(np.float32)
    return ((planes - mean[:, None]) / std[:, None]).reshape(rows.shape)
