"""Describes timm's ConvNeXts, of both versions."""

from dataclasses import dataclass, replace

from convnet.formats.hub.blocks import Blocks, round_channels

PATCH, KERNEL, EXPANSION = 4, 7, 4
RESPONSE_EPSILON = 1e-6


@dataclass(frozen=True)
class ConvNext:
    """Describes a ConvNeXt. Version 2 has global response norm in place of layer scale."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    has_layer_scale: bool = True
    has_response_norm: bool = False
    stem: str = "patch"  # Two 3x3 convolutions make an "overlap" stem. In "overlap_tiered" the first is half as wide.
    epsilon: float = 1e-6
    activation: str = "GELU"
    normalizes_before_pool: bool = False
    head_width: int = 0  # The head has a hidden layer of this width.

    def build(self, blocks: Blocks) -> str:
        x = blocks.alias(self._stem(blocks, blocks.image("stem.0")), "stem")
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            name = f"stages.{stage}"
            if stage:
                x = blocks.norm(f"{name}.downsample.0", x, self.epsilon)
                x = blocks.conv(f"{name}.downsample.1", x, width, 2, 2, has_bias=True, padding=0)
                blocks.alias(x, f"{name}.downsample")
            for block in range(depth):
                x = self._block(blocks, f"{name}.blocks.{block}", x, width)
            blocks.alias(x, name, f"{name}.blocks")
        return blocks.alias(blocks.classifier("head.fc", self._head(blocks, blocks.alias(x, "stages"))), "head")

    def _stem(self, blocks: Blocks, x: str) -> str:
        width = self.widths[0]
        if self.stem == "patch":
            x = blocks.conv("stem.0", x, width, PATCH, PATCH, has_bias=True, padding=0)
            return blocks.norm("stem.1", x, self.epsilon)
        first = round_channels(width // 2) if self.stem == "overlap_tiered" else width
        x = blocks.conv("stem.0", x, first, 3, 2, has_bias=True)
        return blocks.norm("stem.2", blocks.conv("stem.1", x, width, 3, 2, has_bias=True), self.epsilon)

    def _block(self, blocks: Blocks, name: str, x: str, width: int) -> str:
        y = blocks.conv(f"{name}.conv_dw", x, width, KERNEL, groups=width, has_bias=True)
        y = blocks.linear(f"{name}.mlp.fc1", blocks.norm(f"{name}.norm", y, self.epsilon), EXPANSION * width)
        y = blocks.activation(f"{name}.mlp.act", y, self.activation)
        if self.has_response_norm:
            y = blocks.norm(f"{name}.mlp.grn", y, RESPONSE_EPSILON, "global_response_norm")
        y = blocks.alias(blocks.linear(f"{name}.mlp.fc2", y, width), f"{name}.mlp")
        if self.has_layer_scale:
            y = blocks.layer_scale(f"{name}.gamma", y, f"{name}.gamma")
        return blocks.add(name, y, x)

    def _head(self, blocks: Blocks, x: str) -> str:
        if self.normalizes_before_pool:
            return blocks.global_pool("head.global_pool", blocks.norm("norm_pre", x, self.epsilon))
        x = blocks.norm("head.norm", blocks.global_pool("head.global_pool", x), self.epsilon)
        if self.head_width:
            x = blocks.linear("head.pre_logits.fc", x, self.head_width)
            x = blocks.alias(blocks.activation("head.pre_logits.act", x, "GELU"), "head.pre_logits")
        return x


def _sized(width: int, *depths: int) -> ConvNext:
    return ConvNext((width, 2 * width, 4 * width, 8 * width), depths)


def _version_2(first: ConvNext) -> ConvNext:
    return replace(first, has_layer_scale=False, has_response_norm=True)


_IN_BOTH = {
    "atto": _sized(40, 2, 2, 6, 2),
    "femto": _sized(48, 2, 2, 6, 2),
    "pico": _sized(64, 2, 2, 6, 2),
    "nano": _sized(80, 2, 2, 8, 2),
    "tiny": _sized(96, 3, 3, 9, 3),
    "small": _sized(96, 3, 3, 27, 3),
    "base": _sized(128, 3, 3, 27, 3),
    "large": _sized(192, 3, 3, 27, 3),
}
ARCHITECTURES = {
    **{f"convnext_{size}": own for size, own in _IN_BOTH.items()},
    **{f"convnext_{size}_ols": replace(_IN_BOTH[size], stem="overlap_tiered") for size in ("atto", "femto", "pico")},
    "convnext_nano_ols": replace(_IN_BOTH["nano"], stem="overlap"),
    "convnext_tiny_hnf": replace(_IN_BOTH["tiny"], normalizes_before_pool=True),
    "convnext_large_mlp": replace(_IN_BOTH["large"], head_width=1536),
    "convnext_xlarge": _sized(256, 3, 3, 27, 3),
    "convnext_xxlarge": replace(_sized(384, 3, 4, 30, 3), epsilon=1e-5),
    **{f"convnextv2_{size}": _version_2(own) for size, own in _IN_BOTH.items()},
    "convnextv2_huge": _version_2(_sized(352, 3, 3, 27, 3)),
}
