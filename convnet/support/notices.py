"""Reports notes, warnings and progress through `logging`. Every message has its control characters escaped."""

import logging
import sys

from convnet.support.terminal import escape, say

NOTICES = logging.getLogger("convnet")
PROGRESS = logging.getLogger("convnet.progress")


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
