"""Prints the library's log records: progress on standard output, and notes and warnings on standard error."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from convnet.support.notices import NOTICES, PROGRESS, print_notice
from convnet.support.terminal import say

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


@contextlib.contextmanager
def printing_logs() -> Iterator[None]:
    with routing(NOTICES, print_notice), routing(PROGRESS, lambda _, line: say(line, flush=True)):
        yield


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
