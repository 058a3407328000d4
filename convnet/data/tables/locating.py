"""Finds the files that a table names, by their paths or by ids, which are the last parts of paths."""

import contextlib
import filecmp
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from convnet.data.folders import entries_of
from convnet.data.tables.reader import shown
from convnet.support.errors import ConvnetError

MAX_SEARCHED_DEPTH, MAX_SEARCHED_FOLDERS = 3, 2000

IsWanted = Callable[[str], bool]  # This tells from a name whether it is a file of the expected kind.


class Locator:
    """Looks for a table's files in `folders`. With `ids_of`, a cell may lack the file extension of such a file."""

    remedy = "write absolute paths, or run the command from the list's folder"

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
        """Returns the file that the cell means, if there is one. Two files that differ are an error."""
        first, *others = self.matches(cell) or [""]
        for other in others:
            if not (os.path.samefile(first, other) or filecmp.cmp(first, other, shallow=False)):
                remedy = "add the file extension" if os.path.dirname(first) == os.path.dirname(other) else self.remedy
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


class Search(Locator):
    """Looks for ids among the files below a table's folder, such as those in Kaggle's `train_images`."""

    remedy = "write the folder before each name, or move the table into the right folder"

    def __init__(self, table: str, is_wanted: IsWanted) -> None:
        super().__init__([os.path.dirname(table)], is_wanted)
        self._title = os.path.splitext(os.path.basename(table))[0].casefold()
        self._files, self._indexes = _files_below(self.folders[0], is_wanted), dict[int, dict[str, list[str]]]()

    def matches(self, cell: str) -> list[str]:
        name = standard_id(cell).lstrip("/")
        if (depth := name.count("/") + 1) > MAX_SEARCHED_DEPTH + 1:
            return []
        if depth not in self._indexes:
            index = self._indexes[depth] = {}
            for path in self._files:
                for key in ids_of_path(path, depth):
                    index.setdefault(key, []).append(path)
        return self._indexes[depth].get(name, [])

    def narrow(self, cells: Iterable[str]) -> None:
        """If these ids fit several files, keeps to the folders that are named most like the table, such as `train`."""

        def likeness(path: str) -> int:
            folders = os.path.dirname(path).removeprefix(self.folders[0]).casefold()
            return sum(word in self._title for word in set(re.findall(r"[a-z]{3,}", folders)))

        if doubtful := [path for cell in cells if len(paths := self.matches(cell)) > 1 for path in paths]:
            best = max(map(likeness, doubtful))
            self._files, self._indexes = [path for path in self._files if likeness(path) >= best], {}


def standard_id(name: str) -> str:
    """Returns the spelling in which ids are compared. Spreadsheets drop the zeros of 007, and pandas may write 7.0."""
    if (number := name.removesuffix(".0")).isdecimal():
        return number.lstrip("0") or "0"
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def ids_of_path(path: str, depth: int) -> tuple[str, ...]:
    """Returns the last `depth` parts of a path as an id, with its file extension and without."""
    name = standard_id("/".join(path.rsplit(os.sep, depth)[-depth:]))
    stem, dot, extension = name.rpartition(".")
    return (name, standard_id(stem)) if dot and "/" not in extension else (name,)


def default_folders(table: str) -> list[str]:
    """Returns the working directory and, if it is another, the table's own folder."""
    own = os.path.dirname(table)
    return ["", own] if os.path.isdir(own) and not os.path.samefile(own, ".") else [""]


def _files_below(root: str, is_wanted: IsWanted) -> list[str]:
    files, folders = list[str](), [(root, 0)]
    for folder, depth in folders:
        with contextlib.suppress(ConvnetError):  # A folder that cannot be listed is skipped.
            for entry in entries_of(folder or "."):
                if is_wanted(entry.name) and not entry.is_dir(follow_symlinks=False):
                    files.append(folder + entry.name)
                elif depth < MAX_SEARCHED_DEPTH and len(folders) < MAX_SEARCHED_FOLDERS and os.path.isdir(entry):
                    folders.append((folder + entry.name + os.sep, depth + 1))
    return files


def _spellings(path: str) -> list[str]:
    """Returns the ways to spell a path. A list may come from Windows, or from macOS with its own form of accents."""
    if path.isascii() and path[0] != "~" and "\\" not in path:
        return [path]
    spellings = [os.path.expanduser(path), path.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in spellings]
    return list(dict.fromkeys(spellings))
