"""Converts the ONNX operators that have weights, windows or reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.view import View, image_shape
from convnet.formats.onnx.views import Views
from convnet.formats.pbtxt.edges import fraction_for
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError


def data_of(node: Node) -> View:
    if not isinstance(node.operands[0], View):
        raise ConvnetError(f"its first input '{node.inputs[0]}' is a constant, where only data is supported.")
    return node.operands[0]


def per_sample(node: Node, values: np.ndarray, rank: int) -> np.ndarray:
    """Returns a constant that is broadcast against data of `rank` axes, without its batch axis."""
    if values.ndim > rank or (values.ndim == rank and (values != values[:1]).any()):
        raise ConvnetError(MIXES_SAMPLES)
    return values[0] if values.ndim == rank else values


def _axis_fields(field: str, y: int, x: int, default: int) -> dict[str, int]:
    """Returns the fewest fields of an edge that set a value for both axes."""
    return {f"{field}_y": y, f"{field}_x": x} if y != x else {field: y} if y != default else {}


def _padding_fields(top: int, left: int, bottom: int, right: int) -> dict[str, int]:
    ends = {"padding_bottom": bottom, "padding_right": right} if (bottom, right) != (top, left) else {}
    return _axis_fields("padding", top, left, 0) | ends


def _image_of(node: Node) -> View:
    if (x := data_of(node)).rank not in (3, 4):
        raise ConvnetError(f"its input has {x.rank} dimensions; only 3 and 4 are supported.")
    return x


def _with_rank(views: Views, layer: str, rank: int) -> View:
    """Returns a view of an image layer. At rank 3, the layer has one column."""
    return views.of(layer, views.draft.shapes[layer].channels_first[: rank - 1])


def _with_channels(views: Views, x: View, channels: int) -> str:
    """Returns a layer of the view that has so many channels, for an op that treats all pixels alike."""
    own = image_shape(x.selection.shape)._replace(channels=channels)
    return views.layer(x, own if own.size == x.size else Shape(x.size // channels, 1, channels))


def _window(node: Node, x: View, kernel: Sequence[int]) -> dict[str, Any]:
    """Returns the fields for the stride, dilation and padding. A single spatial axis is an image of one column."""
    axes, mode = len(kernel), node.get("auto_pad", "NOTSET")
    strides, dilations = node.get("strides", [1] * axes), node.get("dilations", [1] * axes)
    pads, befores, afters = node.get("pads", [0] * 2 * axes), [], []
    if mode not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        node.require("auto_pad", "NOTSET")
    if min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its window, strides and dilations must be positive")
    for extent, size, stride, dilation, before, after in zip(
        x.shape[1:], kernel, strides, dilations, pads[:axes], pads[axes:], strict=True
    ):
        if mode.startswith("SAME"):
            total = max((-(-extent // stride) - 1) * stride + dilation * (size - 1) + 1 - extent, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        befores.append(0 if mode == "VALID" else before)
        afters.append(0 if mode == "VALID" else after)
    fields = _axis_fields("stride", *_pair(strides, 1), 1) | _axis_fields("dilation", *_pair(dilations, 1), 1)
    return fields | _padding_fields(*_pair(befores, 0), *_pair(afters, 0))


def _pair(values: Sequence[int], default: int) -> tuple[int, int]:
    return values[0], values[1] if len(values) > 1 else default


def _conv(views: Views, node: Node) -> View:
    x, filters, groups = _image_of(node), node.constant(1), node.get("group", 1)
    if filters.ndim != x.rank or filters.shape[1] * groups != x.shape[0] or not filters.size:
        raise ConvnetError(f"its weights {filters.shape} with group={groups} do not fit an input of shape {x.shape}.")
    node.require("kernel_shape", list(filters.shape[2:]))
    fields = _window(node, x, filters.shape[2:]) | {"groups": groups if groups != 1 else None}
    filters = filters if x.rank == 4 else filters[..., None]
    return _with_rank(views, views.draft.conv(node.result, views.layer(x), filters, node.optional(2), **fields), x.rank)


def _pool(views: Views, node: Node) -> View:
    x, kernel, is_max = _image_of(node), node.get("kernel_shape", []), node.kind == "MaxPool"
    node.require("dilations", [1] * len(kernel))
    node.ignore("storage_order")
    fields = _window(node, x, kernel)
    is_ceiled = node.get("ceil_mode", 0) and not node.get("auto_pad", "").startswith("SAME")
    counts_padding = not is_max and node.get("count_include_pad", 0)
    if max(kernel) == 1 and not fields:
        return x
    fields = {"stride": None} | _axis_fields("kernel_size", *_pair(kernel, 1), 0) | fields
    fields |= {"ceil_mode": bool(is_ceiled) or None, "average_counts_padding": bool(counts_padding) or None}
    size, method = fields.pop("kernel_size", None), "max_pool" if is_max else "average_pool"
    return _with_rank(views, views.draft.layer(method, node.result, views.layer(x), size, **fields), x.rank)


def _global_pool(views: Views, node: Node) -> View:
    x = data_of(node)
    return _reduced(views, node, x, tuple(range(1, len(x.shape))), keeps=True)


def _reduce(views: Views, node: Node) -> View:
    x, axes, keeps = data_of(node), node.setting("axes", 1, []), node.get("keepdims", 1)
    if node.get("noop_with_empty_axes", 0) and not axes:
        return x
    axes = node.axes(axes or range(x.rank), x.rank)
    return _reduced(views, node, x, tuple(sorted({axis - 1 for axis in axes})), keeps)


def _reduced(views: Views, node: Node, x: View, axes: tuple[int, ...], keeps: bool) -> View:
    """Returns the mean or the maximum over `axes`, which do not count the batch."""
    method = "max_pool" if "Max" in node.kind else "average_pool"
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape) if keeps or axis in kept]
    count, fields = math.prod(x.shape[axis] for axis in axes), {}
    if count == 1:
        return x.reshaped(shape)
    if len(x.shape) == 3 and axes in ((1,), (2,)) and views.is_layer(x):
        source, fields = views.layer(x), {"kernel_size_x" if axes == (1,) else "kernel_size_y": 1}
    else:
        x = x if kept == list(range(len(kept))) else views.transposed(x, [*kept, *axes])
        source = _with_channels(views, x, x.size // count)
    if method == "average_pool" and axes == (0,) and 1 < len(x.shape) <= 3:
        # The pool's channels are the pixels of a mean over channels, whose own layer is an image again.
        pooled = views.draft.layer(method, node.part("pooled"), source)
        return views.of(views.draft.reshape(node.result, pooled, image_shape([1, *x.shape[:-1]])), shape)
    return views.of(views.draft.layer(method, node.result, source, **fields), shape)


def _gemm(views: Views, node: Node) -> View:
    if node.get("transA", 0):
        raise ConvnetError(f"with transA=1 {MIXES_SAMPLES}")
    matrix, bias, alpha, beta = node.constant(1), node.optional(2), node.get("alpha", 1.0), node.get("beta", 1.0)
    node.ignore("broadcast")
    matrix = matrix if node.get("transB", 0) else matrix.T
    matrix = matrix if alpha == 1 else matrix * np.float32(alpha)
    return _linear(views, node, matrix, None if bias is None else bias * np.float32(beta))


def _matmul(views: Views, node: Node) -> View:
    """Converts a MatMul. It has a third input if patterns.py merged a bias into it."""
    x, matrix = data_of(node), node.constant(1)
    if matrix.ndim == 1:
        return _linear(views, node, matrix[None], None).reshaped(x.shape[:-1])
    if matrix.ndim > 2 and (matrix.ndim > x.rank or math.prod(matrix.shape[:-2]) > 1):
        raise ConvnetError(f"its weights have the shape {matrix.shape}; only a single matrix is supported.")
    return _linear(views, node, matrix.reshape(matrix.shape[-2:]).T, node.optional(2))


def _linear(views: Views, node: Node, matrix: np.ndarray, bias: np.ndarray | None) -> View:
    """Multiplies the last axis by `matrix`, which has a row for each output."""
    x = data_of(node)
    if matrix.shape[1:] != x.shape[-1:] or not x.shape or not matrix.size:
        raise ConvnetError(f"its weights take {matrix.shape[1:]} values, but its input has the shape {x.shape}.")
    bias = None if bias is None else np.broadcast_to(per_sample(node, bias, 2), len(matrix))
    shape = (*x.shape[:-1], len(matrix))
    if x.size == x.shape[-1]:
        if not (x.order or views.existing_layer(x)) and x.selection.shape[0] == 1:
            # A row that is cut from a matrix, such as a class token, gets a layer that is a vector.
            x = views.of(views.layer(x, Shape(1, 1, x.size)), x.shape)
        return views.of(
            views.draft.fc(node.result, views.stored(x), x.as_stored(matrix).reshape(matrix.shape), bias), shape
        )
    last = len(shape) - 1
    source = _with_channels(views, views.transposed(x, [last, *range(last)]), x.shape[-1])
    layer = views.draft.conv(node.part("nchw"), source, matrix[..., None, None], bias)
    return views.transposed(views.of(layer, (len(matrix), *shape[:-1])), [*range(1, last + 1), 0])


def _batch_norm(views: Views, node: Node) -> View:
    x, statistics = data_of(node), [node.constant(index) for index in range(1, 5)]
    node.require("training_mode", 0)
    node.require("spatial", 1)
    node.ignore("is_test", "momentum")
    if any(node.outputs[1:]):
        raise ConvnetError("it is in training mode; export the model for inference, after model.eval().")
    if any(values.shape != x.shape[:1] for values in statistics):
        raise ConvnetError(f"its statistics do not fit an input of shape {x.shape}.")
    source = views.layer(x) if x.rank == 4 else _with_channels(views, x, x.shape[0])
    layer = views.draft.batch_norm(node.result, source, statistics, bn_epsilon=node.get("epsilon", 1e-5))
    return views.of(layer, x.shape)


def _response_norm(views: Views, node: Node) -> View:
    x, size, bias, beta = _image_of(node), node.get("size", 0), node.get("bias", 1.0), node.get("beta", 0.75)
    if size < 1 or not 0 < bias < math.inf:
        raise ConvnetError(f"size={size} and bias={bias:g} are not supported; both must be positive.")
    channels, add_scale = x.shape[0], node.get("alpha", 1e-4) / size / bias
    size = min(size, 2 * channels - 1)  # A window of this size already reaches all channels from each.
    fields = {"add_scale": add_scale, "pow_scale": beta, "frac_of_filters_response_norm": fraction_for(size, channels)}

    def mirrored(view: View, name: str) -> View:
        """Reverses the channels for an even window, whose extra channel lies below here, but above in ONNX."""
        return view if size % 2 else views.selected(name, view, 0, range(channels)[::-1])

    name = node.result if size % 2 and bias == 1 else node.part("norm")
    layer = views.draft.layer("response_norm", name, views.layer(mirrored(x, node.part("mirrored"))), 1, **fields)
    y = mirrored(views.of(layer, x.shape), node.result)
    y = y if bias == 1 else views.scaled(node.result, y, bias**-beta)
    return views.of(views.layer(y), x.shape)


def _softmax(views: Views, node: Node) -> View:
    """Converts a Softmax. Before opset 13, it spans all axes from `axis` on."""
    x, is_old = data_of(node), node.opset < 13
    (axis,) = node.axes([node.get("axis", 1 if is_old else -1)], x.rank)
    before = math.prod(x.shape[: axis - 1])
    count = x.size // before if is_old else x.shape[axis - 1]
    if count == x.size:
        return views.activated(node.result, x, "SOFTMAX")
    if count == x.shape[axis - 1]:
        return views.softmax(node.result, x, axis - 1)
    return views.softmax(node.part("rows"), x.reshaped([before, count]), 1).reshaped(x.shape)


LAYERS: dict[str, Callable[[Views, Node], View]] = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "LRN": _response_norm,
    "MatMul": _matmul,
    "MaxPool": _pool,
    "ReduceMax": _reduce,
    "ReduceMean": _reduce,
    "Softmax": _softmax,
}
