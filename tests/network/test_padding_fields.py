"""Tests padding_same and padding_mode against NumPy's padding."""

import numpy as np
import pytest
from awkward_models import IMAGE, layer, model_of
from numpy.lib.stride_tricks import sliding_window_view

import convnet
from convnet.builder import Builder
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError


@pytest.mark.parametrize(
    ("method", "size", "fields", "widths", "padding"),
    [
        ("conv", 3, {"stride": 2, "padding": "same"}, [(0, 1), (1, 1)], {}),
        ("conv", 4, {"stride": 1, "padding": "same", "padding_mode": "edge"}, [(1, 2), (1, 2)], {"mode": "edge"}),
        ("conv", 3, {"stride": 2, "dilation": 2, "padding": "same"}, [(1, 2), (2, 2)], {}),
        ("conv", 1, {"stride": 3, "padding": "same"}, [(0, 0), (0, 0)], {}),
        ("conv", 5, {"stride": 1, "padding": 2, "padding_mode": "reflect"}, [(2, 2), (2, 2)], {"mode": "reflect"}),
        ("conv", 3, {"stride": 1, "padding_x": 1, "padding_mode": "wrap"}, [(0, 0), (1, 1)], {"mode": "wrap"}),
        ("max_pool", 3, {"stride": 2, "padding": "same"}, [(0, 1), (1, 1)], {"constant_values": -np.inf}),
    ],
)
def test_windows_read_what_numpy_pads(project, device_name, rng, method, size, fields, widths, padding):
    net, images = Builder("net"), rng.standard_normal((2, 1, 6, 5)).astype(np.float32)
    x = net.input("input", 1, 6, 5)
    if method == "conv":
        net.conv("out", x, 1, size, initialization="constant", **fields)
    else:
        net.max_pool("out", x, size, **fields)
    net.write("padded.pbtxt")
    stride, dilation = fields["stride"], fields.get("dilation", 1)
    padded, span = np.pad(images.astype(float), [(0, 0), (0, 0), *widths], **padding), dilation * (size - 1) + 1
    windows = sliding_window_view(padded, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
    actual = convnet.load("padded.pbtxt", device=device_name, random_weights=True).features(images, ["out"])["out"]
    np.testing.assert_allclose(actual, (np.sum if method == "conv" else np.max)(windows, (4, 5)), atol=1e-5)


def test_same_padding_excludes_other_padding():
    edge = "in CONVOLUTIONAL kernel_size: 3 padding_same: true padding_right: 1"
    with pytest.raises(ConvnetError, match="edge 'in:out': padding_same chooses the padding"):
        Network(model_of(layer("in", IMAGE), layer("out", "num_channels: 2", edge)))
