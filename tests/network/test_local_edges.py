"""LOCAL edges in whole networks. The original cannot run them, so the reference follows its checkpoint's layout."""

import itertools
import re
import shutil

import numpy as np
import pytest
from project import read

LOCAL = "edge_type: LOCAL kernel_size_y: 3 kernel_size_x: 2 stride_y: 2 stride_x: 1 padding_y: 1 init_bias: 0.1"
NAMES = [f"{edge}:{role}" for edge in ("input:conv", "conv:pool", "pool:output") for role in ("weight", "bias")]


def local(x, weights, edge):
    """Of NCHW images. A weight's rows are [y][x][channel][ky][kx], and a bias is [filter][y][x]."""
    x, rows, columns = np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0))), (x.shape[2] - 1) // 2 + 1, x.shape[3] - 1
    filters = weights[f"{edge}:weight"].reshape(rows, columns, x.shape[1] * 6, -1)
    y = weights[f"{edge}:bias"].reshape(1, -1, rows, columns).repeat(len(x), 0)
    for i, j in itertools.product(range(rows), range(columns)):
        y[:, :, i, j] += x[:, :, 2 * i : 2 * i + 3, j : j + 2].reshape(len(x), -1) @ filters[i, j]
    return y


def loss(project, weights):
    x = np.maximum(local(project.images[:8].reshape(8, 2, 6, 5), weights, "input:conv"), 0)
    logits = local(x, weights, "conv:pool").reshape(8, -1) @ weights[NAMES[4]] + weights[NAMES[5]].T
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), project.labels[:8]])


def test_a_step_follows_the_gradient_of_the_layout_in_files(project, device_name, rng):
    project.edit("net.pbtxt", "edge_type: CONVOLUTIONAL kernel_size: 3 shared_bias: true", f"{LOCAL} init_wt: 4")
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", f"{LOCAL} init_wt: 2")
    project.edit("net.pbtxt", "dropprob: 0.1", "num_channels: 3")
    project.edit("net.pbtxt", "final_momentum: 0.9", "")
    project.edit("train.pbtxt", "randomize_gpu: true", "")
    project.train(device=device_name)
    shutil.copy(project.newest(), "first.h5")
    project.edit("net.pbtxt", "max_iter: 20 print_after: 5", 'max_iter: 1 pretrained_model: "first.h5"')
    printed = project.train(device=device_name)
    before, after = {name: read("first.h5")[name].astype(float) for name in NAMES}, read(project.newest())
    assert before[NAMES[0]].shape == (3 * 4 * 2 * 6, 4)
    assert float(re.findall(r"train +loss (\S+)", printed)[0]) == pytest.approx(loss(project, before), abs=1e-4)
    for name, value in before.items():
        direction = rng.standard_normal(value.shape)
        ahead, behind = (loss(project, before | {name: value + h * direction}) for h in (1e-6, -1e-6))
        assert abs(ahead - behind) / 2e-6 > 1e-3
        assert np.sum((value - after[name]) / 0.05 * direction) == pytest.approx((ahead - behind) / 2e-6, abs=1e-4)


@pytest.mark.parametrize(("fields", "message"), [("", "a LOCAL edge needs a kernel_size"), ("kernel_size: 9", "9")])
def test_a_window_that_does_not_fit_is_refused(project, fields, message):
    project.edit("net.pbtxt", "CONVOLUTIONAL kernel_size: 3", f"LOCAL {fields}")
    assert re.search(f"edge 'input:conv': .*{message}", project.train(status=1))
