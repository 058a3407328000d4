import runpy
from pathlib import Path

import pytest

from convnet.builder import Builder
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def net():
    builder = Builder("net", optimizer={"epsilon": 0.1, "milestones": [3, 4]}, default_bias_optimizer={"epsilon": 0.5})
    builder.input("input", 3, 8, 6)
    return builder


@pytest.mark.parametrize("example", ["cifar10", "imagenet"])
def test_the_examples_files_are_what_their_scripts_write(example):
    script = runpy.run_path(str(EXAMPLES / example / "build.py"))
    for network in script["networks"]():
        path = EXAMPLES / example / f"{network.model.name}.pbtxt"
        assert path.read_text() == network.text(script["COMMENT"]), "run build.py"


def test_the_file_holds_the_model_with_its_defaults(net, tmp_path):
    x = net.conv("plain", "input", 4, 3, activation="relu", weight_optimizer={"l2_decay": 0.25})
    x = net.conv('a "naïve" name', x, 4, 3, padding=1, batch_normalize=True, bn_f=0.5)
    net.fc("output", net.max_pool("pool", x, 2), 5, activation="Softmax")
    (tmp_path / "net.pbtxt").write_text(net.text("two\nlines"), encoding="utf-8")
    model = read_config(tmp_path / "net.pbtxt", schema.Model)
    assert model == net.model
    plain, normalized, pool, output = model.edge
    assert plain.shared_bias and plain.initialization == schema.Edge.KAIMING_NORMAL
    assert plain.weight_optimizer.l2_decay == 0.25
    assert normalized.has_no_bias and not output.has_no_bias and pool.stride == 2
    assert (model.layer[2].bn_form, model.layer[2].bn_f) == (schema.Layer.STANDARD, 0.5)
    assert (model.default_bias_optimizer.epsilon, model.default_bias_optimizer.milestones) == (0.5, [3, 4])


@pytest.mark.parametrize("channels", [1, 7, 96, 100, 256, 1000])
def test_a_response_norm_spans_the_channels_asked_for(channels):
    net, sizes = Builder("net"), range(1, min(channels, 100) + 1)
    net.input("input", channels, 2, 2)
    for size in sizes:
        net.response_norm(f"norm{size}", "input", size)
    assert [edge.op.settings.size for edge in Network(net.model).edges] == list(sizes)


def test_slices_are_named_so_that_they_lie_in_the_order_given(net):
    sources = [net.conv(name, "input", 1 + place, 1) for place, name in enumerate("zyxwvutsrqpo")]
    net.concat("all", sources)
    slices = sorted(net.model.layer[-1].layer_slice, key=lambda part: part.name)
    assert [part.num_channels for part in slices] == list(range(1, 13))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net.conv("c", "input", 4, 3, strides=2), "layer 'c': it has no field 'strides'. Did you mean"),
        (lambda net: net.conv("c", "inpt", 4, 3), "no layer 'inpt' yet. Did you mean 'input'"),
        (lambda net: net.conv("input", "input", 4, 3), "that name already"),
        (lambda net: net.conv("c", "input", 4.5, 3), "num_channels cannot be 4.5"),
        (lambda net: net.fc("c", "input", 4, activation="swish"), "the choices are LINEAR, "),
        (lambda net: net.fc("c", "input", 4, bias_optimizer={"rate": 1}), "Optimizer has no field 'rate'"),
        (lambda net: net.fc("c", "input", 4, bias_optimizer={"milestones": 3}), "milestones cannot be 3"),
        (lambda net: net.fc("c", "input", 4, source_slice="a"), "has no slice 'a'"),
        (lambda net: net.input("c", 3, stride=2), "no field 'stride'"),
        (lambda net: net.add("c", "input"), "as a list"),
        (lambda net: net.response_norm("c", "input", 5), "source's 3 channels"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(net, mistake, message):
    before = net.text()
    with pytest.raises(ConvnetError, match=message):
        mistake(net)
    assert net.text() == before


def test_a_network_whose_shapes_do_not_fit_is_not_written(net, tmp_path):
    net.conv("wide", "input", 4, 9)
    with pytest.raises(ConvnetError, match="model 'net': edge 'input:wide'"):
        net.write(tmp_path / "net.pbtxt")
    assert not list(tmp_path.iterdir())


def test_an_edited_file_is_not_replaced_unasked(net, tmp_path):
    net.fc("scores", "input", 2)
    (path := tmp_path / "net.pbtxt").write_text(net.text())
    net.write(path)
    net.write(path, "A comment")
    path.write_text(edited := path.read_text() + "# mine\n")
    with pytest.raises(ConvnetError, match="overwrite=True"):
        net.write(path)
    assert path.read_text() == edited
    net.write(path, overwrite=True)
    assert path.read_text() == net.text()
