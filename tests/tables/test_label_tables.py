"""Tests tables of images and labels: their columns, their ids and their classes."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from table_kit import open_dataset, txt, write

from convnet.cli import main
from convnet.data.images.listing import find_images, find_labeled
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError

PATHS = [f"train/{at}.png" for at in range(8)]
PETS = ["cat", "dog"] * 4


@pytest.fixture(autouse=True)
def images():
    os.mkdir("train")
    for at, path in enumerate(PATHS):
        Image.new("L", (2, 2), at).save(path)


def table(header, row="{path},{label}", labels=PETS, name="table.csv"):
    fields = [{"at": at, "next": at + 1, "half": at // 4, "path": PATHS[at], "label": labels[at]} for at in range(8)]
    return write(name, "\n".join([header] * bool(header) + [row.format(**each) for each in fields]))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,width,label,site", "{path},8,{label},s{half}"),
        (",path,label", "{at},{path},{label}"),
        ("Unnamed: 0,animal,picture", "{at},{label},{path}"),
        ('"","path","label"', '"{next}","{path}","{label}"'),
        ('"path" "label"', '"{next}" "{path}" "{label}"'),
        ("label\tpath\tsite", "{next}0\t{label}\t{path}\ts{half}"),
        ("id,breed", "{at},{label}"),
        ("id,breed", "00{at},{label}"),
        ("id,breed", "{at}.0,{label}"),
        ("annotator,choice,id,image", "{half},{label},{next},{path}"),
        (",id_code,diagnosis", "{next},{at},{label}"),
        ("filename,class_id,class_name", "{at}.png,{label}-id,{label}"),
        ("mask,image,label", "train/0.png,{path},{label}"),
        ("file,split,animal", "{path},s{half},{label}"),
        ("Name,Ann\nDate,2024-01-01\npath,label", "{path},{label}"),
        ("image,Id", "{path},{label}"),
        ("path label site", "{path} {label} s{half}"),
        ("Images of 2024/05/01\n\npath,label,notes", '{path},{label},"two\nlines"'),
        ("", "{at}\t{label}\t{path}"),
        ("", "{path},{label},0.9{at}"),
        ("", "{path} {label} 0.9{at}"),
        ("", "'{path}' '{label}'"),
    ],
)
def test_columns_are_found_by_their_header_or_their_content(header, row):
    assert find_labeled(table(header, row))[1:] == (PATHS, PETS)
    assert find_images(["table.csv"]) == read_paths("table.csv") == PATHS


@pytest.mark.parametrize(
    ("header", "row", "choice"),
    [
        ("path,animal,site", "{path},{label},s{half}", "Animal"),
        ("path,breed,species", "{path},b{half},{label}", "species"),
        ("", "{path},{half},{label}", "3"),
        ("", "{path} {label} s{half}", "2"),
        ("path,fold", "{path},{label}", "fold"),
    ],
)
def test_an_ambiguous_label_column_must_be_named(header, row, choice):
    with pytest.raises(ConvnetError, match=r"table\.csv, line 1: .*--label-column"):
        find_labeled(table(header, row))
    assert find_labeled("table.csv", Columns(label=choice)).labels == PETS


def test_a_label_that_resembles_a_header_is_a_label():
    assert find_labeled(table("scan,kind", "{at},{label}", ["sketch", "photo"] * 4)).paths == PATHS


def test_a_header_in_words_does_not_split_a_label():
    assert find_labeled(table("file name class", "{path} big {label}")).classes == ["big cat", "big dog"]


def test_the_image_column_may_be_named():
    table("image,Left View,label", "train/0.png,{path},{label}")
    assert find_images(["table.csv"], Columns("left_view")) == read_paths("table.csv", columns=Columns("2")) == PATHS
    with pytest.raises(ConvnetError, match=r"has no column 'lable'\. Did you mean 'label'"):
        find_labeled("table.csv", Columns(label="lable"))
    with pytest.raises(ConvnetError, match="column 'image' has the images"):
        find_labeled("table.csv", Columns("1", "1"))


def test_ids_that_two_folders_have_go_by_the_tables_name():
    for at in range(8):
        write(f"test/{at}.png", "")
    assert find_labeled(table("id,label", "{at},{label}", name="trainLabels.csv")).paths == PATHS
    with pytest.raises(
        ConvnetError, match=r"line 2: '0' names both .*test/0\.png and .*train/0\.png; write the folder"
    ):
        find_labeled(table("id,label", "{at},{label}"))


@pytest.mark.parametrize("folder", ["part_{half}", "{label}", "images/all/{label}"])
@pytest.mark.parametrize("row", ["x{at},{label}", "x{at}.png,{label}"])
def test_a_tables_files_may_lie_in_several_folders(folder, row):
    paths = [write(f"{folder.format(half=at // 4, label=PETS[at])}/x{at}.png", "") for at in range(8)]
    assert find_labeled(table("image,label", row))[1:] == (paths, PETS)


@pytest.mark.parametrize(
    ("header", "cat", "dog"), [("filename, cat, dog", "1, 0", "0, 1"), ("id,dog,fox,cat", "0.0,0.0,1.0", "1.0,0.0,0.0")]
)
def test_a_column_of_zeros_and_ones_for_each_class_gives_its_header(header, cat, dog):
    assert find_labeled(table(header, labels=[cat, dog] * 4)).labels == PETS
    rows = [f"train/0.png,{cat}"] * 11 + [f"train/1.png,{dog.replace('1', '0')}"]
    with pytest.raises(ConvnetError, match="line 13: an image has one class, so exactly one of the columns"):
        find_labeled(write("table.csv", "\n".join([header, *rows])))


def test_an_id_of_two_files_is_refused():
    write("train/3.jpg", "")
    with pytest.raises(ConvnetError, match=r"line 5: '3' names both .*3\.jpg and .*3\.png; add the file extension"):
        find_labeled(table("id,label", "{at},{label}"))


def test_many_paths_may_share_a_line_but_pairs_are_ambiguous():
    assert find_images([write("list.txt", " ".join(PATHS * 300))]) == PATHS * 300
    assert find_images([write("list.txt", f"{' '.join(PATHS[:5])}\n{' '.join(PATHS[5:])}")]) == PATHS
    with pytest.raises(ConvnetError, match="line 1: each line has two images"):
        find_images([table("", "{path} train/0.png")])
    assert find_images(["table.csv"], Columns("1")) == PATHS


def with_seventh(usual, odd):
    return table("path,label", labels=[*usual * 3, odd, usual[1]])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [(["cat", "dog"], odd) for odd in ("", '""', "NA", "NaN", "#N/A", "#DIV/0!", "<NA>", "?")]
    + [(["0", "1"], odd) for odd in ("nan", "None", "-")],
)
def test_a_missing_label_is_placed_by_its_line(usual, odd):
    with pytest.raises(ConvnetError, match=r"line 8: 'train/6\.png' has no label"):
        find_labeled(with_seventh(usual, odd))


@pytest.mark.parametrize("cell", ["", "NA", "#REF!"])
@pytest.mark.parametrize("line", [2, 4])
def test_a_missing_file_name_is_placed_by_its_line(cell, line):
    lines = Path(table("path,label")).read_text().split("\n")
    lines[line - 1] = f"{cell},cat"
    with pytest.raises(ConvnetError, match=f"line {line}: its file name is missing"):
        find_labeled(write("table.csv", "\n".join(lines)))


@pytest.mark.parametrize(
    ("usual", "odd", "classes"),
    [
        (["red fox", "dog"], "red\xa0fox", ["dog", "red fox"]),
        (["red fox", "dog"], '" red  fox\u200b"', ["dog", "red fox"]),
        (["cat", "dog"], "cat  # checked", ["cat", "dog"]),
        (["1", "2"], "01", ["1", "2"]),
        (["1.0", "2"], '"1,00"', ["1", "2"]),
        (["1000", "1"], '"1,000"', ["1", "1000"]),
        (["01", "02"], "01", ["01", "02"]),
        (["room #1", "room #2"], "none", ["none", "room #1", "room #2"]),
        (["fox", "red fox"], "a", ["a", "fox", "red fox"]),
        (["hot dog", "not hot dog"], "hot  dog", ["hot dog", "not hot dog"]),
        (['"(0,10]"', '"(10,20]"'], '"(20,30]"', ["(0,10]", "(10,20]", "(20,30]"]),
        (["3+4", "4+3"], "3+3", ["3+3", "3+4", "4+3"]),
    ],
)
def test_labels_that_differ_only_in_spacing_or_number_format_are_one_class(usual, odd, classes):
    assert find_labeled(with_seventh(usual, odd)).classes == classes


@pytest.mark.parametrize(
    ("usual", "odd", "problem"),
    [
        (["1", "2"], "2.5", "a real value"),
        (["1", "2"], '"0,5"', "a real value"),
        (["scab", "rust"], "scab rust", "a list of tags"),
        (["scab", "rust"], "scab rust mildew", "a list of tags"),
        (["scab", "healthy"], '"scab, rust"', "a list of tags"),
        (["scab", "healthy"], "scab|rust", "a list of tags"),
        (["scab", "healthy"], "mildew|rust", "a list of tags"),
        (["['scab']", "['rust']"], "\"['rust', 'scab']\"", "a list of tags"),
        (["scab rust", "healthy"], "rust scab", "a list of tags"),
        (["clear road", "road water"], "clear water", "a list of tags"),
        (["10%", "20%"], "2.5%", "a real value"),
        (["3", "4"], "16 0", "a list of tags"),
    ],
)
def test_values_and_tags_are_classes_only_if_the_model_has_them(usual, odd, problem):
    with pytest.raises(ConvnetError, match=f"line [238]: .* which is {problem}"):
        find_labeled(with_seventh(usual, odd))
    assert len(find_labeled("table.csv", known=[*usual, odd.strip('"')]).classes) == 3


def test_a_label_that_names_its_images_folder_is_a_class():
    paths = [write(f"{label}/a.png", "") for label in ("NA", "0.5", "1.5")]
    assert find_labeled(write("list.txt", "\n".join(f"{path} {path[:-6]}" for path in paths))).classes[2] == "NA"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\ntrain/0.png,train\ntrain/1.png,test", "line 1: its labels are the splits"),
        ("path,label\ntrain/0.png,a\ntrain/1.png,a,b\ntrain/2.png,b", "line 3: 'a,b' is more than one column"),
        ("path,label\ntrain/0.png,[1, 0]\ntrain/1.png,[0, 1]", "line 2: '[1,0]' is more than one column"),
        ('path,label\ntrain/0.png,"a\ntrain/1.png,b\ntrain/2.png,a', "line 2: a quote is never closed"),
        ("train/0.png,a\ntrain/0.png,b\ntrain/1.png,a\ntrain/1.png,c", "line 2: 'train/0.png' has a second label"),
        ("path,tags\ntrain/0.png,haze road\ntrain/1.png,cloudy", "line 1: its labels are lists of tags"),
        ("id,label\nx1,a\nx2,b", "line 2: there is no file 'x1'"),
    ],
)
def test_an_ambiguous_table_is_refused(text, message):
    with pytest.raises(ConvnetError, match=re.escape(message)):
        find_labeled(write("table.csv", text))


def test_text_in_another_encoding_is_refused():
    for encoding, text in (("utf-16-le", "train/0.png,cat"), ("shift_jis", "train/0.png,\u3001")):
        with pytest.raises(ConvnetError, match=r"table\.csv is not text.*save it as UTF-8"):
            find_labeled(write("table.csv", text, encoding))


def test_a_damaged_byte_never_garbles_the_class_names():
    text = Path(table("path,label", labels=["café", "thé"] * 4)).read_bytes()
    Path("table.csv").write_bytes(text.replace(b"label", b"lab\xe9l"))
    with pytest.raises(ConvnetError, match=r"line 2: .* 'cafÃ©', whose accents are garbled"):
        find_labeled("table.csv")


IMAGES = "num_channels: 1 image_size_y: 2 image_size_x: 2"
PHOTOS = 'data_type: PHOTOS file_pattern: "table.csv"'


def test_a_stream_names_its_columns():
    table("path,animal,site", "{path},{label},s{half}")
    dataset = open_dataset([PHOTOS, PHOTOS + ' label_column: "site"'], IMAGES, "num_channels: 2 activation: SOFTMAX")
    assert dataset.read(np.arange(8))[1].ravel().tolist() == [0] * 4 + [1] * 4


def test_a_table_of_real_values_feeds_a_regression():
    table("image,target", "{at}.png,{at}.5")
    images, targets = open_dataset([PHOTOS, txt("table.csv")], IMAGES, "num_channels: 1").read(np.arange(8))
    assert (images[:, 0] + 0.5).tolist() == targets.ravel().tolist() == [at + 0.5 for at in range(8)]


def test_the_commands_take_the_columns_and_the_class_names(capsys, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    table("image,view,animal,site", "train/0.png,{path},{label},s{half}")
    images, labels = ["--image-column", "view"], ["--label-column", "site"]
    assert main(["init", "table.csv", "table.csv", *images, *labels]) == 0
    for data in (["train.pbtxt", "valid.pbtxt"], ["table.csv", *images, *labels]):
        assert main(["train", "net.pbtxt", *data, "--max-iter", "1"]) == 0
    assert read_config("net.pbtxt", schema.Model).layer[-1].class_name == ["s0", "s1"]
    capsys.readouterr()

    def predicted(*flags):
        assert main(["predict", "net.pbtxt", "table.csv", "--json", *images, *flags]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    plain, renamed = predicted(), predicted("--class-names", write("names.csv", "1,s1 lab\n0,s0 farm"))
    assert [each["file"] for each in plain] == PATHS
    assert [each["classes"][0]["name"] for each in plain] == [each["classes"][0]["name"][:2] for each in renamed]
