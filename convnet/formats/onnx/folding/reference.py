"""Evaluates the rarer operators on constants, with the reference implementation in the `onnx` package.

That package is imported only when it is needed, because it takes about a second.
"""

import numpy as np

from convnet.formats.onnx.graph.file import AGAIN, check_size
from convnet.formats.onnx.graph.node import Node
from convnet.support.errors import ConvnetError

# These are random or loop without bound, or the reference does not compute what their opset says.
EXCLUDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan", "LRN", "Hardmax")


def can_evaluate(node: Node) -> bool:
    if node.kind.startswith(EXCLUDED) or "Sequence" in node.kind:
        return False
    from onnx import defs

    return defs.has(node.kind)


def evaluate(node: Node) -> list[np.ndarray]:
    """Returns the node's outputs. It infers their shapes first, so that it can refuse a huge one."""
    import onnx
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator

    node.ignore(*node.attributes)
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
        if not (isinstance(value, list) and not value)
    }
    inputs = ["" if operand is None else f"x{index}" for index, operand in enumerate(node.operands)]
    outputs = [f"y{index}" for index in range(len(node.outputs))]
    tensors = [numpy_helper.from_array(own, name) for name, own in zip(inputs, node.operands, strict=True) if name]
    try:
        proto = helper.make_node(node.kind, inputs, outputs, **attributes)
        graph = helper.make_graph([proto], "node", [], [onnx.ValueInfoProto(name=name) for name in outputs], tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.opset)])
        for output in onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output:
            check_size([max(size.dim_value, 1) for size in output.type.tensor_type.shape.dim], 8)
        return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, {})]
    except ConvnetError:
        raise
    except Exception as error:  # The reference raises errors of all kinds.
        reason = str(error).strip().partition("\n")[0][:200]
        raise ConvnetError(f"it cannot be evaluated on its constants ({reason}); {AGAIN}.") from None
