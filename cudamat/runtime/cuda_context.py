"""Declares what graphs, staging buffers and textures need of a GPU, so that `gpu.py` can build on them."""

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from cudamat.runtime.chips import Chip
from cudamat.runtime.errors import ForkError
from cudamat.runtime.function import Context, Function
from cudamat.runtime.kernel import Kernel


class CudaContext(Protocol):
    """Gives access to the driver in one GPU's context. `CudaGpu` implements and documents it."""

    chip: Chip
    context: Context
    stream: int

    @property
    def capture_lock(self) -> AbstractContextManager[object]: ...
    def call(self, function: str, *arguments: Any) -> Any: ...
    def free(self, function: str, address: int) -> None: ...
    def function(self, kernel: Kernel) -> Function: ...
    def new_event(self) -> Any: ...
    def synchronize(self) -> None: ...


def destroy_with(owner: object, destroy: Callable[..., object], *arguments: Any) -> None:
    """Calls `destroy` when `owner` is freed, except at exit. A forked child leaves the resource to its parent."""

    def finalize() -> None:
        with contextlib.suppress(ForkError):
            destroy(*arguments)

    weakref.finalize(owner, finalize).atexit = False
