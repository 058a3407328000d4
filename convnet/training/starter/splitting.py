"""Holds photos out for validation, and writes the lists that say which."""

import os
import random
import re
from collections import defaultdict
from pathlib import Path

from convnet.data.images.listing import Labelled
from convnet.support.errors import ConvnetError

HELD_OUT = 0.1


def hold_out(photos: Labelled) -> tuple[Labelled, Labelled]:
    """For training and for validation. Every class of two or more photos is in both, and the choice never varies."""
    rows_by_class, chooser, held = defaultdict(list), random.Random(0), set[int]()
    for row, label in enumerate(photos.labels):
        rows_by_class[label].append(row)
    for rows in rows_by_class.values():
        held.update(chooser.sample(rows, max(round(HELD_OUT * len(rows)), 1) if rows[1:] else 0))
    if not held:
        raise ConvnetError(f"'{photos.origin}' has one photo of each class, so none is left to validate on; add more.")
    kept = [row for row in range(len(photos.paths)) if row not in held]
    return _part(photos, kept), _part(photos, sorted(held))


def list_text(photos: Labelled, folder: Path) -> str:
    """A `path label` line for each, for a list in `folder`."""
    lines = []
    for path, label in zip(photos.paths, photos.labels, strict=True):
        if re.search("[\n\r\ud800-\udfff\ufffd]", path):
            raise ConvnetError(f"a list cannot hold the name {path!a}; rename it, or name photos to validate on.")
        lines.append(f"{_quoted(seen_from(folder, path))}\t{_quoted(label)}\n")
    return "".join(lines)


def seen_from(folder: Path, path: str) -> str:
    """A relative path stays so, and so survives a move of both."""
    if os.path.isabs(path):
        return path
    if os.path.realpath(folder) != os.getcwd():
        path = os.path.join(os.path.relpath(os.getcwd(), os.path.realpath(folder)), path)
    return f"./{path}" if path.startswith("~") else path


def _part(photos: Labelled, rows: list[int]) -> Labelled:
    return Labelled(photos.origin, [photos.paths[row] for row in rows], [photos.labels[row] for row in rows])


def _quoted(field: str) -> str:
    return '"' + field.replace('"', '""') + '"' if re.search(r"""[\s,;"'#]""", field) else field
