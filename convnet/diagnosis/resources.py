"""Checks what the machine gives a run: threads, and the kernel cache."""

import contextlib
import os
from collections.abc import Iterator

from threadpoolctl import threadpool_info

from convnet.diagnosis.findings import Finding, State
from cudamat.cpu.threads import usable_cores
from cudamat.runtime import cache
from cudamat.runtime.processes import allowed_cores

VARIABLE_PREFIXES = ("CUDAMAT_", "CONVNET_", "CUDA_VISIBLE_DEVICES", "OMP_", "GOMP_")


def check_settings() -> Iterator[Finding]:
    settings = [f"{name}={os.environ[name]}" for name in sorted(os.environ) if name.startswith(VARIABLE_PREFIXES)]
    if settings:
        yield Finding(State.OK, "settings", " ".join(settings))


def check_threads() -> Iterator[Finding]:
    threads = usable_cores()
    cores = len(allowed_cores())
    blas = {f"{pool['internal_api']} {pool['version']}" for pool in threadpool_info() if pool["user_api"] == "blas"}
    facts = ", ".join([f"{threads}, on {cores} core{'s' * (cores > 1)}", *sorted(blas)])
    if threads > cores:
        yield Finding(State.WARNING, "threads", facts, f"more threads than cores are slow; set OMP_NUM_THREADS={cores}")
    else:
        yield Finding(State.OK, "threads", facts)


def check_cache() -> Iterator[Finding]:
    folder, problem, sizes = cache.folder(), cache.write_problem(), []
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):  # Another process may rename it meanwhile.
                sizes.append(entry.stat().st_size)
    facts = f"{folder}, with {len(sizes):,} entries in {sum(sizes) / 2**20:,.1f} of {cache.limit_bytes() >> 20:,} MiB"
    if problem:
        remedy = "what it lacks is compiled on every run; to keep that, set CUDAMAT_CACHE_DIR to a folder of your own"
        yield Finding(State.WARNING, "cache", f"{facts}, cannot be written: {problem}", remedy)
    else:
        yield Finding(State.OK, "cache", facts)
