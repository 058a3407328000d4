"""Defines launches: units of work that can run many times, and know which buffers they read and write."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Buffer
from cudamat.runtime.tensor_map import TensorMap


class Launch:
    """Holds a launch's arguments. Every buffer among them counts as read, and `writes` names those that change."""

    def __init__(self, arguments: Sequence[Any], writes: Iterable[Buffer | None]) -> None:
        self.arguments = tuple(arguments)
        self.reads = list(buffers_in(self.arguments))
        self.writes = [buffer for buffer in writes if buffer is not None]
        self.device = self.writes[0].device
        self.label = ""
        self.flops = 0  # The floating-point operations of its GEMMs, two for each multiply-add.
        if any(buffer.device is not self.device for buffer in self.reads):
            raise ValueError("The operands of one op are on different devices.")

    def __call__(self) -> None:
        """Runs a host launch. All other launches run only in a graph."""
        raise NotImplementedError


class HostLaunch(Launch):
    """Calls the CPU back end or, on a GPU, does host work between two graphs."""

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any], writes: Iterable[Buffer | None]):
        super().__init__(arguments, writes)
        self.function = function

    def __call__(self) -> None:
        self.function(*self.arguments)


class LibraryLaunch(Launch):
    """Calls a CUDA library: `function(stream, *arguments)` must queue work on that stream without synchronizing.

    It is called once for each graph that it joins, while the stream is being captured, so it may not allocate either.
    """

    is_high_priority = False  # If set, the launch has high priority even off the critical path.

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any], writes: Iterable[Buffer | None]):
        super().__init__(arguments, writes)
        self.function = function

    def play(self, stream: int) -> None:
        self.function(stream, *self.arguments)


class KernelLaunch(Launch):
    """Launches a kernel.

    An argument is a buffer, None (a null pointer), a 64-bit int, a tensor map, or a tuple (a struct).
    """

    is_cooperative = False  # If set, all blocks are resident at once, and may wait for each other.

    def __init__(
        self,
        kernel: Kernel,
        grid: int | tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        writes: Iterable[Buffer | None],
    ) -> None:
        super().__init__(arguments, writes)
        self.kernel, self.threads = kernel, threads
        self.grid = grid if isinstance(grid, tuple) else (grid, 1)

    @functools.cached_property
    def packed_arguments(self) -> list[bytes]:
        return [_pack(argument) for argument in self.arguments]


def buffers_in(argument: Any) -> Iterator[Buffer]:
    if isinstance(argument, Buffer):
        yield argument
    elif isinstance(argument, tuple):
        for member in argument:
            yield from buffers_in(member)


def _pack(argument: Any) -> bytes:
    if isinstance(argument, Buffer):
        return struct.pack("Q", argument.address)
    if isinstance(argument, TensorMap):
        return argument.encode()
    if isinstance(argument, tuple):
        return b"".join(map(_pack, argument))
    if argument is None or isinstance(argument, int | np.integer):
        return struct.pack("Q", int(argument or 0) % 2**64)
    raise TypeError(f"A kernel cannot take {argument!r}.")
