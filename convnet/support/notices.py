"""Reports notes, warnings and progress through `logging`. Every message has its control characters escaped."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Callable, Iterator

from convnet.support.terminal import escape, say

NOTICES = logging.getLogger("convnet")
PROGRESS = logging.getLogger("convnet.progress")
_is_muted = contextvars.ContextVar("is_muted", default=False)

Printer = Callable[[int, str], None]  # takes a record's level and its message


class _PrintingHandler(logging.Handler):
    """Lets errors through, since a closed or full output must stop a command, which then saves its work.

    It takes no lock, because a signal's exception could leave the lock held.
    """

    def __init__(self, printer: Printer) -> None:
        super().__init__()
        self._printer = printer

    def handle(self, record: logging.LogRecord) -> bool:
        self._printer(record.levelno, record.getMessage())
        return True


def note(text: str) -> None:
    """Reports a choice that the user should know of, such as which run's weights are used."""
    _notify(logging.INFO, text)


def warn(problem: str) -> None:
    """Reports a problem that does not stop the work."""
    _notify(logging.WARNING, problem)


def log_progress(line: str) -> None:
    """Reports what is being done. A program sees these lines only if it configures logging."""
    PROGRESS.info(escape(line), stacklevel=2)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops this thread's notes and warnings, for work that is done again later."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def print_notice(level: int, text: str) -> None:
    say(f"warning: {text}" if level >= logging.WARNING else text, file=sys.stderr)


@contextlib.contextmanager
def routing(logger: logging.Logger, printer: Printer) -> Iterator[None]:
    """Sends the logger's records to `printer` alone, and restores the logger afterwards."""
    handlers, propagates, level = logger.handlers, logger.propagate, logger.level
    try:
        logger.handlers, logger.propagate = [_PrintingHandler(printer)], False
        logger.setLevel(logging.INFO)
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)


def _notify(level: int, text: str) -> None:
    if _is_muted.get():
        return
    if NOTICES.hasHandlers():
        NOTICES.log(level, escape(text), stacklevel=3)
    elif NOTICES.isEnabledFor(logging.WARNING) and level >= NOTICES.level:
        print_notice(level, text)  # Python's own handler of last resort would drop the notes.
