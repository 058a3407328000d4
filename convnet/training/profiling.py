"""Times each launch of a training step, beside the least that the device's measured ceilings allow."""

import math
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.precision import Precision
from convnet.training.trainer import Trainer
from cudamat.ops import conv
from cudamat.ops.epilogue import pointwise
from cudamat.ops.images import Window, images
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.memory import Buffer, Device
from cudamat.runtime.program import Program

COPY_BYTES = 256 << 20  # several times any cache
SAMPLE_SECONDS, SAMPLES = 0.1, 3
RESULT_AND_FILTERS = {  # where those, or their gradients, are among the arguments of a call on the CPU
    "conv_forward": (2, 1),
    "conv_input_gradient": (0, 1),
    "conv_weight_gradient": (1, 2),
    "adder_forward": (2, 1),
    "adder_input_gradient": (1, 2),
}


class Ceilings(NamedTuple):
    """Per second."""

    flops: float
    bytes: float


class Cost(NamedTuple):
    """Of one launch, or the sum of several. `floor` is the time of its arithmetic or its bytes, whichever is longer."""

    layer: str
    kernel: str
    launches: int
    flops: int
    bytes: int
    seconds: float
    floor: float

    @property
    def engine(self) -> str:
        return "cudnn" if self.kernel.startswith("cudnn_") else "native"


class Profile(NamedTuple):
    """`step_seconds` is the time of the whole step, in which launches may overlap."""

    ceilings: Ceilings
    step_seconds: float
    costs: list[Cost]

    def by_kernel(self) -> list[Cost]:
        """The slowest first."""
        kernels = dict.fromkeys(cost.kernel for cost in self.costs)
        sums = [total((cost for cost in self.costs if cost.kernel == kernel), kernel) for kernel in kernels]
        return sorted(sums, key=lambda cost: -cost.seconds)


def total(costs: Iterable[Cost], kernel: str = "") -> Cost:
    return Cost._make(["", kernel, *map(sum, zip(*(cost[2:] for cost in costs), strict=True))])


def profile(trainer: Trainer) -> Profile:
    """The trainer's rates must be 0, as its update is repeated with one gradient."""
    device, costs = trainer.device, []
    ceilings = measure_ceilings(device, trainer.precision)
    # Tensor cores cannot take distances, so an adder's term counts as a multiply-add in float32.
    needs_plain = trainer.precision != Precision() and "adder" in map(_kernel_name, trainer.program.launches)
    plain = measure_ceilings(device, Precision()) if needs_plain else ceilings
    step_seconds = _time_step(trainer)
    # Temporaries share memory, so only in the program's order does each launch find its true inputs.
    for launch in trainer.program.launches:
        flops, moved = _flops(launch), _bytes_moved(launch)
        floor = max(flops / (plain if _kernel_name(launch) == "adder" else ceilings).flops, moved / ceilings.bytes)
        costs.append(Cost(launch.label, _kernel_name(launch), 1, flops, moved, device.time_launches([launch]), floor))
    return Profile(ceilings, step_seconds, costs)


def measure_ceilings(device: Device, precision: Precision) -> Ceilings:
    """From a large convolution and a large copy. The operands are random, as zeros let a GPU run faster."""
    cases, channels = (device.chip.multiprocessors, 512) if isinstance(device, Gpu) else (16, 256)
    x, y = (_random_images(device, (cases, 16, 16, channels), precision) for _ in range(2))
    filters = _random_images(device, (channels, 3, 3, channels), precision)
    product = conv.forward(x, filters, y, Window((3, 3), padding=(1, 1)), tf32=precision.tf32)
    shape = (COPY_BYTES // (1024 * precision.dtype.itemsize), 1, 1, 1024)
    source, copy = (device.zeros(shape, precision.dtype) for _ in range(2))
    flops = 2 * math.prod(y.shape) * math.prod(filters.shape[1:])
    return Ceilings(flops / _best_time(product), 2 * COPY_BYTES / _best_time(pointwise(source, copy)))


def _random_images(device: Device, shape: tuple[int, ...], precision: Precision) -> Buffer:
    buffer = images(device, shape, precision.dtype)
    buffer.upload(np.resize(np.random.default_rng(0).standard_normal(100_003, np.float32), shape))
    return buffer


def _best_time(launches: list[Launch]) -> float:
    program = Program(launches)
    return min(program.device.time_launches(program.launches) for _ in range(SAMPLES))


def _time_step(trainer: Trainer) -> float:
    def mean_of(steps: int) -> float:
        trainer.device.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            trainer.program()
        trainer.device.synchronize()
        return (time.perf_counter() - began) / steps

    trainer.train(1)
    steps = math.ceil(SAMPLE_SECONDS / mean_of(1))
    return statistics.median(mean_of(steps) for _ in range(SAMPLES))


def _flops(launch: Launch) -> int:
    """Each of an edge's three products is one call on the CPU, with the arithmetic of the forward one."""
    if isinstance(launch, HostLaunch) and (places := RESULT_AND_FILTERS.get(_kernel_name(launch))):
        result, filters = (launch.arguments[place].shape for place in places)
        return 2 * math.prod(result) * math.prod(filters[1:])
    return launch.flops


def _bytes_moved(launch: Launch) -> int:
    """Each operand counts once."""
    return sum(nbytes for _, _, nbytes in {(b.memory, b.offset, b.nbytes) for b in launch.reads + launch.writes})


def _kernel_name(launch: Launch) -> str:
    if isinstance(launch, KernelLaunch):
        return launch.kernel.name
    function = launch.function if isinstance(launch, HostLaunch | LibraryLaunch) else None
    return getattr(function, "__name__", type(launch).__name__)
