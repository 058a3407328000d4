"""Recognizes attention that an exporter has written as two matmuls around a softmax."""

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.index import GraphIndex, is_copy, orders

MAX_STEPS = 6  # Attention has at most so many steps on q, on k, or on the scores.


def _softmax_of(graph: GraphIndex, name: str, reader: Node) -> tuple[Node | None, bool]:
    """Returns the Softmax that makes a tensor, and whether a Where after it turns NaN into 0."""
    guard = graph.only_source(name, reader, "Where")
    if not guard or len(guard.inputs) != 3:
        return graph.only_source(name, reader, "Softmax"), False
    test, (_, zero, weights) = graph.only_source(guard.inputs[0], guard, "IsNaN"), guard.inputs
    source = graph.producers.get(weights)
    if test and source and test.inputs == [weights] and graph.is_zero(zero) and graph.is_private([source, test], guard):
        if is_copy(source):
            return graph.only_source(source.inputs[0], source, "Softmax"), True
        return source if source.kind == "Softmax" else None, True
    return None, False


def _steps_before(
    graph: GraphIndex, name: str, reader: Node, place: str, limit: int = MAX_STEPS
) -> tuple[str, Node, list[list[str]]]:
    """Follows a tensor back through scalings and, in the scores, through biases and masks.

    It returns the tensor before them, that tensor's reader, and each step's description and further inputs.
    """
    kinds = ("Mul", "Div", "Add", "Where") if place == "scores" else ("Mul", "Div", "Add")
    node = graph.only_source(name, reader, *kinds)
    if not node or not limit:
        return name, reader, []
    choices = [(x, node.kind, [other]) for x, other in orders(node, *kinds)]
    if node.kind == "Where" and len(node.inputs) == 3 and not node.attributes:
        mask, first, second = node.inputs
        choices = [(first, "Keep", [mask, second]), (second, "Fill", [mask, first])]
    for x, step, others in choices:
        is_bias = place == "scores" and step == "Add"
        is_wanted = place == "scores" or step != "Add" or graph.is_zero(others[0])
        if graph.is_data(x) and is_wanted and (is_bias or not any(map(graph.is_data, others))):
            start, first_reader, steps = _steps_before(graph, x, node, place, limit - 1)
            if place != "scores" or graph.only_source(start, first_reader, "MatMul"):
                return start, first_reader, [*steps, [f"{place} {step}", *others]]
    return name, reader, []


def fuse_attention(graph: GraphIndex, node: Node) -> None:
    """Rewrites MatMul(Softmax(MatMul(q, k)), v), with any scalings of q and k, and any steps before the softmax."""
    for weights, v in orders(node, "MatMul"):
        softmax, is_guarded = _softmax_of(graph, weights, node)
        if not softmax or len(softmax.inputs) != 1 or not graph.is_data(v):
            return
        scores, reader, last_steps = _steps_before(graph, softmax.inputs[0], softmax, "scores")
        matmul = graph.only_source(scores, reader, "MatMul")
        for q, k in orders(matmul, "MatMul"):
            if matmul and graph.is_data(q) and graph.is_data(k):
                q, _, q_steps = _steps_before(graph, q, matmul, "q")
                k, _, k_steps = _steps_before(graph, k, matmul, "k")
                steps = [*q_steps, *k_steps, *last_steps]
                inputs = [q, k, v, *(name for _, *others in steps for name in others)]
                attributes = {"steps": [step for step, *_ in steps], "is_guarded": is_guarded}
                graph.rewrite(node, "fused.Attention", inputs, **attributes, **softmax.attributes)
