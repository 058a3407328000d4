"""Tests finding images in folders, by patterns and in lists, and numbering their classes."""

import os
from pathlib import Path

import pytest
from PIL import Image

from convnet.data.images.listing import LabeledImages, find_images, find_labeled
from convnet.support.errors import ConvnetError

PHOTOS = ["pets/big dog/a, b.JPG", "pets/big dog/é 2.png", "pets/cat/0.jpeg", "pets/cat/more/no ending"]


@pytest.fixture(autouse=True)
def pets():
    for name in [*PHOTOS, "pets/cat/._0.jpeg", "pets/.ipynb_checkpoints/0.png", "pets/__MACOSX/cat/0.png"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(name, "PNG")


def listed(text, name="list.txt", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def test_a_folder_gives_its_images_in_order_and_names_what_it_skips(caplog):
    Path("pets/notes.txt").write_text("no photo")
    Path("pets/cat/empty.jpg").touch()
    os.mkfifo("pets/pipe")
    os.symlink("..", "pets/cat/circle")
    os.symlink("itself", "pets/itself")
    os.symlink("nowhere", "pets/cat/lost.png")
    assert find_images(["pets"]) == [*PHOTOS[:3], "pets/cat/empty.jpg", "pets/cat/lost.png", PHOTOS[3]]
    assert "skipped pets/itself and 2 more files" in caplog.text


def test_inputs_keep_their_order_and_their_repeats():
    Image.new("L", (2, 2)).save("[1].png")
    inputs = [Path(PHOTOS[3]), "pets/*/*.png", "[1].png", "pets/cat/**", PHOTOS[3]]
    assert find_images(inputs) == [PHOTOS[3], PHOTOS[1], "[1].png", *PHOTOS[2:], PHOTOS[3]]


@pytest.mark.parametrize(("name", "message"), [("pest", "no file or folder matches"), ("empty", "holds no images")])
def test_an_input_without_images_is_an_error(name, message):
    os.mkdir("empty")
    with pytest.raises(ConvnetError, match=message):
        find_images(["pets", name])


def test_class_folders_may_be_nested_or_linked():
    os.renames("pets/cat/more", "elsewhere")
    os.symlink("../../elsewhere", "pets/cat/more")
    os.symlink("cat", "pets/a kitten")
    found = find_labeled("pets/")
    assert found.paths == PHOTOS
    assert found.classes == ["big dog", "cat"]
    assert found.indices(found.classes, 2) == [0, 0, 1, 1]


def test_a_image_outside_the_class_folders_is_an_error():
    with pytest.raises(ConvnetError, match=r"pets/cat/0\.jpeg has no class"):
        find_labeled("pets/cat")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("heading", "line"),
    [
        ("", "{} {}\n"),
        ("# a comment\n\n", "  {}\t{} \r\n"),
        ("path,label\n", '"{}","{}",,\r'),
        ("sep=;\nMy pets\nfile;class\n", "{}; {}\n;\n"),
    ],
)
def test_lists_as_people_save_them(heading, line, encoding):
    labels = ["big dog", "big dog", "tabby, or cat", "caf\u00e9"]
    text = heading + "".join(map(line.format, PHOTOS, [*labels[:3], "cafe\u0301"]))
    assert find_labeled(listed(text, encoding=encoding)) == ("list.txt", PHOTOS, labels)
    assert find_images(["list.txt"]) == PHOTOS


def test_a_lists_paths_may_start_at_its_folder_and_a_missing_image_keeps_its_place():
    name = listed("cat\\0.jpeg\ncat/lost one.jpg\n" + os.path.abspath(PHOTOS[0]), "pets/all")
    assert find_images([name]) == [PHOTOS[2], "cat/lost one.jpg", os.path.abspath(PHOTOS[0])]


@pytest.mark.parametrize("spelling", ["{}", "{:02}", "{:.1f}", "{:.18e}"])
def test_numbers_are_class_indices_however_they_are_written(spelling):
    found = find_labeled(listed("".join(f"{PHOTOS[2]} {spelling.format(label)}\n" for label in (10, 2, 0))))
    assert found.indices([], 11) == [10, 2, 0]
    assert found.indices(found.classes, 3) == [2, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pets/cat/0.jpeg 1\npets/cat/0.jpeg\n", "line 2: 'pets/cat/0.jpeg' has no label"),
        ("pets/cat/0.jpeg,cat,checked\n", "line 1: more than one column could hold the labels"),
        ("pets/cat/0.jpeg 1\nTotal 1\n", "line 2: there is no file 'Total'"),
        ("id,label\n0f3a,cat\n77c1,dog\n", "line 2: there is no file '0f3a'"),
        ("path,label\n", "names no file"),
    ],
)
def test_mistakes_in_a_list_name_their_line(text, message):
    with pytest.raises(ConvnetError, match=message):
        find_labeled(listed(text, encoding="latin-1"))


def test_classes_that_differ_only_by_case_are_refused_unless_the_model_has_both():
    name = listed(f"{PHOTOS[2]} cat\n{PHOTOS[3]} Cat\n")
    assert find_labeled(name, known=["cat", "Cat"]).classes == ["Cat", "cat"]
    with pytest.raises(ConvnetError, match=r"line 2: .* the class 'Cat', and another has 'cat'"):
        find_labeled(name)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["dog", "cats"], ["cat", "dog"], "the class 'cats' of b is not the model's. Did you mean 'cat'"),
        (["1", "2"], [], "the class '2' of b .* from 0 to 1"),
        (["1", "0"], ["1", "2"], "the class '0' of b"),
        (["cat", "0"], ["cat", "dog"], "the class '0' of b"),
    ],
)
def test_a_class_that_the_model_lacks_is_named(labels, classes, message):
    with pytest.raises(ConvnetError, match=message):
        LabeledImages("list", ["a", "b"], labels).indices(classes, 2)
