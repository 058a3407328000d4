"""Prints the library's log records: progress on standard output, and notes and warnings on standard error."""

import contextlib
from collections.abc import Iterator

from convnet.support.notices import NOTICES, PROGRESS, print_notice, routing
from convnet.support.terminal import say


@contextlib.contextmanager
def printing_logs() -> Iterator[None]:
    with routing(NOTICES, print_notice), routing(PROGRESS, lambda _, line: say(line, flush=True)):
        yield
