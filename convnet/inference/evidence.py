"""Decides which samples are checked against float32, and remembers those that have passed."""

import math
from collections.abc import Sequence

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.inference.agreement import lowest_cosine, row_problem, spread_problem

CHECKED_SAMPLES = 8
# Samples count as the same if the base-2 logarithms of their signatures round to the same multiple of the first step.
# They are of one scale if those of their sums of squares do so with the second, which is a factor of 4 in their values.
SAMPLE_STEP, SCALE_STEP = 2.0**-14, 4.0
MAX_KEPT_VALUES = 4096  # of each row that is kept to be compared with other samples

Key = tuple[float, ...]


class Evidence:
    """Wants CHECKED_SAMPLES different samples, however many batches that takes, and one of every scale of input.

    Methods take the samples' `signatures`, as `Signatures.compute` gives them.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers, self.cosine = layers, 1.0
        self._samples: set[Key] = set()
        self._scales: set[Key] = set()
        self._kept: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in layers]

    @property
    def count(self) -> int:
        """Returns how many different samples have passed."""
        return len(self._samples)

    def wanted_rows(self, signatures: np.ndarray) -> list[int]:
        """Returns up to CHECKED_SAMPLES rows to check. They span the batch's norms, so they are rarely alike."""
        rows = list(_first_rows(signatures[:, 0], SCALE_STEP, self._scales).values())
        if (missing := CHECKED_SAMPLES - self.count - len(rows)) > 0:
            new = _first_rows(signatures, SAMPLE_STEP, self._samples | {*_keys(signatures[rows], SAMPLE_STEP)})
            ordered = [new[key] for key in sorted(new)]
            rows += [ordered[at] for at in np.linspace(0, len(new) - 1, min(missing, len(new)), dtype=int)]
        return rows[:CHECKED_SAMPLES]

    def add(self, signatures: np.ndarray, half: Sequence[np.ndarray], full: Sequence[np.ndarray]) -> str | None:
        """Compares each layer's rows in float16 and in float32. Returns the reason to refuse float16, if any."""
        for layer, kept, own, reference in zip(self.layers, self._kept, half, full, strict=True):
            own, reference = own.reshape(len(own), -1), reference.reshape(len(own), -1)
            if len(kept) < CHECKED_SAMPLES:
                columns = np.linspace(0, own.shape[1] - 1, min(own.shape[1], MAX_KEPT_VALUES), dtype=int)
                kept += zip(own[:, columns], reference[:, columns], strict=True)
            if problem := row_problem(own, reference) or spread_problem(*map(np.array, zip(*kept, strict=True))):
                return f"in float16, {layer.label} {problem}"
            self.cosine = min(self.cosine, lowest_cosine(own, reference))
        self._samples.update(_keys(signatures, SAMPLE_STEP))
        self._scales.update(_keys(signatures[:, 0], SCALE_STEP))
        return None


def _keys(signatures: np.ndarray, step: float) -> list[Key]:
    logarithms = np.log2(np.fmax(signatures, np.finfo(np.float64).tiny, dtype=np.float64))
    return [*map(tuple, np.rint(logarithms / step).reshape(len(signatures), math.prod(signatures.shape[1:])).tolist())]


def _first_rows(signatures: np.ndarray, step: float, known: set[Key]) -> dict[Key, int]:
    rows: dict[Key, int] = {}
    for row, key in enumerate(_keys(signatures, step)):
        if key not in known:
            rows.setdefault(key, row)
    return rows
