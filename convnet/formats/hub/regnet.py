"""Describes timm's RegNets X and Y."""

from dataclasses import dataclass

from convnet.formats.hub.blocks import Blocks

STEM_WIDTH = 32


@dataclass(frozen=True)
class RegNet:
    """Describes a RegNet. Each stage halves the height and the width in its first block."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    group_width: int
    squeeze: float = 0  # Squeeze-excite has this fraction of the channels of its block's input.

    def build(self, blocks: Blocks) -> str:
        x = _unit(blocks, "stem", blocks.image("stem.conv"), STEM_WIDTH, 3, 2)
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), 1):
            for block in range(1, depth + 1):
                x = self._block(blocks, f"s{stage}.b{block}", x, width, 2 if block == 1 else 1)
            blocks.alias(x, f"s{stage}")
        return blocks.alias(blocks.classifier("head.fc", blocks.global_pool("head.global_pool", x)), "head")

    def _block(self, blocks: Blocks, name: str, x: str, width: int, stride: int) -> str:
        y = _unit(blocks, f"{name}.conv1", x, width)
        y = _unit(blocks, f"{name}.conv2", y, width, 3, stride, groups=max(width // self.group_width, 1))
        if self.squeeze:
            y = blocks.squeeze_excite(f"{name}.se", y, round(blocks.channels(x) * self.squeeze))
        y = _unit(blocks, f"{name}.conv3", y, width, activation=None)
        if stride > 1:
            x = _unit(blocks, f"{name}.downsample", x, width, 1, stride, activation=None)
        return blocks.alias(blocks.activation(f"{name}.act3", blocks.add(f"{name}.sum", y, x), "RELU"), name)


def _unit(
    blocks: Blocks,
    name: str,
    x: str,
    channels: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: str | None = "RELU",
) -> str:
    x = blocks.conv(f"{name}.conv", x, channels, kernel, stride, groups=groups)
    return blocks.alias(blocks.batch_norm(f"{name}.bn", x, activation), name)


ARCHITECTURES = {
    "regnetx_002": RegNet((24, 56, 152, 368), (1, 1, 4, 7), 8),
    "regnetx_004": RegNet((32, 64, 160, 384), (1, 2, 7, 12), 16),
    "regnetx_004_tv": RegNet((32, 64, 160, 400), (1, 2, 7, 12), 16),
    "regnetx_006": RegNet((48, 96, 240, 528), (1, 3, 5, 7), 24),
    "regnetx_008": RegNet((64, 128, 288, 672), (1, 3, 7, 5), 16),
    "regnetx_016": RegNet((72, 168, 408, 912), (2, 4, 10, 2), 24),
    "regnetx_032": RegNet((96, 192, 432, 1008), (2, 6, 15, 2), 48),
    "regnetx_040": RegNet((80, 240, 560, 1360), (2, 5, 14, 2), 40),
    "regnetx_064": RegNet((168, 392, 784, 1624), (2, 4, 10, 1), 56),
    "regnetx_080": RegNet((80, 240, 720, 1920), (2, 5, 15, 1), 120),
    "regnetx_120": RegNet((224, 448, 896, 2240), (2, 5, 11, 1), 112),
    "regnetx_160": RegNet((256, 512, 896, 2048), (2, 6, 13, 1), 128),
    "regnetx_320": RegNet((336, 672, 1344, 2520), (2, 7, 13, 1), 168),
    "regnety_002": RegNet((24, 56, 152, 368), (1, 1, 4, 7), 8, squeeze=0.25),
    "regnety_004": RegNet((48, 104, 208, 440), (1, 3, 6, 6), 8, squeeze=0.25),
    "regnety_006": RegNet((48, 112, 256, 608), (1, 3, 7, 4), 16, squeeze=0.25),
    "regnety_008": RegNet((64, 128, 320, 768), (1, 3, 8, 2), 16, squeeze=0.25),
    "regnety_008_tv": RegNet((64, 144, 320, 784), (1, 3, 8, 2), 16, squeeze=0.25),
    "regnety_016": RegNet((48, 120, 336, 888), (2, 6, 17, 2), 24, squeeze=0.25),
    "regnety_032": RegNet((72, 216, 576, 1512), (2, 5, 13, 1), 24, squeeze=0.25),
    "regnety_040": RegNet((128, 192, 512, 1088), (2, 6, 12, 2), 64, squeeze=0.25),
    "regnety_064": RegNet((144, 288, 576, 1296), (2, 7, 14, 2), 72, squeeze=0.25),
    "regnety_080": RegNet((168, 448, 896, 2016), (2, 4, 10, 1), 56, squeeze=0.25),
    "regnety_080_tv": RegNet((224, 448, 896, 2016), (2, 4, 10, 1), 56, squeeze=0.25),
    "regnety_120": RegNet((224, 448, 896, 2240), (2, 5, 11, 1), 112, squeeze=0.25),
    "regnety_160": RegNet((224, 448, 1232, 3024), (2, 4, 11, 1), 112, squeeze=0.25),
    "regnety_320": RegNet((232, 696, 1392, 3712), (2, 5, 12, 1), 232, squeeze=0.25),
    "regnety_640": RegNet((328, 984, 1968, 4920), (2, 5, 12, 1), 328, squeeze=0.25),
    "regnety_1280": RegNet((528, 1056, 2904, 7392), (2, 7, 17, 1), 264, squeeze=0.25),
    "regnety_2560": RegNet((746, 1492, 4103, 10444), (2, 7, 17, 1), 373, squeeze=0.25),
}
