"""Tests the one definition of an image's views."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convnet.data.images.views import CLOCKWISE, views_of
from cudamat.ops.batches import Cropping, Source, gather
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.program import Program


@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        ({}, [(1, 2), (0, 0), (3, 0), (0, 5), (3, 5)]),
        ({"rounding": round}, [(2, 2), (0, 0), (3, 0), (0, 5), (3, 5)]),
        ({"corners": CLOCKWISE}, [(1, 2), (0, 0), (3, 0), (3, 5), (0, 5)]),
    ],
)
def test_the_center_comes_first_and_the_mirror_images_last(options, offsets):
    expected = [(offset, False) for offset in offsets] + [(offset, True) for offset in offsets]
    assert views_of((7, 11), (4, 6), True, **options) == expected
    assert views_of((7, 11), (4, 6), False, **options) == expected[:1]


def test_the_device_takes_the_clockwise_views(device, rng):
    """The margins are even, because the device mirrors an image before it crops it."""
    image = rng.random((9, 6), np.float32)
    views = views_of((6, 9), (4, 5), True, CLOCKWISE)
    crops = [image[y : y + 5, x : x + 4][:, :: -1 if is_mirrored else 1] for (x, y), is_mirrored in views]
    step, out = device.zeros((1,), INT64), device.empty((1, 1, 1, 20), FLOAT32, pitch_of(device, 20))
    rows, order = device.array(image.reshape(1, -1), FLOAT32), device.zeros((1, 1), INT32)
    program = Program(gather(Source(rows, order, step, Cropping(1, 9, 6, 5, 4, views=10)), out))
    seen = []
    for view in range(10):
        step.upload(np.array([view]))
        program()
        seen.append(out.download().reshape(5, 4))
    # Mirroring first swaps the left corners with the right ones.
    assert_array_equal(seen, [crops[view] for view in (0, 1, 2, 3, 4, 5, 7, 6, 9, 8)])
