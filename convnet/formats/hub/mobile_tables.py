"""Lists timm's EfficientNets and MobileNets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from convnet.formats.hub.mobile import FUSED, INVERTED, PLAIN, SEPARABLE, UNIVERSAL, Mobile, Row

Stages = list[list[Row]]


def _stages(*rows: Row) -> Stages:
    """Returns a stage for each row."""
    return [[row] for row in rows]


def _changed(stages: Sequence[Sequence[Row]], **fields: Any) -> Stages:
    return [[row._replace(**fields) for row in rows] for rows in stages]


def _minimal(stages: Stages) -> Stages:
    """Returns the stages with one activation, no squeeze-excite, and no kernel above 3x3."""
    return [[row._replace(kernel=min(row.kernel, 3), se=False, relu=False) for row in rows] for rows in stages]


def _universal(channels: int, *runs: tuple[int, int, int, int]) -> list[Row]:
    """Returns a stage with a stride of 2. Each run has its repeats, its two depthwise kernels and its expansion."""
    return [Row(UNIVERSAL, count, channels, kernel, 2, expansion, first) for count, first, kernel, expansion in runs]


def _v2(first: Row, *runs: tuple[int, int, int, int]) -> Stages:
    """Returns an EfficientNetV2's stages. Each run has its repeats, its channels, its stride and its expansion."""
    rows = [
        Row(INVERTED, count, channels, 3, stride, expansion, se=True) for count, channels, stride, expansion in runs
    ]
    return _stages(first, *(row._replace(kind=FUSED, se=False) for row in rows[:2]), *rows[2:])


# The columns are the kind, the repeats, the channels, the kernel, the stride and the expansion.
_MOBILENET_V2 = _stages(
    Row(SEPARABLE, 1, 16, 3),
    Row(INVERTED, 2, 24, 3, 2, 6),
    Row(INVERTED, 3, 32, 3, 2, 6),
    Row(INVERTED, 4, 64, 3, 2, 6),
    Row(INVERTED, 3, 96, 3, 1, 6),
    Row(INVERTED, 3, 160, 3, 2, 6),
    Row(INVERTED, 1, 320, 3, 1, 6),
)
_LITE = _stages(
    Row(SEPARABLE, 1, 16, 3),
    Row(INVERTED, 2, 24, 3, 2, 6),
    Row(INVERTED, 2, 40, 5, 2, 6),
    Row(INVERTED, 3, 80, 3, 2, 6),
    Row(INVERTED, 3, 112, 5, 1, 6),
    Row(INVERTED, 4, 192, 5, 2, 6),
    Row(INVERTED, 1, 320, 3, 1, 6),
)
_EDGE = _stages(
    Row(FUSED, 1, 24, 3, 1, 4, residual=False, expanded=24),
    Row(FUSED, 2, 32, 3, 2, 8),
    Row(FUSED, 4, 48, 3, 2, 8),
    Row(INVERTED, 5, 96, 5, 2, 8),
    Row(INVERTED, 4, 144, 5, 1, 8),
    Row(INVERTED, 2, 192, 5, 2, 8),
)
_V2_B = _v2(Row(PLAIN, 1, 16, 3), (2, 32, 2, 4), (2, 48, 2, 4), (3, 96, 2, 4), (5, 112, 1, 6), (8, 192, 2, 6))
_V2_S = _v2(Row(PLAIN, 2, 24, 3), (4, 48, 2, 4), (4, 64, 2, 4), (6, 128, 2, 4), (9, 160, 1, 6), (15, 256, 2, 6))
_V2_RW_S = _v2(Row(FUSED, 2, 24, 3), (4, 48, 2, 4), (4, 64, 2, 4), (6, 128, 2, 4), (9, 160, 1, 6), (15, 272, 2, 6))
_V2_RW_M = _v2(Row(FUSED, 3, 24, 3), (5, 48, 2, 4), (5, 64, 2, 4), (8, 128, 2, 4), (15, 160, 1, 6), (24, 272, 2, 6))
_V2_M = _v2(
    Row(PLAIN, 3, 24, 3), (5, 48, 2, 4), (5, 80, 2, 4), (7, 160, 2, 4), (14, 176, 1, 6), (18, 304, 2, 6), (5, 512, 1, 6)
)
_V2_L = _v2(
    Row(PLAIN, 4, 32, 3),
    *[(7, 64, 2, 4), (7, 96, 2, 4), (10, 192, 2, 4), (19, 224, 1, 6), (25, 384, 2, 6), (7, 640, 1, 6)],
)
_V2_XL = _v2(
    Row(PLAIN, 4, 32, 3),
    *[(8, 64, 2, 4), (8, 96, 2, 4), (16, 192, 2, 4), (24, 256, 1, 6), (32, 512, 2, 6), (8, 640, 1, 6)],
)
_V3_SMALL = [
    [Row(SEPARABLE, 1, 16, 3, 2, se=True, relu=True)],
    [Row(INVERTED, 1, 24, 3, 2, 4.5, relu=True), Row(INVERTED, 1, 24, 3, 1, 3.67, relu=True)],
    [Row(INVERTED, 1, 40, 5, 2, 4, se=True), Row(INVERTED, 2, 40, 5, 1, 6, se=True)],
    [Row(INVERTED, 2, 48, 5, 1, 3, se=True)],
    [Row(INVERTED, 3, 96, 5, 2, 6, se=True)],
    [Row(PLAIN, 1, 576, 1, residual=False)],
]
_LAST = [Row(PLAIN, 1, 960, 1, residual=False)]
_V3_LARGE = [
    [Row(SEPARABLE, 1, 16, 3, relu=True)],
    [Row(INVERTED, 1, 24, 3, 2, 4, relu=True), Row(INVERTED, 1, 24, 3, 1, 3, relu=True)],
    [Row(INVERTED, 3, 40, 5, 2, 3, se=True, relu=True)],
    [Row(INVERTED, 1, 80, 3, 2, 6), Row(INVERTED, 1, 80, 3, 1, 2.5), Row(INVERTED, 2, 80, 3, 1, 2.3)],
    [Row(INVERTED, 2, 112, 3, 1, 6, se=True)],
    [Row(INVERTED, 3, 160, 5, 2, 6, se=True)],
    _LAST,
]
_V4_SMALL = [
    [Row(PLAIN, 1, 32, 3, 2), Row(PLAIN, 1, 32, 1, residual=False)],
    [Row(PLAIN, 1, 96, 3, 2), Row(PLAIN, 1, 64, 1, residual=False)],
    _universal(96, (1, 5, 5, 3), (4, 0, 3, 2), (1, 3, 0, 4)),
    _universal(128, (1, 3, 3, 6), (1, 5, 5, 4), (1, 0, 5, 4), (1, 0, 5, 3), (2, 0, 3, 4)),
    _LAST,
]
_V4_MEDIUM = [
    [Row(FUSED, 1, 48, 3, 2, 4)],
    _universal(80, (1, 3, 5, 4), (1, 3, 3, 2)),
    _universal(160, (1, 3, 5, 6), (2, 3, 3, 4), (1, 3, 5, 4), (1, 3, 3, 4), (1, 3, 0, 4), (1, 0, 0, 2), (1, 3, 0, 4)),
    _universal(256, (1, 5, 5, 6), (1, 5, 5, 4), (2, 3, 5, 4), (1, 0, 0, 4), (1, 3, 0, 4), (1, 3, 5, 2), (1, 5, 5, 4))
    + _universal(256, (2, 0, 0, 4), (1, 5, 0, 2)),
    _LAST,
]
_V4_LARGE = [
    [Row(FUSED, 1, 48, 3, 2, 4)],
    _universal(96, (1, 3, 5, 4), (1, 3, 3, 4)),
    _universal(192, (1, 3, 5, 4), (3, 3, 3, 4), (1, 3, 5, 4), (5, 5, 3, 4), (1, 3, 0, 4)),
    _universal(512, (4, 5, 5, 4), (1, 5, 0, 4), (1, 5, 3, 4), (2, 5, 0, 4), (1, 5, 3, 4), (1, 5, 5, 4), (3, 5, 0, 4)),
    _LAST,
]

_B = Mobile(_changed(_LITE, se=True), "SILU")
_FIXED_ENDS: dict[str, Any] = {"scales_stem": False, "scales_head": False, "scales_end_stages": False}
_V3 = Mobile(
    _V3_LARGE,
    "HARD_SWISH",
    stem=16,
    scales_head=False,
    pools_first=True,
    gate="HARD_SIGMOID",
    squeezes_inner=True,
    rounds_squeeze=True,
)
_SMALL_V3 = replace(_V3, stages=_V3_SMALL, head=1024)
_V4 = Mobile(_V4_SMALL, "RELU", scales_stem=False, scales_head=False, pools_first=True, head_has_norm=True)
# These are the widths and the depths of B0 to B8.
_SCALES = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1), (2.2, 3.6)]


def _compound(pattern: str, base: Mobile, count: int) -> dict[str, Mobile]:
    return {pattern.format(n): replace(base, width=w, depth=d) for n, (w, d) in enumerate(_SCALES[:count])}


def _from_tensorflow(architectures: dict[str, Mobile]) -> dict[str, Mobile]:
    return {f"tf_{name}": replace(own, epsilon=1e-3, padding_same=True) for name, own in architectures.items()}


_IN_BOTH = {
    **_compound("efficientnet_b{}", _B, 9),
    **_compound("efficientnet_lite{}", Mobile(_LITE, "RELU6", **_FIXED_ENDS), 5),
    "efficientnet_l2": replace(_B, width=4.3, depth=5.3),
    "efficientnet_es": Mobile(_EDGE, "RELU"),
    "efficientnet_em": Mobile(_EDGE, "RELU", depth=1.1),
    "efficientnet_el": Mobile(_EDGE, "RELU", width=1.2, depth=1.4),
    "efficientnetv2_s": Mobile(_V2_S, "SILU", stem=24),
    "efficientnetv2_m": Mobile(_V2_M, "SILU", stem=24),
    "efficientnetv2_l": Mobile(_V2_L, "SILU"),
    "efficientnetv2_xl": Mobile(_V2_XL, "SILU"),
    "mobilenetv3_small_075": replace(_SMALL_V3, width=0.75),
    "mobilenetv3_small_100": _SMALL_V3,
    "mobilenetv3_large_075": replace(_V3, width=0.75),
    "mobilenetv3_large_100": _V3,
}
_ONLY_IN_TENSORFLOW = {
    **_compound("efficientnetv2_b{}", Mobile(_V2_B, "SILU", min_fraction=0), 4),
    "mobilenetv3_small_minimal_100": replace(_SMALL_V3, stages=_minimal(_V3_SMALL), activation="RELU"),
    "mobilenetv3_large_minimal_100": replace(_V3, stages=_minimal(_V3_LARGE), activation="RELU"),
}
ARCHITECTURES = {
    **_IN_BOTH,
    **_from_tensorflow(_IN_BOTH | _ONLY_IN_TENSORFLOW),
    **{f"efficientnet_{size}_pruned": _IN_BOTH[f"efficientnet_{size}"] for size in ("es", "el")},
    "efficientnetv2_rw_t": Mobile(_V2_S, "SILU", stem=24, width=0.8, depth=0.9),
    "efficientnetv2_rw_s": Mobile(_V2_RW_S, "SILU", stem=24, head=1792),
    "efficientnetv2_rw_m": Mobile(_V2_RW_M, "SILU", stem=24, head=1792, width=1.2),
    "mobilenetv2_035": Mobile(_MOBILENET_V2, "RELU6", width=0.35, scales_head=False),
    "mobilenetv2_050": Mobile(_MOBILENET_V2, "RELU6", width=0.5, scales_head=False),
    "mobilenetv2_075": Mobile(_MOBILENET_V2, "RELU6", width=0.75, scales_head=False),
    "mobilenetv2_100": Mobile(_MOBILENET_V2, "RELU6"),
    "mobilenetv2_140": Mobile(_MOBILENET_V2, "RELU6", width=1.4),
    "mobilenetv2_110d": Mobile(_MOBILENET_V2, "RELU6", width=1.1, depth=1.2, **_FIXED_ENDS),
    "mobilenetv2_120d": Mobile(_MOBILENET_V2, "RELU6", width=1.2, depth=1.4, **_FIXED_ENDS),
    "mobilenetv3_small_050": replace(_SMALL_V3, width=0.5, scales_stem=False),
    "mobilenetv3_large_150d": replace(_V3, width=1.5, depth=1.2),
    "mobilenetv3_rw": replace(
        _V3,
        stages=_changed(_V3_LARGE[:1], residual=False) + _V3_LARGE[1:],
        epsilon=1e-3,
        head_has_bias=False,
        rounds_squeeze=False,
    ),
    "mobilenetv4_conv_small_035": replace(_V4, width=0.35),
    "mobilenetv4_conv_small_050": replace(_V4, width=0.5),
    "mobilenetv4_conv_small": _V4,
    "mobilenetv4_conv_medium": replace(_V4, stages=_V4_MEDIUM),
    "mobilenetv4_conv_aa_medium": replace(_V4, stages=_V4_MEDIUM, antialias="average"),
    "mobilenetv4_conv_blur_medium": replace(_V4, stages=_V4_MEDIUM, antialias="blur"),
    "mobilenetv4_conv_large": replace(_V4, stages=_V4_LARGE, stem=24),
    "mobilenetv4_conv_aa_large": replace(_V4, stages=_V4_LARGE, stem=24, antialias="average"),
}
