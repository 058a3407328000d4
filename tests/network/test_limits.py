import re
from pathlib import Path

import pytest

from convnet.builder import Builder
from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference" / "limits.md"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed: 3", "seed: 3 polyak_queue_size: 10001", ", line 1: polyak_queue_size is 10,001, over the limit"),
        ("kernel_size: 3", "padding_bottom: 16385", ", line 8: edge 'input:conv': padding_bottom is 16,385"),
        ("image_size_y: 6", "image_size_t: 65537", ", line 4: layer 'input': image_size_t is 65,537"),
        ("epsilon: 0.05", "lbfgs_memory: 1001", ", line 2: default_weight_optimizer: lbfgs_memory is 1,001"),
        ("dropprob: 0.1", 'layer_slice { name: "a" }' * 4097, ", line 6: layer 'pool': 4,097 layer_slice entries"),
        ("dropprob: 0.1", f'alias: "{"a" * 16385}"', r": the alias 'a{40}\.\.\.' is over the limit"),
        ("seed: 3", "layer { name: 'a' }" * 20_000, ": 20,004 layer entries are over the limit of 20,000"),
        ("seed: 3", "layer { " * 10_000, ", line 1: Layer has no field 'layer'"),
        ("seed: 3", "timestamp: " + "[" * 10_000, ", line 1: this field takes a string"),
        ("seed: 3", "#" * limits.MAX_CONFIG_BYTES, " is over the limit of 16 MiB"),
        ("seed: 3", 'name: "' + '\\"' * 100_000, ", line 1: "),
    ],
    ids=lambda text: text[:24],
)
def test_a_config_over_a_limit_is_refused(project, old, new, message):
    project.edit("net.pbtxt", old, new)
    with pytest.raises(ConvnetError, match=f"^net.pbtxt{message}") as refusal:
        read_config("net.pbtxt", schema.Model)
    assert len(str(refusal.value)) < 400


def test_a_value_at_its_limit_is_accepted(project):
    project.edit("train.pbtxt", "batch_size: 8", f"batch_size: {1 << 24} multiplicity: 10000")
    assert read_config("train.pbtxt", schema.DatasetConfig).multiplicity == 10_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_channels: 4": "num_channels: 200000000"}, "layer 'conv': .* 9,600,000,000 bytes .* over the limit"),
        (
            {"num_channels: 4": "num_channels: 1000000", "num_channels: 3": "num_channels: 9000000"},
            "edge 'pool:output'",
        ),
        ({"kernel_size: 3": "kernel_size: 32770 padding: 16384"}, "edge 'input:conv': .* for each channel"),
    ],
)
def test_a_network_over_a_limit_is_refused(project, changes, message):
    for old, new in changes.items():
        project.edit("net.pbtxt", old, new)
    with pytest.raises(ConvnetError, match=message):
        Network(read_config("net.pbtxt", schema.Model))


def test_the_builder_writes_nothing_that_the_reader_would_refuse(tmp_path):
    net = Builder("net")
    net.conv("conv", net.input("input", 1), 1, 1, padding=20_000)
    with pytest.raises(ConvnetError, match="edge 'input:conv': padding is 20,000, over the limit"):
        net.write(tmp_path / "net.pbtxt")
    assert not (tmp_path / "net.pbtxt").exists()


def test_every_limit_is_of_a_field_and_is_stated():
    fields = {field.name for message in schema.DESCRIPTOR.message_types_by_name.values() for field in message.fields}
    for name, limit in (limits.MAX_ENTRIES | limits.MAX_FIELD_VALUES).items():
        assert {name, f"{name}_y"} & fields
        assert re.search(rf"`{name}`.*\| {limit:,} \|", PAGE.read_text()), name
