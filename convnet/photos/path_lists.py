"""The original's lists of images or videos, whose order must match another stream's rows. See docs/data.md."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from convnet.errors import ConvnetError
from convnet.notices import warn
from convnet.photos.listing import SEPARATOR, locate, unquoted
from convnet.text import numbered_lines

LONGEST_PATH = 1024
_ENDING = re.compile(r"""\.[A-Za-z]\w{1,3}["']?(?=$|[\s,;])""")


def read_paths(name: str | Path, may_be_missing: bool = False) -> list[str]:
    """A line has any number of paths, and perhaps a label after them, which is passed over."""
    if os.path.isdir(name):
        raise ConvnetError(f"'{name}' is a folder; name a text file that lists its files, a line each.")
    paths, headings, folders = list[str](), 0, list(dict.fromkeys(("", os.path.dirname(name))))
    for number, written in numbered_lines(Path(name)):
        line = written.rstrip("\t,; ")
        for position, (text, path) in enumerate(_parts(line, folders)):
            if path:
                paths.append(path)
            elif text.startswith("#") or (position and not _is_like_path(text)):
                break
            elif not paths and not _is_like_path(text):
                headings += 1
            elif may_be_missing:
                paths.append(unquoted(text))
            else:
                raise ConvnetError(
                    f"{name}, line {number}: there is no file '{unquoted(text)[:200]}'. Paths are tried from the "
                    f"working directory, {Path.cwd()}, and then from the list's folder."
                )
    if not paths:
        raise ConvnetError(f"{name} names no file that exists; list the files in it, a line each.")
    if headings > 1 or (headings and not _is_like_path(os.path.basename(paths[0]))):
        warn(f"{name}: passed over its first {f'{headings} lines' if headings > 1 else 'line'}, which names no file.")
    return paths


def _parts(line: str, folders: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each as written, and the file that it names, if any. Paths may hold spaces and commas."""
    start = 0
    while start < len(line):
        text, path = _first_part(line[start : start + LONGEST_PATH], folders)
        yield text, path
        start += len(text)
        start = gap.end() if (gap := SEPARATOR.match(line, start)) else start


def _first_part(text: str, folders: list[str]) -> tuple[str, str | None]:
    """All of it, if that is a file; or the shortest start that is one; or else what looks like a path."""
    for end in _ends(text):
        for folder in folders:
            if path := locate(unquoted(text[:end]), folder):
                return text[:end], path
    return text[: ending.end()] if (ending := _ENDING.search(text)) else text, None


def _ends(text: str) -> Iterator[int]:
    yield len(text)
    yield from (gap.start() for gap in SEPARATOR.finditer(text) if gap.start())


def _is_like_path(text: str) -> bool:
    return bool(_ENDING.search(text) or re.match(r"\S*[/\\]", text))
