"""`image2hdf5`."""

import contextlib
from argparse import Namespace

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.raw_transforms import Choice, ImageCut
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.reports import summary
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard

SLAB_BYTES, MAX_PER_SLAB = 64 << 20, 1024  # one slab is decoded while the one before is written


def run(arguments: Namespace) -> int:
    resize, crop, console = arguments.resize, arguments.crop, summary.open_console()
    if not crop <= resize <= MAX_RESIZE:
        raise ConvnetError(f"--resize is {resize}; it must be from --crop, which is {crop}, to {MAX_RESIZE}.")
    paths = read_paths(arguments.input, columns=Columns.of(arguments))
    cut = ImageCut((crop, crop), 3, (resize, resize), bit_depth=checked_bit_depth(paths, arguments.bit_depth or 0))
    guard = OverwriteGuard("image2hdf5", [arguments.output], arguments.overwrite, [arguments.input, *paths])
    slab = min(max(SLAB_BYTES // cut.view_bytes, 1), MAX_PER_SLAB)
    with (
        guard.replacing_hdf5() as file,
        contextlib.closing(Decoders(cut, len(paths))) as decoders,
        summary.counting(console, len(paths)) as advance,
    ):

        def start(first: int) -> Pending:
            return decoders.submit([(path, Choice()) for path in paths[first : first + slab]])

        data, following = file.create_dataset("data", (len(paths), cut.view_bytes), np.uint8), start(0)
        for first in range(0, len(paths), slab):
            current, following = following, start(first + slab)
            pixels, problems = current.result()
            for position, problem in problems.items():
                raise ConvnetError(f"cannot read {paths[first + position]}: {problem}. Fix or remove it.")
            data[first : first + len(pixels)] = pixels
            advance(len(pixels))
    console.print(f"Wrote {len(paths):,} images of 3x{crop}x{crop} to {arguments.output}.", soft_wrap=True)
    return 0
