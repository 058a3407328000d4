"""What a job's processes write to standard error, said once."""

import io
import threading
from collections.abc import Iterable
from typing import TextIO


class SharedStderr(io.TextIOBase):
    """Stands in for standard error. If it `speaks`, it prints each new line; otherwise it keeps them to be taken."""

    def __init__(self, stream: TextIO, speaks: bool) -> None:
        self._stream, self._speaks, self._lock = stream, speaks, threading.RLock()
        self._unfinished, self._kept, self._said = "", list[str](), set[str]()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            if self._speaks:
                self.say(lines)
            else:
                self._kept += lines
        return len(text)

    def take(self) -> list[str]:
        with self._lock:
            lines, self._kept = self._kept, []
        return lines

    def say(self, lines: Iterable[str]) -> None:
        with self._lock:
            for line in lines:
                if line not in self._said:
                    self._said.add(line)
                    print(line, file=self._stream, flush=True)
