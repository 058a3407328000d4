import os
import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from project import MODEL, assert_same, read

from convnet.builder import Builder
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError

JOINS = " ".join(f'merge_layer {{ subnet_layer: "{end}" net_layer: "{end}" }}' for end in ("input", "output"))
ENDS = "".join(line for line in MODEL.splitlines(True) if not re.search('"conv"|"pool"', line))
TIED = """name: "tied" seed: 1
layer { name: "a" num_channels: 1 } layer { name: "b" num_channels: 1 tied_data: "a" }
layer { name: "c" num_channels: 1 tied_data: "also" } layer { name: "d" num_channels: 1 tied_data: "x" }
layer { name: "h" num_channels: 1 layer_slice { name: "s" num_channels: 2 } alias: "also" class_name: ["1", "2", "3"] }
edge { source: "a" dest: "h" dest_slice: "s" weight_optimizer { start_optimization_after: 9 } }
edge { source: "b" dest: "h" dest_slice: "s" tied_to: "a:h_s" }
edge { source: "c" dest: "h" tied_to: "x:y" }
"""


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def including(*files, fields=""):
    subnets = (f'subnet {{ name: "{Path(file).stem}" model_file: "{file}" {fields} }}\n' for file in files)
    return 'name: "outer" seed: 1\n' + "".join(subnets)


def expanded(text):
    write("outer.pbtxt", text)
    return read_config("outer.pbtxt", schema.Model)


def around(project, fields, inner=MODEL):
    """Keeps the default model's input and output in net.pbtxt, and moves the rest into a subnet."""
    write("parts/inner.pbtxt", inner)
    write("net.pbtxt", f'{ENDS}subnet {{ name: "s" model_file: "parts/inner.pbtxt" {JOINS} {fields} }}\n')


def test_toronto_convnet_expands_subnets_alike(shared, monkeypatch):
    monkeypatch.chdir(shared / "golden" / "convnet" / "subnet")
    ours, theirs = (read_config(name, schema.Model) for name in ("model.pbtxt", "net_golden.pbtxt"))
    assert [(x.name, x.num_channels) for x in ours.layer] == [(x.name, x.num_channels) for x in theirs.layer]
    for field in ("source", "dest", "initialization", "pretrained_model", "pretrained_edge_name"):
        assert [getattr(edge, field) for edge in ours.edge] == [getattr(edge, field) for edge in theirs.edge]
    assert not ours.subnet


def test_ties_slices_and_aliases_follow_their_layers(project):
    write("t.pbtxt", TIED)
    fields = 'merge_layer { subnet_layer: "a" net_layer: "x" } num_channels_multiplier: 3 gpu_id_offset: 1'
    model = expanded(including("t.pbtxt", fields=fields) + 'layer { name: "x" }')
    optimizers = "weight_optimizer { start_optimization_after: 0 } bias_optimizer { start_optimization_after: 0 }"
    assert model == text_format.Parse(
        f"""name: "outer" seed: 1 layer {{ name: "x" }}
        layer {{ name: "t_b" num_channels: 3 tied_data: "x" gpu_id: 1 }}
        layer {{ name: "t_c" num_channels: 3 tied_data: "t_h" gpu_id: 1 }}
        layer {{ name: "t_d" num_channels: 3 tied_data: "x" gpu_id: 1 }}
        layer {{ name: "t_h" num_channels: 3 layer_slice {{ name: "s" num_channels: 6 }} alias: "t_also" gpu_id: 1 }}
        edge {{ source: "x" dest: "t_h" dest_slice: "s" {optimizers} gpu_id: 1 }}
        edge {{ source: "t_b" dest: "t_h" dest_slice: "s" tied_to: "x:t_h_s" gpu_id: 1 }}
        edge {{ source: "t_c" dest: "t_h" tied_to: "x:y" gpu_id: 1 }}""",
        schema.Model(),
    )


def test_nested_subnets_find_their_files_from_their_own_folders(project):
    write("parts/leaf.pbtxt", MODEL)
    write("parts/leaf.h5", "")
    fields = 'parameters_file: "leaf.h5" num_channels_multiplier: 2 block_backprop: true'
    write("parts/mid.pbtxt", including("leaf.pbtxt", fields=fields))
    model = expanded(including("parts/mid.pbtxt", fields='num_channels_multiplier: 3 remove_layer: "leaf_output"'))
    assert {x.name: x.num_channels for x in model.layer} == {
        "mid_leaf_input": 12,
        "mid_leaf_conv": 24,
        "mid_leaf_pool": 0,
    }
    assert [(e.dest, e.pretrained_model, e.pretrained_edge_name, e.block_backprop) for e in model.edge] == [
        ("mid_leaf_conv", "parts/leaf.h5", "input:conv", True),
        ("mid_leaf_pool", "parts/leaf.h5", "conv:pool", True),
    ]
    model = expanded(including("parts/mid.pbtxt", fields='parameters_file: "data.h5"'))
    assert (model.edge[0].pretrained_model, model.edge[0].pretrained_edge_name) == ("data.h5", "leaf_input:leaf_conv")


@pytest.mark.parametrize("normalized", ["conv", "pool"])
@pytest.mark.parametrize("way", ["parameters_file", "pretrained_model"])
def test_a_trained_subnet_computes_what_it_did_alone(project, way, normalized):
    project.edit("net.pbtxt", f'name: "{normalized}"', f'name: "{normalized}" batch_normalize: true')
    inner = Path("net.pbtxt").read_text()
    project.train()
    project.edit("features.pbtxt", 'feature { layer: "pool" }', "")
    project.extract("--weights", trained := project.newest().rename("trained.h5"))
    alone, field = read("features.h5"), f'{way}: "{trained}"'
    around(project, *((field, inner) if way == "parameters_file" else ("", f"{inner} {field}")))
    project.extract()
    assert_same(read("features.h5"), alone)


def test_two_edges_between_the_same_layers_each_find_their_weights(project):
    slices = 'layer_slice { name: "a" num_channels: 1 } layer_slice { name: "b" num_channels: 3 }'
    edge = MODEL.splitlines()[7]
    project.edit("net.pbtxt", edge, "".join(edge.replace("}", f'dest_slice: "{name}" }}') for name in "ab"))
    project.edit("net.pbtxt", "num_channels: 4", slices)
    project.edit("features.pbtxt", 'feature { layer: "pool" }', "")
    project.train()
    project.extract("--weights", project.newest().rename("trained.h5"))
    alone = read("features.h5")
    around(project, 'parameters_file: "trained.h5"', Path("net.pbtxt").read_text())
    project.extract()
    assert_same(read("features.h5"), alone)


def test_a_run_needs_its_subnets_no_longer(project):
    around(project, "start_optimization_after: 2")
    assert "warning" not in project.train()
    Path("parts/inner.pbtxt").unlink()
    project.edit("features.pbtxt", '"pool"', '"s_pool"')
    project.extract(model=project.newest(".pbtxt"))
    assert np.mean(read("features.h5")["output"].argmax(axis=1) == project.labels) > 0.8


def test_what_an_expansion_sets_is_not_reported_as_ignored(project):
    around(project, 'parameters_file: "data.h5"', MODEL.replace("MAXPOOL kernel_size: 2", "IDENTITY"))
    assert not list(ignored_settings(read_config("net.pbtxt", schema.Model)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('remove_layer: "poll"', "remove_layer: t.pbtxt has no layer 'poll'. Did you mean 'pool'"),
        ('merge_layer { subnet_layer: "inpt" net_layer: "x" }', "has no layer 'inpt'. Did you mean 'input'"),
        ('merge_layer { subnet_layer: "input" net_layer: "t_cnv" }', "outer model has no layer 't_cnv'. .* 't_conv'"),
        ('merge_layer { subnet_layer: "pool" net_layer: "x" } remove_layer: "pool"', "'pool' is merged already"),
        ('remove_layer: "a"', "layer 'b': its tied_data 'a' is removed"),
        ('remove_layer: "output"', "tied to 'pool:output', which remove_layer drops"),
        ("num_channels_multiplier: 0", "num_channels_multiplier is 0"),
        ("num_channels_multiplier: 60000", "layer 'wide': num_channels cannot be 3600000000"),
    ],
)
def test_mistakes_name_the_subnets_line(project, fields, message):
    more = 'layer { name: "wide" num_channels: 60000 } edge { source: "pool" dest: "wide" tied_to: "pool:output" }'
    write("t.pbtxt", MODEL + more + 'layer { name: "a" } layer { name: "b" tied_data: "a" }')
    with pytest.raises(ConvnetError, match=f"^outer.pbtxt, line 2: subnet 't': .*{message}"):
        expanded(including("t.pbtxt", fields=fields))


def test_a_mistake_inside_names_both_files(project):
    write("t.pbtxt", MODEL.replace("kernel_size: 2", "kernal_size: 2"))
    with pytest.raises(ConvnetError, match=r"^outer.pbtxt, line 2: subnet 't': t.pbtxt, line 9: Edge has no field"):
        expanded(including("t.pbtxt"))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_model_that_includes_itself_is_named_with_its_chain(project, link):
    write("a.pbtxt", including("b.pbtxt"))
    write("b.pbtxt", including("again.pbtxt"))
    link("a.pbtxt", "again.pbtxt")
    with pytest.raises(ConvnetError, match=r"itself, outer.pbtxt -> a.pbtxt -> b.pbtxt -> again.pbtxt; remove"):
        expanded(including("a.pbtxt"))


@pytest.mark.parametrize(
    ("depth", "copies", "leaf", "message"),
    [
        (17, 1, "", "nested over the limit of 16"),
        (15, 4, "", "1,001 subnet entries are over the limit"),
        (4, 4, "".join(f'layer {{ name: "{n}" }}' for n in range(100)), "layer entries are over the limit"),
        (4, 4, f'timestamp: "{"1" * 16000}"' * 10, "over the limit of 16 MiB"),
    ],
    ids=["depth", "inclusions", "layers", "bytes"],
)
def test_an_expansion_cannot_blow_up(project, depth, copies, leaf, message):
    for level in range(depth):
        write(f"{level}.pbtxt", including(*[f"{level + 1}.pbtxt"] * copies))
    write(f"{depth}.pbtxt", including() + leaf)
    with pytest.raises(ConvnetError, match=message):
        read_config("0.pbtxt", schema.Model)


def test_the_builder_joins_a_subnet_and_checks_the_whole(project):
    merge = {"subnet_layer": "input", "net_layer": "x"}
    subnet = {"name": "s", "model_file": "net.pbtxt", "merge_layer": [merge], "remove_layer": ["output"]}
    net = Builder("built", subnet=[subnet])
    net.input("x", 2, 6, 5)
    net.fc("y", "s_pool", 7)
    net.write("built.pbtxt")
    assert re.search(r"s_pool .* 4x3x2", project.run("layers", "built.pbtxt"))
    with pytest.raises(ConvnetError, match="subnet's 's_pool' are not known yet"):
        net.concat("both", ["s_pool", "y"])
    net.fc("z", "s_poll", 7)
    with pytest.raises(ConvnetError, match=r"no layer 's_poll'. Did you mean 's_pool'"):
        net.write("built.pbtxt")
