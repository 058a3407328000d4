"""Tables and arrays give the right task and targets, or ask for the task; and the held-out part is a fair one."""

import contextlib
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from shapes import draw, tiny

from convnet import ConvnetError
from convnet.data.dataset import Dataset
from convnet.data.holding_out import file_identities, held_out
from convnet.data.images.listing import LabeledImages, find_targets
from convnet.data.labeled import dataset_for
from convnet.data.tables.reader import Columns
from convnet.data.targets import from_array
from convnet.formats.pbtxt.network import Network

TAGS = ["cat", "dog"], [[1, 0], [1, 1], [0, 1], [0, 0]]


def read(header, cells, task=None, choice="", delimiter=","):
    """Reads a table whose rows are an image and the `cells`. Returns the task, the names and the values."""
    rows = [f"{path}{delimiter}{own}" for path, own in zip(draw(len(cells)).write("photos"), cells, strict=True)]
    Path("table.csv").write_text("\n".join([header, *rows]))
    found = find_targets("table.csv", Columns(label=choice), task)
    if isinstance(found, LabeledImages):
        return "classification", found.classes, found.labels
    return found.targets.task, found.targets.names, found.targets.values.tolist()


@pytest.mark.parametrize(
    ("header", "cells", "task"),
    [
        ("image,labels", ["cat", "cat|dog", "dog", ""], None),
        ("image,labels", ["cat", "dog; cat", "dog", ""], None),
        ("image,tags", ["cat", "cat dog", "dog", ""], None),
        ("image,tags", ["cat", '"cat, dog"', "dog", ""], None),
        ("image,labels", ["['cat']", "\"['cat', 'dog']\"", "['dog']", "[]"], None),
        ("image,labels", ["cat", "cat,dog", "dog", ""], "multilabel"),
        ("", ["cat", "cat dog", "dog", ""], "multilabel"),
        ("image,cat,dog", ["1,0", "1,1", "0,1", "0,0"], None),
        ("image,cat,dog,fold", ["True,False,1", "TRUE,1.00e+00,0", "0,1,1", "0,0,0"], None),
    ],
)
def test_tags(header, cells, task):
    assert read(header, cells, task) == ("multilabel", *TAGS)


@pytest.mark.parametrize(
    ("header", "cells", "options", "names", "values"),
    [
        ("image,age", ["1.5", "20"], {}, ["age"], [[1.5], [20]]),
        ("image,age", ["15", "20"], {"task": "regression"}, ["age"], [[15], [20]]),
        ("", ["1.5,2", "-3,4e2"], {}, [], [[1.5, 2], [-3, 400]]),
        ("image;x;y", ["1,5;2", "3,25;4"], {"delimiter": ";"}, ["x", "y"], [[1.5, 2], [3.25, 4]]),
        ("image,patient_id,age,fold", ["7,1.5,0", "8,2,1"], {}, ["age"], [[1.5], [2]]),
        ("image,weight", ["1.5", "2"], {}, ["weight"], [[1.5], [2]]),
        ("image,a,b,c", ["1,2.5,x", "3,4,y"], {"choice": "b,a"}, ["b", "a"], [[2.5, 1], [4, 3]]),
    ],
)
def test_values(header, cells, options, names, values):
    assert read(header, cells, **options) == ("regression", names, values)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("image,label", ["7", "3", "7", "3"]),
        ("image,target", ["0", "1", "2"] * 2),
        ("image,sick", ["0", "1", "1", "0"]),
        ("image,breed,age", ["big dog,1.5", "cat,2.5", "cat,3", "big dog,1"]),
        ("image,cat,dog", ["1,0", "0,1", "0,1", "1,0"]),
    ],
)
def test_classes(header, cells):
    assert read(header, cells)[0] == "classification"


@pytest.mark.parametrize(
    ("header", "cells", "task", "message"),
    [
        ("image,age", ["1", "2", "1", "2"], None, "'age' may be classes or amounts.*--task regression"),
        ("image,target", ["10", "25", "31"], None, "may be classes or amounts"),
        ("image,sex,age", ["m,1.5", "f,2", "m,3"], None, "both text and real values"),
        ("image,label", ["scab", "rust", "scab rust"], None, "'scab rust' may be one class or several"),
        ("image,x,weight", ["1.5,2", "2,3"], "regression", "which columns.*'x', 'weight'"),
        ("image,price,year", ['"1,200.5",2.5', "300,3"], "regression", "line 2: the comma in"),
        ("image,x,y", ["1.5,", "2.5,"], "regression", "as 'y' is empty"),
        ("image,age", ["1.5", "", "2"], None, "line 3: a value is missing"),
        ("image,age", ["1.5", "2.5", "2o"], None, "line 4: '2o' is not a number"),
        ("image,age", ["1.5", "2.5", "2,5"], None, "line 4: it has 3 cells"),
        ("image,cat,dog", ["1,1"] * 20 + ["0,2"], None, "line 22: column 'dog' is '2'"),
        ("image,cat,dog", ["1,1", "0,", "0,1"], None, "line 3: column 'dog' is empty"),
        ("image,cat,dog,fox", ["1,1,0", "0,0,2", "0,1,1"], "multilabel", "other numbers than 0 and 1.*'fox'"),
        ("image,tags", ["cat|dog", "NA"], None, "line 3: 'NA' marks a missing value"),
        ("image,tags", ["cat|dog", "Cat"], None, "line 3.*'Cat'"),
    ],
)
def test_an_unclear_or_faulty_table_is_refused(header, cells, task, message):
    with pytest.raises(ConvnetError, match=message):
        read(header, cells, task)


def test_a_row_for_each_tag():
    first, second = draw(2).write("photos")
    Path("rows.csv").write_text(f"image,label\n{first},big cat\n{second},dog\n{first},dog\n{second},fox\n")
    with pytest.raises(ConvnetError, match="--task multilabel"):
        find_targets("rows.csv", Columns(), None)
    _, paths, targets = find_targets("rows.csv", Columns(), "multilabel")
    assert (paths, targets.names) == ([first, second], ["big cat", "dog", "fox"])
    assert targets.values.tolist() == [[1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("given", "task", "expected"),
    [
        (["b", "a"], None, ("classification", ["a", "b"], [[1], [0]])),
        (np.array([True, False]), None, ("classification", ["0", "1"], [[1], [0]])),
        ([10, 2], "classification", ("classification", ["2", "10"], [[1], [0]])),
        (np.eye(2), None, ("classification", ["0", "1"], [[0], [1]])),
        ([["cat"], {"dog", "cat"}, ("dog",), []], None, ("multilabel", *TAGS)),
        ([[0], [0, 1], [1], []], "multilabel", ("multilabel", ["0", "1"], TAGS[1])),
        (TAGS[1], None, ("multilabel", [], TAGS[1])),
        ([0.5, 2], None, ("regression", [], [[0.5], [2]])),
    ],
)
def test_arrays(given, task, expected):
    found = from_array("y", given, task)
    assert (found.task, found.names, found.values.tolist()) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0.0, 1.0, 1.0, 0.0], "not clear"),
        ([[3, 4], [5, 6]], "not clear"),
        ([0.5, np.nan], r"row 1 \(from 0\) has nan"),
        (["a", None], r"target 1 \(from 0\) is missing"),
        (["a", float("nan")], r"target 1 \(from 0\) is missing"),
        ([[1], [1, 2]], "differ in length"),
    ],
)
def test_unclear_or_faulty_arrays_are_refused(given, message):
    with pytest.raises(ConvnetError, match=message):
        from_array("y", given, None)


def test_every_stratum_gives_its_fraction_and_keeps_a_sample():
    strata = np.repeat(np.arange(24), [200, 50, 6, 1, *[2] * 20])
    held = held_out(range(len(strata)), strata, 0.1, seed=1)
    counts = np.bincount(strata[held], minlength=24)
    assert counts[:4].tolist() == [20, 5, 1, 0] and counts[4:].max() == 1 and held.sum() == 30
    assert (held != held_out(range(len(strata)), strata, 0.1, seed=2)).any()


def test_only_files_with_the_same_bytes_are_one():
    middle = bytes(10_000)
    for name, data in {"a": b"1" + middle, "b": b"2" + middle, "c": b"1" + middle, "d": b"1", "e": b"1"}.items():
        Path(name).write_bytes(data)
    a, b, c, d, e, missing = file_identities([*"abcde", "missing"])
    assert a == c and d == e and len({a, b, d, missing}) == 4


def test_the_two_parts_share_no_copy_of_an_image():
    for path in draw(30).write("photos", by_class=True):
        shutil.copy(path, path.replace(".png", " copy.png"))
    network, parts = Network(tiny(3, output={"activation": "softmax"}).model), []
    for is_held_out in (False, True):
        config = dataset_for(network, "photos", is_for_training=False)
        config.hold_out, config.is_held_out = 0.2, is_held_out
        with contextlib.closing(Dataset(network, config, network.inputs + network.outputs, True)) as dataset:
            images, labels = dataset.read(np.arange(dataset.rows))
            assert [Path(path).parent.name for path in dataset.decoded_paths()] == [
                network.last_output.config.class_name[int(label)] for label in labels[:, 0]
            ]
        parts.append(({row.tobytes() for row in images}, Counter(labels[:, 0].tolist())))
    (trained, _), (held, counts) = parts
    assert trained.isdisjoint(held) and len(trained | held) == 30 and counts == {0: 4, 1: 4, 2: 4}
