"""Reports notes, warnings and progress through `logging`. Every message has its control characters escaped."""

import contextlib
import logging
import sys
from collections.abc import Callable

from convnet.support.terminal import escape, say

NOTICES = logging.getLogger("convnet")
PROGRESS = logging.getLogger("convnet.progress")
# Takes the total amount of work. Its block yields a function that advances the bar by an amount.
ProgressBar = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]


def note(text: str) -> None:
    """Reports a choice that the user should know of, such as which run's weights are used."""
    _notify(logging.INFO, text)


def warn(problem: str) -> None:
    """Reports a problem that does not stop the work."""
    _notify(logging.WARNING, problem)


def log_progress(line: str) -> None:
    """Reports what is being done. A program sees these lines only if it configures logging."""
    PROGRESS.info(escape(line), stacklevel=2)


def print_notice(level: int, text: str) -> None:
    say(f"warning: {text}" if level >= logging.WARNING else text, file=sys.stderr)


def _notify(level: int, text: str) -> None:
    if NOTICES.hasHandlers():
        NOTICES.log(level, escape(text), stacklevel=3)
    elif NOTICES.isEnabledFor(logging.WARNING) and level >= NOTICES.level:
        print_notice(level, text)  # Python's own handler of last resort would drop the notes.


def no_bar(total: int) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda count: None)
