"""Computes batches in float16, with the checks that the precision `auto` needs, and in float32 where those fail."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.inference.batch_samples import Selection, Signatures, is_augmented
from convnet.inference.compiler import Inference, NotFiniteError
from convnet.inference.evidence import CHECKED_SAMPLES, Evidence
from convnet.ir.values import Precision
from convnet.support.notices import note
from cudamat.runtime.dtypes import FLOAT16, FLOAT32

Compile = Callable[[Batches, Precision], Inference]


@dataclass
class Verdict:
    """Holds what the programs for one list of layers have found out about float16."""

    layers: Sequence[Layer]
    objection: str | None = None  # It is the reason to use float32 from now on.
    has_passed: bool = False  # If True, a batch has been computed in float16.
    has_overflowed: bool = False
    # The key says whether the input is floats. Those, perhaps a warm-up's noise, tell nothing about images.
    evidence: dict[bool, Evidence] = field(default_factory=dict)


class CheckedInference:
    """Computes the `batches` in float16 until the `verdict` has an objection. It compiles each program on first use."""

    def __init__(self, compile: Compile, batches: Batches, inputs: Sequence[Layer], verdict: Verdict) -> None:
        self._compile, self._batches, self._inputs, self._verdict = compile, batches, inputs, verdict
        sources = [batches.source(layer) for layer in inputs]
        self._takes_floats = any(source.rows.dtype is FLOAT32 for source in sources)
        self._evidence = verdict.evidence.setdefault(self._takes_floats, Evidence(verdict.layers))
        self._checks_whole_batch = batches.batch_size <= CHECKED_SAMPLES or any(map(is_augmented, sources))
        self._half: Inference | None = None
        self._signatures: Signatures | None = None
        self._reference: tuple[Selection, Inference] | None = None
        if not verdict.objection:
            try:
                self._half = compile(batches, Precision(FLOAT16))
            except NotFiniteError as error:
                verdict.objection = str(error)

    def compute(self, count: int, first_row: int = 0) -> list[np.ndarray]:
        """Returns what `Inference.compute` does."""
        if self._half and not self._verdict.objection and (arrays := self._in_float16(self._half, count, first_row)):
            return arrays
        if self._verdict.objection:
            self._half = self._signatures = self._reference = None
        return self._full.compute(count, first_row)

    @property
    def can_queue(self) -> bool:
        """Returns whether `queue` is possible, because no more checks against float32 are due."""
        is_checked = self._evidence.count >= CHECKED_SAMPLES and not (self._takes_floats or self._signatures)
        settled = self._full if self._verdict.objection else self._half if is_checked else None
        return bool(settled and settled.can_queue)

    def queue(self, count: int, first_row: int = 0) -> Callable[[], list[np.ndarray] | None]:
        """Does what `Inference.queue` does. The call returns None if the batch needs `compute` after all."""
        if self._verdict.objection or not self._half:
            self._half = self._signatures = self._reference = None
            return self._full.queue(count, first_row)
        finish = self._half.queue(count, first_row)

        def finish_if_valid() -> list[np.ndarray] | None:
            with contextlib.suppress(NotFiniteError):
                return None if self._verdict.objection else finish()
            return None

        return finish_if_valid

    @functools.cached_property
    def _full(self) -> Inference:
        return self._compile(self._batches, Precision())

    def _in_float16(self, half: Inference, count: int, first_row: int) -> list[np.ndarray] | None:
        verdict = self._verdict
        try:
            arrays = half.compute(count, first_row)
            verdict.objection = self._check(arrays, count)
        except NotFiniteError:
            if not verdict.has_passed:
                verdict.objection = "the first batch overflows float16"
            elif not verdict.has_overflowed:
                note(f"The batch from row {first_row:,} overflowed float16. Any such batch is recomputed in float32.")
            verdict.has_overflowed = True
            return None
        verdict.has_passed |= not verdict.objection
        return None if verdict.objection else arrays

    def _check(self, arrays: list[np.ndarray], count: int) -> str | None:
        """Compares the rows that the evidence wants with float32. Returns the reason to refuse float16, if any."""
        evidence = self._evidence
        if evidence.count >= CHECKED_SAMPLES and not self._takes_floats:  # Bytes cannot change their scale by much.
            self._signatures = self._reference = None
            if not self._verdict.has_overflowed:
                vars(self).pop("_full", None)
            return None
        self._signatures = self._signatures or Signatures(self._batches, self._inputs)
        signatures = self._signatures.compute(count)
        while rows := evidence.wanted_rows(signatures):
            if objection := evidence.add(
                signatures[rows], [own[rows] for own in arrays], self._in_float32(rows, count)
            ):
                return objection
        return None

    def _in_float32(self, rows: list[int], count: int) -> list[np.ndarray]:
        if self._checks_whole_batch:
            return [array[rows] for array in self._full.compute(count)]
        if not self._reference:
            selection = Selection(self._batches, self._inputs, CHECKED_SAMPLES)
            self._reference = selection, self._compile(selection, Precision())
        selection, inference = self._reference
        selection.select(rows)
        return inference.compute(len(rows))
