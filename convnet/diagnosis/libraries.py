"""Checks the optional libraries. None of them fails the report: a device that needs one does."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from convnet.diagnosis.findings import Finding, State
from convnet.diagnosis.isolation import isolated
from convnet.parallel import launcher
from convnet.support.exceptions import ConvnetError
from convnet.support.version import with_version
from cudamat.runtime import compiler, cudnn, nccl
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.gpu import OLDEST_CAPABILITY
from cudamat.runtime.kernel import specialize


class Library(NamedTuple):
    """Names an optional library. `describe` returns None if it is not installed, and raises if it is broken."""

    name: str
    purpose: str
    extra: str
    describe: Callable[[], str | None]


def check_libraries() -> Iterator[Finding]:
    for name, purpose, extra, describe in LIBRARIES:
        try:
            facts = isolated(describe)
        except ConvnetError as error:
            remedy = f"if that gives no hint, uninstall it, and {how_to_install(extra)}"
            yield Finding(State.WARNING, name, f"{purpose}, does not work: {error}", remedy)
        else:
            yield (
                Finding(State.OK, name, facts) if facts else Finding(State.ABSENT, name, purpose, how_to_install(extra))
            )


def _nvrtc() -> str | None:
    if not (_has("cuda.bindings") and (path := _nvidia_path("nvrtc"))):
        return None
    compiler.build(specialize("copy_block", WAY=0), f"sm_{OLDEST_CAPABILITY}")
    return "{}.{}, {}; it compiles a kernel".format(*compiler.version(), path)


def _cublas() -> str | None:
    if not (path := _nvidia_path("cublas")):
        return None
    ctypes.CDLL(path).cublasGetVersion_v2(None, ctypes.byref(code := ctypes.c_int()))
    return f"{_dotted(code.value)}, {path}"


def _cudnn() -> str | None:
    if not (cudnn.is_installed() or cudnn.wheel_folder()):
        return None
    return f"{_dotted(cudnn.version())}, {cudnn.wheel_folder() or cudnn.FILE_NAME}"


def _nccl() -> str | None:
    if not (path := _nvidia_path("nccl")):
        return None
    nccl.library().ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    return f"{_dotted(code.value)}, {path}"


def _mpi() -> str | None:
    if not _has("mpi4py"):
        return None
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    facts = f"{with_version('mpi4py')}, on {vendor} {'.'.join(map(str, version))}"
    return f"{facts}; its launcher is {launcher.find_mpiexec() or 'not on the PATH'}"


def _imported(*modules: str) -> str | None:
    if not all(map(_has, modules)):
        return None
    for module in modules:
        importlib.import_module(module)
    return ", ".join(map(with_version, modules))


def _dotted(version: int) -> str:
    """Returns "9.19.1" for 91901."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _nvidia_path(name: str) -> str | None:
    if not _has("cuda.pathfinder"):
        return None
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError:
        return None


def _has(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


LIBRARIES = (
    Library("NVRTC", "for any work on a GPU", "cuda", _nvrtc),
    Library("cuBLAS", "for matrix multiplication on a GPU", "cuda", _cublas),
    Library("cuDNN", "for the cudnn engine", "cudnn", _cudnn),
    Library("NCCL", "for joining GPUs directly", "nccl", _nccl),
    Library("MPI", "for training under mpirun, on several machines", "mpich", _mpi),
    Library("hub", "for pretrained networks by name", "hub", partial(_imported, "huggingface_hub", "safetensors")),
    Library("video", "for reading video", "video", partial(_imported, "av")),
    Library("HEIC", "for reading HEIC images", "heic", partial(_imported, "pillow_heif")),
    Library(
        "filters",
        "for HDF5 files compressed with Blosc, LZ4, Zstandard and others",
        "hdf5-filters",
        partial(_imported, "hdf5plugin"),
    ),
)
