"""Loads cuDNN on first use, and wraps the descriptors of its graph API. Needs no GPU."""

import ctypes
import functools
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from cudamat.runtime import libraries
from cudamat.runtime.cudnn_names import ATTRIBUTES, PREFIXES, Kind, Type
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.extras import how_to_install

FILE_NAME = "libcudnn.so.9"
# cuDNN loads these on demand, and ends the process if one is missing.
PARTS = tuple(
    f"libcudnn_{name}.so.9" for name in ("graph", "heuristic", "engines_precompiled", "engines_runtime_compiled")
)
OLDEST_VERSION = 90100
MESSAGE_BYTES = 512
SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result type, and then the argument types.
    "cudnnGetVersion": (c_size_t,),
    "cudnnGetCudartVersion": (c_size_t,),
    "cudnnGetErrorString": (ctypes.c_char_p, c_int),
    "cudnnGetLastErrorString": (None, c_void_p, c_size_t),
    "cudnnCreate": (c_int, c_void_p),
    "cudnnSetStream": (c_int, c_void_p, c_void_p),
    "cudnnBackendCreateDescriptor": (c_int, c_int, c_void_p),
    "cudnnBackendDestroyDescriptor": (c_int, c_void_p),
    "cudnnBackendSetAttribute": (c_int, c_void_p, c_int, c_int, c_int64, c_void_p),
    "cudnnBackendGetAttribute": (c_int, c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p),
    "cudnnBackendFinalize": (c_int, c_void_p),
    "cudnnBackendExecute": (c_int, c_void_p, c_void_p, c_void_p),
}


class CudnnError(DeviceError):
    """Reports that cuDNN is missing, or that one of its calls failed."""


def wheel_folder() -> Path | None:
    """Returns the folder of NVIDIA's cuDNN wheel, if any. Only recent versions of cuda-pathfinder can find it."""
    path = libraries.wheel_file(f"cudnn/lib/{FILE_NAME}")
    return path.parents[1] if path else None


@functools.cache
def _open() -> tuple[Any, str]:
    """Returns the wheel's library, or else the system's, or None. If it cannot run, it also returns the reason."""
    folder = wheel_folder()
    main, *parts = (str(folder / "lib" / name) if folder else name for name in (FILE_NAME, *PARTS))
    try:
        loaded = ctypes.CDLL(main)
    except OSError as error:
        return None, f"cuDNN cannot be loaded ({error})" if folder else ""
    try:
        for part in parts:
            ctypes.CDLL(part)
        for name, (result, *arguments) in SIGNATURES.items():
            getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
        found, cuda = loaded.cudnnGetVersion(), loaded.cudnnGetCudartVersion() // 1000
        if found < OLDEST_VERSION:
            return None, f"cuDNN is version {libraries.dotted(found)}, older than {libraries.dotted(OLDEST_VERSION)}"
        if 0 < (driver := libraries.driver_version() // 1000) < cuda:
            return None, f"cuDNN is for CUDA {cuda}, and the NVIDIA driver for CUDA {driver}"
        # cuDNN also ends the process without cuBLASLt, and not every version looks for it in cuBLAS's wheel.
        name = f"libcublasLt.so.{cuda}"
        ctypes.CDLL(str(libraries.wheel_file(f"{'cublas' if cuda == 12 else f'cu{cuda}'}/lib/{name}") or name))
    except (OSError, AttributeError) as error:
        return None, f"cuDNN is incomplete ({error})"
    return loaded, ""


def _load() -> Any:
    return _open()[0]


def problem() -> str:
    """Returns why an installed cuDNN cannot run, or an empty string."""
    return _open()[1]


def is_installed() -> bool:
    """Returns whether a cuDNN that can run is installed."""
    return _load() is not None


def library() -> Any:
    if not is_installed():
        cause = f"{problem()}: uninstall it, and" if problem() else "cuDNN 9 is missing:"
        raise CudnnError(f"{cause} {how_to_install('cudnn')}.")
    return _load()


def version() -> int:
    """Returns the version as a number, such as 91901 for 9.19.1."""
    return library().cudnnGetVersion()


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        message = ctypes.create_string_buffer(MESSAGE_BYTES)
        library().cudnnGetLastErrorString(message, MESSAGE_BYTES)
        reason = " ".join(message.value.decode(errors="replace").split())
        name = library().cudnnGetErrorString(status).decode()
        raise CudnnError(f"cuDNN error: {name} in {function}{f' ({reason})' * bool(reason)}")


class Descriptor:
    """Owns a cuDNN backend descriptor.

    With `attributes`, which are named without their kind's prefix, it is finalized. Without any, cuDNN is to fill it. A
    value is a number, a descriptor, or a list or tuple of either.
    """

    def __init__(self, kind: Kind, **attributes: Any) -> None:
        created = c_void_p()
        call("cudnnBackendCreateDescriptor", kind, ctypes.pointer(created))
        self.kind, self.address = kind, created.value
        self._referenced: object = attributes  # cuDNN may keep pointers to other descriptors.
        weakref.finalize(self, library().cudnnBackendDestroyDescriptor, self.address).atexit = False
        for name, value in attributes.items():
            number, value_type = self._attribute(name)
            values = value if isinstance(value, list | tuple) else [value]
            call("cudnnBackendSetAttribute", self.address, number, value_type, len(values), _array(value_type, values))
        if attributes:
            call("cudnnBackendFinalize", self.address)

    def number(self, name: str) -> int:
        return self._get(name, [0])[1][0]

    def numbers(self, name: str) -> list[int]:
        return self._get(name, [0] * self.count(name))[1]

    def count(self, name: str) -> int:
        """Returns an upper bound on the number of an attribute's values."""
        return self._get(name, [])[0]

    def descriptors(self, name: str, kind: Kind, max_count: int = 1) -> list["Descriptor"]:
        found = [Descriptor(kind) for _ in range(max_count)]
        for descriptor in found:
            descriptor._referenced = self
        return found[: self._get(name, found)[0]]

    def _get(self, name: str, slots: list[Any]) -> tuple[int, list[int]]:
        (number, value_type), count = self._attribute(name), c_int64()
        array = _array(value_type, slots) if slots else None
        call("cudnnBackendGetAttribute", self.address, number, value_type, len(slots), ctypes.pointer(count), array)
        return count.value, array[: count.value] if array else []

    def _attribute(self, name: str) -> tuple[int, Type]:
        return ATTRIBUTES[f"{PREFIXES.get(self.kind, self.kind.name)}_{name.upper()}"]


def _array(value_type: Type, values: list[Any] | tuple[Any, ...]) -> Any:
    return (value_type.c_type * len(values))(*(getattr(value, "address", value) for value in values))
