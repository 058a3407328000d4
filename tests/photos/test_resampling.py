"""Tests that our resizing gives Pillow's bytes."""

import numpy as np
import pytest
from PIL import Image

from convnet.data.images import resampling


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("interpolation", resampling.REACHES)
def test_any_part_to_any_size(rng, mode, interpolation):
    for _ in range(60):
        (width, height), size = rng.integers(1, 70, (2, 2)).tolist()
        values = rng.choice([0, 255, *rng.integers(256, size=2)], (height, width, 3))  # Extreme values overshoot.
        image = Image.fromarray(values.astype(np.uint8)).convert(mode)
        # In eighths, which Pillow's float32 box holds exactly.
        (left, right), (top, bottom) = (np.sort(rng.choice(8 * n + 1, 2, replace=False)) / 8 for n in image.size)
        box = left, top, right, bottom
        pixels = image.tobytes("raw", "RGBX" if mode == "RGB" else "L")
        rows = image.resize((size[0], height), Image.Resampling[interpolation], (left, 0, right, height))
        expected = rows.resize(size, Image.Resampling[interpolation], (0, top, size[0], bottom))
        planes = resampling.scale(pixels, image.size, box, size, interpolation)
        assert planes == b"".join(plane.tobytes() for plane in expected.split())


@pytest.mark.parametrize(
    ("pixels", "box", "size"),
    [(5, (0, 0, 2, 2), (1, 1)), (4, (0, 0, 3, 2), (1, 1)), (4, (1, 0, 1, 2), (1, 1)), (4, (0, 0, 2, 2), (0, 1))],
)
def test_what_does_not_fit_is_refused(pixels, box, size):
    with pytest.raises(ValueError, match="cannot scale"):
        resampling.scale(bytes(pixels), (2, 2), box, size, "BICUBIC")
