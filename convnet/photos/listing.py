"""Finds photos, in a fixed order: in folders, by patterns and in lists. See docs/photos.md."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convnet.errors import ConvnetError, suggestion
from convnet.notices import warn
from convnet.photos.decoding import looks_like_photo
from convnet.text import numbered_lines

# A file with one of these is meant to be a photo, so it is an error if it cannot be read as one.
SUFFIXES = """.jpg .jpeg .jpe .jfif .png .bmp .gif .ppm .pgm .pbm .pnm .webp .tif .tiff .jp2 .avif .heic .heif
    .jxl""".split()  # noqa: SIM905
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", "")
_SEPARATOR = re.compile(r"\s*[\t,;]\s*|\s+")


class Labelled(NamedTuple):
    """`origin` is the folder or the list."""

    origin: str
    paths: list[str]
    labels: list[str]

    @property
    def classes(self) -> list[str]:
        """In order of name or, if all are numbers, of value."""
        names = set(self.labels)
        return sorted(names, key=lambda name: (int(name), name)) if _are_numbers(names) else sorted(names)

    def is_numbered_below(self, count: int) -> bool:
        return all(_is_below(label, count) for label in set(self.labels))

    def indices(self, classes: Sequence[str], count: int) -> list[int]:
        """Among so many classes, which may have names."""
        numbers, labels = {name: number for number, name in enumerate(classes)}, set(self.labels)
        if labels <= numbers.keys():
            return [numbers[label] for label in self.labels]
        if self.is_numbered_below(count) and not (classes and _are_numbers(classes)):
            return [int(label) for label in self.labels]
        row = next(
            (row for row, label in enumerate(self.labels) if label not in numbers and not _is_below(label, count)), 0
        )
        label = self.labels[row]
        remedy = suggestion(label, classes) if classes else f"They are numbered from 0 to {count - 1}."
        raise ConvnetError(f"{self.origin}: the class '{label}' of {self.paths[row]} is not the model's. {remedy}")


def find_photos(inputs: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Each input is a photo, a folder, a pattern or a list."""
    photos: list[str] = []
    others: list[str] = []
    for name in map(os.path.expanduser, inputs):
        if os.path.isdir(name):
            found = list(_photos_among(_files_under(name), others))
        elif os.path.exists(name):
            found = [path for _, path, _ in _entries(name)] if _is_list(name) else [name]
        elif matches := sorted(glob.glob(name, recursive=True)):
            files = (file for match in matches for file in (_files_under(match) if os.path.isdir(match) else [match]))
            found = list(_photos_among(dict.fromkeys(files), others))
        elif os.path.lexists(name):
            found = [name]
        else:
            raise ConvnetError(f"no file or folder matches '{name}' (the working directory is {Path.cwd()}).")
        if not found:
            raise ConvnetError(f"'{name}' holds no photos; check the path.")
        photos += found
    _report(others)
    return photos


def find_labelled(origin: str) -> Labelled:
    """From a folder with a folder for each class, or a list."""
    if not os.path.exists(origin):
        raise ConvnetError(f"there is no folder or list '{origin}' (the working directory is {Path.cwd()}).")
    found = _in_class_folders(origin) if os.path.isdir(origin) else _in_list(origin)
    if not found.paths:
        raise ConvnetError(f"'{origin}' holds no photos; check the path.")
    return found


def _in_class_folders(folder: str) -> Labelled:
    found, others = Labelled(folder, [], []), list[str]()
    for path in _photos_among(_files_under(folder), others):
        label, is_inside, _ = path[len(os.path.join(folder, "")) :].partition(os.sep)
        if not is_inside:
            raise ConvnetError(f"{path} has no class; put the photos of each class in a folder of their own.")
        found.paths.append(path)
        found.labels.append(os.fsencode(label).decode(errors="replace"))
    _report(others)
    return found


def _in_list(name: str) -> Labelled:
    found = Labelled(name, [], [])
    for number, path, label in _entries(name):
        if not label:
            raise ConvnetError(f"{name}, line {number}: '{path}' has no label; write it after the path.")
        found.paths.append(path)
        found.labels.append(label)
    return found


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() and len(name) < 20 for name in names)


def _is_below(label: str, count: int) -> bool:
    return _are_numbers([label]) and int(label) < count


def _has_photo_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def _is_list(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in LIST_SUFFIXES and not (os.path.isfile(path) and looks_like_photo(path))


def _files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """In order of name at each level, without hidden ones. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ConvnetError(f"cannot list '{folder}': {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # the latter needs no system call
        yield from _files_under(entry.path, above | {real}) if is_folder else [entry.path]


def _photos_among(files: Iterable[str], others: list[str]) -> Iterator[str]:
    for path in files:
        if _has_photo_suffix(path) or (os.path.isfile(path) and looks_like_photo(path)):
            yield path
        else:
            others.append(path)


def _report(others: Sequence[str]) -> None:
    if others:
        more = f" and {len(others) - 1:,} more files, which are not photos" if others[1:] else ", which is not a photo"
        warn(f"passed over {others[0]}{more}.")


def _entries(name: str) -> Iterator[tuple[int, str, str]]:
    """A line's number, path and label. A first line that names no photo is a header."""
    folder = os.path.dirname(name)
    lines = [(number, line.rstrip("\t,; ")) for number, line in numbered_lines(Path(name))]
    for position, (number, line) in enumerate(
        entry for entry in lines if entry[1] and not _is_comment(entry[1], folder)
    ):
        path, label = _split(line, folder)
        if position or os.path.exists(path) or _has_photo_suffix(path) or os.sep in line:
            yield number, path, label


def _is_comment(line: str, folder: str) -> bool:
    return line.startswith("#") and not os.path.exists(_split(line, folder)[0])


def _split(line: str, folder: str) -> tuple[str, str]:
    """Paths and labels may hold spaces and commas, so the path is the longest start of the line that is a file."""
    cuts = [(line[: gap.start()], line[gap.end() :]) for gap in _SEPARATOR.finditer(line)] + [(line, "")]
    cuts = [(_unquoted(path), _unquoted(label)) for path, label in cuts]
    likely = [cut for cut in cuts if _has_photo_suffix(cut[0])]
    for path, label in [*reversed(likely), *reversed(cuts)]:
        for spelling in (os.path.expanduser(path), path.replace("\\", "/")):
            for place in (spelling, os.path.join(folder, spelling)):
                if os.path.isfile(place):
                    return place, label
    return (likely or cuts)[0]


def _unquoted(field: str) -> str:
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    return field[1:-1].replace(2 * field[0], field[0]) if is_quoted else field
