"""The cudamat API: everything that `import cudamat` offers."""

import numpy as np

from cudamat.matrix import cudamatrix, storage
from cudamat.matrix.cudamatrix import CUDAMatrix, empty
from cudamat.matrix.errors import generate_exception
from cudamat.matrix.functions import (
    abs,
    ceil,
    cos,
    dot,
    exp,
    floor,
    log,
    log_1_plus_exp,
    mean,
    pow,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
    vdot,
)  # fmt: skip
from cudamat.matrix.storage import TransposedCUDAMatrix, reformat
from cudamat.runtime.devices import get_device, may_use_gpus
from cudamat.runtime.errors import CUDAMatException, DeviceError

__all__ = [
    "CUDAMatException", "CUDAMatrix", "TransposedCUDAMatrix", "abs", "ceil", "cos", "cublas_init", "cublas_shutdown",
    "cuda_set_device", "cuda_sync_threads", "dot", "empty", "empty_like", "exp", "floor", "generate_exception", "init",
    "log", "log_1_plus_exp", "mean", "pow", "reformat", "shutdown", "sigmoid", "sin", "sqrt", "sum", "tanh", "vdot",
]  # fmt: skip


def cuda_set_device(dev_id: int) -> None:
    """Chooses the GPU for new matrices. Where cudamat runs on the CPU, that is device 0."""
    try:
        if may_use_gpus() and (dev_id != 0 or get_device().is_gpu):
            storage.use_device(get_device(f"cuda:{dev_id}"))
        elif dev_id != 0:
            raise DeviceError(f"there is no device {dev_id}: cudamat is running on the CPU, which is device 0.")
    except DeviceError as error:
        raise DeviceError(f"CUDA error: {error}") from None


def cuda_sync_threads() -> None:
    """Waits for all queued work."""
    storage.use_device().synchronize()


def cublas_init(max_ones: int = 256 * 1024) -> None:
    """Makes `CUDAMatrix.ones`, a column of ones. Nothing else needs this call."""
    cudamatrix.set_class_attribute("ones", CUDAMatrix(np.ones((max_ones, 1), np.float32)))


def cublas_shutdown() -> None:
    """Drops `CUDAMatrix.ones` and returns unused memory to the system. Other matrices stay usable."""
    cudamatrix.set_class_attribute("ones", 0)
    storage.use_device().pool.release()


def empty_like(m: CUDAMatrix) -> CUDAMatrix:
    """Zeros of the same shape."""
    return empty(m.shape)


init, shutdown = cublas_init, cublas_shutdown
