import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from darknet_reference import NETWORKS, Darknet, conv, shortcut
from PIL import Image
from project import Project, read

import convnet
from convnet.builder import Builder
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.ir.weights import Weights
from convnet.training.fine_tuning import with_recipe

SHAPE = (3, 10, 10)
BODY = [
    ("crop", {"crop_height": 8, "crop_width": 8}),
    conv(8, 3, pad=1, batch_normalize=1),
    conv(8, 3, pad=1, batch_normalize=1),
    shortcut(1, beta=0.5),
]
POOL, SOFTMAX = ("avgpool", {}), ("softmax", {})
# The sections after the body, and the layer that a new head reads.
HEADS = {
    "fc": ([POOL, ("connected", {"output": 7, "activation": "linear"})], "avgpool4"),
    "two fc": ([("connected", {"output": 6}), ("dropout", {}), ("connected", {"output": 7}), SOFTMAX], "dropout5"),
    "conv and pool": ([conv(7, activation="relu"), POOL], "shortcut3.sum"),
    "wide conv": ([conv(7, 3, stride=2, batch_normalize=1), POOL, SOFTMAX, ("cost", {})], "shortcut3.sum"),
    "pool and conv": ([POOL, conv(7), SOFTMAX], "avgpool4"),
    "softmax groups": ([POOL, conv(6), ("softmax", {"groups": 2, "temperature": 2})], "avgpool4"),
    "dead branch": ([conv(2), ("route", {"layers": 3}), POOL, conv(7), SOFTMAX], "avgpool6"),
    "none": ([POOL], "avgpool4"),
    "none after a map": ([conv(5, 3)], "conv4"),
}


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Project(capsys)


@pytest.fixture
def darknet(project, rng):
    return write_darknet(rng, "conv and pool")


def write_darknet(rng, head):
    (darknet := Darknet(rng, SHAPE, BODY + HEADS[head][0])).write(Path())
    return darknet


def write_images(rng, folder):
    for channel, name in enumerate(("red", "green", "blue, dark")):
        Path(folder, name).mkdir(parents=True)
        for number in range(8):
            pixels = rng.integers(0, 100, (12, 12, 3)) + 150 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{number}.png"))


def model_in(path):
    return read_config(path, schema.Model)


def train(project, rng, device="cpu"):
    """Trains on random rows, and returns the checkpoint."""
    project.store(images=rng.random((16, np.prod(SHAPE))), labels=rng.integers(3, size=16))
    project.run("train", "tuned.pbtxt", "train.pbtxt", "--deterministic", device=device)
    return read(max(Path("runs").glob("tuned_*.h5")))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_numbers_stay_the_same_wherever_the_files_go(project, rng, name):
    (darknet := Darknet(rng, *NETWORKS[name])).write(Path())
    project.run("import", "net.cfg", "--output", "new/out.pbtxt")
    Path("new").rename("moved")
    expected, actual = (convnet.load(path, device="cpu").predict(darknet.x) for path in ("net.cfg", "moved/out.pbtxt"))
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(actual.ravel(), expected.ravel())
    assert not model_in("moved/out.pbtxt").HasField("precision")


@pytest.mark.parametrize("filters", [2, 64])  # Small and large tensors are stored in different ways.
def test_a_changed_bit_in_imported_weights_is_noticed(project, rng, filters):
    Darknet(rng, SHAPE, [conv(filters, 3), POOL]).write(Path())
    project.run("import", "net.cfg", "--output", "out.pbtxt")
    weight = max(read(Path("out.h5")).values(), key=np.size)
    data = bytearray(Path("out.h5").read_bytes())
    data[data.index(weight.tobytes()[:16])] ^= 1
    Path("out.h5").write_bytes(data)
    with pytest.raises(convnet.ConvnetError, match=r"out\.h5 is damaged"):
        convnet.load("out.pbtxt", device="cpu")


def test_a_namesake_in_the_working_directory_is_not_taken_for_the_weights(project, rng):
    write_darknet(rng, "fc")
    project.run("import", "net.cfg", "--output", "out.pbtxt")
    darknet = write_darknet(rng, "fc")
    project.run("import", "net.cfg", "--output", "new/out.pbtxt")
    actual = convnet.load("new/out.pbtxt", device="cpu").predict(darknet.x)
    np.testing.assert_allclose(actual, darknet.outputs[-1][..., 0, 0], 1e-4, 1e-5, equal_nan=False)


def test_the_rate_follows_the_size_of_the_weights(project):
    project.train()
    rates = []
    for factor in (1, 10):
        with h5py.File(project.newest(), "r+") as file:
            for name in ("input:conv:weight", "pool:output:weight"):
                file[name][...] = factor * file[name][()]
        project.run("import", project.newest(".pbtxt"), "--output", f"{factor}.pbtxt")
        rates.append(model_in(f"{factor}.pbtxt").default_weight_optimizer.epsilon)
    assert rates[1] == pytest.approx(10 * rates[0]) != 0


@pytest.mark.parametrize(("batch_norms", "rate"), [(0, 0.2 / (10 * 20 / 0.05)), (1, 0.00005), (10, 0.008 * 0.05)])
def test_the_learning_rate_is_lower_where_batch_norms_are_folded_away(batch_norms, rate):
    net = Builder("net")
    x = net.input("input", 16, 5, 5)
    for at in range(10):
        x = net.conv(f"conv{at}", x, 16, 5, padding=2, batch_normalize=at < batch_norms)
    weights = Weights((network := Network(net.model)).parameters)
    weights.update({parameter.name: np.full(parameter.shape, 0.05) for parameter in network.parameters})
    assert with_recipe(network, weights, "net", "net.h5").model.default_weight_optimizer.epsilon == pytest.approx(rate)


def test_a_run_does_not_resume_with_other_classes(project, darknet, rng):
    write_images(rng, "photos")
    project.run("import", "net.cfg", "--classes", "photos", "--output", "tuned.pbtxt")
    project.run("train", "tuned.pbtxt", "photos", "--max-iter", 1)
    Path("photos/red").rename("photos/amber")
    project.run("import", "net.cfg", "--classes", "photos", "--output", "tuned.pbtxt", "--overwrite")
    assert "class_name 0 (from 0) is 'amber'" in project.run("train", "tuned.pbtxt", "photos", "--resume", status=1)
    assert "with 3 outputs: amber" in project.run("train", "net.cfg", "photos", "--epochs", 1)


def test_a_trained_model_of_ours_is_imported_without_its_run(project):
    project.train()
    run = project.newest(".pbtxt")
    project.run("import", run, "--output", "out.pbtxt")
    expected, actual = (convnet.load(path, device="cpu").predict(project.images) for path in (run, "out.pbtxt"))
    np.testing.assert_array_equal(actual, expected)
    model = model_in("out.pbtxt")
    assert not model.timestamp and not any(edge.HasField("weight_optimizer") for edge in model.edge)


@pytest.mark.parametrize("head", HEADS)
def test_a_new_head_reads_what_the_old_one_did(project, rng, head):
    darknet, source = write_darknet(rng, head), HEADS[head][1]
    printed = project.run("import", "net.cfg", "--classes", 3, "--freeze", "--output", "tuned.pbtxt")
    assert f"3 classes from '{source}'" in printed
    old, new = convnet.load("net.cfg", device="cpu"), convnet.load("tuned.pbtxt", device="cpu", random_weights=True)
    np.testing.assert_array_equal(new.features(darknet.x, source)[source], old.features(darknet.x, source)[source])
    assert new.predict(darknet.x).shape == (3, 3)
    np.testing.assert_allclose(new.predict(darknet.x).sum(1), 1, 1e-5)
    model = model_in("tuned.pbtxt")
    assert list(ignored_settings(model)) == ["validate_after_epochs has no effect without validation data."]
    assert schema.enum_name(model, "precision") == "BFLOAT16"
    first, last = read("tuned.h5"), train(project, rng)
    assert all(np.array_equal(first[name], last[name]) for name in first if ":" in name)
    (bias,) = (values for name, values in last.items() if name.endswith(":bias") and name not in first)
    assert bias.shape == (3, 1) and bias.all()


@pytest.mark.parametrize(
    ("flags", "learning"), [([], ("conv1", "conv2")), (["--freeze", "conv1"], ("conv2",)), (["--freeze"], ())]
)
def test_frozen_layers_stay_bit_for_bit(project, darknet, rng, device_name, flags, learning):
    project.run("import", "net.cfg", "--classes", 3, "--output", "tuned.pbtxt", *flags)
    first, last = read("tuned.h5"), train(project, rng, device_name)
    owners = {name: name.split(":")[-2] for name in first if ":" in name}
    assert {"conv1.norm", "conv2.product"} < set(owners.values())
    for name, owner in owners.items():
        assert np.isfinite(last[name]).all()
        assert np.array_equal(first[name], last[name]) != owner.startswith(learning), name


def test_constants_stay_fixed_when_a_run_is_imported_again(project, darknet, rng):
    project.run("import", "net.cfg", "--classes", 3, "--output", "tuned.pbtxt")
    edge = 'dest: "conv1.product"'
    project.edit("tuned.pbtxt", edge, f"{edge} weight_optimizer {{ epsilon: 0 l2_decay: 0 }}")
    train(project, rng)
    project.run("import", max(Path("runs").glob("*.pbtxt")), "--classes", 3, "--output", "again/tuned.pbtxt")
    assert model_in("again/tuned.pbtxt").edge == model_in("tuned.pbtxt").edge


def test_the_printed_command_learns_a_folders_classes(project, darknet, rng):
    write_images(rng, "my photos")
    printed = project.run("import", "net.cfg", "--classes", "my photos", "--output", "tuned.pbtxt", "--std", 0.5)
    model = model_in("tuned.pbtxt")
    assert model.layer[-1].class_name == ["blue, dark", "green", "red"]
    assert model.layer[0].preprocessing.std == [0.5]
    program, *arguments, valid = shlex.split(printed.splitlines()[-1])
    assert (program, valid) == ("convnet", "VALID_FOLDER")
    assert "warning" not in project.run(*arguments, "my photos", "--batch-size", 4)
    probabilities = convnet.load("tuned.pbtxt", "runs", "cpu").predict("my photos")
    assert (probabilities.argmax(1) == np.repeat(range(3), 8)).all()


def test_nothing_is_replaced_unasked_and_inputs_never(project, darknet):
    before = Path("net.pbtxt").read_text()
    assert "net.pbtxt holds something else" in project.run("import", "net.cfg", status=1)
    assert "data.h5 holds something else" in project.run("import", "net.cfg", "--output", "data.pbtxt", status=1)
    assert Path("net.pbtxt").read_text() == before and not Path("net.h5").exists()
    project.run("import", "net.cfg", "--overwrite")
    project.run("import", "net.cfg")
    Path("net.pbtxt").rename("renamed.pbtxt")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    for flags in ([], ["--output", "renamed.pbtxt"], ["--weights", "net.h5"]):
        assert "also an input" in project.run("import", "renamed.pbtxt", "--overwrite", *flags, status=1)
    assert files == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--classes", "1"], "from 2 to"),
        (["--classes", "99999999999"], "from 2 to"),
        (["--classes", "nowhere"], "no folder or list 'nowhere'"),
        (["--freeze", "conv11"], "Did you mean 'conv1'"),
        (["--classes", "3", "--freeze", "output"], "nothing to learn"),
        (["--output", "out.h5"], "ends in .pbtxt"),
        (["--output", "net.cfg/out.pbtxt"], "cannot write"),
        (["--mean", "0.1,0.2"], "mean has 2 values"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(project, darknet, flags, words):
    before = set(Path().iterdir())
    assert words in project.run("import", "net.cfg", "--output", "out.pbtxt", *flags, status=1)
    assert set(Path().iterdir()) == before


def test_a_new_head_keeps_the_padding_mode_of_the_old_one(project):
    net = Builder("net")
    scores = net.conv("scores", net.input("input", *SHAPE), 7, 3, padding=1, padding_mode="reflect")
    net.average_pool("output", scores, activation="softmax")
    net.write("old.pbtxt")
    project.run("import", "old.pbtxt", "--random-weights", "--classes", 3, "--output", "out.pbtxt")
    assert schema.enum_name(model_in("out.pbtxt").edge[0], "padding_mode") == "REFLECT"


def write_tied(tied, owner):
    edges = {name: f'source: "{name[0]}" dest: "{name[2]}"' for name in ("i:a", "a:b", "b:o")}
    edges[tied] += f' tied_to: "{owner}"'
    layers = "".join(f'layer {{ name: "{name}" num_channels: 3 }}' for name in "iab")
    output = 'layer { name: "o" num_channels: 3 activation: SOFTMAX }'
    Path("tied.pbtxt").write_text(
        f'name: "n" seed: 1 {layers}{output}' + "".join(f"edge {{ {e} }}" for e in edges.values())
    )


def test_a_tied_head_is_replaced_and_its_owner_kept(project, rng):
    write_tied("b:o", "a:b")
    assert "5 classes from 'b'" in project.run(
        "import", "tied.pbtxt", "--random-weights", "--classes", 5, "--output", "out.pbtxt"
    )
    x = rng.random((4, 3))
    old, new = (
        convnet.load(path, device="cpu", random_weights=True).features(x, "b")["b"]
        for path in ("tied.pbtxt", "out.pbtxt")
    )
    np.testing.assert_array_equal(new, old)


def test_a_new_head_does_not_take_the_weights_of_an_edge_that_stays(project):
    write_tied("a:b", "b:o")
    error = project.run("import", "tied.pbtxt", "--random-weights", "--classes", 3, "--output", "out.pbtxt", status=1)
    assert "'a:b' takes its weights from 'b:o'" in error and not Path("out.pbtxt").exists()
