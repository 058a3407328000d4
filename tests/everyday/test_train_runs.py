"""`convnet.train` keeps runs apart, resumes them, follows the recipe that it is given, and reports mistakes first."""

import functools
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from project import Project, assert_same, read
from shapes import COLORS, draw, tiny, write_table

import convnet
from convnet import ConvnetError
from convnet.cli import main
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.training.trainer import Trainer

SHAPES = draw(48)
DATA = SHAPES.images, SHAPES.labels
train = functools.partial(convnet.train, device="cpu", verbose=False, epochs=2)


def model_of(net):
    return read_config(net.path, schema.Model)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def during_step(monkeypatch, step, action):
    steps = Trainer.train

    def train_and_act(trainer, count):
        steps(trainer, count)
        if trainer.feed.next_step - count < step <= trainer.feed.next_step:
            action()

    monkeypatch.setattr(Trainer, "train", train_and_act)


@pytest.mark.parametrize("again", [{"output": "runs/tiny-2"}, {"resume": True}])
def test_ctrl_c_saves_and_the_same_call_resumes_exactly(monkeypatch, request, again):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    recipe = {"epochs": 3, "mixup": 0.2, "flip": True, "ema_decay": 0.9}
    whole, handler = train(tiny(3), DATA, **recipe), signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        during_step(patch, 7, lambda: signal.raise_signal(signal.SIGINT))
        train(tiny(3), DATA, **recipe)
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = train(tiny(3), (SHAPES.images.copy(), SHAPES.labels), **recipe, **again)
    assert len(model_of(resumed).timestamp) == 2 and resumed.path.parent.name == "tiny-2"
    assert_same(*(read(net.path.with_suffix(".h5")) for net in (whole, resumed)))
    np.testing.assert_array_equal(*(net.predict(SHAPES.images) for net in (whole, resumed)))
    assert [epoch["valid_loss"] for epoch in resumed.history] == [epoch["valid_loss"] for epoch in whole.history]


def test_a_folder_is_reused_only_by_the_same_call(backbone, caplog):
    first = train(backbone, DATA, output="out")
    files = files_in("out")
    with caplog.at_level("INFO", "convnet"):
        assert train(backbone, DATA, output="out").history == first.history
    assert "'out' holds a run of this model" in caplog.text
    for model, data, options, message in [
        (backbone, DATA, {"epochs": 3}, "max_epochs is 3, but was 2.*give resume=True"),
        (backbone, DATA, {"flip": True}, "can_flip is True, but was unset"),
        (backbone, (SHAPES.images[::-1], SHAPES.labels), {}, "the training data has changed"),
        (backbone, (SHAPES.images, SHAPES.values), {"resume": True}, "a run of another network"),
        (tiny(3), DATA, {"resume": True}, "started from other weights"),
    ]:
        with pytest.raises(ConvnetError, match=message):
            train(model, data, output="out", **options)
    assert files_in("out") == files
    assert len(train(backbone, DATA, output="out", epochs=3, resume=True).history) == 3


def test_other_files_and_running_calls_are_left_alone(monkeypatch):
    Path("mine").mkdir()
    Path("mine/model.pbtxt").write_text("# mine")
    with pytest.raises(ConvnetError, match="was not written by training"):
        train(tiny(3), DATA, output="mine")

    def intrude():
        with pytest.raises(ConvnetError, match="another run is training in 'out'"):
            train(tiny(3), DATA, output="out")
        intruded.append(True)

    intruded = []
    during_step(monkeypatch, 1, intrude)
    train(tiny(3), DATA, output="out")
    assert intruded and Path("mine/model.pbtxt").read_text() == "# mine"


def test_calls_in_other_threads_get_folders_of_their_own():
    with ThreadPoolExecutor(2) as threads:
        nets = list(threads.map(lambda _: train(tiny(3), DATA), range(2)))
    assert {net.path.parent.name for net in nets} == {"tiny-1", "tiny-2"}
    np.testing.assert_array_equal(*(net.predict(SHAPES.images) for net in nets))


def test_the_best_weights_are_returned_and_not_the_last():
    wrong = SHAPES.images, np.roll(SHAPES.labels, 1)
    net = train(tiny(3), DATA, wrong, epochs=8, lr=0.03, label_smoothing=0)
    best = min(net.history, key=lambda epoch: (-epoch["valid_accuracy"], epoch["valid_loss"]))
    assert best["epoch"] < 8
    for own in (net, convnet.load(net.path, device="cpu")):
        assert own.evaluate(wrong)["loss"] == pytest.approx(best["valid_loss"], rel=1e-4)
    last = convnet.load(net.path, net.path.with_suffix(".h5"), device="cpu")
    assert last.evaluate(wrong)["loss"] == pytest.approx(net.history[-1]["valid_loss"], rel=1e-4)
    assert len(train(tiny(3), DATA, wrong, epochs=8, lr=0.03, early_stopping=1).history) < 8


def test_the_recipe_reaches_training_and_not_validation(caplog):
    augmentation = {"color_jitter": 0.25, "trivial_augment": True, "random_erasing": 0.5, "min_crop_area": 0.5}
    fields = {"seed": 5, "ema_decay": 0.5, "layer_decay": 0.75, "accumulate_steps": 2, "early_stopping": 9}
    others = {"flip": True, "cutmix": 1, "batch_size": 4, "lr": 0.125, "weight_decay": 0.25, "hold_out": 0.25}
    labels = ["rare" if at < 12 else "common" for at in range(48)]
    net = train(tiny(2), (SHAPES.images, labels), class_weights="balanced", **augmentation, **fields, **others)
    model = model_of(net)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    (images, _), (plain, _) = model.train_dataset.data_config, model.valid_dataset.data_config
    assert {name: getattr(model, name) for name in fields} == fields and model.max_iter == 2 * (36 // 8)
    assert {name: getattr(images, name) for name in augmentation} == augmentation and images.can_flip
    assert not (plain.can_flip or plain.random_resized_crop or plain.trivial_augment or model.valid_dataset.cutmix)
    assert model.layer[-1].class_weight == pytest.approx([48 / 2 / 36, 48 / 2 / 12])
    assert {(edge.weight_optimizer.epsilon, edge.weight_optimizer.l2_decay) for edge in model.edge[::2]} == {
        (0.125, 0.25)
    }
    assert not model_of(train(tiny(3), DATA)).train_dataset.data_config[0].can_flip


def test_a_model_that_states_its_recipe_trains_as_it_does_from_the_command_line(capsys):
    project = Project(capsys)
    project.run("train", "net.pbtxt", "train.pbtxt")
    net = convnet.train("net.pbtxt", "train.pbtxt", device="cpu", output="elsewhere")
    assert_same(read(project.newest()), read(net.path.with_suffix(".h5")))
    assert not model_of(net).HasField("valid_dataset") and "Saved step 20" in capsys.readouterr().out
    held = convnet.train("net.pbtxt", (project.images, project.labels), device="cpu", hold_out=0.2, epochs=2)
    assert "valid_accuracy" in held.history[-1] and len(held.history) == 2
    with pytest.raises(ConvnetError, match="holds a run of another model file"):
        train(tiny(3), DATA, output="elsewhere")
    with pytest.raises(ConvnetError, match="its output is for classification"):
        convnet.train("net.pbtxt", "train.pbtxt", task="regression")


def test_a_builder_keeps_its_optimizer():
    builder = tiny(3, output={"activation": "softmax"}, optimizer={"epsilon": 0.25})
    text = builder.text()
    optimizer = model_of(train(builder, DATA)).edge[0].weight_optimizer
    assert optimizer == schema.Optimizer(epsilon=0.25) and builder.text() == text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"epoch": 3}, "no option 'epoch'. Did you mean 'epochs'"),
        (DATA, {"epochs": 0}, "epochs is 0; it must be a number above 0"),
        (DATA, {"lr": "0.1"}, "lr is '0.1'"),
        (DATA, {"batch_size": 2.5}, "batch_size is 2.5"),
        (DATA, {"task": "segment"}, "Did you mean 'segmentation'"),
        (DATA, {"task": "regression"}, "are text, such as 'blue'"),
        (DATA, {"valid": 0.2}, "give hold_out=0.2"),
        (DATA, {"valid": (SHAPES.images[:2], ["red", "gren"])}, "Did you mean 'green'"),
        (DATA, {"class_weights": {"gren": 2}}, "Did you mean 'green'"),
        (DATA, {"class_weights": [1, 2]}, "a number for each of the 3 classes"),
        (DATA, {"class_names": ["a", "b", "c"]}, "do not cover the data"),
        (DATA, {"freeze": "cnov"}, "Did you mean 'conv'"),
        (DATA, {"output": "model.onnx"}, "name a folder"),
        (DATA, {"precision": "auto"}, "to train, use bfloat16, float16"),
        (DATA, {"hold_out": 0, "early_stopping": 2}, "early_stopping"),
        (None, {}, "there is no training data"),
        ("nowhere", {}, "there is no folder or .*'nowhere'"),
        (SHAPES.images, {}, r"a pair \(images, targets\)"),
        ((SHAPES.images, SHAPES.labels[1:]), {}, "48 images, but 47 targets"),
        ((SHAPES.images.astype(int), SHAPES.labels), {}, "Convert them to uint8"),
        ((SHAPES.images / 255, SHAPES.labels), {}, "move the channels first"),
        ((SHAPES.images * np.nan, SHAPES.labels), {}, r"image 0 \(from 0\).* NaN"),
        ((SHAPES.images, ["red"] * 48), {}, "only the class 'red'"),
        ((SHAPES.images[:3], COLORS), {}, "too few.*hold_out=0"),
        ((SHAPES.images, np.arange(48) + 20), {}, 'give task="classification" or task="regression"'),
        ((SHAPES.images, np.arange(48) % 4), {}, "has 4 classes, but layer 'output' has 3 channels"),
    ],
)
def test_a_mistake_is_reported_before_the_first_step_and_leaves_no_file(monkeypatch, data, options, message):
    monkeypatch.setattr(Trainer, "train", None)
    with pytest.raises(ConvnetError, match=message):
        train(tiny(3), data, **options)
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:200]), Path.unlink])
def test_an_unreadable_image_is_reported_before_the_first_step(monkeypatch, damage, capsys):
    paths = SHAPES.write("photos")
    write_table("labels.csv", "image,label", zip(paths, SHAPES.labels, strict=True))
    damage(Path(paths[40]))
    tiny(3).write("tiny.pbtxt")
    command = ["train", "tiny.pbtxt", "labels.csv", "--epochs", "1", "--device", "cpu"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", None)
        assert main(command) == 1
    assert re.match("error: cannot read photos/040.png: .*--skip-bad", capsys.readouterr().err)
    assert main([*command, "--skip-bad"]) == 0
