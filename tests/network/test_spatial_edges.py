"""Tests transposed convolution, resize, adaptive pooling and pixel shuffle, alone and in whole networks."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from engines import ENGINES, assert_matches, each_type, run
from google.protobuf import text_format

import convnet
from convnet.builder import Builder
from convnet.compiler import passes
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import op_for
from convnet.ir.graph import Graph
from convnet.ir.tape import Tape
from convnet.ir.values import Precision, Shape, Value, ValueType
from convnet.support.errors import ConvnetError
from cudamat.ops.images import images
from cudamat.runtime.chips import KNOWN_CHIPS
from cudamat.runtime.dtypes import BFLOAT16, FLOAT32
from cudamat.runtime.gpu import DescribedGpu

SOURCE = Shape(4, 3, 4)  # The project's `conv` layer has this shape.
EDGES = [
    "conv_transpose { channels: 5 stride: 2 }",
    "conv_transpose { channels: 6 kernel_size: [3, 2] stride: [2, 1] padding: [1, 0] dilation: [1, 2] groups: 2 }",
    "conv_transpose { channels: 3 kernel_size: 2 stride: 3 padding: 1 output_padding: [5, 2] has_bias: false }",
    "resize { scale: 2 mode: NEAREST coordinates: ASYMMETRIC rounding: FLOOR }",
    "resize { size: [7, 5] coordinates: ALIGN_CORNERS }",
    "resize { scale: [1.7, 2.5] mode: CUBIC exclude_outside: true }",
    "resize { size: [3, 2] antialias: true }",
    "resize { size: [7, 5] scale: 1.7 mode: NEAREST coordinates: HALF_PIXEL_SYMMETRIC }",
    "adaptive_pool { size: [2, 1] }",
    "adaptive_pool { size: [3, 5] }",
    "adaptive_pool { size: [3, 5] maximum: true }",
    "pixel_shuffle { }",
]


def op_of(text, source=SOURCE):
    x = Value("x", Shape(*source))
    op = op_for(text_format.Parse(f'source: "x" dest: "y" {text}', schema.Edge()), x, 0)
    Graph().add(op, x)
    return op


def tape_for(store, precision):
    return Tape(store, precision, 2, training=True, dropout=None, engines={}, totals={}, shared=())


def run_both_passes(engine, op, x, dy, **parameters):
    """Returns the output, the input's gradient and the parameters' gradients, all of which start as NaN."""
    gradients = {role: engine.poisoned(buffer.shape, FLOAT32) for role, buffer in parameters.items()}
    store = SimpleNamespace(device=engine.device, gradient=lambda parameter: gradients[parameter.role])
    store.value = store.operand = lambda parameter: parameters[parameter.role]
    tape = tape_for(store, Precision(engine.dtype, engine.tf32))
    tape.temporary = lambda shape, dtype=None: engine.poisoned(shape, dtype)
    (y,) = op.lower(tape, [x])
    tape.gradients[y] = dy
    tape.add_backward_pass()
    run(passes.lower(tape.nodes))
    return y, tape.gradients[x], *gradients.values()


# The source, the channels, the groups, and pairs for the kernel, stride, padding, end and output padding, and dilation.
TRANSPOSED = {
    "doubling": ((5, 4, 40), 24, 1, (2, 2), (2, 2), (0, 0), (0, 0), (0, 0), (1, 1)),
    "overlapping": ((9, 8, 16), 3, 1, (4, 3), (2, 2), (1, 1), (1, 1), (0, 1), (1, 1)),
    "from one pixel": ((1, 1, 35), 5, 1, (3, 4), (1, 1), (0, 0), (0, 0), (0, 0), (1, 1)),
    "pointwise": ((3, 2, 1), 9, 1, (1, 1), (1, 1), (0, 0), (0, 0), (0, 0), (1, 1)),
    "kernel below the stride": ((3, 4, 3), 2, 1, (1, 2), (2, 3), (0, 0), (0, 0), (1, 0), (1, 1)),
    "output padding past the stride": ((3, 2, 8), 1, 1, (2, 3), (1, 2), (0, 1), (0, 1), (2, 6), (3, 1)),
    "dilated and cropped": ((6, 5, 32), 8, 1, (3, 2), (2, 1), (5, 0), (0, 3), (0, 1), (2, 3)),
    "depthwise": ((4, 5, 11), 11, 11, (4, 1), (2, 2), (1, 0), (1, 0), (0, 0), (1, 1)),
    "few groups": ((3, 3, 6), 15, 3, (3, 3), (1, 2), (1, 0), (0, 0), (0, 0), (1, 1)),
    "wide groups": ((3, 2, 128), 32, 2, (2, 2), (1, 2), (0, 0), (0, 0), (0, 0), (1, 1)),
}


def transposed_op(case):
    source, *values = TRANSPOSED[case]
    names = "channels", "groups", "kernel_size", "stride", "padding", "end_padding", "output_padding", "dilation"
    fields = (f"{name}: {np.array(value).tolist()}" for name, value in zip(names, values, strict=True))
    return op_of(f"conv_transpose {{ {' '.join(fields)} }}", source)


def transposed_reference(case, x, weight, dy):
    """Scatters each tap into an uncropped image. Returns the result, and the gradients of the input and the weight."""
    source, channels, groups, kernel, *pairs = TRANSPOSED[case]
    stride, padding, end, added, dilation = np.array(pairs)
    size = (np.array(source[:2]) - 1) * stride + dilation * (np.array(kernel) - 1) + 1 + added
    kept = slice(None), *map(slice, padding, size - end)
    y, whole_dy = np.zeros((2, len(x), *size, groups, channels // groups))
    whole_dy[kept] = dy.reshape(*dy.shape[:3], groups, -1)
    x, weight = x.reshape(*x.shape[:3], groups, -1), weight.reshape(groups, -1, *weight.shape[1:])
    dx, dw = np.zeros_like(x), np.zeros_like(weight)
    for tap in np.ndindex(kernel):
        reached = (
            slice(None),
            *map(slice, tap * dilation, tap * dilation + (np.array(source[:2]) - 1) * stride + 1, stride),
        )
        y[reached] += np.einsum("nhwgi,gio->nhwgo", x, weight[:, :, *tap])
        dx += np.einsum("nhwgo,gio->nhwgi", whole_dy[reached], weight[:, :, *tap])
        dw[:, :, *tap] = np.einsum("nhwgi,nhwgo->gio", x, whole_dy[reached])
    return y[kept].reshape(dy.shape), dx.reshape(len(x), *source), dw.reshape(-1, *dw.shape[2:])


@pytest.mark.parametrize("engine", ENGINES, indirect=True, ids=str)
@pytest.mark.parametrize("case", TRANSPOSED)
def test_transposed_convolution(engine, rng, case):
    op = transposed_op(case)
    op.y.dtype = ValueType.FLOAT32 if list(TRANSPOSED).index(case) % 2 else ValueType.COMPUTE
    shapes = (2, *op.x.shape), (2, *op.y.shape), op.parameters["weight"].shape
    (x, x_values), (dy, dy_values), (weight, weights) = (engine.random(rng, shape) for shape in shapes)
    bias, biases = engine.random(rng, op.parameters["bias"].shape, FLOAT32)
    y, dx, dw, db = run_both_passes(engine, op, x, dy, weight=weight, bias=bias)
    plain, expected_dx, expected_dw = transposed_reference(case, x_values, weights, dy_values)
    noise = 8e-3 if engine.tf32 else 5e-5
    assert_matches(y, plain + biases, noise, plain)
    assert_matches(dx, expected_dx, noise)
    assert_matches(dw, expected_dw / 2, noise)
    assert_matches(db, dy_values.sum((0, 1, 2), keepdims=True) / 2)


@pytest.mark.parametrize("architecture", KNOWN_CHIPS)
@pytest.mark.parametrize("dtype", ValueType)
def test_both_passes_lower_for_a_gpu_in_16_bits(architecture, dtype):
    gpu = DescribedGpu(architecture)
    store = SimpleNamespace(device=gpu, operand=lambda parameter: images(gpu, parameter.shape, BFLOAT16))
    store.value = store.gradient = lambda parameter: images(gpu, parameter.shape, FLOAT32)
    for op in (*map(op_of, EDGES), *map(transposed_op, TRANSPOSED)):
        op.y.dtype, tape = dtype, tape_for(store, Precision(BFLOAT16))
        (y,) = op.lower(tape, [x := tape.buffer_for(op.x)])
        tape.gradients[y] = tape.temporary(y.shape)
        tape.add_backward_pass()
        assert (y.dtype, tape.gradients[x].dtype) == (tape.dtype_of(op.y), BFLOAT16)
        assert len(passes.lower(tape.nodes)) >= len(tape.nodes)


def resized_by_onnx_runtime(op, batch):
    onnxruntime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    words = {"mode": op.mode, "coordinate_transformation_mode": op.coordinates, "nearest_mode": op.rounding}
    attributes = {name: word.lower() for name, word in words.items()} | {"cubic_coeff_a": op.cubic_coefficient}
    attributes |= {"antialias": int(op.antialias), "exclude_outside": int(op.exclude_outside), "axes": [2, 3]}
    node = helper.make_node("Resize", ["x", "", *[""] * bool(op.size), "by"], ["y"], **attributes)
    feeds = {"x": np.float32(batch.transpose(0, 3, 1, 2)), "by": np.int64(op.size) if op.size else np.float32(op.scale)}
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), None) for k, v in feeds.items()
    ]
    graph = helper.make_graph([node], "resize", inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0].transpose(0, 2, 3, 1)


def check_linear_op(engine, rng, op, function):
    """Checks both passes against a linear function that treats all channels alike."""
    (x, x_values), (dy, dy_values) = (engine.random(rng, (2, *value.shape)) for value in (op.x, op.y))
    y, dx = run_both_passes(engine, op, x, dy)
    jacobian = function(np.eye(np.prod(x.shape[1:3])).reshape(-1, *x.shape[1:3], 1))[..., 0]
    assert_matches(y, np.einsum("ipq,nic->npqc", jacobian, x_values.reshape(2, -1, x.shape[3])))
    assert_matches(dx, np.einsum("ipq,npqc->nic", jacobian, dy_values).reshape(x.shape))


MODES = [f"NEAREST rounding: {rounding}" for rounding in ("ROUND_PREFER_CEIL", "ROUND_PREFER_FLOOR", "FLOOR", "CEIL")]
MODES += ["LINEAR", "LINEAR antialias: true", "LINEAR antialias: true exclude_outside: true", "CUBIC"]
MODES += ["CUBIC exclude_outside: true cubic_coefficient: -0.5", "CUBIC antialias: true"]
COORDINATES = ["HALF_PIXEL", "ALIGN_CORNERS", "ASYMMETRIC", "PYTORCH_HALF_PIXEL", "HALF_PIXEL_SYMMETRIC"]
# In float32, 10 * 0.7 is 7. Several of these put pixels exactly halfway between two others.
TARGETS = ["scale: [0.7, 1.3]", "size: [1, 21]", "size: [5, 4]", "size: [26, 6]"]


@pytest.mark.parametrize("engine", ENGINES[:1], indirect=True, ids=str)  # The GPU reads the same tables.
@pytest.mark.parametrize("mode", MODES)
def test_resizing_matches_onnx_runtime(engine, rng, mode):
    for coordinates, target in itertools.product([*COORDINATES, "TF_HALF_PIXEL_FOR_NN"], TARGETS):
        op = op_of(f"resize {{ mode: {mode} coordinates: {coordinates} {target} }}", (10, 14, 3))
        check_linear_op(engine, rng, op, partial(resized_by_onnx_runtime, op))


def windows(shape, size):
    for i, j in np.ndindex(size):
        sides = zip((i, j), shape[1:3], size, strict=True)
        yield i, j, *(slice(k * extent // count, -(-(k + 1) * extent // count)) for k, extent, count in sides)


def adaptive_mean(size, x):
    means = [x[:, rows, columns].mean((1, 2)) for _, _, rows, columns in windows(x.shape, size)]
    return np.stack(means, 1).reshape(len(x), *size, -1)


@each_type
@pytest.mark.parametrize("size", [(1, 1), (5, 7), (9, 6), (4, 3), (13, 14)], ids=str)
def test_adaptive_pooling(engine, rng, size):
    source, field = (10, 7, 5), f"size: {list(size)}"
    check_linear_op(engine, rng, op_of(f"adaptive_pool {{ {field} }}", source), partial(adaptive_mean, size))

    x, dy = rng.integers(4, size=(2, *source)), rng.integers(-4, 4, (2, *size, 5))  # Many maxima are tied.
    maxima, expected_dx = np.zeros(dy.shape), np.zeros(x.shape)
    for (n, c), (i, j, rows, columns) in itertools.product(np.ndindex(2, 5), windows(x.shape, size)):
        maxima[n, i, j, c] = (window := x[n, rows, columns, c]).max()
        expected_dx[n, rows, columns, c].flat[window.argmax()] += dy[n, i, j, c]
    op = op_of(f"adaptive_pool {{ {field} maximum: true }}", source)
    y, dx = run_both_passes(engine, op, engine.put(np.float32(x)), engine.put(np.float32(dy)))
    assert_matches(y, maxima)
    assert_matches(dx, expected_dx)


@each_type
@pytest.mark.parametrize("inverse", [False, True])
def test_pixel_shuffle(engine, rng, inverse):
    deep, values = engine.random(rng, (2, 4, 5, 18))
    shuffled = np.zeros((2, 12, 15, 2))
    for c, i, j in np.ndindex(2, 3, 3):
        shuffled[:, i::3, j::3, c] = values[..., 9 * c + 3 * i + j]
    (x, expected_dx), (dy, expected) = [(deep, values), (engine.put(shuffled), shuffled)][:: -1 if inverse else 1]
    op = op_of(f"pixel_shuffle {{ factor: 3 inverse: {str(inverse).lower()} }}", x.shape[1:])
    y, dx = run_both_passes(engine, op, x, dy)
    assert_matches(y, expected)
    assert_matches(dx, expected_dx)


def use(project, edge):
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", f"init_bias: 0.3 {edge}" if "conv" in edge else edge)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")


@pytest.mark.parametrize("edge", EDGES)
def test_a_network_passes_the_gradient_check_trains_and_exports(project, device_name, edge):
    onnxruntime = pytest.importorskip("onnxruntime")
    use(project, edge)
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    assert "input:conv weights: passed" in printed and "FAILED" not in printed
    project.train(device=device_name)
    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "pool")
    batch = project.images.reshape(-1, 2, 6, 5)
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": batch})
    actual = convnet.load("net.pbtxt", device=device_name, precision="float32").features(batch, ["pool"])["pool"]
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


def decoder(frames=1):
    """Returns a network whose ops have epilogues, batch norms and concatenations to fuse with."""
    net = Builder("decoder")
    x = net.conv("stem", net.input("input", 2, 4, 6, image_size_t=frames), 8, 1, activation="tanh")
    deep = net.op("deep", x, "pixel_shuffle", inverse=True)
    gaps = net.op("gaps", deep, "conv_transpose", channels=8, kernel_size=1, stride=2, output_padding=1, init_bias=0.3)
    pooled = net.op("pooled", deep, "adaptive_pool", size=[1, 2], activation="tanh")
    joined = net.concat("joined", [gaps, net.op("like", [pooled, x], "resize", mode="cubic"), net.add("x", [x])])
    x = net.op("normalized", joined, "conv_transpose", channels=8, stride=[1, 2], has_bias=False, batch_normalize=True)
    x = net.op("grouped", x, "conv_transpose", channels=4, groups=4, kernel_size=2, activation="tanh")
    net.op("output", x, "resize", scale=0.5, antialias=True, loss_function="SQUARED_ERROR")
    return net


@pytest.mark.parametrize("frames", [1, 2])
def test_a_decoder_passes_the_gradient_check(project, device_name, frames):
    decoder(frames).write("decoder.pbtxt")
    printed = project.run("run_grad_check", 0, "decoder.pbtxt", "check.h5", 2, device=device_name)
    assert "deep:gaps weights: passed" in printed and "pooled:like source: passed" in printed


@pytest.mark.parametrize(("frames", "precision"), [(1, "float32"), (2, "float32"), (1, "bfloat16")])
def test_a_decoder_agrees_with_its_export(project, device_name, rng, frames, precision):
    onnxruntime = pytest.importorskip("onnxruntime")
    if precision != "float32" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    decoder(frames).write("decoder.pbtxt")
    project.run("export", "decoder.pbtxt", "--random-weights", "--output", "decoder.onnx")
    batch = rng.standard_normal((3, 2 * frames, 4, 6), np.float32)
    (expected,) = onnxruntime.InferenceSession("decoder.onnx").run(None, {"input": batch})
    actual = convnet.load("decoder.pbtxt", random_weights=True, device=device_name, precision=precision).predict(batch)
    np.testing.assert_allclose(actual, expected, atol=1e-5 if precision == "float32" else 0.03, equal_nan=False)


@pytest.mark.parametrize(("kernel_size", "groups"), [(2, 1), (4, 2)])
def test_initial_weights_keep_the_variance(project, rng, kernel_size, groups):
    net, fields = Builder("net"), {"kernel_size": kernel_size, "groups": groups, "padding": 2}
    net.op("output", net.input("input", 64, 6, 6), "conv_transpose", channels=8, stride=2, **fields)
    net.write("wide.pbtxt")
    batch = rng.standard_normal((4, 64, 6, 6), np.float32)
    assert convnet.load("wide.pbtxt", random_weights=True, device="cpu").predict(batch).std() == pytest.approx(1, 0.1)


def test_only_a_fixed_size_forbids_another_input_size(project):
    (net := decoder()).write("decoder.pbtxt")
    options = {"random_weights": True, "device": "cpu", "input_size": (6, 10)}
    assert convnet.load("decoder.pbtxt", **options).predict(np.zeros((1, 2, 6, 10), np.float32)).shape == (1, 4, 3, 10)
    net.op("fixed", "output", "resize", size=5)
    net.write("decoder.pbtxt")
    with pytest.raises(ConvnetError, match="edge 'output:fixed' picks fixed pixels"):
        convnet.load("decoder.pbtxt", **options)


@pytest.mark.parametrize(
    ("edge", "field"),
    [
        ("conv_transpose { channels: 1 stride: 2 }", (0, 0.5, 0.5)),
        ("conv_transpose { channels: 1 kernel_size: 3 dilation: 2 padding: 1 }", (-3, 1, 5)),
        ("resize { scale: 2 mode: NEAREST }", (0, 0.5, 0.5)),
        ("resize { scale: 2 mode: NEAREST coordinates: ASYMMETRIC rounding: FLOOR }", (0, 0.5, 0.5)),
        ("resize { scale: 0.5 }", (0, 2, 2)),
        ("resize { scale: 0.5 mode: CUBIC antialias: true }", (-3, 2, 8)),
        ("adaptive_pool { size: 2 }", (0, 4, 4)),
        ("pixel_shuffle { }", (0, 0.5, 0.5)),
        ("pixel_shuffle { inverse: true }", (0, 2, 2)),
    ],
)
def test_receptive_fields(edge, field):
    assert op_of(edge, (8, 8, 4)).receptive_field() == [field] * 2


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("conv_transpose { }", "channels is 0"),
        ("conv_transpose { channels: 6 groups: 3 }", "groups is 3.*4 channels and the result's 6"),
        ("conv_transpose { channels: 2 stride: [1, 0] }", r"stride is \[1, 0\]; it must be 1 or more"),
        ("conv_transpose { channels: 2 output_padding: -1 }", "output_padding is .* 0 or more"),
        ("conv_transpose { channels: 2 dilation: [1, 1, 1] }", "one number, or two"),
        ("conv_transpose { channels: 2 padding: 2 }", "would become 0x-1 pixels"),
        ("resize { }", "either a size or a scale"),
        ("resize { scale: [2, -1] }", "scale is -1"),
        ("resize { scale: 0.3 }", "would become 1x0 pixels"),
        ("resize { scale: 3e38 }", "would become infxinf pixels"),
        ("resize { size: 2000000000 }", "each side from 1 to 1,048,576"),
        ("resize { size: 8 scale: 1e-9 }", "agree to within a pixel"),
        ("resize { size: 8 cubic_coefficient: inf }", "cubic_coefficient is inf"),
        ("adaptive_pool { size: [2, 0] }", "would become 2x0 pixels"),
        ("pixel_shuffle { factor: 3 }", "whose square divides the channels of its 4x4x3 source"),
        ("pixel_shuffle { inverse: true }", "divides the height and the width"),
        ("pixel_shuffle { factor: 0 }", "factor is 0"),
    ],
)
def test_bad_attributes_are_refused(edge, message):
    with pytest.raises(ConvnetError, match=message):
        op_of(edge)
