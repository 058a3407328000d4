"""Finds photos, in a fixed order: in folders, by patterns and in lists. See docs/photos.md."""

import glob
import os
import re
import unicodedata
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
SEPARATOR = re.compile(r"\s*[\t,;]\s*|\s+")
_WHOLE_FLOAT = re.compile(r"\d{1,9}(?!\.000$)(\.0*)?|\d(\.\d+)?[eE]\+?0?\d")  # 1.000 may be a thousand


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
        may_be_indices = not classes or (_are_numbers(labels) and not _are_numbers(classes))
        if may_be_indices and self.is_numbered_below(count):
            return [int(label) for label in self.labels]
        unknown = {label for label in labels - numbers.keys() if not (may_be_indices and _is_below(label, count))}
        row, label = next((row, label) for row, label in enumerate(self.labels) if label in unknown)
        remedy = suggestion(label, classes) if classes else f"They are numbered from 0 to {count - 1}."
        if unknown == labels:
            remedy += " For other classes, make a new head with `convnet import --classes`."
        raise ConvnetError(f"{self.origin}: the class '{label}' of {self.paths[row]} is not the model's. {remedy}")


class _Entry(NamedTuple):
    """A line of a list. Its `label` is as written, after the `separator`."""

    path: str
    separator: str
    label: str
    exists: bool = False


def find_photos(inputs: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Each input is a photo, a folder, a pattern or a list."""
    photos: list[str] = []
    others: list[str] = []
    for name in map(os.path.expanduser, inputs):
        if os.path.isdir(name):
            found = list(_photos_among(_files_under(name), others))
        elif os.path.exists(name):
            found = [entry.path for entry in _entries(name).values()] if _is_list(name) else [name]
        elif matches := sorted(glob.glob(name, recursive=True)):
            files = (file for match in matches for file in (_files_under(match) if os.path.isdir(match) else [match]))
            found = list(_photos_among(dict.fromkeys(files), others))
        elif os.path.lexists(name):
            found = [name]
        elif name.startswith("hf:"):
            raise ConvnetError(f"'{name}' is a model, and comes before the photos.")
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
    found.labels[:] = map(_standard_labels(set(found.labels)).__getitem__, found.labels)
    spellings: dict[str, str] = {}
    for name in found.classes:
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            warn(f"{origin}: '{other}' and '{name}' are two classes; if they are one, spell them alike.")
            break
    return found


def _standard_labels(labels: set[str]) -> dict[str, str]:
    """Tables write 3 as 3.0, and macOS writes accents apart from their letters."""
    if not _are_numbers(labels) and all(_WHOLE_FLOAT.fullmatch(text) and float(text).is_integer() for text in labels):
        return {label: str(int(float(label))) for label in labels}
    return {label: unicodedata.normalize("NFC", label) for label in labels}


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
    for number, (path, separator, written, _) in _entries(name).items():
        if not (label := unquoted(written)):
            raise ConvnetError(f"{name}, line {number}: '{path}' has no label; write it after the path.")
        if label == written and any(mark in separator and mark in label for mark in "\t,;"):
            raise ConvnetError(
                f"{name}, line {number}: '{label}' is more than one column; keep the label's alone, or quote it."
            )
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


def _entries(name: str) -> dict[int, _Entry]:
    """By line number, without comments and any heading. A photo may be missing, but not all of them."""
    entries, headings = dict[int, _Entry](), list[int]()
    lines = {number: text for number, line in numbered_lines(Path(name)) if (text := line.rstrip("\t,; "))}
    for (number, line), entry in zip(lines.items(), _split_all(name, list(lines.values())), strict=True):
        if line.startswith("#") and not entry.exists:
            continue
        if entry.exists or _has_photo_suffix(entry.path) or os.sep in entry.path:
            entries[number] = entry
        elif entries:
            raise ConvnetError(f"{name}, line {number}: '{line[:200]}' names no photo; mend the line, or remove it.")
        else:
            headings.append(number)
    if not any(entry.exists for entry in entries.values()) and (suspects := list(entries) or headings[1:]):
        raise ConvnetError(
            f"{name}, line {suspects[0]}: '{lines[suspects[0]][:200]}' does not start with a file, nor does any other "
            f"line. The path is the first column, and is tried from the working directory, {Path.cwd()}, and from the "
            "list's folder."
        )
    if headings[1:]:
        warn(f"{name}: passed over its first {len(headings)} lines, which name no photo.")
    return entries


def _split_all(name: str, lines: Sequence[str]) -> list[_Entry]:
    """All from the working directory or, if more are found there, all from the list's folder."""
    here, folder = [_split(line, "") for line in lines], os.path.dirname(name)
    if os.path.samefile(folder or ".", "."):
        return here
    beside = [_split(line, folder) for line in lines]
    found_here, found_beside = (sum(entry.exists for entry in entries) for entries in (here, beside))
    if found_here == found_beside and any(b.exists and a.path != b.path for a, b in zip(here, beside, strict=True)):
        warn(f"{name}: its paths fit both its own folder and the working directory; the latter is used.")
    return beside if found_beside > found_here else here


def _split(line: str, folder: str) -> _Entry:
    """Paths and labels may hold spaces and commas, so the path is the longest start of the line that is a file."""
    cuts = [_Entry(unquoted(line[: gap.start()]), gap[0], line[gap.end() :]) for gap in SEPARATOR.finditer(line)]
    cuts.append(_Entry(unquoted(line), "", ""))
    likely = [cut for cut in cuts if _has_photo_suffix(cut.path)]
    for cut in [*reversed(likely), *reversed(cuts)]:
        if place := locate(cut.path, folder):
            return cut._replace(path=place, exists=True)
    return (likely or cuts)[0]


def locate(path: str, folder: str) -> str | None:
    """The file that a list means, which may come from Windows, or from macOS with its own form of accents."""
    spellings = [os.path.expanduser(path), path.replace("\\", "/")]
    if not path.isascii():
        spellings += [unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in spellings]
    places = (os.path.join(folder, spelling) for spelling in dict.fromkeys(spellings))
    return next(filter(os.path.isfile, places), None)


def unquoted(field: str) -> str:
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    return field[1:-1].replace(2 * field[0], field[0]) if is_quoted else field
