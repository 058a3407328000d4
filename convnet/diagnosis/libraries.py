"""Checks the optional libraries. None of them fails the report: a device that needs one does."""

import ctypes
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

from convnet.diagnosis.findings import Finding, State
from convnet.diagnosis.isolation import isolated
from convnet.diagnosis.trial import run_cudnn_trial
from convnet.parallel import launcher
from convnet.support.exceptions import ConvnetError
from convnet.support.terminal import shell_command
from convnet.support.version import with_version
from cudamat.runtime import compiler, cudnn, devices, nccl
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.gpu import OLDEST_CAPABILITY
from cudamat.runtime.kernel import specialize
from cudamat.runtime.libraries import dotted, path_of, prefers_cuda_12


class Library(NamedTuple):
    """Names an optional library.

    `describe` returns its facts or a whole finding. It returns None if it is not installed, and raises if it is broken.
    """

    name: str
    purpose: str
    extra: str
    describe: Callable[[], str | Finding | None]


def check_libraries(device: str = "") -> Iterator[Finding]:
    """Checks each library. cuDNN is tried on `device`, or else on the first GPU."""
    yield from _overwritten_wheels()
    for name, purpose, extra, describe in LIBRARIES:
        try:
            facts = isolated(describe, CUDAMAT_DEVICE=device)
        except ConvnetError as error:
            remedy = f"if that gives no hint, uninstall it, and {how_to_install(extra)}"
            yield Finding(State.WARNING, name, f"{purpose}, does not work: {error}", remedy)
        else:
            if isinstance(facts, str):
                facts = Finding(State.OK, name, facts)
            yield facts or Finding(State.ABSENT, name, purpose, how_to_install(extra))


def _overwritten_wheels() -> Iterator[Finding]:
    """Finds libraries whose cu12 and cu13 wheels are both installed. They share files, and pip does not warn."""
    for library in ("cudnn", "nccl"):
        names = [f"nvidia-{library}-cu{major}" for major in ((12, 13) if prefers_cuda_12() else (13, 12))]
        found = [next(iter(metadata.distributions(name=name)), None) for name in names]
        if found[0] and found[1]:
            wheels = [f"{wheel.name}=={wheel.version}" for wheel in found if wheel]
            pip = shell_command([sys.executable, "-m", "pip"])
            remedy = (
                f"run `{pip} uninstall {' '.join(names)}`, and install one again: the one that PyTorch needs if it is "
                f"installed, or else {wheels[0]}"
            )
            yield Finding(State.WARNING, "wheels", f"{' and '.join(wheels)} overwrite each other", remedy)


def _nvrtc() -> str | None:
    if not (_has("cuda.bindings") and (path := path_of("nvrtc"))):
        return None
    compiler.build(specialize("copy_block", WAY=0), f"sm_{OLDEST_CAPABILITY}")
    return "{}.{}, {}; it compiles a kernel".format(*compiler.version(), path)


def _cublas() -> str | None:
    if not (path := path_of("cublas")):
        return None
    ctypes.CDLL(path).cublasGetVersion_v2(None, ctypes.byref(code := ctypes.c_int()))
    return f"{dotted(code.value)}, {path}"


def _cudnn() -> str | Finding | None:
    if not cudnn.is_installed():
        if cudnn.problem():
            raise ConvnetError(cudnn.problem())
        return None
    facts = f"{dotted(cudnn.version())}, {cudnn.wheel_folder() or cudnn.FILE_NAME}"
    if not devices.gpu_count():
        return Finding(State.WARNING, "cuDNN", f"{facts}; it loads, but the engine cannot run without a GPU")
    run_cudnn_trial(gpu := devices.get_device())
    return f"{facts}; the engine runs a convolution's three passes on {gpu}"


def _nccl() -> str | None:
    if not (path := path_of("nccl")):
        return None
    nccl.library().ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    return f"{dotted(code.value)}, {path}"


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
