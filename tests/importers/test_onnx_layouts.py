"""Tests chains of the ONNX operators that move data: their results, their cost, and that they save and export."""

import math

import numpy as np
import pytest
from onnx_graphs import Graph, assert_agrees, assert_close, kinds_in, runtime_outputs

import convnet
from convnet.cli import main


def random_shape(rng, size):
    """Returns a shape of one to four axes with `size` elements."""
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([factor for factor in range(1, size + 1) if size % factor == 0])))
        size //= shape[-1]
    return [*shape, size]


def random_step(graph, rng, x, shape, earlier):
    """Adds an operator that reads `x`, and returns its result's name and shape. `earlier` has other such pairs."""
    axis, shape = int(rng.integers(len(shape))), list(shape)
    extent = shape[axis]
    match rng.integers(12):
        case 0 | 1:
            perm = rng.permutation(len(shape)).tolist()
            return graph.Transpose(x, perm=[0, *(own + 1 for own in perm)]), [shape[own] for own in perm]
        case 2 | 3:
            shape = random_shape(rng, math.prod(shape))
            return graph.Reshape(x, [0, *shape]), shape
        case 4:
            start, step = int(rng.integers(extent)), int(rng.choice([-2, -1, 1, 2]))
            shape[axis] = len(range(extent)[start::step])
            return graph.Slice(x, [start], [step * 10**6], [axis + 1], [step]), shape
        case 5:
            shape[axis] = int(rng.integers(1, 5))
            return graph.Gather(x, rng.integers(-extent, extent, shape[axis]), axis=axis + 1), shape
        case 6:
            widths = rng.integers(np.minimum(shape, 2), size=(2, len(shape)))
            mode = str(rng.choice(["constant", "reflect", "edge"]))
            return graph.Pad(x, [0, *widths[0], 0, *widths[1]], 0.5, mode=mode), (shape + widths.sum(0)).tolist()
        case 7:
            constant = 1 + graph.random(*(size if rng.integers(2) else 1 for size in shape))
            return (graph.Mul if rng.integers(2) else graph.Add)(x, constant), shape
        case 8:
            fitting = [(name, own) for name, own in earlier if len(own) == len(shape)]
            fitting = [pair for pair in fitting if np.delete(np.equal(pair[1], shape), axis).all()]
            other, other_shape = fitting[rng.integers(len(fitting))]
            shape[axis] += other_shape[axis]
            return graph.Concat(x, other, axis=axis + 1), shape
        case 9:
            return graph.Softmax(x, axis=axis + 1), shape
        case 10:
            return graph.Sub(graph.Tanh(x), graph.ReduceMean(x, [axis + 1])) if extent > 1 else graph.Tanh(x), shape
    return graph.MatMul(x, graph.random(3, shape[-1]).T.copy()), [*shape[:-1], 3]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain_agrees_and_survives_saving_and_export(tmp_path, seed):
    rng, graph = np.random.default_rng(seed), Graph((6, 4, 6))
    tensors = [
        (graph.Reshape("x", [0, *graph.shape]), [*graph.shape])
    ]  # The reshape keeps the input from seeming NHWC.
    for _ in range(7):
        tensors.append(random_step(graph, rng, *tensors[-1], tensors))
    path, x = graph.save(tmp_path), graph.samples()
    expected = assert_agrees(path, x, "cpu").predict(x)
    for command, name in (("import", "saved.pbtxt"), ("export", "exported.onnx")):
        assert not main([command, str(path), "--output", str(tmp_path / name)])
        assert_close(convnet.load(tmp_path / name, device="cpu").predict(x).reshape(expected.shape), expected)


def test_padding_with_an_infinity_can_be_saved(tmp_path):
    graph = Graph((2, 3, 4))
    graph.MaxPool(graph.Pad("x", [0, 0, 1, 1, 0, 0, 0, 0], -np.inf), kernel_shape=[2, 2])
    path, x = graph.save(tmp_path), graph.samples()
    assert not main(["import", str(path), "--output", str(tmp_path / "saved.pbtxt")])
    saved = convnet.load(tmp_path / "saved.pbtxt", device="cpu")
    assert_close(saved.predict(x), assert_agrees(path, x, "cpu").predict(x))


def kinds(graph, folder):
    assert_agrees(path := graph.save(folder), graph.samples(), "cpu")
    return [kind for kind in kinds_in(path) if kind not in ("TANH", "RECTIFIED_LINEAR")]


def test_moves_that_cancel_or_feed_a_matmul_add_no_layer(tmp_path):
    graph = Graph((6, 4, 5))
    x = graph.Tanh(graph.Reshape(graph.Transpose("x", perm=[0, 2, 3, 1]), [0, 20, 2, 3]))
    x = graph.Reshape(graph.Transpose(x, perm=[0, 2, 3, 1]), [0, 6, 4, 5])
    x = graph.Concat(graph.Split(x, axis=1, num_outputs=2, outputs=["a", "b"]), "b", axis=1)
    x = graph.Transpose(graph.conv(x, 6, 4, 1, 1), perm=[0, 3, 1, 2])
    graph.MatMul(graph.Flatten(x), graph.random(80, 3))
    assert kinds(graph, tmp_path) == ["CONVOLUTIONAL", "FC"]


def test_consecutive_moves_share_one_layer(tmp_path):
    graph = Graph((8, 6, 5))
    x = graph.Slice(graph.Slice("x", [1], [9], [2], [2]), [1], [9], [3])
    x = graph.Reshape(
        graph.Transpose(graph.Reshape(graph.Relu(x), [0, 2, 4, 3, 4]), perm=[0, 2, 1, 3, 4]), [0, 8, 3, 4]
    )
    x = graph.Relu(graph.Slice(x, [0], [4], [1]))
    graph.Reshape(graph.Transpose(graph.Reshape(x, [0, 1, 2, 2, 3, 4]), perm=[0, 1, 4, 2, 5, 3]), [0, 1, 6, 8])
    assert kinds(graph, tmp_path) == ["SLICE", "GATHER", "TRANSPOSE"]


def imported(graph, folder):
    assert not main(["import", str(graph.save(folder)), "--output", str(folder / "saved.pbtxt")])
    return folder / "saved.pbtxt"


@pytest.mark.parametrize(
    "step",
    [
        lambda graph, x: graph.Slice(x, [1], [3], [1]),
        lambda graph, x: graph.Slice(x, [1, 0], [10**6] * 2, [2, 3], [2, 2]),
        lambda graph, x: graph.Div(graph.Sub(x, graph.random(4, 1, 1)), 2 + graph.random(4, 1, 1) ** 2),
        lambda graph, x: graph.PRelu(x, graph.random(4, 1, 1)),
    ],
    ids=["channel slice", "subsampling", "normalization", "PRelu"],
)
def test_an_imported_model_runs_at_another_size(tmp_path, step):
    graph = Graph((3, 8, 6))
    step(graph, graph.conv("x", 3, 4, 1, 1))
    saved = convnet.load(imported(graph, tmp_path), device="cpu", input_size=(14, 10))
    graph.shape = (3, 14, 10)
    (expected,) = runtime_outputs(graph.save(tmp_path), x := graph.samples()).values()
    assert_close(saved.predict(x), expected)


@pytest.mark.parametrize(
    "step",
    [
        lambda graph, x: graph.Slice(x, [1], [-1], [2]),
        lambda graph, x: graph.Slice(x, [-2], [10**6], [3]),
        lambda graph, x: graph.Slice(x, [-1], [-(10**6)], [3], [-1]),
        lambda graph, x: graph.Gather(x, [0, 1, -1], axis=2),
    ],
    ids=["margins", "last columns", "flip", "gather"],
)
def test_an_imported_model_that_picks_pixels_refuses_another_size(tmp_path, step):
    graph = Graph((3, 8, 6))
    step(graph, graph.conv("x", 3, 4, 1, 1))
    convnet.load(saved := imported(graph, tmp_path), device="cpu", input_size=(8, 6))
    with pytest.raises(convnet.ConvnetError, match="picks fixed pixels of a 4x8x6 source, which would become 4x14x10"):
        convnet.load(saved, device="cpu", input_size=(14, 10))


def test_a_class_token_is_a_vector(tmp_path):
    graph = Graph((3, 4, 5))
    tokens = graph.Transpose(graph.Reshape(graph.conv("x", 3, 6, 1, 1), [0, 6, 20]), perm=[0, 2, 1])
    token = graph.Gather(tokens, np.array(0), axis=1)
    graph.MatMul(token, graph.random(6, 2))
    features = convnet.load(graph.save(tmp_path), device="cpu").features(x := graph.samples(), [token], pool="average")
    assert_close(features[token], runtime_outputs(graph.save(tmp_path, token), x)[token])
