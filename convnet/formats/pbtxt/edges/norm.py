"""RESPONSE_NORM edges."""

import math

import numpy as np

from convnet.formats.pbtxt.edges.base import Backward, Edge, Shape
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from convnet.ir.parameters import ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops import norm
from cudamat.runtime.memory import Buffer


def share_for(size: int, channels: int) -> float:
    """The shortest decimal that gives so many of the channels once it is multiplied in float32 and rounded down."""
    shares = ((math.ceil(size * 10**digits / channels) + up) / 10**digits for digits in range(9) for up in (0, 1))
    return next(share for share in shares if int(np.float32(share) * np.float32(channels)) == size)


class ResponseNormEdge(Edge):
    def describe(self) -> str:
        return f"response norm {self.norm.size}"

    def resolve(self, channels: int) -> Shape:
        config, share = self.config, self.config.frac_of_filters_response_norm
        size = int(np.float32(np.clip(share, 0, 2)) * np.float32(self.source.channels))  # the original's rounding
        if size < 1:
            raise ConvnetError(
                f"frac_of_filters_response_norm is {share:g}, under one of {self.source.channels} channels; raise it."
            )
        self.norm = norm.ResponseNorm(size, config.add_scale, config.pow_scale, config.response_norm_in_blocks)
        return self.source

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        graph.add(ImageOp(self.label, [x], out, lambda y, ending: norm.forward(x, y, self.norm, ending)))

        def backward(dy: Buffer) -> Buffer:
            dx = graph.temporary(x.shape)
            return graph.add(
                ImageOp(self.label, [x, dy], dx, lambda to, ending: norm.backward(x, dy, to, self.norm, ending))
            )

        return backward
