import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from project import ROWS, assert_same, read

from convnet.training import polyak

EDGES = [f"{edge}:{role}" for edge in ("input:conv", "pool:output") for role in ("weight", "bias")]


@pytest.fixture
def project(project):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    return project


def train(project, steps, *flags, device="cpu"):
    project.train("--max-iter", steps, "--deterministic", *flags, device=device)
    return read(project.newest())


@pytest.mark.parametrize(
    ("settings", "averaged"),
    [
        ("validate_after: 10 save_after: 20 polyak_after: 2 polyak_queue_size: 3", [14, 16, 18]),
        ("validate_after: 20 polyak_after: 2 polyak_queue_size: 2", [18, 20]),
        ("validate_after: 10 save_after: 100 polyak_after: 3 polyak_queue_size: 2", [15, 18]),
        ("validate_after: 20 polyak_after: 7 polyak_queue_size: 9", [7, 14]),
        (
            "validate_after: 20 polyak_after: 21 polyak_queue_size: 2",
            [20],
        ),  # An empty ring stands for the live weights.
    ],
)
def test_the_average_is_saved_and_validated(project, device_name, settings, averaged):
    steps = {step: train(project, step, "--resume", device=device_name) for step in sorted({*averaged, 20})}
    shutil.rmtree("runs")
    project.edit("net.pbtxt", "validate_after: 5", settings)
    live, mean = train(project, 20, device=device_name), read(project.newest(".h5polyak"))
    for name in EDGES:
        expected = np.mean([steps[step][name] for step in averaged], axis=0, dtype=np.float64)
        np.testing.assert_allclose(mean[name], expected, rtol=1e-7, equal_nan=False)
    for name, value in steps[20].items():
        np.testing.assert_array_equal(live[name], value, name)
        if name.startswith("conv:"):
            np.testing.assert_array_equal(mean[name], value, name)

    project.extract("--weights", project.newest(".h5polyak"), device=device_name)
    scores = read("features.h5")["output"][np.arange(ROWS), project.labels]
    logged = np.loadtxt(project.newest("_valid.log"), ndmin=2)[-1]
    assert logged == pytest.approx([20, -np.log(scores).mean()], rel=1e-4)


def test_validating_the_average_leaves_16_bit_training_as_it_was(project, device_name):
    plain = train(project, 20, "--precision", "bfloat16", device=device_name)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_after: 1 polyak_queue_size: 3")
    averaging = train(project, 20, "--precision", "bfloat16", device=device_name)
    assert_same(plain, {name: value for name, value in averaging.items() if not name.startswith("__polyak")})


def test_copies_on_the_host_give_the_same_average(project, gpu, monkeypatch):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_after: 1 polyak_queue_size: 3")
    on_device = train(project, 20, device="cuda"), read(project.newest(".h5polyak"))
    new_copy, host = polyak.PolyakRing._new_copy, polyak.get_device("cpu")
    monkeypatch.setattr(polyak.PolyakRing, "_new_copy", lambda ring, _: new_copy(ring, host))
    assert_same(train(project, 20, device="cuda"), on_device[0])
    assert_same(read(project.newest(".h5polyak")), on_device[1])


def test_a_shorter_ring_keeps_the_newest_copies(project):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_after: 2 polyak_queue_size: 3")
    before = train(project, 6)
    project.edit("net.pbtxt", "queue_size: 3", "queue_size: 1")
    after = train(project, 7, "--resume")
    np.testing.assert_array_equal(after["__polyak_0__input:conv:weight"], before["input:conv:weight"])
    assert "__polyak_1__input:conv:weight" not in after


def test_a_ring_of_an_impossible_size_is_refused_at_once(project, monkeypatch):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_after: 2")
    assert "net.pbtxt: polyak_queue_size is 0" in project.train(status=1)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_queue_size: 5")
    monkeypatch.setattr(polyak, "MEMORY_FRACTION", 0)
    assert re.search("room for 0 copies .* lower it", project.train(status=1))
    assert not Path("runs").exists()


@pytest.mark.parametrize(("steps", "averaged"), [(13, (12, 13)), (16, (15, 16)), (19, (18, 19))])
def test_a_run_that_ends_between_validations_saves_the_mean_of_its_last_steps(project, steps, averaged):
    weights = [train(project, step, "--resume")[EDGES[0]] for step in averaged]
    shutil.rmtree("runs")
    project.edit("net.pbtxt", "validate_after: 5", "validate_after: 10 save_after: 10")
    project.edit("net.pbtxt", "seed: 3", "seed: 3 polyak_after: 1 polyak_queue_size: 2")
    train(project, steps)
    np.testing.assert_allclose(read(project.newest(".h5polyak"))[EDGES[0]], np.mean(weights, axis=0), rtol=1e-6)


def test_a_network_in_which_only_batch_norm_learns_resumes(project):
    Path("net.pbtxt").write_text(
        'name: "net" seed: 1 checkpoint_dir: "runs" polyak_after: 1 polyak_queue_size: 2 '
        "default_weight_optimizer { epsilon: 0.01 } "
        'layer { name: "input" num_channels: 60 image_size_y: 1 image_size_x: 1 } '
        'layer { name: "output" activation: SOFTMAX batch_normalize: true } '
        'edge { source: "input" dest: "output" edge_type: IDENTITY }'
    )
    project.train("--max-iter", 3)
    assert "Resuming from step 3" in project.train("--max-iter", 5, "--resume")
