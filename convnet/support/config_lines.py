"""Finds the line of a config that a message is about, since protobuf's parser keeps no positions."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from convnet.support.exceptions import ConvnetError
from convnet.support.text import decode, read_bytes

MAX_SCANNED_BYTES = 2 << 20  # A longer file was generated, so its line numbers would not help.
# This matches an unclosed string too. Otherwise each of its quotes would start another scan of the line.
STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?"""
_TOKEN = re.compile(rf"{STRING}|#.*|[\w.+-]+|[\n:{{}}<>\[\]]")


@dataclass
class _Entry:
    """Holds a field as it is written, with either its string value or the fields between its braces."""

    name: str
    line: int
    string: str = ""
    entries: list["_Entry"] = field(default_factory=list)

    def labels(self) -> Iterator[str]:
        """Yields the names by which error messages refer to this entry."""
        strings = {entry.name: entry.string for entry in self.entries}
        if self.name == "edge":
            ends = ((strings.get(end), strings.get(f"{end}_slice")) for end in ("source", "dest"))
            yield "edge '" + ":".join("_".join(filter(None, end)) for end in ends) + "'"
            yield f"edge '{strings.get('source')}:{strings.get('dest')}'"
        elif name := next((strings[key] for key in ("name", "layer_name", "layer") if key in strings), None):
            yield f"{self.name} '{name}'"
        else:
            yield self.name


def with_line(message: str) -> str:
    """Turns "net.pbtxt: layer 'a': ..." into "net.pbtxt, line 7: layer 'a': ...", if exactly one entry matches."""
    name, _, problem = message.partition(": ")
    if name.lower().endswith(".pbtxt") and os.path.isfile(name) and os.path.getsize(name) <= MAX_SCANNED_BYTES:
        with contextlib.suppress(ConvnetError):
            if line := _line_of(problem, _scan(decode(read_bytes(name), name))):
                return f"{name}, line {line}: {problem}"
    return message


def _line_of(problem: str, entries: list[_Entry]) -> int | None:
    """Returns the line of the innermost entry that the start of `problem` names."""
    found = []
    for entry in entries:
        for label in entry.labels():
            if problem.startswith(label) and (separator := re.match(r": | ", problem[len(label) :])):
                found.append((entry, problem[len(label) + separator.end() :]))
                break
    if not found:  # Messages name a feature config's streams without their enclosing `input`.
        return next((_line_of(problem, entry.entries) for entry in entries if entry.name == "input"), None)
    if len(found) > 1:
        return None
    entry, rest = found[0]
    return _line_of(rest, entry.entries) or entry.line


def _scan(text: str) -> list[_Entry]:
    """Returns the top-level entries of a file that the parser has accepted."""
    stack, line, expects_value, in_list = [_Entry("", 0)], 1, False, False
    for token in _TOKEN.findall(text):
        entries = stack[-1].entries
        if token == "\n":
            line += 1
        elif token in "{<" and entries:
            if entries[-1].entries:  # This is the next message of a list.
                entries.append(_Entry(entries[-1].name, line))
            stack.append(entries[-1])
            expects_value = in_list = False
        elif token in "}>":
            del stack[max(len(stack) - 1, 1) :]
        elif token in ":[]":
            expects_value, in_list = token == ":", token == "["
        elif token[0] in "\"'" and entries:
            entries[-1].string, expects_value = entries[-1].string + token[1:-1], False
        elif token[0] != "#":
            if not (expects_value or in_list):
                entries.append(_Entry(token, line))
            expects_value = False
    return stack[0].entries
