"""Compiles kernels with NVRTC, in parallel and through the disk cache. Needs no GPU and no driver."""

import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cudamat.runtime import cache
from cudamat.runtime.errors import CompileError
from cudamat.runtime.kernel import Kernel

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"
# With -default-device the headers need no CUDA keywords, so the CPU back end can include them too.
OPTIONS = ("-std=c++17", "-default-device", "-lineinfo")


def compile_all(kernels: Iterable[Kernel], architecture: str) -> dict[Kernel, bytes]:
    """Returns each kernel's cubin, compiling in parallel those that are not cached."""
    distinct = list(dict.fromkeys(kernels))
    keys = {kernel: _key(kernel, architecture) for kernel in distinct}
    cubins = {kernel: cubin for kernel in distinct if (cubin := cache.read(keys[kernel]))}
    missing = [kernel for kernel in distinct if kernel not in cubins]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for kernel, (cubin, _) in zip(missing, threads.map(lambda k: build(k, architecture), missing), strict=True):
            cache.write(keys[kernel], cubin)
            cubins[kernel] = cubin
    return cubins


def build(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """Compiles a kernel without the cache. Returns its cubin and the compiler's log."""
    library = _library()
    options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS, *extra_options)]
    program = _call(
        "nvrtcCreateProgram", kernel.source.encode(), b"specialized", len(library), [*library.values()], [*library]
    )
    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_call("nvrtcGetProgramLogSize", program))
        _call("nvrtcGetProgramLog", program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status:
            raise CompileError(f"Cannot compile {kernel.name}.cu for {architecture}:\n{text}\n{kernel.source}")
        cubin = bytearray(_call("nvrtcGetCUBINSize", program))
        _call("nvrtcGetCUBIN", program, cubin)
        return bytes(cubin), text
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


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


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise CompileError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else results
