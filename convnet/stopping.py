"""Signals to stop, which take effect only where nothing is lost by it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def handling(numbers: Collection[int], handler: Callable[[int, Any], object] | signal.Handlers) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so. Only the main thread can have handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    heard = [number for number in numbers if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    usual = {number: signal.signal(number, handler) for number in heard}
    try:
        yield
    finally:
        for number, earlier in usual.items():
            signal.signal(number, earlier)


def exiting_on_signals() -> contextlib.AbstractContextManager[None]:
    """In place of dying, so that half-written files are removed."""
    deadly = [number for number in SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    return handling(deadly, lambda number, _: sys.exit(128 + number))


class Stopped(BaseException):
    """Not an Exception, so that no library takes it for a failure of its own."""


class StopSignals:
    """In a `with` statement, `received` notes the first."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._interrupts = False
        self._handling = handling(SIGNALS, self._note)

    def __enter__(self) -> "StopSignals":
        self._handling.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._handling.__exit__(None, None, None)

    @property
    def status(self) -> int:
        """For a process that they have stopped, even if another got the signal."""
        return 128 + (self.received or 0)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """For work that can be done again: a signal, before it or during it, raises Stopped, once."""
        try:
            self._interrupts = True
            if self.received:
                raise Stopped
            yield
        finally:
            self._interrupts = False

    def _note(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number
            if self._interrupts:
                raise Stopped
