"""All-reduces buffers across the GPUs of several processes with NCCL, as launches in a graph."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from cudamat.runtime import libraries
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch, LibraryLaunch
from cudamat.runtime.memory import Buffer

NCCL_FLOAT32, NCCL_AVERAGE = 7, 4
# With these settings, capturing a call neither connects to the other ranks nor waits for them.
SETTINGS = {"NCCL_RUNTIME_CONNECT": "0", "NCCL_GRAPH_REGISTER": "0"}


class Identity(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result type, and then the argument types.
    "ncclGetUniqueId": (c_int, c_void_p),
    "ncclCommInitRank": (c_int, c_void_p, c_int, Identity, c_int),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclAllReduce": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclGetErrorString": (c_char_p, c_int),
}


@functools.cache
def library() -> ctypes.CDLL:
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        nccl = ctypes.CDLL(path) if (path := libraries.path_of("nccl")) else None
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"NCCL cannot be loaded: {error}") from None
    if not nccl:
        raise DeviceError(f"NCCL is missing: {how_to_install('nccl')}.")
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(nccl, name).restype, getattr(nccl, name).argtypes = result, arguments
    return nccl


def new_identity() -> bytes:
    """Returns a new NCCL unique id. One rank creates it, and all ranks join with it."""
    _call("ncclGetUniqueId", ctypes.byref(identity := Identity()))
    return bytes(identity)


class Communicator:
    """Holds an NCCL communicator. Creating one is a collective operation of all `count` ranks.

    It is never destroyed, since NCCL would wait for the graphs that use it.
    """

    def __init__(self, gpu: CudaGpu, identity: bytes, index: int, count: int) -> None:
        self._handle = c_void_p()
        # Each launch declares that it writes this buffer, so that all ranks run their collectives in one order.
        self._order_token = gpu.zeros((1,), FLOAT32)
        gpu.pool.release()  # NCCL allocates its own memory.
        with gpu.context:
            _call("ncclCommInitRank", ctypes.byref(self._handle), count, Identity.from_buffer_copy(identity), index)

    def average(self, buffers: Sequence[Buffer]) -> tuple[list[Launch], list[Launch]]:
        """Returns a launch that averages float32 buffers in place across the ranks, and an empty list of follow-ups."""
        launch = LibraryLaunch(self._queue, buffers, [*buffers, self._order_token])
        launch.is_high_priority = True
        return [launch], []

    def _queue(self, stream: int, *buffers: Buffer) -> None:
        _call("ncclGroupStart")
        try:
            for buffer in buffers:
                address = buffer.address
                _call(
                    "ncclAllReduce", address, address, buffer.length, NCCL_FLOAT32, NCCL_AVERAGE, self._handle, stream
                )
        finally:
            _call("ncclGroupEnd")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise DeviceError(
            f"NCCL error: {library().ncclGetErrorString(status).decode()} (code {status}, in {function}). "
            "NCCL_DEBUG=INFO tells more, and CONVNET_NCCL=off does without it."
        )
