"""Computes Darknet's layers in float64 NCHW. It draws the weights as it goes, and writes both files."""

import struct

import numpy as np
import reference

ACTIVATIONS = {"leaky": ("LEAKY_RELU", 0.1), "relie": ("LEAKY_RELU", 0.01), "hardtan": ("HARD_TANH", 0)}
HEADER = struct.pack("<3iQ", 0, 2, 0, 12345)


class Darknet:
    """`sections` are pairs of a kind and its keys. `outputs` has each one's result for `x`."""

    def __init__(self, rng, shape, sections, transposes=False):
        self._rng, self._transposes, self.arrays, self.outputs = rng, transposes, [], []
        self.x = x = rng.random((3, *shape)).astype(np.float32)
        net = (
            {"inputs": shape[0]} if len(shape) == 1 else dict(zip(("channels", "height", "width"), shape, strict=True))
        )
        self.text = "".join(
            f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items()) + "\n"
            for kind, keys in [("net", net), *sections]
        )
        for kind, keys in sections:
            self.outputs.append(x := getattr(self, kind)(x.astype(np.float64), **keys))

    def write(self, folder, header=HEADER):
        (folder / "net.weights").write_bytes(header + b"".join(array.tobytes() for array in self.arrays))
        (folder / "net.cfg").write_text(self.text)
        return folder / "net.cfg"

    def convolutional(self, x, filters=1, size=1, stride=1, pad=0, padding=0, groups=1, flipped=0, **keys):
        bias, normalise = self._draw(filters, 1, 1), self._norm(filters, **keys)
        each = x.shape[1] // groups
        if flipped:
            weights = self._draw(each * size * size, filters).T.reshape(filters, each, size, size)
        else:
            weights = self._draw(filters, each, size, size)
        patches = _patches(x, size, stride, *[size // 2 if pad else padding] * 2)
        parts = zip(np.split(patches, groups, 3), np.split(weights, groups), strict=True)
        y = np.concatenate([np.einsum("yxncrs,fcrs->nfyx", *part) for part in parts], 1)
        return _activate(normalise(y) + bias, keys.get("activation", "logistic"))

    def connected(self, x, output=1, **keys):
        bias, size = self._draw(output, 1, 1), x[0].size
        matrix = self._draw(size, output) if self._transposes else self._draw(output, size).T
        y = (x.reshape(len(x), -1) @ matrix)[..., None, None]
        return _activate(self._norm(output, **keys)(y) + bias, keys.get("activation", "logistic"))

    def local(self, x, filters=1, size=1, stride=1, pad=0, activation="logistic"):
        patches = _patches(x, size, stride, pad, pad)
        bias = self._draw(filters, *patches.shape[:2])
        weights = self._draw(*patches.shape[:2], filters, x.shape[1], size, size)
        return _activate(np.einsum("yxncrs,yxfcrs->nfyx", patches, weights) + bias, activation)

    def batchnorm(self, x):
        return self._norm(x.shape[1], 1)(x)

    def activation(self, x, activation):
        return _activate(x, activation)

    def maxpool(self, x, stride=1, size=None, padding=None):
        size = size or stride
        padding = size - 1 if padding is None else padding
        return (
            _patches(x, size, stride, padding // 2, padding - padding // 2, -np.inf).max((4, 5)).transpose(2, 3, 0, 1)
        )

    def avgpool(self, x):
        return x.mean((2, 3), keepdims=True)

    def crop(self, x, crop_height, crop_width, noadjust=0):
        top, left = (x.shape[2] - crop_height) // 2, (x.shape[3] - crop_width) // 2
        y = x[..., top : top + crop_height, left : left + crop_width]
        return y if noadjust else 2 * y - 1

    def dropout(self, x, **_):
        return x

    cost = dropout

    def softmax(self, x, groups=1, temperature=1):
        powers = np.exp(x.reshape(len(x), groups, -1) / temperature)
        return (powers / powers.sum(2, keepdims=True)).reshape(len(x), -1)

    def shortcut(self, x, activation="linear", alpha=1, beta=1, **keys):
        other, y = self.outputs[keys["from"]], x.copy()
        down, up = max(other.shape[3] // x.shape[3], 1), max(x.shape[3] // other.shape[3], 1)
        for c, i, j in np.ndindex(*np.minimum(x.shape, other.shape)[1:]):
            y[:, c, i * up, j * up] = alpha * x[:, c, i * up, j * up] + beta * other[:, c, i * down, j * down]
        return _activate(y, activation)

    def route(self, x, layers):
        parts = [self.outputs[int(number)] for number in str(layers).split(",")]
        is_image = len({part.shape[2:] for part in parts}) == 1
        return np.concatenate([part if is_image else part.reshape(len(x), -1) for part in parts], 1)

    def normalization(self, x, size=5, alpha=0.0001, beta=0.75, kappa=1):
        sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
        return x * (kappa + alpha * np.stack(sums, 1)) ** -beta

    def _draw(self, *shape, is_variance=False):
        values = self._rng.uniform(1e-3, 2, shape) if is_variance else self._rng.normal(0, 0.5, shape)
        self.arrays.append(values.astype("<f4"))
        return self.arrays[-1].astype(np.float64)

    def _norm(self, count, batch_normalize=0, dontloadscales=0, **_):
        if not batch_normalize or dontloadscales:
            return lambda y: y / 1e-6 if batch_normalize else y
        scale, mean, variance = (self._draw(count, 1, 1, is_variance=place == 2) for place in range(3))
        return lambda y: scale * (y - mean) / (np.sqrt(variance) + 1e-6)


def _patches(x, size, stride, before, after, fill=0.0):
    """Returns the windows, ordered [y][x][sample][channel][row][column]."""
    x = np.pad(x, [(0, 0), (0, 0), (before, after), (before, after)], constant_values=fill)
    rows, columns = (range(0, extent - size + 1, stride) for extent in x.shape[2:])
    return np.array([[x[..., i : i + size, j : j + size] for j in columns] for i in rows])


def _activate(x, name):
    ours, slope = ACTIVATIONS.get(name, (name.upper(), 0))
    return reference.activate(ours, x, slope)


def conv(filters, size=1, activation="leaky", **keys):
    return "convolutional", {"filters": filters, "size": size, "activation": activation} | keys


def shortcut(source, **keys):
    return "shortcut", {"from": source} | keys


# The input's shape, and the sections.
NETWORKS = {
    "convolutions": (
        (3, 9, 8),
        [
            conv(6, 2, pad=1, padding=4, batch_normalize=1),
            conv(4, 3, stride=2, padding=2, groups=2),
            conv(5, 2, flipped=1, stopbackward=1),
            ("batchnorm", {}),
            conv(3, 1, stride=2, padding=1),
            conv(2, 1, "linear", batch_normalize=1, dontloadscales=1),
        ],
    ),
    "activations": (
        (2, 3, 3),
        [conv(5, 1, "linear", batch_normalize=1)]
        + [
            section
            for name in (*ACTIVATIONS, "relu", "logistic", "loggy", "tanh", "ramp", "elu", "selu", "lhtan", "plse")
            for section in (("route", {"layers": 0}), ("activation", {"activation": name}))
        ]
        + [("route", {"layers": 0}), ("activation", {"activation": "stair"})],
    ),
    "pools and crops": (
        (2, 21, 18),
        [
            ("crop", {"crop_height": 20, "crop_width": 13}),
            ("crop", {"crop_height": 20, "crop_width": 11, "noadjust": 1}),
            ("crop", {"crop_height": 20, "crop_width": 11}),
            ("maxpool", {"size": 2}),
            ("maxpool", {"size": 3, "stride": 2}),
            ("maxpool", {"size": 4, "padding": 5}),
            ("maxpool", {"size": 3, "stride": 2, "padding": 0}),
            ("maxpool", {"stride": 2}),
            ("avgpool", {}),
        ],
    ),
    "larger shortcuts": (
        (3, 7, 9),
        [
            conv(6),
            shortcut(-1, alpha=0.5, beta=-2),
            conv(4, 3, pad=1, stride=2),
            shortcut(0, activation="relu", beta=3),
            conv(9, 2, stride=2),
            shortcut(2, alpha=2),
            ("avgpool", {}),
            shortcut(4),
        ],
    ),
    "smaller shortcuts": (
        (3, 7, 9),
        [
            conv(2),
            conv(5, 3, stride=2),
            conv(1, 3, pad=1),
            ("route", {"layers": 0}),
            shortcut(1, alpha=3, beta=0.5),
            shortcut(2, alpha=-1),
            conv(4, 3),
            ("route", {"layers": 0}),
            shortcut(6, alpha=0.25),
        ],
    ),
    "vectors": (
        (2, 5, 4),
        [
            ("local", {"filters": 4, "size": 2, "stride": 2, "activation": "tanh"}),
            ("local", {"filters": 3, "size": 5, "pad": 2}),
            ("softmax", {"temperature": 0.5}),
            ("route", {"layers": 1}),
            ("softmax", {"groups": 3}),
            ("route", {"layers": "0,0"}),
            ("maxpool", {"size": 3, "padding": 3}),
            ("softmax", {"groups": 6}),
            ("route", {"layers": "6,-6,0"}),
            ("dropout", {"probability": 0.2}),
            ("connected", {"output": 6, "batch_normalize": 1, "activation": "linear"}),
            ("softmax", {"groups": 2, "temperature": 3}),
        ],
    ),
    "normalization": (
        (7, 3, 2),
        [
            ("normalization", {"size": size, "alpha": 2, "beta": 0.6, "kappa": 1 + size % 3})
            for size in (5, 4, 1, 10, 40)
        ],
    ),
    "flat input": ((11,), [("connected", {"output": 4}), conv(3), ("softmax", {})]),
    "image into connected": ((2, 3, 4), [("connected", {"output": 4})]),
}
