"""Defines the collective operations of a job's ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from convnet.support.errors import ConvnetError
from convnet.support.stopping import StopSignals
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

T = TypeVar("T")


class Ranks:
    """Stands for a single process, unless a subclass joins several. Those must call the same methods in the same order.

    Every method is a collective operation. A rank that has failed sends its error in the next one, and all raise it.
    """

    index, count = 0, 1
    ranks_on_device = 1  # the number of ranks that use this rank's device, itself included

    @property
    def is_first(self) -> bool:
        """Returns whether this is rank 0, which alone writes files."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, which should be small."""
        return [value]

    def barrier(self) -> None:
        self.gather(None)

    def broadcast_from_first(self, make: Callable[[], T]) -> T:
        """Calls `make` in rank 0 alone, and broadcasts its result."""
        return make()

    def interleave(self, items: Iterable[T], each: int = 1) -> Iterator[T]:
        """Yields all ranks' items in rank 0, taking `each` from every rank in turn. Yields nothing in the others."""
        return iter(items)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Makes a block succeed in all ranks, or raise the same error in all. Catch errors only from such a block."""
        return contextlib.nullcontext()

    def stopping_on(self, signals: StopSignals) -> contextlib.AbstractContextManager[None]:
        """Makes a signal in the block raise Stopped: at once in a single process, in a job at its next collective."""
        return signals.interrupting()

    def with_all_reduce(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        """Returns the launches, with the all-reduces that leave in each of `buffers` its mean over the ranks.

        Such a program waits for the other ranks, so it must follow a collective with nothing between that can fail.
        """
        return list(launches)

    def all_reduce_after(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        """Returns only the all-reduces of `with_all_reduce`, for a program that runs after the launches."""
        return []

    def describe(self) -> str:
        """Returns a sentence that describes the job, or "" for a single process."""
        return ""

    def require_equal(self, value: object, subject: str) -> None:
        """Raises an error that names `subject`, unless all ranks have the same value."""
        values = self.gather(value)
        if others := [index for index, own in enumerate(values) if own != values[0]]:
            raise ConvnetError(
                f"ranks 0 and {others[0]} differ in {subject}. All need the same command and the same files, on a disk "
                "that they share; for runs that have nothing to do with each other, set CONVNET_MPI=off."
            )


SINGLE_PROCESS = Ranks()
