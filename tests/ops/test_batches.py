import itertools

import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import batches
from cudamat.ops.batches import Cropping, Source
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64, UINT8


@each_type
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(("stored", "statistics"), [(UINT8, (3, 1, 1)), (FLOAT32, (3, 7, 8))], ids=str)
def test_a_step_takes_its_rows_normalised_and_cut_at_the_centre(engine, rng, stored, statistics, is_flat):
    device, images = engine.device, rng.integers(0, 256, (9, 3, 7, 8))
    mean, deviation = rng.uniform(50, 100, (2, *statistics))
    order, step = rng.integers(0, 9, (3, 4)), device.array(np.array([3]), INT64)
    source = Source(
        device.array(images.reshape(9, -1), stored),
        device.array(order, INT32),
        step,
        Cropping(3, 7, 8, 4, 5),
        *(device.array(statistic.ravel(), FLOAT32) for statistic in (mean, deviation)),
    )
    expected = ((images - mean) / deviation)[order[1], :, 1:5, 1:6].transpose(0, 2, 3, 1)
    expected = reference.flat(expected)[:, None, None] if is_flat else expected
    out = engine.poisoned(expected.shape)
    run(batches.count_step(step) + batches.gather(source, out))
    assert_matches(out, expected)


@each_type
def test_random_crops_cover_every_place_and_mirror_evenly(engine):
    device, image, cases = engine.device, np.arange(40).reshape(2, 4, 5), 2400
    order, step = device.zeros((1, cases), INT32), device.zeros((1,), INT64)
    source = Source(device.array(image.reshape(1, -1), UINT8), order, step, Cropping(2, 4, 5, 3, 3, True, True))
    out = engine.poisoned((cases, 3, 3, 2))
    run(batches.gather(source, out))
    crops = out.download().transpose(0, 3, 1, 2)
    counts = [
        (crops == image[..., ::direction][:, top : top + 3, left : left + 3]).all((1, 2, 3)).sum()
        for direction, top, left in itertools.product((1, -1), range(2), range(3))
    ]
    assert sum(counts) == cases
    assert 150 < min(counts) <= max(counts) < 250


@each_type
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("is_random", [False, True])
def test_padding_is_zeros_round_the_normalised_image(engine, is_flat, is_random):
    device, image, cases = engine.device, np.arange(40).reshape(2, 4, 5), 2400
    order, step = device.zeros((1, cases), INT32), device.zeros((1,), INT64)
    statistics = (device.array(values, FLOAT32) for values in (-1 - image.ravel(), np.full(40, 2)))
    cropping = Cropping(2, 4, 5, 7, 6, is_random, is_random, padding=2)
    out = engine.poisoned((cases, 1, 1, 84) if is_flat else (cases, 7, 6, 2))
    run(batches.gather(Source(device.array(image.reshape(1, -1), UINT8), order, step, cropping, *statistics), out))
    crops, padded = reference.flat(out.download()), np.pad(image + 0.5, [(0, 0), (2, 2), (2, 2)])
    places = itertools.product((1, -1), range(2), range(4)) if is_random else [(1, 0, 1)]
    counts = [
        (crops == padded[..., ::direction][:, top : top + 7, left : left + 6].ravel()).all(1).sum()
        for direction, top, left in places
    ]
    assert sum(counts) == cases
    assert min(counts) > 0.7 * cases / len(counts)
