"""Runs one test body on both back ends: tests take `device` or `engine`, and the GPU's cases skip without a GPU."""

import functools
from pathlib import Path

import numpy as np
import pytest
from engines import ENGINES, Engine

from cudamat.cpu import loops, threads
from cudamat.runtime import cudnn
from cudamat.runtime.devices import get_device
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import Tier

TESTS = Path(__file__).resolve().parent
# These files and folders mostly start processes or train for more than a few steps.
SLOW_PATHS = (
    "everyday/test_fine_tuning_benchmark.py",
    "everyday/test_train_tasks.py",
    "importers/test_onnx_wheel.py",
    "matrix/test_large.py",
    "network/test_character_model.py",
    "network/test_checkpoint_fuzz.py",
    "network/test_full_disk.py",
    "network/test_recipes.py",
    "network/test_report_in_browser.py",
    "network/test_signals.py",
    "network/test_survival.py",
    "network/test_toronto_examples.py",
    "package/test_doctor.py",
    "package/test_init.py",
    "parallel",
    "photos/test_photo_benchmarks.py",
    "photos/test_photo_decoders.py",
    "photos/test_photo_training.py",
    "runtime/test_cache.py",
    "runtime/test_devices.py",
    "test_benchmarks.py",
    "test_config_fuzz.py",
    "test_cpu_inference_benchmark.py",
    "test_examples.py",
    "test_gpu_lock.py",
)


def pytest_configure(config):
    for path in SLOW_PATHS:
        if not (TESTS / path).exists():
            config.issue_config_time_warning(UserWarning(f"SLOW_PATHS lists {path}, which does not exist"), 2)


def pytest_addoption(parser):
    parser.addoption(
        "--exact-memory",
        action="store_true",
        help="give each GPU buffer an allocation of its own exact size, so that compute-sanitizer sees any overrun",
    )


@pytest.hookimpl(tryfirst=True)  # `-m` selects in this hook too.
def pytest_collection_modifyitems(items):
    """Applies the markers that pyproject.toml registers. The `device` fixture marks its own GPU parameter."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        gpu_engines = [value for value in parameters if isinstance(value, Engine) and value.device == "cuda"]
        if gpu_engines or "gpu" in item.fixturenames:
            item.add_marker("gpu")
        if any(engine.is_cudnn for engine in gpu_engines) or "cudnn_gpu" in item.fixturenames:
            item.add_marker("cudnn")
        starts_processes = not {"subprocess", "multiprocessing"}.isdisjoint(item.function.__code__.co_names)
        if starts_processes or any(item.path.is_relative_to(TESTS / path) for path in SLOW_PATHS):
            item.add_marker("slow")


@functools.cache
def _open(name):
    try:
        return get_device(name)
    except DeviceError as error:
        return error


def _device(name, request):
    assert name == "cpu" or request.node.get_closest_marker("gpu"), "this test uses a GPU, but `-m gpu` would miss it"
    device = _open(name)
    if isinstance(device, DeviceError):
        pytest.skip(f"needs a GPU. {device}")
    device.pool.exact = device.is_gpu and request.config.getoption("--exact-memory")
    return device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return _device(request.param, request)


@pytest.fixture
def device_name(device):
    return "cuda" if device.is_gpu else "cpu"


@pytest.fixture
def cpu():
    return get_device("cpu")


@pytest.fixture(params=[16, 8, 4, 1], ids=["avx512", "avx2", "portable", "scalar"])
def instruction_set(request):
    try:
        if not loops.limit_vector_lanes(request.param):
            pytest.skip(f"this processor has no vectors of {request.param} floats")
        yield
    finally:
        loops.limit_vector_lanes(16)


@pytest.fixture
def set_thread_count():
    yield loops.set_thread_count
    loops.set_thread_count(threads.usable_cores())


@pytest.fixture
def gpu(request):
    return _device("cuda", request)


@pytest.fixture
def cudnn_gpu(gpu):
    if gpu.is_emulated:
        pytest.skip("cuDNN cannot be emulated: it runs the real GPU's kernels")
    if not cudnn.is_installed():
        pytest.skip("needs cuDNN: the cudnn extra")
    return gpu


@pytest.fixture
def simulated(monkeypatch, tmp_path):
    """Returns an A100 simulated in NumPy, with a stand-in for cuDNN and its own kernel cache."""
    pytest.importorskip("cuda.bindings", reason="needs the extra `nvrtc`, which `test` includes")
    from simulated_gpu import simulated_gpu

    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path / "cache"))
    return simulated_gpu(monkeypatch)


@pytest.fixture(params=ENGINES, ids=str)
def engine(request, monkeypatch):
    """Returns a device and a dtype and, on a GPU, forces an instruction tier or cuDNN."""
    if request.param.is_cudnn:
        fixture = "simulated" if request.param.device == "simulated" else "cudnn_gpu"
        return request.param._replace(device=request.getfixturevalue(fixture))
    device = _device(request.param.device, request)
    if device.is_gpu:
        if Tier(request.param.tier) not in device.chip.tiers:
            pytest.skip(f"{device} has no {request.param.tier} instructions")
        if request.param.tier != "fma" and request.param.dtype not in device.chip.tensor_core_dtypes:
            pytest.skip(f"the tensor cores of {device} do not take {request.param.dtype}")
        monkeypatch.setattr(device, "forced_tier", Tier(request.param.tier))
    return request.param._replace(device=device)


@pytest.fixture
def rng():
    return np.random.default_rng(20240229)


@pytest.fixture
def shared():
    folder = TESTS.parents[1] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("needs Toronto ConvNet's outputs in ../shared/golden")
    return folder
