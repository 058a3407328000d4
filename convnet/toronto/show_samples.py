"""`test_data_handler`: a sheet of the first cases, as an input layer gets them."""

import math
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.terminal import say
from convnet.toronto.standalone_layer import StandaloneLayer

MAX_CASES, MAX_VALUES = 100, 1 << 25
SMALLEST_SIDE, GAP = 48, 2  # in pixels of the sheet


def run(arguments: Namespace) -> int:
    lone = StandaloneLayer(arguments.layer, arguments.data)
    output = arguments.output or Path(f"{arguments.data.stem}_cases.png")
    if output.suffix.lower() != ".png":
        raise ConvnetError(f"--output is '{output}'; name a file that ends in .png.")
    guard = OverwriteGuard("test_data_handler", [output], arguments.overwrite, lone.paths)
    wanted = max(min(MAX_CASES, MAX_VALUES // lone.layer.shape.size), 1)
    lone.data.batch_size = max(wanted // max(lone.data.multiplicity, 1), 1)
    with lone.passes(arguments.device) as passes:
        views = [rows for _, (rows,) in zip(range(min(passes.views, wanted)), passes, strict=False)]
    cases = np.stack(views, axis=1).reshape(-1, lone.layer.shape.size)
    with guard.replacing() as (file,):
        Image.fromarray(_sheet(_tiles(cases, lone.layer))).save(file, "PNG")
    say(f"{arguments.data} has {lone.dataset.rows:,} rows for {lone.layer.label} ({lone.layer.shape}).")
    each = f", in {len(views)} views each" * (len(views) > 1)
    span = f"Values run from {cases.min():.4g} (black) to {cases.max():.4g} (white)"
    say(f"Drew the first {len(views[0])}{each}, in {output}. {span}.")
    return 0


def _tiles(cases: np.ndarray, layer: Layer) -> np.ndarray:
    """(case, y, x, colour) in bytes. Frames stand side by side, and so do channels, unless there are three."""
    height, width, channels = layer.frame
    if height * width == 1:
        width, channels = channels, 1
    if height == 1 and math.isqrt(width) ** 2 == width:  # a flat row of a square image, such as MNIST's
        height = width = math.isqrt(width)
    colours = 3 if channels == 3 else 1
    low, high = float(cases.min()), float(cases.max())
    shades = np.rint((cases.astype(np.float64) - low) * (255 / (high - low or 1))).astype(np.uint8)
    planes = shades.reshape(len(cases), -1, colours, height, width).transpose(0, 3, 1, 4, 2)
    zoom = max(SMALLEST_SIDE // max(height, width), 1)
    return planes.reshape(len(cases), height, -1, colours).repeat(zoom, 1).repeat(zoom, 2).repeat(3 // colours, 3)


def _sheet(tiles: np.ndarray) -> np.ndarray:
    """About square, and read row by row."""
    count, height, width = len(tiles), tiles.shape[1] + GAP, tiles.shape[2] + GAP
    columns = min(math.ceil(math.sqrt(count * height / width)), count)
    framed = np.pad(tiles, ((0, -count % columns), (0, GAP), (0, GAP), (0, 0)), constant_values=128)
    return framed.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
