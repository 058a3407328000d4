"""Holds images whose samples are not bytes, and scales them to bytes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from convnet.data.images.formats.refusals import Refused, unknown_range

MAX_16_BITS = 65535


class Samples(NamedTuple):
    """Holds `colors` of the shape (height, width, bands). `mode` is Pillow's name for the bands: L, RGB, CMYK or YCbCr.

    Unsigned samples run from 0 to `maximum`. Signed ones have a range of the same size that is centered on zero.
    """

    colors: np.ndarray
    mode: str
    maximum: int = MAX_16_BITS
    alpha: np.ndarray | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False

    @property
    def used_bits(self) -> int:
        """Returns the fewest bits that hold every sample."""
        if self.colors.dtype.kind == "i":
            return max(int(self.colors.max()), ~int(self.colors.min())).bit_length() + 1
        return int(self.colors.max()).bit_length()

    def to_image(self, bit_depth: int) -> Image.Image:
        """Scales the samples to bytes. A `bit_depth` other than 0 says how many bits 16-bit samples use."""
        maximum = self.maximum
        if bit_depth and maximum == MAX_16_BITS:
            maximum = 2**bit_depth - 1
            if (used := self.used_bits) > bit_depth:
                raise Refused(f"its pixels use {used} bits, but the bit depth is {bit_depth}; state a larger one")
        colors, mode = _to_bytes(self.colors, maximum), self.mode
        if self.is_inverted:
            colors = ~colors
        image = Image.frombytes(mode, colors.shape[1::-1], colors.tobytes())
        if self.alpha is None:
            return image
        alpha = _to_bytes(self.alpha, maximum if self.alpha.max() <= maximum else self.maximum)
        bands = [*image.convert("RGB").split(), Image.fromarray(alpha)]
        return Image.merge("RGBa" if self.is_premultiplied else "RGBA", bands)


def from_integers(values: np.ndarray) -> np.ndarray:
    """Returns integers of 32 or 64 bits as 16-bit samples, which is what programs store in them."""
    if values.min() < 0 or values.max() > MAX_16_BITS:
        raise unknown_range(f"integers of {8 * values.itemsize} bits")
    return values.astype(np.uint16)


def from_pillow(image: Image.Image) -> Samples:
    """Returns the samples of a gray image of mode I or I;16."""
    values = np.asarray(image)[..., None]
    return with_color_key(Samples(from_integers(values) if image.mode == "I" else values, "L"), image)


def with_color_key(samples: Samples, image: Image.Image) -> Samples:
    """Makes the color transparent that the image names as such, if any."""
    if (key := image.info.get("transparency")) is None:
        return samples
    return samples._replace(alpha=(samples.colors != key).any(axis=2) * np.uint16(samples.maximum))


def _to_bytes(values: np.ndarray, maximum: int) -> np.ndarray:
    if values.dtype.kind == "i":
        values = values.astype(np.uint16) + np.uint16((maximum + 1) // 2)  # Negative values wrap around.
    if maximum == 255:
        return values.astype(np.uint8, copy=False)
    return np.rint(np.arange(MAX_16_BITS + 1).clip(max=maximum) * (255 / maximum)).astype(np.uint8)[values]
