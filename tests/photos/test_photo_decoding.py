"""Tests the way from a file to a layer's bytes, against NumPy and against resizing the whole image before cropping."""

import os
from pathlib import Path

import numpy as np
import pytest
from image_kit import WHOLE, problem_with, saved, smooth, views, write_png
from PIL import Image

from convnet.data.images.decoding import looks_like_image
from convnet.data.images.transform import ImageTransform, _read

STORED_AS = {  # from an upright (height, width, bands) array, by EXIF's orientation
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}
EXACT_JPEG = {"quality": 100, "subsampling": 0}


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", EXACT_JPEG),
        ("a.png", {}),
        ("a.webp", {"lossless": True}),
        ("a.tif", {}),
        ("a.tif", {"compression": "tiff_lzw"}),
    ],
)
def test_images_are_turned_upright(rng, name, options, orientation):
    upright = smooth(rng)
    (view,) = views(saved(STORED_AS[orientation](upright), name, orientation, **options))
    assert np.abs(view - upright).max() <= 4 * (name == "a.jpg")


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_an_unknown_orientation_leaves_a_image_as_stored(rng, orientation):
    pixels = smooth(rng)
    np.testing.assert_array_equal(views(saved(pixels, orientation=orientation))[0], pixels)


def test_damaged_metadata_does_not_lose_the_image(rng, recwarn):
    pixels = smooth(rng)
    (view,) = views(saved(pixels, "a.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f", **EXACT_JPEG))
    assert np.abs(view - pixels).max() <= 4


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_large_jpeg_is_decoded_at_a_fraction_without_shifting(orientation):
    y, x = np.mgrid[:321, :401]
    upright = np.stack([127 + 120 * np.sin(x / 17), 127 + 120 * np.sin(y / 17), x / 2], 2).astype(np.uint8)
    transform = ImageTransform((9, 8), (10, 9), "STRETCH")
    name = saved(STORED_AS[orientation](upright), "a.jpg", orientation, **EXACT_JPEG)
    assert sorted(_read(name, transform).pixels.size) == [41, 51]
    assert np.abs(views(name, transform) - views(saved(upright), transform))[0, 1:-1, 1:-1].max() <= 3


@pytest.mark.parametrize(
    ("mode", "name", "options", "tolerance"),
    [
        ("L", "a.jpg", EXACT_JPEG, 2),
        ("CMYK", "a.jpg", EXACT_JPEG, 4),
        ("CMYK", "a.tif", {}, 0),
        ("RGB", "a.jpg", EXACT_JPEG | {"progressive": True}, 4),
        ("RGB", "a.bmp", {}, 0),
        ("RGB", "a.ppm", {}, 0),
        ("RGB", "a.jp2", {}, 0),
        ("P", "a.gif", {}, 0),
        ("1", "a.png", {}, 0),
        ("RGB", "A.JPG", {"format": "PNG"}, 0),
        ("RGB", "no ending", {"format": "WEBP", "lossless": True}, 0),
    ],
)
def test_modes_and_formats(rng, mode, name, options, tolerance):
    image = Image.fromarray(smooth(rng)).convert(mode)
    expected = np.asarray(image.convert("RGB"))
    assert np.abs(views(saved(image, name, **options))[0] - expected).max() <= tolerance
    assert looks_like_image(name)


@pytest.mark.parametrize(("name", "order"), [("a.png", "<"), ("a.tif", "<"), ("a.tif", ">"), ("a.pgm", ">")])
def test_gray_of_16_bits_is_scaled_and_not_clipped(rng, name, order):
    values = rng.integers(65536, size=(24, 40)).astype(f"{order}u2")
    if name == "a.pgm":
        Path(name).write_bytes(b"P5 40 24 65535\n" + values.tobytes())
    else:
        saved(values, name)
    np.testing.assert_array_equal(views(name)[0], np.round(values / 257)[..., None].repeat(3, 2))


def test_color_of_16_bits(rng):
    values = rng.integers(65536, size=(24, 40, 3)).astype(">u2")
    write_png("a.png", 40, 24, 16, 2, b"".join(b"\0" + row.tobytes() for row in values))
    assert np.abs(views("a.png")[0] - values / 257).max() <= 1


def test_an_animation_gives_its_first_frame(rng):
    first, second = (Image.fromarray(smooth(rng)).convert("P") for _ in range(2))
    np.testing.assert_array_equal(
        views(saved(first, "a.gif", save_all=True, append_images=[second]))[0], first.convert("RGB")
    )


def test_bands_may_be_reversed_or_gray(rng):
    name = saved(pixels := smooth(rng))
    np.testing.assert_array_equal(views(name, WHOLE._replace(bands="BGR"))[0], pixels[..., ::-1])
    assert np.abs(views(name, WHOLE._replace(bands="L"))[0, ..., 0] - pixels @ [0.299, 0.587, 0.114]).max() < 0.6


@pytest.mark.parametrize("interpolation", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("shape", [(37, 50), (91, 33), (19, 19), (5, 9), (1, 1), (2, 300)])
def test_ten_crops_are_those_of_the_scaled_image(rng, shape, interpolation):
    image = Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8))
    height, width = (int(19 * side / min(shape)) for side in shape)
    narrow = image.resize((width, image.height), Image.Resampling[interpolation])
    scaled = np.asarray(narrow.resize((width, height), Image.Resampling[interpolation]))
    places = [(round((height - 16) / 2), round((width - 16) / 2))]
    places += [(top, left) for top in (0, height - 16) for left in (0, width - 16)]
    crops = np.stack([scaled[top : top + 16, left : left + 16] for top, left in places])
    transform = ImageTransform((16, 16), (19, 19), "CROP", interpolation)
    ten = views(saved(image), transform._replace(ten_crop=True))
    errors = np.abs(ten - np.concatenate([crops, crops[:, :, ::-1]]))
    assert errors.max() <= 2 and errors.mean() < 0.1
    np.testing.assert_array_equal(views("photo.png", transform)[0], ten[0])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("shape", "rows", "columns"), [((10, 40), (5, 10), (0, 20)), ((32, 8), (0, 16), (8, 12))])
def test_a_letterbox_is_gray_around_the_whole_image(mode, shape, rows, columns):
    expected = np.full((16, 20, 3), 128)
    expected[slice(*rows), slice(*columns)] = 7
    image = Image.fromarray(np.full(shape, 7, np.uint8)).convert(mode)
    ten = views(saved(image), ImageTransform((20, 16), (20, 16), "LETTERBOX", ten_crop=True))
    np.testing.assert_array_equal(ten, [expected] * 10)


@pytest.mark.parametrize("size", [(7, 5), (61, 50)])
def test_corner_bilinear_aligns_the_corners(rng, size):
    pixels = expected = smooth(rng)
    for axis, count in ((1, size[0]), (0, size[1])):
        places = np.linspace(0, pixels.shape[axis] - 1, count)
        expected = np.apply_along_axis(
            lambda line, at: np.interp(at, np.arange(len(line)), line), axis, expected, places
        )
    assert (
        np.abs(views(saved(pixels), ImageTransform(size, size, "STRETCH", "CORNER_BILINEAR"))[0] - expected).max()
        <= 1.01
    )


def test_random_crops_follow_their_seed_and_cover_the_range():
    y, x = np.mgrid[:200, :250]
    name, transform = saved(np.stack([x, y, x], 2).astype(np.uint8)), ImageTransform((50, 50), (50, 50), min_area=0.25)
    parts = np.stack([views(name, transform, seed)[0] for seed in range(200)])
    np.testing.assert_array_equal(views(name, transform, 7)[0], parts[7])
    across, down = (np.ptp(parts[..., band], axis=(1, 2)) * 50 / 49 for band in (0, 1))
    areas, ratios = across * down / x.size, across / down
    assert 0.24 < areas.min() < 0.28 and 0.85 < areas.max() < 1.01
    assert 0.73 < ratios.min() < 0.8 and 1.28 < ratios.max() < 1.36
    assert parts[..., 0].min() < 5 and parts[..., 0].max() > 244


def test_a_thin_image_gives_its_center_instead_of_a_random_crop():
    pixels = np.zeros((6, 900), np.uint8)
    pixels[:, 440:460] = 200
    assert (views(saved(pixels), ImageTransform((8, 8), (8, 8), min_area=0.5)) == 200).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.gif", "a.bmp", "a.ppm", "a.jp2"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
@pytest.mark.filterwarnings("ignore")
def test_truncated_files_are_refused(rng, name, share):
    data = Path(saved(rng.integers(256, size=(64, 64, 3), dtype=np.uint8), name)).read_bytes()
    Path(name).write_bytes(data[: int(share * len(data))])
    assert "it is damaged" in problem_with(name)


def test_what_is_no_image_is_explained():
    Path("empty.jpg").touch()
    Path("page.jpg").write_text("<html>Not found</html>")
    Path("program.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    os.mkfifo("pipe.jpg")
    os.mkdir("folder.jpg")
    saved(np.ones((4, 4), np.float32), "floats.tif")
    saved(np.full((4, 4), 70000, np.int32), "wide.tif")
    reasons = {"empty.jpg": "it is empty", "pipe.jpg": "not a plain file", "folder.jpg": "directory"}
    reasons |= {"page.jpg": "a web page", "program.jpg": "PostScript, which is not supported", "no.jpg": "No such"}
    for name, reason in reasons.items():
        assert reason in problem_with(name)
        assert not looks_like_image(name)
    assert all("range is unknown" in problem_with(name) for name in ("floats.tif", "wide.tif"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [12_700, 100_000])
def test_the_pixel_limit_is_applied_before_decoding(side):
    write_png("vast.png", side, side, 8, 0, b"")
    assert "more pixels than the limit of 160,000,000" in problem_with("vast.png")
    assert looks_like_image("vast.png")


def test_a_pillow_without_avif_reads_the_rest_and_says_what_it_has(rng, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    Path("a.avif").write_bytes(b"\0\0\0\x1cftypavif" + bytes(99))
    assert problem_with("a.avif").startswith("it is in the format AVIF, which is not supported; upgrade Pillow")
    assert views(saved(smooth(rng), "a.tif")).any()


@pytest.mark.parametrize("interpolation", ["BILINEAR", "BICUBIC"])
def test_real_images_match_torchvision(shared, interpolation):
    transforms = pytest.importorskip("torchvision.transforms")
    resize, transform = (
        transforms.Resize(235, transforms.InterpolationMode[interpolation]),
        ImageTransform((224, 224), (235, 235)),
    )
    for path in sorted((shared / "data" / "imagenet-sample").glob("*.jpg"))[::4]:
        expected = np.asarray(transforms.CenterCrop(224)(resize(Image.open(path).convert("RGB"))))
        errors = np.abs(views(path, transform._replace(interpolation=interpolation))[0] - expected)
        assert errors.max() <= 2 and errors.mean() < 0.05, path
