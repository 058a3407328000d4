"""Against the outputs of the original Toronto ConvNet, through the command line."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from convnet.cli import main

CASES = """
    avgpool_padded conv_onetoone conv_rect_unshared conv_stride_pad fc_activations frozen_no_bias losses maxpool_ragged
    opt_adagrad opt_clip_delay opt_decay_exponential opt_decay_exponential_step opt_decay_inverse_t opt_decay_linear
    opt_momentum_l2 opt_nesterov opt_norms opt_rmsprop opt_warm_start output_no_derivative pool_rect_global reduce_lr
    rnorm_blocked rnorm_sliding tied_data two_edges batchnorm_linear batchnorm_relu slices
""".split()  # noqa: SIM905
REFUSED = {
    "data_images": "IMAGE_RAW",
    "data_normalize_chunks": "TXT",
    "data_sequences": "image_size_t",
    "opt_shared_prior": "shared_prior",
    "polyak": "polyak_after",
    "subnet": "subnet",
    "tied_edges": "tied_to",
    "upsample": "UPSAMPLE",
}
TRAIN = ["train", "model.pbtxt", "train_data.pbtxt", "valid_data.pbtxt"]


@pytest.fixture(autouse=True)
def inside_a_copy(shared, case, tmp_path, monkeypatch):
    for path in (shared / "golden" / "convnet" / case).iterdir():
        if path.is_file():
            shutil.copyfile(path, tmp_path / path.name)
    monkeypatch.chdir(tmp_path)


def assert_close(ours, golden, name):
    assert np.shape(ours) == np.shape(golden), name
    np.testing.assert_allclose(ours, golden, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=name)


def read_log(path, skipped_column=None):
    lines = path.read_text().splitlines() if path.exists() else []
    return [[float(word) for i, word in enumerate(line.split()) if i != skipped_column] for line in lines]


@pytest.mark.parametrize("case", [*CASES, "data_normalize_chunks"])
def test_forward(device_name, case):
    assert (
        main(["extract", "net_golden.pbtxt", "--feature-config", "feature_config.pbtxt", "--device", device_name]) == 0
    )
    with h5py.File("features.h5") as ours, h5py.File("expected_features.h5") as golden:
        assert set(ours) == set(golden)
        for name in golden:
            assert_close(ours[name][()], golden[name][()], name)


@pytest.mark.parametrize("case", [*CASES, "data_ten_views"])
def test_training(device_name, case):
    assert main([*TRAIN, "--device", device_name]) == 0
    (path,) = Path().glob("net_2*.h5")
    with h5py.File(path) as ours, h5py.File("net_golden.h5") as golden:
        unsaved = ("__", ":gamma", ":beta", ":running_")  # the original loses its batch norm
        assert {name for name in ours if not any(part in name for part in unsaved)} == set(golden)
        for name in golden:
            if not name.endswith(("_adagrad_history", "_rms_history")):  # the original saves the wrong array there
                assert_close(ours[name][()], golden[name][()], name)
        for name, value in golden.attrs.items():
            assert np.array_equal(ours.attrs[name], value), name
    for ending, seconds_column in (("_train.log", 1), ("_valid.log", None)):
        logs = (read_log(Path(prefix + ending), seconds_column) for prefix in (path.stem, "net_golden"))
        assert_close(*logs, ending)


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_built_is_refused_by_name(case, capsys):
    assert main([*TRAIN, "--device", "cpu"]) == 1
    error = capsys.readouterr().err
    assert REFUSED[case] in error
    assert "not supported yet" in error
