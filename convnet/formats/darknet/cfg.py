"""Parses Darknet's .cfg, which has sections of keys whose numbers are read as C reads them."""

import difflib
import math
import re
from pathlib import Path

from convnet.formats.pbtxt import limits
from convnet.support.errors import ConvnetError
from convnet.support.text import read_lines

MAX_INTEGER = 1 << 24
ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "lrn": "normalization",
}
_INTEGER, _REAL = re.compile(r"[+-]?[0-9]{1,30}"), re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Section:
    """Holds one section. A key without a default is required. `notes` warns where Darknet reads it unexpectedly."""

    def __init__(self, path: Path, line: int, kind: str) -> None:
        self.kind, self.location = ALIASES.get(kind, kind), f"{path}, line {line}"
        self._path = path
        self._entries: dict[str, tuple[int, str]] = {}
        self._read: set[str] = set()
        self.notes: dict[str, None] = {}  # It serves as an ordered set.

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def add(self, line: int, key: str, value: str) -> None:
        """Adds a key. If it is repeated, the first value wins."""
        if self._entries.setdefault(key, (line, value))[1] != value:
            self.note(f"{key[:40]} is set again on line {line}; as in Darknet, the first value counts.")

    def note(self, text: str) -> None:
        self.notes[f"{self._path}: {text}"] = None

    def word(self, key: str, default: str | None = None) -> str:
        self._read.add(key)
        if key in self._entries:
            return self._entries[key][1]
        if default is None:
            raise ConvnetError(f"it needs the key '{key}'; add it.")
        return default

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self._integer(key, self.word(key, None if default is None else str(default)), minimum)

    def integers(self, key: str) -> list[int]:
        return [self._integer(key, word, -MAX_INTEGER) for word in self.word(key).split(",")]

    def flag(self, key: str) -> bool:
        return bool(self.integer(key, 0, -MAX_INTEGER))

    def real(self, key: str, default: float) -> float:
        if not math.isfinite(value := float(self._number_prefix(key, self.word(key, str(default)), _REAL))):
            raise ConvnetError(f"{self.quote(key)} is out of range; correct it.")
        return value

    def quote(self, key: str) -> str:
        line, value = self._entries[key]
        return f"{key[:40]}={value[:40]} on line {line}"

    def unread_keys(self) -> list[str]:
        return [key for key in self._entries if key not in self._read]

    def intended_key(self, key: str) -> str | None:
        """Returns the missing key that `key` stands for, in another letter case or as a misspelled activation."""
        is_activation = difflib.get_close_matches(key[:40].lower(), ["activation"], cutoff=0.8)
        meant = "activation" if is_activation else key.lower()
        return meant if meant in self._read and meant not in self else None

    def _integer(self, key: str, word: str, minimum: int) -> int:
        if not minimum <= (value := int(self._number_prefix(key, word, _INTEGER))) <= MAX_INTEGER:
            raise ConvnetError(f"{self.quote(key)} must be from {minimum} to {MAX_INTEGER}.")
        return value

    def _number_prefix(self, key: str, word: str, number: re.Pattern[str]) -> str:
        """Returns the longest prefix of `word` that is a number."""
        if not (start := number.match(word)):
            raise ConvnetError(f"{self.quote(key)} is not a number; correct it.")
        if not re.match(r"(\.0*)?($|[#;])", word[start.end() :]):
            self.note(f"{self.quote(key)} is read as {start[0]}, as in Darknet.")
        return start[0]


def read_sections(path: Path) -> list[Section]:
    """Returns the [net] section, followed by the sections of the layers."""
    sections: list[Section] = []
    for number, text in enumerate(map(str.strip, read_lines(path)), 1):
        line = re.sub(r"[\s\ufeff\u200b]", "", text)
        if not line or line.startswith(("#", ";")):
            continue
        if header := re.fullmatch(r"\[(.*?)\]([#;].*)?", line):
            sections.append(Section(path, number, header[1][:40]))
        elif not sections:
            raise ConvnetError(f"{path}, line {number}: a Darknet .cfg starts with [net], not '{text[:40]}'.")
        elif "=" in line and not line.startswith("["):
            sections[-1].add(number, *line.split("=", 1))
        else:
            raise ConvnetError(f"{path}, line {number}: '{text[:40]}' is neither [section] nor key=value; correct it.")
    if not sections or sections[0].kind != "net":
        raise ConvnetError(f"{path}: a Darknet .cfg starts with [net]; add that section, with the input's size.")
    limits.check_count("layer", len(sections), f"{path}: ")
    return sections
