"""Targets keep their meaning from training to evaluation, in whatever form a program gives them."""

import functools
from pathlib import Path

import numpy as np
import pytest
from shapes import COLORS, SIDE, draw, tiny, write_table

import convnet
from convnet import ConvnetError
from convnet.data.targets import from_array

SHAPES = draw(24)
IMAGES, INDICES = SHAPES.images, np.array([0] * 12 + [1] * 8 + [2] * 4)
train = functools.partial(convnet.train, device="cpu", verbose=False, epochs=1)


class Frame(np.ndarray):
    """Stands for a data frame."""

    columns = ()


def frame(values, columns):
    table = np.asarray(values).view(Frame)
    table.columns = columns
    return table


def supports(metrics):
    return {name: own["support"] for name, own in metrics["per_class"].items() if own["support"]}


def test_evaluation_reads_the_columns_that_training_was_given():
    rows = [*zip(SHAPES.write("photos"), np.arange(24) % 3, INDICES, strict=True)]
    table = write_table("labels.csv", "image,label,grade", rows)
    for net in (
        trained := train(tiny(), table, task="classification", label_column="grade"),
        convnet.load(trained.path, device="cpu"),
    ):
        assert supports(net.evaluate(table)) == {"0": 12, "1": 8, "2": 4}
    for metrics in (
        net.evaluate(table, label_column="label"),
        net.evaluate(write_table("other.csv", "image,label", [row[:2] for row in rows])),
    ):
        assert supports(metrics) == {"0": 8, "1": 8, "2": 8}


def test_evaluation_reads_the_images_that_training_was_given():
    rows = [*zip(draw(24, seed=1).write("before"), SHAPES.write("after"), SHAPES.labels, strict=True)]
    net = train(tiny(), table := write_table("labels.csv", "image,after,label", rows), image_column="after")
    after, before = (net.evaluate(table, image_column=name)["loss"] for name in ("after", "image"))
    assert net.evaluate(table)["loss"] == after != before


@pytest.mark.parametrize("names", [{"b": 1, "c": 0, "a": 2}, {1: "b", 2: "a", 0: "c"}, "names.txt"])
def test_class_names_may_be_a_dict_or_a_file(names):
    Path("names.txt").write_text("c\nb\na\n")
    net = train(tiny(), (IMAGES, INDICES), class_names=names)
    assert net.class_names == ["c", "b", "a"]
    assert supports(net.evaluate((IMAGES, INDICES), class_names=names)) == {"c": 12, "b": 8, "a": 4}


def test_one_hot_columns_are_the_units_even_if_their_names_are_numbers():
    data = IMAGES, np.eye(3)[INDICES]
    assert supports(train(tiny(), data, class_names=["2", "0", "1"]).evaluate(data)) == {"2": 12, "0": 8, "1": 4}


def test_class_names_name_the_indices_of_tags():
    data = IMAGES, [[0, 2] if index else [2] for index in INDICES]
    net = train(tiny(), data, task="multilabel", class_names=COLORS)
    assert supports(net.evaluate(data)) == {"blue": 12, "red": 24}


@pytest.mark.parametrize(
    ("given", "task", "names"),
    [
        ([np.array(["b", "a"]), np.array(["b"]), np.array([])], "multilabel", ["a", "b"]),
        (frame(np.eye(2), [5, 3]), "classification", ["5", "3"]),
        (frame([[0.5, 1.5]], ["x", 7]), "regression", ["x", "7"]),
        (frame([[0.5, 1.5]], [0, 1]), "regression", []),
        (["é".encode(), b"a"], "classification", ["a", "é"]),
    ],
)
def test_targets_as_data_frames_give_them(given, task, names):
    assert from_array("the targets", given, None)[1:3] == (task, names)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (({"a.png", "b.png"}, COLORS[:2]), {}, "a set, which has no order"),
        ((IMAGES[:3], set(COLORS)), {}, "must be an array or a list"),
        ((IMAGES[:3], dict.fromkeys(COLORS)), {}, "must be an array or a list"),
        ((IMAGES, np.array(2)), {}, "must be an array or a list"),
        ((IMAGES, ["", *SHAPES.labels[1:]]), {}, r"target 0 \(from 0\) is missing"),
        ((IMAGES, ["|".join(tags) for tags in SHAPES.tags]), {}, "split each target into a list"),
        ((IMAGES, SHAPES.values[:, 0].astype(str)), {}, "convert them to floats"),
        ((IMAGES, frame(SHAPES.values, ["x", "x"])), {}, "two columns named 'x'"),
        ((IMAGES, INDICES), {"class_names": set(COLORS)}, "a list of names in order"),
        ((IMAGES, INDICES), {"class_names": {"a": 1, "b": 2, "c": 3}}, "indices from 0"),
        ((IMAGES, INDICES), {"preprocessing": "imagenet"}, "give a dict"),
    ],
)
def test_unordered_or_incomplete_arguments_are_refused(data, options, message):
    with pytest.raises(ConvnetError, match=message):
        train(tiny(), data, **options)


def test_a_stated_task_makes_classes_of_any_text():
    for labels in (["a", "a|b", "b"], ["0.5", "1.5"]):
        assert from_array("the targets", labels, "classification").names == labels


@pytest.mark.parametrize("white", [1, 255])
def test_a_model_tuned_on_plain_float_pixels_prepares_images_alike(backbone, white):
    floats = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / (255 / white)
    net = train(backbone, (floats, INDICES), input_size=SIDE)
    net.export("model.onnx")
    for own in (net, convnet.load("model.onnx", device="cpu")):
        np.testing.assert_allclose(own.predict(IMAGES), net.predict(floats), atol=1e-5)


def test_a_regression_continues_on_changed_targets_at_its_own_scale():
    first = train(tiny(), (IMAGES, SHAPES.values), output="out")
    changed = IMAGES, SHAPES.values * 2
    with pytest.raises(ConvnetError, match=r"the training data has changed.*allow_changed_data=True"):
        train(tiny(), changed, output="out")
    second = train(tiny(), changed, output="out", allow_changed_data=True, resume=True, epochs=2, lr=1e-9)
    assert len(second.history) == 2
    np.testing.assert_allclose(second.predict(IMAGES), first.predict(IMAGES), rtol=0.2)
