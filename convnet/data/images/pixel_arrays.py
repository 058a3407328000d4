"""Turns arrays of pixels into Pillow images."""

import numpy as np
from PIL import Image

BANDS = (1, 2, 3, 4)  # gray or RGB, each with or without alpha


def as_images(batch: np.ndarray) -> list[Image.Image]:
    """Returns the images of an (N, H, W, bands) array of uint8."""
    return [Image.fromarray(pixels[..., 0] if batch.shape[3] == 1 else pixels) for pixels in batch]
