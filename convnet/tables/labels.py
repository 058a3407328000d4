"""The labels of a table of images: which column has them, and which of them are one class."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal

from convnet.errors import ConvnetError
from convnet.photos.folders import split_of
from convnet.tables import headers
from convnet.tables.file_lists import Entry, FileList
from convnet.tables.reader import MISSING, Table, is_index_key, shown

MIN_COMBINED_FRACTION = 0.05  # of the classes; ImageNet has "ski", "mask" and "ski mask", but few such
IF_THEY_ARE_CLASSES = "If these really are classes, rename them, or list them as the output layer's class_name fields."
_NUMBER = re.compile(r"[-+]?(\d{1,19}([.,]\d{0,30})?|\.\d{1,30}|\d(\.\d{1,30})?e[-+]\d{1,3})", re.ASCII | re.IGNORECASE)
_NO_NUMBER = re.compile(r"none|nil|missing|na|-?inf|[-?.\N{EN DASH}\N{EM DASH}]+", re.IGNORECASE)


def labels_of(files: FileList, entries: Sequence[Entry], choice: str = "") -> list[str]:
    """Returns each entry's label as it is written. `choice` names their column, which is otherwise detected."""
    table = files.table
    if not choice and _are_words_of_one_label(files, entries):
        labels = [_without_comment(" ".join(entry.row.cells[1:])) for entry in entries]
    else:
        column = table.column(choice) if choice else _detected_column(files, entries)
        if column == files.column:
            raise ConvnetError(f"{table.path}: column {table.describe([column])} has the images, not their labels.")
        width = len(table.header) or Counter(len(entry.row.cells) for entry in entries).most_common(1)[0][0]
        for _, _, row in entries:
            if len(row.cells) > max(width, column + 1) and (table.header or not choice):
                rest = shown(table.delimiter.join(row.cells[column:]))
                raise table.error(row.line, f"{rest} is more than one column; quote it, or remove the extra cell.")
        labels = [entry.row.cell(column) for entry in entries]
        labels = list(map({label: _without_comment(label) for label in set(labels)}.__getitem__, labels))
    return labels


def class_key(label: str) -> str:
    """Returns the spelling that labels share if they differ only in spacing, accents' form or number format."""
    label = _tidy(label)
    number = _number(label)
    return label if number is None else str(int(number)) if number == int(number) else str(number.normalize())


def standard_labels(labels: Iterable[str]) -> dict[str, str]:
    """Returns the class of each label. A zero-padded number keeps its zeros, unless it is also written otherwise."""
    keys = {label: class_key(label) for label in set(labels)}
    spellings = Counter(key for key, _ in {(key, _tidy(label)) for label, key in keys.items()})
    are_numbers = all(_number(key) is not None for key in keys.values())

    def standard(label: str, key: str) -> str:
        is_whole = bool(re.fullmatch(r"-?\d+", key))
        return key if spellings[key] > 1 or (are_numbers and is_whole and not label.isdecimal()) else label

    return {label: standard(_tidy(label), key) for label, key in keys.items()}


def check_classes(labels: Sequence[str], is_meant: Callable[[str], bool], place: Callable[[str], str]) -> None:
    """Refuses labels that are missing, real-valued or lists of tags, unless such a label `is_meant` as a class.

    `labels` are distinct and in order of appearance. `place` says where one first appears.
    """
    numbers = {label: number for label in labels if (number := _number(label)) is not None}
    words = [label for label in labels if label not in numbers]
    for label in words:
        is_gap = len(numbers) > 1 and all(_NO_NUMBER.fullmatch(word) for word in words[:20])
        if (MISSING.fullmatch(label) or is_gap) and not is_meant(label):
            raise ConvnetError(
                f"{place(label)} has no label{f' ({shown(label)} marks a missing value)' * bool(label)}; fill it in, "
                "or remove the row."
            )
    for label, number in numbers.items():
        if number != int(number) and len(numbers) >= len(words) and not is_meant(label):
            raise ConvnetError(
                f"{place(label)} has the label {shown(label)}, a real value and not a class. For a regression, "
                f"give the targets as a TXT stream of a data config. {IF_THEY_ARE_CLASSES}"
            )
    if label := next((label for label in _tag_lists(words, labels) if not is_meant(label)), None):
        raise ConvnetError(
            f"{place(label)} has the label {shown(label)}, which is a list of tags, but an image has one class. For "
            f"several, give a LOGISTIC output a TXT stream with a column of 0 and 1 for each tag. {IF_THEY_ARE_CLASSES}"
        )


def check_letter_case(labels: Sequence[str], is_meant: Callable[[str], bool], place: Callable[[str], str]) -> None:
    """Refuses classes that differ only in letter case, except single letters."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.casefold(), label)
        if other != label and len(label) > 1 and not (is_meant(label) and is_meant(other)):
            raise ConvnetError(
                f"{place(label)} has the class {shown(label)}, and another has {shown(other)}; if they are one class, "
                f"spell them alike. {IF_THEY_ARE_CLASSES}"
            )


def folders_above(path: str) -> list[str]:
    return [_tidy(name) for name in os.path.dirname(path).split(os.sep) if name]


def _tidy(label: str) -> str:
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", label)).split())


def _number(label: str) -> Decimal | None:
    label = label.replace("\N{MINUS SIGN}", "-")
    return Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def _without_comment(label: str) -> str:
    return re.split(r"\s#(?!\d|$)", label, maxsplit=1)[0].strip()


def _are_words_of_one_label(files: FileList, entries: Sequence[Entry]) -> bool:
    """Returns whether all that follows the path is the label, as in `rex.jpg big dog`."""
    table = files.table
    if table.delimiter != " " or files.column or (len(table.header) > 2 and headers.label_column(table) is not None):
        return False
    rests = {tuple(entry.row.cells[1:]) for entry in entries}
    if len(widths := set(map(len, rests))) > 1 or widths.pop() < 2:
        return True
    words = [set(column) for column in zip(*rests, strict=True)]
    are_numbers = [all(_number(word) is not None for word in column) for column in words]
    varying = [at for at, column in enumerate(words) if len(column) > 1]
    is_grid = len(varying) > 1 and len(rests) >= sum(len(words[at]) for at in varying)
    has_measure = len(rests) > 2 and any(are_numbers[at] and len(words[at]) == len(entries) for at in varying)
    return not (all(are_numbers) or is_grid or has_measure)


def _detected_column(files: FileList, entries: Sequence[Entry]) -> int:
    """Takes the column whose header names labels, or else the only one whose content could be classes."""
    table = files.table
    if (column := headers.label_column(table, files.column)) is not None:
        return column
    width = len(table.header) or Counter(len(entry.row.cells) for entry in entries).most_common(1)[0][0]
    others = [at for at in range(max(width, 2)) if at != files.column]
    keys = table.keys
    named = [at for at in others if at >= len(keys) or not _is_metadata(keys[at])]
    if not named:
        raise _which_column(table, entries, "no column is headed as labels", others)
    contents = {at: {entry.row.cell(at) for entry in entries} for at in named}
    likely = [at for at in named if contents[at] != {""}] or named[:1]
    if likely[1:]:
        likely = [at for at in likely if _could_be_classes(contents[at], len(entries))]
    if likely[1:] and len({tuple(map(entry.row.cell, likely)) for entry in entries}) == min(
        len(contents[at]) for at in likely
    ):  # they group the rows alike, as a class's number and its name do
        likely = likely[:1]
    if len(likely) != 1:
        raise _which_column(table, entries, "more than one column could hold the labels", likely or others)
    if _are_splits(contents[likely[0]]):
        raise _which_column(table, entries, "its labels are the splits of a data set, not classes", others)
    return likely[0]


def _is_metadata(key: str) -> bool:
    return is_index_key(key) or bool(headers.METADATA.fullmatch(key))


def _could_be_classes(cells: Collection[str], rows: int) -> bool:
    return 1 < len(cells) < rows and not _are_splits(cells)


def _are_splits(cells: Collection[str]) -> bool:
    return len(cells) > 1 and all(map(split_of, cells))


def _which_column(table: Table, entries: Sequence[Entry], problem: str, columns: list[int]) -> ConvnetError:
    remedy = ", or quote a label that has spaces" * (table.delimiter == " ")
    return table.error(
        table.header_line or entries[0].row.line,
        f"{problem}; name their column with --label-column, or label_column in a data config{remedy}. The columns "
        f"in question are {table.describe(columns)}.",
    )


def _tag_lists(words: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Returns the labels that are other labels joined, or none if too few are for that to be by design."""
    tags = {label: frozenset(re.findall(r"""[^\s,;|/+&\[\](){}'"]+""", label.casefold())) for label in labels}
    sets, uses = Counter(tags.values()), Counter(tag for own in set(tags.values()) for tag in own)

    def is_combined(label: str) -> bool:
        own = tags[label]
        if len(own) < 2:
            return False
        if all(frozenset([tag]) in sets for tag in own) or all(map(str.isdecimal, own) if " " in label else [False]):
            return True
        is_shared = all(uses[tag] > 1 for tag in own)
        extends = len(own) > 2 and any(own - {tag} in sets for tag in list(own)[:20])
        return is_shared and (extends or bool(re.search(r"[,;|]", label)))

    combined = list(filter(is_combined, words))
    return combined if len(combined) >= MIN_COMBINED_FRACTION * len(labels) else []
