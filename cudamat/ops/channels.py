"""Slices and concatenates images along their channels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, blocks_for, check_images, pixels_of, vector_width
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MAX_PIECES = 96  # The pieces must fit a kernel's 4 KiB of arguments.


class Piece(NamedTuple):
    """Selects `channels` channels of `source` from `first` on, or that many zeros if there is no source."""

    source: Buffer | None
    first: int
    channels: int


def assemble(pieces: Sequence[Piece], out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Computes out = epilogue(the concatenation of the pieces). Their sources must have one dtype."""
    epilogue.check("slices", out)
    bounds = [0, *itertools.accumulate(piece.channels for piece in pieces)]
    runs = [
        (source, source.pitch, first, start, start + channels)
        for (source, first, channels), start in zip(pieces, bounds, strict=False)
        if source
    ]
    if bounds[-1] != out.shape[3] or not runs:
        raise ShapeError(f"slices: pieces of {bounds[-1]} channels do not make {out}")
    if len(runs) > MAX_PIECES:
        raise ShapeError(f"it has {len(runs)} slices, and the maximum is {MAX_PIECES}; join them in two layers.")
    dtype = runs[0][0].dtype
    for source, _, first, start, end in runs:
        check_images("slices", source, (*out.shape[:3], source.shape[3]), dtype)
        if not 0 <= first < first + end - start <= source.shape[3]:
            raise ShapeError(f"slices: {source} has no {end - start} channels from {first} on")
    if not out.device.is_gpu:
        return [HostLaunch(loops.assemble, (tuple(pieces), out, epilogue), [out])]
    vector = vector_width(out)
    is_aligned = not any(number % vector for run in runs for number in run[1:])
    sizes = {"PIXELS": pixels_of(out), "V": vector, "PIECES": len(runs), "ALIGNED": is_aligned}
    kernel = specialize("concat_channels", In=dtype, **sizes, **epilogue.constants(out))
    return [KernelLaunch(kernel, blocks_for(out, vector), THREADS, (tuple(runs), epilogue.argument(out)), [out])]
