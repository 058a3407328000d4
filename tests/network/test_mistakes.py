"""Each mistake gets one line that names the place and the remedy, before any file is written."""

import re
from pathlib import Path

import numpy as np
import pytest
from project import LABELS, ROWS

LAST_EDGE = 'edge { source: "pool" dest: "output" edge_type: FC }'
IN_THE_MODEL = [
    ("kernel_size: 3", "kernal_size: 3", r", line 8: Edge has no field 'kernal_size'\. Did you mean 'kernel_size'"),
    ("RECTIFIED_LINEAR", "RELU", ", line 5: RELU is no Activation. The choices are: .*RECTIFIED_LINEAR"),
    ("num_channels: 4", "num_channels: 4.5", ", line 5: .*integer"),
    ("dropprob: 0.1", "dropprob: 0,1", ", line 6: '1' follows no field's name. Write a number as 1000.5"),
    ("kernel_size: 3", "kernel_size: [3, 3]", ", line 8: this field takes one integer"),
    ("edge_type: MAXPOOL", "", "layer 'pool' needs num_channels. An edge without an edge_type is FC"),
    ("MAXPOOL", 'MAXPOOL source_slice: "a"', "layer 'conv' has no layer_slice 'a'. It has none"),
    ("kernel_size: 3", "kernel_size: 3 groups: 4", "groups is 4; .* divides both the source's 2 channels"),
    (
        LAST_EDGE,
        LAST_EDGE + 'edge { source: "input" dest: "pool" edge_type: MAXPOOL kernel_size: 4 }',
        "gives 2x3x2; edges into one layer are summed, so match their channels",
    ),
    ("edge_type: FC }", "edge_type: FC", r", line 10: Expected \"}\""),
    ('"pool"', "\u201cpool\u201d", ", line 6: \u201c is curly"),
    ('"runs"', '"runs\\"', ", line 1: a string has no closing quote"),
    ("edge_type: FC", "grad_check_epsilon: [1, nan]", ", line 10: edge 'pool:output': grad_check_epsilon is nan"),
    ("max_iter: 20", "max_iter: 1e5", ", line 1: this field takes an integer, not 1e5"),
    ("seed: 3", "seed = 3", ", line 1: a field's name must be followed by a colon"),
    ("seed: 3", "seed: 3 seed: 4", ", line 1: seed is set twice"),
    ("seed: 3", "seed: 3 // any", ", line 1: a comment starts with #"),
    ('"net"', "net", ", line 1: this field takes a string, not 'net'; put it in double quotes"),
    ('source: "conv"', "", ", line 9: edge ':pool': it needs these fields; add them: source"),
    ("seed: 3", "", "add them: seed"),
    ("max_iter: 20", "", "--max-iter"),
    ("epsilon: 0.05", "epsilon: 1e99", "default_weight_optimizer: epsilon is inf"),
    ("epsilon: 0.05", "epsilon_decay_timescale: 5", "edge 'input:conv': weight_optimizer: .*choose an epsilon_decay"),
    ("final_momentum: 0.9", "final_momentum: 9", "final_momentum is 9; it must be from 0 to 1"),
    ("seed: 3", "seed: 3 max_epochs: 2", "max_epochs and max_iter are both set; remove one"),
    ("max_iter: 20", "max_epochs: 1e9", "max_epochs is 1e.09; with epochs of 5 steps it must be from 0 to"),
    ("epsilon: 0.05", "warmup_epochs: -1", "default_weight_optimizer: warmup_epochs is -1"),
    ("epsilon: 0.05", "milestones: 3 milestone_epochs: 1", "milestone_epochs and milestones are both set"),
    ("epsilon: 0.05", "epsilon_decay: MILESTONES milestones: 3", "give a decay_factor, and milestones"),
    ("epsilon: 0.05", "milestones: [3, -1]", "milestones holds -1"),
    ("epsilon: 0.05", "adam_beta2: 1", "adam_beta2 is 1; it must be at least 0, and below 1"),
    ("epsilon: 0.05", "adam_epsilon: 0", "adam_epsilon is 0"),
    ("SOFTMAX", "SOFTMAX top_k: 5", "layer 'output': top_k is 5; it must be from 1 to its 3 classes"),
    ("SOFTMAX", "SOFTMAX label_smoothing: 10", "layer 'output': label_smoothing is 10"),
    ("seed: 3", 'seed: 3 timestamp: "1"', r"names the checkpoint net_1\.h5"),
    ("seed: 3", 'seed: 3 reduce_lr_layer_name: "pool"', "not an output layer"),
    ('"runs"', '"data.h5/runs"', "change checkpoint_dir"),
    ('dest: "conv"', 'dest: "conv1"', ", line 8: edge 'input:conv1': there is no layer 'conv1'. Did you mean 'conv'"),
    ('name: "pool"', 'name: "conv"', "two layers are named 'conv'"),
    (LAST_EDGE, LAST_EDGE * 2, "both be saved as 'pool:output:weight'"),
    (LAST_EDGE, LAST_EDGE + 'edge { source: "pool" dest: "conv" }', "cycle, conv -> pool -> conv"),
    (
        LAST_EDGE,
        LAST_EDGE + 'edge { source: "input" dest: "pool" edge_type: MAXPOOL }',
        "4x3x2, but edge 'input:pool' gives 2x1x1",
    ),
    (LAST_EDGE, LAST_EDGE + 'layer { name: "stray" }', "layer 'stray': no edge"),
    ("kernel_size: 3", "kernel_size: 7", "edge 'input:conv': a 7x7 window .* does not fit a 6x5 image"),
    ("kernel_size: 3", "", "edge 'input:conv': .*needs a kernel_size"),
    ("kernel_size: 3", "kernel_size: 3 stride: 0", "edge 'input:conv': .*must be positive"),
    ("MAXPOOL", "RESPONSE_NORM", "edge 'conv:pool': frac_of_filters_response_norm is 0"),
    ("num_channels: 4", "", "layer 'conv' needs num_channels"),
    ("dropprob: 0.1", "num_channels: 5", "layer 'pool': num_channels is 5, but edge 'conv:pool' gives 4"),
    ("dropprob: 0.1", "dropprob: 1", ", line 6: layer 'pool': dropprob is 1"),
    ("dropprob: 0.1", 'tied_data: "input"', "layer 'pool': tied_data"),
    ("SOFTMAX", "LINEAR", "layer 'output' .* needs 'activation: SOFTMAX'"),
    ("edge_type: FC", "initialization: PRETRAINED", "edge 'pool:output': .*pretrained_model"),
]
IN_THE_DATA_CONFIG = [
    ('"data.h5"', '"date.h5"', "data_config 'input': there is no file 'date.h5'"),
    ('"images"', '"image"', "has no dataset 'image'. Did you mean 'images'"),
    ('"images"', '"labels"', "has 1 values per row, and layer 'input' takes 60"),
    ('"labels"', '"images"', "a SOFTMAX layer takes one class index"),
    ('"images"', '"images" normalize: true', "mean_file"),
    ('"labels"', '"labels" normalize: true', "class labels, to which normalize cannot apply"),
    ('"labels"', '"labels" crop_padding: 1', "class labels, to which crop_padding cannot apply"),
    ('"images"', '"images" crop_padding: -1', "crop_padding is -1"),
    ('"images"', '"images" crop_padding: 5', "crop_padding is 5; .* less than the sides of the crop, which is 6x5"),
    ('"input"', '"pool"', "layer 'pool' is hidden"),
    ('file_pattern: "data.h5"', "", ", line 1: data_config 'input': it needs these fields; add them: file_pattern"),
    (LABELS, "", "layer 'output' gets no targets"),
    ("batch_size: 8", "batch_size: 44", "only 43 rows"),
    ("batch_size: 8", "batch_size: 0", "batch_size is 0"),
    ("batch_size: 8", 'name: "net"', "line 3: 'name' belongs in a model"),
]


def assert_refused(project, pattern):
    printed = project.train(status=1)
    assert re.fullmatch(f"error: {pattern}.*\n", printed), printed
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [("net.pbtxt", *case) for case in IN_THE_MODEL] + [("train.pbtxt", *case) for case in IN_THE_DATA_CONFIG],
    ids=[case[2][-40:] for case in IN_THE_MODEL + IN_THE_DATA_CONFIG],
)
def test_in_a_config(project, name, old, new, message):
    project.edit(name, old, new)
    assert_refused(project, f"{name}.*{message}")


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"labels": np.arange(ROWS)}, r"row 3 \(from 0\) of 'labels' in data.h5 holds 3, but .* from 0 to 2"),
        ({"labels": np.full(ROWS, 0.5)}, "row 0 .* holds 0.5"),
        ({"labels": np.zeros(40)}, "'images' in data.h5 has 43 rows, but 'labels' in data.h5 has 40"),
        ({"labels": [b"cat"] * ROWS}, "must hold integers or floats"),
        ({"images": np.zeros((ROWS, 6, 5, 2))}, r"\(channels, height, width\) = \(2, 6, 5\); transpose"),
        ({"images": np.full((ROWS, 60), 1e300)}, "must be finite"),
        ({"images": np.zeros((0, 60))}, "needs a row for each sample"),
    ],
)
def test_in_the_data(project, datasets, message):
    project.store(**datasets)
    assert_refused(project, f"train.pbtxt.*{message}")


def test_statistics_for_other_colours(project):
    project.store(pixel_mean=np.zeros(3), pixel_std=np.ones(3))
    project.edit("train.pbtxt", '"images"', '"images" pixelwise_normalize: true mean_file: "data.h5"')
    assert_refused(project, "train.pbtxt.*have 3 and 3 values; each needs one per colour")


def test_a_missing_file(project):
    Path("valid.pbtxt").unlink()
    assert_refused(project, "cannot read valid.pbtxt: No such file")


def test_a_model_too_large_for_memory(project):
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 1000000")
    project.edit("net.pbtxt", "num_channels: 3", "num_channels: 1000000")
    assert_refused(project, r"net.pbtxt: .* at least 72,[\d,]{15} bytes, and [\d,]+ are free.* edge 'pool:output'")
    printed = project.extract(status=1)
    assert re.match(r"error: net.pbtxt: .* need 24,[\d,]{15} bytes .* are free.* edge 'pool:output'", printed)


def test_a_feature_configs_stream_has_its_line_too(project):
    project.edit("features.pbtxt", '"images"', '"image"')
    assert "error: features.pbtxt, line 4: data_config 'input': data.h5 has no dataset" in project.extract(status=1)
