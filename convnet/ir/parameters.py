"""Describes the tensors that ops own, and their layout in files."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Draw(NamedTuple):
    """Describes random initial values: normal with the standard deviation `spread`, or uniform within it."""

    is_normal: bool
    spread: float = 1.0
    center: float = 0.0


@dataclass(eq=False)
class Parameter:
    """Describes a "weight", (filters, height, width, channels), or a "bias", (1, height, width, channels).

    A batch norm has the roles "gamma", "beta" and "running_...", each (1, 1, 1, channels).
    """

    role: str
    shape: tuple[int, ...]
    suffix: str = ""  # It tells an op's several weights or biases apart.
    owner_name: str = ""  # It starts the name in a checkpoint.
    owner: Any = None  # It is the front end's edge or layer, which states the optimizer. The IR never reads it.
    learns: bool = True
    is_constant: bool = False  # If True, it is a part of the function, such as an imported scale, and never learns.
    is_scale: bool = False  # If True, it has a factor per channel, so bounds on the norm of a filter do not apply.
    is_float32: bool = False  # If True, kernels read it in float32 in every precision.
    follows_plateau: bool = True  # If False, its learning rate is not reduced on a plateau.
    gradient_norm: float = 0.0  # If positive, its gradient is scaled to this L2 norm.
    # The rest bears on its initial values.
    fill: float = 0.0  # It is the value of each element, unless those are drawn at random.
    default_draw: Draw | None = None  # It applies unless the model chooses an initialization.
    taps: int = 1  # The fan-out is this many times the number of filters.
    fans: tuple[float, float] | None = None  # It has the fan-in and the fan-out, if the shape does not give them.
    units_per_filter: int = 1  # A locally connected filter holds the weights of many output pixels.

    @property
    def belongs_to_edge(self) -> bool:
        return self.role in ("weight", "bias")

    @property
    def is_operand(self) -> bool:
        """Returns whether kernels read it in the compute type."""
        return self.role == "weight" and not self.is_float32

    @property
    def is_statistic(self) -> bool:
        """Returns whether the forward pass updates it, in place of an optimizer."""
        return self.role.startswith("running_")

    @property
    def is_trainable(self) -> bool:
        """Returns whether it is of a kind that an optimizer updates, even if it is frozen now."""
        return not (self.is_statistic or self.is_constant)

    @property
    def name(self) -> str:
        return f"{self.owner_name}:{self.role}{self.suffix}"

    @property
    def owner_label(self) -> str:
        return f"{'edge' if self.belongs_to_edge else 'layer'} '{self.owner_name}'"

    @property
    def file_shape(self) -> tuple[int, int]:
        """Returns its shape in files, which have a column per filter, ordered [channel][y][x]."""
        return math.prod(self.shape[1:]), self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant_values(self) -> np.ndarray:
        return np.full(self.file_shape, self.fill, np.float32)

    def channels_last(self, columns: np.ndarray) -> np.ndarray:
        """Returns a view of some or all filters, from the layout of files to that of `shape`."""
        _, height, width, channels = self.shape
        return columns.reshape(channels, height, width, -1).transpose(3, 1, 2, 0)

    def as_columns(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(3, 1, 2, 0).reshape(self.file_shape)


class Values(NamedTuple):
    """Holds one parameter's values and optimizer state, in the layout of files. None stands for the initial state."""

    value: np.ndarray
    velocity: np.ndarray | None = None
    history: np.ndarray | None = None
    step: int = 0
    adam_step: int = 0
    memory: dict[str, np.ndarray] | None = None  # It holds L-BFGS's arrays, by the suffixes of their saved names.
