"""A launch is one piece of work, ready to run many times, that knows which buffers it reads and writes."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Buffer
from cudamat.runtime.tensor_map import TensorMap


class Launch:
    """Every buffer among the arguments counts as read; `writes` names those that change."""

    def __init__(self, arguments: Sequence[Any], writes: Iterable[Buffer | None]) -> None:
        self.arguments = tuple(arguments)
        self.reads = list(buffers_in(self.arguments))
        self.writes = [buffer for buffer in writes if buffer is not None]
        self.device = self.writes[0].device
        self.label = ""
        self.flops = 0  # of its products, two for each multiply-add
        if any(buffer.device is not self.device for buffer in self.reads):
            raise ValueError("The operands of one op are on different devices.")

    def __call__(self) -> None:
        """Only the host's run on their own. The others run in a graph."""
        raise NotImplementedError


class HostLaunch(Launch):
    """A call into the CPU back end; or, on a GPU, work of the host's between two graphs."""

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any], writes: Iterable[Buffer | None]):
        super().__init__(arguments, writes)
        self.function = function

    def __call__(self) -> None:
        self.function(*self.arguments)


class LibraryLaunch(Launch):
    """A call into a CUDA library: `function(stream, *arguments)` queues work on that stream, and waits for none.

    It is called once for each graph that it joins, while the stream is captured, so it may not allocate either.
    """

    is_urgent = False  # if so, it has priority even on a side branch

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any], writes: Iterable[Buffer | None]):
        super().__init__(arguments, writes)
        self.function = function

    def play(self, stream: int) -> None:
        self.function(stream, *self.arguments)


class KernelLaunch(Launch):
    """An argument is a buffer, None (a null pointer), an int (64 bits), a tensor map, or a tuple (a struct)."""

    is_cooperative = False  # if so, all its blocks run at the same time, and may wait for each other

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
