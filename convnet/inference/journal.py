"""Defines the journal of an unfinished extraction. See docs/reference/files.md.

Each line is a CRC-32 in hexadecimal, a space and a JSON object. The checksum covers the objects of all lines so far.
The first line is a `Header`, and each of the others is an `Entry`.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

FORMAT_VERSION = 1


class Header(NamedTuple):
    """Says what made the rows. For each layer, it has the rows that there is room for, and where they start."""

    settings: dict[str, Any]
    capacities: list[int]
    offsets: list[int]
    format_version: int = FORMAT_VERSION


class Progress(NamedTuple):
    """Marks a point from which a run can resume."""

    inputs: int  # the images or samples that are done, in all
    stamp: str  # a digest of the input files since the entry before
    precision: str
    skipped: Sequence[tuple[int, str]] = ()  # the index and the problem of each image skipped since the entry before


class Entry(NamedTuple):
    """Adds to a `Progress` each layer's rows in all, and the CRC-32 of all their bytes."""

    progress: Progress
    rows: list[int]
    checksums: list[int]


class Position(NamedTuple):
    """Holds the journal's length in bytes after a line, and that line's checksum."""

    length: int = 0
    checksum: int = 0


def encode(item: Header | Entry, previous: Position) -> tuple[bytes, Position]:
    """Returns the line that follows the position `previous`, and the position after it."""
    fields = item._asdict()
    if isinstance(item, Entry):
        fields = fields.pop("progress")._asdict() | fields
    text = json.dumps(fields, separators=(",", ":")).encode()
    line = b"%08x %s\n" % (checksum := zlib.crc32(text, previous.checksum), text)
    return line, Position(previous.length + len(line), checksum)


def decode(data: bytes) -> tuple[Header | None, list[tuple[Entry, Position]]]:
    """Returns what precedes the first torn or damaged line. A journal of another version has no header."""
    lines = _intact_lines(data)
    first, _ = next(lines, ({}, None))
    if first.get("format_version") != FORMAT_VERSION:
        return None, []
    return Header(**first), [(_entry(**fields), position) for fields, position in lines]


def _entry(rows: list[int], checksums: list[int], **progress: Any) -> Entry:
    return Entry(Progress(**progress), rows, checksums)


def _intact_lines(data: bytes) -> Iterator[tuple[dict[str, Any], Position]]:
    position = Position()
    for line in data.split(b"\n")[:-1]:
        stated, _, text = line.partition(b" ")
        position = Position(position.length + len(line) + 1, zlib.crc32(text, position.checksum))
        if not text or stated != b"%08x" % position.checksum:
            return
        yield json.loads(text), position
