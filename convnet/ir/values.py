"""Defines the tensors that flow between ops, and their types."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from cudamat.runtime.dtypes import FLOAT32, DType


class Shape(NamedTuple):
    """Gives the size of one image, in the order of memory. It prints channels first, as users write it."""

    height: int
    width: int
    channels: int

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def channels_first(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Returns the shape that users get: channels first or, for one pixel, the channels alone."""
        return (self.channels,) if self[:2] == (1, 1) else self.channels_first


class Precision(NamedTuple):
    """Sets the `dtype` of activations, of their gradients, and of the weights that multiply them."""

    dtype: DType = FLOAT32
    tf32: bool = False

    def __str__(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name


class ValueType(Enum):
    """Says how a value is stored. A graph serves every precision, so COMPUTE stands for the one it is compiled in."""

    COMPUTE = "compute"
    FLOAT32 = "float32"


@dataclass(eq=False)
class Value:
    """Stands for a batch of samples, each of which is `frames` images of one `shape`.

    A sample's frames follow one another in the batch, so that every 2-D op serves video and sequences too.
    """

    name: str
    shape: Shape
    frames: int = 1
    dtype: ValueType = ValueType.COMPUTE


def describe_size(frame: Shape, frames: int) -> str:
    return f"{frames} frames of " * (frames > 1) + str(frame)
