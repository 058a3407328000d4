"""Writes the masks that a segmentation model predicts for image files. `convnet predict` calls it."""

import colorsys
import os
import re
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from convnet.data.images.decoding import Extent, upright_size
from convnet.data.images.preprocessing import transform_for
from convnet.data.images.regions import Region
from convnet.data.images.views import Size
from convnet.data.masks.listing import find_pairs, holds_masks, names_only_images
from convnet.formats.draft import Imported
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import gives_logits
from convnet.inference.image_inference import ImageInputs, run_on_images
from convnet.inference.runner import Request
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard
from cudamat.ops.pixel_loss import IGNORED, MAX_CLASSES

DEFAULT_FOLDER = Path("predicted_masks")
# The colors of the first classes, which are easier to tell apart than computed ones.
COLORS = (
    *((0, 0, 0), (230, 60, 60), (50, 120, 230), (250, 210, 50), (40, 160, 70), (245, 140, 30)),
    *((150, 70, 200), (90, 220, 230), (250, 160, 200), (130, 80, 40), (180, 230, 110), (20, 50, 130)),
)
GOLDEN_RATIO = 0.618034  # Hues this far apart stay distinct for any number of classes.


class MaskFile(NamedTuple):
    """Holds the paths of an image and of its mask, and the fraction of the image's pixels that each class has."""

    image: str
    mask: Path
    fractions: np.ndarray
    names: Sequence[str]


def write_masks(
    opened: Imported,
    layer: Layer,
    paths: Sequence[str],
    images: ImageInputs,
    folder: Path,
    device: str | None,
    overwrite: bool,
) -> Generator[MaskFile, None, None]:
    """Writes a palette PNG of class indices for each image, upright and of its size. Close it to stop the decoders.

    `layer` has a score for each class at each pixel, or one for the foreground.
    """
    if min(layer.shape[:2]) < 2 or layer.shape.channels > MAX_CLASSES:
        raise ConvnetError(f"{layer.label} is {layer.shape}, not a map of up to {MAX_CLASSES} classes; drop --output.")
    if images.ten_crop:
        raise ConvnetError("the masks of ten crops do not line up; drop --ten-crop.")
    request, paths = Request((layer,)), _without_masks(paths, images.names)
    outputs = _mask_paths(paths, folder)
    OverwriteGuard("predict", list(outputs.values()), overwrite, paths)
    first = opened.network.inputs_behind([layer])[0]
    threshold, colors = 0.0 if gives_logits(opened.network, layer) else 0.5, palette(layer)
    with run_on_images(opened, device, request, paths, images) as batches:
        transform = transform_for(first, first.config.preprocessing)
        for batch, arrays in batches:
            for path, row in zip(batch.paths, arrays[0] if arrays else (), strict=True):
                scores, size = row.reshape(layer.shape.channels_first), upright_size(path)
                if len(scores) == 1:
                    scores = np.concatenate([np.full_like(scores, threshold), scores])
                indices = _on_image(scores, transform.regions(Extent(size, *size), 0)[0], transform.size, size)
                _save(indices, colors, OverwriteGuard("predict", [outputs[path]], overwrite))
                counts = np.bincount(indices.ravel(), minlength=len(scores))[: len(scores)]
                yield MaskFile(path, outputs[path], counts / indices.size, layer.config.class_name)


def palette(layer: Layer) -> np.ndarray:
    """Returns an RGB color for each index from 0 to 255. A class that is named after a color has that color."""
    hues = [colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.75, 1 - index % 3 / 5) for index in range(IGNORED + 1)]
    colors = np.rint(255 * np.array(hues)).astype(np.uint8)
    colors[: len(COLORS)], colors[IGNORED] = COLORS, 255
    for index, name in enumerate(layer.config.class_name[:IGNORED]):
        if re.fullmatch("#[0-9a-f]{6}", name):
            colors[index] = list(bytes.fromhex(name[1:]))
    return colors


def _without_masks(paths: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns each image once. A data set's folder stands for its images."""
    name = os.path.expanduser(names[0])
    if not names[1:] and os.path.isdir(name) and not names_only_images(name) and holds_masks(name):
        return find_pairs(name).images
    return list(dict.fromkeys(paths))


def _mask_paths(images: Sequence[str], folder: Path) -> dict[str, Path]:
    """Mirrors the images' folders. Images that differ only in their extension keep it."""
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in images])
    whole = {path: folder / os.path.relpath(path, common) for path in images}
    uses = Counter(path.with_suffix(".png") for path in whole.values())
    return {
        image: own if uses[own := path.with_suffix(".png")] == 1 else path.with_name(f"{path.name}.png")
        for image, path in whole.items()
    }


def _on_image(scores: np.ndarray, region: Region, view: Size, image: Size) -> np.ndarray:
    """Returns the likeliest class of each of the image's pixels, and IGNORED outside the `region` that was seen."""
    left, top, right, bottom = (round(edge) for edge in region.box)
    size = max(right - left, 1), max(bottom - top, 1)
    (x, y), (width, height) = region.offset, region.size
    box = np.array([x, y, x + width, y + height]) * np.tile(scores.shape[:0:-1], 2) / np.tile(view, 2)
    indices = np.full(image[::-1], IGNORED, np.uint8)
    seen, best = indices[top : top + size[1], left : left + size[0]], np.full(size[::-1], -np.inf, np.float32)
    for index in np.unique(scores.argmax(axis=0)):
        own = np.asarray(Image.fromarray(scores[index]).resize(size, Image.Resampling.BILINEAR, tuple(box)))
        seen[own > best] = index
        np.maximum(best, own, out=best)
    return indices


def _save(indices: np.ndarray, colors: np.ndarray, guard: OverwriteGuard) -> None:
    mask = Image.fromarray(indices)
    mask.putpalette(colors.tobytes())
    with guard.replacing() as (file,):
        mask.save(file, "PNG")
