"""Text files of numbers, as programs, people and spreadsheets write them. See docs/data.md."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.errors import ConvnetError
from convnet.notices import warn
from convnet.text import numbered_lines

BLOCK_CHARACTERS = 1 << 18  # parsed at a time
MARKS = ",;\"'"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_VALUE = re.compile(
    r"[-+\N{MINUS SIGN}]?([.,]?\d[^x]*|inf|infinity|nan)|#?n/?a|#[a-z/0]+[!?]|null|none|[-?]", re.IGNORECASE
)  # good or bad
_INNER_COMMA = re.compile(r"\d,\d")
_OTHER_SEPARATOR = re.compile(r"""[;\t]|[\d"'] +[-+."'\d]|["'][-+\d.]+,\d""")
_NO_THOUSANDS = re.compile(r",(\d{1,2}|\d{4,})(?!\d)|(\d{4}|(?<!\d)0),\d")


class NumberLines(NamedTuple):
    """`values` are those of all lines, which have `counts` each. `numbers` are the lines' own, from 1."""

    path: str
    values: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray
    has_commas: bool

    def place(self, line: int) -> str:
        return f"{self.path}, line {self.numbers[line]}"

    def place_of_value(self, index: int) -> str:
        return self.place(int(np.searchsorted(np.cumsum(self.counts), index, "right")))

    def require(self, is_good: np.ndarray, wanted: str) -> None:
        """`is_good` says which lines have a fitting number of values."""
        if not is_good.all():
            line = int(np.argmin(is_good))
            count = f"{self.counts[line]} value{'' if self.counts[line] == 1 else 's'}"
            commas = " A comma parts values, so write 1,5 as 1.5 and 1,000 as 1000." * self.has_commas
            raise ConvnetError(f"{self.place(line)}: it has {count}, but {wanted}.{commas}")

    def table(self) -> np.ndarray:
        self.require(self.counts == self.counts[0], f"line {self.numbers[0]} has {self.counts[0]}; make them equal")
        return self.values.reshape(len(self.counts), -1)


def read_table(path: str | Path) -> np.ndarray:
    """A row of finite float64 for each line of numbers."""
    return read_numbers(path).table()


def read_numbers(path: str | Path, dtype: type[np.floating] = np.float64) -> NumberLines:
    """Without blank lines, comments and any heading. The lines may differ in length."""
    numbers, lines = _data_lines(path)
    step = max(BLOCK_CHARACTERS * len(lines) // sum(map(len, lines)), 1)
    blocks = ["\n".join(lines[first : first + step]) for first in range(0, len(lines), step)]
    has_decimal_commas = _has_decimal_commas(path, numbers, lines, blocks)
    values, counts = [], list[int]()
    for first, text in zip(range(0, len(lines), step), blocks, strict=True):
        text = text.replace(",", "." if has_decimal_commas else ",").replace(";", ",").replace("\N{MINUS SIGN}", "-")
        text = text.replace('"', "").replace("'", "")
        separator = "," if "," in text else None
        block = text.split("\n")
        counts += [line.count(",") + 1 for line in block] if separator else map(len, map(str.split, block))
        if 0 in counts[first:]:
            raise ConvnetError(f"{path}, line {numbers[counts.index(0)]}: its quotes hold no number; remove the line.")
        try:
            values.append(np.loadtxt([text.replace("\n", separator or " ")], dtype, None, separator, ndmin=1))
        except ValueError:
            raise _mistake(path, numbers[first:], block, separator) from None
    has_commas = not has_decimal_commas and any("," in text for text in blocks)
    result = NumberLines(str(path), np.concatenate(values), np.array(counts), np.array(numbers), has_commas)
    if not (is_finite := np.isfinite(result.values)).all():
        place = result.place_of_value(int(np.argmin(is_finite)))
        raise ConvnetError(f"{place}: a value is NaN, infinite or too large for {np.dtype(dtype)}; correct it.")
    return result


def _data_lines(path: str | Path) -> tuple[list[int], list[str]]:
    numbers, lines, headings = [], list[str](), 0
    for number, line in numbered_lines(Path(path)):
        if (line[0] == "#" and not _VALUE.fullmatch(line)) or not (line := line.rstrip(MARKS + " \t")):
            continue
        if not lines and _is_heading(line):
            headings += 1
        else:
            numbers.append(number)
            lines.append(line)
    if not lines:
        raise ConvnetError(f"{path} has no line of numbers; check that it is the right file.")
    if headings > 1:
        warn(f"{path}: passed over its first {headings} lines, which are not numbers.")
    return numbers, lines


def _is_heading(line: str) -> bool:
    """A line that is mostly values is none, so that a slip in the first row is reported."""
    are_values = [bool(_VALUE.fullmatch(word)) for word in re.findall(f"[^\\s{MARKS}]+", line)]
    return bool(are_values) and not are_values[0] and 2 * sum(are_values) <= len(are_values)


def _has_decimal_commas(path: str | Path, numbers: list[int], lines: list[str], blocks: list[str]) -> bool:
    """Only where semicolons or tabs part the values, and no comma can be marking thousands."""
    if not any("," in text for text in blocks) or not any(mark in text for text in blocks for mark in ";\t \"'"):
        return False
    if not (any(map(_INNER_COMMA.search, blocks)) and any(map(_OTHER_SEPARATOR.search, blocks))):
        return False
    is_parted = all(";" in line or "\t" in line for line in lines)
    if is_parted and any(map(_NO_THOUSANDS.search, blocks)) and not any("." in text for text in blocks):
        return True
    suspects = [at for at, line in enumerate(lines) if _INNER_COMMA.search(line)]
    at = next((at for at in suspects if _OTHER_SEPARATOR.search(lines[at])), suspects[0])
    word = min(filter(_INNER_COMMA.search, re.split(r"[\s;\"']", lines[at])), key=lambda word: word.count(","))
    raise ConvnetError(
        f"{path}, line {numbers[at]}: the comma in '{word[:40]}' may mark decimals, thousands or the next value. Write "
        "numbers as 1000.5, and part them all in one way."
    )


def _mistake(path: str | Path, numbers: list[int], lines: list[str], separator: str | None) -> ConvnetError:
    for number, line in zip(numbers, lines, strict=False):
        for word in map(str.strip, line.split(separator)):
            if not _NUMBER.fullmatch(word):
                problem = f"'{word[:40]}' is not a number" if word else "a value is missing"
                return ConvnetError(
                    f"{path}, line {number}: {problem}. Write numbers as 1000.5, and part them all in one way."
                )
    return ConvnetError(f"{path}, line {numbers[0]} or soon after: the numbers cannot be read; save it as plain text.")
