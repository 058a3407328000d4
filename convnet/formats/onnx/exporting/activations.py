"""Each activation as ONNX nodes."""

from convnet.formats.onnx.exporting.nodes import Nodes, Value
from convnet.formats.pbtxt.layer import Layer

OPERATORS = {"LOGISTIC": "Sigmoid", "RECTIFIED_LINEAR": "Relu", "TANH": "Tanh", "ELU": "Elu", "SELU": "Selu"}
GELU_OPSET = 20


def activate(nodes: Nodes, layer: Layer, x: Value) -> Value:
    add = nodes.add
    match layer.activation:
        case "LINEAR":
            return x
        case "SOFTMAX" | "SOFTMAX_DIST":
            y = add("Softmax", nodes.flat(x), axis=1)
            return y if layer.shape[:2] == (1, 1) else nodes.image(y, layer.shape)
        case "FRAME_SOFTMAX":
            return nodes.reshape(add("Softmax", nodes.reshape(x, layer.classes), axis=1), *layer.shape.channels_first)
        case "LEAKY_RELU":
            return add("LeakyRelu", x, alpha=layer.config.leaky_slope)
        case "RELU6":
            return add("Clip", x, 0, 6)
        case "HARD_TANH":
            return add("Clip", x, -1, 1)
        case "GELU":
            nodes.opset = GELU_OPSET
            return add("Gelu", x)
        case "SILU":
            return add("Mul", x, add("Sigmoid", x))
        case "RAMP":
            return add("Mul", add("LeakyRelu", x, alpha=0.1 / 1.1), 1.1)
        case "LOGGY":
            return add("Tanh", add("Mul", x, 0.5))
        case "LHTAN":  # here and below, the bounds are those of activations that importers know
            inside = add("Mul", add("Clip", add("Mul", x, 6), 0, 6), (1 - 0.001) / 6)
            return add("Add", inside, add("Mul", x, 0.001))
        case "PLSE":
            inside = add("Mul", add("Clip", add("Mul", x, 1 / 4), -1, 1), (1 / 8 - 0.01) * 4)
            return add("Add", add("Add", inside, add("Mul", x, 0.01)), 0.5)
        case "STAIR":
            whole, half = add("Floor", x), add("Floor", add("Mul", x, 0.5))
            is_odd = add("Sub", whole, add("Mul", half, 2))
            return add("Add", half, add("Mul", add("Sub", x, whole), is_odd))
    return add(OPERATORS[layer.activation], x)
