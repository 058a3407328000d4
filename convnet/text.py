"""Reads text files as people save them."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convnet import ConvnetError

SNIFFED_BYTES, BLOCK_BYTES = 1 << 16, 1 << 20


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(most)
    except OSError as error:
        raise ConvnetError(f"cannot read {path}: {error.strerror}.") from None


def decode(data: bytes) -> str:
    """UTF-8 or UTF-16, with any line endings. What is neither becomes U+FFFD."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = "utf-16-be" if data[:1] == b"\0" else "utf-16-le" if data[1:2] == b"\0" else "utf-8-sig"
    return re.sub(r"\r+\n|\r", "\n", data.decode(encoding, "replace")).rstrip("\x1a")


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, stripped, and counted from 1."""
    text = decode(read_bytes(path, SNIFFED_BYTES)) if os.path.isfile(path) else ""
    if "\0" not in text:  # a large file of data, named by mistake, is refused unread
        text = decode(read_bytes(path))
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    for number, line in lines:
        if "\0" in line or ("\ufffd" in line and not line.startswith(("#", ";"))):
            raise ConvnetError(f"{path}, line {number}: this is not UTF-8 text; check the file, or save it as such.")
    return [(number, line) for number, line in lines if line]


def exact_blocks(path: Path) -> Iterator[str]:
    """A long text in parts, with every character but the mark at its start and the CR of each CR LF."""
    data = read_bytes(path)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder, held, lines = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8")(), "", 1
    for start in range(len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8), len(data), BLOCK_BYTES):
        end = min(start + BLOCK_BYTES, len(data))
        try:
            block = held + decoder.decode(data[start:end], end == len(data))
        except UnicodeDecodeError as error:
            at = end - len(error.object) + error.start
            lines += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ConvnetError(
                f"{path}, line {lines}: this is not UTF-8 text, from byte {at + 1:,} of the file; save it as such."
            ) from None
        held = "\r" * (end < len(data) and block.endswith("\r"))
        lines += block.count("\n")
        yield block.removesuffix(held).replace("\r\n", "\n")
