"""RGBTOYUV edges."""

import numpy as np

from convnet.formats.pbtxt.edges.base import Backward, Edge, Shape
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from convnet.ir.parameters import ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops import conv
from cudamat.ops.images import pitch_of
from cudamat.runtime.memory import Buffer

YUV_OF_RGB = np.array([[0.2126, 0.7152, 0.0722], [-0.09991, -0.33609, 0.436], [0.615, -0.55861, -0.05639]], np.float32)


class RgbToYuv(Edge):
    def describe(self) -> str:
        return "yuv"

    def resolve(self, channels: int) -> Shape:
        if self.source.channels != 3:
            raise ConvnetError(f"RGBTOYUV needs three channels, but its source has {self.source.channels}.")
        return self.source

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        filters = graph.device.array(YUV_OF_RGB.reshape(3, 1, 1, 3), x.dtype, pitch_of(graph.device, 3))
        graph.add(ImageOp(self.label, [x], out, lambda to, ending: conv.forward(x, filters, to, self.window, ending)))

        def backward(dy: Buffer) -> Buffer:
            dx = graph.temporary(x.shape)
            return graph.add(
                ImageOp(self.label, [dy], dx, lambda to, end: conv.input_gradient(dy, filters, to, self.window, end))
            )

        return backward
