"""Runs a small matmul and a small training on a device, and checks their results."""

import tempfile
from pathlib import Path

import numpy as np

import convnet
import cudamat
from convnet.compiler.options import Options
from convnet.formats.pbtxt.builder import Builder
from convnet.support.atomic import replacing_hdf5
from convnet.support.exceptions import ConvnetError
from convnet.training.run import run_training
from convnet.training.settings import TrainingSettings
from cudamat.matrix.storage import use_device
from cudamat.ops import conv
from cudamat.ops.conv_engines import Engine
from cudamat.ops.images import Window
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import CUDAMatException
from cudamat.runtime.memory import Device
from cudamat.runtime.program import Program

SAMPLES, CLASSES, CHANNELS, SIDE = 128, 4, 3, 8
MIN_ACCURACY = 0.9
TOLERANCE = 1e-3  # in float32


def run_trial(device: str) -> None:
    """Tests the device, and raises an error that says what went wrong. It changes the device of new matrices."""
    a, b = np.random.default_rng(0).standard_normal((2, 48, 48))
    use_device(get_device(device))
    product = cudamat.dot(cudamat.CUDAMatrix(a), cudamat.CUDAMatrix(b)).add(1).asarray()
    _compare(product, a @ b + 1, "a matrix multiplication differs from NumPy's")

    images, labels = _easy_task()
    with tempfile.TemporaryDirectory() as folder:
        _train(model := _write_model(Path(folder), images, labels), device)
        own, cpus = (convnet.load(model, folder, name, "float32").predict(images) for name in (device, "cpu"))
    _compare(own, cpus, "a network's results differ from the CPU's")
    if (accuracy := np.mean(own.argmax(axis=1) == labels)) < MIN_ACCURACY:
        raise ConvnetError(f"a small network did not learn: it gets {accuracy:.0%} of an easy task right.")


def run_cudnn_trial(gpu: Device) -> None:
    """Runs each pass of a 1x1 convolution with cuDNN, and raises an error unless all agree with NumPy."""
    rng, window = np.random.default_rng(0), Window((1, 1))
    (a, b), c = rng.standard_normal((2, 2 * SIDE * SIDE, 16)), rng.standard_normal((16, 16))
    x, dy = (gpu.array(values.reshape(2, SIDE, SIDE, 16), FLOAT32) for values in (a, b))
    filters = gpu.array(c.reshape(16, 1, 1, 16), FLOAT32)
    y, dx, dw = (gpu.zeros(like.shape, FLOAT32) for like in (dy, x, filters))
    launches = [
        *conv.forward(x, filters, y, window, engine=Engine.CUDNN),
        *conv.input_gradient(dy, filters, dx, window, engine=Engine.CUDNN),
        *conv.weight_gradient(x, dy, dw, window, engine=Engine.CUDNN),
    ]
    program = Program(launches)
    program()
    for result, expected in ((y, a @ c.T), (dx, b @ c), (dw, b.T @ a)):
        _compare(result.download().reshape(expected.shape), expected, "its convolution differs from NumPy's")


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
