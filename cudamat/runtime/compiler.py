"""Compiles kernels with NVRTC, in parallel and through the disk cache. Needs no GPU and no driver."""

import functools
import hashlib
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cudamat.runtime import cache, libraries, nvrtc
from cudamat.runtime.errors import CompileError
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.kernel import Kernel
from cudamat.runtime.processes import available_cores

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"
# With -default-device the headers need no CUDA keywords, so the CPU back end can include them too.
OPTIONS = ("-std=c++17", "-default-device", "-lineinfo")
# NVRTC before 12.4 lacks __maxnreg__. The largest block that can have that many registers sets the same limit.
MAXNREG_MACRO = "-D__maxnreg__(registers)=__launch_bounds__(65536/(registers)/32*32)"
# NVRTC holds a lock for about a quarter of each compilation, so more threads than this gain nothing.
MAX_PARALLEL_THREADS = 4
MIN_KERNELS_PER_PROCESS, MAX_PROCESSES = 3, 32


@functools.cache
def _nvrtc() -> nvrtc.Nvrtc:
    if not (path := libraries.path_of("nvrtc")):
        raise RuntimeError(f"NVRTC is missing: {how_to_install('cuda')}.")
    return nvrtc.Nvrtc(path)


def version() -> tuple[int, int]:
    return _nvrtc().version


def supports(capability: int) -> bool:
    """Returns whether this NVRTC compiles for a compute capability, such as 120."""
    return capability in _nvrtc().capabilities


def compile_all(kernels: Iterable[Kernel], architecture: str) -> dict[Kernel, bytes]:
    """Returns each kernel's cubin, or PTX for a `compute_` architecture. What is not cached compiles in parallel."""
    keys = {kernel: _key(kernel, architecture) for kernel in dict.fromkeys(kernels)}
    cubins = {kernel: cubin for kernel, key in keys.items() if (cubin := cache.read(key))}
    missing, cores = sorted(keys.keys() - cubins.keys()), available_cores()
    processes = min(cores, len(missing) // MIN_KERNELS_PER_PROCESS, MAX_PROCESSES)
    # Variants of one kernel take about the same time, so these batches do too.
    batches = [missing[first::processes] for first in range(processes)] if processes > MAX_PARALLEL_THREADS else []
    with ThreadPoolExecutor(cores) as threads:
        for built in threads.map(lambda batch: _build_in_process(batch, architecture), batches):
            cubins |= built

        def finish(kernel: Kernel) -> bytes:
            cubin = cubins.get(kernel) or build(kernel, architecture)[0]
            cache.write(keys[kernel], cubin)
            return cubin

        return cubins | dict(zip(missing, threads.map(finish, missing), strict=True))


def build(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """Compiles a kernel without the cache. Returns its cubin and the compiler's log."""
    try:
        cubin, log = _nvrtc().compile(kernel.source, _library(), [*_options(architecture), *extra_options])
    except RuntimeError as error:
        cubin, log = b"", str(error)
    if not cubin:
        raise CompileError(f"Cannot compile {kernel.name}.cu for {architecture}:\n{log}\n{kernel.source}")
    return cubin, log


def _build_in_process(kernels: list[Kernel], architecture: str) -> dict[Kernel, bytes]:
    """Returns the cubins that a subprocess could build. The caller builds any others, and so reports their errors."""
    job: nvrtc.Job = _nvrtc().path, _library(), _options(architecture), [kernel.source for kernel in kernels]
    command = [sys.executable, "-I", "-S", nvrtc.__file__]
    try:
        done = subprocess.run(command, input=pickle.dumps(job), capture_output=True, check=True)
        return dict(zip(kernels, pickle.loads(done.stdout), strict=True))
    except (OSError, EOFError, ValueError, subprocess.CalledProcessError, pickle.UnpicklingError):
        return {}


def _options(architecture: str) -> list[str]:
    return [f"-arch={architecture}", *OPTIONS, *[MAXNREG_MACRO] * (version() < (12, 4))]


@functools.cache
def supports_dependent_launch(name: str) -> bool:
    """Returns whether the kernel waits for its predecessors itself, as programmatic dependent launch requires."""
    return b"grid_dependency_wait();" in _library()[f"{name}.cu".encode()]


def _key(kernel: Kernel, architecture: str) -> str:
    return hashlib.sha256(
        repr((kernel.source, library_digest(), OPTIONS, architecture, version())).encode()
    ).hexdigest()


@functools.cache
def _library() -> dict[bytes, bytes]:
    """Returns each source by the name that includes it: a kernel's file name, or a header's `family/name`."""
    sources = {path.name: path for path in KERNEL_FOLDER.rglob("*.cu")}
    headers = (path for path in KERNEL_FOLDER.rglob("*") if path.suffix in (".cuh", ".h"))
    sources |= {path.relative_to(KERNEL_FOLDER).as_posix(): path for path in headers}
    return {name.encode(): sources[name].read_bytes() for name in sorted(sources)}


@functools.cache
def library_digest() -> str:
    return hashlib.sha256(repr(_library()).encode()).hexdigest()
