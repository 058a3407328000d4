"""The graph of ops: what a model is translated into, how it prints, and how batch norms are folded."""

import ast
from pathlib import Path

import numpy as np
import pytest
from awkward_models import CLASSES, IMAGE, MODELS, SAME, layer, model_of

import convnet
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.inference.compiler import Inference
from convnet.inference.slots import Slots
from convnet.ir.graph import Graph
from convnet.ir.op import Op, op_class
from convnet.ir.ops.add import Add
from convnet.ir.ops.batch_norm import BatchNorm
from convnet.ir.ops.upsample import Upsample
from convnet.ir.rewrites import FoldedBatchNorms
from convnet.ir.values import Precision, Shape, Value
from convnet.ir.weights import Weights

NORMALIZED, CONV = "batch_normalize: true bn_form: STANDARD", f"{SAME} has_no_bias: true"


def test_a_model_prints_as_a_line_for_each_op():
    model = model_of(
        layer("in", IMAGE),
        layer("block", "num_channels: 3 activation: RECTIFIED_LINEAR", f"in {CONV}", "in IDENTITY"),
        layer("out", CLASSES, "block FC"),
    )
    assert str(Network(model).graph).splitlines() == [
        "%in: compute[3x7x5] = input",
        "%in:block: compute[3x7x5] = conv 3x3 pad 1 (%in, in:block:weight[3, 3, 3, 3])",
        "%in:block#2: compute[3x7x5] = identity (%in)",
        "%block/add: compute[3x7x5] = add (%in:block, %in:block#2)",
        "%block: compute[3x7x5] = relu (%block/add)",
        "%block:out: float32[5x1x1] = fc (%block, block:out:weight[5, 7, 5, 3], block:out:bias[1, 1, 1, 5])",
        "%out: float32[5x1x1] = softmax (%block:out)",
    ]


def test_a_graph_is_built_and_pruned_without_a_model():
    graph, x, other = Graph(), Value("x", Shape(2, 3, 4), frames=5), Value("other", Shape(4, 6, 4), frames=5)
    large = graph.add(Upsample(factor=2, name="large"), x)
    total = graph.add(Add(name="total"), large, other)
    assert (total.shape, total.frames, graph.inputs) == (Shape(4, 6, 4), 5, [x, other])
    assert graph.needed_for([large]).inputs == [x] and graph.needed_for([total]).ops == graph.ops


@pytest.mark.parametrize("field", [*schema.Edge.DESCRIPTOR.oneofs_by_name["op"].fields], ids=lambda field: field.name)
def test_each_typed_message_has_the_attributes_of_its_op(field):
    own = op_class(field.name).__dataclass_fields__.keys() - Op.__dataclass_fields__.keys()
    assert own >= set(field.message_type.fields_by_name)


def test_only_ops_rewrites_and_front_ends_tell_ops_apart():
    root, kinds = Path(convnet.__file__).parent, {*schema.Edge.EdgeType.keys()}
    ops = {node.name for node in nodes_in(*root.glob("ir/ops/*.py")) if isinstance(node, ast.ClassDef)} - {"Loss"}
    assert {"Conv", "Pool"} <= ops
    for path in root.rglob("*.py"):
        if not path.relative_to(root).as_posix().startswith(("ir/ops/", "ir/rewrites", "formats/")):
            nodes = nodes_in(path)
            tests = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "isinstance"]
            tested = {getattr(name, "id", "") for test in tests for name in ast.walk(test.args[1])}
            strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
            assert not (tested & ops or strings & kinds), path


def nodes_in(*paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


FOLDING = {  # Each has the layers between "in" and "out", the layers wanted besides, and the batch norms that stay.
    "in one layer": ([layer("a", f"num_channels: 4 {NORMALIZED}", f"in {CONV}")], [], 0),
    "over a sum": (
        [layer("b", "", "in IDENTITY"), layer("a", f"num_channels: 4 {NORMALIZED}", f"in {CONV}", f"b {SAME}")],
        [],
        0,
    ),
    "through dropout": (
        [layer("b", "num_channels: 4 dropprob: 0.5", "in LOCAL kernel_size: 3"), layer("a", NORMALIZED, "b IDENTITY")],
        [],
        0,
    ),
    "wanted": ([layer("b", "num_channels: 4", f"in {CONV}"), layer("a", NORMALIZED, "b IDENTITY")], ["b"], 1),
    "with a shortcut": ([layer("a", f"num_channels: 3 {NORMALIZED}", f"in {CONV}", "in IDENTITY")], [], 1),
    "after tanh": (
        [layer("b", "num_channels: 4 activation: TANH", f"in {CONV}"), layer("a", NORMALIZED, "b IDENTITY")],
        [],
        1,
    ),
    "shared weights": (
        [
            layer("b", "num_channels: 3", f"in {CONV}"),
            layer("a", f"num_channels: 3 {NORMALIZED}", 'b CONVOLUTIONAL tied_to: "in:b"'),
        ],
        [],
        1,
    ),
    "adder": ([layer("a", f"num_channels: 4 {NORMALIZED}", "in ADDER kernel_size: 3")], [], 1),
}


@pytest.mark.parametrize("name", FOLDING)
def test_a_batch_norm_is_folded_only_where_no_result_changes(device, rng, monkeypatch, name):
    layers, others, remaining = FOLDING[name]
    network = Network(model_of(layer("in", IMAGE), *layers, layer("out", CLASSES, "a FC")))
    weights, wanted = Weights(network.parameters), [network.layers[each] for each in ("a", *others)]
    weights.update({p.name: rng.uniform(0.5, 1.5, p.shape).astype(np.float32) for p in network.parameters})
    folded = FoldedBatchNorms(network.graph, weights, [each.value for each in wanted])
    assert sum(isinstance(op, BatchNorm) for op in folded.graph.ops) == remaining
    (slots := Slots(device, network.inputs[0], 2)).fill(rng.standard_normal((2, 105), np.float32))

    def results():
        (inference := Inference(network, weights, wanted, slots, Precision())).program()
        return inference.download(2)

    actual = results()
    monkeypatch.setattr(FoldedBatchNorms, "_convolutions_summed_into", lambda *_: [])
    for values, expected in zip(actual, results(), strict=True):
        np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-4)


def test_edges_into_the_whole_layer_run_before_those_into_its_slices():
    """The order decides how 16-bit gradients round, so a resumed run depends on it."""
    network = Network(model_of(*MODELS["colliding"]))
    positions = {edge.name: network.graph.ops.index(edge.op) for edge in network.edges}
    assert positions["in:a_b10"] < positions["in:a_b2"]
    assert positions["a:b"] < positions["a_b2:b_b10"] < positions["a_b10:b_b10"]
