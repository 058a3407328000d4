"""Defines the epilogue: elementwise work that an op fuses into its output, to save a second pass over memory."""

from enum import IntEnum
from typing import Any, NamedTuple

from cudamat.cpu import loops
from cudamat.ops.images import THREADS, blocks_for, check_images, pixels_of, vector_width
from cudamat.runtime.dtypes import FLOAT32, UINT8
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.ranges import ChannelRange

DROPOUT_LEVELS = 1 << 16
TABLE_ROWS = 4  # These are the rows of batch norm's coefficients, in `norm/coefficients.h`.


class Activation(IntEnum):
    LINEAR = 0
    LOGISTIC = 1
    RELU = 2
    LEAKY_RELU = 3
    RELU6 = 4
    TANH = 5
    GELU = 6
    SILU = 7
    ELU = 8
    SELU = 9
    HARD_TANH = 10
    RAMP = 11
    LOGGY = 12
    LHTAN = 13
    PLSE = 14
    STAIR = 15
    GELU_TANH = 16
    QUICK_GELU = 17
    HARD_SIGMOID = 18
    HARD_SWISH = 19
    SOFTPLUS = 20
    MISH = 21
    SOFTSIGN = 22
    ABS = 23
    SQUARE = 24
    SQRT = 25
    RECIPROCAL = 26
    EXP = 27
    LOG = 28
    ERF = 29
    SIN = 30
    COS = 31
    FLOOR = 32
    CEIL = 33
    ROUND = 34
    SIGN = 35

    @property
    def needs_input(self) -> bool:
        """Returns whether the derivative needs the input, because the rounded output does not determine it."""
        return self.name in _NEEDING_INPUT


_NEEDING_INPUT = (
    *("GELU", "SILU", "LHTAN", "PLSE", "STAIR", "GELU_TANH", "QUICK_GELU", "HARD_SIGMOID", "HARD_SWISH", "SOFTPLUS"),
    *("MISH", "SOFTSIGN", "ABS", "SQUARE", "LOG", "ERF", "SIN", "COS"),
)


class Dropout(NamedTuple):
    """Describes dropout, which zeroes units and scales up the rest.

    The mask depends on `key` and the counter `step`.
    """

    probability: float
    key: int
    step: Buffer

    @property
    def threshold(self) -> int:
        return round(self.probability * DROPOUT_LEVELS)


class ActivationBackward(NamedTuple):
    """Describes an activation's backward pass. `operand` is its input if it `needs_input`, and otherwise its output.

    For a logistic or a ReLU, `operand` may be the output of a following dropout, which kept `keep_fraction`. For a
    ReLU, it may be a bit mask from `relu_mask_for`. With a batch norm's `table`, it is that batch norm's input, from
    which the activation's input is computed again.
    """

    activation: Activation
    operand: Buffer
    keep_fraction: float = 1.0
    slope: float = 0.0
    table: Buffer | None = None

    @property
    def has_relu_mask(self) -> bool:
        return self.operand.dtype is UINT8


class ChannelSums:
    """Requests each channel's sum of out, and of out * paired, from an op. `paired` defaults to `out` itself.

    An op that can fuse these sums sets `parts` to a float32 (count, 2 * pitch), whose rows are partial sums.
    """

    def __init__(self, paired: Buffer | None = None) -> None:
        self.paired = paired
        self.parts: Buffer | None = None


class PixelSums:
    """Requests each channel's sum of out over each image's pixels.

    An op that can fuse these sums sets `parts` to a float32 (N, count, 1, C), whose pixels are partial sums.
    """

    parts: Buffer | None = None


class Extent(IntEnum):
    """Lists what an epilogue's operand can have a value for. It is broadcast along the other axes."""

    ABSENT = 0
    PER_CHANNEL = 1
    PER_IMAGE = 2
    PER_IMAGE_AND_CHANNEL = 3
    PER_ELEMENT = 4


def _broadcast_extent(operand: Buffer | None, out: Buffer) -> Extent:
    if not operand:
        return Extent.ABSENT
    if operand.shape[3] < out.shape[3]:
        return Extent.PER_IMAGE
    return Extent.PER_CHANNEL if operand.shape[0] < out.shape[0] else Extent.PER_IMAGE_AND_CHANNEL


def multiplier_shapes(out: Buffer) -> list[tuple[int, ...]]:
    """Returns the shapes that an epilogue's multiplier can have."""
    samples, _, _, channels = out.shape
    return [(samples, 1, 1, channels), (1, 1, 1, channels), (samples, 1, 1, 1)]


class Epilogue(NamedTuple):
    """Describes an epilogue, whose stages apply in this order. No operand may overlap the output.

    `bias` is float32, and (1, 1, 1, C) or (1, H, W, C). `multiplier` has any dtype, and one of the `multiplier_shapes`.
    `addend` and `residual` are like the output, but an addend may also be (N, 1, 1, C).
    """

    scale: float = 1.0
    bias: Buffer | None = None
    multiplier: Buffer | None = None
    addend: Buffer | None = None
    activation: Activation = Activation.LINEAR
    slope: float = 0.0  # The negative slope of LEAKY_RELU.
    dropout: Dropout | None = None
    residual: Buffer | None = None
    backward: ActivationBackward | None = None
    sums: ChannelSums | None = None
    pixel_sums: PixelSums | None = None

    def then(self, later: "Epilogue") -> "Epilogue | None":
        """Returns one epilogue that applies this and then `later`, or None if the order of stages does not allow it."""
        own, others = self._stages(), later._stages()
        if own and others and max(own) >= min(others):
            return None
        return Epilogue._make(later[stage] if stage in others else value for stage, value in enumerate(self))

    def without_sums(self) -> "Epilogue":
        return self._replace(sums=None, pixel_sums=None)

    def _stages(self) -> list[int]:
        return [stage for stage, (value, default) in enumerate(zip(self, PLAIN, strict=True)) if value != default]

    def addend_extent(self, out: Buffer) -> Extent:
        is_whole = self.addend and self.addend.length == out.length
        return Extent.PER_ELEMENT if is_whole else _broadcast_extent(self.addend, out)

    def check(self, op: str, out: Buffer) -> None:
        check_images(op, out)
        has_relu_mask = self.backward and self.backward.has_relu_mask
        if self.backward and has_relu_mask:
            check_relu_mask(op, self.backward.operand, out)
        for operand in (
            self.residual,
            self.backward and not has_relu_mask and self.backward.operand,
            self.sums and self.sums.paired,
        ):
            if operand:
                check_images(op, operand, out.shape, out.dtype)
        if self.addend:
            is_broadcast = self.addend.shape == multiplier_shapes(out)[0]
            check_images(op, self.addend, None if is_broadcast else out.shape, out.dtype)
        if self.multiplier and self.multiplier.shape not in multiplier_shapes(out):
            raise ShapeError(f"{op}: an epilogue cannot multiply {out} by {self.multiplier}")
        if self.backward and self.backward.table:
            check_images(op, self.backward.table, (1, 1, TABLE_ROWS, out.shape[3]), FLOAT32)
        if self.bias:
            shared = self.bias.shape[1:3] == (1, 1)
            check_images(op, self.bias, (1, 1, 1, out.shape[3]) if shared else (1, *out.shape[1:]), FLOAT32)
        if self.dropout and not 0 <= self.dropout.probability < 1:
            raise ShapeError(f"{op}: the dropout probability {self.dropout.probability} is not in [0, 1)")

    def constants(self, out: Buffer) -> dict[str, Constant]:
        """Returns the constants of `epilogue.cuh`."""
        multiplier, addend = _broadcast_extent(self.multiplier, out), self.addend_extent(out)
        table = self.backward and self.backward.table
        is_per_image = not {multiplier, addend}.isdisjoint((Extent.PER_IMAGE, Extent.PER_IMAGE_AND_CHANNEL))
        return {
            "Out": out.dtype,
            "OUT_CHANNELS": out.shape[-1],
            "OUT_PITCH": out.pitch,
            "OUT_STRIDE": out.whole.pitch if isinstance(out, ChannelRange) else out.pitch,
            "SCALE": float(self.scale),
            "BIAS_PIXELS": pixels_of(self.bias) if self.bias else 0,
            "IMAGE_PIXELS": pixels_of(out) // out.shape[0] if is_per_image else 1,
            "CHANNEL_PITCH": max(each.pitch for each in (out, self.multiplier, self.addend, table) if each),
            "Multiplier": (self.multiplier or out).dtype,
            "MULTIPLIER": multiplier,
            "ADDEND": addend,
            "HAS_RESIDUAL": self.residual is not None,
            "HAS_SAVED_TABLE": table is not None,
            "ACTIVATION": self.activation,
            "SLOPE": float(self.slope),
            "DROP_THRESHOLD": self.dropout.threshold if self.dropout else 0,
            "DROP_SCALE": 1 / (1 - self.dropout.probability) if self.dropout else 1.0,
            "BACKWARD_ACTIVATION": self.backward.activation if self.backward else Activation.LINEAR,
            "BACKWARD_KEEP_PROB": float(self.backward.keep_fraction) if self.backward else 1.0,
            "BACKWARD_SLOPE": float(self.backward.slope) if self.backward else 0.0,
            "HAS_RELU_MASK": bool(self.backward and self.backward.has_relu_mask),
        }

    def argument(self, out: Buffer) -> tuple[Any, ...]:
        """Returns the argument struct of `epilogue.cuh`."""
        step, key = (self.dropout.step, self.dropout.key) if self.dropout else (None, 0)
        saved, table = (self.backward.operand, self.backward.table) if self.backward else (None, None)
        return out, self.bias, self.multiplier, self.addend, self.residual, saved, table, step, key


PLAIN = Epilogue()


def relu_mask_for(out: Buffer) -> Buffer | None:
    """Returns a temporary bit mask with a bit for each element of `out`, or None if its layout does not allow one."""
    return out.device.temporary((pixels_of(out), out.pitch // 8), UINT8) if _can_have_relu_mask(out) else None


def check_relu_mask(op: str, relu_mask: Buffer, out: Buffer) -> None:
    if (
        not _can_have_relu_mask(out)
        or relu_mask.shape != (pixels_of(out), out.pitch // 8)
        or relu_mask.dtype is not UINT8
    ):
        raise ShapeError(f"{op}: {relu_mask} cannot hold the relu_mask of {out}")


def _can_have_relu_mask(out: Buffer) -> bool:
    return vector_width(out) == 8


def pointwise(x: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Computes out = epilogue(x). The two may differ in dtype."""
    check_images("pointwise", x, out.shape)
    epilogue.check("pointwise", out)
    if not out.device.is_gpu:
        return [HostLaunch(loops.pointwise, (x, out, epilogue), [out])]
    vector = vector_width(x, out)
    kernel = specialize("pointwise", In=x.dtype, PIXELS=pixels_of(x), V=vector, **epilogue.constants(out))
    return [KernelLaunch(kernel, blocks_for(out, vector), THREADS, (x, epilogue.argument(out)), [out])]
