"""Signals to stop, which take effect only where nothing is lost by it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(BaseException):
    """Not an Exception, so that no library takes it for a failure of its own."""


class StopSignals:
    """In a `with` statement, `received` notes the first. One that is ignored, as under nohup, stays so."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._interrupts = False
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
        for number in signal.Signals:
            if number.name in names and signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._usual[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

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
