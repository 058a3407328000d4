"""Converts ONNX's batch norm and local response norm."""

import math
from collections.abc import Callable

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.operands import data_of, image_of
from convnet.formats.onnx.tensors.arrangement import Arrangement, whole, without
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt.edges import fraction_for
from convnet.support.errors import ConvnetError


def _batch_norm(views: Views, node: Node) -> View:
    x, statistics = data_of(node), [node.constant(index) for index in range(1, 5)]
    node.require("training_mode", 0)
    node.require("spatial", 1)
    node.ignore("is_test", "momentum")
    if any(node.outputs[1:]):
        raise ConvnetError("it is in training mode; export the model for inference, after model.eval().")
    if any(values.shape != x.shape[:1] for values in statistics):
        raise ConvnetError(f"its statistics do not fit an input of shape {x.shape}.")
    stored, fields = Arrangement.of(x), {"bn_epsilon": node.get("epsilon", 1e-5)}
    arrangement = stored.rearranged(whole(x.shape, [0]), without(stored.parts, [0]))
    source = arrangement.layer(views, x)
    return arrangement.result(
        views, node.result, x.shape, lambda own: views.draft.batch_norm(own, source, statistics, **fields)
    )


def _response_norm(views: Views, node: Node) -> View:
    x, size, bias, beta = image_of(node), node.get("size", 0), node.get("bias", 1.0), node.get("beta", 0.75)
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


BATCH_NORMS: dict[str, Callable[[Views, Node], View]] = {"BatchNormalization": _batch_norm, "LRN": _response_norm}
