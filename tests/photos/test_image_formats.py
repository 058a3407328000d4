"""Tests transparency, metadata and missing data in JPEG, PNG, HEIC and the other formats that Pillow decodes."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from image_kit import WHOLE, png_chunk, problem_with, saved, smooth, views, write_png
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

from convnet.data.images.decoding import looks_like_image, read_whole
from convnet.data.images.transform import ImageTransform

END = b"\xff\xd9"
JPEG_KINDS = [
    {},
    {"optimize": True, "quality": 98, "subsampling": 0},
    {"progressive": True},
    {"restart_marker_blocks": 2},
    {"restart_marker_blocks": 20},
]


def on_white(colors, alpha):
    return colors * (alpha / 255) + 255 - alpha


def encoded(pixels, kind, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def written(data, name="a.jpg"):
    Path(name).write_bytes(data)
    return name


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jp2"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparent_images_are_composited_on_white(rng, name, mode):
    image = Image.fromarray(rng.integers(256, size=(24, 40, 4), dtype=np.uint8)).convert(mode)
    stored = np.asarray(image).astype(float)
    expected = np.broadcast_to(on_white(stored[..., :-1], stored[..., -1:]), (24, 40, 3))
    assert_allclose(views(saved(image, name, lossless=True))[0], expected, atol=1)
    gray = views(name, WHOLE._replace(bands="L"))[0, ..., 0]
    assert_allclose(gray, expected @ [0.299, 0.587, 0.114], atol=1.5)
    assert_allclose(views(image)[0], expected, atol=1)
    assert_array_equal(image, stored)


@pytest.mark.parametrize(
    ("mode", "name", "key"), [("P", "a.gif", 0), ("P", "a.png", 0), ("L", "a.png", 0), ("RGB", "a.png", (0, 0, 0))]
)
def test_a_transparent_color_becomes_white(rng, mode, name, key):
    pixels = 100 * rng.integers(2, size=(24, 40), dtype=np.uint8)
    saved(Image.fromarray(pixels).convert(mode), name, transparency=key)
    assert_array_equal(views(name)[0, ..., 1], np.where(pixels, 100, 255))


@pytest.mark.parametrize(("color_type", "bands"), [(4, 2), (6, 4)])
def test_alpha_of_16_bits(rng, color_type, bands):
    values = rng.integers(65536, size=(24, 40, bands)).astype(">u2")
    write_png("a.png", 40, 24, 16, color_type, b"".join(b"\0" + row.tobytes() for row in values))
    assert np.abs(views("a.png")[0] - on_white(values[..., :-1] / 257, values[..., -1:] / 257)).max() <= 1.5


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_with_all_its_pixels_is_read_however_it_ends(rng, options):
    whole = encoded(smooth(rng, 90, 120), "JPEG", **options)
    expected = Image.open(io.BytesIO(whole))
    endings = END, b"", b"\xff", bytes(500), bytes(500) + END, b"\0\0trailer\xff\x12", END + b"more", whole
    for ending in (*endings, b"\xff" + END + b"more", b"\xff" * 30 + END):
        assert_array_equal(read_whole(written(whole[:-2] + ending), is_gray=False), expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_jpeg_that_ends_in_flat_blocks_needs_no_end_marker(rng, optimize):
    pixels, last_bytes = np.full((96, 64, 3), 255, np.uint8), set()
    for _ in range(60):
        pixels[:24, :40] = smooth(rng)
        whole = encoded(pixels, "JPEG", optimize=optimize)
        assert_array_equal(read_whole(written(whole[:-2]), is_gray=False), Image.open(io.BytesIO(whole)))
        last_bytes.add(whole[-3])
    assert 0 in last_bytes


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_with_missing_data_is_refused(rng, options):
    whole = encoded(rng.integers(256, size=(90, 120, 3), dtype=np.uint8), "JPEG", **options)
    starts = [at for at in range(len(whole)) if whole.startswith(b"\xff\xda", at)]
    for transform in [*starts[1:], *rng.integers(starts[0], len(whole) - 200, 12)]:
        kept = whole[:transform]
        for data in (kept, kept + END, kept.ljust(len(whole), b"\0"), kept.ljust(len(whole) - 2, b"\0") + END):
            assert "it is damaged" in problem_with(written(data))


def test_a_jpeg_with_a_hole_is_refused_but_flat_areas_are_not(rng):
    whole = encoded(rng.integers(256, size=(90, 120), dtype=np.uint8), "JPEG")
    assert "data is missing" in problem_with(written(whole[:2048] + bytes(512) + whole[2560:]))
    flat = encoded(np.full((400, 600), 90, np.uint8), "JPEG", optimize=True)
    assert bytes(512) in flat and (views(written(flat)) == 90).all()


def test_a_lossless_jpeg_is_read_at_any_scale_but_only_whole(rng):
    """Each sample is predicted from its left neighbor. The code 0 adds nothing, and the code 10 1 adds one."""
    steps = rng.integers(2, size=(64, 64))
    steps[:, 0] = 0
    bits = "".join("101" if step else "0" for step in steps.ravel())
    bits += "1" * (-len(bits) % 8)
    frame, scan = b"\xff\xc3\0\x0b\x08\0\x40\0\x40\1\1\x11\0", b"\xff\xda\0\x08\1\1\0\1\0\0"
    table = b"\xff\xc4\0\x15\0" + bytes([1, 1, *[0] * 14, 0, 1])
    whole = b"\xff\xd8" + frame + table + scan + int(bits, 2).to_bytes(len(bits) // 8) + END
    expected, small = (128 + steps.cumsum(axis=1)).astype(np.uint8), ImageTransform((4, 4), (4, 4))
    assert_array_equal(read_whole(written(whole), is_gray=True), expected)
    assert_array_equal(views("a.jpg", small), views(saved(expected), small))
    for data in (whole[:500], whole[:500] + END):
        assert "data is missing" in problem_with(written(data))


def test_an_arithmetic_coded_jpeg_needs_its_end_marker():
    """Arithmetic coding leaves out final zeros, so a scan without data is valid."""
    header = encoded(np.zeros((8, 8), np.uint8), "JPEG").replace(b"\xff\xc0", b"\xff\xc9")
    header = header[: header.index(b"\xff\xda") + 10]
    assert read_whole(written(header + END), is_gray=True).size == (8, 8)
    assert "data is missing" in problem_with(written(header + bytes(500)))


@pytest.mark.parametrize("kind", ["profile", "text", "xmp"])
def test_a_png_with_large_metadata_is_read_and_turned_upright(rng, kind):
    pixels, text, options = smooth(rng), PngImagePlugin.PngInfo(), {}
    if kind == "profile":
        options["icc_profile"] = bytes(3 << 20)
    elif kind == "text":
        text.add_text("workflow", "x" * (3 << 20), zip=True)
    else:
        text.add_itxt("XML:com.adobe.xmp", "x" * (3 << 20), zip=True)
    assert_array_equal(views(saved(np.rot90(pixels), "a.png", 6, pnginfo=text, **options))[0], pixels)


@pytest.mark.parametrize(("depth", "color_type", "row"), [(8, 2, 120), (8, 0, 40), (16, 0, 80), (1, 0, 5), (8, 3, 40)])
def test_a_png_whose_data_ends_early_is_refused(rng, depth, color_type, row):
    data = b"".join(b"\0" + rng.bytes(row) for _ in range(24))
    palette = png_chunk(b"PLTE", rng.bytes(768)) * (color_type == 3)
    write_png("a.png", 40, 24, depth, color_type, data, palette)
    assert_array_equal(views(written(Path("a.png").read_bytes()[:-12], "no end.png")), views("a.png"))
    write_png("a.png", 40, 24, depth, color_type, data[: -row - 1], palette)
    assert "data is missing" in problem_with("a.png")


def test_a_png_of_any_flat_color_is_read():
    for value in range(256):
        write_png("a.png", 2, 2, 8, 0, bytes([0, value, value]) * 2)
        assert read_whole("a.png", is_gray=True).tobytes() == bytes([value] * 4)


def test_an_interlaced_png_needs_all_its_passes():
    passes = bytes([0, 10, 0, 20, 0, 30, 40])
    write_png("a.png", 2, 2, 8, 0, passes, interlace=1)
    assert read_whole("a.png", is_gray=True).tobytes() == bytes([10, 20, 30, 40])
    write_png("a.png", 2, 2, 8, 0, passes[:4], interlace=1)
    assert "data is missing" in problem_with("a.png")


def test_a_png_with_a_hole_is_refused(rng):
    whole = encoded(rng.integers(256, size=(64, 64), dtype=np.uint8), "PNG")
    assert "data is missing" in problem_with(written(whole[:1024] + bytes(512) + whole[1536:], "a.png"))


def test_heic_is_read_upright_and_opaque(rng):
    heif = pytest.importorskip("pillow_heif", reason="needs the extra `heic`")
    upright, (exif := Image.Exif())[274] = np.dstack([smooth(rng), smooth(rng)[..., :1]]), 6
    stored = heif.from_pillow(Image.fromarray(np.ascontiguousarray(np.rot90(upright))))
    stored.save("a.heic", quality=-1, chroma=444, exif=exif.tobytes())
    assert_allclose(views("a.heic")[0], on_white(upright[..., :3], upright[..., 3:].astype(float)), atol=4)


def test_heic_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    name = written(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40), "phone.jpg")
    assert "it is a HEIC file" in (problem := problem_with(name)) and "[heic]" in problem
    assert looks_like_image(name)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"\xff\x0a", "JPEG XL"),
        (b"8BPS\0\1", "Photoshop"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\4CgBI", "Apple"),
        (b"\xff\xd8\xff\xf7\0\x0b", "JPEG-LS"),
        (b"\xff\xd8\xff\xc1\0\x0b\x0c\0\x08\0\x08\1\1\x11\0", "12-bit"),
        (b"\0\0\0\x18ftypcrx ", "camera RAW"),
        (b"FUJIFILMCCD-RAW ", "camera RAW"),
        (b"II*\0\x10\0\0\0CR\2\0", "camera RAW"),
        (b"qoif", "the formats are JPEG"),
    ],
)
def test_an_unsupported_format_is_not_called_damaged(start, words):
    problem = problem_with(written(start + bytes(99)))
    assert words in problem and "not supported" in problem and "damaged" not in problem


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "anchor", "offset", "layout"),
    [
        ("JPEG", b"\xff\xc0", 5, ">HH"),
        ("PNG", b"IHDR", 4, ">II"),
        ("BMP", b"BM", 18, "<ii"),
        ("GIF", b"GIF", 6, "<HH"),
        ("WEBP", b"VP8 ", 14, "<HH"),
        ("JPEG2000", b"ihdr", 4, ">II"),
    ],
)
def test_a_tiny_file_that_claims_a_huge_image_is_refused(rng, kind, anchor, offset, layout):
    data = bytearray(encoded(smooth(rng), kind))
    for side, words in ((12_000, ("1,000 pixels a byte", "data is missing")), (16_000, ("limit of 160,000,000",))):
        struct.pack_into(layout, data, data.index(anchor) + offset, side, side)
        if kind == "PNG":
            struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        assert any(word in problem_with(written(data)) for word in words)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_a_pillow_image_is_read_as_its_file_is(rng, name):
    expected = views(saved(np.rot90(smooth(rng)), name, 6))
    with Image.open(name) as image:
        assert_array_equal(views(image), expected)
        image.load()
        assert_array_equal(views(image), expected)
