"""Finds the line of a config that a message is about, since protobuf's parser keeps no positions."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from convnet.support.exceptions import ConvnetError
from convnet.support.text import decode, read_bytes

MAX_SCANNED = 2 << 20  # bytes; a longer file was not typed
STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?"""  # an unclosed one too, or each quote would scan anew
_TOKEN = re.compile(rf"{STRING}|#.*|[\w.+-]+|[\n:{{}}<>\[\]]")


@dataclass
class _Entry:
    """A field as it is written: with a string, or with the fields between its braces."""

    name: str
    line: int
    string: str = ""
    entries: list["_Entry"] = field(default_factory=list)

    def labels(self) -> Iterator[str]:
        """What messages call it."""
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
    """Turns "net.pbtxt: layer 'a': ..." into "net.pbtxt, line 7: layer 'a': ...", where one place fits."""
    name, _, problem = message.partition(": ")
    if name.lower().endswith(".pbtxt") and os.path.isfile(name) and os.path.getsize(name) <= MAX_SCANNED:
        with contextlib.suppress(ConvnetError):
            if line := _line_of(problem, _scan(decode(read_bytes(name), name))):
                return f"{name}, line {line}: {problem}"
    return message


def _line_of(problem: str, entries: list[_Entry]) -> int | None:
    """That of the innermost entry that the start of `problem` names."""
    found = []
    for entry in entries:
        for label in entry.labels():
            if problem.startswith(label) and (joint := re.match(r": | ", problem[len(label) :])):
                found.append((entry, problem[len(label) + joint.end() :]))
                break
    if not found:  # a feature config's streams are named without the `input` round them
        return next((_line_of(problem, entry.entries) for entry in entries if entry.name == "input"), None)
    if len(found) > 1:
        return None
    entry, rest = found[0]
    return _line_of(rest, entry.entries) or entry.line


def _scan(text: str) -> list[_Entry]:
    """Of a file that the parser has accepted."""
    opened, line, expects_value, in_list = [_Entry("", 0)], 1, False, False
    for word in _TOKEN.findall(text):
        entries = opened[-1].entries
        if word == "\n":
            line += 1
        elif word in "{<" and entries:
            if entries[-1].entries:  # a further message of a list
                entries.append(_Entry(entries[-1].name, line))
            opened.append(entries[-1])
            expects_value = in_list = False
        elif word in "}>":
            del opened[max(len(opened) - 1, 1) :]
        elif word in ":[]":
            expects_value, in_list = word == ":", word == "["
        elif word[0] in "\"'" and entries:
            entries[-1].string, expects_value = entries[-1].string + word[1:-1], False
        elif word[0] != "#":
            if not (expects_value or in_list):
                entries.append(_Entry(word, line))
            expects_value = False
    return opened[0].entries
