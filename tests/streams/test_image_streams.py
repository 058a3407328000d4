"""Tests IMAGE_RAW, CROPS, SLIDING_WINDOW, BOUNDING_BOX and image2hdf5."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from project import assert_same, read
from scipy.ndimage import map_coordinates
from stream_kit import center, cover, extract_input, open_streams, resize, rows_of, save_images, stream, write_model

from convnet.cli import main
from convnet.data.images.bilinear import resized
from convnet.data.images.box_rows import BoxRows
from convnet.data.images.raw_transforms import Jitter
from convnet.data.rows import Chunk
from convnet.support.errors import ConvnetError

SIZES = [(13, 29), (31, 11), (9, 12), (1, 1), (2, 40), (4, 3)]
RAW = "raw_image_size_y: 9 raw_image_size_x: 12"


def test_resizing_is_exact_at_any_size(rng):
    for height, width, down, across in [*rng.integers(1, 40, size=(60, 4)).tolist(), (3, 5, 300, 129), (7, 9, 14, 18)]:
        image = rng.integers(256, size=(rng.choice([1, 3]), height, width), dtype=np.uint8)
        image[:, 0] = 255
        actual = resized(np.ascontiguousarray(image.transpose(1, 2, 0)), (across, down))
        assert_array_equal(actual.transpose(2, 0, 1), resize(image, down, across))


def test_images_cover_the_raw_box_and_are_cropped_at_the_center(rng):
    expected = [center(cover(image, 9, 12), 6, 7) for image in save_images(rng, SIZES)]
    assert_array_equal(rows_of((3, 6, 7), "IMAGE_RAW", "images.txt", RAW), expected)


def test_they_reach_the_layer_through_a_second_crop(rng, device_name):
    expected = [center(center(cover(image, 9, 12), 8, 8), 6, 5) for image in save_images(rng, SIZES)]
    write_model((3, 6, 5))
    assert extract_input(stream("IMAGE_RAW", "images.txt", f"{RAW} image_size: 8"), device_name) == 0
    assert_array_equal(read("features.h5")["input"], np.reshape(expected, (6, -1)))


def test_ten_rows_are_five_crops_and_their_mirrors(rng):
    expected = []
    for whole in (cover(image, 9, 12) for image in save_images(rng, SIZES)):
        crops = [center(whole, 6, 7), whole[:, :6, :7], whole[:, :6, -7:], whole[:, -6:, -7:], whole[:, -6:, :7]]
        expected += crops + [crop[:, :, ::-1] for crop in crops]
    assert_array_equal(rows_of((3, 6, 7), "IMAGE_RAW", "images.txt", f"{RAW} avg10_full_image: true"), expected)


def test_gray_is_repeated_and_a_gray_layer_gets_gray(rng):
    Image.fromarray(gray := rng.integers(256, size=(5, 4), dtype=np.uint8)).save("grey.png")
    Path("images.txt").write_text("grey.png")
    for channels in (1, 3):
        assert_array_equal(rows_of((channels, 5, 4), "IMAGE_RAW", "images.txt"), [[gray] * channels])


def test_processes_serve_several_threads_at_once(rng, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    expected = np.array([center(cover(image, 9, 12), 6, 7).ravel() for image in save_images(rng, SIZES)])
    Path("images.txt").write_text((Path("images.txt").read_text() + "\n") * 50)
    dataset = open_streams((3, 6, 7), stream("IMAGE_RAW", "images.txt", RAW))
    chunks = rng.permutation(300).reshape(6, 50)
    with ThreadPoolExecutor(3) as threads:
        actual = [values for (values,) in threads.map(dataset.read, chunks)]
    dataset.close()
    assert_array_equal(actual, expected[chunks % 6])
    assert dataset.is_decoded and not (dataset.is_random or dataset.has_images)


@pytest.mark.parametrize(("min_scale", "narrowest"), [(0, 40), (0.5, 40), (2, 20)])
def test_jitter_draws_regions_of_the_raw_shape_anywhere(min_scale, narrowest):
    regions, angles = zip(*(Jitter(min_scale, 3).draw((70, 30), (8, 6), seed) for seed in range(2000)), strict=True)
    left, top, right, bottom = np.transpose(regions)
    across, down = right - left, bottom - top
    assert (across.min(), across.max(), left.min(), top.min(), right.max(), bottom.max()) == (
        narrowest,
        40,
        0,
        0,
        70,
        30,
    )
    assert np.abs(across * 6 / 8 - down).max() < 1 and set(angles) == set(range(-3, 4))
    assert_allclose([np.mean(40 / across), np.mean(left / (70 - across))], [(40 / narrowest + 1) / 2, 0.5], atol=0.03)


@pytest.mark.parametrize("degrees", [0, 25, -140])
def test_jitter_crops_then_rotates_then_resizes(rng, monkeypatch, degrees):
    (image,) = save_images(rng, [(30, 41)])
    monkeypatch.setattr(Jitter, "draw", lambda *_: ((5, 3, 29, 27), degrees))
    y, x = np.mgrid[:24, :24] - 11.5
    angle = math.radians(degrees)
    source = (x + 1j * y) * np.exp(1j * angle) / (abs(math.sin(angle)) + abs(math.cos(angle))) + 11.5 + 11.5j
    region = image[:, 3:27, 5:29].astype(np.float64)
    turned = np.array([map_coordinates(plane, [source.imag, source.real], order=1, mode="nearest") for plane in region])
    actual = rows_of((3, 7, 8), "IMAGE_RAW", "images.txt", "raw_image_size: 10 jitter_raw_image: true")
    assert_allclose(actual[0], center(resize(turned, 10, 10), 7, 8), atol=1 if degrees else 0)


def test_jitter_depends_on_the_seed_and_the_chunk_alone(rng):
    save_images(rng, [(30, 41)] * 4)
    fields = "jitter_raw_image: true min_scale: 1.5 random_rotate_max_angle: 20"
    first, other_turn, other_seed = (
        rows_of((3, 6, 7), "IMAGE_RAW", "images.txt", fields, chunk, seed=seed)
        for chunk, seed in ((5, 1), (6, 1), (5, 2))
    )
    dataset = open_streams((3, 6, 7), stream("IMAGE_RAW", "images.txt", fields))
    assert_array_equal(dataset.read(np.array([3, 1]), Chunk(5))[0], first[[3, 1]].reshape(2, -1))
    assert dataset.is_random and all((first != other).any(axis=(1, 2, 3)).all() for other in (other_turn, other_seed))


@pytest.mark.parametrize(
    ("line", "fields", "part"),
    [
        ("40 30 10 12 20 16", "", (10, 9, 20, 19)),
        ("40 30 10 12 20 16", "context_factor: 2", (5, 4, 25, 24)),
        ("40 30 2 20 12 26", "context_factor: 2", (0, 13, 17, 30)),
        ("40 30 2 20 12 26", "context_factor: 2 center_on_bbox: true", (0, 16, 14, 30)),
        ("80 60 20 24 40 32", "", (10, 9, 20, 19)),
        ("40 30", "", (0, 0, 40, 30)),
    ],
)
def test_an_image_is_first_cropped_around_its_box(rng, line, fields, part):
    (image,), (left, top, right, bottom) = save_images(rng, [(30, 40)]), part
    Path("boxes.txt").write_text(line)
    actual = rows_of((3, 6, 7), "IMAGE_RAW", "images.txt", f'{RAW} bbox_file: "boxes.txt" {fields}')
    assert_array_equal(actual[0], center(cover(image[:, top:bottom, left:right], 9, 12), 6, 7))


def test_each_chunk_picks_one_of_the_boxes(rng):
    (image,) = save_images(rng, [(30, 40)])
    Path("boxes.txt").write_text("40 30  0 0 5 5  10 10 15 15  30 20 35 25")
    dataset = open_streams((3, 5, 5), stream("IMAGE_RAW", "images.txt", 'bbox_file: "boxes.txt"'))
    seen = {dataset.read(np.array([0]), Chunk(chunk))[0].tobytes() for chunk in range(30)}
    assert seen == {image[:, y : y + 5, x : x + 5].tobytes() for x, y in ((0, 0), (10, 10), (30, 20))}
    assert dataset.is_random


@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ("warp_bbox: true", [(10, 12, 20, 16), (34, 0, 40, 4), (0, 2, 18, 9)]),
        ("context_factor: 2", [(5, 4, 25, 24), (24, 0, 40, 16), (3, 0, 15, 12)]),
    ],
)
def test_crops_are_boxes_or_squares_inside_the_image(rng, fields, parts):
    first, _, third = save_images(rng, [(30, 40), (5, 5), (12, 20)])
    Path("boxes.txt").write_text("10 12 20 16 1  34 0 42 4 0.5\n\n0 2 18 9 1")
    sources = zip((first, first, third), parts, strict=True)
    expected = [resize(image[:, top:bottom, left:right], 6, 7) for image, (left, top, right, bottom) in sources]
    assert_array_equal(rows_of((3, 6, 7), "CROPS", "images.txt", f'bbox_file: "boxes.txt" {fields}'), expected)


@pytest.mark.parametrize("stride", [1, 3, 50])
def test_windows_are_centered_at_multiples_of_the_stride(rng, stride):
    expected = []
    for image in save_images(rng, [(7, 9), (1, 2), (6, 4)]):
        padded = np.pad(image, ((0, 0), (2, 9), (2, 9)), "edge")
        down, across = (range(0, side, stride) for side in image.shape[1:])
        expected += [padded[:, y : y + 4, x : x + 5] for y in down for x in across]
    assert_array_equal(rows_of((3, 4, 5), "SLIDING_WINDOW", "images.txt", f"stride: {stride}"), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_windows_of_a_rotated_image_are_upright(name):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(np.tile(np.arange(0, 240, 20, dtype=np.uint8), (3, 1))).save(name, exif=exif)
    Path("images.txt").write_text(name)
    assert_allclose(rows_of((1, 1, 1), "SLIDING_WINDOW", "images.txt").ravel(), np.arange(0, 240, 20).repeat(3), atol=4)


def box_rows(images, fields=""):
    boxes = stream("BOUNDING_BOX", "boxes.txt", fields, "output")
    return open_streams((3, 6, 7), images + boxes, output="num_channels: 4").streams["output"].rows


def test_boxes_are_given_in_the_stored_rows_pixels(rng):
    save_images(rng, [(18, 50), (40, 24), (9, 12)])
    Path("boxes.txt").write_text("50 18  0 0 50 18  20 4 30 10\n24 40  12 20 24 30\n12 9")
    rows = box_rows(stream("IMAGE_RAW", "images.txt", RAW))  # resized to 25 by 9, and 12 by 20
    expected = [[-9, -1, 16, 8, 1, 1, 6, 4], [4, 3, 10, 8, 0, 0, 0, 0], [0] * 8]
    assert_array_equal(rows.read(np.array([2, 0, 1])), np.array(expected)[[2, 0, 1]])
    runs = "is_sequence: true seq_length: 2 pick_first: true"
    rows = box_rows(stream("IMAGE_RAW", "images.txt", f"{RAW} {runs}"), runs)
    assert isinstance(rows, BoxRows) and rows.read(np.arange(rows.count)).tolist() == expected[:2]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("IMAGE_RAW", 'jitter_raw_image: true min_scale: 2 random_rotate_max_angle: 9 bbox_file: "sized.txt"'),
        ("CROPS", 'bbox_file: "boxes.txt"'),
    ],
)
def test_training_on_them_resumes_exactly(project, rng, device_name, kind, fields):
    save_images(rng, [(12, 15)] * 10)
    Path("sized.txt").write_text("15 12  0 0 9 9  3 2 14 12\n" * 10)
    Path("boxes.txt").write_text("0 0 9 9 1\n" * 10)
    np.savetxt("labels.txt", np.arange(10) % 3)
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    streams = stream(kind, "images.txt", f"image_size: 8 can_translate: true {fields}")
    for name in ("train.pbtxt", "valid.pbtxt"):
        Path(name).write_text(
            streams + stream("TXT", "labels.txt", layer="output") + "batch_size: 4 randomize_cpu: true"
        )
    project.train("--deterministic", device=device_name)
    unbroken = read(project.newest())
    shutil.rmtree("runs")
    project.train("--deterministic", "--max-iter", 7, device=device_name)
    project.train("--deterministic", "--max-iter", 20, "--resume", device=device_name)
    assert_same(read(project.newest()), unbroken)


@pytest.mark.parametrize("field", ["jitter_raw_image: true", "avg10_full_image: true", 'bbox_file: "boxes.txt"'])
def test_boxes_refuse_what_they_cannot_follow(rng, field):
    save_images(rng, [(9, 12)])
    Path("boxes.txt").write_text("12 9 1 1 4 4")
    with pytest.raises(ConvnetError, match=f"cannot follow the {field.partition(':')[0]}"):
        box_rows(stream("IMAGE_RAW", "images.txt", field))


@pytest.mark.parametrize(
    ("kind", "fields", "boxes", "message"),
    [
        ("IMAGE_RAW", "raw_image_size: 6", "", "6x6, too small to crop 6x7"),
        ("IMAGE_RAW", "image_size: -3", "", "from 1 to"),
        ("IMAGE_RAW", "num_colors: 2", "", "have 3, or 1"),
        ("IMAGE_RAW", "", "12 9 1 1 4 4", "1 lines of boxes, but 'images.txt' lists 2"),
        ("IMAGE_RAW", "", "12 9\n1 1 4 4", "line 2: it has 4 values, but it needs `width height`"),
        ("IMAGE_RAW", "", "12 9\n\n12 9 5 1 4 4", "line 3: '5 1 4 4' is no box"),
        ("IMAGE_RAW", "", "0 9\n12 9", "line 1: no image is 0 by 9"),
        ("IMAGE_RAW", "", "12 9\n9 12 1 1 4 4", "1.png: upright, it is 12 by 9"),
        ("IMAGE_RAW", "context_factor: 0", "12 9\n12 9", "above 0"),
        ("CROPS", "", "", "name their file in bbox_file"),
        ("CROPS", "", "1 1 4 4 1", "1 lines of boxes and 0 blank ones, but there are 2"),
        ("CROPS", "", "1 1 4 4 1\n20 1 24 4 1", "1.png: its box '20 1 24 4' in bbox_file lies outside"),
        ("SLIDING_WINDOW", "stride: 0", "", "1 or more"),
    ],
)
def test_mistakes_are_named(rng, kind, fields, boxes, message):
    save_images(rng, [(9, 12)] * 2)
    Path("boxes.txt").write_text(boxes)
    with pytest.raises(ConvnetError, match=message):
        rows_of((3, 6, 7), kind, "images.txt", fields + ' bbox_file: "boxes.txt"' * bool(boxes))


def test_a_broken_image_stops_the_run_or_is_skipped(rng, caplog):
    images = save_images(rng, [(6, 7)] * 3)
    Path("1.png").write_bytes(Path("1.png").read_bytes()[:60])
    with pytest.raises(ConvnetError, match=r"cannot read 1\.png: it is damaged"):
        rows_of((3, 6, 7), "IMAGE_RAW", "images.txt")
    assert_array_equal(rows_of((3, 6, 7), "IMAGE_RAW", "images.txt", "skip_bad: true"), np.array(images)[[0, 0, 2]])
    assert "skipped 1.png" in caplog.text


def test_image2hdf5_writes_the_rows_of_image_raw(rng, monkeypatch):
    monkeypatch.setattr("convnet.toronto.image2hdf5.MAX_PER_SLAB", 4)
    expected = [center(cover(image, 9, 9), 6, 6).ravel() for image in save_images(rng, SIZES)]
    assert main(["image2hdf5", "-i=images.txt", "-o=out.h5", "-s=9", "-c=6"]) == 0
    data = read("out.h5")["data"]
    assert_array_equal(data, expected)
    assert data.dtype == np.uint8


@pytest.mark.parametrize(
    ("flags", "message"),
    [("-o=out.h5 -s=5 -c=6", "--crop"), ("-o=0.png", "input"), ("-o=images.txt", "input"), ("-o=out.h5", "5.png")],
)
def test_image2hdf5_harms_nothing_when_it_fails(rng, capsys, flags, message):
    save_images(rng, SIZES)
    Path("5.png").write_text("no image")
    Path("out.h5").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["image2hdf5", "-i=images.txt", "--overwrite", *flags.split()]) == 1
    assert message in capsys.readouterr().err and before == {path: path.read_bytes() for path in Path().iterdir()}
