"""Packs images into an HDF5 file, for `image2hdf5`."""

import contextlib
from pathlib import Path

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.raw_transforms import Choice, RawImageTransform
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.progress_bar import ProgressBar, no_bar

SLAB_BYTES, MAX_PER_SLAB = 64 << 20, 1024  # One slab is decoded while the one before is written.


def pack_images(
    listing: Path,
    output: Path,
    resize: int,
    crop: int,
    bit_depth: int = 0,
    columns: Columns = DETECTED,
    overwrite: bool = False,
    bar: ProgressBar = no_bar,
) -> None:
    """Writes a uint8 row per listed image: its center `crop`, once its shorter side is scaled to `resize`."""
    if not crop <= resize <= MAX_RESIZE:
        raise ConvnetError(f"--resize is {resize}; it must be from --crop, which is {crop}, to {MAX_RESIZE}.")
    paths = read_paths(listing, columns=columns)
    transform = RawImageTransform((crop, crop), 3, (resize, resize), bit_depth=checked_bit_depth(paths, bit_depth))
    guard = OverwriteGuard("image2hdf5", [output], overwrite, [listing, *paths])
    slab = min(max(SLAB_BYTES // transform.view_bytes, 1), MAX_PER_SLAB)
    with (
        guard.replacing_hdf5() as file,
        contextlib.closing(Decoders(transform, len(paths))) as decoders,
        bar(len(paths)) as advance,
    ):

        def start(first: int) -> Pending:
            return decoders.submit([(path, Choice()) for path in paths[first : first + slab]])

        data, following = file.create_dataset("data", (len(paths), transform.view_bytes), np.uint8), start(0)
        for first in range(0, len(paths), slab):
            current, following = following, start(first + slab)
            pixels, problems = current.result()
            for position, problem in problems.items():
                raise ConvnetError(f"cannot read {paths[first + position]}: {problem}. Fix or remove it.")
            data[first : first + len(pixels)] = pixels
            advance(len(pixels))
    log_progress(f"Wrote {len(paths):,} images of 3x{crop}x{crop} to {output}.")
