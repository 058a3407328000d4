"""Each edge type as ONNX nodes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convnet.edges.base import Edge
from convnet.edges.identity import Identity
from convnet.edges.norm import ResponseNormEdge
from convnet.edges.pool import AveragePool, MaxPool
from convnet.edges.weighted import Convolution, FullyConnected, LocallyConnected
from convnet.errors import ConvnetError
from convnet.exporting.nodes import Nodes, Value
from convnet.weights import Weights


def follow(nodes: Nodes, edge: Edge, x: Value, weights: Weights) -> Value:
    """Only a result of one pixel can be flat."""
    if isinstance(edge, Identity):
        return x
    if isinstance(edge, Convolution):
        return _weighted(nodes, edge, x, weights)
    if isinstance(edge, AveragePool):
        return _pool(nodes, edge, nodes.image(x, edge.source))
    if isinstance(edge, ResponseNormEdge):
        return _response_norm(nodes, edge, nodes.image(x, edge.source))
    raise ConvnetError(f"{edge.label} is of a type that cannot be exported; choose earlier --layers.")


def _weighted(nodes: Nodes, edge: Convolution, x: Value, weights: Weights) -> Value:
    filters, window = weights[edge.weight.name].transpose(0, 3, 1, 2), edge.window
    biases = [weights[edge.bias.name].transpose(0, 3, 1, 2)] if edge.bias else []
    if isinstance(edge, FullyConnected):
        return nodes.add("Gemm", nodes.flat(x), filters.reshape(len(filters), -1), *map(np.ravel, biases), transB=1)
    x = nodes.image(x, edge.source)
    if isinstance(edge, LocallyConnected):
        y = _local(nodes, edge, x, filters)
    else:
        shared = [biases.pop().ravel()] if biases and biases[0].size == len(filters) else []
        geometry = {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}
        pads = window.padding + window.padding_after
        y = nodes.add("Conv", x, filters, *shared, group=edge.config.groups, pads=pads, **geometry)
    return nodes.add("Add", y, *biases) if biases else y


def _local(nodes: Nodes, edge: LocallyConnected, x: Value, filters: np.ndarray) -> Value:
    """Gathers each position's patch, and multiplies that by the position's matrix."""
    window, (height, width, channels), (rows, columns, count) = edge.window, edge.source, edge.shape
    (top, left), (bottom, right) = window.padding, window.padding_after
    if top or left or bottom or right:
        x = nodes.add("Pad", x, np.array([0, 0, top, left, 0, 0, bottom, right]))
    places = np.arange(channels * (top + height + bottom) * (width := left + width + right)).reshape(
        channels, -1, width
    )
    windows = sliding_window_view(places, (channels, *window.size))[0, :: window.stride[0], :: window.stride[1]]
    patches = nodes.add("Gather", nodes.flat(x), windows.reshape(rows * columns, -1), axis=1)
    matrices = filters.reshape(count, rows * columns, -1).transpose(1, 2, 0)
    y = nodes.add("MatMul", nodes.add("Transpose", patches, perm=(1, 0, 2)), matrices)
    return nodes.reshape(nodes.add("Transpose", y, perm=(1, 2, 0)), count, rows, columns)


def _pool(nodes: Nodes, edge: AveragePool, x: Value) -> Value:
    """Runtimes disagree about the corners of ceil_mode, so what it lets hang over is written as padding."""
    window, kind = edge.window, "MaxPool" if isinstance(edge, MaxPool) else "AveragePool"
    pads = np.array(window.padding + window.padding_after)
    if window.size == edge.source[:2] and edge.shape[:2] == (1, 1) and not pads.any():
        return nodes.add(f"Global{kind}", x)
    reach = (np.array(edge.shape[:2]) - 1) * window.stride + window.size
    overhang = np.array([0, 0, *np.maximum(reach - pads[:2] - edge.source[:2] - pads[2:], 0)])
    attributes: dict[str, object] = {"kernel_shape": window.size, "strides": window.stride}
    if kind == "AveragePool" and edge.config.average_counts_padding and pads.any():
        if overhang.any():  # the padding counts and this does not; runtimes would merge a Pad back into the pool
            channels = edge.source.channels
            x = nodes.add("Conv", x, np.ones((channels, 1, 1, 1)), group=channels, pads=pads.tolist())
            pads[:] = 0
        else:
            attributes["count_include_pad"] = 1
    return nodes.add(kind, x, pads=(pads + overhang).tolist(), **attributes)


def _response_norm(nodes: Nodes, edge: ResponseNormEdge, x: Value) -> Value:
    """LRN has no blocks, leans the other way when its size is even, and in ONNX Runtime needs positive constants."""
    size, scale, power, is_blocked = edge.norm
    if size % 2 and not is_blocked and min(scale, power) > 0:
        return nodes.add("LRN", x, size=size, alpha=scale * size, beta=power, bias=1.0)
    channels = np.arange(edge.source.channels)
    starts = (channels // size * size if is_blocked else channels - size // 2)[:, None]
    neighbours = (starts <= channels) & (channels < starts + size)
    base = nodes.add("Conv", nodes.add("Mul", x, x), scale * neighbours[..., None, None], np.ones(len(channels)))
    return nodes.add("Mul", x, nodes.add("Pow", base, -power))
