"""Compares the adjustments of byte images with Pillow's, and erasing and mixing with their definitions."""

import collections
import itertools

import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

from cudamat.ops import augmentation, batches
from cudamat.ops.augmentation import Augmentation, Mixing, Policy
from cudamat.ops.batches import Cropping, Source
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64, UINT8
from cudamat.runtime.program import Program

ENHANCERS = {"brightness": ImageEnhance.Brightness, "saturation": ImageEnhance.Color, "contrast": ImageEnhance.Contrast}
GEOMETRIC = ("shear x", "shear y", "translate x", "translate y", "rotate")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Makes several of a GPU's blocks share even these small images."""
    monkeypatch.setattr(augmentation, "PART_PIXELS", 300)


def source_of(device, images, order, dtype=UINT8, step=0):
    channels, height, width = images.shape[1:]
    rows, order = device.array(images.reshape(len(images), -1), dtype), device.array(np.atleast_2d(order), INT32)
    return Source(rows, order, device.array(np.array([step]), INT64), Cropping(channels, height, width, height, width))


def augmented(engine, source, settings):
    """Returns a batch as (samples, channels, height, width)."""
    channels, _, _, height, width = source.cropping[:5]
    out = engine.poisoned((source.order.shape[1], height, width, channels))
    run(augmentation.gather(source, settings, None, out))
    return out.download().transpose(0, 3, 1, 2)


def photo(rng, mode, height=37, width=45):
    """Returns noise whose colors have different, uneven histograms that reach neither black nor white."""
    pixels = (rng.beta([2, 1, 4], 2, (height, width, 3)) * [200, 170, 150] + [9, 30, 70]).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if mode == "L" else pixels)


def stored(image, mode):
    return np.atleast_3d(image).transpose(2, 0, 1)[:: -1 if mode == "BGR" else 1]


def trivial_augmentations(image):
    """Yields the name and the result of each operation at each strength."""

    def affine(*coefficients):
        return image.transform(image.size, Image.Transform.AFFINE, coefficients)

    yield from {"identity": image, "autocontrast": ImageOps.autocontrast(image)}.items()
    yield "equalize", ImageOps.equalize(image)
    for strength in range(31):
        yield "posterize", ImageOps.posterize(image, 8 - round(strength / 5))
        yield "solarize", ImageOps.solarize(image, 255 - 8.5 * strength)
    for strength in range(-30, 31):
        amount, shift = 0.033 * strength, int(32 * strength / 30)
        for name, enhancer in (ENHANCERS | {"sharpness": ImageEnhance.Sharpness}).items():
            yield name, enhancer(image).enhance(1 + int(4096 * amount) / 4096)
        yield "shear x", affine(1, amount, 0, 0, 1, 0)
        yield "shear y", affine(1, 0, 0, amount, 1, 0)
        yield "translate x", affine(1, 0, shift, 0, 1, 0)
        yield "translate y", affine(1, 0, 0, 0, 1, shift)
        yield "rotate", image.rotate(4.5 * strength)


@each_type
@pytest.mark.parametrize(
    ("mode", "policy"),
    [("RGB", Policy.TRIVIAL_AUGMENT), ("BGR", Policy.TRIVIAL_AUGMENT_IN_PLACE), ("L", Policy.TRIVIAL_AUGMENT)],
)
def test_trivial_augment_draws_evenly_among_pillows_operations(engine, rng, mode, policy):
    image, samples = photo(rng, mode), 1400
    names, results = zip(*trivial_augmentations(image), strict=True)
    candidates = np.array([stored(result, mode).ravel() for result in results], float)
    source = source_of(engine.device, stored(image, mode)[None], np.zeros(samples))
    actual = augmented(engine, source, Augmentation((policy,), is_bgr=mode == "BGR", key=7)).reshape(samples, -1)
    nearest = (np.square(candidates).sum(1) - 2 * actual @ candidates.T).argmin(1)
    for row, index in zip(actual, nearest, strict=True):
        errors = np.abs(row - candidates[index])
        if names[index] in ("shear x", "shear y", "rotate"):  # A point may lie on the boundary of two pixels.
            assert (errors != 0).mean() < 0.03
        else:  # Pillow's floats put some whole levels of autocontrast just too low.
            assert errors.max() <= (names[index] == "autocontrast"), names[index]
    wanted = set(names) - set(GEOMETRIC if policy is Policy.TRIVIAL_AUGMENT_IN_PLACE else ())
    counts, each = collections.Counter(names[index] for index in nearest), samples / len(wanted)
    assert counts.keys() == wanted - ({"saturation"} if mode == "L" else set())
    assert all(0.6 * each < count < 1.4 * each for name, count in counts.items() if name != "identity"), counts
    for name in wanted & {"brightness", "rotate", "translate x", "shear y"}:
        strengths = [names[:index].count(name) - 30 for index in nearest if names[index] == name]
        assert min(strengths) < -25 and max(strengths) > 25


@each_type
@pytest.mark.parametrize("level", [0, 131, 255])
def test_a_plain_image_stays_plain(engine, level):
    source = source_of(engine.device, np.full((1, 3, 2, 3), level), np.zeros(200))
    actual = augmented(engine, source, Augmentation((Policy.TRIVIAL_AUGMENT_IN_PLACE,)))
    assert (actual == actual[:, :1, :1, :1]).all() and (actual == level).mean() > 0.6


def philox(key, draw, index):
    words, keys = [index, 0, draw, 0], [key % 2**32, key >> 32]
    for _ in range(10):
        first, second = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [second[0] ^ words[1] ^ keys[0], second[1], first[0] ^ words[3] ^ keys[1], first[1]]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


@each_type
@pytest.mark.parametrize(("mode", "jitter", "frames"), [("RGB", 0.5, 1), ("BGR", 1.5, 2), ("L", 0.25, 3)])
def test_color_jitter_is_pillows_three_enhancements_in_a_random_order(engine, rng, mode, jitter, frames):
    clips = [[photo(rng, mode, 23, 31) for _ in range(frames)] for _ in range(5)]
    rows = np.array([np.concatenate([stored(image, mode) for image in clip]) for clip in clips])
    order, step, key = rng.integers(5, size=(3, 40)), 9, 2**40 + 5
    source = source_of(engine.device, rows, order, step=step)._replace(repeats=2, first_sample=11)
    actual = augmented(engine, source, Augmentation((Policy.COLOR_JITTER,), jitter, 0, frames, mode == "BGR", key))
    low, high, orders = int(4096 * max(1 - jitter, 0)), int(4096 * (1 + jitter)), set()
    for sample, row in enumerate(order[1]):
        *words, last = philox(key + 1 + Policy.COLOR_JITTER, step, 11 + sample)
        draws = [(low + (word * (high - low + 1) >> 32)) / 4096 for word in words]
        factors = dict(zip(("brightness", "contrast", "saturation"), draws, strict=True))
        place, is_swapped = divmod(last * 6 >> 32, 2)
        names, expected = ["saturation", "brightness"] if is_swapped else ["brightness", "saturation"], clips[row]
        names.insert(place, "contrast")
        orders.add(tuple(names))
        for name in names:
            expected = [ENHANCERS[name](image).enhance(factors[name]) for image in expected]
        np.testing.assert_array_equal(actual[sample], np.concatenate([stored(image, mode) for image in expected]))
    assert orders == set(itertools.permutations(ENHANCERS))


@each_type
def test_adjusted_bytes_are_cropped_and_normalized_as_stored_ones_are(engine, rng):
    device, settings = engine.device, Augmentation((Policy.TRIVIAL_AUGMENT, Policy.COLOR_JITTER), 0.4)
    whole = source_of(device, rng.integers(256, size=(4, 3, 9, 11)), rng.integers(4, size=(2, 7)), step=3)
    mean, std = (device.array(values, FLOAT32) for values in rng.uniform(50, 100, (2, 297)))
    cropped = {"cropping": Cropping(3, 9, 11, 8, 7, True, True, 1), "mean": mean, "std": std}
    actual = augmented(engine, whole._replace(**cropped), settings)
    adjusted = source_of(device, augmented(engine, whole, settings), np.arange(7), step=3)
    np.testing.assert_array_equal(actual, augmented(engine, adjusted._replace(**cropped), Augmentation()))


def box_of(mask):
    """Returns the height and the width of a mask, which must be a full rectangle."""
    height, width = mask.any(1).sum(), mask.any(0).sum()
    lines, columns = np.nonzero(mask)
    assert mask.sum() == height * width == (np.ptp(lines) + 1) * (np.ptp(columns) + 1)
    return height, width


@each_type
def test_erasing_puts_normal_noise_into_one_box(engine):
    source = source_of(engine.device, np.full((1, 2, 30, 41), 64), np.zeros(1000), FLOAT32)
    actual = augmented(engine, source, Augmentation(erasing=0.4))
    is_erased = actual != 64
    assert (is_erased[:, 0] == is_erased[:, 1]).all()
    assert is_erased.any((0, 1, 2)).all() and is_erased.any((0, 1, 3)).all()
    heights, widths = np.array([box_of(mask) for mask in is_erased[:, 0] if mask.any()]).T
    assert 350 < len(heights) < 450
    areas, ratios = heights * widths / (30 * 41), np.log(heights / widths)
    assert 0.015 < areas.min() < 0.03 and 0.31 < areas.max() < 0.36
    assert -1.45 < ratios.min() < -1 and 1 < ratios.max() < 1.45
    noise = [actual[:, channel][is_erased[:, 0]] for channel in range(2)]
    assert stats.kstest(np.ravel(noise), "norm").statistic < 0.01 and abs(np.corrcoef(noise)[0, 1]) < 0.02


def mixed_steps(engine, source, settings, mixing, steps, is_flat=False, epilogue=PLAIN):
    """Yields the fraction that each step keeps, and its batch."""
    channels, height, width = source.cropping[:3]
    shape = (1, 1, channels * height * width) if is_flat else (height, width, channels)
    mix, out = augmentation.mix_buffer(engine.device), engine.poisoned((source.order.shape[1], *shape))
    launches = augmentation.draw_mix(mixing, source.step, mix)
    launches += augmentation.gather(source, settings, mix, out, epilogue)
    program = Program(launches + batches.count_step(source.step), [mix])
    for _ in range(steps):
        program()
        yield float(mix.download().flat[0]), out


@each_type
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("samples", [1, 4, 5])
def test_mixup_blends_neighbors_after_erasing(engine, rng, samples, is_flat):
    images, settings = rng.integers(-9, 10, (samples, 5, 7, 9)), Augmentation(erasing=0.7, key=3)
    erased = augmented(engine, source_of(engine.device, images, np.arange(samples), FLOAT32), settings)
    source = source_of(engine.device, images, np.arange(samples), FLOAT32)
    ((kept, out),) = mixed_steps(engine, source, settings, Mixing(mixup=20), 1, is_flat, Epilogue(scale=2.0))
    own, others = (
        2 * x.transpose(0, 2, 3, 1) for x in (erased, erased[[1, 0, 3, 2, 4][:samples] if samples > 1 else [0]])
    )
    expected, sizes = kept * own + (1 - kept) * others, np.abs(own) + np.abs(others)
    if is_flat:
        expected, sizes = (reference.flat(x)[:, None, None] for x in (expected, sizes))
    assert 0.2 < kept < 0.8
    assert_matches(out, expected, rounded=sizes)


@each_type
def test_cutmix_keeps_the_fraction_that_it_states(engine, rng):
    images = rng.integers(100, size=(2, 3, 13, 18)) + np.reshape([0, 100], (2, 1, 1, 1))
    source, fractions = source_of(engine.device, images, [0, 1]), []
    for kept, out in mixed_steps(engine, source, Augmentation(), Mixing(cutmix=1, size=(13, 18)), 200):
        actual = out.download().transpose(0, 3, 1, 2)
        is_pasted = actual[0, 0] >= 100
        np.testing.assert_array_equal(actual, np.where(is_pasted, images[::-1], images))
        assert kept == pytest.approx(1 - is_pasted.mean(), abs=1e-6)
        assert kept == 1 or box_of(is_pasted)
        fractions.append(kept)
    assert min(fractions) < 0.35 and 0.65 < np.mean(fractions) < 0.78


def draws_of(device, mixing, steps):
    """Returns the fraction that each step keeps, and whether it is a CutMix."""
    step, mixes = device.zeros((1,), INT64), device.zeros((1, 1, 1, augmentation.MIX_WORDS), FLOAT32)
    program = Program(augmentation.draw_mix(mixing, step, mixes) + batches.count_step(step))
    words = np.array([program() or mixes.download().ravel() for _ in range(steps)])
    return words[:, 0].astype(float), words[:, 1].view(np.int32) == 1


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 8, 1000])
def test_the_kept_fraction_is_beta_distributed(device, alpha):
    kept, _ = draws_of(device, Mixing(mixup=alpha, key=1), 3000)
    points = np.array([1e-5, 0.01, 0.1, 0.3, 0.49, 0.5, 0.51, 0.7, 0.9, 0.99, 1 - 1e-5])
    np.testing.assert_allclose((kept[:, None] <= points).mean(0), stats.beta.cdf(points, alpha, alpha), atol=0.03)


def test_mixed_steps_have_their_probability_and_take_either_way_evenly(device):
    kept, is_cutmix = draws_of(device, Mixing(50, 1, 0.6, (100, 100)), 2000)
    is_mixup = (kept < 1) & ~is_cutmix
    np.testing.assert_allclose([is_mixup.mean(), is_cutmix.mean()], 0.3, atol=0.04)
    assert kept[is_mixup].std() < 0.06 and kept[is_cutmix].std() > 0.15
