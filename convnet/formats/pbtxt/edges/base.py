"""What every edge type provides."""

import math
from collections.abc import Callable
from typing import NamedTuple

from convnet.formats.pbtxt.schema import Config, edge_name, enum_name, for_axis
from convnet.ir.nodes.graph import Graph
from convnet.ir.parameters import Parameter, ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import Sight
from cudamat.ops.images import Window
from cudamat.ops.rearrange import Stacking
from cudamat.runtime.memory import Buffer

# From the gradient of an edge's output to that of its input. It also adds the nodes for the edge's own parameters.
Backward = Callable[[Buffer], Buffer]


class Shape(NamedTuple):
    """Of one case, in the order of memory."""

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
    def of_result(self) -> tuple[int, ...]:
        """As users get it: channels first or, for one pixel, the channels alone."""
        return (self.channels,) if self[:2] == (1, 1) else self.channels_first


def describe_size(frame: Shape, frames: int) -> str:
    return f"{frames} frames of " * (frames > 1) + str(frame)


class Edge:
    """A subclass's `resolve` checks the config, and fills in `parameters` and `flops` where it has any.

    Its shapes are those of one frame. Unless it changes `frames`, it treats each as a case of its own.
    """

    needs_geometry = True  # False if a source may be stored flat for it
    needs_float32 = False  # for its result, where a batch norm reads that
    is_summed = True
    kept_values = 0  # roughly, of each case, for its backward pass; beside those of its layers
    window = Window((1, 1))  # what each pixel of the output reads
    stacking = Stacking(1, 1)  # and each frame of it

    def __init__(self, config: Config, source: Shape, channels: int, frames: int = 1, saved_as: str = "") -> None:
        """`source` and `channels`, which is what the destination declares or 0, are those of any slices."""
        self.config, self.source, self.saved_as = config, source, saved_as
        self.source_frames = self.frames = frames
        self.name, self.type_name = edge_name(config), enum_name(config, "edge_type")
        self.label = f"edge '{self.name}'"
        self.parameters: list[Parameter] = []
        self.flops = 0  # of its products, for one case's forward pass
        self.shape = self.resolve(channels)

    @property
    def is_by_frame(self) -> bool:
        """Whether each frame of its result comes from the same frame of its source alone."""
        return self.stacking.is_idle and self.frames == self.source_frames

    def resolve(self, channels: int) -> Shape:
        """Returns the shape of the output."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    @property
    def used_parameters(self) -> list[Parameter]:
        """Its own, or those of the edge that it is tied to."""
        return self.parameters

    def tie_to(self, owner: "Edge") -> None:
        """Gives up its own parameters."""

    def sights(self) -> list[Sight]:
        """Down and across its source."""
        size, stride, padding, _, dilation, _ = self.window
        return [Sight(-padding[axis], stride[axis], dilation[axis] * (size[axis] - 1) + 1) for axis in (0, 1)]

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        """Adds the nodes that compute `out` from `x`."""
        raise NotImplementedError


def window_of(config: Config) -> Window:
    """Of a pool or a convolution, without the fields that only the other takes."""
    size, stride, padding, dilation = (
        (for_axis(config, field, "y"), for_axis(config, field, "x"))
        for field in ("kernel_size", "stride", "padding", "dilation")
    )
    bottom, right = (
        getattr(config, field) if config.HasField(field) else usual
        for field, usual in zip(("padding_bottom", "padding_right"), padding, strict=True)
    )
    window = Window(size, stride, padding, None if (bottom, right) == padding else (bottom, right))
    if enum_name(config, "edge_type") == "CONVOLUTIONAL":
        return window._replace(dilation=dilation)
    if dilation != (1, 1):
        raise ConvnetError("only a CONVOLUTIONAL edge can have a dilation; remove it.")
    return window._replace(ceil=config.ceil_mode)


def stacking_of(config: Config, frames: int) -> Stacking:
    """The window in time."""
    size = config.kernel_size_t if config.HasField("kernel_size_t") else 1
    stacking = Stacking(frames, size if size > 0 else frames, config.stride_t, config.padding_t)
    if stacking.stride < 1 or not 0 <= stacking.padding < stacking.size:
        raise ConvnetError("stride_t must be 1 or more, and padding_t at least 0 and less than kernel_size_t.")
    if stacking.stacks < 1:
        raise ConvnetError(
            f"kernel_size_t is {size}, but its source has {frames} frame{'s' * (frames > 1)}; lower it, or raise the "
            "input's image_size_t."
        )
    return stacking


def describe_stacking(stacking: Stacking) -> str:
    if stacking.is_idle:
        return ""
    stride, padding = (
        f" /{stacking.stride}" * (stacking.stride > 1),
        f" pad {stacking.padding}" * (stacking.padding > 0),
    )
    return f" over {stacking.size} frames{stride}{padding}"


def describe_window(window: Window) -> str:
    def pair(values: tuple[int, int]) -> str:
        return str(values[0]) if values[0] == values[1] else f"{values[0]}x{values[1]}"

    stride = f" /{pair(window.stride)}" if window.stride != (1, 1) else ""
    padding = f" pad {pair(window.padding)}" if window.padding != (0, 0) else ""
    if window.end_padding:
        padding = f" pad {pair(window.padding)}+{pair(window.end_padding)}"
    dilation = f" dilation {pair(window.dilation)}" if window.dilation != (1, 1) else ""
    return f"{window.size[0]}x{window.size[1]}{stride}{padding}{dilation}{' ceil' * window.ceil}"
