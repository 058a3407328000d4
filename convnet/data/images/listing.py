"""Finds images, in a fixed order: in folders, by patterns and in tables. See docs/guides/image-folders.md."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.folders import files_matching, files_under, is_system_name, refuse_splits
from convnet.data.images.decoding import looks_like_image
from convnet.data.tables.classes import (
    check_classes,
    check_letter_case,
    class_key,
    number_in,
    standard_labels,
    without_comment,
)
from convnet.data.tables.file_lists import LIST_SUFFIXES, FileList
from convnet.data.tables.labels import labels_of
from convnet.data.tables.reader import DETECTED, Columns, Row
from convnet.data.tables.targets import TargetTable
from convnet.data.targets import Targets, are_numbers, from_tags, sorted_names
from convnet.support.errors import ConvnetError, suggestion
from convnet.support.notices import warn
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION

# A file with one of these extensions is meant to be an image, so it is an error if it cannot be read as one.
SUFFIXES = """.jpg .jpeg .jpe .jfif .png .bmp .gif .ppm .pgm .pbm .pnm .webp .tif .tiff .jp2 .avif .heic .heif
    .jxl .hif .j2k .jpf .jpx .apng""".split()  # noqa: SIM905
MAX_CONFLICTING_FRACTION = 0.02  # If more of the images have several labels, the table has a row for each tag.


class LabeledImages(NamedTuple):
    """Holds the paths of images and their labels. `origin` is the folder or the table that lists them."""

    origin: str
    paths: list[str]
    labels: list[str]

    @property
    def classes(self) -> list[str]:
        """Returns the classes, sorted by name or, if all are numbers, by value."""
        return sorted_names(self.labels)

    def is_numbered_below(self, count: int) -> bool:
        return all(_is_below(label, count) for label in set(self.labels))

    def indices(self, classes: Sequence[str], count: int) -> list[int]:
        """Returns each label's index among `count` classes, whose names are `classes` if they have any."""
        labels, numbers = set(self.labels), {name: number for number, name in enumerate(classes)}
        by_key = _synonyms(classes) | {class_key(name): number for name, number in numbers.items()}
        numbers = {label: by_key[key] for label in labels if (key := class_key(label)) in by_key} | numbers
        if twice := sorted(name for name, uses in Counter(classes).items() if uses > 1 and name in labels):
            raise ConvnetError(
                f"{self.origin}: the model has several classes named '{twice[0]}'; label the images by the classes' "
                "indices, or give the classes other names."
            )
        if labels <= numbers.keys():
            return [numbers[label] for label in self.labels]
        may_be_indices = not classes or (are_numbers(labels) and not are_numbers(classes))
        if may_be_indices and self.is_numbered_below(count):
            return [int(label) for label in self.labels]
        unknown = {label for label in labels - numbers.keys() if not (may_be_indices and _is_below(label, count))}
        row, label = next((row, label) for row, label in enumerate(self.labels) if label in unknown)
        remedy = suggestion(label, classes) if classes else f"They are numbered from 0 to {count - 1}."
        if re.fullmatch(r"n\d{8}", label):
            remedy = "For WordNet ids, give `convnet evaluate` the model's list of them with --class-names."
        elif unknown == labels:
            remedy += " For other classes, make a new head with `convnet import --classes`."
        raise ConvnetError(f"{self.origin}: the class '{label}' of {self.paths[row]} is not the model's. {remedy}")


class ImageTargets(NamedTuple):
    """Holds the paths of images, and their tags or values."""

    origin: str
    paths: list[str]
    targets: Targets


Listing = LabeledImages | ImageTargets


def find_images(inputs: Iterable[str | os.PathLike[str]], columns: Columns = DETECTED) -> list[str]:
    """Returns the images of all inputs, each of which is an image, a folder, a pattern or a table."""
    images, others, names = list[str](), list[str](), list(map(os.path.expanduser, inputs))
    for name in names:
        if has_image_suffix(name) and os.path.isfile(name):  # A shell's * may give many, so this takes one stat.
            found = [name]
        elif os.path.isdir(name):
            if len(names) > 1 and not (base := os.path.basename(name)).startswith(".") and is_system_name(base):
                continue  # A shell's * matched it.
            found = list(_images_among(files_under(name), others))
        elif os.path.exists(name):
            found = _listed(name, columns) if _is_list(name) else [name]
        elif matches := files_matching(name):
            found = list(_images_among(matches, others))
        elif os.path.lexists(name):
            found = [name]
        elif name.startswith("hf:"):
            raise ConvnetError(f"'{name}' is a model, and comes before the images.")
        else:
            raise ConvnetError(f"no file or folder matches '{name}' (the working directory is {Path.cwd()}).")
        if not found:
            raise _no_images(name)
        images += found
    _report(others)
    return images


def find_labeled(origin: str, columns: Columns = DETECTED, known: Collection[str] = ()) -> LabeledImages:
    """Reads a folder with a folder for each class, or a table. Labels among `known` are classes, whatever they say."""
    _require(origin)
    known = set(known)
    return _in_class_folders(origin, known) if os.path.isdir(origin) else _in_table(origin, columns, known)


def find_targets(origin: str, columns: Columns, task: str | None, known: Sequence[str] = ()) -> Listing:
    """Reads a folder or a table for a task other than segmentation. Without a `task`, the data must make it clear."""
    _require(origin)
    if task != CLASSIFICATION and not os.path.isdir(origin):
        table = TargetTable(FileList(origin, has_image_suffix, columns.image), columns.label, known)
        if (task := task or table.task()) != CLASSIFICATION:
            targets = table.values() if task == REGRESSION else table.tags()
            return ImageTargets(origin, table.paths, targets)
    images = find_labeled(origin, columns, known)
    if task == MULTILABEL:
        return ImageTargets(origin, images.paths, from_tags(f"'{origin}'", [[label] for label in images.labels]))
    if task == REGRESSION:
        if words := [label for label in images.classes if number_in(label) is None]:
            raise ConvnetError(
                f"'{origin}' has the class '{words[0]}', but a regression needs a number for each image; list the "
                "images and their values in a table."
            )
        values = np.array([[float(number_in(label) or 0)] for label in images.labels])
        return ImageTargets(origin, images.paths, Targets(f"'{origin}'", task, [], values))
    return images


def _require(origin: str) -> None:
    if not os.path.exists(origin):
        raise ConvnetError(f"there is no folder or list '{origin}' (the working directory is {Path.cwd()}).")


def _in_class_folders(folder: str, known: set[str]) -> LabeledImages:
    paths, names, others, flat, loose = list[str](), list[str](), list[str](), set[str](), list[str]()
    start = len(os.path.join(folder, ""))
    for path in _images_among(files_under(folder), others):
        name, is_inside, rest = path[start:].partition(os.sep)
        if not is_inside:
            loose.append(path)
            continue
        paths.append(path)
        names.append(name)
        if os.sep not in rest:
            flat.add(name)
    refuse_splits(folder, dict.fromkeys(names), flat)
    if loose:
        remedy = "put the images of each class in a folder of their own, or name a table of images and labels"
        raise ConvnetError(f"{loose[0]} has no class; {remedy}.")
    if not paths:
        raise _no_images(folder)
    _report(others)
    labels = _classes_of(names, known, lambda name: os.fsencode(name).decode(errors="replace"))
    check_letter_case(list(dict.fromkeys(labels)), known, lambda label: paths[labels.index(label)])
    return LabeledImages(folder, paths, labels)


def _in_table(name: str, columns: Columns, known: set[str]) -> LabeledImages:
    files, paths, rows = FileList(name, has_image_suffix, columns.image), list[str](), list[Row]()
    for path, row in files.rows(may_be_missing=True):
        paths.append(path)
        rows.append(row)
    labels = _classes_of(labels_of(files, rows, columns.label), known, without_comment)
    examples, keys = dict(zip(labels, paths, strict=True)), set(map(class_key, known))

    def is_meant(label: str) -> bool:
        """Returns whether the label is a class whatever it says: the model has it, or it names its image's folder."""
        return class_key(label) in {*map(class_key, Path(examples[label]).parts[:-1])} or class_key(label) in keys

    def location(label: str) -> str:
        at = labels.index(label)
        return f"{name}, line {rows[at].line}: '{paths[at]}'"

    check_classes(list(examples), is_meant, location)
    check_letter_case(list(examples), known, location)
    if len(first_labels := dict(zip(reversed(paths), reversed(labels), strict=True))) < len(paths):
        seconds = {paths[at]: at for at in reversed(range(len(paths))) if labels[at] != first_labels[paths[at]]}
        if len(seconds) > max(MAX_CONFLICTING_FRACTION * len(first_labels), 1):
            at = min(seconds.values())
            raise files.table.error(
                rows[at].line,
                f"'{paths[at]}' has a second label, as {len(seconds):,} images do, but an image has one class. Keep "
                "one row for each image.",
            )
    return LabeledImages(name, paths, labels)


def _classes_of(labels: list[str], known: set[str], clean: Callable[[str], str]) -> list[str]:
    """Returns each label's class. One that is `known` stays as it is written."""
    cleaned = {label: clean(label) for label in set(labels)}
    standard = standard_labels(cleaned.values())
    classes = {label: label if label in known else standard[text] for label, text in cleaned.items()}
    return [classes[label] for label in labels]


def _listed(name: str, columns: Columns) -> list[str]:
    files, paths, lines = FileList(name, has_image_suffix, columns.image), list[str](), list[int]()
    for path, row in files.rows(may_be_missing=True, takes_all=True):
        paths.append(path)
        lines.append(row.line)
    if lines[2:] and lines[::2] == lines[1::2] and 2 * len(set(lines)) == len(paths):
        raise files.table.error(
            lines[0],
            "each line has two images, as a list of images and masks does. Use --image-column 1 for the first of "
            "each, or put every image on a line of its own.",
        )
    return paths


def _synonyms(classes: Sequence[str]) -> dict[str, int]:
    """Returns the words that name just one class, such as `great_white_shark` for "great white shark, man-eater"."""
    owners: dict[str, set[int]] = {}
    for number, name in enumerate(classes):
        for part in (part for part in name.split(", ") if number_in(part) is None):
            for spelling in (part, part.replace(" ", "_")):
                owners.setdefault(class_key(spelling), set()).add(number)
    return {key: min(numbers) for key, numbers in owners.items() if len(numbers) == 1}


def _no_images(name: str) -> ConvnetError:
    return ConvnetError(f"'{name}' holds no images; check the path.")


def _is_below(label: str, count: int) -> bool:
    return are_numbers([label]) and int(label) < count


def has_image_suffix(path: str) -> bool:
    return path[path.rfind(".") :].lower() in SUFFIXES


def _is_list(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in LIST_SUFFIXES and not (os.path.isfile(path) and looks_like_image(path))


def _images_among(files: Iterable[str], others: list[str]) -> Iterator[str]:
    for path in files:
        if has_image_suffix(path) or (os.path.isfile(path) and looks_like_image(path)):
            yield path
        else:
            others.append(path)


def _report(others: Sequence[str]) -> None:
    if others:
        more = f" and {len(others) - 1:,} more files, which are not images" if others[1:] else ", which is not an image"
        warn(f"skipped {others[0]}{more}.")
