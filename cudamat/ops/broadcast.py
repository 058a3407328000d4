"""Computes an elementwise formula of broadcast operands, and reduces it along the axes that its output lacks.

It serves both passes of binary ops and reductions, because the gradient of a broadcast is a sum, and the reverse.
"""

import math
from collections.abc import Sequence
from enum import IntEnum, auto

from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, ceil_div, check_images, images, pitch_of
from cudamat.ops.launching import Rows, image_launch
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import Constant
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

ENOUGH_THREADS = 1 << 18  # These fill a large GPU.
MIN_TERMS, MAX_UNSPLIT_TERMS = 4, 32  # Per thread. With more, a second launch costs less than it saves.
COALESCED_VECTORS = 8  # Neighboring threads read up to this many neighboring vectors: a cache line.


class Term(IntEnum):
    """Selects a formula of the operands a, b, c and d. It mirrors `kernels/pointwise/terms.h`."""

    COPY = 0
    MULTIPLY = auto()
    ADD = auto()
    SUBTRACT = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    PRELU = auto()
    # These take c, the gradient of a function's result, back to one of its operands.
    DIVISOR_GRADIENT = auto()  # To b of a / b.
    BASE_GRADIENT = auto()  # To a of a^b.
    EXPONENT_GRADIENT = auto()  # To b of a^b.
    LARGER_GRADIENT = auto()  # To a of max(a, b), which is also that to b of min(a, b).
    PRELU_GRADIENT = auto()  # To a of PRELU.
    SLOPE_GRADIENT = auto()  # To b of PRELU.
    # These serve reductions.
    EQUAL = auto()  # 1 where a equals b, and 0 elsewhere.
    WHERE_EQUAL = auto()  # c where a equals b, and 0 elsewhere.
    DIVIDE_OR_ZERO = auto()  # a / b, or 0 where b is 0.
    SQUARED_DEVIATION = auto()  # (a - b - c)^2.
    SCALED_DEVIATION = auto()  # (a - b - c) * d.


class Combine(IntEnum):
    SUM = 0
    MAXIMUM = 1
    MINIMUM = 2


def broadcast(
    term: Term, operands: Sequence[Buffer], out: Buffer, epilogue: Epilogue = PLAIN, combine: Combine = Combine.SUM
) -> list[Launch]:
    """Writes `term` of the `operands` to `out`. Each of these buffers may have its own dtype.

    Along any axis, the batch's included, an operand with one element is broadcast, and an `out` with one element
    combines the terms, in float32 or better and in a fixed order.
    """
    buffers = [*operands, out]
    for buffer in buffers:
        check_images("broadcast", buffer)
    extents = [max(sizes) for sizes in zip(*(buffer.shape for buffer in buffers), strict=True)]
    if any(size not in (1, extent) for buffer in buffers for size, extent in zip(buffer.shape, extents, strict=True)):
        raise ShapeError(f"broadcast: the shapes of {', '.join(map(str, buffers))} do not broadcast")
    reduced = [axis for axis in range(4) if out.shape[axis] < extents[axis]]
    padded = [*operands, *[operands[0]] * (4 - len(operands))]
    constants: dict[str, Constant] = dict(zip(("IMAGES", "HEIGHT", "WIDTH", "CHANNELS"), extents, strict=True))
    constants |= {"TERM": term, "COMBINE": combine, "REDUCED_AXES": sum(1 << axis for axis in reduced)}
    for name, operand in zip("ABCD", padded, strict=True):
        axes = sum(1 << axis for axis in range(4) if operand.shape[axis] == extents[axis])
        constants |= {name: operand.dtype, f"{name}_AXES": axes}
    if not out.device.is_gpu:
        return [image_launch("broadcast", padded, out, epilogue, constants)]

    pitch = pitch_of(out.device, extents[3])
    vector = 8 if pitch % 8 == 0 and any(b.dtype.itemsize == 2 for b in buffers if b.pitch == pitch) else 4
    shape, lanes, parts = [*out.shape[:3], ceil_div(out.pitch, vector)], 1, 1
    if reduced:
        lanes, parts = _split(shape, [*extents[:3], pitch // vector], reduced)
    written = out
    if parts > 1:
        shape[reduced[0]] = parts
        written = images(out.device, (*shape[:3], out.shape[3]), FLOAT32)
    constants |= {"PITCH": pitch, "V": vector, "LANES": lanes, "PARTS": parts}
    constants |= {"OUT_HEIGHT": shape[1], "OUT_WIDTH": shape[2]}
    threads = Rows(math.prod(shape) * lanes, 1)
    if parts == 1:
        return [image_launch("broadcast", padded, out, epilogue, constants, threads)]
    first = image_launch("broadcast", padded, written, PLAIN, constants, threads)
    return [first, *broadcast(Term.COPY, [written], out, epilogue, combine)]


def _split(shape: Sequence[int], extents: Sequence[int], reduced: Sequence[int]) -> tuple[int, int]:
    """Returns how many threads of a block share a result, and how many blocks. Channels are counted in vectors."""
    terms = math.prod(extents[axis] for axis in reduced)
    useful = ceil_div(terms, MIN_TERMS)
    wanted = min(useful, ceil_div(ENOUGH_THREADS, math.prod(shape)))
    if 3 in reduced:
        lanes = min(_power_of_two(useful), THREADS)
    else:
        lanes = min(_power_of_two(wanted), THREADS // min(_power_of_two(extents[3]), COALESCED_VECTORS))
    can_split = reduced[0] < 3 and terms > lanes * MAX_UNSPLIT_TERMS  # The parts need an axis other than the channels.
    return lanes, max(wanted // lanes, 1) if can_split else 1


def _power_of_two(count: int) -> int:
    """Returns the smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()
