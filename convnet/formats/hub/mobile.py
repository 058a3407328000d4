"""Builds the EfficientNets and the MobileNets, which share their blocks. Their tables are in mobile_tables.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from convnet.formats.hub.blocks import Blocks, round_channels

SQUEEZE = 0.25
SQUEEZE_PARTS = ("conv_reduce", "act1", "conv_expand")


class Step(NamedTuple):
    """Describes a convolution with its batch norm, by the names of their modules in a block."""

    conv: str
    norm: str
    is_depthwise: bool = False
    has_kernel: bool = True  # It has the row's kernel and stride. Otherwise it is 1x1.


class Kind(NamedTuple):
    """Describes a kind of block. Its `inner` steps have an activation, and its `projection` is linear."""

    inner: Sequence[Step]
    projection: Step | None = None


PLAIN = Kind([Step("conv", "bn1")])
SEPARABLE = Kind([Step("conv_dw", "bn1", is_depthwise=True)], Step("conv_pw", "bn2"))
FUSED = Kind([Step("conv_exp", "bn1")], Step("conv_pwl", "bn2"))
INVERTED = Kind(
    [Step("conv_pw", "bn1", has_kernel=False), Step("conv_dw", "bn2", is_depthwise=True)], Step("conv_pwl", "bn3")
)
UNIVERSAL = Kind(
    [Step("pw_exp.conv", "pw_exp.bn", has_kernel=False), Step("dw_mid.conv", "dw_mid.bn", is_depthwise=True)],
    Step("pw_proj.conv", "pw_proj.bn"),
)
STEM, HEAD, FIRST = Step("conv_stem", "bn1"), Step("conv_head", "bn2"), Step("dw_start.conv", "dw_start.bn", True)


class Row(NamedTuple):
    """Describes a run of equal blocks. Only the first block of a stage has the stride."""

    kind: Kind
    repeats: int
    channels: int
    kernel: int  # A kernel of 0 leaves its step out.
    stride: int = 1
    expansion: float = 1
    first_kernel: int = 0  # A linear depthwise convolution of this size comes first.
    se: bool = False  # Squeeze-excite comes before the projection.
    relu: bool = False  # ReLU replaces the network's activation.
    residual: bool = True  # The input is added to the output if they have one shape.
    expanded: int = 0  # The expansion multiplies this many channels, in place of the input's.


@dataclass(frozen=True)
class Mobile:
    """Describes a network of inverted residuals. `width` scales its channels, and `depth` its stages' repeats."""

    stages: Sequence[Sequence[Row]]
    activation: str
    stem: int = 32
    head: int = 1280
    width: float = 1
    depth: float = 1
    scales_stem: bool = True
    scales_head: bool = True
    scales_end_stages: bool = True  # `depth` applies to the first and the last stage too.
    min_fraction: float = 0.9  # See `round_channels`.
    epsilon: float | None = None
    padding_same: bool = False
    antialias: str = ""  # See `Blocks.antialias`.
    pools_first: bool = False  # The head's convolution follows the pool, and has no batch norm by default.
    head_has_norm: bool = False
    head_has_bias: bool = True
    gate: str = "LOGISTIC"
    squeezes_inner: bool = False  # Squeeze-excite's width is a fraction of the inner channels, not of the input's.
    rounds_squeeze: bool = False  # That width is a multiple of 8, and its activation is ReLU.

    def build(self, blocks: Blocks) -> str:
        stem = self._scaled(self.stem) if self.scales_stem else self.stem
        x = replace(self, antialias="")._step(blocks, "", STEM, blocks.image(STEM.conv), stem, self.activation, 3, 2)
        for stage, rows in enumerate(self.stages):
            is_scaled = self.scales_end_stages or 0 < stage < len(self.stages) - 1
            for block, row in enumerate(_repeated(rows, self.depth if is_scaled else 1)):
                x = self._block(blocks, f"blocks.{stage}.{block}", x, row, 1 if block else row.stride)
            blocks.alias(x, f"blocks.{stage}")
        return blocks.classifier("classifier", self._head(blocks, blocks.alias(x, "blocks")))

    def _head(self, blocks: Blocks, x: str) -> str:
        channels = self._scaled(self.head) if self.scales_head else self.head
        if not self.pools_first:
            return blocks.global_pool("global_pool", self._step(blocks, "", HEAD, x, channels, self.activation))
        x = blocks.global_pool("global_pool", x)
        if self.head_has_norm:
            return self._step(blocks, "", HEAD._replace(norm="norm_head"), x, channels, self.activation)
        return blocks.activation("act2", blocks.linear(HEAD.conv, x, channels, self.head_has_bias), self.activation)

    def _block(self, blocks: Blocks, name: str, x: str, row: Row, stride: int) -> str:
        inputs, outputs, prefix = blocks.channels(x), self._scaled(row.channels), f"{name}."
        inner = round_channels((self._scaled(row.expanded) if row.expanded else inputs) * row.expansion)
        y, activation = x, "RELU" if row.relu else self.activation
        if row.first_kernel:
            y = self._step(blocks, prefix, FIRST, y, inputs, None, row.first_kernel, 1 if row.kernel else stride)
        for step in row.kind.inner:
            if not step.has_kernel:
                y = self._step(blocks, prefix, step, y, inner, activation)
            elif row.kernel:
                channels = inner if row.kind.projection else outputs
                y = self._step(blocks, prefix, step, y, channels, activation, row.kernel, stride)
        if row.se:
            squeezed = SQUEEZE * (inner if self.squeezes_inner else inner / row.expansion)
            hidden, own = (round_channels(squeezed), "RELU") if self.rounds_squeeze else (round(squeezed), activation)
            y = blocks.squeeze_excite(f"{name}.se", y, hidden, own, self.gate, SQUEEZE_PARTS)
        if row.kind.projection:
            y = self._step(blocks, prefix, row.kind.projection, y, outputs, None)
        return blocks.add(name, y, x) if row.residual and stride == 1 and inputs == outputs else blocks.alias(y, name)

    def _step(
        self,
        blocks: Blocks,
        prefix: str,
        step: Step,
        x: str,
        channels: int,
        activation: str | None,
        kernel: int = 1,
        stride: int = 1,
    ) -> str:
        is_pooled, groups = bool(self.antialias) and stride > 1, channels if step.is_depthwise else 1
        same = (self.padding_same and stride > 1) or None  # With a stride of 1, both kinds of padding are equal.
        x = blocks.conv(
            prefix + step.conv, x, channels, kernel, 1 if is_pooled else stride, groups=groups, padding_same=same
        )
        x, module = blocks.batch_norm(prefix + step.norm, x, activation, self.epsilon), step.conv.removesuffix("conv")
        if is_pooled:
            x = blocks.antialias(f"{prefix}{module if module.endswith('.') else ''}aa", x, self.antialias)
        return blocks.alias(x, prefix + module[:-1]) if module.endswith(".") else x

    def _scaled(self, channels: int) -> int:
        return round_channels(channels * self.width, self.min_fraction)


def _repeated(rows: Sequence[Row], depth: float) -> list[Row]:
    """Returns a row for each block. The stage's scaled length is shared among its rows, from the last to the first."""
    remaining = sum(row.repeats for row in rows)
    length, repeated = math.ceil(remaining * depth), list[Row]()
    for row in reversed(rows):
        repeated += [row] * max(round(row.repeats / remaining * (length - len(repeated))), 1)
        remaining -= row.repeats
    return repeated[::-1]
