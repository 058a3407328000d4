"""Compares JPEG decoding on the device with Pillow and with the CPU's decoders. The CPU runs a host build of it."""

import contextlib
import io
import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from jpeg_kit import (
    SAMPLINGS,
    by_pillow,
    encoded,
    exif,
    fallbacks_after_comparing,
    mutated_files,
    random_file,
    random_transform,
    saved_all,
    scene,
    segment,
    with_segments,
)
from PIL import Image, ImageOps, features

from convnet.data.images.decoders import Decoders
from convnet.data.images.device_jpeg import layouts, worker
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.device_jpeg.decoders import DeviceDecoders
from convnet.data.images.formats import refusals
from convnet.data.images.transform import ImageTransform

pytestmark = pytest.mark.skipif(not features.check_feature("libjpeg_turbo"), reason="needs Pillow with libjpeg-turbo")

SMALL = ImageTransform((12, 10), (14, 12), interpolation="BICUBIC")
XMP = b"http://ns.adobe.com/xap/1.0/\0"


def assert_gives_pillows_pixels(device, file):
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
    size = expected.shape[1::-1]
    with contextlib.closing(DeviceDecoders(device, Decoders(ImageTransform(size, size), 0), 1)) as decoders:
        rows, problems = decoders.submit([(saved_all([file])[0], 0)]).result()
    assert not problems and not decoders.fallbacks
    np.testing.assert_array_equal(rows.buffer.download().reshape(3, *size[::-1]), expected.transpose(2, 0, 1))


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_every_sampling_gives_pillows_pixels_at_awkward_sizes(device, rng, sampling):
    for height, width in ((1, 1), (2, 4), (5, 5), (16, 32), (17, 33), (47, 30)):
        assert_gives_pillows_pixels(device, encoded(rng, scene(rng, height, width), sampling, height % 3))


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_every_sampling_is_reduced_as_pillow_reduces_it(device, rng, sampling):
    sizes = (9, 8), (15, 19), (17, 22), (41, 32), (75, 47)  # For a box of one pixel, these are reduced by 2, 4 and 8.
    files = [encoded(rng, scene(rng, *size), sampling) for size in sizes]
    names = saved_all([with_segments(file, exif((0x112, 3, 1, turn))) for file in files for turn in (1, 3, 6)])
    # The crop is enlarged, so that it shows every pixel of the reduced image.
    assert fallbacks_after_comparing(device, names, ImageTransform((40, 40), (1, 1), "LETTERBOX")) == 0


@pytest.mark.parametrize("seed", range(6))
def test_random_files_give_pillows_pixels(device, seed):
    rng = np.random.default_rng(seed)
    for max_side in [60] * 12 + [700] * 2:
        assert_gives_pillows_pixels(device, random_file(rng, max_side))


@pytest.mark.parametrize("seed", range(8))
def test_random_transforms_give_the_cpus_bytes(device, seed):
    rng = np.random.default_rng(100 + seed)
    names = saved_all([random_file(rng, max_side) for max_side in [40, 100, 400] * 6])
    for _ in range(6):
        assert fallbacks_after_comparing(device, names, random_transform(rng)) == 0


@pytest.mark.parametrize("restart_blocks", [0, 1, 250, 5000])
def test_an_image_of_twelve_megapixels_spans_many_tiles(device, rng, restart_blocks):
    pixels = np.tile(
        rng.integers(100, 130, size=(300, 400, 3), dtype=np.uint8) + scene(rng, 300, 400) // 2, (10, 10, 1)
    )
    names = saved_all([by_pillow(pixels, orientation=6, quality=90, restart_marker_blocks=restart_blocks)])
    assert os.path.getsize(names[0]) > 1 << 20
    assert fallbacks_after_comparing(device, names, ImageTransform((224, 224), (256, 256))) == 0


@pytest.mark.parametrize("optimize", [False, True])
def test_flat_areas_are_decoded_though_threads_synchronize_slowly_there(device, rng, optimize):
    pixels = np.full((1500, 1500, 3), 255, np.uint8)
    pixels[600:900, 600:900] = scene(rng, 300, 300)
    assert_gives_pillows_pixels(device, by_pillow(pixels, optimize=optimize))


def test_a_file_that_needs_too_many_rounds_goes_to_the_cpu(device, rng):
    files = []
    for side in range(1, 9):  # After most such corners, the first guess falls into a wrong cycle that never ends.
        pixels = Image.new("RGB", (4000, 3600), "white")
        pixels.paste(Image.fromarray(scene(rng, side, side)))
        files.append(by_pillow(pixels))
    assert 0 < fallbacks_after_comparing(device, saved_all(files), SMALL) < len(files)


def test_values_that_overflow_libjpegs_arithmetic_go_to_the_cpu(device, rng):
    gains = 1, 2, 3, 5, 8, 20, 70, 300, 4000
    names = saved_all([encoded(rng, scene(rng, 40, 40), SAMPLINGS[4], gain=gain) for gain in gains for _ in range(4)])
    for box in (40, 5, 2, 1):
        transform = ImageTransform((40, 40), (box, box), "LETTERBOX")
        assert 0 < fallbacks_after_comparing(device, names, transform) < len(names)


def test_files_as_cameras_and_editors_save_them_stay_on_the_device(device, rng):
    file = by_pillow(scene(rng, 30, 50))
    thumbnail = by_pillow(scene(rng, 8, 8))
    restarted = [encoded(rng, scene(rng, 64, 80), SAMPLINGS[0], interval) for interval in (0, 2, 20)]
    with_fill_bytes = [
        re.sub(rb"\xff[\xd0-\xd7\xd9\xda]", b"\xff" * n + rb"\g<0>", own) for own in restarted for n in (1, 30)
    ]
    files = [
        file + thumbnail,
        file + bytes(1000),
        *(filled + trailer for filled in with_fill_bytes for trailer in (b"", b"trailer")),
        file.replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1),
        with_segments(file, segment(0xE1, b"Exif\0\0")),
        with_segments(file, exif((0x10F, 2, len(thumbnail), 38), (0x112, 3, 1, 8), order="<", values=thumbnail)),
        with_segments(file, exif((0x112, 3, 1, 0))),
        with_segments(file, exif((0x112, 3, 1, 6), (0x927C, 7, 500, 60000))),
        with_segments(file, exif((0x112, 3, 1, 6)), segment(0xE1, XMP + b"<tiff:Orientation>3</tiff:Orientation>")),
        with_segments(file, segment(0xE1, XMP + b'<x tiff:Orientation="1"/>'), segment(0xFE, b"\xff\xd9")),
        with_segments(
            file, segment(0xEE, b"Adobe\0d\0\0\0\0\1"), segment(0xED, b"Photoshop 3.0\x008BIM\4\4" + bytes(6))
        ),
        by_pillow(scene(rng, 30, 50), icc_profile=bytes(100_000), dpi=(300, 300)),
    ]
    assert fallbacks_after_comparing(device, saved_all(files), SMALL) == 0


def test_other_files_get_the_cpus_rows_and_errors_in_order(device, rng):
    pixels = scene(rng, 60, 80)
    file, middle = by_pillow(pixels, quality=95), -1000
    Image.fromarray(pixels).save("image.png")
    os.mkfifo("pipe.jpg")
    os.mkdir("folder.jpg")
    huge = file.replace(struct.pack(">BHH", 8, 60, 80), struct.pack(">BHH", 8, 60000, 60000))
    others = [
        by_pillow(pixels, progressive=True),
        by_pillow(Image.fromarray(pixels).convert("CMYK")),
        with_segments(encoded(rng, pixels, SAMPLINGS[2]), segment(0xEE, b"Adobe\0d\0\0\0\0\0")),  # RGB
        encoded(rng, pixels, ((3, 1), (1, 1), (1, 1))),
        with_segments(file, segment(0xE1, XMP + b'<x tiff:Orientation="6"/>')),
        with_segments(file, exif((0x112, 4, 1, 6))),
        with_segments(file, exif((0x10F, 2, 500, 60000), (0x112, 3, 1, 6))),
        file[:-2],
        file[:-2] + b"spare\xff\xd9",
        file[:middle],
        file[:middle] + b"\xff\xd9",
        file[:middle] + bytes(100) + file[middle + 100 :],
        huge,
        b"\xff\xd8",
        b"",
        b"<html>",
    ]
    good, *names = saved_all([file, *others])
    names += ["image.png", "pipe.jpg", "folder.jpg", "missing.jpg", f"{good}\0"]
    mixed = [path for number, name in enumerate(names * 4) for path in [name, *[good] * (number % 3)]]
    for transform in (SMALL, SMALL._replace(ten_crop=True)):
        assert fallbacks_after_comparing(device, mixed, transform) == 4 * len(names)


def test_the_limit_on_pixels_holds(device, rng, monkeypatch):
    for module in (refusals, layouts):
        monkeypatch.setattr(module, "MAX_PIXELS", 1000)
    names = saved_all([by_pillow(scene(rng, 25, width)) for width in (40, 41)])
    assert fallbacks_after_comparing(device, names, SMALL) == 1


def test_damaged_files_get_the_cpus_rows_and_errors(device):
    names = saved_all(list(mutated_files(1, 5000)))
    assert 2500 < fallbacks_after_comparing(device, names, SMALL) < 4500


@pytest.mark.parametrize("limit", ["SCAN_BYTES", "PLAN_BYTES", "MAX_WORKSPACE_BYTES"])
def test_images_take_turns_when_memory_is_short(device, rng, monkeypatch, limit):
    monkeypatch.setattr(worker, limit, 64 << 10)
    large = by_pillow(rng.integers(256, size=(8, 12000, 3), dtype=np.uint8), quality=95)
    files = [by_pillow(scene(rng, 40, 50)) for _ in range(70)]
    names = saved_all([*files[:30], large, *files[30:]])
    assert fallbacks_after_comparing(device, names, ImageTransform((60, 60), (60, 60), "STRETCH")) == 1


def test_a_large_input_has_room_for_a_photo_that_is_not_reduced(device, rng):
    names = saved_all([by_pillow(np.tile(scene(rng, 400, 600), (10, 10, 1)), subsampling=1)])
    assert fallbacks_after_comparing(device, names, ImageTransform((512, 512), (512, 512), "STRETCH")) == 0


@pytest.mark.parametrize("seed", range(2))
def test_cached_files_are_not_read_again(device, seed):
    rng = np.random.default_rng(seed)
    names = saved_all([random_file(rng, 60) for _ in range(150)])
    cache, transform = ScanCache(device, names, 1 << 30), SMALL._replace(min_area=0.3)
    assert fallbacks_after_comparing(device, names[::2], transform, cache) == 0
    assert fallbacks_after_comparing(device, names, transform, cache) == 0
    tasks = [(name, 7) for name in names]
    expected, _ = Decoders(transform, 0).submit(tasks).result()
    for name in names:
        Path(name).unlink()
    with contextlib.closing(DeviceDecoders(device, Decoders(transform, 0), len(names), cache)) as decoders:
        rows, problems = decoders.submit(tasks).result()
    assert not problems
    np.testing.assert_array_equal(rows.buffer.download(), expected)


def test_files_that_do_not_fit_the_cache_are_read_each_time(device, rng):
    names = saved_all([by_pillow(scene(rng, 30, 30)) for _ in range(200)])
    refused, outgrown = ScanCache(device, names, 100_000), ScanCache(device, names[:100], 1 << 30)
    for cache in (refused, outgrown) * 2:
        assert fallbacks_after_comparing(device, names, SMALL, cache) == 0
    assert not refused.scans and 0 < len(outgrown.scans) < len(names)
