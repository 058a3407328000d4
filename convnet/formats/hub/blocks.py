"""Defines the layers that all families share. Each takes the tensors of the source's module of the same name."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from convnet.formats.draft import Draft
from convnet.formats.hub.tensors import Tensors
from convnet.formats.pbtxt.freezing import FIXED
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.ir.values import Shape

STATISTICS = ("weight", "bias", "running_mean", "running_var")
BLUR = np.outer([1, 2, 1], [1, 2, 1]) / 16


class Architecture(Protocol):
    """Describes a network as data."""

    def build(self, blocks: "Blocks") -> str:
        """Adds all layers, and returns the last: the logits or, without a classifier, the pooled embedding."""


class Blocks:
    """Adds layers to a draft. Each method returns the name of the last layer that it adds.

    `size` is the input's height and width. A stored classifier overrides `classes`, unless that is 0.
    """

    def __init__(self, draft: Draft, tensors: Tensors, size: tuple[int, int], classes: int) -> None:
        self.draft, self.tensors, self.size, self.classes = draft, tensors, size, classes

    def channels(self, x: str) -> int:
        return self.draft.shapes[x].channels

    def image(self, first_conv: str) -> str:
        """Adds the input, with as many channels as that convolution reads."""
        return self.draft.input("input", Shape(*self.size, self.tensors.shape(f"{first_conv}.weight", (1, 3, 1, 1))[1]))

    def conv(
        self,
        name: str,
        x: str,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        has_bias: bool = False,
        **fields: Any,
    ) -> str:
        """Adds a convolution, which is padded by half of its kernel unless `fields` say otherwise."""
        filters = self.tensors.take(f"{name}.weight", (channels, self.channels(x) // groups, kernel, kernel))
        bias = self.tensors.take(f"{name}.bias", (channels,)) if has_bias else None
        padding = {} if fields.get("padding_same") else {"padding": kernel // 2}
        return self.draft.conv(
            name, x, filters, bias, stride=stride, groups=groups if groups > 1 else None, **padding | fields
        )

    def linear(self, name: str, x: str, channels: int, has_bias: bool = True) -> str:
        """Adds a linear layer on each pixel or token."""
        return self.conv(name, x, channels, has_bias=has_bias)

    def batch_norm(self, name: str, x: str, activation: str | None = None, epsilon: float | None = None) -> str:
        statistics = [self.tensors.take(f"{name}.{role}", (self.channels(x),)) for role in STATISTICS]
        return self.draft.batch_norm(name, x, statistics, activation=activation, bn_epsilon=epsilon)

    def norm(self, name: str, x: str, epsilon: float, kind: str = "layer_norm") -> str:
        """Adds a norm that has a weight and a bias for each channel."""
        weight, bias = (self.tensors.take(f"{name}.{role}", (self.channels(x),)) for role in ("weight", "bias"))
        return self.draft.op(name, x, kind, weight, bias, epsilon=epsilon)

    def activation(self, name: str, x: str, activation: str) -> str:
        return self.draft.activation(name, x, activation)

    def layer_scale(self, name: str, x: str, key: str) -> str:
        weight = self.tensors.take(key, (self.channels(x),))
        return self.draft.op(name, x, "binary", weight, function="MULTIPLY", weight_shape=(0, 1, 1))

    def add(self, name: str, *sources: str) -> str:
        return self.draft.layer("add", name, sources)

    def global_pool(self, name: str, x: str) -> str:
        return self.draft.layer("average_pool", name, x)

    def squeeze_excite(
        self,
        name: str,
        x: str,
        hidden: int,
        activation: str = "RELU",
        gate: str = "LOGISTIC",
        parts: Sequence[str] = ("fc1", "act", "fc2"),
    ) -> str:
        """Multiplies each channel by a gate that is computed from the means of all channels."""
        reduce, act, expand = (f"{name}.{part}" for part in parts)
        y = self.activation(act, self.linear(reduce, self.global_pool(f"{name}.pool", x), hidden), activation)
        y = self.activation(f"{name}.gate", self.linear(expand, y, self.channels(x)), gate)
        return self.draft.op(name, [x, y], "binary", function="MULTIPLY")

    def antialias(self, name: str, x: str, kind: str) -> str:
        """Halves the height and the width in place of a stride, by an "average" or by a fixed "blur"."""
        if kind == "average":
            return self.draft.layer("average_pool", name, x, 2)
        filters = np.broadcast_to(BLUR, (channels := self.channels(x), 1, 3, 3))
        return self.draft.conv(name, x, filters, None, stride=2, padding=1, groups=channels, weight_optimizer=FIXED)

    def fc(self, name: str, x: str, channels: int, has_bias: bool = True) -> str:
        matrix = self.tensors.take(f"{name}.weight", (channels, self.channels(x)))
        return self.draft.fc(name, x, matrix, self.tensors.take(f"{name}.bias", (channels,)) if has_bias else None)

    def count_classes(self, classifier: str) -> int:
        """Returns the number of that module's outputs, or 0 if there is no such module."""
        if not self.classes:
            self.tensors.ignore(f"{classifier}.")
            return 0
        key = f"{classifier}.weight"
        return self.tensors.shape(key, (self.classes, 1))[0] if self.tensors.has(key, True) else 0

    def classifier(self, name: str, x: str) -> str:
        """Adds the classifier, if there is one."""
        self.alias(x, EMBEDDING)
        return self.fc(name, x, classes) if (classes := self.count_classes(name)) else x

    def alias(self, x: str, *names: str) -> str:
        for name in names:
            self.draft.alias(x, name)
        return x


def round_channels(channels: float, min_fraction: float = 0.9) -> int:
    """Returns the nearest multiple of 8, or the next one if the nearest is less than `min_fraction` of `channels`."""
    nearest = max(int(channels + 4) // 8 * 8, 8)
    return nearest + 8 * (nearest < min_fraction * channels)
