"""Builds small ONNX graphs, and compares our import of them with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import convnet
from convnet.formats.onnx.model import read_onnx

IMAGE = (6, 7, 10)
END = 2**63 - 1


class Graph:
    """Builds a graph. `graph.Relu(x)` adds a node and returns its output's name. Other inputs become initializers."""

    def __init__(self, shape, opset=20, batch="batch", dtype=np.float32):
        self.shape, self.opset, self.batch, self.dtype = shape, opset, batch, np.dtype(dtype)
        self.nodes, self.initializers, self.rng = [], [], np.random.default_rng(5)

    def __getattr__(self, kind):
        def add(*inputs, outputs=None, **attributes):
            name = f"/block.{len(self.nodes)}/{kind}"
            names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
            self.nodes.append(helper.make_node(kind, names, outputs or [f"{name}_output_0"], name, **attributes))
            return self.nodes[-1].output[0]

        return add

    def constant(self, values):
        if not isinstance(values, np.ndarray):
            values = np.array(values)
            values = values.astype(self.dtype) if values.dtype.kind == "f" else values
        self.initializers.append(numpy_helper.from_array(values, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def random(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(self.dtype)

    def conv(self, x, channels, filters, *kernel, **attributes):
        weights = self.random(filters, channels // attributes.get("group", 1), *kernel)
        return self.Conv(x, 2 * weights, self.random(filters), **attributes)

    def norm(self, x, channels, **attributes):
        return self.BatchNormalization(
            x, *(self.random(channels) for _ in range(3)), self.random(channels) ** 2 + 0.1, **attributes
        )

    def model(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        graph = helper.make_graph(
            self.nodes,
            "graph",
            [helper.make_tensor_value_info("x", kind, [self.batch, *self.shape])],
            [onnx.ValueInfoProto(name=name) for name in outputs or self.nodes[-1].output[:1]],
            self.initializers,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def save(self, folder, *outputs, **options):
        onnx.save(self.model(*outputs), folder / "net.onnx", **options)
        return folder / "net.onnx"

    def samples(self, shape=None):
        count = self.batch if isinstance(self.batch, int) else 3
        return (2 * self.rng.standard_normal((count, *(shape or self.shape)))).astype(self.dtype)


def runtime_outputs(path, x):
    """Returns the outputs of ONNX Runtime. It does not optimize, so that it runs the graph as it is written."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {session.get_inputs()[0].name: x})
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}


def assert_close(result, expected, tolerance=1e-4):
    assert result.shape == expected.shape
    assert np.abs(result - expected).max() <= tolerance * np.abs(expected).max()


def as_taken(x):
    return x if x.ndim == 4 else x.reshape(len(x), -1)


def assert_agrees(path, x, device_name, ours=None, **options):
    """Checks all outputs against ONNX Runtime, and returns the network. It gets `ours` if that is given, else `x`."""
    expected, network = runtime_outputs(path, x), convnet.load(path, device=device_name, precision="float32", **options)
    results = network.features(as_taken(x) if ours is None else ours, [*expected, "output"])
    for name, values in expected.items():
        assert_close(results[name], values)
    assert_close(results["output"], expected.get("output", values))
    return network


def case(name, build, shape=IMAGE, **options):
    """Returns the parameters of a test: a function that adds nodes to a `Graph`, and that graph's settings."""
    return pytest.param(build, shape, options, id=name)


def check(build, shape, options, folder, device_name="cpu"):
    """Checks the tensor or the tensors that `build` returns against ONNX Runtime, and returns the file."""
    graph = Graph(shape, **options)
    outputs = build(graph)
    assert_agrees(path := graph.save(folder, *np.atleast_1d(outputs).tolist()), graph.samples(), device_name)
    return path


def kinds_in(path):
    """Returns the kinds of the imported edges, apart from sums and operands, and the layers' activations, in order."""
    kinds = []
    for layer in read_onnx(path).network.layers.values():
        kinds += [edge.kind for edge in layer.incoming if edge.kind not in ("IDENTITY", "OPERAND")]
        kinds += [layer.activation] * (layer.activation != "LINEAR")
    return kinds
