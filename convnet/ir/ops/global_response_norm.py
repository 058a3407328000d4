"""Defines the global response normalization of ConvNeXt V2."""

from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.ops.affine_norm import FrameNorm
from cudamat.ops.frame_norm import Kind


@dataclass(eq=False, kw_only=True)
class GlobalResponseNorm(FrameNorm):
    """Computes x + bias + weight * x * g / (mean(g) + epsilon), where g has each channel's L2 norm over the pixels."""

    field_name = "global_response_norm"
    kind = Kind.GLOBAL_RESPONSE_NORM
    initial_weight = 0

    def describe(self) -> str:
        return "global response norm"

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.image(x, self.x.shape)
        norms = onnx.add("ReduceL2", x, axes=[2, 3])
        divisor = onnx.add("Add", onnx.add("ReduceMean", norms, axes=[1]), self.epsilon)
        response = onnx.add("Mul", x, onnx.add("Div", norms, divisor))
        return onnx.add("Add", x, self.onnx_affine(onnx, response))
