"""The processes of a job, as one of them sees them."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from convnet.support.errors import ConvnetError
from convnet.support.stopping import StopSignals
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

T = TypeVar("T")


class Ranks:
    """A process on its own, unless a subclass joins several. Then all must call the same methods in the same order.

    Every method is a collective operation. A process that has failed sends its error in the next one, and all raise it.
    """

    index, count = 0, 1
    sharers = 1  # those that use the memory of this one's device, itself among them

    @property
    def is_first(self) -> bool:
        """It alone writes files."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Each one's value, which should be small."""
        return [value]

    def meet(self) -> None:
        self.gather(None)

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` returns in the first, which alone calls it."""
        return make()

    def in_turns(self, items: Iterable[T], each: int = 1) -> Iterator[T]:
        """For the first, `each` of everyone's items in turn, until there are no more. For the others, nothing."""
        return iter(items)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block that ends well in all, or with the same error in all. Catch errors only from such a block."""
        return contextlib.nullcontext()

    def stopping_on(self, signals: StopSignals) -> contextlib.AbstractContextManager[None]:
        """A block in which a signal raises Stopped: at once in a lone process, in a job at its next collective."""
        return signals.interrupting()

    def averaging(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        """The launches, with more that leave in each of `buffers` its mean over the processes.

        Such a program waits for the other ranks, so it must follow a collective with nothing between that can fail.
        """
        return list(launches)

    def describe(self) -> str:
        """A sentence for the user, if there is anything to say."""
        return ""

    def insist_on(self, value: object, subject: str) -> None:
        """That all have the same."""
        values = self.gather(value)
        if others := [index for index, own in enumerate(values) if own != values[0]]:
            raise ConvnetError(
                f"ranks 0 and {others[0]} differ in {subject}. All need the same command and the same files, on a disk "
                "that they share; for runs that have nothing to do with each other, set CONVNET_MPI=off."
            )


ALONE = Ranks()


def ranks_of(arguments: Namespace) -> Ranks:
    """Those that a command is run by."""
    return getattr(arguments, "ranks", ALONE)
