"""Checks the NVIDIA driver, and each device by a trial: a small matmul and a small training."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import convnet
import cudamat
from convnet.compiler.options import Options
from convnet.diagnosis.findings import Finding, State
from convnet.diagnosis.isolation import isolated
from convnet.formats.pbtxt.builder import Builder
from convnet.support.atomic import replacing_hdf5
from convnet.support.exceptions import ConvnetError
from convnet.training.run import run_training
from convnet.training.settings import TrainingSettings
from cudamat.matrix.storage import use_device
from cudamat.runtime import devices
from cudamat.runtime.errors import CUDAMatException, OldGpuError
from cudamat.runtime.gpu import Gpu

NEEDED_CUDA, NEEDED_DRIVER = 13, 580
PCI_DEVICES, NVIDIA, DISPLAY_CLASS = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
INSTALL_DRIVER = f"install NVIDIA's driver, release {NEEDED_DRIVER} or later"
SAMPLES, CLASSES, CHANNELS, SIDE = 128, 4, 3, 8
MIN_ACCURACY = 0.9
TOLERANCE = 1e-3  # in float32


def check_devices(asked: str | None) -> Iterator[Finding]:
    """Checks the `asked` device, or else all. An unusable GPU fails if it was asked for, or would stop a run."""
    driver, gpus = isolated(_check_driver) if (asked or "").lower() != "cpu" else (None, 0)
    if driver:
        yield driver
    for name in [asked] if asked else ["cpu", *(f"cuda:{index}" for index in range(gpus))]:
        try:
            yield isolated(_check_device, name, bool(asked), CONVNET_MPI="off")  # Under a launcher, each checks alone.
        except ConvnetError as error:
            yield Finding(State.FAILED, name, str(error))


def _check_driver() -> tuple[Finding, int]:
    """Returns the driver's finding, and the number of GPUs that it offers."""
    if not (version := _cuda_version_of_driver()):
        if _has_nvidia_card():
            remedy = f"{INSTALL_DRIVER}; a container must be started with the GPU, as by `docker run --gpus all`"
            return Finding(State.WARNING, "driver", "there is an NVIDIA card, but no driver", remedy), 0
        return Finding(State.ABSENT, "driver", "for an NVIDIA GPU", f"if there is one, {INSTALL_DRIVER}"), 0
    facts = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if not (problem := devices.gpu_problem()):
        return Finding(State.OK, "driver", facts), devices.gpu_count()
    remedy = ""  # In other cases, the problem states the remedy.
    if version // 1000 < NEEDED_CUDA:
        remedy = INSTALL_DRIVER
    elif "offers no GPU" in problem:
        is_chosen = "CUDA_VISIBLE_DEVICES" in os.environ
        remedy = (
            "check CUDA_VISIBLE_DEVICES" if is_chosen else "see what `nvidia-smi` says; a new driver needs a restart"
        )
    return Finding(State.WARNING, "driver", f"{facts}, but {problem.removesuffix('.')}", remedy), 0


def _check_device(name: str, is_asked: bool) -> Finding:
    try:
        device = devices.get_device(name)
    except OldGpuError as error:
        return Finding(State.FAILED if is_asked else State.WARNING, name, str(error))
    facts = f"{device.free_bytes() / 2**30:,.1f} GiB free"
    if isinstance(device, Gpu):
        facts = f"{device.chip.name}, compute capability {device.chip.capability / 10}, {facts}"
    run_trial(name)
    return Finding(State.OK, name, f"{facts}; it multiplies matrices, trains a small network, and runs it")


def _cuda_version_of_driver() -> int:
    """Returns 13000 for CUDA 13.0, and 0 without a driver. It needs none of the extras."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL(devices.DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _has_nvidia_card() -> bool:
    try:
        cards = [card for card in PCI_DEVICES.iterdir() if (card / "class").read_text().startswith(DISPLAY_CLASS)]
        return any((card / "vendor").read_text().strip() == NVIDIA for card in cards)
    except OSError:
        return False


def run_trial(device: str) -> None:
    """Tests the device, and raises an error that says what went wrong. It changes the device of new matrices."""
    a, b = np.random.default_rng(0).standard_normal((2, 48, 48))
    use_device(devices.get_device(device))
    product = cudamat.dot(cudamat.CUDAMatrix(a), cudamat.CUDAMatrix(b)).add(1).asarray()
    _compare(product, a @ b + 1, "a matrix multiplication differs from NumPy's")

    images, labels = _easy_task()
    with tempfile.TemporaryDirectory() as folder:
        _train(model := _write_model(Path(folder), images, labels), device)
        own, cpus = (convnet.load(model, folder, name, "float32").predict(images) for name in (device, "cpu"))
    _compare(own, cpus, "a network's results differ from the CPU's")
    if (accuracy := np.mean(own.argmax(axis=1) == labels)) < MIN_ACCURACY:
        raise ConvnetError(f"a small network did not learn: it gets {accuracy:.0%} of an easy task right.")


def _easy_task() -> tuple[np.ndarray, np.ndarray]:
    rng, labels = np.random.default_rng(0), np.arange(SAMPLES) % CLASSES
    patterns = rng.standard_normal((CLASSES, CHANNELS, SIDE, SIDE), np.float32)
    return patterns[labels] + 0.5 * rng.standard_normal((SAMPLES, CHANNELS, SIDE, SIDE), np.float32), labels


def _write_model(folder: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    with replacing_hdf5(data := folder / "data.h5") as file:
        file.update({"input": images, "output": labels})
    streams = [{"layer_name": name, "dataset_name": name, "file_pattern": str(data)} for name in ("input", "output")]
    net = Builder(
        "trial",
        precision="BFLOAT16",
        max_iter=60,
        checkpoint_dir=str(folder),
        optimizer={"epsilon": 0.02, "final_momentum": 0.9},
        train_dataset={"data_config": streams, "batch_size": 32},
    )
    x = net.conv("conv", net.input("input", CHANNELS, SIDE, SIDE), 32, 3, batch_normalize=True, activation="relu")
    net.fc("output", net.max_pool("pool", x, 2), CLASSES, activation="softmax")
    net.write(path := folder / "trial.pbtxt")
    return path


def _train(model: Path, device: str) -> None:
    try:
        result = run_training(TrainingSettings(model, device=device, options=Options(deterministic=True)))
    except (ConvnetError, CUDAMatException, MemoryError, OSError) as error:
        raise ConvnetError(f"training failed: {error}") from None
    if not result.is_finished:
        raise ConvnetError("training was stopped by a signal")


def _compare(actual: np.ndarray, expected: np.ndarray, complaint: str) -> None:
    if not (error := np.abs(actual - expected).max()) <= TOLERANCE:
        raise ConvnetError(f"{complaint} by {error:.2g}; try another device, and report this output.")
