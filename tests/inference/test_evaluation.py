"""`evaluate` scores what `predict` gives, once for each sample, whichever form the model's output has."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from scipy.special import expit, softmax
from segmentation_data import blocks, write_folder
from sklearn import metrics as sk

import convnet
from convnet.cli import main
from convnet.data.images.config import default_dataset
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.tasks import task_of
from convnet.inference.evaluation.evaluate import evaluate, evaluate_data
from convnet.inference.opening import ModelSource

NAMES = ["ant", "bee", "cat, Felis catus", "dog", "eel", "red fox", "gnu"]
MODEL = """name: "net" seed: 1
layer {{ name: "input" num_channels: 3 image_size_y: 5 image_size_x: 7 preprocessing {{ mean: 0.5 std: 0.1 }} }}
layer {{ name: "logits" num_channels: {units} }}
layer {{ name: "output" {output} }}
edge {{ source: "input" dest: "logits" edge_type: {head} }}
edge {{ source: "logits" dest: "output" {op} }}
"""
SOFTMAX, SQUARED = "activation: SOFTMAX", "loss_function: SQUARED_ERROR"
SIGMOID = "activation: LOGISTIC loss_function: CROSS_ENTROPY_BINARY"


def model_of(output="", op="edge_type: IDENTITY", units=7, head="FC", names=()):
    model = text_format.Parse(MODEL.format(output=output, op=op, units=units, head=head), schema.Model())
    model.layer[-1].class_name.extend(names)
    return model


def write_images(rng, counts):
    """Writes so many images into each class's folder. Returns their paths."""
    paths = [Path("photos", name, f"{number:03}.png") for name, count in counts.items() for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)).save(path)
    return paths


def write_rows(rng, targets, fields="", shape=(3, 5, 7)):
    """Writes random inputs with `targets`. Returns the inputs and their data config."""
    x = rng.standard_normal((len(targets), *shape), np.float32)
    with h5py.File("data.h5", "w") as file:
        file.update(x=x.reshape(len(x), -1), y=targets.reshape(len(x), -1).astype(np.float32))
    text = f"""data_config {{ layer_name: "input" file_pattern: "data.h5" dataset_name: "x" }}
        data_config {{ layer_name: "output" file_pattern: "data.h5" dataset_name: "y" {fields} }}"""
    return x, text_format.Parse(text, schema.DatasetConfig())


def folder_config():
    return default_dataset(["input", "output"], False, "photos")


def evaluated(config, device, **options):
    return evaluate(ModelSource("net.pbtxt", **options).open(), config, device)


def logits_of(x):
    return convnet.load("net.pbtxt", device="cpu").features(x, ["logits"])["logits"].astype(float)


def check_classification(metrics, logits, labels):
    classes = np.arange(logits.shape[1])
    expected = sk.confusion_matrix(labels, logits.argmax(axis=1), labels=classes)
    np.testing.assert_array_equal(metrics["confusion_matrix"], expected)
    assert metrics["loss"] == pytest.approx(sk.log_loss(labels, softmax(logits, axis=1), labels=classes), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (model_of(SOFTMAX), "classification"),
        (model_of("loss_function: HINGE_LINEAR"), "classification"),
        (model_of(), "classification"),
        (model_of(op="softmax {}"), "classification"),
        (model_of(SIGMOID), "multilabel"),
        (model_of("activation: LOGISTIC"), "multilabel"),
        (model_of(SQUARED), "regression"),
        (model_of(f"activation: LOGISTIC {SQUARED}"), "regression"),
        (model_of(units=1), "regression"),
        (model_of(head="CONV_ONETOONE"), "segmentation"),
    ],
)
def test_the_output_tells_the_task(model, task):
    assert task_of(Network(model)) == task


@pytest.mark.parametrize(
    "model",
    [
        model_of(SOFTMAX + " label_smoothing: 0.2", names=NAMES),
        model_of(names=NAMES),
        model_of(op="softmax {}", names=NAMES),
        model_of("activation: LOG", "softmax {}", names=NAMES),
    ],
    ids=["softmax layer", "logits", "softmax op", "logarithms"],
)
def test_a_folder_of_some_classes(save, rng, device_name, model):
    save(model)
    paths = write_images(rng, {"bee": 9, "cat": 3, "red_fox": 7})
    metrics, labels = evaluated(folder_config(), device_name), np.repeat([1, 2, 5], [9, 3, 7])
    check_classification(metrics, logits := logits_of(paths), labels)
    assert (metrics["task"], metrics["samples"], metrics["classes"]) == ("classification", 19, NAMES)
    assert metrics["top5"] == pytest.approx(sk.top_k_accuracy_score(labels, logits, k=5, labels=range(7)))


def test_an_unknown_class_is_an_error(save, rng):
    save(model_of(names=NAMES))
    write_images(rng, {"bee": 1, "dgo": 1})
    with pytest.raises(convnet.ConvnetError, match=r"the class 'dgo' of photos/dgo/000.png .* Did you mean 'dog'"):
        evaluated(folder_config(), "cpu")


@pytest.mark.parametrize("names", [["crane, bird", "crane, machine"], ["crane", "crane"]])
def test_a_name_of_two_classes_is_an_error(save, rng, names):
    save(model_of(units=2, names=names))
    write_images(rng, {"crane": 1})
    with pytest.raises(convnet.ConvnetError, match=r"(the class|several classes named) 'crane'"):
        evaluated(folder_config(), "cpu")


def test_a_backbone_is_refused(save):
    save(model_of('alias: "embedding"'))
    with pytest.raises(convnet.ConvnetError, match="is a backbone's embedding"):
        evaluated(folder_config(), "cpu")


def test_a_training_config_loses_its_augmentation_and_no_sample(save, rng, device_name):
    save(model_of(SOFTMAX, names=NAMES))
    paths, config = write_images(rng, {"ant": 6, "dog": 5}), default_dataset(["input", "output"], True, "photos")
    fields = "batch_size: 4 drop_last: true multiplicity: 2 chunk_size: 8 mixup: 1 cutmix: 1"
    text_format.Merge(fields, config)
    text_format.Merge("can_flip: true color_jitter: 0.5 trivial_augment: true random_erasing: 1", config.data_config[0])
    before = str(config)
    check_classification(evaluated(config, device_name), logits_of(paths), np.repeat([0, 3], [6, 5]))
    assert str(config) == before


def test_skipped_images_do_not_count(save, rng, device_name):
    save(model_of(SOFTMAX, names=NAMES))
    paths, config = write_images(rng, {"ant": 70, "dog": 63}), folder_config()
    bad = [0, *range(8, 16), 128, 129, 130, 131, 132]  # They include a whole batch, and all of the last chunk.
    for index in bad:
        paths[index].write_bytes(b"damaged")
    with pytest.raises(convnet.ConvnetError, match=r"cannot read photos/ant/000\.png"):
        evaluated(config, device_name)
    config.data_config[0].skip_bad = True
    metrics = evaluated(config, device_name)
    assert (metrics["samples"], metrics["skipped"]) == (119, 14)
    check_classification(metrics, logits_of(np.delete(paths, bad)), np.delete(np.repeat([0, 3], [70, 63]), bad))


def test_only_unreadable_images_are_an_error(save, rng):
    save(model_of(SOFTMAX, names=NAMES))
    write_images(rng, {"ant": 1})[0].write_bytes(b"damaged")
    (config := folder_config()).data_config[0].skip_bad = True
    with pytest.raises(convnet.ConvnetError, match="none of the images can be read"):
        evaluated(config, "cpu")


def test_the_precision_auto_counts_each_sample_once(save, rng, half_device):
    save(model_of())
    x, config = write_rows(rng, labels := rng.integers(7, size=21))
    metrics = evaluated(config, half_device, precision="auto")
    np.testing.assert_array_equal(metrics["confusion_matrix"].sum(axis=1), np.bincount(labels, minlength=7))
    assert metrics["loss"] == pytest.approx(sk.log_loss(labels, softmax(logits_of(x), 1), labels=range(7)), rel=1e-2)


def test_multilabel_ranks_scores_whose_sigmoid_is_one(save, rng, device_name):
    save(model_of(SIGMOID, "scale { scale: 60 }"))
    x, config = write_rows(rng, true := rng.integers(2, size=(45, 7)))
    metrics, logits = evaluated(config, device_name), 60 * logits_of(x)
    assert (expit(logits).astype(np.float32) == 1).sum() > 50
    assert metrics["map"] == pytest.approx(sk.average_precision_score(true, logits))
    assert metrics["f1"] == pytest.approx(sk.f1_score(true, logits >= 0, average="macro"))


def test_multilabel_from_probabilities(save, rng, device_name):
    (model := model_of()).layer[1].activation = schema.Layer.LOGISTIC
    save(model)
    x, config = write_rows(rng, true := rng.integers(2, size=(45, 7)))
    metrics, probabilities = evaluated(config, device_name), logits_of(x)
    assert metrics["f1"] == pytest.approx(sk.f1_score(true, probabilities >= 0.5, average="macro"))
    assert metrics["loss"] == pytest.approx(sk.log_loss(true.ravel(), probabilities.ravel()), rel=1e-4)


def test_regression_is_in_the_units_of_normalized_targets(save, rng, device_name):
    save(model_of(SQUARED, units=2, names=["age", "height"]))
    mean, std = np.array([40, 1700]), np.array([12, 90])
    with h5py.File("mean.h5", "w") as file:
        file.update(mean=mean.astype(np.float32), std=std.astype(np.float32))
    true = rng.standard_normal((19, 2)) * std + mean
    x, config = write_rows(rng, true, 'normalize: true mean_file: "mean.h5"')
    metrics, predicted = evaluated(config, device_name), logits_of(x) * std + mean
    assert metrics["per_output"]["height"]["mae"] == pytest.approx(np.abs(predicted - true)[:, 1].mean(), rel=1e-4)
    assert metrics["r2"] == pytest.approx(sk.r2_score(true, predicted), rel=1e-4)


def test_a_map_of_values_has_an_output_for_each_channel(save, rng, device_name):
    save(model_of(SQUARED, units=2, head="CONV_ONETOONE"))
    x, config = write_rows(rng, true := rng.standard_normal((9, 2, 5, 7)) * [[[1]], [[9]]])
    errors = [own["mae"] for own in evaluated(config, device_name)["per_output"].values()]
    np.testing.assert_allclose(errors, np.abs(logits_of(x) - true).mean(axis=(0, 2, 3)), rtol=1e-4)


def test_arrays_with_the_task_and_the_names_that_an_import_lacks(save, rng):
    save(model_of(units=3))
    x, true = rng.integers(256, size=(13, 5, 7, 3), dtype=np.uint8), rng.integers(2, size=(13, 3))
    metrics = evaluate_data(ModelSource("net.pbtxt").open(), (x, true), "cpu", task="multilabel", class_names=NAMES[:3])
    assert metrics["per_class"]["bee"]["ap"] == pytest.approx(
        sk.average_precision_score(true[:, 1], logits_of(x)[:, 1])
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task": "regression"}, "layer 'output' is made for classification, not for regression"),
        ({"task": "multi-label"}, "Did you mean 'multilabel'"),
        ({"class_names": ["a", "b"]}, "it has 7 units but 2 class_name"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(save, options, words):
    save(model_of(SOFTMAX))
    with pytest.raises(convnet.ConvnetError, match=words):
        evaluate_data(ModelSource("net.pbtxt").open(), "photos", "cpu", **options)


def test_the_command_prints_tables_or_json_for_an_onnx_file(save, rng, capsys):
    save(model_of())
    paths = write_images(rng, {"bee": 4, "dog": 6, "eel": 1})
    paths.pop().write_bytes(b"damaged")
    Path("names.txt").write_text("\n".join(NAMES))
    assert main(["export", "net.pbtxt", "--output", "net.onnx"]) == 0
    command = ["evaluate", "net.onnx", "photos", "--device", "cpu", "--skip-bad"]
    assert main(command) == 1 and "error: " in capsys.readouterr().err
    assert main([*command, "--class-names", "names.txt", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    check_classification(metrics, logits_of(paths), np.repeat([1, 3], [4, 6]))
    assert main([*command, "--class-names", "names.txt"]) == 0
    title, header, values, *_ = capsys.readouterr().out.splitlines()
    assert title == "classification, 10 samples (1 skipped)"
    assert (header.split()[0], values.split()[0]) == ("accuracy", f"{metrics['accuracy']:.2%}")


@pytest.mark.parametrize(
    ("output", "op"), [("activation: PIXEL_SOFTMAX", None), ("", None), ("", "softmax { axis: CHANNELS }")]
)
def test_a_folder_of_masks(save, rng, device_name, output, op):
    save(model_of(output, op or "edge_type: IDENTITY", 4, "CONV_ONETOONE"))
    true = np.array([blocks(rng, 5, 7) for _ in range(11)])
    true[rng.random(true.shape) < 0.2] = true[3] = 255
    write_folder("photos", true)
    metrics = evaluate_data(ModelSource("net.pbtxt").open(), "photos", device_name)
    logits, labels = np.moveaxis(logits_of("photos/images"), 1, 3)[true != 255], true[true != 255]
    check_classification(metrics, logits, labels)
    assert metrics["samples"] == 11
    assert metrics["mean_iou"] == pytest.approx(sk.jaccard_score(labels, logits.argmax(axis=1), average="macro"))


def test_each_frame_with_a_class_counts(save, rng, device_name):
    text = """name: "net" seed: 1 layer { name: "input" num_channels: 2 image_size_t: 4 }
        layer { name: "output" num_channels: 3 activation: FRAME_SOFTMAX }
        edge { source: "input" dest: "output" edge_type: CONV_ONETOONE }"""
    save(text_format.Parse(text, schema.Model()))
    x, config = write_rows(rng, labels := rng.integers(-1, 3, size=(11, 4)), shape=(8,))
    logits = np.log(convnet.load("net.pbtxt", device="cpu").predict(x).astype(float)).reshape(11, 4, 3)
    check_classification(evaluated(config, device_name), logits[labels >= 0], labels[labels >= 0])
