"""Reads text files in the encodings and line endings that common editors save."""

import math
import os
from pathlib import Path

from convnet.support.exceptions import ConvnetError

SNIFFED_BYTES = 1 << 16
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
MAX_CHAOS = 1.0  # Prose in another script exceeds this charset_normalizer score when read as Windows-1252.


def read_bytes(path: str | Path, max_bytes: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(max_bytes)
    except OSError as error:
        raise ConvnetError(f"cannot read {path}: {error.strerror}.") from None


def decode_exactly(data: bytes, path: str | Path, is_prose: bool = False) -> str:
    """Returns every character of `data` except its byte order mark. `path` names the file in an error."""
    import charset_normalizer

    # The library's scores are made for prose. They would reject short tables, or rank cp1252 above valid UTF-8.
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    best = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if best is None or (is_prose and best.encoding == "cp1252" and best.chaos > MAX_CHAOS):
        raise ConvnetError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8.")
    return str(best)


def decode(data: bytes, path: str | Path = "the file") -> str:
    """Returns the text of `data`, with every line ending as LF."""
    text = decode_exactly(data, path).rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def sniff(path: str | Path) -> str:
    """Returns the ASCII characters at the start of a file, whose keywords tell what kind of file it is."""
    return read_bytes(path, SNIFFED_BYTES).decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")


def read_lines(path: str | Path) -> list[str]:
    """Returns all lines of a text file. A large binary file that was named by mistake is refused unread."""
    is_binary = os.path.isfile(path) and b"\0\0\0" in read_bytes(path, SNIFFED_BYTES)
    if is_binary or "\0" in (text := decode(read_bytes(path), path)):
        raise ConvnetError(f"{path} is not text, or is UTF-16 without a byte order mark; save it as UTF-8 text or CSV.")
    return text.removesuffix("\n").split("\n")
