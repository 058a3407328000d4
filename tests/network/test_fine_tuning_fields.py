"""`bn_frozen`, and a whole model's `pretrained_model`."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference
from project import read

NORMS = [f"conv:{role}" for role in ("gamma", "beta", "running_mean", "running_variance")]
EDGES = [f"{edge}:{role}" for edge in ("input:conv", "pool:output") for role in ("weight", "bias")]


def pretrain(project, form="STANDARD"):
    """Leaves first.h5, and a model that starts from it and takes one plain step on the first 8 rows."""
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", f"TANH batch_normalize: true bn_form: {form} bn_f: 0.5")
    project.edit("net.pbtxt", "dropprob: 0.1", "")
    project.train()
    with h5py.File("first.h5", "w") as file:
        file.update(
            {name: value for name, value in read(project.newest()).items() if not re.search("_(hi|st)|__", name)}
        )
    shutil.rmtree("runs")
    project.edit("net.pbtxt", "max_iter: 20 print_after: 5", 'max_iter: 1 pretrained_model: "first.h5"')
    project.edit("train.pbtxt", "randomize_gpu: true", "")
    return read("first.h5")


def without_learning(project):
    model = Path("net.pbtxt").read_text().replace("epsilon: 0.05", "epsilon: 0.1 start_optimization_after: 9")
    Path("net.pbtxt").write_text(model.replace("0.5", "1"))
    project.train()
    return read(project.newest())


def frozen_loss(project, weights):
    x = reference.unflat(project.images[:8].astype(float), (8, 6, 5, 2))
    filters = reference.unflat(weights["input:conv:weight"].T, (None, 3, 3, 2))
    x = reference.conv(x, filters, ((3, 3), (1, 1), (0, 0))) + weights["input:conv:bias"].T
    spread = weights["conv:running_deviation"] if NORMS[3] not in weights else np.sqrt(weights[NORMS[3]] + 1e-5)
    x = np.tanh(weights[NORMS[0]].T * (x - weights[NORMS[2]].T) / spread.T + weights[NORMS[1]].T)
    x = reference.pool(x, ((2, 2), (1, 1), (0, 0)), False).transpose(0, 3, 1, 2).reshape(8, -1)
    logits = x @ weights["pool:output:weight"] + weights["pool:output:bias"].T
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), project.labels[:8]])


@pytest.mark.parametrize("form", ["STANDARD", "ORIGINAL"])
def test_a_frozen_batch_norm_stays_and_passes_the_gradient_on(project, device_name, rng, form):
    before = {name: value.astype(float) for name, value in pretrain(project, form).items()}
    project.edit("net.pbtxt", "bn_f:", "bn_frozen: true bn_f:")
    project.edit("net.pbtxt", "final_momentum: 0.9", "")
    printed = project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    after = read(project.newest())
    assert float(re.findall(r"train +loss (\S+)", printed)[0]) == pytest.approx(frozen_loss(project, before), abs=1e-4)
    for name, value in before.items():
        if name not in EDGES:
            np.testing.assert_array_equal(after[name], value)
            continue
        direction = rng.standard_normal(value.shape)
        ahead, behind = (frozen_loss(project, before | {name: value + h * direction}) for h in (1e-6, -1e-6))
        assert np.sum((value - after[name]) / 0.05 * direction) == pytest.approx((ahead - behind) / 2e-6, abs=1e-4)


def test_every_weight_and_batch_norm_is_inherited(project):
    before, after = pretrain(project), without_learning(project)
    for name in NORMS + EDGES:
        np.testing.assert_allclose(after[name], before[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("edge", "fresh"), [("edge_type: FC", EDGES[2:]), ("edge_type: CONVOLUTIONAL", EDGES[:2] + NORMS)]
)
def test_an_edge_with_an_initialization_starts_from_scratch_with_its_batch_norm(project, edge, fresh):
    before = pretrain(project)
    project.edit("net.pbtxt", edge, f"{edge} initialization: KAIMING_NORMAL init_bias: 1")
    after = without_learning(project)
    assert {name for name in NORMS + EDGES if not np.allclose(after[name], before[name])} == set(fresh)


def test_a_pretrained_edge_reads_the_models_file_unless_it_names_its_own(project):
    before = pretrain(project)
    project.edit("net.pbtxt", "edge_type: FC", "initialization: PRETRAINED")
    np.testing.assert_array_equal(without_learning(project)[EDGES[2]], before[EDGES[2]])
    with h5py.File("other.h5", "w") as file:
        file.update({name: before[name] + 1 for name in EDGES[2:]})
    project.edit("net.pbtxt", "PRETRAINED", 'PRETRAINED pretrained_model: "other.h5"')
    np.testing.assert_array_equal(without_learning(project)[EDGES[2]], before[EDGES[2]] + 1)


def test_resuming_needs_the_pretrained_file_no_more(project):
    pretrain(project)
    project.train()
    Path("first.h5").unlink()
    assert "Saved step 2" in project.train("--resume", "--max-iter", 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("first.h5", "second.h5", "there is no file 'second.h5'"),
        ("num_channels: 3", "num_channels: 5", "pool:output.* set an `initialization` on the edge\\."),
        ('name: "pool"', 'name: "pool" batch_normalize: true', "pool.*set an `initialization` on the edge into it"),
    ],
)
def test_what_the_file_lacks_is_named(project, old, new, message):
    pretrain(project)
    project.edit("net.pbtxt", old, new)
    assert re.search(f"error: net.pbtxt, line 1: pretrained_model: .*{message}", project.train(status=1))
