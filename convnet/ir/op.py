"""Defines what every op provides. CONTRIBUTING.md walks through adding one."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape, Value
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.runtime.memory import Buffer

# Takes the gradient of an op's output, adds the nodes for its parameters' gradients, and returns that of its input.
Backward = Callable[[Buffer], Buffer]


@dataclass(eq=False, kw_only=True)
class Op:
    """Is the base of all ops. A subclass is a dataclass whose fields are the op's attributes.

    An op with one input and one output overrides `forward` and `to_onnx`. Any other overrides `lower` and `export`.
    """

    has_filters: ClassVar[bool] = False  # If True, reports draw its weights by `filter_images`.
    needs_float32: ClassVar[bool] = False  # If True, 16 bits are too few for an output that a batch norm reads.
    operand_counts: ClassVar[tuple[int, ...]] = (0,)  # It takes any of these numbers of inputs after the first.

    name: str = ""  # It selects the op's engine and random numbers.
    label: str = ""  # Errors and profiles name the op by it.
    frozen: bool = False  # If True, its parameters do not learn and no gradient passes through it.
    gradient_scale: float = 1.0  # It multiplies the gradients of the op's parameters.
    # Graph.add fills in the rest.
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    def describe(self) -> str:
        """Returns the op's kind and main attributes in a few words."""
        raise NotImplementedError

    def output_shape(self) -> Shape:
        """Checks the inputs against the attributes, and returns the shape of one frame of the output."""
        return self.x.shape

    def output_frames(self) -> int:
        return self.x.frames

    def other_outputs(self) -> list[Value]:
        return []

    def declare_parameters(self) -> list[Parameter]:
        """Returns new parameters. The other methods find them in `parameters`, by role and suffix."""
        return []

    @property
    def has_parameters(self) -> bool:
        """Returns whether `declare_parameters` returns any. It must not depend on the inputs."""
        return type(self).declare_parameters is not Op.declare_parameters

    @property
    def is_trainable(self) -> bool:
        """Returns whether any of those parameters is not a constant. It must not depend on the inputs."""
        return self.has_parameters

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        """Adds the nodes that compute `y` from `x`, and returns the backward pass."""
        raise NotImplementedError

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        """Adds the nodes of the forward pass, records the backward pass, and returns a buffer for each output."""
        (x,), y = inputs, tape.buffer_for(self.y)
        tape.record(x, y, self.forward(tape, x, y))
        return [y]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        raise ConvnetError(f"{self.label} ({self.describe()}) has no ONNX operator; choose earlier --layers.")

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Adds the op's ONNX nodes, and returns a tensor for each output."""
        return [self.to_onnx(onnx, inputs[0])]

    # The rest describes an op to the rewrites and the reports. The defaults suit an elementwise op.

    @property
    def flops(self) -> int:
        """Counts two for each multiply-add in the matmuls of one sample's forward pass."""
        return 0

    @property
    def saved_values(self) -> int:
        """Estimates how many values of a sample the backward pass needs, beside the inputs and outputs."""
        return 0

    @property
    def is_per_frame(self) -> bool:
        """Returns whether each frame of the output depends only on that frame of the input, or on earlier ones."""
        return True

    @property
    def picks_fixed_pixels(self) -> bool:
        """Returns whether the op selects pixels by positions that were chosen for one size of input."""
        return False

    @property
    def is_sum_at_inference(self) -> bool:
        """Returns whether, outside training, the output is the sum of the inputs, or the only input itself."""
        return False

    @property
    def non_finite(self) -> NonFinite:
        """Returns what the op does with an infinity or a NaN at inference. HIDES is always safe, but costs a probe."""
        return NonFinite.KEEPS_SIGN if self.is_sum_at_inference else NonFinite.HIDES

    @property
    def filter_groups(self) -> int:
        """Returns how many groups of filters read channels of their own."""
        return 1

    @property
    def is_continuous(self) -> bool:
        """Returns False if a rounding error in the input, however small, can change the output by a whole step."""
        return True

    def receptive_field(self) -> list[ReceptiveField]:
        """Returns what an output pixel reads of the input, along the height and along the width."""
        return [ReceptiveField(0, 1, 1)] * 2

    def filter_images(self, weight: np.ndarray, image: Shape) -> tuple[np.ndarray, str]:
        """Returns the weights as (filters, planes, height, width), given the input's `image` shape, and any remark."""
        return weight.transpose(0, 3, 1, 2), ""

    def with_true_gradient(self) -> "Op | None":
        """Returns the op, or a variant, whose backward pass is the derivative of its forward pass, if there is one."""
        return self


def op_class(name: str) -> type[Op]:
    """Returns an op's class by the name of its file: "layer_norm" gives LayerNorm of ops/layer_norm.py."""
    return getattr(importlib.import_module(f"convnet.ir.ops.{name}"), name.title().replace("_", ""))
