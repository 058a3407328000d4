"""Runs one direction of one stacked recurrent layer over all its time steps, with cuDNN's and PyTorch's equations.

A sequence is (samples * steps, 1, 1, channels), with each sample's steps together. A state is (samples, 1, 1, hidden).
Gates are concatenated along the channels: r, z, n for a GRU, and i, f, g, o for an LSTM.
"""

from enum import IntEnum
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.images import ceil_div, check_images, images, pitch_of
from cudamat.ops.rearrange import transpose
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

THREADS, TILE = 256, 8
HELD_WEIGHTS = 160 * 2 * THREADS  # The number of 16-bit weights that fit a block's registers.


class Cell(IntEnum):
    RELU = 0
    TANH = 1
    GRU = 2
    LSTM = 3

    @property
    def gates(self) -> int:
        return {Cell.GRU: 3, Cell.LSTM: 4}.get(self, 1)


class Recurrence(NamedTuple):
    """Describes a recurrence.

    Beyond its `lengths`, a float32 (samples, 1, 1, 1), a sample keeps its states and outputs 0.
    """

    cell: Cell
    steps: int
    is_reversed: bool = False
    lengths: Buffer | None = None


class States(NamedTuple):
    """Holds the states or their gradients. Only an LSTM has a `cell`. In an input, None stands for zeros."""

    state: Buffer | None = None
    cell: Buffer | None = None


class SavedStates(NamedTuple):
    """Holds what the forward pass saves of each step: the previous state, the gates' inputs, and float32 `memory`.

    `memory` is an LSTM's cell before the step, or a GRU's state. Only the backward pass needs `saved`.
    """

    previous: Buffer
    saved: Buffer | None
    memory: Buffer | None

    @classmethod
    def like(cls, y: Buffer, cell: Cell, is_for_training: bool) -> "SavedStates":
        device, (frames, _, _, hidden), is_gated = y.device, y.shape, cell.gates > 1
        saved = device.temporary((frames, (4 if is_gated else 1) * hidden), y.dtype) if is_for_training else None
        memory = device.temporary((frames, hidden), FLOAT32) if is_gated else None
        return cls(images(device, y.shape, y.dtype), saved, memory)


def forward(
    recurrence: Recurrence,
    projected: Buffer,
    weights: Buffer,
    bias: Buffer | None,
    initial: States,
    y: Buffer,
    final: States,
    trace: SavedStates,
) -> list[Launch]:
    """Runs all steps. `projected` is the input's term of the gates.

    The recurrent term is computed from `weights`, which are (gates, 1, 1, hidden), and `bias`.
    """
    _check(recurrence, weights, [y, trace.previous], [projected], initial, final)
    if bias:
        check_images("recurrent", bias, (1, 1, 1, weights.shape[0]), FLOAT32)
    written = y, *final, *trace
    return _launches(False, recurrence, y, (projected, bias, recurrence.lengths, *initial, *written), weights, written)


def backward(
    recurrence: Recurrence,
    trace: SavedStates,
    weights: Buffer,
    dy: Buffer | None,
    final: States,
    projected: Buffer,
    recurrent: Buffer,
    initial: States,
) -> list[Launch]:
    """Backpropagates from y and the `final` states to the gates' two terms and the `initial` states.

    Except in a GRU, `projected` and `recurrent` are one buffer.
    """
    assert trace.saved and (projected is recurrent) == (recurrence.cell is not Cell.GRU)
    _check(recurrence, weights, [dy, trace.previous], [projected, recurrent], final, initial)
    device, hidden = weights.device, weights.shape[3]
    transposed = images(device, (hidden, 1, 1, weights.shape[0]), weights.dtype)
    written = (
        projected,
        recurrent,
        *initial,
        device.temporary((projected.shape[0] // recurrence.steps, 2 * hidden), FLOAT32),
    )
    buffers = trace.saved, trace.memory, recurrence.lengths, dy, *final, *written
    return transpose(weights, transposed) + _launches(True, recurrence, trace.previous, buffers, transposed, written)


def _check(
    recurrence: Recurrence,
    weights: Buffer,
    sequences: list[Buffer | None],
    gates: list[Buffer],
    read: States,
    written: States,
) -> None:
    hidden, samples, dtype = weights.shape[3], gates[0].shape[0] // recurrence.steps, weights.dtype
    assert written.state and (written.cell is not None) == (recurrence.cell is Cell.LSTM)
    check_images("recurrent", weights, (recurrence.cell.gates * hidden, 1, 1, hidden))
    for buffer in filter(None, sequences):
        check_images("recurrent", buffer, (samples * recurrence.steps, 1, 1, hidden), dtype)
    for buffer in gates:
        check_images("recurrent", buffer, (samples * recurrence.steps, 1, 1, weights.shape[0]), dtype)
    for buffer in filter(None, (*read, *written)):
        check_images("recurrent state", buffer, (samples, 1, 1, hidden), dtype)
    if recurrence.lengths:
        check_images("recurrent lengths", recurrence.lengths, (samples, 1, 1, 1), FLOAT32)


def _launches(
    is_backward: bool,
    recurrence: Recurrence,
    like_y: Buffer,
    buffers: tuple[Buffer | None, ...],
    weights: Buffer,
    written: tuple[Buffer | None, ...],
) -> list[Launch]:
    gpu, samples, hidden = weights.device, like_y.shape[0] // recurrence.steps, like_y.shape[3]
    sizes = {
        "CELL": recurrence.cell,
        "SAMPLES": samples,
        "STEPS": recurrence.steps,
        "HIDDEN": hidden,
        "IS_REVERSED": recurrence.is_reversed,
    }
    sizes |= {"PITCH": like_y.pitch, "GATES_PITCH": pitch_of(gpu, recurrence.cell.gates * hidden)}
    sizes |= {"LENGTHS_PITCH": pitch_of(gpu, 1)}
    launch: Launch
    if isinstance(gpu, Gpu):
        tiling, arrivals = _tiling(gpu, samples, hidden, weights), gpu.zeros((1,), INT64)
        kernel = specialize("recurrent", In=weights.dtype, BACKWARD=is_backward, **sizes, **tiling)
        launch = KernelLaunch(kernel, tiling["BLOCKS"], THREADS, (buffers, weights, arrivals), [*written, arrivals])
        launch.is_cooperative = True
    else:
        launch = HostLaunch(loops.recurrent, (is_backward, tuple(sizes.values()), buffers, weights), written)
    launch.flops = 2 * like_y.shape[0] * recurrence.cell.gates * hidden**2
    return [launch]


def _tiling(gpu: Gpu, samples: int, hidden: int, weights: Buffer) -> dict[str, int]:
    """Returns a tiling with at most one block per multiprocessor.

    Fewer units per block are faster, until there are more tiles than blocks.
    """
    gates, depth, max_blocks = weights.shape[0] // hidden, weights.pitch, gpu.chip.multiprocessors
    uses_tensor_cores = has_tensor_cores(gpu, weights.dtype) and weights.dtype.itemsize == 2 and depth % 8 == 0
    tiles = ceil_div(samples, TILE)

    def warps_down(units: int) -> int:
        return 2 if gates > 1 and gates * units % 32 == 0 else 1

    def can_hold(units: int) -> bool:
        chunk = 32 * THREADS // 32 // warps_down(units)
        held = gates * units * ceil_div(depth, chunk) * chunk
        return uses_tensor_cores and held <= HELD_WEIGHTS and ceil_div(hidden, units) <= max_blocks

    units = 32 if ceil_div(hidden, 16) * tiles > max_blocks and hidden > 16 and can_hold(32) else 16
    slices = ceil_div(hidden, units)
    blocks = slices * ceil_div(tiles, ceil_div(tiles, max_blocks // slices)) if slices <= max_blocks else max_blocks
    return {
        "UNITS": units,
        "BLOCKS": blocks,
        "WARPS_DOWN": warps_down(units),
        "USES_TENSOR_CORES": uses_tensor_cores,
        "HOLDS_WEIGHTS": can_hold(units),
    }
