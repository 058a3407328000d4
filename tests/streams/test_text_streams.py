"""Tests tables and lists as people save them, and TXT, DUMMY and sequences."""

import os
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from project import read
from stream_kit import extract_input, open_streams, rows_of, save_images, stream, write_model

from convnet.data.images.listing import find_labeled
from convnet.data.rows import Chunk
from convnet.data.tables import numbers
from convnet.data.tables.boundaries import read_boundaries
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.numbers import read_table
from convnet.support.errors import ConvnetError

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16")
NAMES = ["a.png", "my photos/caf\xe9, 2.png", "c.png"]


def savings(text):
    return [text.replace("\n", end).encode(encoding) for encoding in ENCODINGS for end in ("\n", "\r\n", "\r")]


@pytest.mark.parametrize(
    "text",
    [
        "1 -2.5 300\n4 5 6\n",
        "\n  1   -2.5 3e2 \n\n\n+4 5. 6",
        "1\t-2.5\t300\t\n4\t5\t6\t\n\t\t\t\n",
        "1,-2.5,300\n,,\n4, 5, 6,\n",
        "sep=;\n1;-2.5;300\n4;5;6",
        "a;b;c\n1,0;-2,5;300\n4;5;6",
        "1\t-2,50\t300\n4\t5\t6",
        'label,1x1,1x2\n"1","-2.5","300"\n"4","5","6"',
        "Export of 2024\n\nx y z\n1 \N{MINUS SIGN}2.5 300\n# a note\n4 5 6",
    ],
)
def test_a_table_is_the_same_however_it_is_saved(monkeypatch, text):
    for number, data in enumerate(savings(text)):
        monkeypatch.setattr(numbers, "BLOCK_CELLS", 1000 if number % 2 else 1)
        Path("table.txt").write_bytes(data)
        assert read_table("table.txt").tolist() == [[1, -2.5, 300], [4, 5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n\n3\n", "line 3: it has 1 value, but line 1 has 2"),
        ("1\n2,5\n", "line 2: it has 2 values.*write 1,5 as 1.5"),
        ("1,5 2,5\n1 2,5", "line 1: the comma in '1,5' may mark decimals"),
        ("1,500;2\n3;4", "line 1: the comma in '1,500'"),
        ("1,5;2.5\n3;4", "line 1: the comma in '1,5'"),
        ('"1,5","2"\n3,4', "line 1: the comma in '1,5'"),
        ("1,,3\n4,5,6", "line 1: a value is missing"),
        ('1 2\n"" 4', "line 2"),
        ("1 2\n3 four", "line 2: 'four' is not a number"),
        ("l 2 3\n4 5 6", "line 1: 'l' is not a number"),
        ("NA\n1", "line 1: a value is missing"),
        ("1\n#N/A\n2", "line 2: a value is missing"),
        ("1\n#DIV/0!\n2", "line 2: a value is missing"),
        ("1\nnan", "line 2: a value is NaN"),
        ("cat\ndog", "no line of numbers"),
        ("", "no line of numbers"),
    ],
)
def test_a_doubtful_table_is_refused(text, message):
    Path("table.txt").write_text(text)
    with pytest.raises(ConvnetError, match=message):
        read_table("table.txt")


def test_text_rows_have_all_their_columns(rng, device_name):
    np.savetxt("rows.txt", expected := rng.standard_normal((7, 90)).astype(np.float32))
    write_model((3, 6, 5))
    assert extract_input(stream("TXT", "rows.txt"), device_name) == 0
    assert_array_equal(read("features.h5")["input"], expected)


@pytest.mark.parametrize(("text", "message"), [("label\n0\n\n3\n", "labels.txt, line 4"), ("1,0\n2,0", "write 1,5 as")])
def test_a_bad_label_is_placed_by_its_line(text, message):
    Path("labels.txt").write_text(text)
    with pytest.raises(ConvnetError, match=message):
        open_streams((1, 1, 1), stream("TXT", "labels.txt", layer="output")).read(np.arange(2))


@pytest.fixture
def listed():
    for name in NAMES:
        Path("set", name).parent.mkdir(exist_ok=True, parents=True)
        Path("set", name).touch()
    return [f"set/{name}" for name in NAMES]


@pytest.mark.parametrize(
    "text",
    [
        "{}\n{}\n{}",
        "{} {}\t{}\n",
        "{},{};{},\n",
        'file name\n\n"{}"\n  "{}"  \n# a note on d.png\nset/{}\n',
        "path,label\n{},0\n{},big cat\n{} 2\n",
    ],
)
def test_a_list_is_the_same_however_it_is_saved(listed, text):
    for names in (NAMES, [unicodedata.normalize("NFD", name).replace("/", "\\") for name in NAMES]):
        for data in savings(text.format(*names)):
            Path("set/list.txt").write_bytes(data)
            assert read_paths("set/list.txt") == listed


@pytest.mark.parametrize("line", ["{} {}", "{}\t{}", "{},{}", "{}; {}", '"{}","{}"'])
def test_a_list_of_images_is_the_same_however_it_is_saved(listed, line):
    names = [unicodedata.normalize("NFD", name) for name in NAMES]
    lines = [line.format("path", "label"), "", *map(line.format, names, "012")]
    for data in savings("\n".join(lines)):
        Path("set/list.txt").write_bytes(data)
        assert find_labeled("set/list.txt")[1:] == (listed, ["0", "1", "2"])


def test_the_working_directory_is_tried_for_each_path_but_never_hides_another_file(listed):
    Path("d.png").touch()
    Path("set/list.txt").write_text("a.png\nd.png\nc.png")
    os.symlink("set/c.png", "c.png")
    assert read_paths("set/list.txt") == ["set/a.png", "d.png", "c.png"]
    Path("a.png").write_bytes(Path("set/a.png").read_bytes())
    assert read_paths("set/list.txt")[0] == "a.png"
    Path("a.png").write_text("another image")
    with pytest.raises(ConvnetError, match=r"line 1: 'a\.png' names both .*/a\.png and .*/set/a\.png"):
        read_paths("set/list.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b.png\na.png", r"line 1: there is no file 'b\.png'"),
        ("a.png my b.png c.png", r"line 1: there is no file 'my b\.png'"),
        ("a.png\nb\n", "line 2: there is no file 'b'"),
        ("path\n", "names no file"),
    ],
)
def test_no_missing_file_moves_the_rows_after_it(listed, text, message):
    Path("set/list.txt").write_text(text)
    with pytest.raises(ConvnetError, match=message):
        read_paths("set/list.txt")


@pytest.mark.parametrize("text", ["6\n0\n7", "6 0\n7\n", "frames\r\n6.0\r\n0\r\n7\r\n", "6,0,7"])
def test_boundaries_may_be_laid_out_in_any_way(text):
    Path("clips.txt").write_text(text)
    assert read_boundaries("clips.txt").tolist() == [6, 0, 7]


@pytest.mark.parametrize("clips", [[43], [1, 9, 0, 2, 3, 27, 1]])
@pytest.mark.parametrize("length", [1, 3])
def test_sequences_are_the_runs_within_each_clip(project, rng, clips, length):
    np.savetxt("clips.txt", clips)
    fields = f"is_sequence: true seq_length: {length} " + 'boundary_file: "clips.txt"' * (len(clips) > 1)
    streams = stream("HDF5", "data.h5", f'dataset_name: "images" {fields}')
    streams += stream("HDF5", "data.h5", f'dataset_name: "labels" {fields} pick_first: true', "output")
    owners = np.repeat(range(len(clips)), clips)
    firsts = np.array([at for at in range(44 - length) if owners[at] == owners[at + length - 1]])
    dataset, rows = open_streams((2 * length, 6, 5), streams), rng.integers(len(firsts), size=200)
    images, labels = dataset.read(rows)
    assert_array_equal(images, [project.images[first : first + length].ravel() for first in firsts[rows]])
    assert_array_equal(labels.ravel(), project.labels[firsts[rows]])
    assert dataset.rows == len(firsts)
    assert open_streams((2 * length, 6, 5), streams + "max_dataset_size: 5").rows == 5


def test_a_sequence_with_a_broken_frame_is_skipped_whole(rng):
    images = np.array(save_images(rng, [(6, 5)] * 5))
    Path("1.png").write_text("no image")
    actual = rows_of((6, 6, 5), "IMAGE_RAW", "images.txt", "is_sequence: true seq_length: 2 skip_bad: true")
    assert_array_equal(actual, images[[[2, 3], [3, 4]] * 2].reshape(4, 6, 6, 5))


@pytest.mark.parametrize(
    ("clips", "length", "message"),
    [("40 2", 2, "42 frames in all.*has 43"), ("40\n2.5", 2, "line 2: 2.5 is no number"), ("40 3", 41, "1 to 40")],
)
def test_sequences_that_do_not_fit_are_refused(clips, length, message):
    Path("clips.txt").write_text(clips)
    fields = f'dataset_name: "images" is_sequence: true seq_length: {length} boundary_file: "clips.txt"'
    with pytest.raises(ConvnetError, match=message):
        open_streams((4, 6, 5), stream("HDF5", "data.h5", fields))


def test_dummy_rows_fit_their_layers_and_stay_the_same():
    streams = stream("DUMMY", "none", "image_size: 8") + stream("DUMMY", "none", layer="output")
    dataset = open_streams((2, 6, 5), streams)
    images, labels = dataset.read(rows := np.arange(99_950, 100_000))
    assert dataset.rows == 100_000 and np.unique(images, axis=0).shape == (50, 128) and set(labels.flat) == {0, 1, 2}
    assert_array_equal(open_streams((2, 6, 5), streams).read(rows[::-1], Chunk(3))[0], images[::-1])


def test_dummy_rows_are_as_many_as_the_others(project, device_name):
    project.edit("train.pbtxt", 'file_pattern: "data.h5" dataset_name: "images"', 'file_pattern: "" data_type: DUMMY')
    project.train(device=device_name)
    dataset = open_streams((2, 6, 5), Path("train.pbtxt").read_text())
    assert dataset.rows == 43


def test_dummy_distributions_add_up_to_one():
    output = "num_channels: 4 activation: SOFTMAX_DIST loss_function: CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED"
    (targets,) = open_streams((1, 1, 1), stream("DUMMY", "", layer="output"), output=output).read(np.arange(40))
    assert (targets.sum(axis=1) == 1).all() and targets.any(axis=0).all()


FUZZED = {
    "images.txt": ("0.png\n1.png\n2.png\n", stream("IMAGE_RAW", "images.txt")),
    "rows.txt": ("1 2.5 3 4 5 6\n" * 3, stream("TXT", "rows.txt")),
    "sized.txt": (
        "8 7 1 1 4 5\n8 7\n8 7 0 0 2 2 3 3 8 7\n",
        stream("IMAGE_RAW", "images.txt", 'bbox_file: "sized.txt"'),
    ),
    "boxes.txt": ("1 1 4 5 1\n\n0 0 2 2 1 3 3 8 7 1\n", stream("CROPS", "images.txt", 'bbox_file: "boxes.txt"')),
    "clips.txt": ("1\n2\n", stream("TXT", "rows.txt", 'is_sequence: true seq_length: 1 boundary_file: "clips.txt"')),
}
SLIPS = [*" \t\n\r,;\"'#-.e09/\\~\0\x1c\x85\xa0\ufeff\u0663", "1e39", "1e400", "nan", "9" * 30, "x" * 5000, '""']


@pytest.mark.parametrize("name", FUZZED)
def test_damaged_files_give_a_result_or_a_clear_error(rng, capsys, name):
    save_images(rng, [(7, 8)] * 3)
    write_model((3, 1, 2))
    Path("rows.txt").write_text(FUZZED["rows.txt"][0])
    (clean, streams), generator, statuses = FUZZED[name], random.Random(name), set()
    for _ in range(50):
        text = clean
        for at in generator.sample(range(len(clean)), generator.randint(1, 2)):
            text = text[:at] + generator.choice(SLIPS) + text[at + generator.choice([0, 0, 1, 4]) :]
        Path(name).write_bytes(text.encode(generator.choice(ENCODINGS)))
        statuses.add(status := extract_input(streams))
        error = capsys.readouterr().err
        if status:
            assert "error: " in error and (".txt" in error or ".png" in error) and len(error) < 1000, text
        else:
            assert np.isfinite(read("features.h5")["input"]).all(), text
    assert statuses == {0, 1}
