"""`convnet.train` learns each task from each form of data, and its result can be loaded, evaluated and exported."""

import functools
import re
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from project import read
from shapes import COLORS, SIDE, draw, tiny, write_table

import convnet
from convnet.cli import main

TRAIN, TEST = draw(96), draw(30, seed=1)
train = functools.partial(convnet.train, device="cpu", verbose=False, epochs=1)


def as_floats(images):
    return images.transpose(0, 3, 1, 2).astype(np.float32) / 255


def assert_saved_and_exported(net, device_name):
    """Checks that the run's folder, its model files and its export all predict as `net` does."""
    expected = net.predict(TEST.images)
    for path in (net.path.parent, net.path, net.path.with_name("model.pbtxt")):
        loaded = convnet.load(path, device=device_name)
        np.testing.assert_array_equal(loaded.predict(TEST.images), expected)
        assert (loaded.class_names, loaded.history) == (net.class_names, net.history)
    net.export("out.onnx")
    exported = convnet.load("out.onnx", device="cpu")
    assert (exported.class_names, exported.task) == (net.class_names, net.task)
    session = onnxruntime.InferenceSession("out.onnx")
    exact = convnet.load(net.path, device="cpu").predict(TEST.images)
    for actual in (exported.predict(TEST.images), session.run(None, {"input": as_floats(TEST.images)})[0]):
        np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-4)


def test_classes_are_learned_from_a_folder(device_name):
    TRAIN.write("photos", by_class=True)
    net = train(tiny(3), "photos", epochs=8, lr=0.03, device=device_name)
    probabilities = net.predict(TEST.images)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert net.class_names == COLORS and [COLORS[at] for at in probabilities.argmax(axis=1)] == TEST.labels
    assert [epoch["epoch"] for epoch in net.history] == list(range(1, 9)) and net.history[-1]["valid_accuracy"] == 1
    assert net.evaluate((TEST.images, TEST.labels))["accuracy"] == 1
    assert_saved_and_exported(net, device_name)


def test_tags_are_learned_from_a_table(device_name):
    rows = zip(TRAIN.write("photos"), map("|".join, TRAIN.tags), strict=True)
    net = train(tiny(), write_table("tags.csv", "image,tags", rows), epochs=12, lr=0.05, device=device_name)
    assert (net.task, net.class_names) == ("multilabel", ["blue", "green", "line", "red"])
    truth = [[name in tags for name in net.class_names] for tags in TEST.tags]
    assert ((net.predict(TEST.images) > 0.5) == truth).mean() > 0.95
    assert net.evaluate((TEST.images, TEST.tags))["map"] > 0.95
    assert_saved_and_exported(net, device_name)


@pytest.mark.parametrize("outputs", [None, 2])
def test_values_are_predicted_in_their_own_units(device_name, outputs):
    rows = ([path, *values] for path, values in zip(TRAIN.write("photos"), TRAIN.values, strict=True))
    net = train(
        tiny(outputs), write_table("values.csv", "image,cents,year", rows), epochs=20, lr=0.03, device=device_name
    )
    errors = np.abs(net.predict(TEST.images) - TEST.values).mean(axis=0)
    assert net.class_names == ["cents", "year"] and (errors < 0.5 * TEST.values.std(axis=0)).all()
    swapped = ([path, year, cents] for path, (cents, year) in zip(TEST.write("test"), TEST.values, strict=True))
    metrics = net.evaluate(write_table("test.csv", "image,year,cents", swapped))
    assert metrics["mae"] == pytest.approx(errors.mean(), rel=0.02)
    assert_saved_and_exported(net, device_name)


@pytest.mark.parametrize("form", ["folder", "uint8", "floats"])
def test_masks_are_learned(device_name, form):
    TRAIN.write_masks("scenes")
    data = {"folder": "scenes", "uint8": (TRAIN.images, TRAIN.masks), "floats": (as_floats(TRAIN.images), TRAIN.masks)}
    net = train(tiny(), data[form], epochs=4, lr=0.03, device=device_name)
    probabilities = net.predict(TEST.images)
    assert probabilities.shape == (30, 4, SIDE, SIDE) and (probabilities.argmax(axis=1) == TEST.masks).mean() > 0.95
    assert net.evaluate((TEST.images, TEST.masks))["mean_iou"] > 0.8
    if form == "folder":
        assert_saved_and_exported(net, device_name)


def test_masks_decide_the_task_and_the_models_own_map_becomes_the_output():
    TRAIN.write_masks("scenes")
    (builder := tiny()).conv("scores", "conv", 4, 1, activation="softmax")
    net = train(builder, "scenes", class_weights="balanced", hold_out=0)
    assert (net.task, net.layers) == ("segmentation", ["input", "conv", "scores"])
    weights = re.findall(r"class_weight: (\S+)", net.path.read_text())
    np.testing.assert_allclose([*map(float, weights)], TRAIN.masks.size / 4 / np.bincount(TRAIN.masks.ravel()), 1e-5)
    with pytest.raises(convnet.ConvnetError, match="holds images with masks"):
        train(tiny(2), "scenes", task="classification")


def test_a_run_and_its_export_keep_how_the_training_masks_were_read():
    empty = np.zeros_like(TEST.masks)
    empty[:, :2] = 255
    marked, unclear = empty.copy(), (TEST.images, empty)
    marked[:, -1] = 1
    data, valid = (TRAIN.images, np.minimum(TRAIN.masks, 1)), (TEST.images, marked)
    net = train(tiny(), data, valid, output="run")
    net.export("out.onnx")
    predicted = net.predict(TEST.images).argmax(axis=1)
    expected = pytest.approx((predicted == marked)[:, 2:].mean(), abs=1e-4)
    for loaded in (net, convnet.load("run", device="cpu"), convnet.load("out.onnx", device="cpu")):
        metrics = loaded.evaluate(valid)
        assert metrics["pixel_accuracy"] == expected
        with pytest.raises(convnet.ConvnetError, match="holds 255, which may mark the foreground"):
            loaded.evaluate(unclear)
    assert net.history[-1]["valid_mean_iou"] == pytest.approx(metrics["mean_iou"], abs=1e-3)
    binary = train("run", (TRAIN.images, data[1] * 255), class_names=["wall", "shape"])
    assert binary.class_names == ["wall", "shape"]
    expected = (binary.predict(TEST.images).argmax(axis=1) == empty // 255).mean()
    assert binary.evaluate(unclear)["pixel_accuracy"] == pytest.approx(expected, abs=1e-4)


def test_every_form_of_images_gives_the_same_weights(backbone):
    paths, planes = TRAIN.write("photos"), TRAIN.images.transpose(0, 3, 1, 2)
    forms = [TRAIN.images, planes, list(TRAIN.images), paths, [Path(paths[0]), *map(Image.open, paths[1:])]]
    data = [write_table("labels.csv", "path,label", zip(paths, TRAIN.labels, strict=True))]
    first, *others = (train(backbone, own).predict(TEST.images) for own in data + [(x, TRAIN.labels) for x in forms])
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_floats_get_no_preprocessing_and_set_the_input_size(backbone):
    mean, std = (np.array(values, np.float32)[:, None, None] for values in ([0.4, 0.5, 0.6], [0.3, 0.2, 0.25]))
    x, options = (as_floats(TRAIN.images) - mean) / std, {"epochs": 1, "lr": 1e-4, "task": "regression"}
    floats = train(backbone, (x, TRAIN.values), **options)
    pixels = train(backbone, (TRAIN.images, TRAIN.values), input_size=SIDE, **options)
    assert floats.history[0]["valid_loss"] == pytest.approx(pixels.history[0]["valid_loss"], rel=0.05)
    np.testing.assert_allclose(floats.predict(x), floats.predict(TRAIN.images), rtol=1e-4)


def test_a_data_config_needs_no_knowledge_of_the_layers(backbone):
    with h5py.File("rows.h5", "w") as file:
        file["x"], file["y"] = TRAIN.images.transpose(0, 3, 1, 2), [COLORS.index(label) for label in TRAIN.labels]
    streams = (
        f'data_config {{ layer_name: "{name}" file_pattern: "rows.h5" dataset_name: "{name}" }}' for name in "xy"
    )
    Path("data.pbtxt").write_text("\n".join(streams))
    net = train(backbone, "data.pbtxt", input_size=SIDE, class_names=COLORS)
    assert net.class_names == COLORS and net.history[0]["step"] == 10 and "valid_accuracy" in net.history[0]


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_freezing_keeps_the_backbone_and_trains_the_rest(backbone, task):
    net = train(
        backbone, (TRAIN.images, TRAIN.masks if task == "segmentation" else TRAIN.labels), freeze=True, epochs=2
    )
    before, after = read(next(net.path.parent.glob("pretrained-*.h5"))), read(net.path.with_suffix(".h5"))
    kept = [name for name, values in before.items() if np.ndim(values)]
    assert kept and all(np.array_equal(before[name], after[name]) for name in kept)
    new = [name for name in after if name.endswith((":bias", ":beta")) and name not in before]  # These start at 0.
    assert new and all(after[name].any() for name in new)


def test_a_transformer_is_frozen_with_a_note(caplog):
    net = tiny()
    x = net.op("attention", "conv", "attention")
    net.fc("output", net.average_pool("pool", x), 5, activation="softmax")
    net.model.layer[0].preprocessing.mean.append(0)
    net.write("vit.pbtxt")
    assert main(["import", "vit.pbtxt", "--random-weights", "--output", "trained.pbtxt"]) == 0
    with caplog.at_level("INFO", "convnet"):
        tuned = train("trained.pbtxt", (TRAIN.images, TRAIN.labels), weights="trained.h5")
    assert "the backbone stays frozen" in caplog.text and tuned.predict(TEST.images).shape == (30, 3)
    with pytest.raises(convnet.ConvnetError, match="must stay frozen"):
        train("trained.pbtxt", (TRAIN.images, TRAIN.labels), weights="trained.h5", freeze=False)


def test_a_run_is_fine_tuned_for_another_task():
    first = train(tiny(3), (TRAIN.images, TRAIN.labels), output="first")
    second = train("first", (TRAIN.images, TRAIN.values), freeze=True)
    np.testing.assert_allclose(*(net.features(TEST.images, "pool")["pool"] for net in (first, second)), atol=1e-5)
    assert second.task == "regression"
