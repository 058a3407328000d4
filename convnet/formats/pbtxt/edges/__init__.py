"""The edge types. A new one is a subclass of `Edge` in a module here, and a line below."""

from convnet.formats.pbtxt.edges.adder import Adder
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.colour import RgbToYuv
from convnet.formats.pbtxt.edges.identity import Identity
from convnet.formats.pbtxt.edges.norm import ResponseNormEdge
from convnet.formats.pbtxt.edges.pool import AveragePool, MaxPool
from convnet.formats.pbtxt.edges.recurrent import CELLS, Final, Preset, Recurrent
from convnet.formats.pbtxt.edges.sampling import Downsample, Upsample
from convnet.formats.pbtxt.edges.weighted import Convolution, FullyConnected, LocallyConnected, OneToOne
from convnet.formats.pbtxt.schema import FINALS, PRESET_TYPES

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
