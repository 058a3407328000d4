"""Holds images out for validation, and writes the lists that say which."""

import os
import random
import re
from collections import defaultdict
from pathlib import Path

from convnet.data.images.listing import LabeledImages
from convnet.support.errors import ConvnetError

VALIDATION_FRACTION = 0.1


def hold_out(images: LabeledImages) -> tuple[LabeledImages, LabeledImages]:
    """Returns a fixed split into training and validation images. Every class of two or more images is in both."""
    rows_by_class, rng, held = defaultdict(list), random.Random(0), set[int]()
    for row, label in enumerate(images.labels):
        rows_by_class[label].append(row)
    for rows in rows_by_class.values():
        held.update(rng.sample(rows, max(round(VALIDATION_FRACTION * len(rows)), 1) if rows[1:] else 0))
    if not held:
        raise ConvnetError(f"'{images.origin}' has one image of each class, so none is left to validate on; add more.")
    kept = [row for row in range(len(images.paths)) if row not in held]
    return _subset(images, kept), _subset(images, sorted(held))


def list_text(images: LabeledImages, folder: Path) -> str:
    """Returns a `path label` line for each image, for a list that lies in `folder`."""
    lines = []
    for path, label in zip(images.paths, images.labels, strict=True):
        if re.search("[\n\r\ud800-\udfff\ufffd]", path):
            raise ConvnetError(f"a list cannot hold the name {path!a}; rename it, or name images to validate on.")
        lines.append(f"{_quoted(relative_to(folder, path))}\t{_quoted(label)}\n")
    return "".join(lines)


def relative_to(folder: Path, path: str) -> str:
    """Returns `path` as seen from `folder`. A relative path stays relative, so that both can be moved together."""
    if os.path.isabs(path):
        return path
    if os.path.realpath(folder) != os.getcwd():
        path = os.path.join(os.path.relpath(os.getcwd(), os.path.realpath(folder)), path)
    return f"./{path}" if path.startswith("~") else path


def _subset(images: LabeledImages, rows: list[int]) -> LabeledImages:
    return LabeledImages(images.origin, [images.paths[row] for row in rows], [images.labels[row] for row in rows])


def _quoted(field: str) -> str:
    return '"' + field.replace('"', '""') + '"' if re.search(r"""[\s,;"'#]""", field) else field
