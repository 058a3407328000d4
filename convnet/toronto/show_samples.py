"""Draws a contact sheet of the first samples as an input layer gets them, for `test_data_handler`."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.toronto.standalone_layer import StandaloneLayer

MAX_SAMPLES, MAX_VALUES = 100, 1 << 25
MIN_SIDE, GAP = 48, 2  # in pixels of the sheet


def draw_samples(
    data_path: Path, layer_path: Path, output: Path | None = None, overwrite: bool = False, device: str | None = None
) -> None:
    standalone = StandaloneLayer(layer_path, data_path)
    output = output or Path(f"{data_path.stem}_cases.png")
    if output.suffix.lower() != ".png":
        raise ConvnetError(f"--output is '{output}'; name a file that ends in .png.")
    guard = OverwriteGuard("test_data_handler", [output], overwrite, standalone.paths)
    wanted = max(min(MAX_SAMPLES, MAX_VALUES // standalone.layer.shape.size), 1)
    standalone.data.batch_size = max(wanted // max(standalone.data.multiplicity, 1), 1)
    with standalone.passes(device) as passes:
        views = [rows for _, (rows,) in zip(range(min(passes.views, wanted)), passes, strict=False)]
    samples = np.stack(views, axis=1).reshape(-1, standalone.layer.shape.size)
    with guard.replacing() as (file,):
        Image.fromarray(_sheet(_tiles(samples, standalone.layer))).save(file, "PNG")
    log_progress(
        f"{data_path} has {standalone.dataset.rows:,} rows for {standalone.layer.label} ({standalone.layer.shape})."
    )
    each = f", in {len(views)} views each" * (len(views) > 1)
    span = f"Values run from {samples.min():.4g} (black) to {samples.max():.4g} (white)"
    log_progress(f"Drew the first {len(views[0])}{each}, in {output}. {span}.")


def _tiles(samples: np.ndarray, layer: Layer) -> np.ndarray:
    """Returns NHWC bytes. Frames stand side by side, and so do channels, unless there are three."""
    height, width, channels = layer.frame
    if height * width == 1:
        width, channels = channels, 1
    if height == 1 and math.isqrt(width) ** 2 == width:  # a flat row of a square image, such as MNIST's
        height = width = math.isqrt(width)
    colors = 3 if channels == 3 else 1
    low, high = float(samples.min()), float(samples.max())
    shades = np.rint((samples.astype(np.float64) - low) * (255 / (high - low or 1))).astype(np.uint8)
    planes = shades.reshape(len(samples), -1, colors, height, width).transpose(0, 3, 1, 4, 2)
    zoom = max(MIN_SIDE // max(height, width), 1)
    return planes.reshape(len(samples), height, -1, colors).repeat(zoom, 1).repeat(zoom, 2).repeat(3 // colors, 3)


def _sheet(tiles: np.ndarray) -> np.ndarray:
    """Arranges the tiles row by row, in a sheet that is about square."""
    count, height, width = len(tiles), tiles.shape[1] + GAP, tiles.shape[2] + GAP
    columns = min(math.ceil(math.sqrt(count * height / width)), count)
    framed = np.pad(tiles, ((0, -count % columns), (0, GAP), (0, GAP), (0, 0)), constant_values=128)
    return framed.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
