"""ADDER edges."""

import dataclasses

from convnet.formats.pbtxt.edges.base import Backward, Shape, describe_stacking, describe_window
from convnet.formats.pbtxt.edges.weighted import Weighted
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp
from convnet.ir.parameters import Draw, ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops import adder, conv
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.memory import Buffer


class Adder(Weighted):
    """Its results lie far from 0, where 16 bits would blur them before a batch norm takes that mean away."""

    needs_float32 = True

    def has_bias(self) -> bool:
        return self.config.shared_bias and not self.config.has_no_bias

    def shares_bias(self) -> bool:
        return True

    def describe(self) -> str:
        return f"adder {describe_window(self.window)}{describe_stacking(self.stacking)}"

    def resolve(self, channels: int) -> Shape:
        if self.config.groups != 1 or self.config.adaptive_rate < 0:
            raise ConvnetError("an ADDER edge cannot have groups, or a negative adaptive_rate.")
        shape = super().resolve(channels)
        self.weight = dataclasses.replace(self.weight, usual=Draw(is_normal=True), is_float32=True)
        self.bias = self.bias and dataclasses.replace(self.bias, usual=Draw(False, 0.5, 0.5))
        self.parameters = self.used_parameters
        return shape

    def convolve(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer, window: Window) -> Backward:
        label, filters = self.label, store.value(self.weight)
        biased = Epilogue(bias=store.value(self.bias) if self.bias else None)
        graph.add(ImageOp(label, [x], out, lambda y, ending: adder.forward(x, filters, y, window, ending), biased))

        def backward(dy: Buffer) -> Buffer:
            dx, dw = graph.temporary(x.shape), store.gradient(self.weight)
            scale = self.config.scale_gradients / (x.shape[0] // self.frames)
            graph.add(Call(label, [x, dy], [dw], lambda: adder.weight_gradient(x, dy, filters, dw, window, scale)))
            if self.bias:
                db = store.gradient(self.bias)
                graph.add(Call(label, [dy], [db], lambda: conv.bias_gradient(dy, db, Epilogue(scale=scale))))
            return graph.add(
                ImageOp(label, [x, dy], dx, lambda to, end: adder.input_gradient(x, dy, filters, to, window, end))
            )

        return backward
