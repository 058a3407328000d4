"""Defines the result of a check."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple


class State(Enum):
    OK = "ok"
    ABSENT = "absent"  # something optional
    WARNING = "warning"
    FAILED = "FAILED"  # the only state that makes the exit status 1


class Finding(NamedTuple):
    """Holds one result. `remedy` is a clause, such as "update the driver"."""

    state: State
    subject: str
    facts: str
    remedy: str = ""


def describe_error(error: BaseException) -> str:
    """Returns the error's message on one line, with no full stop."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines)[:400].removesuffix(".") or type(error).__name__


def guarded(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Yields a check's findings. An exception becomes a finding too, so that the later checks still run."""
    try:
        yield from check()
    except Exception as error:
        yield Finding(State.FAILED, subject, f"cannot be checked: {describe_error(error)}")
