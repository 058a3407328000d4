"""Each edge type as ONNX nodes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convnet.formats.onnx.exporting.nodes import Nodes, Value
from convnet.formats.pbtxt.edges.base import Edge, Shape
from convnet.formats.pbtxt.edges.colour import YUV_OF_RGB, RgbToYuv
from convnet.formats.pbtxt.edges.identity import Identity
from convnet.formats.pbtxt.edges.norm import ResponseNormEdge
from convnet.formats.pbtxt.edges.pool import AveragePool, MaxPool
from convnet.formats.pbtxt.edges.sampling import Downsample, Upsample
from convnet.formats.pbtxt.edges.weighted import Convolution, FullyConnected, LocallyConnected
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.ops.images import Window


def follow(nodes: Nodes, edge: Edge, x: Value, weights: Weights) -> Value:
    """Frames follow one another in the batch. Only a result of one pixel can be flat."""
    if isinstance(edge, Identity):
        return x
    if isinstance(edge, Convolution):
        return _weighted(nodes, edge, x, weights)
    x = nodes.image(x, edge.source)
    if isinstance(edge, AveragePool):
        return _pool_in_time(nodes, edge, _pool(nodes, edge, x, edge.window, edge.source, edge.shape))
    if isinstance(edge, ResponseNormEdge):
        return _response_norm(nodes, edge, x)
    if isinstance(edge, Upsample):
        scales, no_region = np.array([1, 1, *edge.block.size], float), Value("")
        placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return nodes.add("Resize", x, no_region, scales, mode="nearest", **placing)
    if isinstance(edge, Downsample):
        return _pool(nodes, edge, x, edge.window, edge.source, edge.shape)
    if isinstance(edge, RgbToYuv):
        return nodes.add("Conv", x, YUV_OF_RGB[..., None, None])
    raise ConvnetError(f"{edge.label} is {edge.type_name}, which has no ONNX operator; choose earlier --layers.")


def _weighted(nodes: Nodes, edge: Convolution, x: Value, weights: Weights) -> Value:
    filters = weights[edge.weight.name].transpose(0, 3, 1, 2)
    biases = [weights[edge.bias.name].transpose(0, 3, 1, 2)] if edge.bias else []
    if isinstance(edge, FullyConnected):
        matrix = nodes.shared(edge.weight.name, filters.reshape(len(filters), -1))
        rows = nodes.flat(x) if edge.source_frames == 1 else nodes.reshape(x, filters[0].size)
        return nodes.add("Gemm", rows, matrix, *map(np.ravel, biases), transB=1)
    x = nodes.image(x, edge.source)
    if isinstance(edge, LocallyConnected):
        y = _local(nodes, edge, x, filters)
    else:
        shared = [biases.pop().ravel()] if biases and biases[0].size == len(filters) else []
        y = _convolve(nodes, edge, x, filters, shared)
    if not biases:
        return y
    whole = edge.shape._replace(channels=edge.frames * len(filters))
    return nodes.regroup(nodes.add("Add", nodes.regroup(y, edge.frames, whole), *biases), edge.frames, edge.shape)


def _convolve(nodes: Nodes, edge: Convolution, x: Value, filters: np.ndarray, biases: list[np.ndarray]) -> Value:
    window, (frames, size, stride, padding), swap = edge.window, edge.stacking, (0, 2, 1, 3, 4)
    strides, dilations, before, after = [*window.stride], [*window.dilation], [*window.padding], [*window.padding_after]
    if has_time := not edge.stacking.is_idle:
        x = nodes.add("Transpose", nodes.reshape(x, frames, *edge.source.channels_first), perm=swap)
        filters = filters.reshape(len(filters), size, -1, *window.size).transpose(swap)
        strides, dilations, before, after = [stride, *strides], [1, *dilations], [padding, *before], [padding, *after]
    geometry = {"kernel_shape": filters.shape[2:], "strides": strides, "dilations": dilations, "pads": before + after}
    y = nodes.add("Conv", x, nodes.shared(edge.weight.name, filters), *biases, group=edge.config.groups, **geometry)
    return nodes.reshape(nodes.add("Transpose", y, perm=swap), *edge.shape.channels_first) if has_time else y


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
    matrices = nodes.shared(edge.weight.name, filters.reshape(count, rows * columns, -1).transpose(1, 2, 0))
    y = nodes.add("MatMul", nodes.add("Transpose", patches, perm=(1, 0, 2)), matrices)
    return nodes.reshape(nodes.add("Transpose", y, perm=(1, 2, 0)), count, rows, columns)


def _pool_in_time(nodes: Nodes, edge: AveragePool, x: Value) -> Value:
    """As if each frame were one row of an image."""
    frames, size, stride, padding = edge.stacking
    if edge.is_by_frame:
        return x
    source, shape = (Shape(count, edge.shape.size, 1) for count in (frames, edge.frames))
    rows, window = nodes.reshape(x, *source.channels_first), Window((size, 1), (stride, 1), (padding, 0))
    return nodes.reshape(_pool(nodes, edge, rows, window, source, shape), *edge.shape.channels_first)


def _pool(nodes: Nodes, edge: Edge, x: Value, window: Window, source: Shape, shape: Shape) -> Value:
    """Runtimes disagree about the corners of ceil_mode, so what it lets hang over is written as padding."""
    kind = "MaxPool" if isinstance(edge, MaxPool) else "AveragePool"
    pads = np.array(window.padding + window.padding_after)
    if window.size == source[:2] and shape[:2] == (1, 1) and not pads.any():
        return nodes.add(f"Global{kind}", x)
    reach = (np.array(shape[:2]) - 1) * window.stride + window.size
    overhang = np.array([0, 0, *np.maximum(reach - pads[:2] - source[:2] - pads[2:], 0)])
    attributes: dict[str, object] = {"kernel_shape": window.size, "strides": window.stride}
    if kind == "AveragePool" and edge.config.average_counts_padding and pads.any():
        if overhang.any():  # the padding counts and this does not; runtimes would merge a Pad back into the pool
            channels = source.channels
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
