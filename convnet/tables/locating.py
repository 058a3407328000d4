"""Finds the files that a table names, by their paths or by ids without a file extension."""

import contextlib
import itertools
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from convnet.errors import ConvnetError
from convnet.photos.folders import subfolders
from convnet.tables.reader import shown

MAX_SEARCHED_FOLDERS = 200

IsWanted = Callable[[str], bool]  # tells from a name whether it is a file of the expected kind


class Locator:
    """Looks for a table's files in `folders`. With `ids_of`, a cell may lack the file extension of such a file."""

    def __init__(self, folders: Sequence[str], ids_of: IsWanted | None = None) -> None:
        self.folders, self.ids_of = [os.path.join(folder, "") for folder in folders], ids_of
        self._names: dict[str, dict[str, list[str]]] = {}

    def matches(self, cell: str) -> list[str]:
        """Returns every file that the cell may mean."""
        found: list[str] = []
        for folder in self.folders if cell else ():
            for spelling in _spellings(cell):
                path = spelling if spelling[0] == os.sep else folder + spelling
                if path in found:
                    break
                if files := [path] if os.path.isfile(path) else self._with_extension(path):
                    found += files
                    break
        return found

    def find(self, cell: str) -> str | None:
        """Returns the file that the cell means, if there is one. Two different files are an error."""
        first, *others = self.matches(cell) or [""]
        for other in others:
            if not os.path.samefile(first, other):
                remedy = "write absolute paths, or run the command from the list's folder"
                if os.path.dirname(first) == os.path.dirname(other):
                    remedy = "add the file extension"
                both = f"{os.path.abspath(first)} and {os.path.abspath(other)}"
                raise ConvnetError(f"{shown(cell)} names both {both}; {remedy}.")
        return first or None

    def _with_extension(self, path: str) -> list[str]:
        if not self.ids_of:
            return []
        folder, stem = os.path.split(path)
        if folder not in self._names:
            names = self._names.setdefault(folder, {})
            with contextlib.suppress(OSError):
                for name in filter(self.ids_of, sorted(os.listdir(folder or "."))):
                    names.setdefault(name.rpartition(".")[0], []).append(name)
        return [os.path.join(folder, name) for name in self._names[folder].get(stem, ())]


def default_folders(table: str) -> list[str]:
    """Returns the working directory and, if it is another, the table's own folder."""
    own = os.path.dirname(table)
    return ["", own] if os.path.isdir(own) and not os.path.samefile(own, ".") else [""]


def folders_below(table: str) -> Iterator[str]:
    """Yields the folders up to two levels below the table's own, such as Kaggle's `train_images`."""
    children = subfolders(os.path.dirname(table))
    grandchildren = itertools.chain.from_iterable(map(subfolders, children))
    return itertools.islice(itertools.chain(children, grandchildren), MAX_SEARCHED_FOLDERS)


def _spellings(path: str) -> list[str]:
    """A list may come from Windows, or from macOS with its own form of accents."""
    if path.isascii() and path[0] != "~" and "\\" not in path:
        return [path]
    spellings = [os.path.expanduser(path), path.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in spellings]
    return list(dict.fromkeys(spellings))
