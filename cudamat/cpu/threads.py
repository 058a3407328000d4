"""Chooses how many threads the CPU loops use, and keeps the BLAS that they call single-threaded."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from cudamat.runtime.processes import allowed_cores, available_cores

# OpenMP ends the process if it cannot start a thread, so a request for more than the cores is honored only up to this.
MAX_OVERSUBSCRIBED_THREADS = 64


def usable_cores() -> int:
    """Returns OMP_NUM_THREADS, or else the available cores: more threads would be slow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not (asked.isdecimal() and float(asked)):
        return available_cores()
    return int(min(float(asked), max(len(allowed_cores()), MAX_OVERSUBSCRIBED_THREADS)))


@contextlib.contextmanager
def brief_spinning() -> Iterator[None]:
    """Makes idle threads sleep soon if GCC's OpenMP is loaded inside `with`, unless the user has set a wait policy.

    By default they spin for milliseconds, and on a busy machine keep the core from the thread that they wait for.
    """
    if "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = "10000"
    try:
        yield
    finally:
        del os.environ["GOMP_SPINCOUNT"]


class SerialBlas:
    """Limits the process's BLAS libraries to one thread while any thread is inside `with`."""

    def __init__(self) -> None:
        from scipy.linalg import cython_blas
        from threadpoolctl import ThreadpoolController

        self.sgemm_capsule: Any = cython_blas.__pyx_capi__["sgemm"]
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._lock, self._users = threading.Lock(), 0
        self._counts: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._counts = [library.get_num_threads() for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, count in zip(self._libraries, self._counts, strict=True):
                    library.set_num_threads(count)


@functools.cache
def serial_blas() -> SerialBlas:
    """Returns the shared `SerialBlas`, made on first use because SciPy takes longer to import than all of cudamat."""
    return SerialBlas()
