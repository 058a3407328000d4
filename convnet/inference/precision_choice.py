"""Chooses the precision in which layers are computed: the model's or, for `auto`, float16 where that passes a check.

See docs/guides/precision.md.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import replaces_bfloat16, stated_precision
from convnet.inference.checked_inference import CheckedInference, Verdict
from convnet.inference.compiler import Inference
from convnet.ir.values import Precision
from convnet.ir.weights import Weights
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.notices import note, warn
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import FLOAT16
from cudamat.runtime.memory import Device

T = TypeVar("T")
AnyInference = Inference | CheckedInference


class PrecisionChoice:
    """Compiles and runs the programs for `layers`, all in one precision.

    `chosen` is the `name` that an interrupted run had. The precision `auto` keeps float32, and checks float16 again.
    """

    def __init__(
        self,
        device: Device,
        network: Network,
        weights: Weights,
        layers: Sequence[Layer],
        pool: str | None = None,
        chosen: str | None = None,
    ) -> None:
        self._network, self._weights, self._layers, self._pool = network, weights, layers, pool
        self._stated, self._verdict = stated_precision(device, network), Verdict(layers)
        self._announced: str | None = None
        self._replaces_bfloat16 = not network.has_auto_precision and replaces_bfloat16(device, network.model)
        if not self._stated:
            earlier = "the interrupted run did" if chosen == "float32" else None
            self._verdict.objection = _objection_to_float16(device, network, layers) or earlier

    @property
    def name(self) -> str:
        """Returns the precision of the latest batch, unless that batch overflowed and was recomputed."""
        return str(self._stated or ("float32" if self._verdict.objection else "float16"))

    def compile(self, batches: Batches) -> AnyInference:
        if self._stated:
            return self._inference(batches, self._stated)
        return CheckedInference(self._inference, batches, self._network.inputs_behind(self._layers), self._verdict)

    def run(self, jobs: Iterable[Callable[[], T]], ranks: Ranks = SINGLE_PROCESS, each: int = 1) -> Iterator[T]:
        """Calls the jobs, each of which computes a batch, and yields what `ranks.interleave` does of their results.

        A job is called again if another rank has refused float16 meanwhile.
        """
        return ranks.interleave((job() for job in jobs) if self._stated else self._in_step(jobs, ranks, each), each)

    def _inference(self, batches: Batches, precision: Precision) -> Inference:
        is_guarded = not self._stated and precision.dtype is FLOAT16
        return Inference(self._network, self._weights, self._layers, batches, precision, self._pool, is_guarded)

    def _in_step(self, jobs: Iterable[Callable[[], T]], ranks: Ranks, each: int) -> Iterator[T]:
        """Shares the ranks' objections after each batch. A rank that has no batch in the last round takes part too."""
        jobs, verdict, is_last_round = iter(jobs), self._verdict, False
        while not is_last_round:
            for _ in range(each):
                job = next(jobs, None)
                results = [job()] if job else []
                own = verdict.objection
                objections, have_passed, have_jobs = zip(
                    *ranks.gather((own, verdict.has_passed, bool(job))), strict=True
                )
                verdict.objection, verdict.has_passed = next(filter(None, objections), None), any(have_passed)
                is_last_round = not all(have_jobs)
                if job and verdict.objection and not own:
                    results = [job()]
                if ranks.is_first and (verdict.objection or verdict.has_passed) and self._announced != self.name:
                    self._announce()
                yield from results

    def _announce(self) -> None:
        objection, evidence = self._verdict.objection, self._verdict.evidence.values()
        if self._replaces_bfloat16 and not self._announced:
            note("This GPU has no bfloat16 tensor cores, so --precision auto replaces bfloat16.")
        if objection and self._announced:
            warn(f"--precision auto changes to float32 from here on, because {objection}.")
        elif objection:
            note(f"--precision auto chose {self.name}, because {objection}.")
        elif count := sum(own.count for own in evidence):
            cosine = math.floor(min(own.cosine for own in evidence) * 1e5) / 1e5
            samples = f"{count} sample{'s' * (count > 1)}"
            note(f"--precision auto chose float16: on {samples}, its cosine with float32 is at least {cosine:.5f}.")
        else:
            note("--precision auto chose float16, because it passed another rank's check against float32.")
        self._announced = self.name


def _objection_to_float16(device: Device, network: Network, layers: Sequence[Layer]) -> str | None:
    """Returns a reason to use float32 that needs no samples, if there is one."""
    if not has_tensor_cores(device, FLOAT16):
        return f"no kernel uses tensor cores on {device}"
    for op in network.graph.needed_for(layer.value for layer in layers).ops:
        if not op.is_continuous:
            return f"{op.label} is a step function, which rounding can carry to another step"
    return None
