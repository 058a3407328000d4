"""Prints text that holds users' names, so that a name cannot control the terminal or forge a line of output."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import TextIO

# The C0 and C1 controls, Unicode's bidirectional controls and line separators, and a file name's undecodable bytes.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str, keep: str = "") -> str:
    r"""Writes each control character that is not in `keep` as Python would, such as `\n` or `\x1b`."""
    return CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def say(*lines: object, file: TextIO | None = None, flush: bool = False) -> None:
    """Prints each argument as one line, escaped. Commands use it or `console.open_console`, and never `print`."""
    stream = file or sys.stdout
    if stream:  # It is None if the shell closed it.
        stream.write("".join(f"{escape(str(line))}\n" for line in lines))
        if flush:
            stream.flush()


def shell_command(words: Iterable[object]) -> str:
    """Joins words as `shlex.join` does. A word with control characters gets the $'...' quotes of bash and zsh."""
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    if not CONTROLS.search(word):
        return shlex.quote(word)
    literal = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + CONTROLS.sub(lambda match: "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0])), literal) + "'"
