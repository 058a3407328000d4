"""Finds the files that a table names, by their paths or by ids without a file extension."""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from convnet.errors import ConvnetError
from convnet.photos.folders import subfolders
from convnet.tables.reader import shown

MAX_SEARCHED_FOLDERS = 200


class Locator:
    """Resolves a table's cells against `folders`: by default, the working directory and the table's own folder.

    If it `takes_ids`, a cell may lack the file extension of a file that `is_wanted`.
    """

    def __init__(self, table: str, is_wanted: Callable[[str], bool], folders: Sequence[str] = ()) -> None:
        self._table, self._is_wanted, self.takes_ids = table, is_wanted, False
        own = os.path.dirname(table)
        self.folders = folders or ([""] if os.path.samefile(own or ".", ".") else ["", own])
        self._names: dict[str, dict[str, list[str]]] = {}

    def matches(self, cell: str) -> list[str]:
        """Returns every file that the cell may mean, with repeats if links lead to the same one."""
        found = []
        for folder in self.folders if cell else ():
            for spelling in _spellings(cell):
                path = os.path.join(folder, spelling)
                if files := [path] if os.path.isfile(path) else self._with_extension(path):
                    found += files
                    break
        return found

    def find(self, cell: str, line: int) -> str | None:
        """Returns the file that the cell means, if there is one. Two different files are an error."""
        first, *others = self.matches(cell) or [""]
        for other in others:
            if other != first and not os.path.samefile(first, other):
                remedy = "write absolute paths, or run the command from the list's folder"
                if os.path.dirname(first) == os.path.dirname(other):
                    remedy = "add the file extension"
                raise ConvnetError(
                    f"{self._table}, line {line}: {shown(cell)} names both {os.path.abspath(first)} and "
                    f"{os.path.abspath(other)}; {remedy}."
                )
        return first or None

    def in_subfolders(self) -> list["Locator"]:
        """Returns a locator for each folder up to two levels below the table's, as Kaggle's `train_images` is."""
        children = subfolders(os.path.dirname(self._table))[:MAX_SEARCHED_FOLDERS]
        below = itertools.chain(children, itertools.chain.from_iterable(map(subfolders, children)))
        folders = itertools.islice(below, MAX_SEARCHED_FOLDERS)
        return [Locator(self._table, self._is_wanted, [folder]) for folder in folders]

    @property
    def tried(self) -> str:
        return f"Paths are tried from the working directory, {Path.cwd()}, and from the list's folder."

    def _with_extension(self, path: str) -> list[str]:
        if not self.takes_ids:
            return []
        folder, stem = os.path.split(path)
        if folder not in self._names:
            self._names[folder] = {}
            for name in filter(self._is_wanted, _names_in(folder)):
                self._names[folder].setdefault(name.rpartition(".")[0], []).append(name)
        return [os.path.join(folder, name) for name in self._names[folder].get(stem, ())]


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or "."))
    except OSError:
        return []


def _spellings(path: str) -> list[str]:
    """A list may come from Windows, or from macOS with its own form of accents."""
    if path.isascii() and not re.search(r"^~|\\", path):
        return [path]
    spellings = [os.path.expanduser(path), path.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in spellings]
    return list(dict.fromkeys(spellings))
