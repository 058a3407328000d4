"""Describes timm's plain vision transformers, which include DeiT, DINO, DINOv2 and CLIP's image towers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convnet.formats.hub.blocks import Blocks
from convnet.formats.hub.vit import Encoder, Names, first_token, tokens
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.support.errors import ConvnetError

HEADS = ("head", "head_dist")


@dataclass(frozen=True)
class Vit:
    """Describes a transformer in the terms of timm's constructor. See `Encoder` for the fields that both have."""

    width: int
    depth: int
    heads: int
    ratio: float = 4  # The MLP's first layer is so many times wider than the tokens.
    patch: int = 16
    size: tuple[int, int] = (224, 224)
    activation: str = "GELU"
    is_gated: bool = False
    epsilon: float = 1e-6
    has_qkv_bias: bool = True
    has_layer_scale: bool = False
    has_first_norm: bool = False
    has_class_token: bool = True
    registers: int = 0
    places_only_patches: bool = False  # No other token has a position embedding.
    averages: bool = False  # The head reads the mean of the patches, in place of the class token.
    has_last_norm: bool = True
    normalizes_pooled: bool | None = None  # The last norm follows the pool. By default it does so after a mean.
    is_distilled: bool = False  # A second token has a second classifier, and the two results are averaged.

    def build(self, blocks: Blocks) -> str:
        if self.is_distilled if self.averages else not self.has_class_token:
            raise ConvnetError("global_pool in config.json does not fit this architecture's tokens; check that file.")
        encoder = self._encoder()
        x, is_late = encoder.build(blocks), self.averages if self.normalizes_pooled is None else self.normalizes_pooled
        if self.has_last_norm and not is_late:
            x = encoder.last_norm(blocks, x)
        if self.is_distilled:
            return self._distilled_head(blocks, tokens(blocks, "pool.tokens", x, slice(2)))
        x = encoder.mean_of_patches(blocks, "pool", x) if self.averages else first_token(blocks, "pool", x)
        if self.has_last_norm and is_late:
            x = blocks.norm("fc_norm", x, self.epsilon)
        return blocks.classifier("head", x)

    def _encoder(self) -> Encoder:
        shared = {field: value for field, value in vars(self).items() if field in Encoder.__dataclass_fields__}
        encoder = Encoder(**shared, hidden=int(self.width * self.ratio) // (1 + self.is_gated))
        if self.is_distilled:
            encoder = replace(encoder, registers=1, names=Names(registers="dist_token"))
        return replace(encoder, unplaced=encoder.prefix * self.places_only_patches)

    def _distilled_head(self, blocks: Blocks, x: str) -> str:
        """Adds the mean of both classifiers as one layer that reads both tokens or, without them, the tokens' mean."""
        if not (classes := max(map(blocks.count_classes, HEADS))):
            return blocks.alias(blocks.global_pool("pool", x), EMBEDDING)
        matrices, biases = (
            [blocks.tensors.take(f"{head}.{role}", shape) / 2 for head in HEADS]
            for role, shape in (("weight", (classes, self.width)), ("bias", (classes,)))
        )
        matrix = np.stack(matrices, 2).reshape(classes, -1)
        return blocks.draft.fc("heads", blocks.alias(x, EMBEDDING), matrix, biases[0] + biases[1])


_SIZES = {
    "tiny": Vit(192, 12, 3),
    "wee": Vit(256, 14, 4, 5),
    "xsmall": Vit(256, 10, 4),
    "little": Vit(320, 14, 5, 5.6),
    "small": Vit(384, 12, 6),
    "medium": Vit(512, 12, 8),
    "mediumd": Vit(512, 20, 8),
    "betwixt": Vit(640, 12, 10),
    "base": Vit(768, 12, 12),
    "so150m": Vit(896, 18, 14, 2.572),
    "so150m2": Vit(832, 21, 13, 34 / 13),
    "large": Vit(1024, 24, 16),
    "huge": Vit(1280, 32, 16),
    "giant": Vit(1408, 40, 16, 48 / 11),
    "gigantic": Vit(1664, 48, 16, 64 / 13),
}
_Fields = dict[str, Any]
_CLIP: _Fields = {"has_first_norm": True, "epsilon": 1e-5}
_SCALED: _Fields = {"has_layer_scale": True}
_DEIT3: _Fields = _SCALED | {"places_only_patches": True}
_PLUS: _Fields = {"width": 896, "heads": 14}
_SWIGLU: _Fields = {"width": 1536, "heads": 24, "ratio": 5.33334, "activation": "SILU", "is_gated": True}
_MEAN: _Fields = {"has_class_token": False, "averages": True}
_NORM_MEAN: _Fields = _MEAN | {"normalizes_pooled": False}


def _variants(pattern: str, variants: str, **fields: Any) -> dict[str, Vit]:
    """Returns an architecture for each variant, which is written as size/patch/side."""
    words = [variant.split("/") for variant in variants.split()]
    return {
        pattern.format(size, patch, side): replace(_SIZES[size], patch=int(patch), size=(int(side),) * 2, **fields)
        for size, patch, side in words
    }


ARCHITECTURES = {
    **_variants(
        "vit_{}_patch{}_{}",
        """tiny/16/224 tiny/16/384 small/8/224 small/16/224 small/16/384 small/32/224 small/32/384 base/8/224
        base/16/224 base/16/384 base/32/224 base/32/384 large/14/224 large/16/224 large/16/384 large/32/224
        large/32/384 huge/14/224 giant/14/224 gigantic/14/224""",
    ),
    **_variants("vit_{}_patch{}_{}_miil", "base/16/224", has_qkv_bias=False),
    **_variants("vit_{}_patch{}_plus_{}", "base/16/240 base/32/256", **_PLUS, **_SCALED),
    **_variants("vit_{}_patch{}_36x1_{}", "small/16/224", depth=36, **_SCALED),
    **_variants("eva_{}_patch{}_{}", "large/14/196 large/14/336", averages=True),
    **_variants("deit_{}_patch{}_{}", "tiny/16/224 small/16/224 base/16/224 base/16/384"),
    **_variants("deit_{}_distilled_patch{}_{}", "tiny/16/224 small/16/224 base/16/224 base/16/384", is_distilled=True),
    **_variants(
        "deit3_{}_patch{}_{}",
        "small/16/224 small/16/384 medium/16/224 base/16/224 base/16/384 large/16/224 large/16/384 huge/14/224",
        **_DEIT3,
    ),
    **_variants("vit_{}_patch{}_dinov2", "small/14/518 base/14/518 large/14/518", **_SCALED),
    **_variants("vit_{}_patch{}_dinov2", "giant/14/518", **_SCALED, **_SWIGLU),
    **_variants("vit_{}_patch{}_reg4_dinov2", "small/14/518 base/14/518 large/14/518", registers=4, **_DEIT3),
    **_variants("vit_{}_patch{}_reg4_dinov2", "giant/14/518", registers=4, **_DEIT3, **_SWIGLU),
    **_variants(
        "vit_{}_patch{}_clip_{}",
        """xsmall/16/224 medium/16/224 medium/32/224 betwixt/32/224 base/16/224 base/16/384 base/32/224 base/32/256
        base/32/384 base/32/448 large/14/224 large/14/336 huge/14/224 huge/14/336 huge/14/378 giant/14/224
        gigantic/14/224 gigantic/14/378""",
        **_CLIP,
    ),
    **_variants("vit_{}_patch{}_plus_clip_{}", "base/16/240", **_PLUS, **_CLIP),
    **_variants(
        "vit_{}_patch{}_clip_quickgelu_{}",
        "base/16/224 base/32/224 large/14/224 large/14/336 huge/14/224 huge/14/378 gigantic/14/224",
        activation="QUICK_GELU",
        **_CLIP,
    ),
    **_variants("vit_{}_patch{}_gap_{}", "huge/14/224 huge/16/448 giant/16/224", **_NORM_MEAN),
    **_variants("vit_{}_patch{}_gap_{}", "base/16/224", heads=16, **_NORM_MEAN),
    **_variants(
        "vit_{}_patch{}_gap_{}",
        "medium/16/240 medium/16/256 medium/16/384 betwixt/16/256",
        has_qkv_bias=False,
        **_SCALED,
        **_NORM_MEAN,
    ),
    **_variants(
        "vit_{}_patch{}_reg1_gap_{}",
        "wee/16/256 little/16/256 medium/16/256 betwixt/16/256",
        registers=1,
        **_DEIT3,
        **_MEAN,
    ),
    **_variants(
        "vit_{}_patch{}_reg4_gap_{}",
        "little/16/256 medium/16/256 mediumd/16/256 mediumd/16/384 betwixt/16/256 betwixt/16/384",
        registers=4,
        **_DEIT3,
        **_MEAN,
    ),
    **_variants("vit_{}_patch{}_reg4_gap_{}", "base/16/256", registers=4, places_only_patches=True, **_MEAN),
    **_variants("vit_{}_patch{}_reg4_gap_{}", "so150m/16/256 so150m/16/384", registers=4, **_NORM_MEAN),
    **_variants(
        "vit_{}_patch{}_reg1_gap_{}",
        "so150m2/16/256 so150m2/16/384 so150m2/16/448",
        registers=1,
        has_qkv_bias=False,
        **_SCALED,
        **_MEAN,
    ),
}
