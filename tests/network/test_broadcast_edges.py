"""Tests binary, constant, reduce and stochastic_depth edges: both passes against float64, training, and ONNX."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
from engines import Engine, assert_matches, each_type
from google.protobuf import text_format
from project import assert_same, read, without_record

import convnet
from convnet.compiler.compile import Context, Mode, compile
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.ir.parameters import Parameter
from convnet.ir.stores import TrainingStore
from convnet.ir.values import Precision
from convnet.support.errors import ConvnetError
from convnet.training.checking.compiled import UNTUNED, RandomBatch
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.optimizer import Rule
from cudamat.runtime.dtypes import FLOAT32

BATCH, FRAME = 2, (3, 2, 11)  # Shapes here are channels last.
FUNCTIONS = {
    "MULTIPLY": np.multiply,
    "ADD": np.add,
    "SUBTRACT": np.subtract,
    "DIVIDE": np.divide,
    "POWER": np.power,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "PRELU": lambda a, b: np.maximum(a, 0) + b * np.minimum(a, 0),
}
REDUCERS = {"MEAN": np.mean, "SUM": np.sum, "MAXIMUM": np.max, "MINIMUM": np.min, "STD": np.std}
REDUCERS["L2_NORM"] = lambda x, axes, keepdims: np.sqrt(np.sum(x * x, axes, keepdims=keepdims))
AXES = {"over_height": 1, "over_width": 2, "over_channels": 3}


def network_of(edge, *frames, is_output=False, length=1):
    """Returns a network in which the layer "y" is the op of `edge` on inputs of these shapes."""
    text = 'name: "net" seed: 1 layer { name: "y" }'
    for name, (height, width, channels) in zip("ab", frames, strict=False):
        sizes = f"num_channels: {channels} image_size_y: {height} image_size_x: {width} image_size_t: {length}"
        op = edge if name == "a" else "edge_type: OPERAND"
        text += f'layer {{ name: "{name}" {sizes} }} edge {{ source: "{name}" dest: "y" {op} }}'
    if not is_output:
        text += 'layer { name: "z" } edge { source: "y" dest: "z" edge_type: IDENTITY }'
    return Network(text_format.Parse(text, schema.Model()))


class Step(NamedTuple):
    y: object
    dy: np.ndarray
    gradients: list  # Those of the inputs, and then that of the weight.
    batch: RandomBatch
    run: object


def step(engine, edge, *inputs, weight=None, is_output=False, length=1):
    """Runs both passes of one op, with a random gradient for its result."""
    network = network_of(edge, *(x.shape[1:] for x in inputs), is_output=is_output, length=length)
    precision, y = Precision(engine.dtype), network.layers["y"].by_frame
    unused = Parameter("bias", (1, 1, 1, 1))  # A store needs something to train.
    store = TrainingStore(engine.device, dict.fromkeys([*network.parameters, unused], Rule()), precision)
    for parameter in network.parameters:
        store.write_filters(parameter, 0, weight)
    given = {network.layers[name].by_frame: engine.put(x) for name, x in zip("ab", inputs, strict=False)}
    dy, dy_values = engine.random(np.random.default_rng(1), (len(inputs[0]), *y.shape))
    batch = RandomBatch(engine.device, network, len(inputs[0]) // length)
    context = Context(network, store, batch, precision, UNTUNED)
    compiled = compile(network.graph, context, Mode.TRAINING, [y], given, {y: dy})
    (program := compiled.program())()
    gradients = [*map(compiled.input_gradients.get, given), *compiled.parameter_gradients.values()]
    return Step(compiled.results[y], dy_values, gradients, batch, program)


def slopes(function, operands, index, dy):
    """Returns central differences. At a tie of two values they give half of the gradient to each."""
    result = np.zeros(operands[index].shape)
    for place in np.ndindex(result.shape):
        moved = [x.copy() for x in operands]
        moved[index][place] += 1e-6
        ahead = function(*moved)
        moved[index][place] -= 2e-6
        result[place] = np.sum((ahead - function(*moved)) * dy) / 2e-6
    return result


def sixteenths(rng, shape, is_positive=False):
    """Returns numbers that every type holds exactly. None is 0, and some are equal."""
    return rng.integers(8, 32, shape) / 16 * (1 if is_positive else rng.choice([-1, 1], shape))


def check_binary(engine, rng, name, first, second, has_weight=False, is_reversed=False, is_output=False):
    x = sixteenths(rng, (BATCH, *first), name == "POWER")
    other = sixteenths(rng, (1 if has_weight else BATCH, *second), name == "POWER" and is_reversed)
    fields = f"function: {name} reversed: {is_reversed}"
    if has_weight:
        edge = f"binary {{ {fields} weight_shape: {[second[2], *second[:2]]} }} scale_gradients: 3"
        result = step(engine, edge, x, weight=other, is_output=is_output)
    else:
        result = step(engine, f"binary {{ {fields} }}", x, other, is_output=is_output)

    def function(x, other):
        return FUNCTIONS[name](other, x) if is_reversed else FUNCTIONS[name](x, other)

    assert_matches(result.y, function(x, other))
    for index, factor in enumerate((1, 3 / BATCH if has_weight else 1)):
        assert_matches(result.gradients[index], factor * slopes(function, [x, other], index, result.dy))


@each_type
@pytest.mark.parametrize("name", FUNCTIONS)
def test_binary_functions(engine, rng, name):
    check_binary(engine, rng, name, FRAME, FRAME)
    check_binary(engine, rng, name, (3, 1, 11), (1, 2, 1), is_reversed=True, is_output=True)
    check_binary(engine, rng, name, FRAME, (1, 1, 11), has_weight=True)


@each_type
@pytest.mark.parametrize("second", [FRAME, (1, 1, 11), (1, 2, 11), (3, 2, 1), (1, 1, 1)], ids=str)
def test_sums_within_and_without_an_epilogue(engine, rng, second):
    check_binary(engine, rng, "ADD", FRAME, second, is_output=True)
    check_binary(engine, rng, "ADD", FRAME, second, has_weight=True, is_output=True)
    check_binary(engine, rng, "SUBTRACT", second, FRAME, has_weight=True, is_reversed=True)


@each_type
def test_constant_powers_of_negative_numbers_and_of_zero(engine):
    x, powers = np.array([-2, -0.5, 0, 3.0]).reshape(1, 4, 1, 1), np.arange(4.0).reshape(1, 1, 1, 4)
    result = step(engine, "binary { function: POWER weight_shape: [4, 1, 1] is_constant: true }", x, weight=powers)
    assert_matches(result.y, x**powers)
    (gradient,) = result.gradients
    assert_matches(gradient, slopes(np.power, [x, powers], 0, result.dy))


@each_type
def test_a_constant_sums_its_gradient_over_all_frames(engine, rng):
    x, weight = sixteenths(rng, (6, *FRAME)), sixteenths(rng, (1, 3, 4, 5))
    result = step(engine, "constant { shape: [5, 0, 4] trainable: true }", x, weight=weight, length=3)
    assert_matches(result.y, weight.repeat(6, 0))
    assert result.gradients[0] is None
    assert_matches(result.gradients[1], result.dy.sum(0, keepdims=True) / 2)


def reduction(name, fields):
    return f"reduce {{ function: {name} {' '.join(f'{field}: true' for field in fields)} }}"


@each_type
@pytest.mark.parametrize("fields", [["over_height", "over_width"], ["over_channels"], [*AXES]], ids=len)
@pytest.mark.parametrize("name", REDUCERS)
def test_reductions(engine, rng, name, fields):
    x = (rng.permutation(132).reshape(BATCH, *FRAME) - 60.5) / 16
    result = step(engine, reduction(name, fields), x, is_output=len(fields) == 1)

    def function(x):
        return REDUCERS[name](x, tuple(map(AXES.get, fields)), keepdims=True)

    assert_matches(result.y, function(x))
    assert_matches(result.gradients[0], slopes(function, [x], 0, result.dy))


@each_type
def test_tied_maxima_share_the_gradient(engine):
    result = step(engine, reduction("MAXIMUM", ["over_width"]), np.array([2.0, -1, 2, 2]).reshape(1, 1, 4, 1))
    assert_matches(result.gradients[0], result.dy * np.array([1, 0, 1, 1]).reshape(1, 1, 4, 1) / 3)


def test_a_large_mean_costs_the_standard_deviation_no_accuracy(device, rng):
    x = np.float32(1e6 + rng.standard_normal((BATCH, 9, 7, 5))).astype(float)
    result = step(Engine(device, FLOAT32), reduction("STD", ["over_height", "over_width"]), x)
    centered, std = x - x.mean((1, 2), keepdims=True), x.std((1, 2), keepdims=True)
    assert_matches(result.y, std)
    assert_matches(result.gradients[0], result.dy * centered / std / 63)


@pytest.mark.parametrize("name", ["STD", "L2_NORM"])
def test_a_root_of_zero_has_no_gradient(device, name):
    result = step(Engine(device, FLOAT32), reduction(name, ["over_width"]), np.zeros((1, 1, 7, 3)))
    assert not result.y.download().any() and not result.gradients[0].download().any()


@each_type
@pytest.mark.parametrize("length", [1, 3])
def test_stochastic_depth_drops_whole_samples(engine, cpu, rng, length):
    x, edge = sixteenths(rng, (400 * length, 2, 1, 5)), "stochastic_depth { probability: 0.75 }"
    result = step(engine, edge, x, length=length)
    kept = step(Engine(cpu, FLOAT32), edge, x, length=length).y.download()[::length, :1, :, :1] != 0
    assert kept.mean() == pytest.approx(0.25, abs=0.07)
    assert_matches(result.y, 4 * x * kept.repeat(length, 0))
    assert_matches(result.gradients[0], 4 * result.dy * kept.repeat(length, 0))
    result.batch.step.upload(np.array([1]))
    result.run()
    assert np.mean(kept & (result.y.download()[::length, :1, :, :1] != 0)) == pytest.approx(0.25**2, abs=0.04)


@pytest.mark.parametrize(
    ("edge", "frames", "message"),
    [
        ("binary { }", [FRAME], "needs a second operand"),
        ("binary { weight_shape: [0, 1, 1] }", [FRAME, FRAME], "both a weight_shape and an OPERAND edge"),
        ("binary { }", [FRAME, (2, 2, 11)], "its source is 11x3x2, but its operand is 11x2x2"),
        ("binary { weight_shape: [5, 1, 1] }", [FRAME], "its source is 11x3x2, but its weight is 5x1x1"),
        ("binary { weight_shape: 11 }", [FRAME], r"weight_shape is \[11\]; give the channels, the height and"),
        ("binary { weight_shape: [2000000000, 2000000000, 1] }", [(1, 1, 1)], "limit"),
        ("constant { shape: [1, -1, 1] }", [FRAME], r"the shape of constant is \[1, -1, 1\]"),
        ("constant { shape: [100000, 100000, 100000] }", [FRAME], "limit"),
        ("reduce { }", [FRAME], "reduce has no axis"),
        ("stochastic_depth { probability: 1 }", [FRAME], "the probability of stochastic_depth is 1;"),
    ],
)
def test_mistakes(edge, frames, message):
    with pytest.raises(ConvnetError, match=f"'(a:)?y'.*{message}"):
        network_of(edge, *frames)


def test_receptive_fields():
    def fields(edge, *frames):
        return network_of(edge, *frames).layers["y"].incoming[0].op.receptive_field()

    assert fields("binary { }", (1, 2, 11), FRAME) == [ReceptiveField(0, 0, 1), ReceptiveField(0, 1, 1)]
    assert fields(reduction("SUM", ["over_height"]), FRAME) == [ReceptiveField(0, 1, 3), ReceptiveField(0, 1, 1)]


# It takes the place of the project's pool: squeeze-excite, a learned constant, tied PReLUs and a residual branch.
BLOCK = """edge_type: IDENTITY }
layer { name: "mean" activation: HARD_SIGMOID } layer { name: "gated" } layer { name: "query" } layer { name: "moved" }
layer { name: "bent" } layer { name: "twice" } layer { name: "square" } layer { name: "spread" }
layer { name: "branch" }
edge { source: "conv" dest: "mean" reduce { over_height: true over_width: true } grad_check: true }
edge { source: "conv" dest: "gated" binary { } grad_check: true }
edge { source: "mean" dest: "gated" edge_type: OPERAND }
edge { source: "conv" dest: "query" constant { shape: [1, 0, 0] trainable: true } grad_check: true }
edge { source: "gated" dest: "moved" binary { function: SUBTRACT } }
edge { source: "query" dest: "moved" edge_type: OPERAND }
edge { source: "moved" dest: "bent" binary { function: PRELU weight_shape: [0, 1, 1] } grad_check: true }
edge { source: "bent" dest: "twice" binary { } tied_to: "moved:bent" }
edge { source: "twice" dest: "square" binary { } grad_check: true }
edge { source: "twice" dest: "square" edge_type: OPERAND }
edge { source: "square" dest: "spread" reduce { function: STD over_channels: true } grad_check: true }
edge { source: "spread" dest: "branch" binary { weight_shape: [4, 1, 1] } init_wt: 0.1 grad_check: true }
edge { source: "branch" dest: "pool" stochastic_depth { probability: 0.25 } grad_check: true"""


@pytest.fixture
def block(project):
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", BLOCK)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")
    return project


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_block_learns_and_its_export_agrees_with_onnx_runtime(block, device_name, precision):
    onnxruntime = pytest.importorskip("onnxruntime")
    if precision != "float32" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    assert "warning" not in block.train("--precision", precision, device=device_name)
    saved = read(block.newest())
    for name, start in (("conv:query", 0), ("moved:bent", 0.25), ("spread:branch", 0.1)):
        assert 0 < abs(saved[f"{name}:weight"] - np.float32(start)).max() < 0.5

    layers, images = ["query", "twice", "branch", "pool"], block.images.reshape(-1, 2, 6, 5)
    block.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", ",".join(layers))
    results = onnxruntime.InferenceSession("net.onnx").run(layers, {"input": images})
    actual = convnet.load("net.pbtxt", device=device_name, precision=precision).features(images, [*layers, "output"])
    for name, expected in zip(layers, results, strict=True):
        np.testing.assert_allclose(
            actual[name], expected, atol=1e-5 if precision == "float32" else 0.1, equal_nan=False
        )
    assert np.mean(actual["output"].argmax(1) == block.labels) > 0.9


def test_the_gradient_check_passes(block, device_name):
    printed = block.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    for part in ("conv:mean source", "conv:gated operand 1", "conv:query weights", "moved:bent weights"):
        assert f"{part}: passed" in printed
    assert "FAILED" not in printed


def test_resuming_is_exact(block, device_name):
    block.train("--deterministic", device=device_name)
    uninterrupted = without_record(read(block.newest()))
    shutil.rmtree("runs")
    block.edit("net.pbtxt", "max_iter: 20", "max_iter: 10")
    block.train("--deterministic", device=device_name)
    block.edit("net.pbtxt", "max_iter: 10", "max_iter: 20")
    block.train("--deterministic", "--resume", device=device_name)
    assert_same(without_record(read(block.newest())), uninterrupted)
