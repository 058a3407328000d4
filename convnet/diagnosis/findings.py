"""What a check has to say."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple


class State(Enum):
    OK = "ok"
    ABSENT = "absent"  # something optional
    WARNING = "warning"
    FAILED = "FAILED"  # these alone make the exit status 1


class Finding(NamedTuple):
    """`remedy` is a clause, such as "update the driver"."""

    state: State
    subject: str
    facts: str
    remedy: str = ""


def in_words(error: BaseException) -> str:
    """One line, with no full stop."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines)[:400].removesuffix(".") or type(error).__name__


def guarded(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check that breaks is a finding too, and the later ones still run."""
    try:
        yield from check()
    except Exception as error:
        yield Finding(State.FAILED, subject, f"cannot be checked: {in_words(error)}")
