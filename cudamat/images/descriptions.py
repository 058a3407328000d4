"""Defines `ConvDesc`, which describes a convolution or a pool, and computes the shapes that follow from one."""

from collections.abc import Sequence

from cudamat.ops.images import ceil_div


class ConvDesc:
    """Holds the fields as Toronto ConvNet stores them, with paddings negated. `GetConvDesc` takes positive paddings."""

    def __init__(
        self, num_input_channels: int = 0, num_output_channels: int = 0,
        kernel_size_y: int = 0, kernel_size_x: int = 0, kernel_size_t: int = 0,
        stride_y: int = 0, stride_x: int = 0, stride_t: int = 0,
        padding_y: int = 0, padding_x: int = 0, padding_t: int = 0,
        input_channel_begin: int = 0, input_channel_end: int = 0,
        output_channel_begin: int = 0, output_channel_end: int = 0, num_groups: int = 0,
    ) -> None:  # fmt: skip
        self.num_input_channels, self.num_output_channels = num_input_channels, num_output_channels
        self.kernel_size_y, self.kernel_size_x, self.kernel_size_t = kernel_size_y, kernel_size_x, kernel_size_t
        self.stride_y, self.stride_x, self.stride_t = stride_y, stride_x, stride_t
        self.padding_y, self.padding_x, self.padding_t = padding_y, padding_x, padding_t
        self.input_channel_begin, self.input_channel_end = input_channel_begin, input_channel_end
        self.output_channel_begin, self.output_channel_end = output_channel_begin, output_channel_end
        self.num_groups = num_groups

    def __repr__(self) -> str:
        return f"ConvDesc({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


def GetConvDesc(
    num_input_channels: int, num_output_channels: int, kernel_size_y: int, kernel_size_x: int,
    stride_y: int, stride_x: int, padding_y: int, padding_x: int,
    kernel_size_t: int = 1, stride_t: int = 1, padding_t: int = 0,
    input_channel_begin: int = 0, input_channel_end: int = 0,
    output_channel_begin: int = 0, output_channel_end: int = 0, num_groups: int = 1,
) -> ConvDesc:  # fmt: skip
    """Returns a `ConvDesc`. A channel end of 0 stands for the number of channels.

    Convolutions refuse `num_groups` above 1: make a call for each pair of channel ranges instead.
    """
    return ConvDesc(
        num_input_channels, num_output_channels, kernel_size_y, kernel_size_x, kernel_size_t,
        stride_y, stride_x, stride_t, -int(padding_y), -int(padding_x), -int(padding_t),
        input_channel_begin, input_channel_end or num_input_channels,
        output_channel_begin, output_channel_end or num_output_channels, num_groups,
    )  # fmt: skip


def GetConvDescTuple(cd: ConvDesc) -> tuple[int, ...]:
    """Returns (F, KY, KX, stride y, stride x, padding y, padding x)."""
    filters, ky, kx, _, sy, sx, _, py, px, _ = GetConvDescTuple3D(cd)
    return filters, ky, kx, sy, sx, py, px


def GetConvDescTuple3D(cd: ConvDesc) -> tuple[int, ...]:
    """Returns F, and then the kernel sizes, strides and paddings, each as y, x, t."""
    kernel, strides = (cd.kernel_size_y, cd.kernel_size_x, cd.kernel_size_t), (cd.stride_y, cd.stride_x, cd.stride_t)
    return cd.num_output_channels, *kernel, *strides, -cd.padding_y, -cd.padding_x, -cd.padding_t


def GetOutputShape(image_size_y: int, image_size_x: int, conv_desc: ConvDesc) -> tuple[int, int]:
    """Returns (MY, MX), the numbers of windows down and across."""
    return (
        _windows(image_size_y, conv_desc.kernel_size_y, conv_desc.stride_y, conv_desc.padding_y),
        _windows(image_size_x, conv_desc.kernel_size_x, conv_desc.stride_x, conv_desc.padding_x),
    )


def GetOutputShape4D(input_shape: Sequence[int], conv_desc: ConvDesc) -> tuple[int, int, int, int]:
    """Returns (N, MX, MY, F) for an input of (N, X, Y, C)."""
    samples, width, height, _ = input_shape
    down, across = GetOutputShape(height, width, conv_desc)
    return samples, across, down, conv_desc.num_output_channels


def GetOutputShape5D(input_shape: Sequence[int], conv_desc: ConvDesc) -> tuple[int, int, int, int, int]:
    """Returns (N, MX, MY, F, MT) for an input of (N, X, Y, C, T)."""
    *image, frames = input_shape
    output_frames = _windows(frames, conv_desc.kernel_size_t, conv_desc.stride_t, conv_desc.padding_t)
    return *GetOutputShape4D(image, conv_desc), output_frames


def GetWShape(cd: ConvDesc) -> tuple[int, int, int, int, int]:
    """Returns (F, KX, KY, C, KT), counting only the channels in the ranges."""
    return GetOutputSize(cd), cd.kernel_size_x, cd.kernel_size_y, len(input_channels(cd)), cd.kernel_size_t


def GetInputSize(cd: ConvDesc) -> int:
    """Returns the number of weights in one filter."""
    return len(input_channels(cd)) * cd.kernel_size_x * cd.kernel_size_y * cd.kernel_size_t


def GetOutputSize(cd: ConvDesc) -> int:
    """Returns the number of filters in the range of output channels."""
    return len(output_channels(cd))


def DivUp(a: int, b: int) -> int:
    """Returns a / b, rounded up."""
    return ceil_div(a, b)


def input_channels(cd: ConvDesc) -> range:
    return range(cd.input_channel_begin, cd.input_channel_end or cd.num_input_channels)


def output_channels(cd: ConvDesc) -> range:
    return range(cd.output_channel_begin, cd.output_channel_end or cd.num_output_channels)


def _windows(size: int, kernel: int, stride: int, stored_padding: int) -> int:
    return (size - 2 * stored_padding - kernel) // stride + 1
