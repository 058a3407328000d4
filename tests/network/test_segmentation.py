from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from project import assert_same, read, without_record
from segmentation_data import MODEL, blocks, mean_iou, save, write_folder

import convnet
from convnet.cli import main


@pytest.fixture
def masks(project, rng):
    """Writes the model and the folders `train` and `valid`, and returns the masks of `valid`."""
    Path("net.pbtxt").write_text(MODEL)
    write_folder("train", [blocks(rng, 24, 32) for _ in range(8)])
    # The classes and the ignored pixels differ from sample to sample, so a mean over batches is another number.
    valid = np.array([blocks(rng, classes=1 + number % 3) for number in range(7)])
    write_folder("valid", valid)
    valid = np.where(rng.random(valid.shape) < np.linspace(0, 0.6, 7)[:, None, None], 255, np.roll(valid, 1, 2))
    for number, mask in enumerate(valid.astype(np.uint8)):
        save(f"valid/masks/s{number:02}.png", mask)
    return valid


def train(project, *flags, **options):
    return project.run("train", "net.pbtxt", "train", "valid", "--batch-size", 4, *flags, **options)


def probabilities(model="net.pbtxt", **options):
    return convnet.load(model, precision="float32", **options).predict(sorted(Path("valid/images").iterdir()))


def test_validation_gives_the_mean_iou_of_the_whole_data(project, masks, device_name):
    printed = train(project, device=device_name)
    found, counts = probabilities(device=device_name), masks != 255
    assert found.shape == (7, 3, 12, 16)
    np.testing.assert_allclose(found.sum(1), 1, rtol=1e-5)
    loss = -np.log(np.moveaxis(found, 1, 3)[counts][np.arange(counts.sum()), masks[counts]]).mean()
    expected = mean_iou(found.argmax(1), masks, 3)
    assert 0.6 < expected < 0.95
    assert f"loss {loss:.4f}  mean IoU {expected:.2%}" in printed


def test_pixel_accuracy_beside_a_mean_iou(project, masks):
    twin = 'layer { name: "twin" num_channels: 3 activation: PIXEL_SOFTMAX tied_data: "output" '
    twin += (
        'performance_metric: CLASSIFICATION_MULTINOMIAL } edge { source: "conv" dest: "twin" edge_type: CONV_ONETOONE }'
    )
    Path("net.pbtxt").write_text(MODEL + twin)
    train(project, "--max-iter", 15)
    printed, found = train(project, "--resume"), probabilities(device="cpu").argmax(1)
    assert f"accuracy {(found == masks)[masks != 255].mean():.2%}" in printed
    assert "mean IoU" in printed


def test_the_gradient_is_that_of_the_weighted_mean_over_all_pixels(project, rng, device_name):
    mask, weights = blocks(rng), np.array([1, 2, 6]) / 3
    mask[:5] = 255
    write_folder("train", [mask, mask])
    fields = "label_smoothing: 0.3 class_weight: [1, 2, 6] activation: PIXEL"
    text = MODEL.replace("optimizer_type: ADAM epsilon: 0.05", "epsilon: 1").replace("activation: PIXEL", fields)
    Path("net.pbtxt").write_text(text.replace("CONV_ONETOONE", "CONV_ONETOONE init_wt: 0"))
    project.run("train", "net.pbtxt", "train", "--max-iter", 1, device=device_name)
    targets = (0.7 * np.eye(3)[mask[5:]] + 0.1) * weights
    gradient = (targets.sum(2, keepdims=True) / 3 - targets).sum((0, 1)) / mask.size
    np.testing.assert_allclose(read(project.newest())["conv:output:bias"].ravel(), -gradient, rtol=1e-5)


def test_resuming_is_exact(project, masks, device_name):
    streams = 'data_config { layer_name: "input" data_type: PHOTOS file_pattern: "train" random_resized_crop: true '
    streams += 'can_flip: true } data_config { layer_name: "output" data_type: MASKS file_pattern: "train" }'
    Path("train.pbtxt").write_text(streams + " batch_size: 2 randomize_gpu: true")
    results = []
    for runs in ([[]], [["--max-iter", 15], ["--resume"]]):
        for flags in runs:
            project.run("train", "net.pbtxt", "train.pbtxt", "--deterministic", *flags, device=device_name)
        results.append((without_record(read(project.newest())), project.newest("_train.log").read_text().split()))
        Path("runs").rename(f"runs{len(results)}")
    assert_same(results[0][0], results[1][0])
    assert results[0][1][5::3] == results[1][1][-7::3]  # The stop falls within the second line's steps.


def test_the_gradient_checker_passes(project, device_name):
    Path("net.pbtxt").write_text(MODEL.replace("edge_type", "grad_check: true edge_type"))
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    assert all(f"{part}: passed" in printed for part in ("input:conv weights", "conv:output bias"))


def test_an_export_keeps_its_activation_and_classes(project, masks):
    Path("train/classes.txt").write_text("night\nfire\nsea\n")
    train(project, "--max-iter", 5)
    project.run("export", "net.pbtxt", "--output", "net.onnx")
    expected, pixels = (
        probabilities(device="cpu"),
        [np.asarray(Image.open(p)) for p in sorted(Path("valid/images").iterdir())],
    )
    inputs = {"input": np.moveaxis(np.float32(pixels), 3, 1) / 255}
    np.testing.assert_allclose(onnxruntime.InferenceSession("net.onnx").run(None, inputs)[0], expected, atol=1e-5)
    np.testing.assert_allclose(probabilities("net.onnx", device="cpu"), expected, atol=1e-5)
    project.run("import", "net.onnx", "--output", "again.pbtxt")
    assert all(word in Path("again.pbtxt").read_text() for word in ("PIXEL_SOFTMAX", '"fire"'))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("PIXEL_SOFTMAX", "PIXEL_SOFTMAX loss_function: SQUARED_ERROR", "takes the loss_function CROSS_ENTROPY_MULT"),
        ("PIXEL_SOFTMAX", "SOFTMAX performance_metric: MEAN_IOU", "MEAN_IOU needs 'activation: PIXEL_SOFTMAX'"),
        ("3 activation: PIXEL", "1 activation: PIXEL", "learns 2 to 255 classes"),
        ("PIXEL_SOFTMAX", "PIXEL_SOFTMAX class_weight: [1, 2]", "class_weight"),
        ("padding: 1", "", "is 10x14 pixels, but the images are 12x16"),
    ],
)
def test_mistakes_in_the_model(project, masks, old, new, message):
    project.edit("net.pbtxt", old, new)
    assert message in train(project, status=1)


@pytest.mark.parametrize("fit", ["STRETCH", "LETTERBOX", "CROP"])
def test_predict_writes_a_mask_of_each_image_s_size(project, masks, rng, fit):
    project.edit("net.pbtxt", "STRETCH", fit)
    train(project)
    write_folder("new", [mask := blocks(rng, 60, 120)])
    printed = project.run("predict", "net.pbtxt", "new")
    assert "new/images/s00.png -> predicted_masks/s00.png" in printed
    assert [path.name for path in Path("predicted_masks").glob("*.png")] == ["s00.png"]
    found, seen = np.asarray(Image.open("predicted_masks/s00.png")), np.s_[:, 20:100] if fit == "CROP" else np.s_[:]
    assert (found[seen] == mask[seen]).mean() > 0.85
    assert (found == 255).sum() == mask.size - mask[seen].size
    project.run("predict", "net.pbtxt", "new/images")
    assert "would be lost" in project.run("predict", "net.pbtxt", "new/images", "--output", "new/masks", status=1)
    assert "is also an input" in project.run("predict", "net.pbtxt", "new", "--output", "new/images", status=1)


def test_mixing_is_refused(project, masks):
    Path("train.pbtxt").write_text(
        'data_config { layer_name: "output" data_type: MASKS file_pattern: "train" } '
        'data_config { layer_name: "input" data_type: PHOTOS file_pattern: "train" } mixup: 1'
    )
    assert "mixup cannot apply" in project.run("train", "net.pbtxt", "train.pbtxt", status=1)


def test_commands_for_classes_refuse_masks(project, masks, capsys):
    assert "has images and masks, not classes" in project.run("import", "net.pbtxt", "--classes", "train", status=1)
    assert main(["init", "train", "--overwrite"]) == 1
    assert "`convnet train MODEL train`" in capsys.readouterr().err
