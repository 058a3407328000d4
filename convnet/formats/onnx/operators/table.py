"""Lists the converter of every supported operator, and calls the one for a node."""

from typing import Any

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.activations import POINTWISE
from convnet.formats.onnx.operators.attention import ATTENTION
from convnet.formats.onnx.operators.batch_axis import convert_per_sample
from convnet.formats.onnx.operators.batch_norm import BATCH_NORMS
from convnet.formats.onnx.operators.convolution import CONVOLUTIONS
from convnet.formats.onnx.operators.joins import JOINS
from convnet.formats.onnx.operators.matmul import MATMULS
from convnet.formats.onnx.operators.movement import MOVEMENT
from convnet.formats.onnx.operators.norms import NORMS
from convnet.formats.onnx.operators.pooling import POOLS
from convnet.formats.onnx.operators.recurrent import RECURRENT
from convnet.formats.onnx.operators.reductions import REDUCING
from convnet.formats.onnx.operators.resampling import RESAMPLING
from convnet.formats.onnx.tensors.views import Views

# These converters see one sample, without its batch axis.
PER_SAMPLE = ATTENTION | BATCH_NORMS | CONVOLUTIONS | MATMULS | NORMS | POINTWISE | POOLS | REDUCING | RESAMPLING
# These follow the batch themselves.
BATCH_AWARE = JOINS | MOVEMENT | RECURRENT
OPERATORS = {*PER_SAMPLE, *BATCH_AWARE}


def convert(views: Views, node: Node) -> list[Any]:
    """Adds a node's layers, and returns the values of its first outputs."""
    if node.kind in BATCH_AWARE:
        results: Any = BATCH_AWARE[node.kind](views, node)
    else:
        results = convert_per_sample(PER_SAMPLE[node.kind], views, node)
    return results if isinstance(results, list) else [results]
