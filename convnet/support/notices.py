"""Notes and warnings, which go to standard error and do not stop a run."""

import sys

from convnet.support.terminal import say


def note(text: str) -> None:
    say(text, file=sys.stderr)


def warn(problem: str) -> None:
    note(f"warning: {problem}")
