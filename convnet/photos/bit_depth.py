"""Checks that 16-bit images are scaled by the bits that they really use. Many cameras fill only 10 to 14 of the 16."""

import contextlib
import random
from collections.abc import Iterator, Sequence

from PIL import Image

from convnet.errors import ConvnetError
from convnet.photos.formats.loading import Source, load, may_have_16_bits

MIN_BIT_DEPTH, MAX_BIT_DEPTH = 8, 16
MAX_PARTIAL_BITS = 14
MAX_SAMPLED = 200  # images whose headers are read
MAJORITY = 8  # decoding stops once so many 16-bit images agree


def checked_bit_depth(sources: Sequence[Source], stated: int = 0) -> int:
    """Returns the bit depth of the 16-bit images among `sources`: the `stated` one, or 16, or 0 if there are none.

    If none is stated and most of a sample of them fill only part of their range, it raises an error that asks for it.
    """
    if stated:
        if not MIN_BIT_DEPTH <= stated <= MAX_BIT_DEPTH:
            raise ConvnetError(f"the bit depth is {stated}; it must be from {MIN_BIT_DEPTH} to {MAX_BIT_DEPTH}.")
        return stated
    partial, full = list[tuple[int, str]](), 0
    for source, bits in _used_bits(sources):
        if bits > MAX_PARTIAL_BITS:
            full += 1
        else:
            partial.append((bits, "a Pillow image" if isinstance(source, Image.Image) else source))
        if MAJORITY in (full, len(partial)):
            break
    is_one_dark_image = len(partial) == 1 and len(sources) > 1
    if len(partial) <= full or is_one_dark_image:
        return MAX_BIT_DEPTH if full else 0
    bits, name = max(partial)
    depth = max(bits + bits % 2, MIN_BIT_DEPTH)
    raise ConvnetError(
        f"{name} has 16-bit pixels but uses only {bits} bits{', as others do' * (len(partial) > 1)}, so it would be "
        f"read as almost black. State the camera's bit depth with `--bit-depth {depth}`, or with `bit_depth: {depth}` "
        "in the input layer's `preprocessing`; state 16 if the images are really so dark."
    )


def _used_bits(sources: Sequence[Source]) -> Iterator[tuple[Source, int]]:
    """Yields a sample's 16-bit images that are not black, each with the number of bits that it uses."""
    for index in random.Random(0).sample(range(len(sources)), min(MAX_SAMPLED, len(sources))):
        source, bits = sources[index], 0
        if isinstance(source, str) and source.lower().endswith((".jpg", ".jpeg")):  # this keeps start-up quick
            continue
        with contextlib.suppress(Exception):  # a file that cannot be read is reported when its turn comes
            pixels = load(source).pixels if may_have_16_bits(source) else None
            if pixels and not isinstance(pixels, Image.Image) and pixels.maximum == 2**MAX_BIT_DEPTH - 1:
                bits = pixels.used_bits
        if bits:
            yield source, bits
