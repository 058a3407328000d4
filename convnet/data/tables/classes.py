"""Decides which labels are the same class, and refuses labels that are not classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal

from convnet.data.tables.reader import MISSING, shown
from convnet.support.errors import ConvnetError

# Names may look like lists of tags by chance, so it takes these fractions of the classes to refuse them.
MIN_JOINED_FRACTION = 0.02  # classes that join other classes; ImageNet has "ski", "mask" and "ski mask"
MIN_RECOMBINED_FRACTION = 0.3  # classes that reuse only other classes' words, as "end of no passing" may
_IF_THEY_ARE_CLASSES = "If these really are classes, rename them, or list them as the output layer's class_name fields."
GARBLED = "whose accents are garbled; the file is damaged or mixes encodings. Correct it, and save it as UTF-8."
_NUMBER = re.compile(r"[-+]?(\d{1,19}([.,]\d{0,30})?|\.\d{1,30}|\d([.,]\d{1,30})?[eE][-+]?\d{1,3})")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,5}", re.ASCII)
_NO_NUMBER = re.compile(r"none|nil|missing|na|-?inf|[-?.\N{EN DASH}\N{EM DASH}]+", re.IGNORECASE)
# An interval as pandas and R write it, such as (0, 10], and a score such as 3+4, are one tag.
_TAG = re.compile(r"""^\([^,]*+,[^,]*\]$|^\[[^,]*+,[^,]*\)$|^\d\+\d$|[^\s,;|/+&\[\](){}'"]+""")


def number_in(label: str) -> Decimal | None:
    """Returns the label's value, if it is a number in any common format."""
    label = label.replace(",", "") if _THOUSANDS.fullmatch(label) else label.replace("\N{MINUS SIGN}", "-")
    return Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def class_key(label: str) -> str:
    """Returns the spelling that labels share if they differ only in spacing, Unicode form or number format."""
    number = number_in(label := _tidy(label))
    return str(int(number)) if number is not None and number == int(number) else label


def without_comment(label: str) -> str:
    """Removes a note such as "# checked" after a label. "#5" is part of the label."""
    return re.split(r"\s#(?!\s?\d|$)", label, maxsplit=1)[0]


def is_garbled(name: str) -> bool:
    """Returns whether a name is UTF-8 that was taken for Windows-1252, here or by a program that saved the file."""
    try:
        return not name.isascii() and bool(name.encode("cp1252").decode())
    except UnicodeError:
        return False


def standard_labels(labels: Iterable[str]) -> dict[str, str]:
    """Returns the class of each label. A zero-padded number keeps its zeros, unless it is also written otherwise."""
    tidy = {label: _tidy(label) for label in labels}
    keys = {label: class_key(label) for label in tidy.values()}
    spellings, are_numbers = Counter(keys.values()), all(number_in(label) is not None for label in keys)

    def standard(label: str) -> str:
        is_float = are_numbers and not label.lstrip("+-").isdecimal()
        return keys[label] if is_float or spellings[keys[label]] > 1 else label

    return {written: standard(label) for written, label in tidy.items()}


def check_classes(labels: Sequence[str], is_meant: Callable[[str], bool], location: Callable[[str], str]) -> None:
    """Refuses labels that are missing, real-valued or lists of tags, unless such a label `is_meant` as a class.

    `labels` are distinct and in order of appearance. `location` says where one first appears.
    """
    for label, problem in _problems(labels):
        if not is_meant(label):
            raise ConvnetError(f"{location(label)} {problem}")


def check_letter_case(labels: Sequence[str], known: Collection[str], location: Callable[[str], str]) -> None:
    """Refuses classes that differ only in letter case, except single letters and classes that are both `known`."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.casefold(), label)
        if other != label and len(label) > 1 and not (label in known and other in known):
            raise ConvnetError(
                f"{location(label)} has the class {shown(label)}, and another has {shown(other)}; if they are one "
                f"class, spell them alike. {_IF_THEY_ARE_CLASSES}"
            )


def _tidy(label: str) -> str:
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", label)).split())


def _problems(labels: Sequence[str]) -> Iterator[tuple[str, str]]:
    numbers = {label: number for label in labels if (number := number_in(label.strip("%$€ "))) is not None}
    words = [label for label in labels if label not in numbers]
    # "none" may be a class among words, and "?" among single characters.
    are_gaps = len(numbers) > 1 and all(map(_NO_NUMBER.fullmatch, words))
    has_symbols = any(len(word) == 1 for word in words if word not in "?-")
    for label in words:
        if MISSING.fullmatch(label) or are_gaps or (label in ("?", "-") and not has_symbols and labels[2:]):
            mark = f" ({shown(label)} marks a missing value)" * bool(label)
            yield label, f"has no label{mark}; fill it in, or remove the row."
    for label in filter(is_garbled, words):
        yield label, f"has the label {shown(label)}, {GARBLED}"
    for label, number in numbers.items():
        if number != int(number) and len(numbers) >= len(words):
            remedy = f"For a regression, train with --task regression. {_IF_THEY_ARE_CLASSES}"
            yield label, f"has the label {shown(label)}, which is a real value and not a class. {remedy}"
    for label in tag_lists(words, labels):
        remedy = f"For several, train with --task multilabel. {_IF_THEY_ARE_CLASSES}"
        yield label, f"has the label {shown(label)}, which is a list of tags, but an image has one class. {remedy}"


def tag_lists(words: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Returns the labels that are lists of tags."""
    ordered = {label: _TAG.findall(label.casefold()) for label in labels}
    tags = {label: frozenset(own) for label, own in ordered.items()}
    orders = Counter(frozenset(own) for own in set(map(tuple, ordered.values())))  # the orderings of each tag set
    uses = Counter(tag for own in orders for tag in own)
    # The words of names keep their places, as "red" and "fox" do. Tags may come first or later.
    moving = {own[0] for own in ordered.values() if own[1:]} & {tag for own in ordered.values() for tag in own[1:]}

    def is_listed(label: str) -> bool:
        is_shared = any(uses[tag] > 1 for tag in tags[label])
        return bool(re.search(r"[|;]|,[^\s_]|^\[.*," if is_shared else r"\S[|;]\S|^\[.*,.*\]$", label))

    def is_joined(label: str) -> bool:
        own = tags[label]
        are_numbers = bool(re.fullmatch(r"[\d ,\[\]]+", label))
        lists_a_class = "," in label and any(part.strip() in tags for part in label.split(","))
        return are_numbers or lists_a_class or orders[own] > 1 or sum(frozenset([tag]) in orders for tag in own) > 1

    def is_recombined(label: str) -> bool:
        own = tags[label]
        extends_another = len(own) > 2 and any(own - {tag} in orders for tag in sorted(own)[:20])
        return all(uses[tag] > 1 for tag in own) and (extends_another or "," in label or not own.isdisjoint(moving))

    several = [label for label in words if len(tags[label]) > 1]
    for test, allowed in (
        (is_joined, MIN_JOINED_FRACTION * len(labels)),
        (is_recombined, max(MIN_RECOMBINED_FRACTION * len(labels), 1)),  # One is allowed, as in "not hot dog".
        (is_listed, 0),
    ):
        if len(found := list(filter(test, several))) > allowed:
            return found
    return []
