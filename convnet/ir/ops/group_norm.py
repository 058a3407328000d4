"""Defines group normalization, of which instance normalization is a special case."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.ops.affine_norm import FrameNorm
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.frame_norm import Kind


@dataclass(eq=False, kw_only=True)
class GroupNorm(FrameNorm):
    """Gives each group of a frame's channels zero mean and unit variance, then applies a weight and a bias."""

    field_name = "group_norm"
    kind = Kind.GROUP_NORM

    groups: int = 0  # With 0, each channel is a group.

    @property
    def group_count(self) -> int:
        return self.groups or self.x.shape.channels

    def describe(self) -> str:
        return f"group norm in {self.groups} group{'s' * (self.groups != 1)}" if self.groups else "instance norm"

    def output_shape(self) -> Shape:
        channels = self.x.shape.channels
        if self.groups < 0 or channels % self.group_count:
            raise ConvnetError(
                f"group_norm cannot divide {channels} channels into {self.groups} equal groups; set groups to a "
                f"positive divisor of {channels}, or leave it out for instance norm."
            )
        return super().output_shape()

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Treats each group as an instance, because our opset has no GroupNormalization."""
        shape, groups = self.x.shape, self.group_count
        if groups == shape.channels:
            image = onnx.image(x, shape)
            return onnx.add("InstanceNormalization", image, *self.onnx_parameters(onnx), epsilon=self.epsilon)
        grouped = onnx.reshape(x, groups, shape.size // groups)
        z = onnx.add("InstanceNormalization", grouped, np.ones(groups), np.zeros(groups), epsilon=self.epsilon)
        return self.onnx_affine(onnx, onnx.reshape(z, *shape.channels_first))
