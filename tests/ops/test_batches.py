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
def test_a_step_takes_its_rows_normalized_and_center_cropped(engine, rng, monkeypatch, stored, statistics, is_flat):
    monkeypatch.setattr(batches, "MIN_SHARING_LENGTH", 0 if stored is UINT8 else batches.MIN_SHARING_LENGTH)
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
def test_random_crops_cover_every_position_and_flip_evenly(engine):
    device, image, samples = engine.device, np.arange(40).reshape(2, 4, 5), 2400
    order, step = device.zeros((1, samples), INT32), device.zeros((1,), INT64)
    source = Source(device.array(image.reshape(1, -1), UINT8), order, step, Cropping(2, 4, 5, 3, 3, True, True))
    out = engine.poisoned((samples, 3, 3, 2))
    run(batches.gather(source, out))
    crops = out.download().transpose(0, 3, 1, 2)
    counts = [
        (crops == image[..., ::direction][:, top : top + 3, left : left + 3]).all((1, 2, 3)).sum()
        for direction, top, left in itertools.product((1, -1), range(2), range(3))
    ]
    assert sum(counts) == samples
    assert 150 < min(counts) <= max(counts) < 250


@each_type
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("is_random", [False, True])
def test_padding_is_zeros_around_the_normalized_image(engine, is_flat, is_random):
    device, image, samples = engine.device, np.arange(40).reshape(2, 4, 5), 2400
    order, step = device.zeros((1, samples), INT32), device.zeros((1,), INT64)
    statistics = (device.array(values, FLOAT32) for values in (-1 - image.ravel(), np.full(40, 2)))
    cropping = Cropping(2, 4, 5, 7, 6, is_random, is_random, padding=2)
    out = engine.poisoned((samples, 1, 1, 84) if is_flat else (samples, 7, 6, 2))
    run(batches.gather(Source(device.array(image.reshape(1, -1), UINT8), order, step, cropping, *statistics), out))
    crops, padded = reference.flat(out.download()), np.pad(image + 0.5, [(0, 0), (2, 2), (2, 2)])
    places = itertools.product((1, -1), range(2), range(4)) if is_random else [(1, 0, 1)]
    counts = [
        (crops == padded[..., ::direction][:, top : top + 7, left : left + 6].ravel()).all(1).sum()
        for direction, top, left in places
    ]
    assert sum(counts) == samples
    assert min(counts) > 0.7 * samples / len(counts)


@each_type
def test_ten_views_of_each_batch_in_turn(engine, rng):
    device, images, order = engine.device, rng.integers(0, 256, (5, 2, 6, 7)), np.array([[4, 0], [1, 3]])
    step, cropping, out = device.zeros((1,), INT64), Cropping(2, 6, 7, 3, 4, views=10), engine.poisoned((2, 3, 4, 2))
    source = Source(device.array(images.reshape(5, -1), UINT8), device.array(order, INT32), step, cropping, repeats=10)
    for rows, direction in itertools.product(order, (1, -1)):
        for top, left in ((1, 1), (0, 0), (0, 3), (3, 3), (3, 0)):
            run(batches.gather(source, out) + batches.count_step(step))
            crops = images[rows, ..., ::direction][..., top : top + 3, left : left + 4]
            assert_matches(out, crops.transpose(0, 2, 3, 1).astype(float))


@each_type
@pytest.mark.parametrize(("colours", "is_flat"), [(3, False), (5, True)])
def test_color_noise_is_one_draw_for_a_sample_and_all_its_frames(engine, rng, colours, is_flat):
    device, samples, mix = engine.device, 4000, rng.standard_normal((colours, colours))
    rows, order = device.zeros((1, 2 * colours * 6), UINT8), device.zeros((1, samples), INT32)
    source = Source(rows, order, device.zeros((1,), INT64), Cropping(2 * colours, 2, 3, 2, 3))
    out = engine.poisoned((samples, 1, 1, 12 * colours) if is_flat else (samples, 2, 3, 2 * colours))
    run(batches.gather(source._replace(noise=device.array(mix, FLOAT32)), out))
    planes = reference.flat(out.download()).reshape(samples, 2, colours, 6)
    assert (planes == planes[:, :1, :, :1]).all()
    z = np.linalg.solve(mix, planes[:, 0, :, 0].T)
    np.testing.assert_allclose([*np.cov(z), z.mean(1)], np.eye(colours + 1, colours), atol=0.08)
