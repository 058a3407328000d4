"""Describes timm's ResNets, ResNeXts and their squeeze-excite variants."""

from dataclasses import dataclass, replace
from typing import Any

from convnet.formats.hub.blocks import Blocks, round_channels

WIDTHS = (64, 128, 256, 512)
EXPANSION, SQUEEZE = 4, 1 / 16


@dataclass(frozen=True)
class ResNet:
    """Describes a ResNet. A checkpoint's tensors override all that they show, such as the widths and the stem."""

    depths: tuple[int, ...]
    has_bottlenecks: bool = True
    deep_stem: tuple[int, ...] = ()  # Three 3x3 convolutions of these widths replace the 7x7 one.
    pools_shortcuts: bool = False
    groups: int = 1
    group_width: int = 64  # It is the first stage's, and doubles with each stage.
    has_squeeze_excite: bool = False
    is_antialiased: bool = False  # Average pools replace the max pool and the blocks' strides.
    first_reduction: int = 1  # A bottleneck's first convolution is so many times narrower than its second.
    shortcut_kernel: int = 1

    def build(self, blocks: Blocks) -> str:
        x = self._stem(blocks)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = self._block(blocks, f"layer{stage + 1}.{block}", x, stage, 2 if stage and not block else 1)
            blocks.alias(x, f"layer{stage + 1}")
        return blocks.classifier("fc", blocks.global_pool("global_pool", x))

    def _stem(self, blocks: Blocks) -> str:
        if blocks.tensors.has("conv1.0.weight", bool(self.deep_stem)):
            first, second, third = self.deep_stem or DEEP
            x = _conv(blocks, "conv1.0", blocks.image("conv1.0"), first, 3, 2)
            x = _conv(blocks, "conv1.3", _norm_relu(blocks, "conv1.1", "conv1.2", x), second, 3)
            x = _conv(blocks, "conv1.6", _norm_relu(blocks, "conv1.4", "conv1.5", x), third, 3)
        else:
            x = _conv(blocks, "conv1", blocks.image("conv1"), WIDTHS[0], 7, 2)
        x = _norm_relu(blocks, "bn1", "act1", blocks.alias(x, "conv1"))
        if self.is_antialiased:
            return blocks.antialias("maxpool", x, "average")
        return blocks.draft.layer("max_pool", "maxpool", x, 3, stride=2, padding=1)

    def _block(self, blocks: Blocks, name: str, x: str, stage: int, stride: int) -> str:
        width, inner = WIDTHS[stage], self.groups * self.group_width * 2**stage
        if blocks.tensors.has(f"{name}.conv3.weight", self.has_bottlenecks):
            first = inner // self.first_reduction
            convs = [(first, 1, 1, 1), (inner, 3, stride, self.groups), (EXPANSION * width, 1, 1, 1)]
        else:
            convs = [(width, 3, stride, 1), (width, 3, 1, 1)]
        y = x
        for number, (channels, kernel, step, groups) in enumerate(convs, 1):
            is_pooled = self.is_antialiased and step > 1
            y = _conv(blocks, f"{name}.conv{number}", y, channels, kernel, 1 if is_pooled else step, groups)
            y = blocks.batch_norm(f"{name}.bn{number}", y)
            if number == len(convs):
                if self.has_squeeze_excite:
                    y = blocks.squeeze_excite(f"{name}.se", y, round_channels(blocks.channels(y) * SQUEEZE, 0))
                y = blocks.add(f"{name}.sum", y, self._shortcut(blocks, f"{name}.downsample", x, channels, stride))
            y = blocks.activation(f"{name}.act{number}", y, "RELU")
            if is_pooled:
                y = blocks.antialias(f"{name}.aa", y, "average")
        return blocks.alias(y, name)

    def _shortcut(self, blocks: Blocks, name: str, x: str, channels: int, stride: int) -> str:
        is_needed = stride > 1 or channels != blocks.channels(x)
        if blocks.tensors.has(f"{name}.0.weight", is_needed and not self.pools_shortcuts):
            kernel = self.shortcut_kernel if stride > 1 else 1
            x = blocks.batch_norm(f"{name}.1", _conv(blocks, f"{name}.0", x, channels, kernel, stride))
        elif blocks.tensors.has(f"{name}.1.weight", is_needed):
            if stride > 1:
                x = blocks.draft.layer("average_pool", f"{name}.0", x, stride, ceil_mode=True)
            x = blocks.batch_norm(f"{name}.2", _conv(blocks, f"{name}.1", x, channels, 1))
        else:
            return x
        return blocks.alias(x, name)


def _conv(blocks: Blocks, name: str, x: str, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
    inputs = blocks.channels(x)
    channels, depth, kernel, _ = blocks.tensors.shape(f"{name}.weight", (channels, inputs // groups, kernel, kernel))
    return blocks.conv(name, x, channels, kernel, stride, groups=max(inputs // depth, 1))


def _norm_relu(blocks: Blocks, norm: str, relu: str, x: str) -> str:
    return blocks.activation(relu, blocks.batch_norm(norm, x), "RELU")


DEEP, TIERED, WIDE = (32, 32, 64), (24, 32, 64), (64, 64, 128)
_DEPTHS = {
    10: ResNet((1, 1, 1, 1), has_bottlenecks=False),
    14: ResNet((1, 1, 1, 1)),
    18: ResNet((2, 2, 2, 2), has_bottlenecks=False),
    26: ResNet((2, 2, 2, 2)),
    34: ResNet((3, 4, 6, 3), has_bottlenecks=False),
    50: ResNet((3, 4, 6, 3)),
    101: ResNet((3, 4, 23, 3)),
    152: ResNet((3, 8, 36, 3)),
    200: ResNet((3, 24, 36, 3)),
    201: ResNet((3, 24, 36, 4)),
    269: ResNet((3, 30, 48, 8)),
}
_D: dict[str, Any] = {"deep_stem": DEEP, "pools_shortcuts": True}
_T: dict[str, Any] = {"deep_stem": TIERED, "pools_shortcuts": True}
_SE: dict[str, Any] = {"has_squeeze_excite": True}
_AA = _SE | _D | {"is_antialiased": True}


def _variants(pattern: str, depths: list[int], groups: int = 1, width: int = 64, **fields: Any) -> dict[str, ResNet]:
    return {pattern.format(n): replace(_DEPTHS[n], groups=groups, group_width=width, **fields) for n in depths}


# Only listed names are accepted, because other variants, such as resnetblur50, have the same tensors and yet compute
# something else.
ARCHITECTURES = {
    **_variants("resnet{}", [18, 26, 34, 50, 101, 152, 200]),
    **_variants("resnet{}c", [50, 101, 152], deep_stem=DEEP),
    **_variants("resnet{}d", [18, 26, 34, 50, 101, 152, 200], **_D),
    **_variants("resnet{}s", [50, 101, 152], deep_stem=WIDE),
    **_variants("resnet{}t", [10, 14, 26, 50], **_T),
    **_variants("wide_resnet{}_2", [50, 101], 1, 128),
    **_variants("resnext{}_32x4d", [50, 101], 32, 4),
    **_variants("resnext{}d_32x4d", [50], 32, 4, **_D),
    **_variants("resnext{}_32x8d", [101], 32, 8),
    **_variants("resnext{}_32x16d", [101], 32, 16),
    **_variants("resnext{}_32x32d", [101], 32, 32),
    **_variants("resnext{}_64x4d", [101], 64, 4),
    **_variants("seresnet{}", [18, 34, 50, 101, 152], **_SE),
    **_variants("seresnet{}d", [152, 200, 269], **_SE, **_D),
    **_variants("seresnet{}t", [50], **_SE, **_T),
    **_variants("seresnetaa{}d", [50], **_AA),
    **_variants("seresnext{}_32x4d", [50, 101], 32, 4, **_SE),
    **_variants("seresnext{}d_32x4d", [26], 32, 4, **_SE, **_D),
    **_variants("seresnext{}t_32x4d", [26], 32, 4, **_SE, **_T),
    **_variants("seresnext{}_32x8d", [101], 32, 8, **_SE),
    **_variants("seresnext{}d_32x8d", [101], 32, 8, **_SE, **_D),
    **_variants("seresnext{}_64x4d", [101], 64, 4, **_SE),
    **_variants("seresnextaa{}d_32x8d", [101], 32, 8, **_AA),
    **_variants("seresnextaa{}d_32x8d", [201], 32, 8, **_AA | {"deep_stem": WIDE}),
    **_variants("senet154", [152], 64, 4, **_SE, deep_stem=WIDE, first_reduction=2, shortcut_kernel=3),
}
