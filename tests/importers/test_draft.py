"""Tests the draft that importers write into: its names, its shapes, and its checks of the weights."""

import numpy as np
import pytest

from convnet.formats.draft import Draft
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError


@pytest.fixture
def draft():
    draft = Draft("my net", reserved=["a_b"])
    draft.input("x", Shape(5, 7, 4))
    return draft


def test_names_are_made_plain_and_unique_and_take_no_other_layers(draft):
    given = ["a/b", "a_b", "a:b", "output", "/", "c"]
    names = [draft.activation(name, "x", "TANH") for name in given]
    assert names == ["a_b_2", "a_b", "a_b_3", "output_2", "layer", "c"]
    network = draft.finish("c").network
    assert [network.layer(name).name for name in given] == ["a_b_2", "a_b", "a_b_3", "c", "layer", "c"]


def test_its_shapes_are_the_networks(draft):
    conv = draft.conv("conv", "x", np.ones((6, 2, 1, 3)), np.ones(6), groups=2, padding_right=2)
    pool = draft.layer("max_pool", "pool", conv, 2, ceil_mode=True)
    joined = draft.layer("concat", "joined", [pool, draft.scale("scaled", pool, 2, np.arange(6).reshape(6, 1, 1))])
    part = draft.layer("add", "part", [joined], source_slice="1_scaled")
    normed = draft.batch_norm("normed", part, np.ones((4, 6)), bn_form="ORIGINAL")
    network = draft.finish(draft.fc("fc", normed, np.ones((2, 72)), None)).network
    assert draft.shapes == {name: layer.shape for name, layer in network.layers.items()}
    assert draft.shapes[joined] == (3, 4, 12)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_matrix_keeps_its_order_however_the_input_is_stored(draft, rng, is_flat):
    matrix = rng.standard_normal((3, 140), np.float32)
    if not is_flat:
        draft.layer("max_pool", "pool", "x")
    network, weights, *_ = draft.finish(draft.fc("fc", "x", matrix, None))
    (weight,) = network.parameters
    assert (weight.shape == (3, 1, 1, 140)) == is_flat
    np.testing.assert_array_equal(weight.as_columns(weights[weight.name]), matrix.T)


@pytest.mark.parametrize(
    ("filters", "variance", "message"),
    [
        (np.ones((2, 3, 1, 1)), 1, "'x:conv': its weight has the shape"),
        (np.full((2, 4, 1, 1), 1e300), 1, "'x:conv': its weight is damaged"),
        (np.ones((2, 4, 1, 1)), -1, "'norm': its running_variance is damaged"),
    ],
)
def test_bad_weights_are_refused(draft, filters, variance, message):
    draft.batch_norm("norm", draft.conv("conv", "x", filters, None), np.full((4, 2), variance))
    with pytest.raises(ConvnetError, match=message):
        draft.finish("norm")
