"""Tests that no table's result depends on delimiters, encodings, line endings, quoting, empty rows and titles."""

import numpy as np
import pytest
from table_kit import open_dataset, savings, txt, write

from convnet.data.images.listing import find_images, find_labeled
from convnet.data.tables import numbers
from convnet.data.tables.boundaries import read_boundaries
from convnet.data.tables.boxes import read_sized_boxes, read_weighted_boxes
from convnet.data.tables.class_names import read_class_names
from convnet.data.tables.file_lists import read_paths
from convnet.support.text import read_lines

PATHS = ["set/a.png", "set/my photo.png", "set/café, 2.png", "set/d;e.png", "set/l'été.png", "set/6.png"]
LABELS = ["big dog", "thé", "tabby, or cat", "big dog", "thé", 'a 5" nail']
VALUES = [[1, -2.5, 300], [4, 5, 6], [0.125, 0, -1e-07], [7, 8, 9]]


@pytest.fixture
def images():
    for path in PATHS:
        write(path, "")


@pytest.mark.parametrize("header", [None, ["Fichier"], ["path"]])
def test_a_list_of_paths(images, header):
    for text in savings([[path] for path in PATHS], header):
        assert read_paths("table.csv") == find_images(["table.csv"]) == PATHS, text


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (None, lambda at, path, label: [path, label]),
        (["Fichier", "Catégorie"], lambda at, path, label: [path, label]),
        (None, lambda at, path, label: [label, path]),
        (["index", "Label", "File Name", "width"], lambda at, path, label: [at, label, path, 8 + at % 2]),
        (["id", "breed", "site"], lambda at, path, label: [path[4:-4], label, "ab"[at % 2]]),
    ],
)
def test_a_list_of_labels(images, header, row):
    for text in savings(list(map(row, range(6), PATHS, LABELS)), header):
        assert find_labeled("table.csv")[1:] == (PATHS, LABELS), text
        assert find_images(["table.csv"]) == PATHS, text


NAMES = ["tench, Tinca tinca", "big dog", "thé", "50 euros"]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (["name"], [[name] for name in NAMES]),
        (None, [[at, NAMES[at]] for at in (2, 0, 3, 1)]),
        (None, [[NAMES[at], at + 1] for at in (2, 0, 3, 1)]),
        (["row", "ClassId", "Name", "images"], [[row, at, NAMES[at], 70] for row, at in enumerate((2, 0, 3, 1))]),
    ],
)
def test_class_names(header, rows):
    for text in savings(rows, header):
        assert read_class_names("table.csv", 4) == NAMES, text


@pytest.mark.parametrize("header", [None, ["x", "y in µm", "z"]])
@pytest.mark.parametrize("is_at_once", [True, False])
def test_numbers(monkeypatch, header, is_at_once):
    if not is_at_once:
        monkeypatch.setattr(numbers, "_all_at_once", lambda *_: None)
        monkeypatch.setattr(numbers, "BLOCK_CELLS", 5)
    for text in savings(VALUES, header):
        assert numbers.read_table("table.csv").tolist() == VALUES, text


def test_numbers_with_decimal_commas():
    rows = [[str(value).replace(".", ",") for value in row] for row in VALUES]
    for text in savings(rows, ["x", "y", "z"], delimiters=";\t"):
        assert numbers.read_table("table.csv").tolist() == VALUES, text


def test_labels_that_are_joined_by_id():
    write("x.csv", "id,u,v\n" + "".join(f"n°{at},{at},0\n" for at in range(4)))
    for text in savings([[f"n°{at}", at % 3, "a note"] for at in (2, 0, 3, 1)], ["id", "label", "notes"], count=40):
        _, labels = open_dataset([txt("x.csv"), txt("table.csv")]).read(np.arange(4))
        assert labels.ravel().tolist() == [0, 1, 2, 0], text


def test_boxes_after_their_images_sizes():
    for text in savings([[8, 7, 1, 1, 4, 5], [8, 7], [9, 7, 0, 0, 2, 2, 3, 3, 8, 7.5]]):
        boxes, sizes = read_sized_boxes("table.csv")
        assert boxes.corners.tolist() == [[1, 1, 4, 5], [0, 0, 2, 2], [3, 3, 8, 7.5]], text
        assert boxes.counts.tolist() == [1, 0, 2] and sizes.tolist() == [[8, 7], [8, 7], [9, 7]], text


def test_boxes_whose_empty_rows_are_images_without_boxes():
    header = ["xmin", "ymin", "xmax", "ymax", "weight"]
    for text in savings([[1, 1, 4, 5, 1], [], [3, 3, 8, 7, 0.5]], header, has_empty_rows=False):
        boxes = read_weighted_boxes("table.csv", ["a", "b", "c"])
        assert boxes.corners.tolist() == [[1, 1, 4, 5], [3, 3, 8, 7]] and boxes.counts.tolist() == [1, 0, 1], text


@pytest.mark.parametrize("header", [None, ["frames"]])
def test_clip_boundaries(header):
    for text in savings([[6], [0], [17]], header):
        assert read_boundaries("table.csv").tolist() == [6, 0, 17], text


@pytest.mark.parametrize("text", ["é", "p/0.png,\N{MULTIPLICATION SIGN}", "°C\né\n°C\né", "Größe;5 µm;€"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_text_is_decoded_although_it_is_no_prose(text, encoding):
    assert read_lines(write("short.txt", text, encoding)) == text.split("\n")
