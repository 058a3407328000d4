"""UPSAMPLE and DOWNSAMPLE edges."""

from convnet.formats.pbtxt.edges.base import Backward, Edge, Shape
from convnet.formats.pbtxt.schema import Config
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from convnet.ir.nodes.pooling import Pooling, PoolingGradient
from convnet.ir.parameters import ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops import pool
from cudamat.ops.boxes import Sight
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.ops.rearrange import repeat_pixels
from cudamat.runtime.memory import Buffer


class Upsample(Edge):
    def describe(self) -> str:
        return f"upsample x{self.config.sample_factor}"

    def resolve(self, channels: int) -> Shape:
        self.block = _block(self.config)
        factor, (height, width, channels) = self.config.sample_factor, self.source
        return Shape(height * factor, width * factor, channels)

    def sights(self) -> list[Sight]:
        share = 1 / self.config.sample_factor
        return [Sight(0, share, share)] * 2

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        factor = self.config.sample_factor
        graph.add(ImageOp(self.label, [x], out, lambda to, ending: repeat_pixels(x, to, factor, ending)))

        def backward(dy: Buffer) -> Buffer:
            return graph.add(
                ImageOp(
                    self.label,
                    [dy],
                    graph.temporary(x.shape),
                    lambda to, ending: pool.forward(dy, to, self.block, Kind.AVERAGE, epilogue=ending),
                    Epilogue(scale=factor**2),
                )
            )

        return backward


class Downsample(Edge):
    def describe(self) -> str:
        return f"downsample /{self.config.sample_factor}"

    def resolve(self, channels: int) -> Shape:
        self.window = _block(self.config)
        return Shape(*self.window.positions(self.source.height, self.source.width), self.source.channels)

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        pooling = Pooling(self.label, x, out, self.window, Kind.AVERAGE)
        graph.add(pooling)
        return lambda dy: graph.add(PoolingGradient(pooling, dy, graph.temporary(x.shape)))


def _block(config: Config) -> Window:
    if (factor := config.sample_factor) < 1:
        raise ConvnetError(f"sample_factor is {factor}; it must be 1 or more.")
    return Window((factor, factor), (factor, factor))
