"""One test body serves both back ends: tests take `device` or `engine`, and the GPU's cases skip without one."""

import functools
from pathlib import Path

import numpy as np
import pytest
from engines import ENGINES

from cudamat.runtime import cudnn
from cudamat.runtime.devices import get_device
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import Tier


def pytest_addoption(parser):
    parser.addoption(
        "--exact-memory",
        action="store_true",
        help="give each GPU buffer an allocation of its own exact size, so that compute-sanitizer sees any overrun",
    )


@functools.cache
def _open(name):
    try:
        return get_device(name)
    except DeviceError as error:
        return error


def _device(name, config):
    device = _open(name)
    if isinstance(device, DeviceError):
        pytest.skip(f"needs a GPU. {device}")
    device.pool.exact = device.is_gpu and config.getoption("--exact-memory")
    return device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return _device(request.param, request.config)


@pytest.fixture
def device_name(device):
    return "cuda" if device.is_gpu else "cpu"


@pytest.fixture
def cpu():
    return get_device("cpu")


@pytest.fixture
def gpu(request):
    return _device("cuda", request.config)


@pytest.fixture
def cudnn_gpu(gpu):
    if not cudnn.is_installed():
        pytest.skip("needs cuDNN: the cudnn extra")
    return gpu


@pytest.fixture
def simulated(monkeypatch, tmp_path):
    """An A100 in NumPy, with a stand-in for cuDNN, and a cache of its own."""
    pytest.importorskip("cuda.bindings", reason="needs the extra `nvrtc`, which `test` includes")
    from simulated_gpu import simulated_gpu

    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path / "cache"))
    return simulated_gpu(monkeypatch)


@pytest.fixture(params=ENGINES, ids=str)
def engine(request, monkeypatch):
    """A device, an element type and, on a GPU, a forced tier or cuDNN."""
    if request.param.is_cudnn:
        fixture = "simulated" if request.param.device == "simulated" else "cudnn_gpu"
        return request.param._replace(device=request.getfixturevalue(fixture))
    device = _device(request.param.device, request.config)
    if device.is_gpu:
        if Tier(request.param.tier) not in device.chip.tiers:
            pytest.skip(f"{device} has no {request.param.tier} instructions")
        monkeypatch.setattr(device, "forced_tier", Tier(request.param.tier))
    return request.param._replace(device=device)


@pytest.fixture
def rng():
    return np.random.default_rng(20240229)


@pytest.fixture
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("needs the original's outputs in ../shared/golden")
    return folder
