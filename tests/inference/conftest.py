import logging

import float16_stand_in
import h5py
import numpy as np
import pytest
from extractions import Extractions
from google.protobuf import text_format

from convnet.formats.pbtxt.network import Network
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import FLOAT16


@pytest.fixture
def half_device(device, device_name, monkeypatch):
    """Returns the name of a device on which `auto` tries float16: a GPU, or the CPU with a stand-in for it."""
    if not device.is_gpu:
        float16_stand_in.install(monkeypatch)
    elif not has_tensor_cores(device, FLOAT16):
        pytest.skip(f"{device} has no tensor cores")
    return device_name


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "convnet")
    return caplog


@pytest.fixture
def save(tmp_path, monkeypatch, rng):
    """Returns `save(model)`, which writes net.pbtxt and net.h5 with random weights, and returns those weights."""
    monkeypatch.chdir(tmp_path)

    def draw(parameter):
        shape = parameter.file_shape
        if parameter.role in ("gamma", "running_variance", "running_deviation"):
            return rng.uniform(0.7, 1.4, shape)
        return rng.standard_normal(shape) * (shape[0] ** -0.5 if parameter.role == "weight" else 0.3)

    def write(model):
        model.pretrained_model = "net.h5"
        for edge in model.edge:
            edge.ClearField("initialization")
        weights = {parameter.name: draw(parameter).astype(np.float32) for parameter in Network(model).parameters}
        (tmp_path / "net.pbtxt").write_text(text_format.MessageToString(model))
        with h5py.File("net.h5", "w") as file:
            file.update(weights)
        return {name: values.astype(float) for name, values in weights.items()}

    return write


@pytest.fixture
def extractions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Extractions(capsys, monkeypatch)
