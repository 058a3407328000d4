"""The edge types. A new one is a subclass of `Edge` in a module here, and a line below."""

from convnet.config.schema import FINALS, PRESET_TYPES
from convnet.edges.adder import Adder
from convnet.edges.base import Edge
from convnet.edges.colour import RgbToYuv
from convnet.edges.identity import Identity
from convnet.edges.norm import ResponseNormEdge
from convnet.edges.pool import AveragePool, MaxPool
from convnet.edges.recurrent import CELLS, Final, Preset, Recurrent
from convnet.edges.sampling import Downsample, Upsample
from convnet.edges.weighted import Convolution, FullyConnected, LocallyConnected, OneToOne

EDGE_TYPES: dict[str, type[Edge]] = {
    "FC": FullyConnected,
    "CONVOLUTIONAL": Convolution,
    "LOCAL": LocallyConnected,
    "CONV_ONETOONE": OneToOne,
    "MAXPOOL": MaxPool,
    "AVERAGE_POOL": AveragePool,
    "RESPONSE_NORM": ResponseNormEdge,
    "UPSAMPLE": Upsample,
    "DOWNSAMPLE": Downsample,
    "RGBTOYUV": RgbToYuv,
    "IDENTITY": Identity,
    "ADDER": Adder,
    **dict.fromkeys(CELLS, Recurrent),
    **dict.fromkeys(PRESET_TYPES, Preset),
    **dict.fromkeys(FINALS, Final),
}
