"""Tests Toronto ConvNet's Python API."""

import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
from installed import ROOT
from project import read
from test_features import expected_features

import convnet
from convnet.toronto import python_class
from cudamat import gpu_lock2
from cudamat.matrix import storage


def test_states_follow_the_weights_the_normalizer_and_the_batch(project, device):
    storage.use_device(device)
    project.train("--max-iter", 2)
    early = project.newest()
    project.train()
    project.store(pixel_mean=[[0.5, -1]], pixel_std=[[2, 3]])
    net = convnet.ConvNet("net.pbtxt")
    assert net.GetLayerNames() == ["input", "conv", "pool", "output"]
    assert [net.GetNumDims(name) for name in net.GetLayerNames()] == [60, 48, 24, 3]
    net.SetNormalizer("data.h5", 6, 5)
    net.SetBatchSize(128)
    normalized = (project.images - np.repeat([0.5, -1], 30)) / np.repeat([2, 3], 30)
    for path, count, names in ((early, 43, ["output"]), (project.newest(), 5, ["output", "input", "pool"])):
        net.Load(path)
        assert net.Fprop(project.images[:count].reshape(count, 2, 6, 5)) is None
        expected = expected_features(normalized, read(path)) | {"input": normalized}
        for name in names:
            net.GetState(name)[:] = np.nan  # The array is the caller's own.
            np.testing.assert_allclose(net.GetState(name), expected[name][:count], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", ["slices", "subnet", "upsample", "rnorm_blocked", "avgpool_padded"])
def test_it_has_torontos_states_beyond_the_edges_that_its_class_knew(shared, device, case):
    storage.use_device(device)
    folder = shared / "golden" / "convnet" / case
    net = convnet.ConvNet(folder / "net_golden.pbtxt")
    with h5py.File(folder / "data.h5") as data:
        net.Fprop(data["valid_input"])
    for name, values in read(folder / "expected_features.h5").items():
        assert (net.GetState(name).shape, net.GetState(name).dtype) == (values.shape, values.dtype)
        np.testing.assert_allclose(net.GetState(name), values, rtol=1e-4, atol=1e-5)


def test_frames_are_normalized_alike(project, device, rng):
    storage.use_device(device)
    project.edit("net.pbtxt", "image_size_x: 5", "image_size_x: 5 image_size_t: 3")
    project.store(pixel_mean=[0.5, -1], pixel_std=[2, 0])
    net, clips = convnet.ConvNet("net.pbtxt", random_weights=True), rng.standard_normal((2, 3, 2, 30))
    net.SetNormalizer("data.h5", 6, 5)
    net.Fprop(clips)
    np.testing.assert_allclose(net.GetState("input"), ((clips - [[0.5], [-1]]) / [[2], [1]]).reshape(2, -1), atol=1e-6)
    assert net.GetState("conv").shape == (2, 3 * 48)


def test_it_never_runs_random_or_mismatched_weights_unasked(project, cpu):
    storage.use_device(cpu)
    with pytest.raises(convnet.ConvnetError, match="random_weights=True"):
        convnet.ConvNet("net.pbtxt").Fprop(project.images)
    project.train("--max-iter", 2)
    net = convnet.ConvNet("net.pbtxt")
    net.Fprop(project.images)
    expected = expected_features(project.images, read(project.newest()))
    np.testing.assert_allclose(net.GetState("output"), expected["output"], atol=1e-5)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "LOGISTIC")
    with pytest.raises(convnet.ConvnetError, match="activation is LOGISTIC, but was RECTIFIED_LINEAR"):
        convnet.ConvNet("net.pbtxt").Load(project.newest())


def test_mistakes(project, cpu):
    storage.use_device(cpu)
    project.store(pixel_mean=[0, 0, 0], pixel_std=[1, 1, 1])
    net = convnet.ConvNet("net.pbtxt", random_weights=True)
    for message, mistake in {
        "call Fprop first": lambda: net.GetState("pool"),
        "Did you mean 'pool'": lambda: net.GetNumDims("pol"),
        "has 3 means": lambda: net.SetNormalizer("data.h5", 6, 5),
        "no dataset 'input:conv:weight'": lambda: net.Load("data.h5"),
        r"shape \(60,\)": lambda: net.Fprop(project.images[0]),
        "sample 1 ": lambda: net.Fprop([[0] * 60, [np.nan] * 60]),
        "array of numbers": lambda: net.Fprop("photo.jpg"),
    }.items():
        with pytest.raises(convnet.ConvnetError, match=message):
            mistake()


def test_boards_are_locked_and_the_cpu_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock2, "LOCK_FOLDER", tmp_path)
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    assert [convnet.LockGPU(), convnet.LockGPU(), *tmp_path.iterdir()] == [0, 0]
    for module in (gpu_lock2, python_class):
        monkeypatch.setattr(module, "gpu_count", lambda: 2)
    monkeypatch.setattr(python_class, "cuda_set_device", (chosen := []).append)
    monkeypatch.setattr(gpu_lock2, "obtain_lock_id", gpu_lock2.obtain_lock_id_to_hog)  # It starts no watcher.
    assert [gpu_lock2.obtain_lock_id_to_hog(), convnet.LockGPU(), *chosen] == [0, 1, 1]
    with pytest.raises(convnet.ConvnetError, match="every GPU is locked"):
        convnet.LockGPU(1)
    for board in (0, 1):
        convnet.FreeGPU(board)
    assert [path.name for path in tmp_path.iterdir()] == ["gpu_lock_0"]


def test_perf_stats_stacks_the_logs_of_a_resumed_run(project):
    perf_stats = runpy.run_path(str(ROOT / "perf_stats.py"))
    project.train("--max-iter", 10)
    first = project.newest("_train.log")
    project.train("--resume")
    stamp = project.newest().stem.removeprefix("net_")
    expected = np.vstack([np.loadtxt(first), np.loadtxt(project.newest("_train.log"))])
    with open(first, "a") as log:
        log.write("15 0.0")
    np.testing.assert_array_equal(perf_stats["ReadTrainLog"]("runs/net", stamp), expected)
    assert perf_stats["ReadValLog"]("runs/net", stamp)[:, 0].tolist() == [5, 10, 15, 20]
    for path in Path("runs").glob("*_valid.log"):
        path.unlink()
    assert perf_stats["ReadValLog"]("runs/net", stamp).shape == (0, 2)
    first.write_text("5 0.1 0.2 0.3\n")
    with pytest.raises(convnet.ConvnetError, match="different outputs"):
        perf_stats["ReadTrainLog"]("runs/net", stamp)
