"""Finds the top classes in a file of scores, for `show_results.py`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from convnet.data.hdf5.sources import check_sources
from convnet.data.tables.class_names import read_class_names
from convnet.data.tables.numbers import read_table
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import numeric_dataset, open_hdf5, translating_hdf5_errors
from convnet.support.notices import note

TOP, NAMES, SLAB_VALUES = 10, "class_names_CLS.txt", 1 << 20


def top_classes(path: Path, class_names: Path | None = None) -> Iterator[list[tuple[str, float]]]:
    """Yields, for each row of a text or HDF5 file, the names and the scores of its top classes."""
    with _opened(path) as scores:
        names, step = _class_names(class_names, path, scores.shape[1]), max(SLAB_VALUES // scores.shape[1], 1)
        for first in range(0, len(scores), step):
            with translating_hdf5_errors(path):
                slab = np.asarray(scores[first : first + step], np.float64)
            for row, best in zip(slab, np.argsort(-slab, kind="stable")[:, :TOP], strict=True):
                yield [(names[index], row[index]) for index in best]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[np.ndarray | h5py.Dataset]:
    if path.suffix.lower() not in (".h5", ".hdf5") and not h5py.is_hdf5(path):
        yield read_table(path)
        return
    with open_hdf5(path, allow_external=True) as file:
        scores = numeric_dataset(file, "output")
        if scores.ndim != 2 or not scores.size:
            raise ConvnetError(
                f"'output' in {path} has the shape {scores.shape}; it needs a row of scores for each sample."
            )
        _sources = check_sources(scores)  # They must stay open while the scores are read.
        yield scores


def _class_names(given: Path | None, scores: Path, count: int) -> list[str]:
    defaults = (path for path in (Path(NAMES), scores.with_name(NAMES)) if path.is_file())
    if not (path := given or next(defaults, None)):
        note(f"There is no {NAMES} here or beside the scores, so classes are numbered; see --class-names.")
        return [f"class {number}" for number in range(count)]
    return read_class_names(path, count)
