"""Finds images, in a fixed order: in folders, by patterns and in tables. See docs/photos.md."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convnet.errors import ConvnetError, suggestion
from convnet.notices import warn
from convnet.photos.decoding import looks_like_photo
from convnet.photos.folders import files_matching, files_under, is_system_name, refuse_splits
from convnet.tables.file_lists import LIST_SUFFIXES, FileList, checked
from convnet.tables.labels import check_classes, check_letter_case, class_key, folders_above, labels_of, standard_labels
from convnet.tables.reader import DETECTED, Columns

# A file with one of these is meant to be a photo, so it is an error if it cannot be read as one.
SUFFIXES = """.jpg .jpeg .jpe .jfif .png .bmp .gif .ppm .pgm .pbm .pnm .webp .tif .tiff .jp2 .avif .heic .heif
    .jxl""".split()  # noqa: SIM905


class Labelled(NamedTuple):
    """Images and their classes. `origin` is the folder or the table."""

    origin: str
    paths: list[str]
    labels: list[str]

    @property
    def classes(self) -> list[str]:
        """The classes in order of name or, if all are numbers, of value."""
        names = set(self.labels)
        return sorted(names, key=lambda name: (int(name), name)) if _are_numbers(names) else sorted(names)

    def is_numbered_below(self, count: int) -> bool:
        return all(_is_below(label, count) for label in set(self.labels))

    def indices(self, classes: Sequence[str], count: int) -> list[int]:
        """Returns each label's index among `count` classes, whose names are `classes` if they have any."""
        labels, numbers = set(self.labels), {name: number for number, name in enumerate(classes)}
        by_key = {class_key(name): number for name, number in numbers.items()}
        numbers = {label: by_key[key] for label in labels if (key := class_key(label)) in by_key} | numbers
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


def find_photos(inputs: Iterable[str | os.PathLike[str]], columns: Columns = DETECTED) -> list[str]:
    """Returns the images of all inputs, each of which is an image, a folder, a pattern or a table."""
    photos, others, names = list[str](), list[str](), list(map(os.path.expanduser, inputs))
    for name in names:
        if os.path.isdir(name):
            if names[1:] and not (base := os.path.basename(name)).startswith(".") and is_system_name(base):
                continue  # a shell's * matched it
            found = list(_photos_among(files_under(name), others))
        elif os.path.exists(name):
            found = _listed(name, columns) if _is_list(name) else [name]
        elif matches := files_matching(name):
            found = list(_photos_among(matches, others))
        elif os.path.lexists(name):
            found = [name]
        elif name.startswith("hf:"):
            raise ConvnetError(f"'{name}' is a model, and comes before the photos.")
        else:
            raise ConvnetError(f"no file or folder matches '{name}' (the working directory is {Path.cwd()}).")
        if not found:
            raise _no_photos(name)
        photos += found
    _report(others)
    return photos


def find_labelled(origin: str, columns: Columns = DETECTED, known: Collection[str] = ()) -> Labelled:
    """Reads a folder with a folder for each class, or a table. Labels among `known` are classes, whatever they say."""
    if not os.path.exists(origin):
        raise ConvnetError(f"there is no folder or list '{origin}' (the working directory is {Path.cwd()}).")
    found, lines = (_in_class_folders(origin), None) if os.path.isdir(origin) else _in_table(origin, columns)
    if not found.paths:
        raise _no_photos(origin)
    exact = {label: label for label in known}
    found.labels[:] = map((standard_labels(found.labels) | exact).__getitem__, found.labels)
    labels, keys = list(dict.fromkeys(found.labels)), set(map(class_key, known))

    def place(label: str) -> str:
        row = found.labels.index(label)
        return f"{origin}, line {lines[row]}: '{found.paths[row]}'" if lines else found.paths[row]

    if lines:
        paths = dict(zip(found.labels, found.paths, strict=True))
        check_classes(labels, lambda label: class_key(label) in keys or label in folders_above(paths[label]), place)
    check_letter_case(labels, lambda label: class_key(label) in keys, place)
    return found


def _in_class_folders(folder: str) -> Labelled:
    found, others, flat, loose = Labelled(folder, [], []), list[str](), set[str](), list[str]()
    start = len(os.path.join(folder, ""))
    for path in _photos_among(files_under(folder), others):
        name, is_inside, rest = path[start:].partition(os.sep)
        if not is_inside:
            loose.append(path)
            continue
        found.paths.append(path)
        found.labels.append(label := os.fsencode(name).decode(errors="replace"))
        if os.sep not in rest:
            flat.add(label)
    refuse_splits(folder, dict.fromkeys(found.labels), flat)
    if loose:
        raise ConvnetError(f"{loose[0]} has no class; put the photos of each class in a folder of their own.")
    _report(others)
    return found


def _in_table(name: str, columns: Columns) -> tuple[Labelled, list[int]]:
    """Also returns the line of each image."""
    files = FileList(name, _has_photo_suffix, columns.image)
    entries = checked(files, list(files.entries()), may_be_missing=True)
    labels = labels_of(files, entries, columns.label)
    return Labelled(name, [entry.path for entry in entries], labels), [entry.row.line for entry in entries]


def _listed(name: str, columns: Columns) -> list[str]:
    files = FileList(name, _has_photo_suffix, columns.image)
    entries = checked(files, list(files.entries(takes_all=True)), may_be_missing=True)
    per_line = Counter(entry.row.line for entry in entries)
    if len(per_line) > 1 and set(per_line.values()) == {2}:
        raise files.table.error(
            entries[0].row.line,
            "each line has two images, as a list of images and masks does. Use --image-column 1 for the first of "
            "each, or put every image on a line of its own.",
        )
    return [entry.path for entry in entries]


def _no_photos(name: str) -> ConvnetError:
    return ConvnetError(f"'{name}' holds no photos; check the path.")


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() and len(name) < 20 for name in names)


def _is_below(label: str, count: int) -> bool:
    return _are_numbers([label]) and int(label) < count


def _has_photo_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def _is_list(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in LIST_SUFFIXES and not (os.path.isfile(path) and looks_like_photo(path))


def _photos_among(files: Iterable[str], others: list[str]) -> Iterator[str]:
    for path in files:
        if _has_photo_suffix(path) or (os.path.isfile(path) and looks_like_photo(path)):
            yield path
        else:
            others.append(path)


def _report(others: Sequence[str]) -> None:
    if others:
        more = f" and {len(others) - 1:,} more files, which are not photos" if others[1:] else ", which is not a photo"
        warn(f"skipped {others[0]}{more}.")
