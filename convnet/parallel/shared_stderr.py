"""Merges the standard error of a job's ranks, so that each line is printed once."""

import io
import threading
from collections.abc import Iterable
from typing import TextIO


class SharedStderr(io.TextIOBase):
    """Stands in for standard error. If it `prints`, it prints each new line; otherwise it keeps them for `take`."""

    def __init__(self, stream: TextIO, prints: bool) -> None:
        self._stream, self._prints, self._lock = stream, prints, threading.RLock()
        self._unfinished, self._kept, self._printed = "", list[str](), set[str]()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            if self._prints:
                self.print_new(lines)
            else:
                self._kept += lines
        return len(text)

    def take(self) -> list[str]:
        with self._lock:
            lines, self._kept = self._kept, []
        return lines

    def print_new(self, lines: Iterable[str]) -> None:
        with self._lock:
            for line in lines:
                if line not in self._printed:
                    self._printed.add(line)
                    print(line, file=self._stream, flush=True)
