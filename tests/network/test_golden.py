"""Against the outputs of the original Toronto ConvNet, through its own commands."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from installed import run_script

CASES = """
    avgpool_padded batchnorm_linear batchnorm_relu conv_onetoone conv_rect_unshared conv_stride_pad data_images
    data_normalize_chunks data_sequences data_ten_views fc_activations frozen_no_bias losses maxpool_ragged opt_adagrad
    opt_clip_delay opt_decay_exponential opt_decay_exponential_step opt_decay_inverse_t opt_decay_linear opt_momentum_l2
    opt_nesterov opt_norms opt_rmsprop opt_shared_prior opt_warm_start output_no_derivative polyak pool_rect_global
    reduce_lr rnorm_blocked rnorm_sliding slices subnet tied_data tied_edges two_edges upsample
""".split()  # noqa: SIM905


@pytest.fixture(params=CASES)
def run_in_a_copy(request, shared, device_name, tmp_path, monkeypatch):
    for path in (shared / "golden" / "convnet" / request.param).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)

    def run(tool, *flags):
        command = [f"{tool}_cpu"] if device_name == "cpu" else [tool, "--board=0"]
        assert run_script(*command, *flags) == 0

    return run


def assert_close(ours, golden, name):
    assert np.shape(ours) == np.shape(golden), name
    np.testing.assert_allclose(ours, golden, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=name)


def read_log(path, skipped_column=None):
    lines = path.read_text().splitlines() if path.exists() else []
    return [[float(word) for i, word in enumerate(line.split()) if i != skipped_column] for line in lines]


def test_no_case_is_left_out(shared):
    assert sorted(path.parent.name for path in shared.glob("golden/convnet/*/model.pbtxt")) == CASES


def test_forward(run_in_a_copy):
    run_in_a_copy("extract_representation", "--model=net_golden.pbtxt", "--feature-config=feature_config.pbtxt")
    with h5py.File("features.h5") as ours, h5py.File("expected_features.h5") as golden:
        assert set(ours) == set(golden)
        for name in golden:
            assert ours[name].dtype == np.float32
            assert_close(ours[name][()], golden[name][()], name)


def ask_for_torontos_arithmetic():
    for path in map(Path, ("train_data.pbtxt", "valid_data.pbtxt")):
        path.write_text(f"{path.read_text()}\ndrop_last: true\n")
    for path in Path().glob("*.pbtxt"):
        path.write_text(path.read_text().replace("MAXPOOL", "MAXPOOL first_maximum_only: false"))


def test_training(run_in_a_copy):
    ask_for_torontos_arithmetic()
    run_in_a_copy("train_convnet", "--model=model.pbtxt", "--train=train_data.pbtxt", "--val=valid_data.pbtxt")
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
    assert Path(f"{path}polyak").exists() == Path("net_golden.h5polyak").exists()
    if Path("net_golden.h5polyak").exists():
        with h5py.File(f"{path}polyak") as ours, h5py.File("net_golden.h5polyak") as golden:
            for name in (name for name in golden if name.endswith((":weight", ":bias"))):
                assert_close(ours[name][()], golden[name][()], f"{name} of the Polyak average")
