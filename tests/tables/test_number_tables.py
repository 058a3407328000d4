"""Tests TXT streams, their ids and their missing values; boxes in other units; class names."""

import re

import h5py
import numpy as np
import pytest
from table_kit import open_dataset, txt, write

from convnet.data.tables.boxes import read_sized_boxes, read_weighted_boxes
from convnet.data.tables.class_names import read_class_names
from convnet.data.tables.numbers import read_table
from convnet.support.errors import ConvnetError

STORED = 'file_pattern: "x.h5" dataset_name: "x"'
LISTED = 'data_type: IMAGE_RAW file_pattern: "list.txt"'
NAMED = 'num_channels: 3 activation: SOFTMAX class_name: ["cat", "big dog", "fox"]'


@pytest.fixture(autouse=True)
def inputs():
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.zeros((3, 1))
    write("list.txt", "\n".join(write(f"set/{name}.png", "") for name in ("b", "007", "a")))


def labels_beside(source, text, fields=""):
    dataset = open_dataset([source, txt(write("y.csv", text), fields)], "num_channels: 1", NAMED)
    return dataset.streams["output"].rows.read(np.arange(dataset.rows)).ravel().tolist()


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (STORED, ",label\n0,2\n1,0\n2,1"),
        (STORED, ",0\n4,2\n9,0\n7,1"),
        (STORED, '"","x"\n"1",2\n"2",0\n"3",1'),
        (STORED, "id,label\n2,1\n0,2\n1,0"),
        (STORED, "label,Id\n1,3\n2,1\n0,2"),
        (STORED, "patient_id,label\n2,1\n0,2\n1,0"),
        (STORED, "PassengerId,Deck\n3,1\n1,2\n2,0"),
        (LISTED, "fold,scan,label\n0,a.png,1\n0,b.png,2\n1,007.png,0"),
        (LISTED, "id,scan,label\n0,a.png,1\n1,b.png,2\n2,007.png,0"),
        (STORED, "0\n2.0\n0.0\n1.0"),
        (STORED, "fox\ncat\nbig dog"),
        (LISTED, "id,label\na,1\nunused,0\nb,2\n7,0"),
        (LISTED, ",image,fold,target\n0,set\\a.png,0,big dog\n1,./set/b.png,0,fox\n2,007.png,1,cat"),
        (LISTED, ",label\na.png,1\nb.png,2\n007.png,0"),
        (LISTED, "a.png 1\nb.png 2\n007.png 0"),
        (LISTED, ",label\n0,2\n1,0\n2,1"),
    ],
)
def test_labels_are_joined_by_id(source, text):
    assert labels_beside(source, text) == [2, 0, 1]


def test_the_columns_of_ids_and_labels_may_be_named():
    text = "scan,first,second\na,0,1\nb,0,2\n007,0,0"
    assert labels_beside(LISTED, text, 'image_column: "scan" label_column: "second"') == [2, 0, 1]
    with pytest.raises(ConvnetError, match=r"line 1: .* set label_column to one of .*'first', 'second'"):
        labels_beside(LISTED, text)


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (LISTED, "id,label\na,1\nb,2\nc,0", "has no row for 'set/007.png'"),
        (LISTED, "id,label\na,1\nb,2\na,0\n007,0", "line 4: the id 'a' is also on line 2"),
        (LISTED, "scan,label\na,1\nb,2\na,0", "line 4: the id 'a' is also on line 2"),
        (LISTED, "id,label\na,cat\nb,dog\n007,cat", "list them as the class_name fields"),
        (LISTED, "id,label\na,1\nNA,2\n007,0", "line 3: its id is missing"),
        (LISTED, "id,label\na,1\nb,3\n007,0", "y.csv, line 3"),
        (LISTED, "id,label,fold\na,cat,0\nb,dog,1\n007,cat,2", "line 2: 'cat' is not a number"),
        (STORED, "id,label\n10,1\n12,2\n11,0", "line 2: the id '10' cannot be matched"),
        (STORED, ",label\n1,1\n0,2\n2,0", "line 2: its index is out of order"),
        (STORED, "0\n0\n1\n2", "line 1: this may be the header row"),
        (STORED, "id,label\n0,1\n1,\n2,0", "line 3: a value is missing"),
        (STORED, 'label\n1\n""\n2\n0', "line 3: a value is missing"),
    ],
)
def test_labels_that_cannot_be_joined_are_refused(source, text, message):
    with pytest.raises(ConvnetError, match=re.escape(message)):
        dataset = open_dataset([source, txt(write("y.csv", text))], "num_channels: 1")
        dataset.streams["output"].read(np.arange(3), None)


def test_one_table_may_hold_inputs_and_labels():
    name = write("both.csv", ",label,u,note,v\n0,2,0.5,checked,True\n1,0,1.5,,False")
    inputs, labels = open_dataset([txt(name), txt(name)]).read(np.arange(2))
    assert inputs.tolist() == [[0.5, 1], [1.5, 0]] and labels.tolist() == [[2], [0]]


@pytest.mark.parametrize("cell", ["", "NA", "NaN", "#N/A", "#DIV/0!", "#VALUE!", "#ZAHL!", "#¿NOMBRE?", "#N/D"])
@pytest.mark.parametrize("row", ["{},5,6", "4,{},6", "4,5,{}"])
@pytest.mark.parametrize("line", [2, 3])
def test_a_missing_value_never_moves_the_rows_after_it(cell, row, line):
    lines = ["a,b,c", "1,2,3", "7,8,9"]
    lines.insert(line - 1, row.format(cell))
    with pytest.raises(ConvnetError, match=f"line {line}: (a value is missing|a value is NaN|it has 2 values)"):
        open_dataset([txt(write("x.csv", "\n".join(lines)))], "num_channels: 3")


@pytest.mark.parametrize("header", ["0,1,2", "0,1,label"])
def test_the_header_of_unnamed_columns_is_no_row(header):
    assert read_table(write("x.csv", f"{header}\n1.5,2,3\n4.0,5,6")).tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    "text",
    [
        "id,400,410\nx,1,2\ny,3,4\nz,5,6",
        "2024-01-31\nu,v\n1,2\n3,4\n5,6",
        "V1\tV2\n7\t1\t2\n8\t3\t4\n4\t5\t6",
    ],
)
def test_numbers_in_a_header_a_title_or_row_names_are_no_values(text):
    assert open_dataset([txt(write("x.csv", text))]).read(np.arange(3))[0].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_title_of_two_cells_is_no_header_that_lacks_one():
    assert read_table(write("x.csv", "Lab 3, top floor\n1,2,3\n4,5,6\n7,8,9")).shape == (3, 3)


def test_a_row_that_counts_from_zero_is_data_unless_pandas_may_have_written_it():
    assert read_table(write("x.csv", "0 1 2\n3 4 5")).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read_table(write("x.csv", "0,1\n1,0")).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ConvnetError, match="line 1: this may be the header row"):
        read_table(write("x.csv", "0,1,2\n3,4,5"))


@pytest.mark.parametrize(
    ("is_sized", "text", "message"),
    [
        (False, "1 1 9 9 1\n3 0.5 0.5 0.2 0.4", "line 2: .* YOLO's"),
        (True, "0 0.5 0.5 0.2 0.4", "line 1: .* YOLO's"),
        (False, "1 1 9 9 1\n0.25 0 0.75 1.02 1", "line 2: '0.25 0 0.75 1.02' is from 0 to 1"),
        (True, "64 48 0.1 0.1 0.9 0.9", "line 1: .* is from 0 to 1"),
        (True, "64 48 30 30 10 10", "line 1: .* as COCO's boxes"),
        (False, "x,y,width,height,score\n1,1,9,9,1\n2,2,9,9,1", "line 1: its boxes are given as 'x', 'y', 'width'"),
        (False, "file,x1,y1,x2,y2\nc.png,1,1,9,9\nd.png,2,2,9,9", "line 1: its ids, such as 'c.png', name none"),
    ],
)
def test_boxes_in_other_units_are_refused_with_the_cause(is_sized, text, message):
    with pytest.raises(ConvnetError, match=message):
        read_sized_boxes(write("b.txt", text)) if is_sized else read_weighted_boxes(write("b.txt", text), ["a", "b"])


@pytest.mark.parametrize(("header", "cell"), [("", ""), ("class,", "cat,")])
def test_a_header_row_gives_the_order_of_a_boxs_values(header, cell):
    name = write("b.csv", f"{header}ymin,xmin,ymax,xmax,image_height,image_width\n{cell}2,1,4,3,48,64")
    boxes, sizes = read_sized_boxes(name)
    assert boxes.corners.tolist() == read_weighted_boxes(name, ["a"]).corners.tolist() == [[1, 2, 3, 4]]
    assert sizes.tolist() == [[64, 48]]
    write(name, ",".join(["xmin,ymin,xmax,ymax,score"] * 2) + "\n1,2,3,4,1,5,6,7,8,1")
    assert read_weighted_boxes(name, ["a"]).corners.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_boxes_with_ids_are_joined_to_their_images():
    rows = [
        "a.png,64,48,cat,1,1,5,5",
        "b.png,32,24,dog,2,2,6,6",
        "unused.png,9,9,cat,4,4,8,8",
        "a.png,64,48,dog,3,3,7,7",
    ]
    name = write("b.csv", "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]))
    images = ["set/b.png", "set/007.png", "set/a.png"]
    boxes, sizes = read_sized_boxes(name, images)
    for each in (boxes, read_weighted_boxes(name, images)):
        assert [each.of(at) for at in range(3)] == [[[2, 2, 6, 6]], [], [[1, 1, 5, 5], [3, 3, 7, 7]]]
    assert sizes[::2].tolist() == [[32, 24], [64, 48]]
    inputs = "num_channels: 1 image_size_y: 24 image_size_x: 32"
    dataset = open_dataset([LISTED, 'data_type: BOUNDING_BOX file_pattern: "b.csv"'], inputs, "num_channels: 4")
    targets = dataset.streams["output"].rows.read(np.arange(3)).tolist()
    assert targets == [[2, 2, 6, 6, 0, 0, 0, 0], [0] * 8, [0.5, 0.5, 2.5, 2.5, 1.5, 1.5, 3.5, 3.5]]


def test_small_boxes_in_pixels_are_read():
    assert read_weighted_boxes(write("b.txt", "0 0 1 1 1\n0 0.5 9 9 1"), ["a", "b"]).corners[:, 2].tolist() == [1, 9]
    assert read_sized_boxes(write("b.txt", "1 1 0.25 0 0.5 1"))[0].corners.tolist() == [[0.25, 0, 0.5, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "ant\nbig bee, queen\ncat",
        "My classes\n\nant\nbig bee, queen\ncat",
        "Labels\nname\nant\nbig bee, queen\ncat",
        '"x"\n"ant"\n"big bee, queen"\n"cat"',
        "2;cat;70\n0;ant;12\n1;big bee, queen;9",
        "2 cat\n0 ant\n1 big bee, queen",
        "3,cat\n1,ant\n2,big bee, queen",
        "cat\t2\nant\t0\nbig bee, queen\t1",
        "{2: 'cat',\n 0: 'ant',\n 1: 'big bee, queen'}",
        ',0\n2,cat\n0,ant\n1,"big bee, queen"',
        ',label,name\n0,2,cat\n1,0,ant\n2,1,"big bee, queen"',
        ',Tier,Nr\n0,cat,2\n1,ant,0\n2,"big bee, queen",1',
        '0,1\n2,cat\n0,ant\n1,"big bee, queen"',
        'name,images\nant,70\n"big bee, queen",12\ncat,9',
        "cat: 2\nant: 0\nbig bee, queen: 1",
        'code,name\nn07,ant\nn01,"big bee, queen"\nn03,cat',
    ],
)
def test_class_names_get_their_indices(text):
    assert read_class_names(write("names.txt", text), 3) == ["ant", "big bee, queen", "cat"]


@pytest.mark.parametrize(
    "names", ["stage 2|stage 1|stage 3", "5 euros|10 dollars|20 yen", "2|0|1", "#|,|a", "label|bottle|cap"]
)
def test_names_that_resemble_indices_comments_or_headers_stay_as_they_are(names):
    assert read_class_names(write("names.txt", names.replace("|", "\n")), 3) == names.split("|")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("background\nant\nbee\ncat", "has 4 names, but there are 3 classes"),
        ("name\nant\nbee\ncat\ndog", "has 4 names, but there are 3 classes"),
        ("0,ant\n1,bee\n1,cat", "line 3: the index 1 is given twice"),
        ("name,code\nant,0\nbee,1\ncat,1", "line 4: the index 1 is given twice"),
        ("0,ant\n1,bee\n7,cat", "line 3: the index 7 is too large"),
        ("0,ant\n,bee\n2,cat", "line 2: its index or its name is missing"),
        ("ant\nbee\ncafÃ©", "line 3: .* whose accents are garbled"),
        ("0,ant\n1,#N/A\n2,cat", "line 2: its name is missing"),
    ],
)
def test_class_names_that_do_not_fit_are_refused(text, message):
    with pytest.raises(ConvnetError, match=message):
        read_class_names(write("names.txt", text), 3)
