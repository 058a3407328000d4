"""Exports the cudamat API: everything that `import cudamat` offers."""

import ctypes as ct
import os

import numpy as np

from cudamat.images.descriptions import (
    ConvDesc,
    GetConvDesc,
    GetConvDescTuple,
    GetConvDescTuple3D,
    GetInputSize,
    GetOutputShape,
    GetOutputShape4D,
    GetOutputShape5D,
    GetOutputSize,
    GetWShape,
)
from cudamat.matrix import storage
from cudamat.matrix.array_like.operators import TransposedCUDAMatrix
from cudamat.matrix.capture import capture
from cudamat.matrix.controls import (
    get_texture_limit,
    memory_stats,
    release_memory,
    set_memory_limit,
    set_texture_limit,
    set_tf32,
)
from cudamat.matrix.cudamatrix import CUDAMatrix, empty
from cudamat.matrix.errors import generate_exception
from cudamat.matrix.exchange import from_cuda_array_interface, from_dlpack
from cudamat.matrix.functions import (
    abs,
    ceil,
    correct_preds,
    cos,
    cross_entropy,
    cross_entropy_bernoulli,
    dot,
    exp,
    floor,
    gamma,
    lgamma,
    log,
    log_1_plus_exp,
    mean,
    pow,
    sigmoid,
    sin,
    soft_threshold,
    sqrt,
    sum,
    tanh,
    vdot,
)
from cudamat.matrix.indexing import where
from cudamat.matrix.lstm import (
    lstm_bprop,
    lstm_bprop2,
    lstm_bprop2_init,
    lstm_fprop,
    lstm_fprop2,
    lstm_fprop2_init,
    lstm_outp,
)
from cudamat.matrix.patches import capsulify, correlate, extract_patches, extract_patches_col
from cudamat.matrix.pickling import _blank_matrix as _blank_matrix  # Pickles name it in this module.
from cudamat.matrix.softmax import softmax
from cudamat.matrix.sparse import SparseCUDAMatrix, sparse_dot
from cudamat.matrix.storage import reformat
from cudamat.runtime.devices import get_device, may_use_gpus
from cudamat.runtime.errors import CUDAMatException, DeviceError

__all__ = [
    "MAX_ONES", "CUDAMatException", "CUDAMatrix", "ConvDesc", "GetConvDesc", "GetConvDescTuple", "GetConvDescTuple3D",
    "GetInputSize", "GetOutputShape", "GetOutputShape4D", "GetOutputShape5D", "GetOutputSize", "GetWShape",
    "SparseCUDAMatrix", "TransposedCUDAMatrix", "abs", "capsulify", "capture", "ceil", "check_ones_matrix",
    "correct_preds", "correlate", "cos", "cross_entropy", "cross_entropy_bernoulli", "cublas_init", "cublas_shutdown",
    "cuda_set_device", "cuda_sync_threads", "dot", "empty", "empty_like", "exp", "extract_patches",
    "extract_patches_col", "floor", "from_cuda_array_interface", "from_dlpack", "gamma", "generate_exception",
    "get_last_clib_error", "get_last_cuda_error", "get_texture_limit", "init", "lgamma", "log", "log_1_plus_exp",
    "lstm_bprop", "lstm_bprop2", "lstm_bprop2_init", "lstm_fprop", "lstm_fprop2", "lstm_fprop2_init", "lstm_outp",
    "mean", "memory_stats", "pow", "reformat", "release_memory", "set_memory_limit", "set_texture_limit", "set_tf32",
    "shutdown", "sigmoid", "sin", "soft_threshold", "softmax", "sparse_dot", "sqrt", "sum", "tanh", "vdot", "where",
]  # fmt: skip

MAX_ONES = 1 << 25  # Toronto's fork limits the length of a sum to this. There is no such limit here.

_cudamat = object()  # This stands in for upstream cudamat's C library, which gnumpy probes for kernels of its own.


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
    """Creates `CUDAMatrix.ones`, a column of ones. Nothing else needs this call, or the fork's limit `MAX_ONES`."""
    CUDAMatrix.ones = CUDAMatrix(np.ones((max_ones, 1), np.float32))


def check_ones_matrix(min_size: int) -> None:
    """Grows `CUDAMatrix.ones` to at least `min_size` elements."""
    ones = getattr(CUDAMatrix, "ones", None)
    if not ones or ones.shape[0] < min_size:
        cublas_init(min_size)


def cublas_shutdown() -> None:
    """Drops `CUDAMatrix.ones` and returns unused memory to the system. Other matrices stay usable."""
    CUDAMatrix.ones = 0  # type: ignore[assignment]
    release_memory()


def empty_like(m: CUDAMatrix) -> CUDAMatrix:
    """Returns zeros of the same shape and shape4d."""
    result = empty(m.shape)
    result._shape4d = getattr(m, "shape4d", None)
    return result


def get_last_cuda_error() -> str:
    """Returns the driver's message for the last failed call, which also raised, or "no error"."""
    return DeviceError.last_cuda_error


def get_last_clib_error() -> str:
    """Returns the text of ctypes' `errno`."""
    return os.strerror(ct.get_errno())


init, shutdown = cublas_init, cublas_shutdown
