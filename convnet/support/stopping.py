"""Handles the signals that stop a command, so that none is lost and no file is left half written."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
RESEND_SECONDS = 0.02
MAX_CLEANUP_SECONDS = 10

_interrupting: list["StopSignals"] = []  # a stack of the main thread's open `interrupting` blocks


class Stopped(BaseException):
    """Unwinds the stack after a signal. It is not an Exception, so no library mistakes it for its own failure."""


@contextlib.contextmanager
def handling(numbers: Collection[int], handler: Callable[[int, Any], object] | signal.Handlers) -> Iterator[None]:
    """Installs a handler, in the main thread only. A signal that is ignored, as under nohup, stays ignored."""
    handled = [n for n in numbers if _is_main_thread() and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


@contextlib.contextmanager
def postponing_signals() -> Iterator[None]:
    """Delivers signals only after the block, which must be short."""
    received: list[int] = []
    try:
        with handling(SIGNALS, lambda number, _: received.append(number)):
            yield
    finally:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Unwinds the block on a signal, and then raises KeyboardInterrupt for Ctrl-C or SystemExit for the others."""
    with StopSignals() as signals:
        try:
            with signals.interrupting(exit_after=MAX_CLEANUP_SECONDS):
                yield
        except Stopped:
            raise (KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(signals.status)) from None


def raise_if_signalled() -> None:
    """Raises Stopped if a signal has interrupted the current block, and its exception was swallowed."""
    if _interrupting and _is_main_thread():
        _interrupting[-1].raise_if_received()


class StopSignals:
    """Records the first signal in `received`. Use it in a `with` statement."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._interrupts = False
        self._handling = handling(SIGNALS, self._handle)

    def __enter__(self) -> "StopSignals":
        self._handling.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._handling.__exit__(None, None, None)

    @property
    def status(self) -> int:
        """Returns the exit status of a stopped process, even if it was another rank that got the signal."""
        return 128 + (self.received or 0)

    @contextlib.contextmanager
    def interrupting(self, exit_after: float = math.inf) -> Iterator[None]:
        """Makes a signal before or during the block raise Stopped. Use it for work that can be done again.

        A handler runs wherever the main thread happens to be. Python ignores its exception in a finalizer or a weakref
        callback, and a library may swallow it or raise another. So the signal is sent again until the block has ended,
        and the block then always ends with Stopped. If that takes `exit_after` seconds, the process exits.
        """
        if not _is_main_thread():
            yield
            return
        previous_hook, ended = sys.unraisablehook, threading.Event()
        resender = threading.Thread(target=self._resend_until, args=(ended, exit_after), daemon=True)
        resender.start()
        sys.unraisablehook = lambda ignored: None if self.received else previous_hook(ignored)
        _interrupting.append(self)
        try:
            self._interrupts = True
            self.raise_if_received()
            yield
        finally:
            self._interrupts = False
            _interrupting.pop()
            ended.set()
            resender.join()
            sys.unraisablehook = previous_hook
            if self.received and not isinstance(sys.exception(), Stopped):
                raise Stopped

    def raise_if_received(self) -> None:
        """Raises Stopped after a signal, unless that would interrupt the clean-up from an earlier Stopped."""
        if self.received and not _is_stopping():
            raise Stopped

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        # An exception on the way into or out of a `with` block would skip its clean-up, so wait for the resend.
        if self._interrupts and not (frame and frame.f_globals.get("__name__") in ("contextlib", __name__)):
            self.raise_if_received()

    def _resend_until(self, ended: threading.Event, exit_after: float) -> None:
        deadline = math.inf
        while not ended.wait(RESEND_SECONDS):
            if not self.received:
                continue
            deadline = min(deadline, time.monotonic() + exit_after)
            if time.monotonic() > deadline:
                os._exit(self.status)
            if sys.platform != "win32":  # A real signal also interrupts a blocking call.
                signal.pthread_kill(threading.main_thread().ident or 0, self.received)


def _is_stopping() -> bool:
    """Returns whether this thread is in an `except`, `finally` or `__exit__` that Stopped led to."""
    error = sys.exception()
    while error and not isinstance(error, Stopped):
        error = error.__context__
    return error is not None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
