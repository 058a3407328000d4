"""Tests that every command refuses 16-bit files that fill only part of their range until their depth is stated."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from image_kit import WHOLE, saved, views, write_png
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from project import read

import convnet
from convnet.cli import main
from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.transform import decode
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError

RAMP = np.arange(64).reshape(8, 8) * 4 + 3  # up to 255
MODEL = """name: "net" seed: 1 max_iter: 2 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 0.01 }
layer { name: "input" num_channels: 1 image_size_y: 8 image_size_x: 8 %s }
layer { name: "output" num_channels: 2 activation: SOFTMAX } edge { source: "input" dest: "output" }"""


def ramp(bits, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    # Older versions of Pillow write a 16-bit PGM file only from 32-bit integers.
    return saved(np.rint(RAMP * ((2**bits - 1) / 255)).astype(np.int32 if name.endswith("pgm") else np.uint16), name)


def data_set(bits):
    Path("net.pbtxt").write_text(MODEL % "")
    paths = [ramp(bits, f"images/{label}/{number}.png") for label in "ab" for number in range(4)]
    Path("list.txt").write_text("\n".join(paths))
    return paths


@pytest.mark.parametrize(("bits", "offered"), [(8, 8), (10, 10), (11, 12), (12, 12), (14, 14)])
@pytest.mark.parametrize("extension", ["png", "tif", "pgm", "jp2"])
def test_a_partly_filled_range_is_refused(bits, offered, extension):
    paths = [ramp(bits, f"a.{extension}"), ramp(bits - 1, f"b.{extension}")]
    with pytest.raises(ConvnetError, match=rf"a\.{extension} .* only {bits} bits.*--bit-depth {offered}`"):
        checked_bit_depth(paths)
    assert checked_bit_depth(paths, bits) == bits
    assert_array_equal(views(paths[0], WHOLE._replace(size=(8, 8), box=(8, 8), bit_depth=bits))[0, ..., 0], RAMP)


def test_color_files_keep_their_low_bits(rng):
    values = rng.integers(4096, size=(24, 40, 3)).astype(">u2")
    write_png("a.png", 40, 24, 16, 2, b"".join(b"\0" + row.tobytes() for row in values))
    tifffile.imwrite("a.tif", values)
    Path("a.ppm").write_bytes(b"P6 40 24 65535\n" + values.tobytes())
    for name in ("a.png", "a.tif", "a.ppm"):
        with Image.open(name) as image:
            for source in (name, image):
                with pytest.raises(ConvnetError, match="only 12 bits"):
                    checked_bit_depth([source])
                assert_array_equal(views(source, WHOLE._replace(bit_depth=12))[0], np.rint(values * (255 / 4095)))


def test_a_dark_image_among_ordinary_ones_is_read():
    dark, plain = ramp(10, "dark.png"), saved(RAMP.astype(np.uint8), "plain.png")
    Path("declared.pgm").write_bytes(b"P5 1 1 4095\n\x0f\xff")
    assert checked_bit_depth([dark, ramp(16, "bright.png")]) == checked_bit_depth([ramp(15, "dim.png")]) == 16
    assert checked_bit_depth([dark, plain]) == checked_bit_depth(["declared.pgm"]) == 0
    with pytest.raises(ConvnetError, match="only 10 bits"):
        checked_bit_depth([dark, ramp(0, "black.png"), "missing.png"])


def test_a_stated_depth_must_hold_the_values():
    assert "use 12 bits, but the bit depth is 10" in decode(WHOLE._replace(bit_depth=10), ramp(12, "a.png"), 0)[1]
    with pytest.raises(ConvnetError, match="must be from 8 to 16"):
        checked_bit_depth([], 17)


def test_extract_predict_and_python(project):
    paths = data_set(12)
    Path("net.pbtxt").write_text(MODEL % "preprocessing {}")
    extract = "extract", "net.pbtxt", "images", "--layers", "input", "--output", "f.h5", "--random-weights"
    for command in (extract, ("predict", "net.pbtxt", "images", "--random-weights")):
        assert "--bit-depth 12" in project.run(*command, status=1)
        project.run(*command, "--bit-depth", 12)
    assert_allclose(255 * read("f.h5")["input"].reshape(8, 8, 8), [RAMP] * 8, atol=1e-3)
    plain = convnet.load("net.pbtxt", device="cpu", random_weights=True)
    told = convnet.load("net.pbtxt", device="cpu", random_weights=True, preprocessing={"bit_depth": 12})
    with Image.open(paths[0]) as image:
        for images in (paths[:1], [image.copy()]):
            with pytest.raises(ConvnetError, match="bit_depth: 12"):
                plain.predict(images)
            assert_allclose(255 * told.features(images, ["input"])["input"][0, 0], RAMP, atol=1e-3)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("preprocessing", ["", "preprocessing { mean: 0 }"])
def test_a_run_records_the_depth_for_prediction_and_resuming(project, bits, preprocessing):
    data_set(bits)
    Path("net.pbtxt").write_text(MODEL % preprocessing)
    if bits == 12:
        assert "--bit-depth 12" in project.run("train", "net.pbtxt", "images", status=1)
    project.run("train", "net.pbtxt", "images", *["--bit-depth", 12] * (bits == 12))
    project.run("train", "net.pbtxt", "images", "--resume", "--max-iter", 3)
    seen = convnet.load("net.pbtxt", device="cpu").features([ramp(11, "dark.png")], ["input"])["input"]
    assert_allclose(255 * seen[0, 0], RAMP * 2047 / (2**bits - 1), atol=0.6)


def test_init_surveys_the_images_at_their_depth(capsys):
    data_set(12)
    assert main(["init", "images", "--output", "new"]) == 1 and "--bit-depth 12" in capsys.readouterr().err
    assert main(["init", "images", "--output", "new", "--bit-depth", "12"]) == 0
    layer = read_config("new/net.pbtxt", schema.Model).layer[0]
    assert layer.preprocessing.bit_depth == 12 and layer.preprocessing.mean == pytest.approx([129 / 255], abs=0.01)


def test_torontos_streams_and_image2hdf5(project, capsys):
    data_set(12)
    stream = 'data_config { layer_name: "input" data_type: IMAGE_RAW file_pattern: "list.txt" }'
    Path("features.pbtxt").write_text(f'output_file: "f.h5" feature {{ layer: "input" }} input {{ {stream} }}')
    assert "bit_depth: 12" in project.extract("--random-weights", status=1)
    project.extract("--random-weights", "--bit-depth", 12)
    assert_array_equal(read("f.h5")["input"], [RAMP.ravel()] * 8)
    pack = ["image2hdf5", "--input=list.txt", "--output=packed.h5", "--resize=8", "--crop=8"]
    assert main(pack) == 1 and "--bit-depth 12" in capsys.readouterr().err
    assert main([*pack, "--bit-depth=12"]) == 0
    assert_array_equal(read("packed.h5")["data"][:, :64], [RAMP.ravel()] * 8)
