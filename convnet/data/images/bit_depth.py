"""Checks that 16-bit images are scaled by the bits that they really use. Many cameras fill only 10 to 14 of the 16."""

import random
from collections.abc import Sequence

from PIL import Image

from convnet.data.images.formats.loading import Source, load, may_have_16_bits
from convnet.support.errors import ConvnetError

MIN_BIT_DEPTH, MAX_BIT_DEPTH = 8, 16
MAX_PARTIAL_BITS = 14
MAX_SAMPLED = 200  # images whose headers are read
MAX_DECODED = 32  # 16-bit images that are decoded


def checked_bit_depth(sources: Sequence[Source], stated: int = 0) -> int:
    """Returns the bit depth of the 16-bit images among `sources`: the `stated` one, or 16, or 0 if there are none.

    If none is stated and a sample of them fills only part of the range, it raises an error that asks for the depth.
    """
    if stated:
        if not MIN_BIT_DEPTH <= stated <= MAX_BIT_DEPTH:
            raise ConvnetError(f"the bit depth is {stated}; it must be from {MIN_BIT_DEPTH} to {MAX_BIT_DEPTH}.")
        return stated
    dark, has_8_bit_images = list[tuple[int, str]](), False
    for index in random.Random(0).sample(range(len(sources)), min(MAX_SAMPLED, len(sources))):
        source = sources[index]
        if (bits := _used_bits(source)) is None:
            has_8_bit_images = True
        elif bits > MAX_PARTIAL_BITS:
            return MAX_BIT_DEPTH
        elif bits:
            dark.append((bits, "a Pillow image" if isinstance(source, Image.Image) else str(source)))
        if len(dark) == MAX_DECODED:
            break
    if len(dark) <= has_8_bit_images:  # One dark image among ordinary ones says nothing about the dataset.
        return 0
    bits, name = max(dark)
    depth, others = max(bits + bits % 2, MIN_BIT_DEPTH), ", and the other sampled files use no more" * (len(dark) > 1)
    raise ConvnetError(
        f"{name} has 16-bit pixels but uses only {bits} bits{others}, so it would be read as almost black. State the "
        f"camera's bit depth with `--bit-depth {depth}`, or with `bit_depth: {depth}` in the input layer's "
        "`preprocessing`; state 16 if the images are really so dark."
    )


def _used_bits(source: Source) -> int | None:
    """Returns how many bits a 16-bit image uses, or None for any other image. An unreadable one counts as black."""
    if isinstance(source, str) and source.lower().endswith((".jpg", ".jpeg")):  # This keeps start-up fast.
        return None
    try:
        pixels = load(source).pixels if may_have_16_bits(source) else None
    except Exception:  # The file is reported when it is decoded for use.
        return 0
    if pixels is None or isinstance(pixels, Image.Image) or pixels.maximum != 2**MAX_BIT_DEPTH - 1:
        return None
    return pixels.used_bits
