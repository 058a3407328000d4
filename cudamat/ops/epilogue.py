"""What an image op does to its result on the way out, so that it costs no second pass over memory."""

from enum import IntEnum
from typing import Any, NamedTuple

from cudamat.cpu import loops
from cudamat.ops.images import THREADS, blocks_for, check_images, pixels_of, vector_width
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import Constant, specialise
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

DROPOUT_LEVELS = 1 << 16


class Activation(IntEnum):
    LINEAR = 0
    LOGISTIC = 1
    RELU = 2


class Dropout(NamedTuple):
    """Zeroes units and scales up the rest. The mask is a function of `key` and the counter `step`."""

    probability: float
    key: int
    step: Buffer

    @property
    def threshold(self) -> int:
        return round(self.probability * DROPOUT_LEVELS)


class Gate(NamedTuple):
    """Takes a gradient back through a ReLU or logistic, and the dropout after it, given their `output`."""

    activation: Activation
    output: Buffer
    kept: float = 1.0


class Epilogue(NamedTuple):
    """The stages apply in this order. `bias` is float32, and (1, 1, 1, C) or (1, H, W, C). None overlaps the output."""

    scale: float = 1.0
    bias: Buffer | None = None
    addend: Buffer | None = None
    activation: Activation = Activation.LINEAR
    dropout: Dropout | None = None
    gate: Gate | None = None

    def then(self, later: "Epilogue") -> "Epilogue | None":
        """One epilogue that does this and then `later`, or None if the stages' order does not allow it."""
        own, others = self._stages(), later._stages()
        if own and others and max(own) >= min(others):
            return None
        return Epilogue._make(later[stage] if stage in others else value for stage, value in enumerate(self))

    def _stages(self) -> list[int]:
        return [stage for stage, (value, idle) in enumerate(zip(self, PLAIN, strict=True)) if value != idle]

    def check(self, op: str, out: Buffer) -> None:
        check_images(op, out)
        for operand in (self.addend, self.gate and self.gate.output):
            if operand:
                check_images(op, operand, out.shape, out.dtype)
        if self.bias:
            shared = self.bias.shape[1:3] == (1, 1)
            check_images(op, self.bias, (1, 1, 1, out.shape[3]) if shared else (1, *out.shape[1:]), FLOAT32)
        if self.dropout and not 0 <= self.dropout.probability < 1:
            raise ShapeError(f"{op}: the dropout probability {self.dropout.probability} is not in [0, 1)")

    def constants(self, out: Buffer) -> dict[str, Constant]:
        """For `epilogue.cuh`."""
        return {
            "Out": out.dtype,
            "OUT_CHANNELS": out.shape[-1],
            "OUT_PITCH": out.pitch,
            "SCALE": float(self.scale),
            "BIAS_PIXELS": pixels_of(self.bias) if self.bias else 0,
            "HAS_ADDEND": self.addend is not None,
            "ACTIVATION": self.activation,
            "DROP_THRESHOLD": self.dropout.threshold if self.dropout else 0,
            "DROP_SCALE": 1 / (1 - self.dropout.probability) if self.dropout else 1.0,
            "GATE": self.gate.activation if self.gate else Activation.LINEAR,
            "GATE_KEPT": float(self.gate.kept) if self.gate else 1.0,
        }

    def argument(self, out: Buffer) -> tuple[Any, ...]:
        """The struct of `epilogue.cuh`."""
        step, key = (self.dropout.step, self.dropout.key) if self.dropout else (None, 0)
        return out, self.bias, self.addend, self.gate and self.gate.output, step, key


PLAIN = Epilogue()


def pointwise(x: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """out = epilogue(x). The two may differ in type."""
    check_images("pointwise", x, out.shape)
    epilogue.check("pointwise", out)
    if not out.device.is_gpu:
        return [HostLaunch(loops.pointwise, (x, out, epilogue), [out])]
    vector = vector_width(x, out)
    kernel = specialise("pointwise", In=x.dtype, PIXELS=pixels_of(x), V=vector, **epilogue.constants(out))
    return [KernelLaunch(kernel, blocks_for(out, vector), THREADS, (x, epilogue.argument(out)), [out])]
