"""Renders predicted masks beside the true ones."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.inference.evaluation.metrics import short_name
from convnet.inference.mask_files import palette
from convnet.reports.markup import Content, Markup, tag
from convnet.reports.pictures import MAX_SIDE, embedded


def mask_picture(layer: Layer, mask: np.ndarray, label: str) -> Markup:
    """Renders a row that has a class index for each pixel."""
    image = Image.fromarray(mask.reshape(layer.shape[:2]).astype(np.uint8))
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    image.putpalette(palette(layer)[: int(mask.max()) + 1].tobytes())
    return embedded(image, label)


def mask_legend(layer: Layer, masks: Iterable[np.ndarray]) -> Content:
    """Returns the color and the name of each class that the masks have."""

    names, colors = layer.config.class_name, palette(layer)

    def entry(index: int) -> Markup:
        name = "ignored" if index >= layer.classes else short_name(names[index]) if names else f"class {index}"
        return tag("span", tag("i", style=f"background: #{colors[index].tobytes().hex()}"), name)

    indices = sorted({int(index) for mask in masks for index in np.unique(mask)})
    return tag("div", map(entry, indices), class_="legend swatches")
