"""Shares memory with NumPy, PyTorch, CuPy and others, through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import storage
from cudamat.matrix.operands import buffer_of, run
from cudamat.runtime import dlpack
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer, Device, Memory
from cudamat.runtime.work import refuse_while_recording

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

DEFAULT_STREAM, NO_STREAM = 1, -1  # Both protocols use these numbers.
HOST = dlpack.CPU, 0


def to_numpy(x: CUDAMatrix, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Returns a new array, and leaves `numpy_array` unchanged."""
    if copy is False:
        raise ValueError("np.asarray copies a CUDAMatrix. On the CPU, np.from_dlpack shares its memory.")
    buffer = buffer_of(x)
    refuse_while_recording(buffer.device, "read a matrix")
    return np.asarray(buffer.download().reshape(x.shape, order="F"), dtype)


def dlpack_device(x: CUDAMatrix) -> tuple[int, int]:
    device: Any = buffer_of(x).device
    return (dlpack.CUDA, device.index) if device.is_gpu else HOST


def to_dlpack(
    x: CUDAMatrix,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """Returns a DLPack capsule. The consumer's `stream` waits for the work that is queued so far."""
    versioned, home = max_version is not None and max_version[0] >= 1, dlpack_device(x)
    if dl_device is not None and tuple(dl_device) != home:
        if tuple(dl_device) != HOST or copy is False:
            raise BufferError(f"A matrix on {buffer_of(x).device} can be shared only there, or copied to the CPU.")
        array = to_numpy(x)
        return dlpack.capsule_for(array.ctypes.data, x.shape, HOST, array, versioned, True)
    buffer = _lend(x.copy() if copy else x)
    device: Any = buffer.device
    if device.is_gpu and stream not in (NO_STREAM, device.stream):
        device.order(device.stream, stream or DEFAULT_STREAM)
    return dlpack.capsule_for(buffer.address, x.shape, home, buffer, versioned, bool(copy))


def cuda_array_interface(x: CUDAMatrix) -> dict[str, Any]:
    """Returns the interface after waiting for the queued work, because PyTorch would ignore a stream named in it."""
    if x._buffer is None or not x._buffer.device.is_gpu:
        raise AttributeError("Only a matrix on a GPU has a __cuda_array_interface__.")
    buffer = x._lent = _lend(x)
    buffer.device.synchronize()
    data = buffer.address if buffer.nbytes else 0, False
    strides = 4, 4 * x.shape[0]
    return {"version": 3, "shape": x.shape, "strides": strides, "typestr": "<f4", "data": data, "stream": None}


def _lend(x: CUDAMatrix) -> Buffer:
    buffer = buffer_of(x)
    refuse_while_recording(buffer.device, "share a matrix")
    buffer.lend()
    return buffer


def from_dlpack(array: Any, copy: bool = False) -> CUDAMatrix:
    """Returns a matrix that shares a Fortran-order float32 array, such as the `.T` of a contiguous tensor.

    A 1-D array becomes a column. With `copy`, the matrix gets its own memory, and the array may have any order.
    """
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"from_dlpack takes an array that supports DLPack, not {type(array).__name__}.")
    kind, index = array.__dlpack_device__()
    if kind in (dlpack.CUDA, dlpack.MANAGED):
        device = get_device(f"cuda:{index}")
    elif kind in (dlpack.CPU, dlpack.PINNED):
        device = get_device("cpu")
        if storage.use_device().is_gpu and not copy:
            raise BufferError("This array is on the CPU, and matrices are on a GPU: pass copy=True.")
    else:
        raise BufferError(f"cudamat cannot use memory of DLPack's device type {int(kind)}.")
    refuse_while_recording(device, "take in an array")
    stream = device.stream if device.is_gpu else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The producer predates DLPack 1.
        capsule = array.__dlpack__(stream=stream)
    tensor = dlpack.Import(capsule)
    _check(tensor.is_float32, tensor.is_read_only, copy)
    # CuPy divides a negative stride in bytes as if it were unsigned.
    strides = tensor.strides and tuple((stride + 2**61) % 2**62 - 2**61 for stride in tensor.strides)
    matrix = _adopt(device, tensor.address, tensor.shape, strides, tensor, copy)
    return matrix if device.is_gpu or not storage.use_device().is_gpu else _uploaded(matrix)


def from_cuda_array_interface(array: Any, copy: bool = False) -> CUDAMatrix:
    """Works like `from_dlpack`, for an array that offers only `__cuda_array_interface__`."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"{type(array).__name__} has no __cuda_array_interface__.")
    (address, is_read_only), strides = interface["data"], interface.get("strides")
    is_plain = interface["typestr"] == "<f4" and interface.get("mask") is None and not any(s % 4 for s in strides or ())
    _check(is_plain, is_read_only, copy)
    gpu: Any = storage.use_device() if storage.use_device().is_gpu else get_device("cuda")
    if address:
        gpu = get_device(f"cuda:{gpu.index_of_owner(address)}")
    refuse_while_recording(gpu, "take in an array")
    if interface.get("stream"):
        gpu.order(interface["stream"], gpu.stream)
    elif interface["version"] < 3:  # Older versions cannot name the stream that writes the array.
        gpu.synchronize_all_streams()
    return _adopt(gpu, address, tuple(interface["shape"]), strides and tuple(s // 4 for s in strides), array, copy)


def _check(is_float32: bool, is_read_only: bool, copy: bool) -> None:
    if not is_float32:
        raise BufferError("A CUDAMatrix holds float32: convert the array first.")
    if is_read_only and not copy:
        raise BufferError("This array is read-only, and a CUDAMatrix is not: pass copy=True.")


def _adopt(
    device: Device, address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, owner: object, copy: bool
) -> CUDAMatrix:
    """Returns a matrix on another library's memory, or a copy of it. `strides` are in elements."""
    if len(shape) > 2 or address % 4:
        raise BufferError(f"A CUDAMatrix needs at most two axes of aligned floats, and this has shape {shape}.")
    rows, columns = (*shape, 1, 1)[:2]
    down, across = (*strides, 0)[:2] if strides else (columns, 1)
    if not rows * columns:
        return storage.matrix_on(device.empty((0,), FLOAT32), (rows, columns))
    if not copy and ((rows > 1 and down != 1) or (columns > 1 and across != rows)):
        raise BufferError(
            "A CUDAMatrix is column-major, and this array is not. Pass its .T to share the transpose of an array in C "
            "order, or pass copy=True."
        )
    reaches = (rows - 1) * down, (columns - 1) * across
    before, length = -sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches))
    memory = Memory(device.pool, 4 * length)
    memory.borrow(address - 4 * before, _Loan(device, address - 4 * before, owner))
    buffer = Buffer(device, (length,), FLOAT32, memory=memory)
    if copy:
        source, buffer = buffer, device.empty((math.prod(shape),), FLOAT32)
        run("gather_strided", (rows, columns), source, buffer, (before, down, across), None, None)
    return storage.matrix_on(buffer, (rows, columns))


def _uploaded(matrix: CUDAMatrix) -> CUDAMatrix:
    return storage.matrix_on(storage.use_device().array(buffer_of(matrix).download(), FLOAT32), matrix.shape)


class _Loan:
    """Keeps another library's array alive until our queued work is done, since that library may then reuse it."""

    def __init__(self, device: Device, address: int, owner: object) -> None:
        weakref.finalize(self, _end_loan, device, address, owner).atexit = False


def _end_loan(device: Any, address: int, owner: object) -> None:
    device.synchronize()
    if device.is_gpu:
        device.textures.forget(address)
