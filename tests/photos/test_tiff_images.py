"""Tests that a TIFF file is read as its tags declare."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from image_kit import problem_with, saved, smooth, views
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from convnet.data.images.decoding import looks_like_image

WIDTH, HEIGHT, BITS, COMPRESSION, PHOTOMETRIC, SAMPLES, PLANAR, PREDICTOR = 256, 257, 258, 259, 262, 277, 284, 317


def write_strips(strips, tags):
    """Writes a.tif with a strip for each plane. Every tag has one value."""
    data, offsets = b"".join(strips), np.cumsum([8, *map(len, strips)])
    lists = np.array([*offsets[:-1], *map(len, strips)], "<u4").tobytes()
    entries = {tag: (1, value) for tag, value in ({WIDTH: 40, HEIGHT: 24, PHOTOMETRIC: 1} | tags).items()}
    count, end = len(strips), offsets[-1]
    entries |= {273: (count, end), 279: (count, end + 4 * count)} if count > 1 else {273: (1, 8), 279: (1, len(data))}
    directory = b"".join(struct.pack("<HHII", tag, 4, *entries[tag]) for tag in sorted(entries))
    header = b"II*\0" + struct.pack("<I", end + len(lists))
    Path("a.tif").write_bytes(header + data + lists + struct.pack("<H", len(entries)) + directory + bytes(4))
    return "a.tif"


def lzw(rows):
    """Compresses rows of bytes with Pillow."""
    with Image.open(saved(rows, "lzw.tif", compression="tiff_lzw")) as image:
        (offset,), (size,) = image.tag_v2[273], image.tag_v2[279]
    return Path("lzw.tif").read_bytes()[offset : offset + size]


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 10, 12, 14])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_the_declared_bit_depth_sets_white(rng, bits, is_compressed):
    values = rng.integers(2**bits, size=(24, 40))
    rows = np.packbits((values[..., None] >> np.arange(bits)[::-1] & 1).reshape(24, -1), axis=1)
    write_strips([lzw(rows) if is_compressed else rows.tobytes()], {BITS: bits, COMPRESSION: 5 if is_compressed else 1})
    assert_array_equal(views("a.tif")[0, ..., 0], np.rint(values * (255 / (2**bits - 1))))


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i2", ">i2"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    "options", [{}, {"bigtiff": True}, {"tile": (16, 16), "compression": "zlib", "predictor": True}]
)
def test_sign_byte_order_and_layout(rng, dtype, planar, options):
    pixels, limits = smooth(rng), np.iinfo(dtype)
    values = (pixels.astype(int) * ((limits.max - limits.min) // 255) + limits.min).astype(dtype)
    stored = values.transpose(2, 0, 1) if planar == "separate" else values
    tifffile.imwrite("a.tif", stored, photometric="rgb", planarconfig=planar, **options)
    assert_array_equal(views("a.tif")[0], pixels)


def test_planes_of_16_bits_with_lzw_and_a_predictor(rng):
    pixels = smooth(rng)
    differences = np.diff(pixels.transpose(2, 0, 1).astype(int) * 257, axis=2, prepend=0).astype("<u2", order="C")
    tags = {BITS: 16, COMPRESSION: 5, PHOTOMETRIC: 2, SAMPLES: 3, PLANAR: 2, PREDICTOR: 2}
    assert_array_equal(views(write_strips([lzw(plane.view("u1")) for plane in differences], tags))[0], pixels)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_the_photometric_interpretation(rng, dtype):
    pixels, scale = smooth(rng), np.iinfo(dtype).max // 255
    values, alpha = pixels.astype(dtype) * scale, np.full((24, 40, 1), 51 * scale, dtype)
    tifffile.imwrite("a.tif", ~values[..., 0], photometric="miniswhite")
    assert_array_equal(views("a.tif")[0, ..., 2], pixels[..., 0])
    tifffile.imwrite("a.tif", np.dstack([~values, 0 * alpha]), photometric="separated")
    assert_array_equal(views("a.tif")[0], pixels)
    for extra, colors, expected in (
        ("unspecified", values, pixels),
        ("unassalpha", values, pixels / 5 + 204),
        ("assocalpha", values // 5, pixels / 5 + 204),
    ):
        tifffile.imwrite("a.tif", np.dstack([colors, alpha]), photometric="rgb", extrasamples=[extra])
        assert_allclose(views("a.tif")[0], expected, atol=1.5)


@pytest.mark.parametrize(("mode", "compression"), [("P", None), ("1", "group4"), ("RGB", "jpeg"), ("L", "packbits")])
def test_palettes_and_image_codecs(rng, mode, compression):
    image = Image.fromarray(smooth(rng)).convert(mode)
    errors = np.abs(views(saved(image, "a.tif", compression=compression))[0] - np.asarray(image.convert("RGB")))
    assert errors.mean() <= 4 * (compression == "jpeg")


def test_a_thumbnail_before_the_image_is_skipped(rng):
    with tifffile.TiffWriter("a.tif") as file:
        file.write((pixels := smooth(rng))[::4, ::4], subfiletype=1)
        file.write(pixels)
    assert_array_equal(views("a.tif")[0], pixels)


@pytest.mark.parametrize("clue", ["version", "sensor", "thumbnail", "extension"])
def test_a_camera_raw_file_is_never_read_as_its_thumbnail(rng, clue):
    name = "a.NEF" if clue == "extension" else "a.tif"
    with tifffile.TiffWriter(name) as file:
        version = [(50706, "B", 4, (1, 4, 0, 0))] * (clue == "version")
        file.write(smooth(rng, 6, 10), subifds=1, subfiletype=int(clue == "thumbnail"), extratags=version)
        file.write(np.zeros((24, 40), np.uint16), photometric="cfa" if clue == "sensor" else "minisblack")
    assert problem_with(name).startswith("it is a camera RAW file, which is not supported")
    assert looks_like_image(name)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_stack_gives_its_first_frame_but_never_one_channel_of_several(rng, kind):
    planes = smooth(rng).transpose(2, 0, 1)
    tifffile.imwrite("a.tif", planes, photometric="minisblack", metadata={"axes": "TYX"}, **{kind: True})
    assert_array_equal(views("a.tif")[0, ..., 2], planes[0])
    tifffile.imwrite("a.tif", planes, photometric="minisblack", metadata={"axes": "CYX"}, **{kind: True})
    assert "several channels" in problem_with("a.tif")


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        ({BITS: 32, 339: 3, SAMPLES: 3, PHOTOMETRIC: 2}, "its pixels are floats"),
        ({BITS: 8, SAMPLES: 5}, "5 channels of 8 bits"),
        ({BITS: 8, SAMPLES: 3, PHOTOMETRIC: 2, PLANAR: 0}, "planar configuration 0"),
        ({BITS: 8, COMPRESSION: 34712}, "compression JPEG2000"),
        ({BITS: 8, COMPRESSION: 50001}, "compression WEBP"),
        ({BITS: 8, WIDTH: 60_000, HEIGHT: 60_000}, "more pixels than the limit"),
        ({BITS: 1, WIDTH: 12_000, HEIGHT: 12_000, COMPRESSION: 4}, "1,000 pixels a byte"),
    ],
)
def test_an_intact_file_that_cannot_be_read_is_not_called_damaged(tags, words):
    problem = problem_with(write_strips([bytes(24 * 40 * 12)], tags))
    assert words in problem and not problem.startswith("it is damaged")


@pytest.mark.parametrize("compression", [1, 5, 8])
def test_a_tiny_file_that_claims_a_huge_image_is_refused(compression):
    tags = {BITS: 16, WIDTH: 12_000, HEIGHT: 12_000, COMPRESSION: compression}
    assert "data is missing" in problem_with(write_strips([bytes(99)], tags))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("counts", [(0, 0, 0), (9999, 9999, 9999), None])
def test_uncompressed_strips_are_read_despite_wrong_sizes(rng, dtype, counts):
    pixels = smooth(rng)
    tifffile.imwrite("a.tif", pixels.astype(dtype) * (np.iinfo(dtype).max // 255), rowsperstrip=10)
    with tifffile.TiffFile("a.tif", mode="r+b") as file:
        tag = file.pages.first.tags["StripByteCounts"]
        if counts:
            tag.overwrite(counts)
        else:
            file.filehandle.seek(tag.offset)
            file.filehandle.write(struct.pack("<H", 65000))  # a private tag's number
    assert_array_equal(views("a.tif")[0], pixels)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-1])
    assert "data is missing" in problem_with("a.tif")


def test_an_uncompressed_file_has_no_predictor(rng):
    gray = smooth(rng)[..., 0]
    assert_array_equal(views(write_strips([gray.tobytes()], {BITS: 8, PREDICTOR: 2}))[0, ..., 0], gray)
