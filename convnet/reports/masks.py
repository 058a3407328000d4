"""Renders predicted masks beside the true ones."""

import colorsys
from collections.abc import Iterable

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.inference.evaluation.metrics import short_name
from convnet.reports.markup import Content, Markup, tag
from convnet.reports.pictures import MAX_SIDE, embedded

GOLDEN_RATIO = 0.618034  # Steps of this fraction of the hue circle keep any number of colors apart.
# The colors of the first classes, which are easier to tell apart than computed ones.
COLORS = (
    *((120, 130, 145), (230, 60, 60), (50, 120, 230), (250, 210, 50), (40, 160, 70), (245, 140, 30)),
    *((150, 70, 200), (90, 220, 230), (250, 160, 200), (130, 80, 40), (180, 230, 110), (20, 50, 130)),
)
IGNORED_COLOR = (0, 0, 0)


def color_of(layer: Layer, index: int) -> tuple[int, ...]:
    if not 0 <= index < layer.classes:
        return IGNORED_COLOR
    if index < len(COLORS):
        return COLORS[index]
    saturation, value = ((0.9, 0.6), (0.35, 0.95), (0.7, 0.85))[index % 3]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, saturation, value))


def mask_picture(layer: Layer, mask: np.ndarray, label: str) -> Markup:
    """Renders a row that has a class index for each pixel."""
    image = Image.fromarray(mask.reshape(layer.shape[:2]).astype(np.uint8))
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    image.putpalette([part for index in range(int(mask.max()) + 1) for part in color_of(layer, index)])
    return embedded(image, label)


def mask_legend(layer: Layer, masks: Iterable[np.ndarray]) -> Content:
    """Returns the color and the name of each class that the masks have."""

    def entry(index: int) -> Markup:
        names, color = layer.config.class_name, " ".join(map(str, color_of(layer, index)))
        name = "ignored" if index >= layer.classes else short_name(names[index]) if names else f"class {index}"
        return tag("span", tag("i", style=f"background: rgb({color})"), name)

    indices = sorted({int(index) for mask in masks for index in np.unique(mask)})
    return tag("div", map(entry, indices), class_="legend swatches")
